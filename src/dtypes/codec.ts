// Decodes and encodes arrays of any dtype in plain TypeScript, with checks. The scalar block formats do the work.
import { GgmlError } from "../base/errors.js";
import { absMax, argAbsMax, type BlockFormat } from "./blocks/format.js";
import * as fp4 from "./blocks/fp4.js";
import * as iQuants from "./blocks/i-quants.js";
import * as kQuants from "./blocks/k-quants.js";
import * as linear from "./blocks/linear.js";
import { bytesFor, type DType, isQuantized, LAYOUTS, type QuantizedDType } from "./layout.js";
import { type FloatArray, PLAIN_FORMATS } from "./plain.js";

export const BLOCK_FORMATS: Readonly<Record<QuantizedDType, BlockFormat>> = {
  ...linear,
  ...fp4,
  ...kQuants,
  ...iQuants,
};

/** Blocks are staged here, so that the formats see only Float32Arrays and small indices. A multiple of every block. */
const staging = new Float32Array(4096);
const stagingBits = new Int32Array(staging.buffer);

/** Whether the type is unusable without an importance matrix. ggml requires one for the same types. */
export function needsImportance(dtype: DType): boolean {
  return dtype === "iq1_s" || dtype === "iq2_xxs" || dtype === "iq2_xs";
}

export function bytesOf(view: ArrayBufferView): Uint8Array {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}

export function dataViewOf(view: ArrayBufferView): DataView {
  return new DataView(view.buffer, view.byteOffset, view.byteLength);
}

/** Fills `values`, which must be whole blocks, from the start of `bytes`. */
export function decode(dtype: DType, bytes: Uint8Array, values: FloatArray): void {
  checkSizes(dtype, values, bytes);
  if (isQuantized(dtype)) decodeBlocks(dtype, bytes, values);
  else if (isStoredAs(dtype, values)) bytesOf(values).set(bytes.subarray(0, values.byteLength));
  else PLAIN_FORMATS[dtype].decode(dataViewOf(bytes), values);
}

/**
 * Writes `values`, which must be whole blocks, to the start of `bytes`.
 * @param firstIndex The index of `values[0]` in its tensor, for error messages.
 * @param importance The weight of each column's squared error. `values` starts at a row, and rows are this long. Types
 * that cannot use it ignore it.
 */
export function encode(
  dtype: DType,
  values: FloatArray,
  bytes: Uint8Array,
  firstIndex = 0,
  importance?: Float32Array,
): void {
  checkSizes(dtype, values, bytes);
  if (importance) checkImportance(dtype, importance);
  if (isQuantized(dtype)) encodeBlocks(dtype, values, bytes, firstIndex, importance);
  else if (isStoredAs(dtype, values)) bytes.set(bytesOf(values));
  else PLAIN_FORMATS[dtype].encode(values, dataViewOf(bytes));
}

function isStoredAs(dtype: DType, values: FloatArray): boolean {
  return dtype === (values.BYTES_PER_ELEMENT === 4 ? "f32" : "f64");
}

function checkSizes(dtype: DType, values: FloatArray, bytes: Uint8Array): void {
  const { blockLength } = LAYOUTS[dtype];
  if (values.length % blockLength !== 0) {
    throw new GgmlError("SHAPE", `${dtype} takes whole blocks of ${blockLength} values, but got ${values.length}`);
  }
  const needed = bytesFor(dtype, values.length);
  if (bytes.length < needed) {
    throw new GgmlError(
      "ARGUMENT",
      `${values.length} values of ${dtype} take ${needed} bytes, but got ${bytes.length}`,
    );
  }
}

function checkImportance(dtype: DType, importance: Float32Array): void {
  const { blockLength } = LAYOUTS[dtype];
  if (importance.length === 0 || importance.length % blockLength !== 0) {
    const rule = `importance takes one weight a column, and a row of ${dtype} is whole blocks of ${blockLength}`;
    throw new GgmlError("SHAPE", `${rule}, but got ${importance.length} weights`);
  }
  for (let column = 0; column < importance.length; column++) {
    if (importance[column] >= 0 && importance[column] < Number.POSITIVE_INFINITY) continue;
    const problem = `the importance of column ${column} is ${importance[column]}, but must be finite and not negative`;
    throw new GgmlError("ARGUMENT", `cannot quantise to ${dtype}: ${problem}`);
  }
}

function decodeBlocks(dtype: QuantizedDType, bytes: Uint8Array, values: FloatArray): void {
  const decodeBlock = BLOCK_FORMATS[dtype].decode;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  for (let start = 0; start < values.length; start += staging.length) {
    const count = Math.min(staging.length, values.length - start);
    const blocks = bytes.subarray(bytesFor(dtype, start));
    for (let first = 0, at = 0; first < count; first += blockLength, at += blockBytes) {
      decodeBlock(blocks, at, staging, first);
    }
    values.set(staging.subarray(0, count), start);
  }
}

/** A floor for the weights, so that a column of zero importance is still rounded to a nearby level. */
const MIN_WEIGHT = 2 ** -30;

/** The weights for each block of a row, normalised to a maximum of 1. If all are zero, they become uniform. */
function blockWeights(importance: Float32Array, blockLength: number): Float32Array[] {
  const max = absMax(importance, 0, importance.length) || 1;
  const weights = importance.map((weight) => Math.max(weight / max, MIN_WEIGHT));
  return Array.from({ length: weights.length / blockLength }, (_, block) =>
    weights.subarray(block * blockLength, (block + 1) * blockLength),
  );
}

function encodeBlocks(
  dtype: QuantizedDType,
  values: FloatArray,
  bytes: Uint8Array,
  firstIndex: number,
  importance?: Float32Array,
): void {
  const encodeBlock = BLOCK_FORMATS[dtype].encode;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const rowWeights = importance && blockWeights(importance, blockLength);
  const errorAt = (index: number): GgmlError => {
    const problem = Number.isFinite(values[index]) ? "is too large for a block's scale" : "is not finite";
    const value = `the value ${values[index]} at index ${firstIndex + index}`;
    return new GgmlError("ARGUMENT", `cannot quantise to ${dtype}: ${value} ${problem}`);
  };
  for (let start = 0; start < values.length; start += staging.length) {
    const count = Math.min(staging.length, values.length - start);
    staging.set(values.subarray(start, start + count));
    if (!isStagingFinite(count)) throw errorAt(start + staging.findIndex((value) => !Number.isFinite(value)));
    const blocks = bytes.subarray(bytesFor(dtype, start));
    for (let first = 0, at = 0; first < count; first += blockLength, at += blockBytes) {
      const weights = rowWeights?.[((start + first) / blockLength) % rowWeights.length];
      if (!encodeBlock(staging, first, blocks, at, weights))
        throw errorAt(start + argAbsMax(staging, first, blockLength));
    }
  }
}

/** Adding one to an exponent of all ones carries into the sign bit. */
function isStagingFinite(count: number): boolean {
  let carries = 0;
  for (let i = 0; i < count; i++) carries |= (stagingBits[i] & 0x7f800000) + 0x00800000;
  return carries >= 0;
}
