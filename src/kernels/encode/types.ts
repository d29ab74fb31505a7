// Which conversions have an encoder kernel. A leaf module, so that a caller can ask before it loads the kernels.
import { BLOCK_FORMATS } from "../../dtypes/codec.js";
import { type DType, isQuantized, type QuantizedDType } from "../../dtypes/layout.js";
import type { FloatElement } from "../language/emitter.js";

export interface Encoding {
  readonly from: FloatElement;
  readonly to: QuantizedDType;
}

/** True for a quantised type whose format describes its method. */
export function isEncodedType(dtype: DType): dtype is QuantizedDType {
  return isQuantized(dtype) && BLOCK_FORMATS[dtype].method !== undefined;
}

export function hasEncoderKernel<T extends { from: DType; to: DType }>(types: T): types is T & Encoding {
  const { from, to } = types;
  return (from === "f32" || from === "f16" || from === "bf16") && isEncodedType(to);
}
