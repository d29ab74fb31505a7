// What the encoder pool and its workers share: a chunk in shared memory, whose slices are claimed atomically.
import { bytesFor } from "../dtypes/layout.js";
import { sliceLength, type TranscodeChunk, transcodeSlice } from "../formats/tensors/recode.js";

const UNCLAIMED = 0;

export interface SharedChunk {
  readonly chunk: TranscodeChunk;
  /** See `buffersOf`. Not a typed array, since Deno visits every element of one that is posted to a worker. */
  readonly memory: SharedArrayBuffer;
  /** For each slice, the thread that claimed it, counting from 1; negated if encoding the slice threw. */
  readonly claims: Int32Array;
}

export interface EncodeRequest extends SharedChunk {
  readonly thread: number;
}

export function createClaims(chunk: TranscodeChunk): Int32Array {
  const slices = Math.ceil(chunk.count / sliceLength(chunk));
  return new Int32Array(new SharedArrayBuffer(slices * Int32Array.BYTES_PER_ELEMENT));
}

/** The chunk's input bytes, and after them its output. */
export function buffersOf({ chunk, memory }: SharedChunk): { stored: Uint8Array; bytes: Uint8Array } {
  const stored = new Uint8Array(memory, 0, bytesFor(chunk.from, chunk.count));
  return { stored, bytes: new Uint8Array(memory, stored.length, bytesFor(chunk.to, chunk.count)) };
}

export function encodeSlice(shared: SharedChunk, slice: number): void {
  const { stored, bytes } = buffersOf(shared);
  transcodeSlice(shared.chunk, stored, bytes, slice);
}

/** Encodes a slice, unless another thread has claimed it. */
export function claimAndEncode(shared: SharedChunk, slice: number, thread: number): void {
  if (Atomics.compareExchange(shared.claims, slice, UNCLAIMED, thread) !== UNCLAIMED) return;
  try {
    encodeSlice(shared, slice);
  } catch {
    // The caller retries the slice once all threads are done, and so throws the error that a single thread would.
    Atomics.store(shared.claims, slice, -thread);
  }
}
