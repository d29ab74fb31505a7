import { GgmlError } from "../base/errors.js";
import type { BlockFormat } from "./blocks/format.js";
import { peakIndex, peakMagnitude } from "./blocks/format.js";
import * as fp4 from "./blocks/fp4.js";
import * as iQuants from "./blocks/i-quants.js";
import * as kQuants from "./blocks/k-quants.js";
import * as linear from "./blocks/linear.js";
import { bytesFor, type DType, isQuantized, LAYOUTS, type QuantizedDType } from "./layout.js";
import { type Floats, PLAIN_FORMATS } from "./plain.js";

export const BLOCK_FORMATS: Readonly<Record<QuantizedDType, BlockFormat>> = {
  ...linear,
  ...fp4,
  ...kQuants,
  ...iQuants,
};

/** Blocks pass through here, so that a format meets only f32 values and small indices. A multiple of every block. */
const stage = new Float32Array(4096);
const stageBits = new Int32Array(stage.buffer);

/** Whether a model in this type is too poor to use unless it was encoded with importance. ggml insists on it. */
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
export function decode(dtype: DType, bytes: Uint8Array, values: Floats): void {
  checkSizes(dtype, values, bytes);
  if (isQuantized(dtype)) decodeBlocks(dtype, bytes, values);
  else if (isStoredAs(dtype, values)) bytesOf(values).set(bytes.subarray(0, values.byteLength));
  else PLAIN_FORMATS[dtype].decode(dataViewOf(bytes), values);
}

/**
 * Writes `values`, which must be whole blocks, to the start of `bytes`.
 * @param firstIndex Where `values` starts in its tensor, for the error that a value which cannot be quantised gets.
 * @param importance How much the squared error in each column matters. `values` starts at a row, and rows are this
 * long. Types that have no use for it ignore it.
 */
export function encode(
  dtype: DType,
  values: Floats,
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

function isStoredAs(dtype: DType, values: Floats): boolean {
  return dtype === (values.BYTES_PER_ELEMENT === 4 ? "f32" : "f64");
}

function checkSizes(dtype: DType, values: Floats, bytes: Uint8Array): void {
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
    const fault = `the importance of column ${column} is ${importance[column]}, but must be finite and not negative`;
    throw new GgmlError("ARGUMENT", `cannot quantise to ${dtype}: ${fault}`);
  }
}

function decodeBlocks(dtype: QuantizedDType, bytes: Uint8Array, values: Floats): void {
  const decodeBlock = BLOCK_FORMATS[dtype].decode;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  for (let start = 0; start < values.length; start += stage.length) {
    const count = Math.min(stage.length, values.length - start);
    const blocks = bytes.subarray(bytesFor(dtype, start));
    for (let first = 0, at = 0; first < count; first += blockLength, at += blockBytes) {
      decodeBlock(blocks, at, stage, first);
    }
    values.set(stage.subarray(0, count), start);
  }
}

/** The least weight of a column, so that one without importance is still rounded to a level near it. */
const LEAST_WEIGHT = 2 ** -30;

/** The weights for each block of a row, as fractions of the greatest. Where all are zero, all matter equally. */
function blockWeights(importance: Float32Array, blockLength: number): Float32Array[] {
  const greatest = peakMagnitude(importance, 0, importance.length) || 1;
  const weights = importance.map((weight) => Math.max(weight / greatest, LEAST_WEIGHT));
  return Array.from({ length: weights.length / blockLength }, (_, block) =>
    weights.subarray(block * blockLength, (block + 1) * blockLength),
  );
}

function encodeBlocks(
  dtype: QuantizedDType,
  values: Floats,
  bytes: Uint8Array,
  firstIndex: number,
  importance?: Float32Array,
): void {
  const encodeBlock = BLOCK_FORMATS[dtype].encode;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const rowWeights = importance && blockWeights(importance, blockLength);
  const refusal = (index: number): GgmlError => {
    const fault = Number.isFinite(values[index]) ? "is too large for a block's scale" : "is not finite";
    const value = `the value ${values[index]} at index ${firstIndex + index}`;
    return new GgmlError("ARGUMENT", `cannot quantise to ${dtype}: ${value} ${fault}`);
  };
  for (let start = 0; start < values.length; start += stage.length) {
    const count = Math.min(stage.length, values.length - start);
    stage.set(values.subarray(start, start + count));
    if (!isStageFinite(count)) throw refusal(start + stage.findIndex((value) => !Number.isFinite(value)));
    const blocks = bytes.subarray(bytesFor(dtype, start));
    for (let first = 0, at = 0; first < count; first += blockLength, at += blockBytes) {
      const weights = rowWeights?.[((start + first) / blockLength) % rowWeights.length];
      if (!encodeBlock(stage, first, blocks, at, weights)) throw refusal(start + peakIndex(stage, first, blockLength));
    }
  }
}

/** Adding one to an exponent of all ones carries into the sign bit. */
function isStageFinite(count: number): boolean {
  let carries = 0;
  for (let i = 0; i < count; i++) carries |= (stageBits[i] & 0x7f800000) + 0x00800000;
  return carries >= 0;
}
