import { type Tensor, tensor } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { bytesOf } from "../../src/dtypes/codec.js";
import { times } from "../../src/kernels/loops.js";
import { MAX_ROW_LENGTH } from "../../src/kernels/sort/rows.js";
import { Dice } from "../support/dice.js";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

type Value = number | bigint;

/** The engine's own sort is stable. Comparing is exact for BigInts too, and takes -0 for 0. */
function sortedIndices(row: readonly Value[], descending: boolean): number[] {
  const rank = (a: Value, b: Value): number =>
    Number(a > b) - Number(a < b) || Number(Number.isNaN(a)) - Number(Number.isNaN(b));
  return [...row.keys()].sort((i, j) => (descending ? rank(row[j], row[i]) : rank(row[i], row[j])));
}

const dice = new Dice(1);
const SPECIAL = [0, -0, Number.NaN, Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];
const floats = (make: () => number) => (): number => (dice.oneIn(20) ? dice.pick(SPECIAL) : make());
const integers = (bits: number) => (): number => {
  const limit = 2 ** (bits - 1);
  return dice.oneIn(10) ? dice.pick([-limit, limit - 1, 0, -1]) : dice.int(-limit, limit - 1);
};

/** Values that each dtype holds exactly. Those of 64 bits often differ in their low word alone. */
const DRAWS = {
  f32: floats(() => Math.fround((dice.next() - 0.5) * 2 ** dice.int(-140, 20))),
  f16: floats(() => dice.int(-2047, 2047) * 2 ** dice.int(-24, 4)),
  bf16: floats(() => dice.int(-255, 255) * 2 ** dice.int(-30, 30)),
  f64: floats(() => dice.pick([-1, 1, 0, 2 ** 600]) + dice.int(-99, 99) * 2 ** dice.pick([-1074, -50, -27, -20])),
  bool: () => dice.int(0, 1),
  i8: integers(8),
  i16: integers(16),
  i32: integers(32),
  i64: () => BigInt(dice.pick([-(2 ** 31), -1, 0, 2 ** 31 - 1])) * 2n ** 32n + BigInt(dice.int(0, 2 ** 32 - 1)),
};
type SortedType = keyof typeof DRAWS;

function tensorOf(dtype: SortedType, rows: readonly Value[][]): Tensor {
  const shape = [rows.length, rows[0].length];
  if (dtype === "i64") return tensor({ bytes: bytesOf(BigInt64Array.from(rows.flat() as bigint[])), shape, dtype });
  return tensor({ data: rows.flat() as number[], shape, dtype });
}

describe.each(everyTarget.map((engine) => ({ engine, name: engine.target.name })))("$name", ({ engine }) => {
  async function check(
    dtype: SortedType,
    rows: Value[][],
    counts: readonly number[],
    descending: boolean,
  ): Promise<void> {
    const x = tensorOf(dtype, rows);
    const outputs = counts.map((count) => x.topk(count, 1, { largest: descending }).indices);
    const orders = rows.map((row) => sortedIndices(row, descending));
    for (const [i, actual] of (await evaluateGuarded(engine, outputs, 3)).entries()) {
      const expected = orders.flatMap((order) => order.slice(0, counts[i]));
      const wrong = expected.findIndex((index, position) => index !== actual[position]);
      expect(wrong, `${counts[i]} of ${rows[0].length}`).toBe(-1);
    }
  }
  const draw = (dtype: SortedType, rows: number, length: number): Value[][] =>
    times(rows, () => times<Value>(length, DRAWS[dtype]));

  test.each(Object.keys(DRAWS) as SortedType[])("%s, by rank, by radix and by selection", async (dtype) => {
    const descending = dice.oneIn(2);
    await check(dtype, draw(dtype, 3, 19), [19], descending);
    await check(dtype, draw(dtype, 2, 1203), [1203, 5], !descending);
  });

  test("rows of every length up to two vectors, and many rows", async () => {
    for (const length of [1, 2, 3, 4, 7, 8, 16, 17]) await check("f32", draw("f32", 2, length), [length], true);
    await check("f32", draw("f32", 70, 128), [128, 1, 8], true);
  });

  test("top-k of sorted, constant and periodic rows, which loosen or tie with the threshold", async () => {
    const patterns = [(i: number) => i, (i: number) => -i, () => 3, (i: number) => (i % 16 === 0 ? 5000 - i : -i)];
    const rows = patterns.map((pattern) => times(2405, pattern));
    await check("i32", rows, [1, 9, 200], true);
  });

  test("a NaN with its sign bit set is the largest too", async () => {
    const bytes = bytesOf(Uint32Array.of(0xffc00001, 0x7f800000, 0x7f800001, 0xff800000));
    const [order] = await evaluateGuarded(engine, [tensor({ bytes, shape: [4], dtype: "f32" }).argsort()], 1);
    expect([...order]).toEqual([3, 1, 0, 2]);
  });

  // The interpreter would take minutes over these.
  if (engine.name !== "native" && engine.name !== "wasm") return;
  test("long rows of small integers, which skip passes unless one is negative", async () => {
    const row = times(MAX_ROW_LENGTH + 1, () => dice.int(0, 255));
    await check("i32", [row], [row.length], false);
    await check("i32", [row.with(9, 2 ** 16)], [row.length], true);
    await check("i32", [row.with(9, -1)], [row.length], false);
    await check(
      "i64",
      [
        row
          .with(9, 2 ** 32 + 1)
          .with(5, 2 ** 31)
          .map(BigInt),
      ],
      [row.length],
      false,
    );
  });

  test.each(["f32", "i64", "i8"] as const)("%s rows too long for one task", async (dtype) => {
    const length = MAX_ROW_LENGTH + 37;
    await check(dtype, draw(dtype, dtype === "i8" ? 2 : 1, length), [length - 1, 40], dtype === "f32");
  });
});
