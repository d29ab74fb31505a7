// The dispatch loop, which the calling thread and the workers all run: claim a work item, make its kernel calls,
// and count it as done. An item is claimed only once its barrier has been passed, so a thread that sleeps or is
// preempted between items holds up no other.
//
// A claim has two parts. A compare-and-swap on a shared counter reserves one of the items between two barriers. The
// thread then takes the next free one of its own share of those, or else steals from the shares that follow. So it keeps
// to the same part of each tensor from step to step, and finds that part in its own cache.
import { GgmlError, messageOf } from "../../../base/errors.js";
import { now } from "../../../base/host/event-loop.js";
import { CELL, type Invoke, KernelError, type Linker } from "../engines/linker.js";
import {
  asleepWord,
  busyWord,
  DONE,
  type JobDescriptor,
  jobTag,
  NEXT,
  reportFailure,
  shareWord,
} from "./control-block.js";

/**
 * The job table starts with one such header per work item. The item's calls fill the heap cells `start` to `end`. It is
 * one of the `peers` items between two barriers, of which `waitFor` is the first.
 */
export const ITEM = { waitFor: 0, peers: 1, parallelism: 2, start: 3, end: 4, cells: 5 } as const;
/** The header of a call. Its arguments follow, and `length` counts the cells of both. */
export const CALL = { entry: 0, stage: 1, length: 2, cells: 3 } as const;

const POLLS_PER_CLOCK_READING = 64;

/**
 * One thread's part in one job. A worker's dispatcher may outlive its job, and then reads a freed table. That is
 * harmless: all items of a finished job are claimed, so the compare-and-swap fails and nothing read is acted on.
 */
export class Dispatcher {
  readonly #control: Int32Array;
  readonly #thread: number;
  readonly #tag: number;
  readonly #job: JobDescriptor;
  /** The value of `NEXT` and `DONE` when the job has finished. */
  readonly #end: number;
  readonly #cells: Float64Array;
  readonly #invoke: Invoke;
  readonly #scratch: number;
  #polls = 0;
  #spinUntil = 0;

  constructor(control: Int32Array, thread: number, linker: Linker, job: JobDescriptor, version: number) {
    linker.refreshView(job.heapBytes);
    this.#control = control;
    this.#thread = thread;
    this.#tag = jobTag(version);
    this.#job = job;
    this.#end = (job.first + job.items) | 0;
    this.#cells = linker.cells;
    this.#invoke = linker.invoker(job.trampoline);
    this.#scratch = job.scratch + thread * job.scratchStride;
  }

  /** Tries to claim and run the next work item. Returns false if none is ready. */
  step(): boolean {
    const control = this.#control;
    const item = Atomics.load(control, NEXT);
    const cell = this.#cellIfReady(item);
    if (cell < 0) return false;
    this.#polls = 0;
    control[busyWord(this.#thread)] = this.#tag;
    if (Atomics.compareExchange(control, NEXT, item, item + 1) === item) {
      this.#wakeThreads(this.#cells[cell + ITEM.parallelism]);
      try {
        runItem(this.#cells, this.#take(cell), this.#invoke, this.#scratch);
      } catch (error) {
        reportFailure(control, error);
        this.cancel();
      }
      this.#markDone(1);
    }
    Atomics.store(control, busyWord(this.#thread), 0);
    return true;
  }

  /** Call after each `step` that found nothing. False means that the thread should sleep, and resets the spin timer. */
  shouldSpin(): boolean {
    if (++this.#polls % POLLS_PER_CLOCK_READING !== 0) return true;
    if (this.#polls === POLLS_PER_CLOCK_READING) this.#spinUntil = now() + this.#job.spinMicroseconds / 1000;
    if (now() < this.#spinUntil) return true;
    this.#polls = 0;
    return false;
  }

  hasWork(): boolean {
    return this.#cellIfReady(Atomics.load(this.#control, NEXT)) >= 0;
  }

  isDone(): boolean {
    return Atomics.load(this.#control, DONE) === this.#end;
  }

  /** Counts all unclaimed items as done. Does nothing, and returns false, once item `commit` has been claimed. */
  cancel(commit = this.#job.items): boolean {
    for (;;) {
      const item = Atomics.load(this.#control, NEXT);
      const claimed = this.#indexOf(item);
      if (claimed > commit) return false;
      if (Atomics.compareExchange(this.#control, NEXT, item, this.#end) !== item) continue;
      this.#markDone(this.#job.items - claimed);
      return true;
    }
  }

  /** Ends a cancelled job whose claimed items were lost with the workers that held them. */
  abandon(): void {
    Atomics.store(this.#control, DONE, this.#end);
  }

  /** Takes a peer of the reserved item, and gives its header's cell. Each reservation takes one, so one is free. */
  #take(reserved: number): number {
    const first = this.#cells[reserved + ITEM.waitFor];
    const peers = this.#cells[reserved + ITEM.peers];
    if (peers === 1) return reserved;
    const shares = Math.min(this.#job.threads, peers);
    for (let tried = 0; tried < shares; tried++) {
      const share = (this.#thread + tried) % shares;
      const start = first + Math.ceil((share * peers) / shares);
      const end = first + Math.ceil(((share + 1) * peers) / shares);
      const word = shareWord(share);
      for (let next = Atomics.load(this.#control, word); next < end; next = Atomics.load(this.#control, word)) {
        const index = Math.max(next, start);
        if (Atomics.compareExchange(this.#control, word, next, index + 1) === next)
          return this.#job.table + index * ITEM.cells;
      }
    }
    throw new GgmlError("BACKEND", "a thread reserved a work item, but found none that was free");
  }

  #indexOf(item: number): number {
    return (item - this.#job.first) >>> 0;
  }

  /** The cell of the item's header, or -1 if the item is not ready. */
  #cellIfReady(item: number): number {
    const index = this.#indexOf(item);
    if (index >= this.#job.items) return -1;
    const cell = this.#job.table + index * ITEM.cells;
    return this.#indexOf(Atomics.load(this.#control, DONE)) >= this.#cells[cell + ITEM.waitFor] ? cell : -1;
  }

  #markDone(items: number): void {
    if (((Atomics.add(this.#control, DONE, items) + items) | 0) === this.#end) this.#wakeThreads(1);
  }

  #wakeThreads(count: number): void {
    const control = this.#control;
    for (let thread = 0; thread < count; thread++) {
      const word = asleepWord(thread);
      // A non-atomic read is much cheaper. A missed wake-up only costs time: workers are optional, and the caller's
      // sleep has a timeout.
      if (control[word] !== 0 && Atomics.exchange(control, word, 0) !== 0) Atomics.notify(control, word);
    }
  }
}

/** Runs the work item whose header is at this cell. Throws a `KernelError`, or a `GgmlError` for a trap. */
export function runItem(cells: Float64Array, item: number, invoke: Invoke, scratch: number): void {
  const end = cells[item + ITEM.end];
  let call = cells[item + ITEM.start];
  try {
    while (call < end && invoke(cells[call + CALL.entry], (call + CALL.cells) * CELL, scratch) === 0) {
      call += cells[call + CALL.length];
    }
  } catch (cause) {
    const message = `a kernel of stage ${cells[call + CALL.stage]} crashed: ${messageOf(cause)}`;
    throw new GgmlError("BACKEND", message, { cause });
  }
  if (call < end) throw new KernelError(cells[call + CALL.stage], new Int32Array(cells.buffer, scratch, 1)[0]);
}
