// Which conversions have an encoder kernel. A leaf module, so that a caller can ask before it loads the kernels.
import type { DType } from "../../dtypes/layout.js";
import type { FloatElement } from "../language/emitter.js";

const ENCODED_TYPES = ["q8_0", "q4_0", "q4_k"] as const;
export type EncodedType = (typeof ENCODED_TYPES)[number];

export interface Encoding {
  readonly from: FloatElement;
  readonly to: EncodedType;
}

export function isEncodedType(dtype: DType): dtype is EncodedType {
  return ENCODED_TYPES.some((each) => each === dtype);
}

export function hasEncoderKernel<T extends { from: DType; to: DType }>(types: T): types is T & Encoding {
  const { from, to } = types;
  return (from === "f32" || from === "f16" || from === "bf16") && isEncodedType(to);
}
