/** A chunk in shared memory, cut into pieces that threads claim as they come free. */
import { bytesFor } from "../dtypes/layout.js";
import { type Chunk, transcode, unitLengthOf } from "../formats/tensors/transcode.js";

/** A few milliseconds of the slowest encoder. */
const PIECE_VALUES = 4096;
const UNCLAIMED = 0;

export interface SharedChunk {
  readonly chunk: Chunk;
  readonly stored: Uint8Array;
  readonly bytes: Uint8Array;
  /** For each piece, the thread that has claimed it, counting from 1; negated if the encoder refused the piece. */
  readonly claims: Int32Array;
}

export interface Request extends SharedChunk {
  readonly thread: number;
}

function pieceLength(chunk: Chunk): number {
  const unit = unitLengthOf(chunk);
  return Math.ceil(PIECE_VALUES / unit) * unit;
}

export function createClaims(chunk: Chunk): Int32Array {
  const pieces = Math.ceil(chunk.count / pieceLength(chunk));
  return new Int32Array(new SharedArrayBuffer(pieces * Int32Array.BYTES_PER_ELEMENT));
}

export function encodePiece({ chunk, stored, bytes }: SharedChunk, piece: number): void {
  const start = piece * pieceLength(chunk);
  const part = { ...chunk, first: chunk.first + start, count: Math.min(pieceLength(chunk), chunk.count - start) };
  transcode(part, stored.subarray(bytesFor(chunk.from, start)), bytes.subarray(bytesFor(chunk.to, start)));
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
