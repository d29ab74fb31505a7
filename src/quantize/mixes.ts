import { GgmlError } from "../base/errors.js";
import { DTYPES, type DType, isFloat, isQuantized, type PlainDType, type QuantizedDType } from "../dtypes/layout.js";
import { describe } from "../formats/messages.js";

/** The mixes that are not named after a dtype, and the dtype of most of their tensors. */
const BLENDS = {
  q2_k_s: "q2_k",
  q3_k_s: "q3_k",
  q3_k_m: "q3_k",
  q3_k_l: "q3_k",
  q4_k_s: "q4_k",
  q4_k_m: "q4_k",
  q5_k_s: "q5_k",
  q5_k_m: "q5_k",
  iq2_m: "iq2_s",
  iq3_xs: "iq3_s",
  iq3_m: "iq3_s",
  mxfp4_moe: "mxfp4",
} as const;

/** What a model can be quantised to: a floating-point or quantised dtype, or one of llama.cpp's mixes. */
export type QuantizeType = Extract<PlainDType, `${string}f${string}`> | QuantizedDType | keyof typeof BLENDS;

const ALIASES: Partial<Record<QuantizeType, QuantizeType>> = { q3_k: "q3_k_m", q4_k: "q4_k_m", q5_k: "q5_k_m" };

/** The values of `general.file_type`. */
const FILE_TYPES: Partial<Record<QuantizeType, number>> = {
  f32: 0,
  f16: 1,
  q4_0: 2,
  q4_1: 3,
  q8_0: 7,
  q5_0: 8,
  q5_1: 9,
  q2_k: 10,
  q3_k_s: 11,
  q3_k_m: 12,
  q3_k_l: 13,
  q4_k_s: 14,
  q4_k_m: 15,
  q5_k_s: 16,
  q5_k_m: 17,
  q6_k: 18,
  iq2_xxs: 19,
  iq2_xs: 20,
  q2_k_s: 21,
  iq3_xs: 22,
  iq3_xxs: 23,
  iq1_s: 24,
  iq4_nl: 25,
  iq3_s: 26,
  iq3_m: 27,
  iq2_s: 28,
  iq2_m: 29,
  iq4_xs: 30,
  iq1_m: 31,
  bf16: 32,
  tq1_0: 36,
  tq2_0: 37,
  mxfp4: 38,
  mxfp4_moe: 38,
  nvfp4: 39,
  q1_0: 40,
  q2_0: 41,
};

export interface Mix {
  readonly name: QuantizeType;
  /** The dtype of a tensor that no rule names. */
  readonly base: DType;
  /** Undefined if llama.cpp has no number for it. */
  readonly fileType: number | undefined;
}

export function parseMix(type: unknown): Mix {
  const names = [...DTYPES.filter((dtype) => isFloat(dtype) || isQuantized(dtype)), ...Object.keys(BLENDS)];
  const given = (typeof type === "string" ? type.toLowerCase() : "") as QuantizeType;
  if (!names.includes(given)) {
    throw new GgmlError("DTYPE", `cannot quantise a model to ${describe(type)}; the types are ${names.join(", ")}`);
  }
  const name = ALIASES[given] ?? given;
  return {
    name,
    base: name in BLENDS ? BLENDS[name as keyof typeof BLENDS] : (name as DType),
    fileType: FILE_TYPES[name],
  };
}
