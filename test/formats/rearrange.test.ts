import { tensorsOf } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { lazyTensorsOf, storedBytes } from "../../src/formats/tensors/lazy-tensor.js";
import { recode } from "../../src/formats/tensors/recode.js";
import { FolderTensor, stackTensors } from "../../src/formats/transformers/rearrange.js";
import { failure } from "../models/support.js";

/** Each value is its own index. */
function counting(shape: number[], dtype: "f32" | "f16" | "q8_0" = "f32"): FolderTensor {
  const data = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => i);
  return new FolderTensor(lazyTensorsOf(tensorsOf({ x: { data, shape, dtype } }))[0]);
}

async function valuesOf({ lazy }: FolderTensor, step: number): Promise<Float32Array> {
  const bytes = new Uint8Array(storedBytes(lazy));
  for (let at = 0; at < bytes.length; at += step) await lazy.readRange(bytes.subarray(at, at + step), at);
  const floats = recode({ ...lazy, readRange: async (to, at) => to.set(bytes.subarray(at, at + to.length)) }, "f32");
  const values = new Float32Array(storedBytes(floats) / 4);
  await floats.readRange(new Uint8Array(values.buffer), 0);
  return values;
}

const stacked = (...parts: FolderTensor[]) => new FolderTensor(stackTensors(parts.map(({ lazy }) => lazy)));

test.for<[string, (x: FolderTensor) => FolderTensor, number[], number[]]>([
  ["transposed", (x) => x.transpose(), [2, 2, 3], [0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]],
  ["sliced along its first axis", (x) => x.slice(0, 1, 2), [1, 3, 2], [6, 7, 8, 9, 10, 11]],
  ["sliced along its second", (x) => x.slice(1, 1, 3), [2, 2, 2], [2, 3, 4, 5, 8, 9, 10, 11]],
  ["sliced with a step", (x) => x.reshape([2, 6]).slice(-1, 1, 6, 2), [2, 3], [1, 3, 5, 7, 9, 11]],
  ["reordered", (x) => x.take(1, [2, 0]), [2, 2, 2], [4, 5, 0, 1, 10, 11, 6, 7]],
  ["mapped", (x) => x.slice(0, 0, 1).map((value) => 0.5 - value), [1, 3, 2], [0.5, -0.5, -1.5, -2.5, -3.5, -4.5]],
  [
    "stacked",
    (x) => stacked(x.slice(1, 2, 3), x.slice(1, 0, 1).map(Math.abs)),
    [2, 2, 1, 2],
    [4, 5, 10, 11, 0, 1, 6, 7],
  ],
])("any range of a tensor reads when it is %s", async ([, arrange, shape, expected]) => {
  for (const dtype of ["f32", "f16"] as const) {
    const tensor = arrange(counting([2, 3, 2], dtype));
    expect(tensor.shape).toEqual(shape);
    for (const step of [1, 3, 7, 100]) expect([...(await valuesOf(tensor, step))]).toEqual(expected);
  }
});

test("large tensors are arranged a block at a time, with a short last block", async () => {
  const [x, wide] = [counting([7, 30_000]), counting([3, 200_000])];
  const taken = await valuesOf(x.take(1, [29_999, 5]), 12);
  expect([...taken]).toEqual([0, 1, 2, 3, 4, 5, 6].flatMap((row) => [30_000 * row + 29_999, 30_000 * row + 5]));
  const sliced = await valuesOf(wide.slice(1, 100_000, 200_000), 123_457);
  expect(sliced.every((value, i) => value === i + 100_000 * (1 + Math.floor(i / 100_000)))).toBe(true);
});

test.for<[string, (x: FolderTensor) => unknown]>([
  ["reshaped", (x) => x.reshape([5, 32])],
  ["reshaped", (x) => x.reshape([2, 64])],
  ["sliced", (x) => x.slice(0, 2, 5)],
  ["indexed", (x) => x.slice(1, 0, 16)],
  ["indexed", (x) => x.take(2, [0])],
  ["indices", (x) => x.take(0, [4])],
  ["transposed", (x) => x.transpose()],
])("a quantised tensor that cannot be %s says so", ([word, arrange]) => {
  expect(() => arrange(counting([4, 32], "q8_0"))).toThrow(failure("SHAPE", new RegExp(`"x", q8_0 .*${word}`)));
});
