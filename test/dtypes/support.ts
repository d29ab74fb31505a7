import { decodeToArray } from "../../src/dtypes/arrays.js";
import { encode } from "../../src/dtypes/codec.js";
import { bytesFor, DTYPES, type DType, isQuantized } from "../../src/dtypes/layout.js";
import type { FloatArray } from "../../src/dtypes/plain.js";

export const QUANTIZED = DTYPES.filter(isQuantized);
export const GRIDS = QUANTIZED.filter((dtype) => /^iq[123]/.test(dtype));
/** The types whose scales are searched for, so that their bytes differ from ggml's. */
export const SEARCHED = QUANTIZED.filter((dtype) => /^(q[2-6]_k|iq)/.test(dtype));
export const EXACT = QUANTIZED.filter((dtype) => !SEARCHED.includes(dtype));
/** The types in which ggml uses importance. */
export const WEIGHTED = QUANTIZED.filter((dtype) => SEARCHED.includes(dtype) || /^q[45]_[01]/.test(dtype));

/** Into unaligned, shared memory that holds old bytes, which is the hardest case. */
export function encoded(dtype: DType, values: FloatArray, importance?: Float32Array): Uint8Array {
  const bytes = new Uint8Array(new SharedArrayBuffer(1 + bytesFor(dtype, values.length)), 1).fill(0xff);
  encode(dtype, values, bytes, 0, importance);
  return bytes;
}

export function decoded(dtype: DType, bytes: Uint8Array): number[] {
  return Array.from<number | bigint, number>(decodeToArray(dtype, bytes), Number);
}

/** The root mean square, with each column's squares multiplied by its one of `weights`. */
export function roundTripError(
  dtype: DType,
  values: Float32Array,
  importance?: Float32Array,
  weights: ArrayLike<number> = [1],
): number {
  const results = decoded(dtype, encoded(dtype, values, importance));
  const squares = results.map((value, i) => weights[i % weights.length] * (value - values[i]) ** 2);
  return Math.sqrt(squares.reduce((sum, square) => sum + square) / values.length);
}
