// Convolutions and both of their gradients against the definition. Small whole numbers make every order of summing exact.
import { conv1d, conv2d, conv3d, grad, openDevice, type Tensor, tensor } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { Dice } from "../support/dice.js";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

interface Case {
  readonly input: number[];
  readonly weight: number[];
  readonly stride?: number[];
  readonly padding?: number[];
  readonly dilation?: number[];
}

const reference = await openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

function settingsOf({ input, weight, ...given }: Case) {
  const all = (value: number): number[] => weight.slice(2).fill(value);
  return { stride: all(1), padding: all(0), dilation: all(1), groups: input[1] / weight[1], ...given };
}

function convolve(each: Case, x: Tensor, weight: Tensor, bias?: Tensor): Tensor {
  return [conv1d, conv2d, conv3d][x.rank - 3](x, weight, { ...settingsOf(each), bias });
}

/** The result, and the gradients of its sum weighted by `g`, a term at a time. */
function byDefinition(each: Case, shape: readonly number[], [x, w, bias, g]: number[][]): number[][] {
  const { input, weight } = each;
  const { stride, padding, dilation, groups } = settingsOf(each);
  const [y, dx, dw] = [g, x, w].map(({ length }) => new Array<number>(length).fill(0));
  const walk = (axis: number, element: number, tap: number, position: number): void => {
    if (axis === stride.length) {
      y[position] += x[element] * w[tap];
      dx[element] += g[position] * w[tap];
      dw[tap] += g[position] * x[element];
      return;
    }
    const [extent, taps, positions] = [input[2 + axis], weight[2 + axis], shape[2 + axis]];
    for (let p = 0; p < positions; p++) {
      for (let t = 0; t < taps; t++) {
        const i = p * stride[axis] + t * dilation[axis] - padding[axis];
        if (i >= 0 && i < extent) walk(axis + 1, element * extent + i, tap * taps + t, position * positions + p);
      }
    }
  };
  for (let row = 0; row < shape[0] * shape[1]; row++) {
    const [item, output] = [Math.floor(row / shape[1]), row % shape[1]];
    const first = item * input[1] + Math.floor((output * groups) / shape[1]) * weight[1];
    for (let channel = 0; channel < weight[1]; channel++) walk(0, first + channel, output * weight[1] + channel, row);
  }
  const area = y.length / (shape[0] * shape[1]);
  return [y.map((sum, index) => sum + bias[Math.floor(index / area) % shape[1]]), dx, dw];
}

/** @param ends Replace the first and the last element of the input, which few taps meet. */
function prepare(each: Case, dice: Dice, ends?: [number, number]): { outputs: Tensor[]; expected: string[] } {
  const values = [each.input, each.weight, each.weight.slice(0, 1)].map((shape) => dice.integers(shape));
  if (ends) [values[0].data[0], values[0].data[values[0].data.length - 1]] = ends;
  const [dense, weight, bias] = values.map((value) => tensor(value));
  // The same values, with the channels innermost.
  const x = dice.int(0, 3) === 0 ? dense.transpose(1, -1).contiguous().transpose(1, -1) : dense;
  const y = convolve(each, x, weight.to(dice.pick(["f32", "f16"] as const)), bias);
  const g = dice.integers(y.shape);
  const data = [...values, g].map((value) => value.data);
  const outputs = [y, ...grad(y.mul(tensor(g)).sum(), [x, weight])];
  return { outputs, expected: byDefinition(each, y.shape, data).map(String) };
}

function randomCase(dice: Dice): Case {
  const axes = dice.pick([1, 1, 2, 2, 2, 3]);
  const perAxis = (choices: number[]): number[] => Array.from({ length: axes }, () => dice.pick(choices));
  const [kernel, dilation, padding] = [perAxis([1, 2, 3, 3, 5]), perAxis([1, 1, 1, 2, 3]), perAxis([0, 0, 1, 1, 2, 6])];
  const travel = perAxis(axes === 3 ? [0, 2, 5] : [0, 1, 6, 9, 17, 30]);
  const extents = kernel.map((taps, i) => Math.max(1, (taps - 1) * dilation[i] + 1 - 2 * padding[i] + travel[i]));
  const [groups, channels] = [dice.pick([1, 1, 2, 3]), dice.pick([1, 2, 3])];
  return {
    input: [dice.int(1, 3), groups * channels, ...extents],
    weight: [groups * dice.pick([1, 2, 4, 7]), channels, ...kernel],
    stride: perAxis([1, 1, 2, 3, 4]),
    padding,
    dilation,
  };
}

/** Enough items and channels for the batch-reduce GEMM, on any target. */
function smallMapCase(dice: Dice): Case {
  const each = randomCase(dice);
  const { padding, dilation } = settingsOf(each);
  const kernel = each.weight.slice(2).map((taps) => Math.min(taps, 3));
  const extents = kernel.map((taps, i) =>
    Math.max(1, (taps - 1) * dilation[i] + 1 - 2 * Math.min(2, padding[i]) + dice.int(0, 6 - 2 * kernel.length + 1)),
  );
  const [groups, channels, outputs] = [dice.pick([1, 1, 2]), dice.int(32, 37), dice.int(32, 41)];
  const shapes = {
    input: [dice.int(4, 8), groups * channels, ...extents],
    weight: [groups * outputs, channels, ...kernel],
  };
  return { ...each, ...shapes, padding: padding.map((side) => Math.min(2, side)) };
}

const CASES: [string, Case][] = [
  ...Array.from({ length: 40 }, (_, seed): [string, Case] => [`random shape ${seed}`, randomCase(new Dice(seed + 1))]),
  ...Array.from({ length: 6 }, (_, seed): [string, Case] => [`small maps ${seed}`, smallMapCase(new Dice(seed + 1))]),
  ["small maps, in several blocks of channels", { input: [7, 70, 3, 3], weight: [67, 70, 3, 3], padding: [1, 1] }],
  ["small depthwise maps", { input: [9, 75, 3, 3], weight: [75, 1, 3, 3], padding: [1, 1] }],
  [
    "strided depthwise maps",
    { input: [3, 37, 9, 10], weight: [37, 1, 3, 2], stride: [2, 3], padding: [1, 0], dilation: [2, 1] },
  ],
  ["small maps, in several blocks of items", { input: [45, 32, 14], weight: [32, 32, 2], stride: [3] }],
  ["several blocks of channels", { input: [2, 70, 7, 7], weight: [50, 70, 3, 3], padding: [1, 1] }],
  ["a long signal", { input: [1, 2, 40_003], weight: [5, 2, 10], stride: [5], padding: [3] }],
  ["many boxes of an image", { input: [3, 2, 150, 61], weight: [6, 2, 3, 3], padding: [1, 1] }],
  [
    "rows that go straight to the result",
    { input: [2, 4, 5, 127], weight: [10, 2, 3, 3], stride: [1, 2], padding: [1, 1] },
  ],
  ["such rows that end in a partial vector", { input: [1, 1, 4, 293], weight: [5, 1, 2, 3] }],
  ["a kernel longer than a block", { input: [1, 4, 900], weight: [6, 2, 700], padding: [20] }],
  ["many depthwise channels", { input: [2, 150, 9, 11], weight: [150, 1, 3, 3], stride: [2, 1], padding: [1, 1] }],
  ["items as far apart in the planes as in the result", { input: [3, 2, 4], weight: [2, 2, 3] }],
  ["taps far apart", { input: [2, 3, 5_100], weight: [4, 3, 3], dilation: [2_500] }],
  ["more outputs than a task takes", { input: [1, 2, 5, 5], weight: [530, 2, 2, 2] }],
];

describe.each(CASES)("%s", (_, each) => {
  const dice = new Dice(each.input.reduce((a, b) => a * b));

  test("equals the definition on every backend", async () => {
    const { outputs, expected } = prepare(each, dice);
    expect((await reference.evaluate(outputs)).map(({ data }) => data.join())).toEqual(expected);
    for (const engine of everyTarget)
      expect((await evaluateGuarded(engine, outputs, dice.pick([1, 3]))).map(String), engine.name).toEqual(expected);
  });
});

test.each<Case>([
  { input: [2, 3, 5, 6], weight: [7, 3, 3, 3] },
  { input: [3, 2, 4], weight: [2, 2, 3] },
  { input: [4, 33, 3, 2], weight: [32, 33, 3, 3], padding: [1, 1] },
  { input: [1, 4, 9, 7], weight: [4, 1, 3, 2], stride: [2, 1], padding: [1, 0] },
  { input: [3, 2, 70, 41], weight: [5, 2, 3, 3], padding: [1, 1] },
  { input: [2, 2, 4, 5, 3], weight: [3, 2, 2, 3, 2], dilation: [2, 1, 1] },
])("an infinity or a NaN in an input of $input reaches only the taps that meet it", async (each) => {
  for (const ends of [
    [Infinity, NaN],
    [NaN, -Infinity],
  ] as [number, number][]) {
    const { outputs, expected } = prepare(each, new Dice(1), ends);
    for (const engine of everyTarget)
      expect((await evaluateGuarded(engine, outputs, 3)).map(String), engine.name).toEqual(expected);
  }
});

describe.each<Case>([
  { input: [3, 40, 30, 30], weight: [36, 40, 3, 3], padding: [1, 1] },
  { input: [17, 70, 4, 4], weight: [40, 70, 3, 3], padding: [1, 1] },
])("with an input of $input", (each) => {
  test.each(everyTarget)("the thread count does not change the rounding on $name $target.name", async (engine) => {
    const [x, weight] = [each.input, each.weight].map((shape) => tensor(new Dice(1).integers(shape)).div(7));
    const y = convolve(each, x, weight);
    const outputs = [y, ...grad(y.mul(y).sum(), [x, weight])];
    const [shared, alone] = [await evaluateGuarded(engine, outputs, 7), await evaluateGuarded(engine, outputs, 1)];
    expect(shared.map(String)).toEqual(alone.map(String));
  });
});
