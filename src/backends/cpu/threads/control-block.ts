/** The shared words through which the threads work together. */
import { GgmlError, messageOf } from "../../../base/errors.js";
import { KernelError } from "../engines/linker.js";

export const MAX_THREADS = 256;

/** Words in a pair of cache lines, which cores fetch together. Words that different threads write lie this far apart. */
const LINE = 32;

/**
 * The next ticket to claim, and how many are done. Both keep rising across jobs, modulo 2^32, so that a thread which
 * has missed the end of a job fails to claim. They share a line, because a barrier needs both at once.
 */
export const NEXT = LINE;
export const DONE = NEXT + 1;

/** Odd while the notice after it is being written. */
const VERSION = 2 * LINE;
const NOTICE = VERSION + 2;
const NOTICE_FIELDS = 10;

/** How many WebAssembly kernels have been unloaded, modulo 2^32. */
export const UNLOADED = NOTICE + NOTICE_FIELDS;

const FAILURE = 3 * LINE;
const FAULT_STAGE = FAILURE + 1;
const FAULT_DETAIL = FAILURE + 2;
const MESSAGE = FAILURE + 3;
const ASLEEP = 6 * LINE;
const RETIRED = ASLEEP + MAX_THREADS + LINE;
const BUSY = RETIRED + MAX_THREADS + LINE;
const WORDS = BUSY + MAX_THREADS * LINE;

const NO_FAILURE = 0;
const FAULT = 1;
const CRASH = 2;

/** The current job, as workers learn of it. */
export interface Notice {
  /** The number of its first ticket. */
  readonly first: number;
  readonly tickets: number;
  /** The cell at which its table starts. */
  readonly table: number;
  readonly threads: number;
  readonly scratch: number;
  readonly scratchStride: number;
  readonly heapBytes: number;
  readonly trampoline: number;
  readonly spinMicroseconds: number;
}

const HALF = 2 ** 32;
const KIB = 1024;

/** The word that is 1 while this thread sleeps on it. The caller is thread 0. */
export function asleepWord(thread: number): number {
  return ASLEEP + thread;
}

/** The word that is 1 once this helper has left, until another is started in its place. */
export function retiredWord(thread: number): number {
  return RETIRED + thread;
}

/** The word that holds `busyMark` while this thread may hold a ticket. */
export function busyWord(thread: number): number {
  return BUSY + thread * LINE;
}

/** Never 0, and different for each job. */
export function busyMark(version: number): number {
  return version + 1;
}

export function createBoard(): Int32Array {
  // A page that is not isolated has no such class, and no workers to share the board with.
  return new Int32Array(new (globalThis.SharedArrayBuffer ?? ArrayBuffer)(WORDS * Int32Array.BYTES_PER_ELEMENT));
}

export function jobVersion(board: Int32Array): number {
  return Atomics.load(board, VERSION);
}

export function postNotice(board: Int32Array, notice: Notice): void {
  const { first, tickets, table, threads, scratch, scratchStride, heapBytes, trampoline, spinMicroseconds } = notice;
  const fields = [first, tickets, table, threads, spinMicroseconds, scratch, scratchStride, heapBytes / KIB];
  fields.push(trampoline % HALF, Math.floor(trampoline / HALF));
  Atomics.store(board, FAILURE, NO_FAILURE);
  Atomics.add(board, VERSION, 1);
  for (let field = 0; field < NOTICE_FIELDS; field++) Atomics.store(board, NOTICE + field, fields[field]);
  Atomics.add(board, VERSION, 1);
}

/** The notice with this version, unless it is unfinished or has been replaced. */
export function readNotice(board: Int32Array, version: number): Notice | undefined {
  const fields: number[] = [];
  for (let field = 0; field < NOTICE_FIELDS; field++) {
    const word = Atomics.load(board, NOTICE + field);
    fields.push(word < 0 ? word + HALF : word);
  }
  if (version % 2 !== 0 || jobVersion(board) !== version) return undefined;
  const [first, tickets, table, threads, spinMicroseconds, scratch, scratchStride, heapKib, low, high] = fields;
  const trampoline = high * HALF + low;
  const heapBytes = heapKib * KIB;
  return { first: first | 0, tickets, table, threads, scratch, scratchStride, heapBytes, trampoline, spinMicroseconds };
}

function messageBytes(board: Int32Array): Uint8Array {
  const { buffer, byteOffset, byteLength } = board.subarray(MESSAGE, ASLEEP);
  return new Uint8Array(buffer, byteOffset, byteLength);
}

/** Only a job's first failure is kept. */
export function postFailure(board: Int32Array, error: unknown): void {
  const isFault = error instanceof KernelError;
  if (Atomics.compareExchange(board, FAILURE, NO_FAILURE, isFault ? FAULT : CRASH) !== NO_FAILURE) return;
  if (isFault) {
    board[FAULT_STAGE] = error.stage;
    board[FAULT_DETAIL] = error.detail;
  } else {
    const bytes = messageBytes(board).fill(0);
    bytes.set(new TextEncoder().encode(messageOf(error)).subarray(0, bytes.length - 1));
  }
}

/** For a job that has ended. */
export function readFailure(board: Int32Array): Error | undefined {
  const failure = Atomics.load(board, FAILURE);
  if (failure === NO_FAILURE) return undefined;
  if (failure === FAULT) return new KernelError(board[FAULT_STAGE], board[FAULT_DETAIL]);
  const bytes = messageBytes(board);
  return new GgmlError("BACKEND", new TextDecoder().decode(bytes.slice(0, bytes.indexOf(0))));
}

/**
 * koffi aborts the process if a thread is terminated while it loads. When a user terminates a worker, its helpers go
 * with it and no handler runs, but not before a native call of its own has returned. So its helpers wait at this gate,
 * and load koffi only while their owner is inside such a call: see `escort.ts`.
 */

/** The gate's words. Each of the others counts helpers, in the order of their asking. */
export const GATE = { kernelResult: 0, asked: 1, called: 2, admitted: 3, finished: 4, words: 5 } as const;

export function createGate(): Int32Array {
  return new Int32Array(new SharedArrayBuffer(GATE.words * Int32Array.BYTES_PER_ELEMENT));
}

/** In a helper: waits for its owner's escort, and then does a short action. */
export function passGate(gate: Int32Array, action: () => void): void {
  const turn = Atomics.add(gate, GATE.asked, 1) + 1;
  for (let called = 0; called < turn; called = Atomics.load(gate, GATE.called)) Atomics.wait(gate, GATE.called, called);
  // Native code cannot wake a thread, so the owner calls just before it admits.
  while (Atomics.load(gate, GATE.admitted) < turn);
  try {
    action();
  } finally {
    Atomics.add(gate, GATE.finished, 1);
  }
}
