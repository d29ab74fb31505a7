import { decodeToArray } from "../../src/dtypes/arrays.js";
import { canEncode, encode } from "../../src/dtypes/codec.js";
import { bytesFor, DTYPES, type DType, isQuantized } from "../../src/dtypes/layout.js";
import type { Floats } from "../../src/dtypes/plain.js";

export const QUANTIZED = DTYPES.filter(isQuantized);
export const ENCODABLE = QUANTIZED.filter(canEncode);
/** The types whose scales are searched for, so that their bytes differ from ggml's. */
export const SEARCHED = ENCODABLE.filter((dtype) => /^(q[2-6]_k|iq4)/.test(dtype));
export const EXACT = ENCODABLE.filter((dtype) => !SEARCHED.includes(dtype));

/** Into unaligned, shared memory that holds old bytes, which is the hardest case. */
export function encoded(dtype: DType, values: Floats): Uint8Array {
  const bytes = new Uint8Array(new SharedArrayBuffer(1 + bytesFor(dtype, values.length)), 1).fill(0xff);
  encode(dtype, values, bytes);
  return bytes;
}

export function decoded(dtype: DType, bytes: Uint8Array): number[] {
  return Array.from<number | bigint, number>(decodeToArray(dtype, bytes), Number);
}

export function roundTripError(dtype: DType, values: Float32Array): number {
  const squares = decoded(dtype, encoded(dtype, values)).map((value, i) => (value - values[i]) ** 2);
  return Math.sqrt(squares.reduce((sum, square) => sum + square) / values.length);
}
