// i64 over all of its 64 bits, conversions that must round only once, and floored division, against exact arithmetic.
import { type DType, type Tensor, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const [MIN, MAX] = [-(2n ** 63n), 2n ** 63n - 1n];
const LONGS = [0n, 1n, -1n, 7n, -(2n ** 32n), 2n ** 53n, 2n ** 53n + 1n, -0x1234_5678_9abc_def1n, MAX - 1n, MAX, MIN];
const PAIRS = LONGS.flatMap((a) => LONGS.map((b) => [a, b]));

const longs = (values: bigint[]): Tensor => tensor({ data: BigInt64Array.from(values), shape: [values.length] });
const wrapped = (values: bigint[]): bigint[] => [...BigInt64Array.from(values)];
const floored = (a: bigint, b: bigint): bigint => a / b - BigInt(a % b !== 0n && a < 0n !== b < 0n);

await describeEachDevice(
  (device) => {
    const numbersOf = async (x: Tensor): Promise<number[]> => [...(await device.evaluate(x)).data];

    /** A result is read as numbers, so an i64 is read through a variable's bytes. */
    async function longsOf(x: Tensor): Promise<bigint[]> {
      const values = new BigInt64Array(x.size);
      const variable = device.variable({ data: values, shape: x.shape });
      await device.compile(() => variable.assign(x)).run();
      await variable.readBytes(new Uint8Array(values.buffer));
      variable.dispose();
      return [...values];
    }

    const [left, right] = [0, 1].map((side) => longs(PAIRS.map((pair) => pair[side])));

    test.each<[string, (a: Tensor, b: Tensor) => Tensor, (a: bigint, b: bigint) => bigint]>([
      ["arithmetic", (a, b) => a.mul(b).add(a.neg()).sub(b.abs()), (a, b) => a * b - a - (b < 0n ? -b : b)],
      ["a constant", (a) => a.mul(2 ** 53 - 1).add(-(2 ** 40) - 3), (a) => a * (2n ** 53n - 1n) - 2n ** 40n - 3n],
      ["extremes", (a, b) => a.maximum(b).sub(a.minimum(b)), (a, b) => (a < b ? b - a : a - b)],
      ["floorDivide", (a, b) => a.floorDivide(b), (a, b) => (b === 0n ? 0n : floored(a, b))],
      ["remainder", (a, b) => a.remainder(b), (a, b) => (b === 0n ? 0n : a - b * floored(a, b))],
      ["comparison", (a, b) => a.lt(b).to("i64").sub(a.eq(b)), (a, b) => BigInt(a < b) - BigInt(a === b)],
      ["conversion to i32", (a) => a.to("i32").to("i64"), (a) => BigInt.asIntN(32, a)],
    ])("i64 %s wraps round, and loses no bit", async (_, op, model) => {
      expect(await longsOf(op(left, right))).toEqual(wrapped(PAIRS.map(([a, b]) => model(a, b))));
    });

    test("i64 reductions and scatters lose no bit", async () => {
      const total = LONGS.reduce((a, b) => a + b);
      const [rows, columns] = [right, left].map((x) => x.reshape([LONGS.length, LONGS.length]));
      for (const [x, axis] of [
        [rows, 1],
        [columns, 0],
      ] as const) {
        expect(await longsOf(x.sum(axis))).toEqual(wrapped(LONGS.map(() => total)));
        expect(await longsOf(x.max(axis).sub(x.min(axis)))).toEqual(wrapped(LONGS.map(() => MAX - MIN)));
      }
      const odd = LONGS.map((x) => x | 1n);
      expect(await longsOf(longs(odd).prod(0))).toEqual(wrapped([odd.reduce((a, b) => a * b)]));
      expect(await numbersOf(longs(LONGS).argmax())).toEqual([LONGS.indexOf(MAX)]);
      const added = longs(LONGS)
        .unsqueeze(0)
        .withRowsAdded(tensor([0, 0], { dtype: "i32" }), longs(LONGS));
      expect(await longsOf(added)).toEqual(wrapped(LONGS.map((x) => 3n * x)));
    });

    test("i64 sorts and sums cumulatively without loss", async () => {
      expect(await longsOf(longs(LONGS).sort().values)).toEqual([...BigInt64Array.from(LONGS).sort()]);
      const sums = LONGS.map((_, i) => LONGS.slice(0, i + 1).reduce((a, b) => a + b));
      expect(await longsOf(longs(LONGS).cumsum(0))).toEqual(wrapped(sums));
    });

    test.each<[DType, number]>([
      ["f32", 24],
      ["f16", 11],
      ["bf16", 8],
    ])("converting to %s rounds once", async (dtype, bits) => {
      const [ulp, nudge] = [2 ** (1 - bits), 2 ** -50];
      const nearTies = [1 + ulp / 2 + nudge, -1 - ulp / 2 - nudge, 1 + 1.5 * ulp - nudge, 1 + ulp / 2];
      const expected = [1 + ulp, -1 - ulp, 1 + ulp, 1];
      expect(await numbersOf(tensor(nearTies, { dtype: "f64" }).to(dtype))).toEqual(expected);
      if (dtype === "f16") return;
      const tie = 2n ** 62n + 2n ** BigInt(62 - bits);
      const integers = longs([tie + 1n, -tie - 1n, tie + 2n ** BigInt(63 - bits) - 1n, tie]);
      expect(await numbersOf(integers.to(dtype))).toEqual(expected.map((x) => x * 2 ** 62));
    });

    test("f64 converts to i64 toward zero", async () => {
      const values = [-2.9, 0.9, 2 ** 52 - 0.5, -(2 ** 63), 2 ** 63 - 1024];
      expect(await longsOf(tensor(values, { dtype: "f64" }).to("i64"))).toEqual(
        values.map((x) => BigInt(Math.trunc(x))),
      );
    });

    test("i32 division is floored, and gives 0 for a zero divisor", async () => {
      const ints = [0, 1, -1, 7, -7, 2 ** 24 + 1, 2 ** 31 - 2, 2 ** 31 - 1, -(2 ** 31)];
      const [a, b] = [tensor(ints, { dtype: "i32" }).unsqueeze(1), tensor(ints, { dtype: "i32" })];
      const table = (model: (x: bigint, y: bigint) => bigint): number[] =>
        ints.flatMap((x) => ints.map((y) => (y === 0 ? 0 : Number(BigInt.asIntN(32, model(BigInt(x), BigInt(y)))))));
      expect(await numbersOf(a.floorDivide(b))).toEqual(table(floored));
      expect(await numbersOf(a.remainder(b))).toEqual(table((x, y) => x - y * floored(x, y)));
    });

    test("f32 division is exact, however large the quotient", async () => {
      const dividends = [3e38, -3e38, 1e20, -1e11, 2 ** 33, -(2 ** 24), 21, 5, -5, -0].map(Math.fround);
      const divisors = [1, 7, -3, -1000, 16_777_215];
      const [a, b] = [tensor(dividends).unsqueeze(1), tensor(divisors)];
      const table = (model: (x: bigint, y: bigint) => bigint, zero: (x: number, y: number) => number): number[] =>
        dividends.flatMap((x) => divisors.map((y) => Math.fround(Number(model(BigInt(x), BigInt(y)))) || zero(x, y)));
      expect(await numbersOf(a.floorDivide(b))).toEqual(table(floored, (x, y) => 0 * (x / y)));
      expect(await numbersOf(a.remainder(b))).toEqual(
        table(
          (x, y) => x - y * floored(x, y),
          (x) => 0 * x,
        ),
      );
    });

    test("f32 division by zero or infinity is as in PyTorch", async () => {
      const [a, b] = [tensor([1, -1, 0, Infinity, 1, -1, NaN]), tensor([0, 0, 0, 2, Infinity, Infinity, 1])];
      expect(await numbersOf(a.floorDivide(b))).toEqual([Infinity, -Infinity, NaN, NaN, 0, -1, NaN]);
      expect(await numbersOf(a.remainder(b))).toEqual([NaN, NaN, NaN, NaN, 1, Infinity, NaN]);
    });
  },
  ({ threads }) => threads === 1,
);
