// Quantisation mixes, such as q4_k_m: a base type, and rules that give some weights another. The rules give the types
// that llama-quantize does, so that a mix's name means the same size and quality wherever the file was made.
import { GgmlError } from "../base/errors.js";
import {
  DTYPES,
  type DType,
  isFloat,
  isQuantized,
  LAYOUTS,
  type PlainDType,
  type QuantizedDType,
} from "../dtypes/layout.js";
import { describe } from "../formats/messages.js";
import type { TensorRole, WeightInfo } from "./roles.js";

/** The mixes that are not named after a dtype, and the base type of each. */
const MIX_BASE_TYPES = {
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
export type QuantizeType = Extract<PlainDType, `${string}f${string}`> | QuantizedDType | keyof typeof MIX_BASE_TYPES;

const ALIASES: Partial<Record<QuantizeType, QuantizeType>> = { q3_k: "q3_k_m", q4_k: "q4_k_m", q5_k: "q5_k_m" };

/** The revision of ggml's block formats, for `general.quantization_version`. */
export const QUANTIZATION_VERSION = 2;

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
  /** The dtype of a tensor that no rule matches. */
  readonly base: DType;
  /** Undefined if llama.cpp has no number for it. */
  readonly fileType: number | undefined;
}

export function parseMix(type: unknown): Mix {
  const names = [...DTYPES.filter((dtype) => isFloat(dtype) || isQuantized(dtype)), ...Object.keys(MIX_BASE_TYPES)];
  const given = (typeof type === "string" ? type.toLowerCase() : "") as QuantizeType;
  if (!names.includes(given)) {
    throw new GgmlError("DTYPE", `cannot quantise a model to ${describe(type)}; the types are ${names.join(", ")}`);
  }
  const name = ALIASES[given] ?? given;
  return {
    name,
    base: name in MIX_BASE_TYPES ? MIX_BASE_TYPES[name as keyof typeof MIX_BASE_TYPES] : (name as DType),
    fileType: FILE_TYPES[name],
  };
}

interface RuleInput extends WeightInfo {
  readonly base: DType;
  readonly hasImatrix: boolean;
}

type RuleCondition = (input: RuleInput) => boolean;
type MixRule = readonly [mixes: readonly QuantizeType[] | "all", dtype: DType, ...conditions: RuleCondition[]];

/** Holds in the first `1 / parts` of the layers. */
function inFirst(parts: number): RuleCondition {
  return ({ layer, layers }) => layer < Math.floor(layers / parts);
}

function before(count: number): RuleCondition {
  return ({ layer }) => layer < count;
}

function not(condition: RuleCondition): RuleCondition {
  return (input) => !condition(input);
}

const atEnds: RuleCondition = (input) => inFirst(8)(input) || input.layer >= Math.floor((7 * input.layers) / 8);
/** The first and last eighths of the layers, and every third one between them. */
const sensitiveLayer: RuleCondition = (input) =>
  atEnds(input) || (input.layer - Math.floor(input.layers / 8)) % 3 === 2;
/** The lowest mixes count tensors, where the others count layers. */
const amongFirstEighth: RuleCondition = ({ ordinal, layers }) => ordinal < Math.floor(layers / 8);
const withImatrix: RuleCondition = ({ hasImatrix }) => hasImatrix;
const partialBlocks: RuleCondition = ({ rowLength, base }) => rowLength % LAYOUTS[base].blockLength !== 0;
const stacked: RuleCondition = (input) => input.stacked;
const falcon: RuleCondition = ({ architecture }) => architecture === "falcon";
// In these four cases attention is a small part of the model, so more bits for it cost little.
const gqa: RuleCondition = ({ gqaRatio }) => gqaRatio >= 4;
const manyExperts: RuleCondition = ({ experts }) => experts >= 4;
const eightExperts: RuleCondition = ({ experts }) => experts === 8;
const is70B: RuleCondition = ({ layers, gqaRatio }) => layers === 80 && gqaRatio > 1;

const IQ1: readonly QuantizeType[] = ["iq1_s", "iq1_m"];
const IQ2_SMALL: readonly QuantizeType[] = ["iq2_xxs", "iq2_xs"];
const IQ2_LARGE: readonly QuantizeType[] = ["iq2_s", "iq2_m"];
const IQ1_IQ2 = [...IQ1, ...IQ2_SMALL, ...IQ2_LARGE];
const IQ3: readonly QuantizeType[] = ["iq3_xxs", "iq3_xs", "iq3_s", "iq3_m"];
const IQ4: readonly QuantizeType[] = ["iq4_nl", "iq4_xs"];

/** For each role, the first rule whose mixes and conditions all hold decides. */
const RULES: Readonly<Record<TensorRole, readonly MixRule[]>> = {
  output: [
    ["all", "q8_0", partialBlocks],
    ["all", "q8_0", falcon],
    [["q8_0", "q8_1", "q8_k"], "q8_0"],
    [[...IQ1_IQ2, "iq3_xxs"], "q5_k"],
    ["all", "q6_k"],
  ],
  embedding: [
    [[...IQ1, ...IQ2_SMALL], "q2_k"],
    [[...IQ2_LARGE, "iq3_xxs"], "iq3_s"],
    [["tq1_0", "tq2_0", "q2_0"], "q4_k"],
  ],
  query: [
    [["iq3_xs"], "iq3_xxs"],
    [["iq3_xxs"], "iq2_s"],
  ],
  key: [
    [IQ1_IQ2, "q4_k", eightExperts],
    ["all", "q8_0", eightExperts],
    [["iq3_xs"], "iq3_xxs"],
    [["iq3_xxs"], "iq2_s"],
  ],
  value: [
    [IQ1_IQ2, "q4_k", gqa],
    [IQ1_IQ2, "q4_k", manyExperts],
    [IQ2_LARGE, "iq3_s"],
    [IQ1_IQ2, "q2_k"],
    ["all", "q8_0", eightExperts],
    [["q4_k_m", "q5_k_m"], "q6_k", sensitiveLayer],
    [["q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq3_m"], "q5_k", is70B],
    [["q2_k_s", ...IQ3], "q5_k", is70B, gqa],
    [["q2_k", "q2_k_s", ...IQ3], "q4_k", gqa],
    [IQ4, "q5_k", gqa],
    [["q2_k"], "q3_k"],
    [["iq3_xxs"], "iq3_s", not(withImatrix)],
    [["q3_k_m"], "q5_k", before(2)],
    [["q3_k_m", "iq3_m"], "q4_k"],
    [["q3_k_l"], "q5_k"],
    [["q4_k_s"], "q5_k", before(4)],
  ],
  attentionOutput: [
    [[...IQ1_IQ2, ...IQ3, ...IQ4, "q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m"], "q5_k", eightExperts],
    [IQ1, "iq2_xxs"],
    [IQ2_LARGE, "iq3_s"],
    [["q3_k_l"], "q4_k", falcon],
    [["q3_k_l"], "q5_k", not(eightExperts)],
    [["q2_k"], "q3_k", not(falcon)],
    [["iq3_xxs"], "iq3_s", not(falcon)],
    [["q3_k_m", "iq3_m"], "q4_k", not(falcon)],
  ],
  up: [[["iq3_xs"], "iq3_xxs", not(atEnds)]],
  down: [
    [IQ2_LARGE, "iq3_s", amongFirstEighth],
    [IQ1_IQ2, "q2_k", amongFirstEighth],
    [["q2_k"], "q3_k"],
    [["q2_k_s", "iq3_m"], "q4_k", inFirst(8)],
    [["iq3_m"], "q4_k", eightExperts, sensitiveLayer],
    [["iq3_xxs"], "q4_k", not(withImatrix), inFirst(8)],
    [["iq3_xxs"], "q3_k", not(withImatrix)],
    [["q3_k_m"], "q5_k", inFirst(16)],
    [["q3_k_m"], "q3_k", falcon, not(sensitiveLayer)],
    [["q3_k_l"], "q5_k", not(falcon)],
    [["q3_k_m", "q3_k_l"], "q4_k"],
    [["q4_k_s"], "q5_k", not(falcon), inFirst(8)],
    [["q4_k_m"], "q5_k", falcon, sensitiveLayer, not(inFirst(16))],
    [["q4_k_m", "q5_k_m"], "q6_k", sensitiveLayer],
    [IQ4, "q5_k", not(withImatrix), inFirst(8)],
    [["q4_0"], "q4_1", withImatrix, inFirst(8)],
    [["q5_0"], "q5_1", withImatrix, inFirst(8)],
  ],
  other: [],
};

/** These apply to every role, before and after its own rules. */
const FIRST_RULES: readonly MixRule[] = [
  [["mxfp4_moe"], "mxfp4", stacked],
  [["mxfp4_moe"], "q8_0"],
];
const LAST_RULES: readonly MixRule[] = [[["iq2_s"], "iq2_xs"]];

export function typeForWeight({ name, base }: Mix, weight: WeightInfo, hasImatrix: boolean): DType {
  if (!isQuantized(base)) return base;
  const input = { ...weight, base, hasImatrix };
  const applies = ([mixes, , ...conditions]: MixRule): boolean =>
    (mixes === "all" || mixes.includes(name)) && conditions.every((holds) => holds(input));
  return [...FIRST_RULES, ...RULES[weight.role], ...LAST_RULES].find(applies)?.[1] ?? base;
}

/** For a type with long blocks, a type with blocks of 32 that is at least as accurate. The default is iq4_nl. */
const FALLBACKS: Partial<Record<DType, DType>> = {
  q1_0: "q4_0",
  q2_0: "q4_0",
  tq1_0: "q4_0",
  tq2_0: "q4_0",
  q2_k: "q4_0",
  q3_k: "q4_0",
  q4_k: "q5_0",
  q5_k: "q5_1",
  q6_k: "q8_0",
  q8_k: "q8_0",
};

/** `dtype` if rows of this length are whole blocks of it, or else its fallback. */
export function withFallback(dtype: DType, rowLength: number): DType {
  const fits = (each: DType): boolean => rowLength % LAYOUTS[each].blockLength === 0;
  return [dtype, FALLBACKS[dtype] ?? "iq4_nl"].find(fits) ?? "f16";
}
