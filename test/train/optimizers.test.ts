import { readFileSync } from "node:fs";
import { crossEntropy, type Device, grad, type Tensor, type Variable } from "ggml-ts";
import {
  accuracy,
  adamW,
  batchIndices,
  clipGradients,
  cosineDecay,
  dataset,
  evaluate,
  type FitOptions,
  fit,
  gradientAccumulator,
  gradientNorm,
  linearDecay,
  type Metrics,
  meanSquaredError,
  type StepReport,
  sgd,
  stepDecay,
} from "ggml-ts/train";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { failure, numbers, scalar, squareModel } from "./fit-support.js";

type Values = { data: number[]; shape: number[] };
type Batch = Record<"x" | "y" | "labels", Tensor>;

/** From test/oracles/optimizers.py. */
const pytorch: Record<"x" | "y", Values> & {
  start: Record<string, Values>;
  labels: number[];
  evaluation: Metrics;
  runs: Record<string, Record<"losses" | "norms" | "rates" | "bias", number[]>>;
} = JSON.parse(readFileSync(new URL("../fixtures/optimizers.json", import.meta.url), "utf8"));

const column = ({ data, shape }: Values) => ({ data: Float32Array.from(data), shape });
const data = dataset({ x: column(pytorch.x), y: column(pytorch.y), labels: Uint8Array.from(pytorch.labels) });
const BATCHING = { batchSize: 7, shuffle: false };

function network(device: Device) {
  const [hidden, bias, tied, output] = Object.values(pytorch.start).map((values) => device.variable(values));
  const forward = (x: Tensor) => x.linear(hidden, bias).tanh().linear(tied).tanh().linear(tied).linear(output);
  return { parameters: { hidden, bias, tied, again: tied, output }, forward };
}

function expectClose(actual: ArrayLike<number>, expected: number[]): void {
  expect(actual).toHaveLength(expected.length);
  const errors = expected.map((value, i) => Math.abs(actual[i] - value) / Math.max(Math.abs(value), 0.01));
  expect(Math.max(...errors)).toBeLessThan(1e-4);
}

const groups = ({ bias, output }: Record<string, Variable>) => [
  { parameters: [bias], weightDecay: 0 },
  { parameters: output, learningRateScale: 0.25 },
];

const RUNS: Record<string, (p: Record<string, Variable>) => FitOptions<Batch>> = {
  plain: (p) => ({ optimizer: sgd(p, { learningRate: 0.1 }) }),
  momentum: (p) => ({ optimizer: sgd(p, { learningRate: 0.05, momentum: 0.9, weightDecay: 0.1 }) }),
  nesterov: (p) => ({ optimizer: sgd(p, { learningRate: 0.05, momentum: 0.8, nesterov: true }) }),
  sum: (p) => ({ optimizer: sgd(p, { learningRate: 0.005 }) }),
  clipped: (p) => ({ optimizer: sgd(p, { learningRate: 0.1 }), maxGradientNorm: 0.5 }),
  cosine: (p) => ({ optimizer: sgd(p), schedule: cosineDecay(0.2, { warmup: 3, end: 0.01 }) }),
  sgdGroups: (p) => ({
    optimizer: sgd(p, { momentum: 0.5, weightDecay: 0.2, groups: groups(p) }),
    schedule: stepDecay(0.1, { every: 6, factor: 0.5 }),
  }),
  adamWGroups: (p) => ({
    optimizer: adamW(p, { weightDecay: 0.5, groups: groups(p) }),
    schedule: linearDecay(0.02),
    maxGradientNorm: 0.5,
  }),
};

test("the clipped run has steps on both sides of its limit", () => {
  expect(new Set(pytorch.runs.clipped.norms.map((norm) => norm > 0.5)).size).toBe(2);
});

await describeEachDevice((device) => {
  // Batches of 7 and a last of 2; in parts, they are 3 + 3 + 1, and 2.
  const cases = [...Object.keys(RUNS).map((name) => [name, 7] as const), ["sum", 3], ["adamWGroups", 3]] as const;
  test.each(cases)("fit follows PyTorch for 20 steps: %s, %i items at once", async (name, microBatchSize) => {
    const { parameters, forward } = network(device);
    const reduction = name === "sum" ? "sum" : "mean";
    const loss = ({ x, y }: Batch) => meanSquaredError(forward(x), y, { reduction: "none" });
    const steps: StepReport[] = [];
    const options = { ...RUNS[name](parameters), ...BATCHING, microBatchSize, epochs: 5 };
    const history = await fit({ parameters, loss, reduction }, data, {
      ...options,
      onStep: (step) => steps.push(step),
    });

    const { losses, norms, rates, bias } = pytorch.runs[name];
    expectClose(
      steps.map((step) => step.loss),
      losses,
    );
    expectClose(
      steps.map((step) => step.gradientNorm),
      norms,
    );
    if (options.schedule)
      expectClose(
        steps.map((step) => step.learningRate as number),
        rates,
      );
    expectClose((await parameters.bias.read()).data, bias);
    expectClose([history[0].training.loss.mean], [(7 * (losses[0] + losses[1] + losses[2]) + 2 * losses[3]) / 23]);
  });

  test("a loop of one's own accumulates and clips as PyTorch does", async () => {
    const { parameters, forward } = network(device);
    const [optimizer, sums] = [sgd(parameters, { learningRate: 0.1 }), gradientAccumulator(parameters)];
    const add = device.compile(({ batch: { x, y }, share }: { batch: Batch; share: Tensor }) =>
      sums.add(grad(meanSquaredError(forward(x), y), parameters), share),
    );
    const step = device.compile(() => optimizer.step(clipGradients(sums.take(), 0.5)));
    for (let epoch = 0; epoch < 5; epoch++) {
      for (const indices of batchIndices(data, epoch, BATCHING)) {
        for (const part of [indices.subarray(0, 1), indices.subarray(1)]) {
          await add.run({ batch: await data.batch(part), share: part.length / indices.length });
        }
        await step.run();
      }
    }
    expectClose((await parameters.bias.read()).data, pytorch.runs.clipped.bias);
  });

  test("evaluation gives PyTorch's means and standard errors, over a ragged last batch", async () => {
    const { parameters, forward } = network(device);
    const loss = ({ x, y, labels }: Batch) => ({
      loss: crossEntropy(forward(x), labels, { reduction: "none" }),
      accuracy: accuracy(forward(x), labels),
      dense: accuracy(forward(x), y),
    });
    const metrics = await evaluate({ parameters, loss }, data, { batchSize: 7 });
    expect(Object.keys(metrics)).toEqual(Object.keys(pytorch.evaluation));
    const flat = (each: Metrics) => Object.values(each).flatMap(({ mean, standardError }) => [mean, standardError]);
    expectClose(flat(metrics), flat(pytorch.evaluation));
  });

  test.each([
    ["SGD", 1, [0.5, 0.25]],
    ["SGD", 2, [0.5, 0.25]],
    ["AdamW", 1, [0.89, 0.781572]],
    ["AdamW", 2, [0.89, 0.781572]],
  ])("accumulation keeps every micro-batch: %s, %i at once", async (kind, microBatchSize, expected) => {
    const model = squareModel(device);
    const { parameters } = model;
    const optimizer =
      kind === "SGD"
        ? sgd(parameters, { learningRate: 0.1 })
        : adamW(parameters, { learningRate: 0.1, weightDecay: 0.1 });
    const seen: number[][] = [];
    const onStep = async ({ gradientNorm }: StepReport) => seen.push([gradientNorm, await scalar(parameters.w)]);
    await fit(model, numbers(1, 2), { optimizer, epochs: 2, batchSize: 2, microBatchSize, onStep });
    expect(seen[0][0]).toBe(5);
    expect(seen.map(([, w]) => w)).toEqual(expected.map((w) => expect.closeTo(w, 6)));
  });

  test("validation does not run the optimiser", async () => {
    const model = squareModel(device);
    for (let i = 0; i < 2; i++) expect((await evaluate(model, numbers(2))).loss.mean).toBe(4);
    expect(await scalar(model.parameters.w)).toBe(1);

    const optimizer = sgd(model.parameters, { learningRate: 0.1 });
    const history = await fit(model, numbers(0), { optimizer, epochs: 2, validation: numbers(2) });
    expect(history.map(({ validation }) => validation?.loss.mean)).toEqual([4, 4]);
    expect(await scalar(optimizer.state.get("step"))).toBe(2);
  });

  test("a step whose condition is false changes no weight, moment or count", async () => {
    const { parameters, loss } = squareModel(device);
    const optimizer = adamW(parameters, { learningRate: 0.1, weightDecay: 0.1 });
    const step = device.compile(({ x }) => {
      const gradients = grad(loss({ x }), parameters);
      optimizer.step(gradients, { when: gradientNorm(gradients).isFinite() });
    });
    for (const x of [2, Number.NaN, Number.POSITIVE_INFINITY, 2]) await step.run({ x: Float32Array.of(1, x) });
    expect(await scalar(parameters.w)).toBeCloseTo(0.781572, 6);
  });

  test("a label out of range names the step, and spoils nothing", async () => {
    const logits = device.variable({ shape: [3] });
    const scores = (labels: Tensor) => logits.expand([labels.size, 3]);
    const model = {
      parameters: logits,
      loss: ({ labels }: { labels: Tensor }) => crossEntropy(scores(labels), labels),
    };
    const labelled = dataset({ labels: Int8Array.of(0, 3) });
    const optimizer = sgd(logits);
    const run = fit(model, labelled, { optimizer, batchSize: 1, shuffle: false });
    await expect(run).rejects.toMatchObject({
      code: "INDEX",
      message: expect.stringMatching(/step 2 .*index 3 .*size 3.*label/),
    });
    expect(await scalar(optimizer.state.get("step"))).toBe(1);
    const judged = { parameters: logits, loss: ({ labels }: { labels: Tensor }) => accuracy(scores(labels), labels) };
    await expect(evaluate(judged, dataset({ labels: Int8Array.of(0, -1) }))).rejects.toEqual(
      failure("INDEX", "items 0 to 1"),
    );
  });
});
