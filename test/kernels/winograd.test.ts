// Convolutions with frozen weights of three taps, against the reference backend in f64.
import { compare, conv1d, conv2d, grad, openDevice, type Tensor, tensor } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import type { Engine } from "../../src/backends/cpu/engine.js";
import { elementCount } from "../../src/dtypes/layout.js";
import { denseStrides } from "../../src/graph/layout.js";
import { winograd } from "../../src/kernels/winograd/plan.js";
import { describeEachDevice } from "../support/each-device.js";
import { everyTarget, runWork } from "../support/kernels.js";
import { packedCopy, region, seeded } from "./matmul-support.js";

/** The error's RMS over the result's. Summing directly gives 3e-7. */
const LARGEST_ERROR = 1e-6;

const reference = await openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

function random(shape: number[], seed = 1) {
  return { data: Float32Array.from({ length: elementCount(shape) }, seeded(seed).float), shape };
}

const exactly = (values): Tensor => tensor(values).to("f64");
const errorOf = (actual, expected): number => Math.sqrt(compare(actual, expected).nmse);

interface Case {
  readonly input: number[];
  readonly outputs?: number;
  readonly stride?: number[];
  readonly padding?: number[];
  readonly channelsLast?: boolean;
  readonly bias?: boolean;
  /** Changes the input. */
  readonly edit?: (values: Float32Array) => void;
}

async function prepare({ input, outputs = 16, channelsLast, bias = true, ...given }: Case) {
  const ones = input.slice(2).fill(1);
  const { stride = ones, padding = ones } = given;
  const stored = random(channelsLast ? [input[0], ...input.slice(2), input[1]] : input);
  given.edit?.(stored.data);
  const x = channelsLast
    ? exactly(stored).permute([0, ones.length + 1, ...ones.map((_, i) => i + 1)])
    : exactly(stored);
  const [weight, biases] = [random([outputs, input[1], ...ones.map(() => 3)], 2), random([outputs], 3)];
  const options = { stride, padding, bias: bias ? exactly(biases) : undefined };
  const expected = await reference.evaluate((input.length === 3 ? conv1d : conv2d)(x, exactly(weight), options));

  const images = (index: number, strides: readonly number[]) => ({
    pointer: region(index),
    strides: strides.toSpliced(1, 1),
    channelStride: strides[1],
  });
  const axes = ones.map((_, i) => {
    const [inputSize, outputSize] = [input[2 + i], expected.shape[2 + i]];
    return { inputSize, outputSize, taps: 3, stride: stride[i], dilation: 1, padding: padding[i] };
  });
  const problem = {
    axes: [{ inputSize: input[0], outputSize: input[0], taps: 1, stride: 1, dilation: 1, padding: 0 }, ...axes],
    groups: 1,
    inChannels: input[1],
    outChannels: outputs,
    x: images(0, x.node.strides),
    weights: region(1),
    bias: bias ? region(2) : undefined,
    y: images(3, denseStrides(expected.shape)),
  };
  const compute = (engine: Engine, threads: number): Float32Array => {
    const packed = packedCopy(engine, "f32", new Uint8Array(weight.data.buffer), weight.data.length / outputs);
    const y = new Float32Array(expected.data.length).fill(Number.NaN);
    runWork(engine, winograd(engine.target, problem, threads), [stored.data, packed, biases.data, y], threads);
    return y;
  };
  return { expected, compute };
}

const CASES: [string, Case][] = [
  ["whole tiles", { input: [1, 16, 8, 12], outputs: 48 }],
  ["partial tiles, and several items in a box", { input: [3, 16, 7, 7], bias: false }],
  ["several blocks of channels", { input: [1, 112, 7, 4], outputs: 32 }],
  ["many boxes", { input: [2, 16, 38, 35] }],
  ["boxes that cut rows", { input: [1, 16, 3, 271], padding: [0, 2] }],
  ["short tiles", { input: [2, 16, 2, 5] }],
  ["a single position", { input: [1, 16, 3, 3], padding: [0, 0] }],
  ["a single element", { input: [1, 16, 1, 1], padding: [2, 1] }],
  ["a stride of 2", { input: [2, 48, 14, 21], stride: [2, 2] }],
  ["unequal strides", { input: [1, 16, 12, 9], stride: [2, 1], padding: [0, 2] }],
  ["channels innermost", { input: [2, 32, 6, 9], channelsLast: true }],
  ["the widest tile of outputs, with a stride of 2", { input: [2, 32, 19, 23], outputs: 96, stride: [2, 2] }],
  ["the widest tile of outputs, on a signal", { input: [1, 48, 263], outputs: 64, bias: false }],
  ["a signal", { input: [2, 16, 301], bias: false }],
  ["a signal with a stride of 2", { input: [1, 160, 530], stride: [2], padding: [0] }],
  ["a short signal with channels innermost", { input: [5, 16, 6], stride: [2], channelsLast: true }],
  ["more outputs than a task takes", { input: [1, 16, 9], outputs: 528 }],
];

test.each(CASES)("%s: close to exact, and the same on any number of threads", async (_, each) => {
  const { expected, compute } = await prepare(each);
  for (const engine of everyTarget) {
    const alone = compute(engine, 1);
    expect(errorOf(alone, expected), engine.name).toBeLessThan(LARGEST_ERROR);
    expect(compare(compute(engine, 5), alone).largestError, engine.name).toBe(0);
  }
});

test.each(CASES)("%s: an outlier reaches only the positions whose window holds it", async (_, each) => {
  const outliers = [1e6, -3.4e38, Number.NaN, Number.POSITIVE_INFINITY, 3e4];
  const edit = (values: Float32Array): void => {
    const { float } = seeded(7);
    const count = Math.min(outliers.length, Math.ceil(values.length / 1500));
    for (const outlier of outliers.slice(0, count)) values[Math.floor(Math.abs(float()) * values.length)] = outlier;
  };
  const [{ expected, compute }, clean] = [await prepare({ ...each, edit }), await prepare(each)];
  for (const engine of everyTarget) {
    const actual = compute(engine, 1);
    const wrong = [...expected.data.keys()].filter((i) => {
      const exact = Math.fround(expected.data[i]);
      if (!Number.isFinite(exact)) return !Object.is(actual[i], exact);
      const isReached = expected.data[i] !== clean.expected.data[i];
      return !(Math.abs(actual[i] - exact) < (isReached ? 10 + 1e-4 * Math.abs(exact) : 1e-4));
    });
    expect(wrong, engine.name).toEqual([]);
    expect(compute(engine, 5), engine.name).toEqual(actual);
  }
});

await describeEachDevice((device) => {
  const [x, first, second] = [random([1, 32, 5, 6]), random([32, 32, 3, 3], 2), random([32, 32, 3, 3], 3)];
  const packs = device.info.backend !== "reference";
  const layer = (weight: Tensor, input = tensor(x)): Tensor => conv2d(input, weight, { padding: 1 });

  async function expectRight(use: (weight: Tensor) => Tensor, weight: Tensor, values = first): Promise<void> {
    const expected = await reference.evaluate(use(exactly(values)));
    expect(errorOf(await device.evaluate(use(weight)), expected)).toBeLessThan(LARGEST_ERROR);
  }

  describe("a frozen weight", () => {
    test("is packed, reads as it was, and can be written", async () => {
      const weight = device.variable(first, { frozen: true });
      await expectRight(layer, weight);
      expect(weight.storage.packing !== undefined).toBe(packs);
      expect((await weight.read()).data).toEqual(first.data);
      await weight.write(second);
      await expectRight(layer, weight, second);
    });

    test.each<[string, (weight: Tensor) => Tensor]>([
      ["a dilation", (weight) => conv2d(tensor(x), weight, { dilation: 2 })],
      ["positions over nothing but padding", (weight) => conv2d(tensor(x), weight, { padding: [0, 3] })],
      ["groups", (weight) => conv2d(tensor(random([1, 64, 3, 4])), weight, { groups: 2 })],
      ["flipped taps", (weight) => layer(weight.flip([2]))],
      ["a matmul over its last axis", (weight) => tensor(random([2, 3])).linear(weight.reshape([-1, 3]))],
      ["a matmul over its rows", (weight) => tensor(random([2, 288])).linear(weight.reshape([32, -1]))],
      ["a look-up", (weight) => weight.reshape([-1, 3]).getRows(tensor([7, 1], { dtype: "i32" }))],
      [
        "the input's gradient",
        (weight) => {
          const input = tensor(x);
          return grad(layer(weight, input).square().sum(), [input])[0];
        },
      ],
    ])("then also serves for %s", async (_, use) => {
      const weight = device.variable(first, { frozen: true });
      await device.evaluate(layer(weight));
      await expectRight(use, weight);
      await expectRight(layer, weight);
    });
  });

  test("a trainable weight is summed directly, so whole numbers stay exact", async () => {
    const [input, weight] = [x, first].map(({ data, shape }) => ({ data: data.map((v) => Math.round(9 * v)), shape }));
    const actual = await device.evaluate(layer(device.variable(weight), tensor(input)));
    expect(compare(actual, await reference.evaluate(layer(exactly(weight), tensor(input)))).largestError).toBe(0);
  });
});
