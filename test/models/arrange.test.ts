import { tensorsOf } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { cachedBlocks } from "../../src/formats/transformers/rearrange.js";
import { CheckpointTensors } from "../../src/models/weights/checkpoint-tensors.js";
import { concatSource } from "../../src/models/weights/load.js";
import { failure } from "./support.js";

const checkpoint = tensorsOf({
  a: { data: Float32Array.of(1, 2, 3), shape: [1, 3], dtype: "f16" },
  b: { data: Float32Array.of(4, 7, 5, 8, 6, 9), shape: [3, 2] },
  packed: { data: Int8Array.of(1, 2), shape: [1, 2] },
});

test.each([1, 5, 12, 36])("joins and transposes tensors of mixed types, read %i bytes at a time", async (step) => {
  const tensors = new CheckpointTensors(checkpoint, false, "base.");
  const source = concatSource([
    tensors.resolve({ name: "base.a", shape: [1, 3] }),
    tensors.resolve({ name: "base.b", shape: [2, 3], from: (folder) => folder.read([3, 2]).transpose() }),
  ]);
  expect(source.tensors).toMatchObject([{ dtype: "f32", shape: [3, 3] }]);
  const bytes = new Uint8Array(36);
  for (let at = 0; at < 36; at += step)
    await source.readBytes(source.tensors[0].name, bytes.subarray(at, at + step), at);
  expect([...new Float32Array(bytes.buffer)]).toEqual([1, 2, 3, 4, 5, 6, 7, 8, 9]);
});

test.each([1, 6, 20, 48])("joins each expert's rows, read %i bytes at a time", async (step) => {
  const experts = tensorsOf({
    gate: { data: Float32Array.of(1, 2, 7, 8), shape: [2, 1, 2] },
    up: { data: Float32Array.of(3, 4, 5, 6, 9, 10, 11, 12), shape: [2, 2, 2] },
  });
  const tensors = new CheckpointTensors(experts, true, "");
  const source = concatSource(
    experts.tensors.map((spec) => tensors.resolve(spec)),
    1,
  );
  expect(source.tensors).toMatchObject([{ shape: [2, 3, 2] }]);
  const bytes = new Uint8Array(48);
  for (let at = 0; at < 48; at += step) await source.readBytes("gate + up", bytes.subarray(at, at + step), at);
  expect([...new Float32Array(bytes.buffer)]).toEqual([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
});

test("takes alternate columns of large matrices, and transposes them", async () => {
  const [rows, columns] = [1030, 520];
  const data = new Float32Array(2 * rows * 2 * columns).map((_, i) => i);
  const stored = tensorsOf({ experts: { data, shape: [2, rows, 2 * columns] } });
  const { readRange } = new CheckpointTensors(stored, false, "").resolve({
    name: "experts",
    shape: [2, columns, rows],
    from: (folder) =>
      folder
        .read([2, rows, 2 * columns])
        .slice(2, 1, 2 * columns, 2)
        .transpose(),
  });
  const values = new Float32Array(data.length / 2);
  await readRange(new Uint8Array(values.buffer), 0);
  const sourceOf = (i: number): number => {
    const [expert, column, row] = [Math.floor(i / rows / columns), Math.floor(i / rows) % columns, i % rows];
    return (expert * rows + row) * 2 * columns + 2 * column + 1;
  };
  expect(values.findIndex((value, i) => value !== sourceOf(i))).toBe(-1);
});

test("a block is not kept once two readers have had all of it, the end first", async () => {
  let produced = 0;
  const read = cachedBlocks(4, async () => new Uint8Array(4).fill(++produced));
  for (const start of [2, 0]) await read(new Uint8Array(2), start);
  const again = new Uint8Array(1);
  await read(again, 0);
  expect([...again]).toEqual([3]);
});

test("refuses weights that another tool has quantised", () => {
  expect(() => new CheckpointTensors(checkpoint, false, "").resolve({ name: "packed", shape: [1, 2] })).toThrow(
    failure("UNSUPPORTED", /"packed" is stored as i8/),
  );
});
