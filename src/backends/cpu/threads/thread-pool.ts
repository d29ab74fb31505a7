// The thread pool, which all devices share and which runs one job at a time. The caller publishes the job in the
// control block, and then dispatches work items like any worker. It never depends on a worker to make progress, so a
// first run does not wait for workers to start. Between items it checks for an abort, and returns to the event loop
// when that is due. An idle thread spins briefly, and then sleeps on a futex.
import { abortError, GgmlError } from "../../../base/errors.js";
import { canBlock, waitAsync, yieldIfDue } from "../../../base/host/event-loop.js";
import { type NativeHost, nativeHostIfLoaded } from "../../../base/host/native.js";
import { defaultThreadCount } from "../../../base/host/system.js";
import { isTerminable, setUnrefTimeout, Thread } from "../../../base/host/workers.js";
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
  busyWord,
  createControlBlock,
  HANDSHAKE,
  type JobDescriptor,
  jobTag,
  jobVersion,
  NEXT,
  publishJob,
  readFailure,
  retiredWord,
  UNLOADED,
  type WorkerInput,
} from "./control-block.js";
import { Dispatcher } from "./dispatcher.js";

/** What the pool needs to know about a job. */
export interface PoolJob extends Pick<JobDescriptor, "table" | "items" | "threads" | "trampoline"> {
  /** The job can be aborted until this item is claimed. */
  readonly commit: number;
  /** The most threads that are worth waking. */
  readonly parallelism: number;
}

/** Long enough to bridge the gap between two decoded tokens. */
const SPIN_MICROSECONDS = 1000;
/** With more threads than cores, a spinning thread may be keeping the one that it waits for off a core. */
const OVERSUBSCRIBED_SPIN_MICROSECONDS = 20;
/** The caller wakes this often, to check for an abort or a dead worker. */
const SLEEP_MILLISECONDS = 20;
const CALLER_ASLEEP = asleepWord(0);

export const control = createControlBlock();

/** Runs a job once the pool is free. Returns undefined if it finished synchronously. */
export function runOnPool(job: PoolJob, linker: Linker, signal: AbortSignal | undefined): Promise<void> | undefined {
  if (poolMutex.tryAcquire()) return new ParallelRun(job, linker).finish(signal);
  return poolMutex.acquire(signal).then(() => new ParallelRun(job, linker).finish(signal));
}

/**
 * Starts a job that the caller must later finish. Gives undefined if this thread may not block, or if another job has
 * the pool: blocking on that would deadlock.
 */
export function tryStartOnPool(job: PoolJob, linker: Linker): ParallelRun | undefined {
  return canBlock() && poolMutex.tryAcquire() ? new ParallelRun(job, linker) : undefined;
}

/** The caller's side of one run on the pool. Its creator holds `poolMutex`, and the run releases it. */
export class ParallelRun {
  readonly #dispatcher: Dispatcher;
  readonly #commit: number;
  readonly #tag: number;
  #error: GgmlError | undefined;

  constructor(job: PoolJob, linker: Linker) {
    ensureWorkers(job.parallelism);
    if (job.trampoline !== 0) unthrottleCaller();
    pinnedScratch = currentScratch();
    const descriptor = {
      table: job.table,
      items: job.items,
      threads: job.threads,
      trampoline: job.trampoline,
      first: Atomics.load(control, NEXT),
      scratch: pinnedScratch.address,
      scratchStride: pinnedScratch.stride,
      heapBytes: wasmByteLength(),
      spinMicroseconds: job.parallelism <= defaultThreadCount() ? SPIN_MICROSECONDS : OVERSUBSCRIBED_SPIN_MICROSECONDS,
    };
    publishJob(control, descriptor);
    const version = jobVersion(control);
    this.#dispatcher = new Dispatcher(control, 0, linker, descriptor, version);
    this.#commit = job.commit;
    this.#tag = jobTag(version);
  }

  /** Runs the first item, which wakes the workers. */
  wakeWorkers(): void {
    this.#dispatcher.step();
  }

  isDone(): boolean {
    return this.#dispatcher.isDone();
  }

  finishSync(): void {
    const dispatcher = this.#dispatcher;
    while (!dispatcher.isDone()) {
      if (handshake) serveHandshake(handshake);
      if (dispatcher.step() || dispatcher.shouldSpin()) continue;
      if (this.#prepareToSleep()) Atomics.wait(control, CALLER_ASLEEP, 1, SLEEP_MILLISECONDS);
      this.#afterSleep();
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

  /** Dispatches until the run has settled, or returns a promise to await before calling this again. */
  #work(signal: AbortSignal | undefined): Promise<void> | undefined {
    const dispatcher = this.#dispatcher;
    while (!dispatcher.isDone()) {
      if (handshake) serveHandshake(handshake);
      if (signal?.aborted && !this.#error && dispatcher.cancel(this.#commit)) this.#error = abortError(signal);
      if (dispatcher.step()) {
        const pause = yieldIfDue();
        if (pause) return pause;
      } else if (!dispatcher.shouldSpin()) {
        return this.#sleep();
      }
    }
    this.#settle();
    return undefined;
  }

  async #sleep(): Promise<void> {
    if (this.#prepareToSleep()) await waitAsync(control, CALLER_ASLEEP, 1, SLEEP_MILLISECONDS);
    this.#afterSleep();
  }

  /** Sets the futex word, and only then checks that there is still nothing to do, so that no wake-up is lost. */
  #prepareToSleep(): boolean {
    Atomics.store(control, CALLER_ASLEEP, 1);
    return !this.#dispatcher.isDone() && !this.#dispatcher.hasWork();
  }

  #afterSleep(): void {
    const wasWoken = Atomics.exchange(control, CALLER_ASLEEP, 0) === 0;
    if (!wasWoken) this.#checkForDeadWorkers();
  }

  /** A dead worker may or may not have counted its item as done, so the job ends once no live worker can hold one. */
  #checkForDeadWorkers(): void {
    const dead = workersBusyWith(this.#tag).find((worker) => !worker.checkAlive());
    if (!dead) return;
    const reason = dead.error === undefined ? "" : `: ${dead.error}`;
    this.#error = new GgmlError("BACKEND", `a worker thread died in the middle of a run${reason}`);
    this.#dispatcher.cancel();
    if (workersBusyWith(this.#tag).every((worker) => worker.ended)) this.#dispatcher.abandon();
  }

  #settle(): void {
    const error = this.#error ?? readFailure(control);
    if (pinnedScratch !== scratch) pinnedScratch?.block.free();
    pinnedScratch = undefined;
    poolMutex.release();
    if (error) throw error;
  }
}

/** After this many errors a worker is not restarted, and the other threads do its share. */
const MAX_WORKER_ERRORS = 3;

/** The caller is thread 0, so thread `i` is at index `i - 1`. */
const workers: { readonly worker: Thread<WorkerInput>; readonly errors: number }[] = [];

/** Starts or replaces workers so that there are this many threads, and does not wait for them. */
function ensureWorkers(threads: number): void {
  Atomics.store(control, UNLOADED, modulesUnloaded());
  for (let thread = 1; thread < threads; thread++) {
    const slot = workers.at(thread - 1);
    const hasRetired = Atomics.exchange(control, retiredWord(thread), 0) === 1;
    if (slot && !slot.worker.ended && !hasRetired) continue;
    const errors = slot ? slot.errors + Number(slot.worker.error !== undefined) : 0;
    if (errors >= MAX_WORKER_ERRORS) continue;
    const input = { control, memory: wasmMemory(), thread, handshake };
    workers[thread - 1] = { worker: new Thread(new URL("./worker.js", import.meta.url), input), errors };
  }
}

/** The workers that may hold a work item of the job with this tag. */
function workersBusyWith(tag: number): Thread<WorkerInput>[] {
  return workers.filter((_, index) => Atomics.load(control, busyWord(index + 1)) === tag).map(({ worker }) => worker);
}

/** Long enough that a series of small runs does not pay for system calls at each. */
const UNTHROTTLE_MILLISECONDS = 100;
let isCallerUnthrottled = false;

/**
 * A throttled caller would hold up every barrier. But the thread is the user's, so unlike a worker it is exempt only
 * until the pool is found idle.
 */
function unthrottleCaller(): void {
  const restore = isCallerUnthrottled ? undefined : nativeHostIfLoaded()?.unthrottleThread?.();
  if (!restore) return;
  const restoreIfIdle = (): void => {
    isCallerUnthrottled = poolMutex.isHeld;
    if (isCallerUnthrottled) setUnrefTimeout(UNTHROTTLE_MILLISECONDS, restoreIfIdle);
    else restore();
  };
  isCallerUnthrottled = true;
  setUnrefTimeout(UNTHROTTLE_MILLISECONDS, restoreIfIdle);
}

const handshake = isTerminable()
  ? new Int32Array(new SharedArrayBuffer(HANDSHAKE.words * Int32Array.BYTES_PER_ELEMENT))
  : undefined;

/** About a second's worth, in case a worker dies during the handshake. */
const MAX_HANDSHAKE_POLLS = 2 ** 31 - 1;

/** Takes the handshake's words as its scratch memory. Grants the woken workers, and spins until they have finished. */
const HANDSHAKE_KERNEL: Kernel = {
  key: "handshake",
  emit(k) {
    const address = (word: number): Address => at(k.scratch, word * Int32Array.BYTES_PER_ELEMENT);
    const woken = k.word.load(address(HANDSHAKE.woken));
    k.word.store(address(HANDSHAKE.granted), woken);
    // `fail` serves as an early return.
    k.repeat(MAX_HANDSHAKE_POLLS, () =>
      k.when([k.word.load(address(HANDSHAKE.finished)), "ge", woken], () => k.fail(woken)),
    );
  },
};

/** Blocks termination while any waiting workers load koffi: see `HANDSHAKE`. It must be polled throughout a run. */
function serveHandshake(words: Int32Array): void {
  const requested = Atomics.load(words, HANDSHAKE.requested);
  if (requested === words[HANDSHAKE.woken]) return;
  // Workers ask only during a native job, so the host and the engine exist.
  const host = nativeHostIfLoaded() as NativeHost;
  const { kernels, trampoline } = nativeEngine({ hasOptedIn: true }) as Engine;
  let entry: number;
  try {
    entry = kernels.acquire(HANDSHAKE_KERNEL);
  } catch {
    // There is no memory for the kernel, and the run can do without workers.
    return;
  }
  Atomics.store(words, HANDSHAKE.woken, requested);
  Atomics.notify(words, HANDSHAKE.woken);
  host.functionAt(trampoline)(0, host.addressOf(words.buffer), entry);
  kernels.release(HANDSHAKE_KERNEL.key);
}

/** Per-thread scratch memory, shared by all jobs. Thread `i` has `stride` bytes at `address + i * stride`. */
interface Scratch {
  readonly block: Block;
  readonly address: number;
  readonly stride: number;
  readonly threads: number;
}

let scratch: Scratch | undefined;
/** What the workers are using. It outlives a regrowth, since the caller may create other jobs during a run. */
let pinnedScratch: Scratch | undefined;

/** Grows the scratch memory if it is too small. It never shrinks. */
export function reserveScratch(byteLength: number, threadCount: number): Scratch {
  // A spare page keeps one core's prefetcher off the next core's lines.
  const stride = Math.max(roundUp(byteLength, PAGE) + PAGE, scratch?.stride ?? 0);
  const threads = Math.max(threadCount, scratch?.threads ?? 0);
  if (scratch?.stride === stride && scratch.threads === threads) return scratch;
  const block = allocate(stride * threads);
  if (scratch !== pinnedScratch) scratch?.block.free();
  scratch = { block, address: wasmAddressOf(block), stride, threads };
  return scratch;
}

/** Valid until the next job is created. */
export function currentScratch(): Scratch {
  return scratch ?? reserveScratch(0, 1);
}

/** An asynchronous FIFO mutex. */
class Mutex {
  #held = false;
  readonly #waiting = new Set<() => void>();

  get isHeld(): boolean {
    return this.#held;
  }

  tryAcquire(): boolean {
    if (this.#held) return false;
    this.#held = true;
    return true;
  }

  /** Call only after `tryAcquire` has failed. */
  acquire(signal: AbortSignal | undefined): Promise<void> {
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

const poolMutex = new Mutex();
