import { tensor } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

describe.each(everyTarget)("$name $target.name", (engine) => {
  test.each([
    [[4_096], 0],
    [[2_000, 37], 0],
    [[300_007], 0],
    [[70_001, 3], 0],
    [[3, 70_001], 1],
    [[5, 40, 4_099], undefined],
  ])("a long sum of shape %j stays accurate", async (shape, axis) => {
    const tenths = tensor({ data: new Float32Array(shape.reduce((a, b) => a * b)).fill(0.1), shape });
    const [sums] = await evaluateGuarded(engine, [tenths.sum(axis)], 3);
    const count = axis === undefined ? tenths.size : shape[axis];
    for (const sum of sums) expect(Math.abs(sum / (count * Math.fround(0.1)) - 1)).toBeLessThan(4e-7);
  });

  test("a long sum keeps an infinity, and has a NaN only from opposite ones", async () => {
    const data = new Float32Array(3 * 5_000).fill(1);
    [data[3], data[5_003], data[10_003], data[14_000]] = [Infinity, -Infinity, Infinity, -Infinity];
    const rows = tensor({ data, shape: [3, 5_000] });
    for (const sums of await evaluateGuarded(engine, [rows.sum(1), rows.transpose().contiguous().sum(0)], 1))
      expect([...sums]).toEqual([Infinity, -Infinity, NaN]);
  });
});
