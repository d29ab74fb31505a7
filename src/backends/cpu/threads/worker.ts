/** A helper thread. It follows the board for as long as the process lives, and needs no message after its start. */
import { delayingExit, dropLifeChecks, threadInput } from "../../../base/host/threads.js";
import { Linker } from "../engines/invoke.js";
import { asleepWord, type Notice, noticeVersion, readNotice } from "./board.js";
import { Dispatcher } from "./dispatcher.js";
import type { HelperInput } from "./helpers.js";

const { board, memory, thread } = threadInput<HelperInput>();
const linker = new Linker(memory);
let hasNative = false;

function prepare(notice: Notice, version: number): Dispatcher {
  if (notice.trampoline !== 0 && !hasNative) {
    // Exiting terminates the workers, and koffi aborts the process if that happens while it is loading.
    delayingExit(() => linker.invoker(notice.trampoline));
    hasNative = true;
  }
  return new Dispatcher(board, thread, linker, notice, version);
}

function sleep(version: number, dispatcher?: Dispatcher): void {
  dropLifeChecks();
  const word = asleepWord(thread);
  Atomics.store(board, word, 1);
  if (noticeVersion(board) === version && !dispatcher?.hasWork()) Atomics.wait(board, word, 1);
  Atomics.store(board, word, 0);
}

/** Returns when there is a newer notice. */
function follow(version: number): void {
  const notice = readNotice(board, version);
  if (!notice) return;
  const dispatcher = thread < notice.threads ? prepare(notice, version) : undefined;
  for (;;) {
    if (dispatcher?.step()) continue;
    if (noticeVersion(board) !== version) return;
    if (!dispatcher?.keepsSpinning()) sleep(version, dispatcher);
  }
}

for (;;) follow(noticeVersion(board));
