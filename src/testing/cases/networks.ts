// Op cases for matmuls, and for the layers of transformers and recurrent networks.
import {
  attention,
  batchNorm,
  binaryCrossEntropyWithLogits,
  crossEntropy,
  einsum,
  expertLinear,
  groupNorm,
  l2Normalize,
  layerNorm,
  rmsNorm,
  rope,
  solveTriangular,
} from "../../api/functional.js";
import {
  gatedDeltaRule,
  gatedLinearAttention,
  type RecurrentInputs,
  rwkv6,
  rwkv7,
  selectiveScan,
} from "../../api/recurrent.js";
import type { Tensor } from "../../api/tensor.js";
import { DTYPES, type DType, isQuantized } from "../../dtypes/layout.js";
import {
  type CaseInput,
  type CaseVariant,
  calling,
  callingEach,
  cases,
  f32,
  indicesBelow,
  inputVariants,
  type OpCase,
  QUANTIZED_NMSE,
  timed,
} from "../case.js";

const WEIGHT_TYPES: readonly DType[] = ["f32", "f16", "bf16", ...DTYPES.filter(isQuantized)];

function einsumVariant(equation: string, ...inputs: CaseInput[]): CaseVariant {
  return { inputs, settings: equation, build: (...operands) => einsum(equation, operands) };
}

function withWeight(dtype: DType, variant: CaseVariant): CaseVariant {
  return isQuantized(dtype) ? { ...variant, nmse: QUANTIZED_NMSE } : variant;
}

function linear(dtype: DType, tokens: number, depth: number, outputs: number, frozen: boolean): CaseVariant {
  return withWeight(dtype, calling("linear", [f32(tokens, depth), { shape: [outputs, depth], dtype, frozen }]));
}

function norm(names: string, normalize: typeof rmsNorm): OpCase[] {
  const build = (x: Tensor, weight: Tensor, bias: Tensor): Tensor => normalize(x, { weight, bias });
  return cases(names, [
    ...inputVariants(f32(2, 3, 19)).map((x) => ({
      ...calling(build, [x, f32(19), f32(19)]),
      settings: "weight, bias",
    })),
    timed(calling(normalize, [f32(512, 4096)])),
  ]);
}

function attentionVariant(
  queries: number,
  keys: number,
  dtype: DType,
  options: object,
  heads = 4,
  size = 32,
): CaseVariant {
  const cache: CaseInput = { shape: [2, heads / 2, keys, size], dtype };
  return calling(attention, [f32(2, heads, queries, size), cache, cache], options);
}

const ROPE_OPTIONS = [
  {},
  { interleaved: true },
  { dimensions: 8, offset: 4 },
  { positionScale: 0.25, yarn: { originalLength: 64 } },
];

const TOKENS = f32(2, 3, 2, 5);
const GATES: CaseInput = { ...TOKENS, range: [0.2, 0.9] };

function recurrence(
  names: string,
  extra: readonly CaseInput[],
  layer: (common: RecurrentInputs, ...extra: Tensor[]) => { output: Tensor },
): OpCase[] {
  const build = (queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, ...rest: Tensor[]): Tensor =>
    layer({ queries, keys, values, decay }, ...rest).output;
  return cases(names, [{ inputs: [TOKENS, TOKENS, TOKENS, GATES, ...extra], build }]);
}

function mamba(tokens: number, headSize: number, rates: number): CaseVariant {
  const shared = f32(1, tokens, 1, 4);
  return {
    inputs: [f32(1, tokens, 2, headSize), { ...GATES, shape: [1, tokens, 2] }, f32(2, rates), shared, shared],
    build(x, dt, a, b, c) {
      const { output, state } = selectiveScan({ x, dt, a, b, c });
      return output.add(state.sum(-1).unsqueeze(1));
    },
  };
}

export const NETWORK_CASES: readonly OpCase[] = [
  ...cases(
    "linear MUL_MAT",
    WEIGHT_TYPES.flatMap((dtype) => [
      linear(dtype, 1, 256, 19, true),
      linear(dtype, 7, 256, 19, false),
      ...[1, 128].map((tokens) => timed(linear(dtype, tokens, 4096, 4096, true), 4096)),
    ]),
  ),
  ...cases("matmul OUT_PROD", [
    ...inputVariants(f32(2, 7, 19)).map((a) => calling("matmul", [a, { ...a, shape: [2, 19, 5] }])),
    calling("matmul", [f32(2, 1, 7, 19), f32(3, 19, 5)]),
    calling("matmul", [f32(19), f32(19, 5)]),
    timed(calling("matmul", [f32(1024, 1024), f32(1024, 1024)]), 1024),
  ]),
  ...cases(
    "expertLinear MUL_MAT_ID",
    (["f32", "f16", "q8_0", "q4_0", "q4_k"] as const).map((dtype) =>
      withWeight(
        dtype,
        calling(expertLinear, [f32(3, 1, 256), { shape: [4, 8, 256], dtype, frozen: true }, indicesBelow(4, 3, 2)]),
      ),
    ),
  ),
  ...cases(
    "solveTriangular SOLVE_TRI",
    [true, false].map((upper) =>
      calling(solveTriangular, [{ shape: [2, 5, 5], range: [1, 2] }, f32(2, 5, 3)], { upper }),
    ),
  ),

  ...norm("rmsNorm", rmsNorm),
  ...norm("layerNorm NORM", layerNorm),
  ...cases("groupNorm", callingEach(groupNorm, [f32(2, 6, 3, 7)], 3)),
  ...cases(
    "batchNorm",
    inputVariants(f32(2, 3, 7)).map((x) => ({
      ...calling(batchNorm, [x, f32(3), f32(3)]),
      build: (images: Tensor, mean: Tensor, deviation: Tensor): Tensor =>
        batchNorm(images, mean, deviation.square().add(0.5)),
    })),
  ),
  ...cases("l2Normalize L2_NORM", callingEach(l2Normalize, [f32(2, 3, 19)])),
  ...cases("rope", [
    ...ROPE_OPTIONS.flatMap((options) => callingEach(rope, [f32(2, 5, 16), indicesBelow(50, 5)], options)),
    ...ROPE_OPTIONS.slice(0, 2).map((options) =>
      timed(calling(rope, [f32(32, 512, 128), indicesBelow(512, 512)], options)),
    ),
  ]),
  ...cases("attention FLASH_ATTN_EXT", [
    ...(["f32", "f16", "q8_0", "q4_0"] as const).flatMap((dtype) => [
      attentionVariant(1, 11, dtype, { length: 9 }),
      attentionVariant(5, 11, dtype, { causal: true }),
    ]),
    ...[true, false].map((causal) => attentionVariant(10, 11, "f32", { causal, window: 3 }, 2, 4)),
    attentionVariant(3, 7, "f32", { softcap: 2 }),
    attentionVariant(10, 11, "f32", { causal: true }, 2, 4),
    {
      inputs: [f32(4, 3, 8), f32(2, 7, 8), f32(2, 7, 5), f32(3, 7), f32(4)],
      settings: "mask, sinks",
      build: (q, k, v, mask, sinks) => attention(q, k, v, { mask, sinks }),
    },
    ...[1, 512].map((queries) => timed(attentionVariant(queries, 512, "f16", {}, 16, 64), 2 * 512)),
  ]),
  ...cases("crossEntropy CROSS_ENTROPY_LOSS", [
    calling(crossEntropy, [f32(2, 3, 19), indicesBelow(19, 2, 3)]),
    calling(crossEntropy, [f32(6, 19), { shape: [6, 19], range: [0, 0.1] }]),
    calling(crossEntropy, [f32(6, 5), indicesBelow(5, 6)], { ignoreIndex: 1, labelSmoothing: 0.1 }),
  ]),
  ...cases("binaryCrossEntropyWithLogits", [
    calling(binaryCrossEntropyWithLogits, [f32(6, 19), { shape: [6, 19], range: [0, 1] }]),
  ]),
  ...cases("einsum", [
    einsumVariant("bqhd,bkhd->bhqk", f32(2, 5, 3, 19), f32(2, 7, 3, 19)),
    einsumVariant("ii,ij,jk->k", f32(5, 5), f32(5, 19), f32(19, 3)),
  ]),

  ...recurrence("gatedLinearAttention GATED_LINEAR_ATTN", [], gatedLinearAttention),
  ...recurrence("gatedDeltaRule GATED_DELTA_NET", [f32(2, 3, 2)], (common, beta) =>
    gatedDeltaRule({ ...common, beta }),
  ),
  ...recurrence("rwkv6 RWKV_WKV6", [f32(2, 5)], (common, bonus) => rwkv6({ ...common, bonus })),
  ...recurrence("rwkv7 RWKV_WKV7", [TOKENS, TOKENS], (common, a, b) => rwkv7({ ...common, a, b })),
  // Mamba-2's heads, Mamba's, and one token.
  ...cases("selectiveScan SSM_SCAN", [mamba(3, 5, 1), mamba(3, 1, 4), mamba(1, 5, 4)]),
];
