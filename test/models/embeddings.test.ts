import { readFileSync } from "node:fs";
import { openDevice } from "ggml-ts";
import { openSafetensors } from "ggml-ts/gguf";
import { loadEmbeddingModel, loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { batchByLength } from "../../src/models/encoder.js";
import { describeEachDevice } from "../support/each-device.js";
import { edited, failure, fixture, largestDifference } from "./support.js";

const BERT = "../embeddings/bert";
const { texts, long } = JSON.parse(readFileSync(fixture("../embeddings/texts.json"), "utf8"));
const file = await openSafetensors(readFileSync(fixture(`${BERT}.expected.safetensors`)));
const expected = async (name: string) => (await file.read(name)).data as Float32Array;
const flat = (vectors: Float32Array[]): number[] => vectors.flatMap((vector) => [...vector]);

await describeEachDevice((device) => {
  test.each(["mean", "cls", "max", "last"] as const)(
    "%s pooling gives sentence-transformers' vectors",
    async (pooling) => {
      const model = await loadEmbeddingModel(device, fixture(BERT), { pooling, normalize: false });
      const vectors = await expected(pooling === "last" ? "lasttoken" : pooling);
      expect(largestDifference(flat(await model.embed(texts)), vectors)).toBeLessThan(1e-4);
      const tokens = { data: new Int32Array(16), shape: [2, 8] };
      const { steps } = await model.encoder.forward.explain({ tokens, lengths: Int32Array.of(8, 3) });
      expect(new Set(steps.map(({ backend }) => backend))).toEqual(new Set([device.info.backend]));
    },
  );
});

const device = await openDevice();
afterAll(() => device.dispose());

test("follows the folder's pooling, normalising and length, alone or in a batch", async () => {
  const model = await loadEmbeddingModel(device, fixture(BERT));
  expect(model).toMatchObject({ architecture: "bert", pooling: "max", dimensions: 16, maxContextLength: 100 });
  const counts: number[] = [];
  const all = [...texts, long];
  const together = await model.embed(all, { truncate: true, onProgress: ({ texts }) => counts.push(texts) });
  const alone = await Promise.all(all.map((text: string) => model.embed(text, { truncate: true })));
  for (const vectors of [together, alone])
    expect(largestDifference(flat(vectors), await expected("own"))).toBeLessThan(1e-5);
  expect(counts.at(-1)).toBe(all.length);
  expect(await model.embed([])).toEqual([]);
});

test("reads a GGUF file from gguf-py", async () => {
  const model = await loadEmbeddingModel(device, fixture(`${BERT}.gguf`), { normalize: false });
  expect(largestDifference(flat(await model.embed(texts)), await expected("cls"))).toBeLessThan(1e-4);
});

test("reads the pooling flags of older folders", async () => {
  const flags = JSON.stringify({ pooling_mode_cls_token: true, pooling_mode_mean_tokens: false });
  const model = await loadEmbeddingModel(device, edited(BERT, { "1_Pooling/config.json": () => flags }));
  expect(model.pooling).toBe("cls");
});

test("batches hold each text once, within the context, with little padding", () => {
  const lengths = Array.from({ length: 500 }, (_, i) => 1 + ((i * 37) % 250));
  const batches = [...batchByLength(lengths, 250)];
  expect(batches.flatMap(({ members }) => members).sort((a, b) => a - b)).toEqual([...lengths.keys()]);
  for (const { members, length } of batches)
    expect(members.every((i) => lengths[i] <= length && length <= 250)).toBe(true);
  const padded = batches.reduce((sum, { members, length }) => sum + members.length * length, 0);
  expect(padded / lengths.reduce((sum, length) => sum + length)).toBeLessThan(1.15);
});

test("refuses what it cannot embed", async () => {
  const { variableBytes } = device.stats;
  const model = await loadEmbeddingModel(device, fixture(BERT));
  await expect(model.embed(["a", long])).rejects.toEqual(failure("ARGUMENT", /index 1 has \d+ tokens.*takes 100/));
  await expect(model.embed(["a", 3] as never)).rejects.toEqual(failure("ARGUMENT", /index 1 must be a string/));
  await expect(model.embed("a", { signal: AbortSignal.abort() })).rejects.toMatchObject({ code: "ABORTED" });
  await model.dispose();
  await expect(model.embed("a")).rejects.toMatchObject({ code: "DISPOSED" });
  const dense = edited(BERT, { "modules.json": () => '[{"type": "sentence_transformers.models.Dense"}]' });
  await expect(loadEmbeddingModel(device, dense)).rejects.toEqual(failure("UNSUPPORTED", /"Dense"/));
  await expect(loadModel(device, fixture(BERT))).rejects.toEqual(failure("UNSUPPORTED", /"bert" can only embed/));
  await expect(loadEmbeddingModel(device, fixture("gpt2"))).rejects.toEqual(failure("UNSUPPORTED", /generate.*"bert"/));
  expect(device.stats.variableBytes).toBe(variableBytes);
});
