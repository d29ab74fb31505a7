// Overlapping pools and their gradients against the definition. Whole numbers make every order of summing exact.
import { avgPool2d, grad, maxPool2d, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { Dice } from "../support/dice.js";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

interface Case {
  readonly shape: number[];
  readonly kernel: number[];
  readonly stride: number[];
  readonly padding: number[];
  readonly dilation: number[];
}

/** The maxima or the sums, and their gradient for the output's gradient `g`, a window at a time. */
function byDefinition(each: Case, isMax: boolean, outputs: readonly number[], x: number[], g: number[]): number[][] {
  const { shape, kernel, stride, padding, dilation } = each;
  const dx = x.map(() => 0);
  const y = g.map((gradient, output) => {
    const plane = Math.floor(output / outputs[1] / outputs[2]);
    const [rows, columns] = [Math.floor(output / outputs[2]) % outputs[1], output % outputs[2]].map((position, axis) =>
      Array.from(
        { length: kernel[axis] },
        (_, tap) => position * stride[axis] + tap * dilation[axis] - padding[axis],
      ).filter((index) => index >= 0 && index < shape[1 + axis]),
    );
    let window = rows.flatMap((row) => columns.map((column) => (plane * shape[1] + row) * shape[2] + column));
    if (isMax) window = [window.reduce((best, index) => (x[index] > x[best] || Number.isNaN(x[index]) ? index : best))];
    for (const index of window) dx[index] += gradient;
    return window.reduce((total, index) => total + x[index], 0);
  });
  return [y, dx];
}

function randomCase(dice: Dice): Case {
  const both = (choices: number[]): number[] => [dice.pick(choices), dice.pick(choices)];
  const [kernel, dilation] = [both([1, 2, 3, 3, 5, 13, 19]), both([1, 1, 2])];
  const extents = kernel.map((taps, axis) => (taps - 1) * dilation[axis] + dice.pick([1, 2, 8, 21]));
  const padding = kernel.map((taps) => dice.int(0, taps >> 1));
  return { shape: [dice.pick([1, 3, 9]), ...extents], kernel, stride: both([1, 1, 2, 4]), padding, dilation };
}

const ONES = [1, 1];

test.each<Case>([
  ...Array.from({ length: 12 }, (_, seed) => randomCase(new Dice(seed + 1))),
  // Several chunks of each line; gaps between windows; windows in three passes; and several blocks of planes.
  { shape: [1, 1100, 5], kernel: [5, 2], stride: [2, 1], padding: [2, 0], dilation: [3, 1] },
  { shape: [2, 5, 1300], kernel: [2, 2], stride: [1, 700], padding: [0, 1], dilation: ONES },
  { shape: [5, 1, 700], kernel: [1, 301], stride: ONES, padding: [0, 150], dilation: ONES },
  { shape: [110, 19, 19], kernel: [2, 2], stride: ONES, padding: [0, 0], dilation: ONES },
])("pools of $kernel over $shape equal the definition", async (given) => {
  for (const isMax of [true, false]) {
    const each = isMax ? given : { ...given, dilation: ONES };
    const { shape, kernel, stride, padding, dilation } = each;
    const [dice, area] = [new Dice(1), kernel[0] * kernel[1]];
    const values = dice.integers(shape, -40, 40);
    for (let i = 0; i < values.data.length; i += dice.int(1, 40 * area)) values.data[i] = Number.NaN;
    const x = tensor(values);
    const y = isMax ? maxPool2d(x, kernel, { stride, padding, dilation }) : avgPool2d(x, kernel, { stride, padding });
    const g = dice.integers(y.shape);
    const scale = isMax ? 1 : area;
    const outputs = [y, ...grad(y.mul(tensor(g).mul(scale)).sum(), [x])];
    const [sums, dx] = byDefinition(each, isMax, y.shape, values.data, g.data);
    const expected = [sums.map((sum) => Math.fround(sum / scale)), dx].map(String);
    for (const engine of everyTarget)
      expect((await evaluateGuarded(engine, outputs, 3)).map(String), engine.name).toEqual(expected);
  }
});
