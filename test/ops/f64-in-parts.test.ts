// f64 convolutions, attention and long sums are computed a part at a time. These shapes are large enough to be split.
import { attention, conv2d, grad, openDevice, type Tensor, tensor } from "ggml-ts";
import { afterAll, expect, test } from "vitest";
import { elementCount } from "../../src/dtypes/layout.js";
import { randomSource } from "../support/lanes.js";

const [device, reference] = await Promise.all([openDevice(), openDevice({ backend: "reference" })]);
afterAll(() => Promise.all([device.dispose(), reference.dispose()]));

const random = randomSource(9);
const filled = (shape: number[], value: () => number): Tensor =>
  tensor({ data: Float64Array.from({ length: elementCount(shape) }, value), shape });

async function largestDifference(x: Tensor): Promise<number> {
  const [{ data: actual }, { data: expected }] = await Promise.all([device.evaluate(x), reference.evaluate(x)]);
  return (actual as Float64Array).reduce((most, value, i) => Math.max(most, Math.abs(value - expected[i])), 0);
}

test.each([
  ["the batch", [5, 2, 44, 44]],
  ["the rows of each image", [2, 2, 75, 75]],
])("a convolution and its weight gradient are exact on integers, when split along %s", async (_, shape) => {
  const integers = (extents: number[]): Tensor => filled(extents, () => Math.floor(random() * 2 ** 16));
  const [x, weight, bias] = [shape, [2, 1, 7, 7], [2]].map(integers);
  const convolve = (w: Tensor): Tensor => conv2d(x, w, { padding: 3, groups: 2, bias });
  const seed = integers(shape);
  expect(await largestDifference(convolve(weight))).toBe(0);
  expect(await largestDifference(grad(convolve(weight).mul(seed).sum(), weight))).toBe(0);
});

test("causal attention in blocks of queries keeps f64's precision, and checks its length", async () => {
  const [q, k, v] = [70, 8200, 8200].map((positions) => filled([2, positions, 1], () => 2 * random() - 1));
  const attend = (length: number): Tensor =>
    attention(q, k, v, { causal: true, length: tensor(length, { dtype: "i32" }) });
  expect(await largestDifference(attend(100))).toBeLessThan(2 ** -48);
  await expect(device.evaluate(attend(8201))).rejects.toMatchObject({ code: "INDEX" });
});

test.each([
  [[1, 65_536], 1],
  [[2048, 16], 0],
])("a long sum over %j is compensated", async (shape, axis) => {
  const { data } = await device.evaluate(filled(shape, () => 0.1).sum(axis));
  for (const sum of data) expect(Math.abs(sum / shape[axis] - 0.1)).toBeLessThan(2 ** -53);
});
