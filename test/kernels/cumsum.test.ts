import { grad, type Tensor, tensor } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { bytesOf } from "../../src/dtypes/codec.js";
import { elementCount } from "../../src/dtypes/layout.js";
import { Dice } from "../support/dice.js";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

const dice = new Dice(1);

/** Along the middle axis, in f64. */
function sums(data: ArrayLike<number>, [, length, inner]: readonly number[], reverse = false): Float64Array {
  const result = Float64Array.from(data);
  for (let step = 0; step < result.length; step++) {
    const i = reverse ? result.length - 1 - step : step;
    if (Math.floor(step / inner) % length > 0) result[i] += result[reverse ? i + inner : i - inner];
  }
  return result;
}

/** The gradient of a cumulative sum is the one in reverse. */
const reversed = (x: Tensor): Tensor => {
  const input = x.mul(0);
  return grad(input.cumsum(1).mul(x).sum(), input);
};

const firstDifference = (actual: ArrayLike<number>, expected: Float64Array | Float32Array): number =>
  expected.findIndex((value, i) => value !== actual[i]);

describe.each(everyTarget.map((engine) => ({ engine, name: engine.target.name })))("$name", ({ engine }) => {
  async function check(dtype: "f32" | "f16" | "f64" | "i8" | "i32" | "i64" | "bool", shape: number[]): Promise<void> {
    const data = Float32Array.from({ length: elementCount(shape) }, () => dice.int(dtype === "bool" ? 0 : -1, 1));
    const x = tensor({ data, shape, dtype });
    const outputs = dtype.startsWith("f") ? [x.cumsum(1), reversed(x)] : [x.cumsum(1)];
    for (const [i, actual] of (await evaluateGuarded(engine, outputs, 3)).entries()) {
      expect(firstDifference(actual, sums(data, shape, i === 1)), `${shape}, output ${i}`).toBe(-1);
    }
  }

  test.each(["f32", "f16", "f64", "i8", "i32", "i64", "bool"] as const)(
    "%s, with lanes along and across",
    async (dtype) => {
      for (const shape of [
        [3, 39, 1],
        [21, 3, 1],
        [2, 5, 3],
        [2, 4, 37],
      ])
        await check(dtype, shape);
    },
  );

  test("short rows, whole vectors, and more columns than one pass takes", async () => {
    for (const shape of [
      [5, 1, 1],
      [5, 2, 1],
      [2, 32, 1],
      [2, 3, 16],
      [1, 3, 4100],
    ])
      await check("f32", shape);
  });

  test("f32 is summed in f64, and an infinity spoils only what follows it", async () => {
    const data = [1e8, 1, -1e8, 3e38, 3e38, -3e38, -3e38, 0, 0, Number.POSITIVE_INFINITY, 1].map(Math.fround);
    const x = tensor({ data, shape: [11, 1] });
    const [along, across] = await evaluateGuarded(engine, [x.cumsum(0), x.repeat([1, 2]).cumsum(0).select(1, 1)], 1);
    for (const actual of [along, across]) {
      expect([...actual.slice(0, 6), ...actual.slice(9)]).toEqual([
        1e8,
        1e8,
        1,
        data[3],
        data[9],
        data[3],
        data[9],
        data[9],
      ]);
    }
  });

  test("i64 keeps every bit", async () => {
    const x = tensor({ bytes: bytesOf(BigInt64Array.of(2n ** 62n, 1n, -(2n ** 62n))), shape: [3], dtype: "i64" });
    expect((await evaluateGuarded(engine, [x.cumsum(0).select(0, 2)], 1))[0][0]).toBe(1);
  });

  // The interpreter would take minutes over these.
  if (engine.name !== "native" && engine.name !== "wasm") return;
  test.each([[[1, 2 ** 21 + 5, 1]], [[1, 200_003, 11]]])("an axis that is cut into chunks, in %j", (shape) =>
    check("f32", shape),
  );

  test("a million tenths are rounded once", async () => {
    const data = new Float32Array(1_000_000).fill(0.1);
    const [actual] = await evaluateGuarded(engine, [tensor({ data, shape: [data.length] }).cumsum(0)], 2);
    expect(
      firstDifference(
        actual,
        data.map((tenth, i) => tenth * (i + 1)),
      ),
    ).toBe(-1);
  });
});
