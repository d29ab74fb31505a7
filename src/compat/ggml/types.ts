// ggml.h: element types, and converting and quantising rows of them.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { decode, encode, needsImportance } from "../../dtypes/codec.js";
import { fromBf16Bits, fromF16Bits, toBf16Bits, toF16Bits } from "../../dtypes/half.js";
import { bytesFor, hasWholeBlocks, isInteger, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { withContext } from "../../formats/messages.js";
import { isEncodedType } from "../../kernels/encode/types.js";
import { encodeOnKernelsSync } from "../../quantize/kernel-encoder.js";
import * as constants from "../constants.js";
import { bytesAt, dtypeOf, type FromFloat, floatsAt, rowDecoder, rowEncoder, type ToFloat } from "../core/arguments.js";

/** C's `struct ggml_type_traits`. */
export interface GgmlTypeTraits {
  readonly type_name: string;
  readonly blck_size: number;
  readonly blck_size_interleave: number;
  readonly type_size: number;
  readonly is_quantized: boolean;
  readonly to_float: ToFloat;
  readonly from_float_ref: FromFloat;
}

export function ggml_blck_size(type: number): number {
  return LAYOUTS[dtypeOf(type)].blockLength;
}

export function ggml_type_size(type: number): number {
  return LAYOUTS[dtypeOf(type)].blockBytes;
}

export function ggml_type_sizef(type: number): number {
  return ggml_type_size(type) / ggml_blck_size(type);
}

export function ggml_row_size(type: number, ne: number): number {
  const block = ggml_blck_size(type);
  if (checkInteger(["ggml_row_size", "ne"], ne, 0) % block === 0) return bytesFor(dtypeOf(type), ne);
  throw new GgmlError("SHAPE", `ggml_row_size: a row of ${dtypeOf(type)} is whole blocks of ${block}, but ne is ${ne}`);
}

export function ggml_type_name(type: number): string {
  return dtypeOf(type).replace(/_k$/, "_K");
}

export function ggml_is_quantized(type: number): boolean {
  return isQuantized(dtypeOf(type));
}

export function ggml_ftype_to_ggml_type(ftype: number): number {
  const values: Readonly<Record<string, number>> = constants;
  const name = Object.keys(values).find((key) => key.startsWith("GGML_FTYPE_") && values[key] === ftype);
  const type = name && values[name.replace(/FTYPE_(ALL|MOSTLY)/, "TYPE")];
  if (typeof type === "number" && name?.match(/_(ALL|MOSTLY)_/)) return type;
  throw new GgmlError("DTYPE", `ggml_ftype_to_ggml_type: ${name ?? String(ftype)} stands for no single type`);
}

export function ggml_get_type_traits(type: number): GgmlTypeTraits {
  const dtype = dtypeOf(type);
  return {
    type_name: ggml_type_name(type),
    blck_size: ggml_blck_size(type),
    blck_size_interleave: 0,
    type_size: ggml_type_size(type),
    is_quantized: isQuantized(dtype),
    to_float: rowDecoder("to_float", dtype),
    from_float_ref: rowEncoder("from_float_ref", dtype),
  };
}

const VALIDATION_CHUNK = 2 ** 14;

/** Whether the bytes are whole blocks, all of whose values are finite. */
export function ggml_validate_row_data(type: number, data: ArrayBufferView, nbytes: number): boolean {
  const dtype = dtypeOf(type);
  const bytes = bytesAt("ggml_validate_row_data", data, nbytes);
  const count = (nbytes / ggml_type_size(type)) * ggml_blck_size(type);
  if (nbytes % ggml_type_size(type) !== 0) return false;
  const scratch = new Float64Array(VALIDATION_CHUNK);
  for (let start = 0; start < count; start += scratch.length) {
    const values = scratch.subarray(0, count - start);
    decode(dtype, bytes.subarray(bytesFor(dtype, start)), values);
    if (!values.every(Number.isFinite)) return false;
  }
  return true;
}

/** An f16 is its 16 bits, as a number. */
export function ggml_fp16_to_fp32(bits: number): number {
  return fromF16Bits(bits & 0xffff);
}

export function ggml_fp32_to_fp16(value: number): number {
  return toF16Bits(Math.fround(value));
}

/** A bf16 is C's struct, or just its bits. */
export function ggml_bf16_to_fp32(value: { readonly bits: number } | number): number {
  return fromBf16Bits(typeof value === "number" ? value : value?.bits);
}

export function ggml_fp32_to_bf16(value: number): { bits: number } {
  return { bits: toBf16Bits(Math.fround(value)) };
}

export const ggml_fp16_to_fp32_row: ToFloat = rowDecoder("ggml_fp16_to_fp32_row", "f16");
export const ggml_fp32_to_fp16_row: FromFloat = rowEncoder("ggml_fp32_to_fp16_row", "f16");
export const ggml_bf16_to_fp32_row: ToFloat = rowDecoder("ggml_bf16_to_fp32_row", "bf16");
export const ggml_fp32_to_bf16_row: FromFloat = rowEncoder("ggml_fp32_to_bf16_row", "bf16");
export const ggml_fp32_to_bf16_row_ref: FromFloat = rowEncoder("ggml_fp32_to_bf16_row_ref", "bf16");

/** Only checks the type, since an encoder prepares itself when it is first used. */
export function ggml_quantize_init(type: number): void {
  dtypeOf(type);
}

/** Does nothing. */
export function ggml_quantize_free(): void {}

export function ggml_quantize_requires_imatrix(type: number): boolean {
  return needsImportance(dtypeOf(type));
}

/**
 * Encodes `nrows` rows, from element `start` of `src`, to the same rows of `dst`. Returns the number of bytes written.
 * @param imatrix The importance of each of the `n_per_row` columns, or null.
 */
export function ggml_quantize_chunk(
  type: number,
  src: ArrayBufferView,
  dst: ArrayBufferView,
  start: number,
  nrows: number,
  n_per_row: number,
  imatrix: ArrayBufferView | null,
): number {
  const caller = "ggml_quantize_chunk";
  const dtype = dtypeOf(type);
  const count = checkInteger([caller, "nrows"], nrows, 0) * checkInteger([caller, "n_per_row"], n_per_row, 0);
  if (isInteger(dtype)) throw new GgmlError("DTYPE", `${caller}: ${dtype} is not a quantised or floating-point type`);
  if (!hasWholeBlocks(dtype, [n_per_row])) {
    const rule = `a row of ${dtype} is whole blocks of ${LAYOUTS[dtype].blockLength}`;
    throw new GgmlError("SHAPE", `${caller}: ${rule}, but n_per_row is ${n_per_row}; use smaller blocks, or f16`);
  }
  if (checkInteger([caller, "start"], start, 0) > 0 && start % n_per_row !== 0) {
    const rule = `start counts elements, in whole rows of ${n_per_row}`;
    throw new GgmlError("ARGUMENT", `${caller}: ${rule}, but it is ${start}`);
  }
  if (!imatrix && needsImportance(dtype)) {
    throw new GgmlError("ARGUMENT", `${caller}: ${dtype} needs an imatrix, with one weight for each column`);
  }
  const values = floatsAt(`${caller}: src`, src, start + count).subarray(start);
  const bytes = bytesAt(`${caller}: dst`, dst, bytesFor(dtype, start + count)).subarray(bytesFor(dtype, start));
  const importance = imatrix ? floatsAt(`${caller}: imatrix`, imatrix, n_per_row) : undefined;
  withContext(caller, () => {
    if (!importance && isEncodedType(dtype)) encodeOnKernelsSync(dtype, values, bytes, start);
    else if (count > 0) encode(dtype, values, bytes, start, importance);
  });
  return bytes.length;
}
