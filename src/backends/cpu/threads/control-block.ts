// The control block: one shared Int32Array through which the threads coordinate, so that a run posts no messages. It
// holds:
//
// - the counters of claimed and finished work items;
// - the job descriptor, behind a seqlock;
// - the first failure of the current job;
// - for each thread, a futex word to sleep on, a flag for retirement, and the job that it is busy with.
//
// Workers load this module, so it must import little.
import { GgmlError, messageOf } from "../../../base/errors.js";
import { KernelError } from "../engines/linker.js";

export const MAX_THREADS = 256;

/** Words in a pair of cache lines, which cores prefetch together. Padding by this much avoids false sharing. */
const LINE = 32;

/**
 * The number of the next work item to claim, and of items finished. Both keep rising across jobs, modulo 2^32, so a
 * thread that has missed the end of a job fails to claim. They share a cache line, because a barrier reads both.
 */
export const NEXT = LINE;
export const DONE = NEXT + 1;

/** The seqlock's counter: odd while the job descriptor is being written. */
const VERSION = 2 * LINE;
const DESCRIPTOR = VERSION + 2;
const DESCRIPTOR_WORDS = 10;

/** How many WebAssembly kernels have been unloaded, modulo 2^32. */
export const UNLOADED = DESCRIPTOR + DESCRIPTOR_WORDS;

const FAILURE = 3 * LINE;
const FAILED_STAGE = FAILURE + 1;
const FAILED_DETAIL = FAILURE + 2;
const MESSAGE = FAILURE + 3;
const ASLEEP = 6 * LINE;
const RETIRED = ASLEEP + MAX_THREADS + LINE;
const BUSY = RETIRED + MAX_THREADS + LINE;
const WORDS = BUSY + MAX_THREADS * LINE;

const NO_FAILURE = 0;
const KERNEL_ERROR = 1;
const CRASH = 2;

/** What a thread needs to take part in the current job. */
export interface JobDescriptor {
  /** The value of `NEXT` at the job's first work item. */
  readonly first: number;
  readonly items: number;
  /** The heap cell (8 bytes) at which the job table starts. */
  readonly table: number;
  /** The most threads that may take part. */
  readonly threads: number;
  readonly scratch: number;
  readonly scratchStride: number;
  readonly heapBytes: number;
  readonly trampoline: number;
  readonly spinMicroseconds: number;
}

const WORD_RANGE = 2 ** 32;
const KIB = 1024;

/** What a worker is started with. */
export interface WorkerInput {
  readonly control: Int32Array;
  readonly memory: WebAssembly.Memory;
  readonly thread: number;
  /** Words laid out as `HANDSHAKE`. Present only if the pool's owner is itself a worker. */
  readonly handshake: Int32Array | undefined;
}

/**
 * A handshake that blocks termination while workers load koffi, which aborts the process if its thread is terminated in
 * mid-load. When a user terminates a worker that owns a pool, the pool's workers end with it and no exit handler runs,
 * but a native call that the owner is in returns first. So those workers load koffi only while the owner spins in one.
 *
 * `kernelResult` is for the spinning kernel. The other words count workers, in the order of their requests.
 */
export const HANDSHAKE = { kernelResult: 0, requested: 1, woken: 2, granted: 3, finished: 4, words: 5 } as const;

/** The futex word that is 1 while a thread sleeps. The caller is thread 0. */
export const asleepWord = (thread: number): number => ASLEEP + thread;

/** The word that is 1 from when a worker retires until it is replaced. */
export const retiredWord = (thread: number): number => RETIRED + thread;

/** The word that holds `jobTag` while a thread may hold a work item. */
export const busyWord = (thread: number): number => BUSY + thread * LINE;

/** The index in the job that follows the last item taken from a thread's share. It is in that thread's cache line. */
export const shareWord = (thread: number): number => busyWord(thread) + 1;

/** Never 0, and different for each job. */
export const jobTag = (version: number): number => version + 1;

export function createControlBlock(): Int32Array {
  // A page that is not cross-origin isolated has no SharedArrayBuffer, and no workers either.
  return new Int32Array(new (globalThis.SharedArrayBuffer ?? ArrayBuffer)(WORDS * Int32Array.BYTES_PER_ELEMENT));
}

export function jobVersion(control: Int32Array): number {
  return Atomics.load(control, VERSION);
}

export function publishJob(control: Int32Array, job: JobDescriptor): void {
  for (let thread = 0; thread < job.threads; thread++) control[shareWord(thread)] = 0;
  const { first, items, table, threads, scratch, scratchStride, heapBytes, trampoline, spinMicroseconds } = job;
  const fields = [first, items, table, threads, spinMicroseconds, scratch, scratchStride, heapBytes / KIB];
  fields.push(trampoline % WORD_RANGE, Math.floor(trampoline / WORD_RANGE));
  Atomics.store(control, FAILURE, NO_FAILURE);
  Atomics.add(control, VERSION, 1);
  for (let field = 0; field < DESCRIPTOR_WORDS; field++) Atomics.store(control, DESCRIPTOR + field, fields[field]);
  Atomics.add(control, VERSION, 1);
}

/** The job descriptor with this version; undefined if it is half written or has been replaced. */
export function readJob(control: Int32Array, version: number): JobDescriptor | undefined {
  const fields: number[] = [];
  for (let field = 0; field < DESCRIPTOR_WORDS; field++) fields.push(Atomics.load(control, DESCRIPTOR + field) >>> 0);
  if (version % 2 !== 0 || jobVersion(control) !== version) return undefined;
  const [first, items, table, threads, spinMicroseconds, scratch, scratchStride, heapKib, low, high] = fields;
  const trampoline = high * WORD_RANGE + low;
  const heapBytes = heapKib * KIB;
  return { first: first | 0, items, table, threads, scratch, scratchStride, heapBytes, trampoline, spinMicroseconds };
}

function messageBytes(control: Int32Array): Uint8Array {
  const { buffer, byteOffset, byteLength } = control.subarray(MESSAGE, ASLEEP);
  return new Uint8Array(buffer, byteOffset, byteLength);
}

/** Only a job's first failure is kept. */
export function reportFailure(control: Int32Array, error: unknown): void {
  const kind = error instanceof KernelError ? KERNEL_ERROR : CRASH;
  if (Atomics.compareExchange(control, FAILURE, NO_FAILURE, kind) !== NO_FAILURE) return;
  if (error instanceof KernelError) {
    control[FAILED_STAGE] = error.stage;
    control[FAILED_DETAIL] = error.detail;
  } else {
    const bytes = messageBytes(control).fill(0);
    bytes.set(new TextEncoder().encode(messageOf(error)).subarray(0, bytes.length - 1));
  }
}

/** Call only once the job has ended. */
export function readFailure(control: Int32Array): Error | undefined {
  const failure = Atomics.load(control, FAILURE);
  if (failure === NO_FAILURE) return undefined;
  if (failure === KERNEL_ERROR) return new KernelError(control[FAILED_STAGE], control[FAILED_DETAIL]);
  const bytes = messageBytes(control);
  return new GgmlError("BACKEND", new TextDecoder().decode(bytes.slice(0, bytes.indexOf(0))));
}
