/** A chunk in shared memory, cut into pieces that threads claim as they come free. */
import { bytesFor } from "../dtypes/layout.js";
import { sliceLength, type TranscodeChunk, transcodeSlice } from "../formats/tensors/recode.js";

const UNCLAIMED = 0;

export interface SharedChunk {
  readonly chunk: TranscodeChunk;
  /** See `partsOf`. It is no typed array, since Deno visits each element of one that is sent to a worker. */
  readonly memory: SharedArrayBuffer;
  /** For each piece, the thread that has claimed it, counting from 1; negated if the encoder refused the piece. */
  readonly claims: Int32Array;
}

export interface Request extends SharedChunk {
  readonly thread: number;
}

export function createClaims(chunk: TranscodeChunk): Int32Array {
  const pieces = Math.ceil(chunk.count / sliceLength(chunk));
  return new Int32Array(new SharedArrayBuffer(pieces * Int32Array.BYTES_PER_ELEMENT));
}

/** The chunk as it is stored, and after that the room for its encoding. */
export function partsOf({ chunk, memory }: SharedChunk): { stored: Uint8Array; bytes: Uint8Array } {
  const stored = new Uint8Array(memory, 0, bytesFor(chunk.from, chunk.count));
  return { stored, bytes: new Uint8Array(memory, stored.length, bytesFor(chunk.to, chunk.count)) };
}

export function encodePiece(shared: SharedChunk, piece: number): void {
  const { stored, bytes } = partsOf(shared);
  transcodeSlice(shared.chunk, stored, bytes, piece);
}

/** Encodes a piece, unless another thread has claimed it. */
export function tryPiece(shared: SharedChunk, piece: number, thread: number): void {
  if (Atomics.compareExchange(shared.claims, piece, UNCLAIMED, thread) !== UNCLAIMED) return;
  try {
    encodePiece(shared, piece);
  } catch {
    // The caller tries it again, once no thread is at work, and so gets the error that one thread would have.
    Atomics.store(shared.claims, piece, -thread);
  }
}
