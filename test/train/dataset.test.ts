import type { HostValues } from "ggml-ts";
import { batchIndices, type Dataset, dataset, splitDataset } from "ggml-ts/train";
import { expect, test } from "vitest";
import { failure } from "./fit-support.js";

const upTo = (size: number) => Array.from({ length: size }, (_, i) => i);
const counting = (size: number) => dataset({ id: Int32Array.from(upTo(size)) });
const order = (...args: Parameters<typeof batchIndices>) => batchIndices(...args).flatMap((batch) => [...batch]);

async function ids(data: Dataset): Promise<number[]> {
  const { id } = await data.batch(Uint32Array.from(upTo(data.size)));
  return Array.from((id as HostValues).data as Int32Array);
}

test("a batch gathers and widens rows of arrays that were not copied", async () => {
  const pixels = Uint8Array.of(0, 1, 2, 3, 4, 5);
  const data = dataset({ images: { data: pixels, shape: [3, 1, 2] }, y: Float64Array.of(0.5, 1.5, 2.5) });
  pixels[5] = 255;
  expect(await data.batch(Uint32Array.of(2, 0))).toEqual({
    images: { data: Int32Array.of(4, 255, 0, 1), shape: [2, 1, 2] },
    y: { data: Float32Array.of(2.5, 0.5), shape: [2] },
  });
});

test("each epoch has every item once, in an order that the seed and the epoch decide", () => {
  const data = counting(50);
  expect(batchIndices(data, 0, { batchSize: 16 }).map(({ length }) => length)).toEqual([16, 16, 16, 2]);
  expect(order(data, 3, { shuffle: false })).toEqual(upTo(50));
  expect(order(data, 1, { seed: 5 })).toEqual(order(data, 1, { seed: 5, batchSize: 7 }));
  const orders = [0, 1, 2 ** 32].flatMap((seed) => [0, 1].map((epoch) => order(data, epoch, { seed })));
  expect(new Set(orders.map(String)).size).toBe(6);
  for (const each of orders) expect(each.toSorted((a, b) => a - b)).toEqual(upTo(50));
});

test("all orders of four items are equally likely", () => {
  const data = counting(4);
  const counts = new Map<string, number>();
  for (const epoch of upTo(24_000)) {
    const key = String(order(data, epoch));
    counts.set(key, (counts.get(key) ?? 0) + 1);
  }
  expect(counts.size).toBe(24);
  // Chi-squared, with 23 degrees of freedom, is below 49.7 with probability 0.999.
  expect([...counts.values()].reduce((sum, count) => sum + (count - 1000) ** 2 / 1000, 0)).toBeLessThan(49.7);
});

test("a split puts each item in one part", async () => {
  const { training, validation } = splitDataset(counting(20), 0.25, { seed: 1 });
  const held = await ids(validation);
  expect(held).toHaveLength(5);
  expect([...(await ids(training)), ...held].sort((a, b) => a - b)).toEqual(upTo(20));
  expect(await ids(splitDataset(counting(20), 0.25, { seed: 1 }).validation)).toEqual(held);
  expect(await ids(splitDataset(counting(20), 0.25, { seed: 2 }).validation)).not.toEqual(held);
  expect(await ids(splitDataset(counting(20), 0.1, { shuffle: false }).validation)).toEqual([18, 19]);
});

test.each([
  ["SHAPE", '"a" has 2 items, but "b" has 3', () => dataset({ a: new Uint8Array(2), b: new Uint8Array(3) })],
  ["SHAPE", "5 values", () => dataset({ a: { data: new Uint8Array(5), shape: [2, 2] } })],
  ["ARGUMENT", "not an Array", () => dataset({ a: [1, 2] as never })],
  ["ARGUMENT", "arrays by name", () => dataset(new Uint8Array(2) as never)],
  ["ARGUMENT", "one part empty", () => splitDataset(counting(4), 0.01)],
  ["ARGUMENT", "batchSize", () => batchIndices(counting(4), 0, { batchSize: 0 })],
  ["INDEX", "no item 4", () => counting(4).batch(Uint32Array.of(4))],
  ["INDEX", "no item 1", () => splitDataset(counting(4), 0.25).validation.batch(Uint32Array.of(1))],
])("%s: %s", (code, text, action) => {
  expect(action).toThrow(failure(code, text));
});
