// What compositions cost, from their plans: einsum makes no outer product, and a slice costs what it holds.
import { einsum, grad, irfft, openDevice, rfft, solveTriangular, stft, type Tensor } from "ggml-ts";
import { afterAll, expect, test } from "vitest";
import { elementCount } from "../../src/dtypes/layout.js";

const device = await openDevice();
afterAll(() => device.dispose());

const f32 = (...shape: number[]): Tensor => device.variable({ shape });
const start = device.variable({ shape: [], dtype: "i32" });

async function stepSizes(value: Tensor): Promise<number[]> {
  const { steps } = await device.compile(() => value).explain();
  expect(steps.filter(({ backend }) => backend === "reference")).toEqual([]);
  return steps.map(({ shape }) => elementCount(shape));
}

test.each([
  ["ij,jk", [f32(30, 40), f32(40, 50)], [30 * 50]],
  ["bqd,bkd->bkq", [f32(2, 30, 40), f32(2, 50, 40)], [2 * 50 * 30]],
  ["ab,bc,c", [f32(30, 40), f32(40, 50), f32(50)], [40, 30]],
  ["a,c,ab,bc", [f32(30), f32(50), f32(30, 40), f32(40, 50)], [40, 30, 1]],
  ["ab,cd,ef,bc,de,f", [...Array.from({ length: 5 }, () => f32(20, 20)), f32(20)], [20, 20, 20, 20, 20]],
])("einsum %s takes one step for each pair, in the cheapest order", async (equation, operands, sizes) => {
  expect(await stepSizes(einsum(equation, operands))).toEqual(sizes);
});

test.each([
  ["ij,jk", [30, 3_000], [3_000, 40]],
  ["ijk,jkl", [30, 3_000, 2], [3_000, 2, 40]],
  ["ij,kj", [9, 70_000], [8, 70_000]],
])("einsum %s of integers stores no outer product", async (equation, ...shapes) => {
  const operands = shapes.map((shape) => device.variable({ shape, dtype: "i32" }));
  const sizes = await stepSizes(einsum(equation, operands));
  expect(Math.max(...sizes)).toBeLessThanOrEqual(operands[1].size);
});

test("a triangular matrix that many systems share is not repeated, nor is its gradient", async () => {
  const a = f32(1, 3, 50, 50);
  const gradient = grad(solveTriangular(a, f32(10, 1, 50, 2), { upper: true }).sum(), a);
  expect(Math.max(...(await stepSizes(gradient)))).toBe(a.size);
});

test.each([0, 1, 2])("narrow at a run-time offset of axis %i touches only the slice", async (axis) => {
  const shape = [10, 10, 10].with(axis, 1000);
  for (const source of [f32(...shape), f32(...shape.toReversed()).transpose(0, 2)]) {
    for (const length of [2, 70]) {
      const sizes = await stepSizes(source.narrow(axis, start, length));
      expect(Math.max(...sizes)).toBe(length * 10 * 10);
    }
  }
});

test("the steps of stft's gradient do not grow with the signal", async () => {
  const gradientFor = (signal: Tensor): Tensor => grad(stft(signal, 400, { hopLength: 160 }).square().sum(), signal);
  const [short, long] = await Promise.all([4_000, 40_000].map((samples) => stepSizes(gradientFor(f32(samples)))));
  expect(long.length).toBe(short.length);
  expect(long.length).toBeLessThan(30);
});

test("a transform of prime length stores only a few times its input", async () => {
  const n = 10_007;
  expect(Math.max(...(await stepSizes(irfft(rfft(f32(n)), { n }))))).toBeLessThan(4 * n);
});
