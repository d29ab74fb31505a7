// Single ops and training steps against other libraries, with their goals.
import type { DType } from "ggml-ts";
import { RECIPES } from "../../dist/cli/image-classifier.js";
import type { Goal } from "../comparison.js";
import { type Contest, hold } from "../contest.js";
import { gptTraining } from "../gpt.js";
import type { ComparingSuite, Settings } from "../suite.js";
import { training } from "../training.js";
import { causalAttention, convolution, matmul, rotation, rowOp, streamedMatmul } from "../workloads.js";

type Against = Contest["against"];
type Shape = readonly [tokens: number, k: number, n: number];

const againstGgml = (goal?: Goal): Against => [{ peers: ["ggml"], goal }];
const againstPyTorch = (goal: Goal): Against => [{ peers: ["PyTorch"], goal }];
const PAR = againstGgml({ ratio: 1 });

const MAIN_TYPES = { q4_0: 2, q6_k: 2, q4_k: 1.7, q5_k: 1.7, q5_0: 1.7, q5_1: 1.7, q8_0: 1.3 } as const;
const NEAR_BANDWIDTH: Goal = { share: 0.85 };
const STREAMED_GOALS: Partial<Record<DType, Goal>> = {
  q4_0: NEAR_BANDWIDTH,
  q4_k: NEAR_BANDWIDTH,
  q6_k: NEAR_BANDWIDTH,
  q8_0: NEAR_BANDWIDTH,
};
/** All but q8_1 and q8_k, which ggml has only for activations. */
const OTHER_TYPES: readonly DType[] = [
  ...(["q1_0", "q2_0", "q4_1", "q2_k", "q3_k", "tq1_0", "tq2_0", "mxfp4", "nvfp4"] as const),
  ...(["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs"] as const),
];
const BATCH: Shape = [128, 4096, 4096];
const F32_SHAPES: readonly Shape[] = [[480, 1024, 1024], ...[256, 512, 1024, 2048].map((n): Shape => [n, n, n])];
const F32_GOAL: Goal = { ratio: 1, mean: { name: "matmul f32", rows: F32_SHAPES.length, ratio: 1.1 } };
/** A batch of a 1B Llama's activations. */
const [TOKENS, WIDTH] = [512, 2048];

function product(dtype: DType, shape: Shape, against: Against): Contest {
  return { name: `matmul ${dtype} ${shape.join("x")}`, against, workload: () => matmul(dtype, ...shape) };
}

function streamed(dtype: DType, goal?: Goal): Contest {
  const [, k, n] = BATCH;
  return {
    name: `streamed ${dtype} 1x${k}x${n}`,
    against: againstGgml(goal),
    workload: () => streamedMatmul(dtype, k, n),
  };
}

/** Of these peers, only onnxruntime-web has threads in Node. */
function wasmProduct(shape: Shape, threads?: 1): Contest {
  return {
    name: `wasm f32 ${shape.join("x")}${threads ? ", 1 thread" : ""}`,
    backend: "wasm",
    threads,
    against: [{ peers: threads ? ["onnxruntime-web", "tfjs", "jax-js"] : ["onnxruntime-web"], goal: { ratio: 1.3 } }],
    workload: () => matmul("f32", ...shape),
  };
}

const mainTypes = Object.entries(MAIN_TYPES) as [DType, number][];

const CONTESTS: readonly Contest[] = [
  ...mainTypes.map(([dtype, ratio]) => product(dtype, BATCH, againstGgml({ ratio }))),
  ...OTHER_TYPES.map((dtype) => product(dtype, BATCH, PAR)),
  product("f16", BATCH, againstGgml()),
  ...mainTypes.map(([dtype]) => streamed(dtype, STREAMED_GOALS[dtype] ?? { ratio: 1.1, share: 0.9 })),
  streamed("f16"),
  ...F32_SHAPES.map((shape) =>
    product("f32", shape, [{ peers: ["ggml", "onnxruntime-node", "PyTorch"], goal: F32_GOAL }]),
  ),
  wasmProduct(F32_SHAPES[0]),
  wasmProduct(F32_SHAPES[0], 1),
  wasmProduct(F32_SHAPES[1], 1),
  {
    name: "conv1d 1 to 512, 10 by 5, 297328 samples",
    against: [...againstGgml({ ratio: 5 }), ...againstPyTorch({ ratio: 1.3 })],
    workload: () => convolution([1, 297_328], [512, 1, 10], { stride: 5 }),
  },
  {
    name: "conv2d 64 to 64, 3x3, 56x56",
    against: [...againstGgml({ ratio: 1.5 }), ...againstPyTorch({ ratio: 1 })],
    workload: () => convolution([64, 56, 56], [64, 64, 3, 3], { padding: 1 }),
  },
  {
    name: "conv1d 512 to 512, 3 by 2, 4000 samples",
    against: againstPyTorch({ ratio: 1 }),
    workload: () => convolution([512, 4_000], [512, 512, 3], { stride: 2 }),
  },
  {
    name: "conv2d 3 to 64, 7x7 by 2, 224x224",
    against: againstPyTorch({ ratio: 1 }),
    workload: () => convolution([3, 224, 224], [64, 3, 7, 7], { stride: 2, padding: 3 }),
  },
  ...(["rmsNorm", "layerNorm", "softmax", "gelu", "geluTanh", "silu"] as const).map((op) => ({
    name: `op ${op} ${TOKENS}x${WIDTH}`,
    against: PAR,
    workload: () => rowOp(op, TOKENS, WIDTH),
  })),
  ...(["interleaved", "halves"] as const).map((pairs) => ({
    name: `op rope, ${pairs}, ${TOKENS} tokens`,
    against: PAR,
    workload: () => rotation(pairs, TOKENS),
  })),
  { name: `op attention, ${TOKENS} tokens`, against: PAR, workload: () => causalAttention(TOKENS, TOKENS) },
  { name: "op attention, 1 token, 2048 deep", against: PAR, workload: () => causalAttention(1, 2048) },
  { name: "training MLP, batch 500", against: againstPyTorch({ ratio: 1.6 }), workload: () => training("mlp", 500) },
  {
    name: `training CNN, batch ${RECIPES.cnn.batchSize}`,
    against: againstPyTorch({ ratio: 1.6 }),
    workload: () => training("cnn", RECIPES.cnn.batchSize),
  },
  {
    name: "training GPT, batch 16 of 64 tokens",
    against: againstPyTorch({ ratio: 1.2 }),
    workload: () => gptTraining(16, 64),
  },
];

export function peersSuite(settings: Settings): ComparingSuite {
  return {
    title:
      `Against other libraries, threads: ${settings.threads}. Medians of ${settings.rounds} interleaved rounds, ` +
      "with interquartile ranges. Products are tokens x K x N.",
    rows: CONTESTS.map((contest) => ({ name: contest.name, measure: () => hold(contest, settings) })),
  };
}
