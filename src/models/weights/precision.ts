import type { DType, TensorInfo } from "../../index.js";

/** Decides what a weight is converted to. */
export type Role = "matrix" | "vocabulary" | "exact";

export const WEIGHT_TYPES = ["f32", "f16", "bf16", "q8_0", "q4_0"] as const;

/** What a model's matrices can be converted to while they load. */
export type WeightType = (typeof WEIGHT_TYPES)[number];

const BLOCK_LENGTH = 32;

export function dtypeFor(role: Role, stored: TensorInfo, type: WeightType | undefined): DType {
  if (role === "exact") return "f32";
  if (type !== "q8_0" && type !== "q4_0") return type ?? stored.dtype;
  if (stored.shape[1] % BLOCK_LENGTH !== 0) return stored.dtype === "f32" ? "f16" : stored.dtype;
  return role === "vocabulary" ? "q8_0" : type;
}
