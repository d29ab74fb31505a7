// How well, and how fast, the planner lays out a transformer. Nothing is run, so the weights stay untouched zeros.
import { attention, type Device, grad, openDevice, type PlanSummary, rmsNorm, rope, type Tensor } from "ggml-ts";
import { median, ratios } from "../measure.js";
import type { Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";

const [WIDTH, INNER, HEADS, GROUPS, HEAD_SIZE, VOCABULARY] = [576, 1536, 9, 3, 64, 49152];
const LAYERS = 30;
const MOST_WASTE = 1.15;
const MOST_GROWTH = 15;

/** Plans a model of SmolLM2-135M's shape on a device that has planned nothing yet. */
async function plan(layers: number, tokens: number, training: boolean): Promise<PlanSummary & { seconds: number }> {
  await using device: Device = await openDevice();
  const weights: Tensor[] = [];
  const weight = (...shape: number[]): Tensor =>
    weights[weights.push(device.variable({ shape, dtype: training ? "f32" : "f16" }, { frozen: true })) - 1];
  const embedding = weight(VOCABULARY, WIDTH);
  const blocks = Array.from({ length: layers }, () => ({
    norms: [weight(WIDTH), weight(WIDTH)],
    qkv: [HEADS, GROUPS, GROUPS].map((heads) => weight(heads * HEAD_SIZE, WIDTH)),
    out: weight(WIDTH, WIDTH),
    mlp: [weight(INNER, WIDTH), weight(INNER, WIDTH), weight(WIDTH, INNER)],
  }));
  const program = device.compile(({ ids, positions }) => {
    let x = embedding.getRows(ids);
    for (const { norms, qkv, out, mlp } of blocks) {
      const normed = rmsNorm(x, { weight: norms[0] });
      const [q, k, v] = qkv.map((each) => normed.linear(each).reshape([tokens, -1, HEAD_SIZE]).transpose(0, 1));
      x = x.add(
        attention(rope(q, positions), rope(k, positions), v, { causal: true }).transpose(0, 1).flatten(1).linear(out),
      );
      const hidden = rmsNorm(x, { weight: norms[1] });
      x = x.add(hidden.linear(mlp[0]).silu().mul(hidden.linear(mlp[1])).linear(mlp[2]));
    }
    const logits = (training ? x : x.slice(0, -1)).linear(embedding);
    return training ? grad(logits.logSoftmax().mean(), weights) : logits;
  });
  const start = performance.now();
  const summary = await program.explain({ ids: new Int32Array(tokens), positions: new Int32Array(tokens) });
  return { ...summary, seconds: (performance.now() - start) / 1000 };
}

async function arena(tokens: number, training: boolean): Promise<string[]> {
  const { arenaBytes, liveBytes } = await plan(LAYERS, tokens, training);
  const waste = arenaBytes / liveBytes;
  return [
    `${waste.toFixed(3)}x`,
    formatGoal(`within ${MOST_WASTE}x`, waste <= MOST_WASTE),
    `${(arenaBytes / 1e6).toFixed(2)} MB`,
  ];
}

async function growth({ rounds }: Settings): Promise<string[]> {
  const [small, large]: number[][] = [[], []];
  // The first plan also generates the kernels.
  await plan(LAYERS, 1, false);
  for (let round = 0; round < Math.min(rounds, 5); round++) {
    small.push((await plan(LAYERS, 1, false)).seconds);
    large.push((await plan(10 * LAYERS, 1, false)).seconds);
  }
  const growths = ratios(large, small);
  const times = [large, small].map((seconds) => `${(median(seconds) * 1e3).toFixed(0)} ms`).join(" against ");
  return [formatSpread(growths, "x"), formatGoal(`within ${MOST_GROWTH}x`, median(growths) <= MOST_GROWTH), times];
}

export function plannerSuite(settings: Settings): Suite {
  return {
    title: `The planner, on a transformer of ${LAYERS} layers. The arena is measured against the peak of live bytes.`,
    columns: [
      { heading: "ratio", width: 22 },
      { heading: "goal", width: 20 },
    ],
    rows: [
      { name: "planner: arena, 1 token", measure: () => arena(1, false) },
      { name: "planner: arena, 512 tokens", measure: () => arena(512, false) },
      { name: "planner: arena, 128 tokens and gradients", measure: () => arena(128, true) },
      { name: "planner: time for ten times the layers", measure: () => growth(settings) },
    ],
  };
}
