// ggml.h: element types, and converting rows of them.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { decode } from "../../dtypes/codec.js";
import { fromBf16Bits, fromF16Bits, toBf16Bits, toF16Bits } from "../../dtypes/half.js";
import { bytesFor, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import * as constants from "../constants.js";
import { bytesAt } from "../core/arguments.js";
import { type FromFloat, rowDecoder, rowEncoder, type ToFloat } from "../core/rows.js";
import { dtypeOf } from "../types.js";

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

const VALIDATED_AT_ONCE = 2 ** 14;

/** Whether the bytes are whole blocks, all of whose values are finite. */
export function ggml_validate_row_data(type: number, data: ArrayBufferView, nbytes: number): boolean {
  const dtype = dtypeOf(type);
  const bytes = bytesAt("ggml_validate_row_data", data, nbytes);
  const count = (nbytes / ggml_type_size(type)) * ggml_blck_size(type);
  if (nbytes % ggml_type_size(type) !== 0) return false;
  const stage = new Float64Array(VALIDATED_AT_ONCE);
  for (let start = 0; start < count; start += stage.length) {
    const values = stage.subarray(0, count - start);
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
