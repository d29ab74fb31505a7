import { tensor } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

describe.each(everyTarget)("$name $target.name", (engine) => {
  test.each([
    [[300_007], 0],
    [[70_001, 3], 0],
    [[3, 70_001], 1],
    [[5, 40, 4_099], undefined],
  ])("a long sum of shape %j stays accurate", async (shape, axis) => {
    const tenths = tensor({ data: new Float32Array(shape.reduce((a, b) => a * b)).fill(0.1), shape });
    const [sums] = await evaluateGuarded(engine, [tenths.sum(axis)], 3);
    const count = axis === undefined ? tenths.size : shape[axis];
    for (const sum of sums) expect(Math.abs(sum / (count * Math.fround(0.1)) - 1)).toBeLessThan(1e-5);
  });
});
