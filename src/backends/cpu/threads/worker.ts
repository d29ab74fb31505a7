/** A helper thread. It follows the board until it retires, and needs no message after its start. */
import { delayingExit, dropLifeChecks, endThread, threadInput } from "../../../base/host/workers.js";
import { Linker } from "../engines/linker.js";
import { asleepWord, jobVersion, type Notice, passGate, readNotice, retiredWord, UNLOADED } from "./control-block.js";
import { Dispatcher } from "./dispatcher.js";
import type { HelperInput } from "./thread-pool.js";

/**
 * A helper makes too little garbage to prompt a collection, so it would keep unloaded modules by the thousand. Each
 * takes mappings, and a process that runs out of those aborts. So after this many, a new helper takes its place.
 */
const MOST_UNLOADED = 512;

const { board, memory, thread, gate } = threadInput<HelperInput>();
const linker = new Linker(memory);
let hasNative = false;

function prepare(notice: Notice, version: number): Dispatcher {
  if (notice.trampoline !== 0 && !hasNative) {
    // Exiting terminates the workers, and koffi aborts the process if that happens while it is loading.
    const link = (): void => void linker.invoker(notice.trampoline);
    if (gate) passGate(gate, link);
    else delayingExit(link);
    hasNative = true;
  }
  return new Dispatcher(board, thread, linker, notice, version);
}

function sleep(version: number, dispatcher?: Dispatcher): void {
  dropLifeChecks();
  const word = asleepWord(thread);
  Atomics.store(board, word, 1);
  if (jobVersion(board) === version && !dispatcher?.hasWork()) Atomics.wait(board, word, 1);
  Atomics.store(board, word, 0);
}

/** Returns when there is a newer notice. */
function follow(version: number): void {
  const notice = readNotice(board, version);
  if (!notice) return;
  const dispatcher = thread < notice.threads ? prepare(notice, version) : undefined;
  // Asked before each step, since ticket numbers may have come round during a long sleep.
  while (jobVersion(board) === version) {
    if (!dispatcher?.step() && !dispatcher?.keepsSpinning()) sleep(version, dispatcher);
  }
}

const unloadedBefore = Atomics.load(board, UNLOADED);
while ((Atomics.load(board, UNLOADED) - unloadedBefore) >>> 0 < MOST_UNLOADED) follow(jobVersion(board));
Atomics.store(board, retiredWord(thread), 1);
endThread();
