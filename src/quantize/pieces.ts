/** A chunk in shared memory, cut into pieces that threads claim as they come free. */
import { type Chunk, pieceLength, transcodePiece } from "../formats/tensors/transcode.js";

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

export function createClaims(chunk: Chunk): Int32Array {
  const pieces = Math.ceil(chunk.count / pieceLength(chunk));
  return new Int32Array(new SharedArrayBuffer(pieces * Int32Array.BYTES_PER_ELEMENT));
}

export function encodePiece({ chunk, stored, bytes }: SharedChunk, piece: number): void {
  transcodePiece(chunk, stored, bytes, piece);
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
