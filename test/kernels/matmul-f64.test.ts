import { describe, expect, test } from "vitest";
import { transposeWork } from "../../src/kernels/map/transpose.js";
import { matmul } from "../../src/kernels/matmul/plan.js";
import { everyFloatTarget, runWork } from "../support/kernels.js";
import { region, seeded, span } from "./matmul-support.js";

const STRIDES = {
  "along k": (_columns: number, depth: number) => [depth + 1, 1],
  "along n": (columns: number) => [1, columns + 1],
  scattered: () => [3, 2],
};

/** Ragged tiles, then several cache blocks along K and along N, a GEMV, and a narrow result. */
const SHAPES = [
  [1, 1, 1, 1],
  [3, 2, 7, 37],
  [2, 5, 29, 9],
  [1, 19, 70, 13],
  [1, 18, 75, 531],
  [2, 1, 101, 150],
  [1, 37, 3, 67],
];

describe.each(everyFloatTarget)("f64 on $name $target.name", (engine) => {
  // Products of 21-bit integers are too long for f32, and their sums are exact in f64 in any order.
  test.each(Object.entries(STRIDES))("matmul is exact on integers: %s", (_, stridesFor) => {
    const random = seeded(3);
    const integers = (length: number): Float64Array =>
      Float64Array.from({ length }, () => random.int(-(2 ** 20), 2 ** 20));
    for (const [batch, rows, columns, depth] of SHAPES) {
      const [perColumn, perDepth] = stridesFor(columns, depth);
      const perItem = span([columns, depth], [perColumn, perDepth]);
      const [a, b] = [integers(batch * rows * depth), integers(batch * perItem)];
      const out = new Float64Array(batch * rows * columns).fill(Number.NaN);
      const operands = {
        a: { dtype: "f64", pointer: region(0), strides: [rows * depth, depth, 1] },
        b: { dtype: "f64", pointer: region(1), strides: [perItem, perColumn, perDepth] },
      } as const;
      const problem = { batch: [batch], rows, columns, depth, ...operands, out: region(2) };
      runWork(engine, matmul(engine.target, problem, 3), [a, b, out], 3);
      const expected = out.map((_, i) => {
        const [row, column] = [Math.floor(i / columns), i % columns];
        const first = Math.floor(row / rows) * perItem + column * perColumn;
        return a.subarray(row * depth, (row + 1) * depth).reduce((sum, x, k) => sum + x * b[first + k * perDepth], 0);
      });
      expect(out, `${[batch, rows, columns, depth]}`).toEqual(expected);
    }
  });

  test("a transposing copy covers ragged tiles", () => {
    const [rows, columns] = [37, 19];
    const from = Float64Array.from({ length: rows * columns }, (_, i) => i + 0.1);
    const to = new Float64Array(from.length);
    const source = { dtype: "f64", pointer: region(0), strides: [1, rows] } as const;
    const destination = { ...source, pointer: region(1), strides: [columns, 1] };
    const problem = { shape: [rows, columns], reduced: [], operands: [source, destination], terms: [], stores: [] };
    runWork(engine, transposeWork(engine.target, problem, 1), [from, to]);
    expect(to).toEqual(to.map((_, i) => from[(i % columns) * rows + Math.floor(i / columns)]));
  });
});
