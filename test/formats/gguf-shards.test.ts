import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import fc from "fast-check";
import { ggufBytes, ggufValue, openGguf, type Progress, tensorsOf, writeGgufShards } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { expectError, scratchFolder } from "./support.js";

const tensorsOfLengths = (lengths: number[]) =>
  tensorsOf(
    new Map(lengths.map((length, i) => [`t${i}`, { data: new Int8Array(length).fill(i + 1), shape: [length] }])),
  );

test("shards keep to their limits, and merge to the file that would have been written", async () => {
  const folder = scratchFolder();
  const limits = fc.record(
    { maxTensors: fc.integer({ min: 1, max: 5 }), maxBytes: fc.integer({ min: 640, max: 2000 }) },
    { requiredKeys: [] },
  );
  const lengths = fc.array(fc.nat(400), { maxLength: 6 });
  const check = fc.asyncProperty(lengths, fc.constantFrom(8, 32, 128), limits, async (sizes, alignment, options) => {
    const contents = { metadata: { "general.alignment": alignment, big: 2n ** 63n }, tensors: tensorsOfLengths(sizes) };
    const paths = await writeGgufShards(join(folder, "m"), contents, options);
    for (const path of paths) {
      expect(statSync(path).size).toBeLessThanOrEqual(options.maxBytes ?? Infinity);
      expect(readFileSync(path).readBigUInt64LE(8)).toBeLessThanOrEqual(options.maxTensors ?? Infinity);
    }
    await using merged = await openGguf(paths[paths.length - 1]);
    expect(await ggufBytes({ metadata: merged.metadata, tensors: merged })).toEqual(await ggufBytes(contents));
  });
  await fc.assert(check, { seed: 1, numRuns: 30 });
});

test("a tensor over the limit gets a shard of its own, and progress covers all shards", async () => {
  const steps: Progress[] = [];
  const options = { maxBytes: 1000, onProgress: (step: Progress) => steps.push(step) };
  const paths = await writeGgufShards(
    join(scratchFolder(), "m.gguf"),
    { tensors: tensorsOfLengths([9, 5000, 9, 9]) },
    options,
  );
  expect(paths.map((path) => basename(path))).toEqual([1, 2, 3].map((i) => `m-0000${i}-of-00003.gguf`));
  expect(paths.map((path) => readFileSync(path).readBigUInt64LE(8))).toEqual([1n, 1n, 2n]);
  const total = paths.reduce((sum, path) => sum + statSync(path).size, 0);
  expect(steps.at(-1)).toEqual({ file: paths[2], loaded: total, total });
});

test("a failure in the last shard leaves the old shards, and nothing else", async () => {
  const folder = scratchFolder();
  const first = "m-00001-of-00002.gguf";
  writeFileSync(join(folder, first), "old");
  const tensors = tensorsOf({
    good: { data: new Float32Array(32), shape: [32] },
    bad: { data: new Float32Array(32).fill(NaN), shape: [32], dtype: "q8_0" },
  });
  await expectError(writeGgufShards(join(folder, "m"), { tensors }, { maxTensors: 1 }), "ARGUMENT", /NaN/);
  await expectError(
    writeGgufShards(join(folder, "m"), {}, { maxBytes: 0 }),
    "ARGUMENT",
    /maxBytes must be a whole number of at least 1, not 0/,
  );
  expect([readdirSync(folder), readFileSync(join(folder, first), "utf8")]).toEqual([[first], "old"]);
});

test("the writer warns of each thing that ggml refuses or the specification forbids, and of nothing else", async () => {
  const one = (rank: number) => ({ data: Int8Array.of(1), shape: Array(rank).fill(1) });
  async function warningsOf(contents: Parameters<typeof ggufBytes>[0]): Promise<string[]> {
    const warnings: string[] = [];
    await ggufBytes(contents, { onWarning: (message) => warnings.push(message.replace(/^ggml.*because of /, "")) });
    return warnings;
  }
  const fine = {
    metadata: { "general.alignment": 8, ["k".repeat(65_535)]: 1, list: [1] },
    tensors: tensorsOf({ ["x".repeat(63)]: one(4) }),
  };
  expect(await warningsOf(fine)).toEqual([]);
  expect(await warningsOf({ metadata: { "general.alignment": 4, clé: 1, ["k".repeat(65_536)]: 1 } })).toEqual([
    expect.stringMatching(/specification.*no multiple of 8/),
    expect.stringMatching(/specification.*not ASCII.*"clé" and 1 more$/),
  ]);
  const metadata = { nested: [[1]], "general.alignment": ggufValue("i32", 24) };
  const tensors = tensorsOf({ a: one(5), b: one(6), ["é".repeat(32)]: one(1), "a\0": one(1) });
  expect(await warningsOf({ metadata, tensors })).toEqual([
    'nested arrays: key "nested"',
    'an alignment that is not a u32: key "general.alignment"',
    'an alignment that is no power of two: key "general.alignment"',
    'more than 4 axes: tensor "a" and 1 more',
    `a name of over 63 bytes: tensor "${"é".repeat(32)}"`,
    'names that differ only after a NUL: tensor "a\\u0000"',
  ]);
});
