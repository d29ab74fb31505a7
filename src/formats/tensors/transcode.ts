import { decode, encode } from "../../dtypes/codec.js";
import { bytesFor, type DType, LAYOUTS } from "../../dtypes/layout.js";
import { forTensor } from "./lazy-tensor.js";

/** How a tensor changes its dtype. It is plain data, so that it can go to another thread. */
export interface Conversion {
  readonly name: string;
  readonly from: DType;
  readonly to: DType;
  /** One weight a column. */
  readonly importance: Float32Array | undefined;
}

/** `count` values from index `first`, both in whole units. */
export interface Chunk extends Conversion {
  readonly first: number;
  readonly count: number;
}

/** Types with values that f32 cannot hold. */
const WIDE_TYPES: ReadonlySet<DType> = new Set(["i32", "i64", "f64"]);

/** The fewest values that can be converted on their own. */
export function unitLengthOf({ from, to, importance }: Conversion): number {
  // Block lengths are powers of two, so the longer holds whole blocks of both.
  return Math.max(LAYOUTS[from].blockLength, LAYOUTS[to].blockLength, importance?.length ?? 0);
}

let spare: WeakRef<ArrayBuffer> | undefined;

function decoded({ from, count }: Chunk, stored: Uint8Array): Float32Array | Float64Array {
  const Values = WIDE_TYPES.has(from) ? Float64Array : Float32Array;
  if (from === "f32" || from === "f64") return new Values(stored.buffer as ArrayBuffer, stored.byteOffset, count);
  let buffer = spare?.deref();
  if (!buffer || buffer.byteLength < count * Values.BYTES_PER_ELEMENT) {
    buffer = new ArrayBuffer(count * Values.BYTES_PER_ELEMENT);
    spare = new WeakRef(buffer);
  }
  const values = new Values(buffer, 0, count);
  decode(from, stored.subarray(0, bytesFor(from, count)), values);
  return values;
}

/** Converts a chunk with the plain codecs. `stored` is aligned to its elements. */
export function transcode(chunk: Chunk, stored: Uint8Array, bytes: Uint8Array): void {
  forTensor(chunk.name, () => encode(chunk.to, decoded(chunk, stored), bytes, chunk.first, chunk.importance));
}

/** A few milliseconds of the slowest encoder. */
const PIECE_VALUES = 4096;

export function pieceLength(conversion: Conversion): number {
  const unit = unitLengthOf(conversion);
  return Math.ceil(PIECE_VALUES / unit) * unit;
}

/** Converts one piece of a chunk. The arrays hold the whole chunk. */
export function transcodePiece(chunk: Chunk, stored: Uint8Array, bytes: Uint8Array, piece: number): void {
  const start = piece * pieceLength(chunk);
  const part = { ...chunk, first: chunk.first + start, count: Math.min(pieceLength(chunk), chunk.count - start) };
  transcode(part, stored.subarray(bytesFor(chunk.from, start)), bytes.subarray(bytesFor(chunk.to, start)));
}
