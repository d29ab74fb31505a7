import { abortError, GgmlError } from "../../../base/errors.js";
import { waitAsync, yieldIfDue } from "../../../base/host/event-loop.js";
import { type NativeHost, nativeHostIfLoaded } from "../../../base/host/native.js";
import { defaultThreadCount } from "../../../base/host/system.js";
import { isTerminable, Thread } from "../../../base/host/workers.js";
import { roundUp } from "../../../base/math.js";
import { type Address, at } from "../../../kernels/language/emitter.js";
import type { Kernel } from "../../../kernels/task.js";
import { allocate, type Block, PAGE, wasmAddressOf, wasmByteLength, wasmMemory } from "../../heap.js";
import type { Engine } from "../engine.js";
import type { Linker } from "../engines/linker.js";
import { nativeEngine } from "../engines/native.js";
import { modulesUnloaded } from "../engines/wasm.js";
import {
  asleepWord,
  busyMark,
  busyWord,
  createBoard,
  createGate,
  GATE,
  jobVersion,
  NEXT,
  postNotice,
  readFailure,
  retiredWord,
  UNLOADED,
} from "./control-block.js";
import { Dispatcher } from "./dispatcher.js";

/** What running a job needs to know of it. */
export interface Plan {
  readonly table: number;
  readonly tickets: number;
  readonly commit: number;
  readonly threads: number;
  readonly crew: number;
  readonly trampoline: number;
}

/** Long enough to bridge the gap between two tokens. */
const SPIN_MICROSECONDS = 1000;
/** With more threads than cores, a spinning thread may be keeping the one that it waits for off a core. */
const CROWDED_SPIN_MICROSECONDS = 20;
/** The caller wakes this often, to look for an abort or a dead worker. */
const NAP_MILLISECONDS = 20;
const CALLER_ASLEEP = asleepWord(0);

/** The caller's side of a run in which workers may help. It never needs them to. */
export class SharedRun {
  readonly #dispatcher: Dispatcher;
  readonly #commit: number;
  readonly #mark: number;
  #error: GgmlError | undefined;

  constructor(plan: Plan, linker: Linker) {
    helpers.muster(plan.crew);
    const scratch = pinScratch();
    const notice = {
      first: Atomics.load(control, NEXT),
      tickets: plan.tickets,
      table: plan.table,
      threads: plan.threads,
      scratch: scratch.address,
      scratchStride: scratch.stride,
      heapBytes: wasmByteLength(),
      trampoline: plan.trampoline,
      spinMicroseconds: plan.crew <= defaultThreadCount() ? SPIN_MICROSECONDS : CROWDED_SPIN_MICROSECONDS,
    };
    postNotice(control, notice);
    const version = jobVersion(control);
    this.#dispatcher = new Dispatcher(control, 0, linker, notice, version);
    this.#commit = plan.commit;
    this.#mark = busyMark(version);
  }

  finishSync(): void {
    const dispatcher = this.#dispatcher;
    while (!dispatcher.isDone()) {
      helpers.attend();
      if (dispatcher.step() || dispatcher.keepsSpinning()) continue;
      if (this.#lieDown()) Atomics.wait(control, CALLER_ASLEEP, 1, NAP_MILLISECONDS);
      this.#getUp();
    }
    this.#settle();
  }

  finish(signal: AbortSignal | undefined): Promise<void> | undefined {
    const pause = this.#work(signal);
    return pause && this.#resume(pause, signal);
  }

  async #resume(first: Promise<void>, signal: AbortSignal | undefined): Promise<void> {
    for (let pause: Promise<void> | undefined = first; pause; pause = this.#work(signal)) await pause;
  }

  /** Works until the run has settled, or there is something to wait for. */
  #work(signal: AbortSignal | undefined): Promise<void> | undefined {
    const dispatcher = this.#dispatcher;
    while (!dispatcher.isDone()) {
      helpers.attend();
      if (signal?.aborted && !this.#error && dispatcher.close(this.#commit)) this.#error = abortError(signal);
      if (dispatcher.step()) {
        const pause = yieldIfDue();
        if (pause) return pause;
      } else if (!dispatcher.keepsSpinning()) {
        return this.#nap();
      }
    }
    this.#settle();
    return undefined;
  }

  async #nap(): Promise<void> {
    if (this.#lieDown()) await waitAsync(control, CALLER_ASLEEP, 1, NAP_MILLISECONDS);
    this.#getUp();
  }

  /** Says whether there is still reason to sleep, now that the other threads know to wake this one. */
  #lieDown(): boolean {
    Atomics.store(control, CALLER_ASLEEP, 1);
    return !this.#dispatcher.isDone() && !this.#dispatcher.hasWork();
  }

  #getUp(): void {
    const wasWoken = Atomics.exchange(control, CALLER_ASLEEP, 0) === 0;
    if (!wasWoken) this.#lookForDeaths();
  }

  /** A dead worker may or may not have counted its ticket, so the job ends when no live one can hold any. */
  #lookForDeaths(): void {
    const dead = helpers.busyWith(this.#mark).find((worker) => !worker.checkAlive());
    if (!dead) return;
    const reason = dead.error === undefined ? "" : `: ${dead.error}`;
    this.#error = new GgmlError("BACKEND", `a worker thread died in the middle of a run${reason}`);
    this.#dispatcher.close();
    if (helpers.busyWith(this.#mark).every((worker) => worker.ended)) this.#dispatcher.writeOff();
  }

  #settle(): void {
    const error = this.#error ?? readFailure(control);
    unpinScratch();
    boardLock.release();
    if (error) throw error;
  }
}

export interface HelperInput {
  readonly board: Int32Array;
  readonly memory: WebAssembly.Memory;
  readonly thread: number;
  readonly gate: Int32Array | undefined;
}

/** After this many errors, a thread is taken to be unable to start, and the others do its share. */
const ATTEMPTS = 3;

/** The workers, shared by all devices. Thread 0 is the caller, so theirs count from 1. */
export class Helpers {
  readonly #board: Int32Array;
  readonly #gate = isTerminable() ? createGate() : undefined;
  readonly #slots: { readonly worker: Thread<HelperInput>; readonly errors: number }[] = [];

  constructor(board: Int32Array) {
    this.#board = board;
  }

  /** Starts those that are missing from a crew of this size, without waiting for them. */
  muster(crew: number): void {
    Atomics.store(this.#board, UNLOADED, modulesUnloaded());
    for (let thread = 1; thread < crew; thread++) {
      const slot = this.#slots.at(thread - 1);
      const hasRetired = Atomics.exchange(this.#board, retiredWord(thread), 0) === 1;
      if (slot && !slot.worker.ended && !hasRetired) continue;
      const errors = slot ? slot.errors + Number(slot.worker.error !== undefined) : 0;
      if (errors >= ATTEMPTS) continue;
      const input = { board: this.#board, memory: wasmMemory(), thread, gate: this.#gate };
      this.#slots[thread - 1] = { worker: new Thread(new URL("./worker.js", import.meta.url), input), errors };
    }
  }

  /** To be called often during a run, since some may be waiting for it before they can help. */
  attend(): void {
    if (this.#gate) escort(this.#gate);
  }

  /** Those that may hold a ticket of the job with this mark. */
  busyWith(mark: number): Thread<HelperInput>[] {
    const isBusy = (_: unknown, index: number): boolean => Atomics.load(this.#board, busyWord(index + 1)) === mark;
    return this.#slots.filter(isBusy).map(({ worker }) => worker);
  }
}

/** The owner's side of the gate. */

/** About a second's worth, in case a helper dies on its way. */
const MOST_POLLS = 2 ** 31 - 1;

/** With the gate for its scratch memory: admits those who were called, and returns once they have finished. */
const ESCORT: Kernel = {
  key: "escort",
  emit(k) {
    const place = (word: number): Address => at(k.scratch, word * Int32Array.BYTES_PER_ELEMENT);
    const called = k.word.load(place(GATE.called));
    k.word.store(place(GATE.admitted), called);
    k.repeat(MOST_POLLS, () => k.when([k.word.load(place(GATE.finished)), "ge", called], () => k.fail(called)));
  },
};

/** Sees through the gate any helpers that wait there. They ask only for native work, so that engine exists. */
export function escort(gate: Int32Array): void {
  const asked = Atomics.load(gate, GATE.asked);
  if (asked === gate[GATE.called]) return;
  const [host, { kernels, trampoline }] = [
    nativeHostIfLoaded() as NativeHost,
    nativeEngine({ isNamed: true }) as Engine,
  ];
  let entry: number;
  try {
    entry = kernels.acquire(ESCORT);
  } catch {
    // There is no memory for its code, and the run can do without helpers.
    return;
  }
  Atomics.store(gate, GATE.called, asked);
  Atomics.notify(gate, GATE.called);
  host.functionAt(trampoline)(0, host.addressOf(gate.buffer), entry);
  kernels.release(ESCORT.key);
}

/** Taken in the order of asking. */
export class Lock {
  #held = false;
  readonly #waiting = new Set<() => void>();

  tryAcquire(): boolean {
    if (this.#held) return false;
    this.#held = true;
    return true;
  }

  /** Waits for a lock that is held. */
  queue(signal: AbortSignal | undefined): Promise<void> {
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        this.#waiting.delete(admit);
        reject(abortError(signal as AbortSignal));
      };
      const admit = (): void => {
        signal?.removeEventListener("abort", leave);
        resolve();
      };
      signal?.addEventListener("abort", leave, { once: true });
      this.#waiting.add(admit);
    });
  }

  release(): void {
    this.#held = this.#waiting.size > 0;
    if (!this.#held) return;
    const [admit] = this.#waiting;
    this.#waiting.delete(admit);
    admit();
  }
}

/** Every thread's scratch memory, shared by all jobs. Thread `i` has `stride` bytes at `address + i * stride`. */
export interface Scratch {
  readonly block: Block;
  readonly address: number;
  readonly stride: number;
  readonly threads: number;
}

let current: Scratch | undefined;
let pinned: Scratch | undefined;

/** Grows the scratch memory if it is too small. It never shrinks. */
export function reserveScratch(byteLength: number, threadCount: number): Scratch {
  // A spare page keeps one core's prefetcher off the next core's lines.
  const stride = Math.max(roundUp(byteLength, PAGE) + PAGE, current?.stride ?? 0);
  const threads = Math.max(threadCount, current?.threads ?? 0);
  if (current?.stride === stride && current.threads === threads) return current;
  const block = allocate(stride * threads);
  if (current !== pinned) current?.block.free();
  current = { block, address: wasmAddressOf(block), stride, threads };
  return current;
}

/** Valid until the next job is made. */
export function currentScratch(): Scratch {
  return current ?? reserveScratch(0, 1);
}

/** Valid until it is unpinned, since workers go on using it while the caller makes other jobs. */
export function pinScratch(): Scratch {
  pinned = currentScratch();
  return pinned;
}

export function unpinScratch(): void {
  if (pinned !== current) pinned?.block.free();
  pinned = undefined;
}

export const control = createBoard();
/** Whoever starts a `SharedRun` holds this, and the run releases it. */
export const boardLock = new Lock();
const helpers = new Helpers(control);
