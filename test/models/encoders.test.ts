// Every encoder from its folder, and the edges of each job. test/heavy/encoders.test.ts has GGUF files and other backends.
import { readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { readLabels } from "ggml-ts/blocks";
import { convertToGguf, openSafetensors } from "ggml-ts/gguf";
import {
  type Checkpoint,
  loadEmbeddingModel,
  loadReranker,
  loadTextClassifier,
  loadTokenClassifier,
  loadTokenizer,
  registerArchitecture,
  stored,
  type TextBatch,
} from "ggml-ts/models";
import { afterAll, describe, expect, test } from "vitest";
import { ENCODERS, encoderCase, encoderFolder, expectRecorded, INPUTS, LOADERS } from "./encoders.js";
import { failure, fixture, largestDifference, temporaryFolder } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

const { texts, query } = INPUTS;
const TOO_LONG = texts[5];

async function converted(folder: string): Promise<string> {
  const path = join(temporaryFolder(), "model.gguf");
  await convertToGguf(folder, path, { type: "f32" });
  return path;
}

test.each(ENCODERS)("%s gives what transformers does", (name) =>
  expectRecorded(device, encoderFolder(name), encoderCase(name)),
);

test.each(["bert-embedder", "bert-reranker"])("%s keeps its other files' settings in GGUF", async (name) =>
  expectRecorded(device, await converted(encoderFolder(name)), encoderCase(name)),
);

test.each([
  ["bert-reranker", "embed", /loadReranker/],
  ["bert-reranker", "tag", /loadReranker/],
  ["bert-classifier", "rerank", /2 labels.*loadTextClassifier/],
  ["bert-tagger", "embed", /loadTokenClassifier/],
  ["bert-tagger", "classify", /loadTokenClassifier/],
  ["mpnet-embedder", "rerank", /loadEmbeddingModel/],
  ["modernbert-embedder", "tag", /loadEmbeddingModel/],
  ["qwen3-embedder", "classify", /loadEmbeddingModel/],
] as const)("%s, asked to %s, names the right call", async (name, job, message) => {
  const { variableBytes } = device.stats;
  const folder = encoderFolder(name);
  for (const source of [folder, await converted(folder)]) {
    await expect(LOADERS[job](device, source), source).rejects.toEqual(failure("UNSUPPORTED", message));
  }
  expect(device.stats.variableBytes).toBe(variableBytes);
});

const inConfig = (keys: object) => ({ "config.json": keys });
const steps = (...kinds: string[]) => ({
  "modules.json": kinds.map((kind, i) => ({ type: `sentence_transformers.${kind}`, path: i ? `${i}_${kind}` : "" })),
});

test.each([
  ["roberta-embedder", inConfig({ is_decoder: true }), "UNSUPPORTED", /"is_decoder"/],
  ["roberta-embedder", inConfig({ pad_token_id: 300 }), "FORMAT", /258 positions/],
  ["distilbert-tagger", inConfig({ activation: "mish" }), "UNSUPPORTED", /"mish" for "activation"/],
  ["mpnet-embedder", inConfig({ relative_attention_num_buckets: 8 }), "FORMAT", /8 buckets/],
  ["modernbert-embedder", inConfig({ rope_scaling: { rope_type: "yarn" } }), "UNSUPPORTED", /"yarn"/],
  ["modernbert-tagger", inConfig({ layer_types: ["linear_attention"] }), "FORMAT", /"layer_types"/],
  ["modernbert-reranker", inConfig({ classifier_pooling: "max" }), "UNSUPPORTED", /"classifier_pooling"/],
  ["nomic-bert-remote-code", inConfig({ prenorm: true }), "UNSUPPORTED", /"prenorm"/],
  ["nomic-bert-remote-code", inConfig({ moe_every_n_layers: 2 }), "UNSUPPORTED", /"moe_every_n_layers"/],
  ["bert-classifier", inConfig({ id2label: { 0: "a", 2: "b" } }), "FORMAT", /"id2label".*lacks "1"/],
  ["bert-classifier", inConfig({ id2label: null, num_labels: 2 ** 31 }), "FORMAT", /labels, and the limit/],
  ["bert-classifier", inConfig({ problem_type: "ordinal" }), "UNSUPPORTED", /"problem_type"/],
  ["bert-reranker", inConfig({ sbert_ce_default_activation_function: "my.Own" }), "UNSUPPORTED", /"my.Own"/],
  ["bert-reranker", steps("Transformer", "LogitScore"), "UNSUPPORTED", /"LogitScore" step/],
  ["bert-embedder", { "2_Dense/config.json": { use_residual: true } }, "UNSUPPORTED", /"use_residual"/],
  ["bert-embedder", { "2_Dense/config.json": { bias: false } }, "FORMAT", /"linear.bias"/],
  ["bert-embedder", { "2_Dense/config.json": { activation_function: "torch.nn.ELU" } }, "UNSUPPORTED", /"ELU"/],
  ["bert-embedder", { "3_Dense/config.json": { out_features: 9 } }, "SHAPE", /\[9, 24\]/],
  ["bert-embedder", steps("Transformer", "Pooling", "LayerNorm"), "UNSUPPORTED", /"LayerNorm" step in place 3/],
] as const)("%s with %j is refused", async (name, edits, code, message) => {
  const loading = LOADERS[encoderCase(name).job](device, encoderFolder(name, edits));
  await expect(loading).rejects.toEqual(failure(code, message));
});

describe("an embedder", () => {
  test("needs its dense layers' weights", async () => {
    const folder = encoderFolder("bert-embedder");
    rmSync(join(folder, "3_Dense/model.safetensors"));
    await expect(loadEmbeddingModel(device, folder)).rejects.toEqual(failure("NOT_FOUND", /3_Dense\/model.safe/));
  });

  test.each([false, true])("gives a text that starts with [CLS] another, with truncate %s", async (truncate) => {
    await using model = await loadEmbeddingModel(device, encoderFolder("bert-embedder"), { prefix: "" });
    const [written, plain] = await model.embed(["[CLS] cat", "cat"], { truncate });
    expect(largestDifference(written, plain)).toBeGreaterThan(1e-3);
  });

  test("lists its prompts, and refuses any other name", async () => {
    await using model = await loadEmbeddingModel(device, encoderFolder("bert-embedder"), { prefix: "unused " });
    expect(model).toMatchObject({ dimensions: 8, prompts: { query: "the query: ", document: "a document: " } });
    const named = await model.embed("cat", { promptName: "document" });
    expect(named).toEqual(await model.embed("a document: cat", { prefix: "" }));
    await expect(model.embed("a", { promptName: "toString" })).rejects.toEqual(failure("ARGUMENT", /"query", "doc/));
    await expect(model.embed("a", { promptName: "query", prefix: "" })).rejects.toEqual(
      failure("ARGUMENT", /not both/),
    );
  });

  test("that is a decoder needs no output layer, and by default pools its last token", async () => {
    const folder = encoderFolder("qwen3-embedder", inConfig({ tie_word_embeddings: false }));
    rmSync(join(folder, "modules.json"));
    await using model = await loadEmbeddingModel(device, folder, { normalize: false });
    const [expected] = encoderCase("qwen3-embedder").expected.plain;
    expect(largestDifference(await model.embed(texts[0]), expected)).toBeLessThan(1e-4);
  });
});

test("a reranker gives the best few, keeps ties in order, and checks its arguments", async () => {
  const model = await loadReranker(device, encoderFolder("bert-reranker"));
  const logits = encoderCase("bert-reranker").expected.scores.slice(0, 3);
  const best = Math.max(...logits);
  expect(await model.rerank(query, texts.slice(0, 3), { topK: 1, scoring: "sigmoid" })).toMatchObject([
    { index: logits.indexOf(best), score: expect.closeTo(1 / (1 + Math.exp(-best)), 4) },
  ]);
  expect((await model.rerank(query, ["cat", "cat", "cat"])).map(({ index }) => index)).toEqual([0, 1, 2]);
  expect(await model.rerank(query, [])).toEqual([]);
  for (const [call, message] of [
    [() => model.rerank(query, ["a", TOO_LONG]), /document at index 1 has over 256 tokens.*truncate/],
    [() => model.rerank(query, ["a", undefined as never]), /document at index 1 must be a string/],
    [() => model.rerank(query, "a" as never), /an array of strings/],
    [() => model.rerank(7 as never, ["a"]), /the query must be/],
    [() => model.rerank(query, ["a"], { topK: 0.5 }), /topK/],
    [() => model.rerank(query, ["a"], { scoring: "softmax" as never }), /scoring/],
  ] as const) {
    await expect(call()).rejects.toEqual(failure("ARGUMENT", message));
  }
  await expect(model.rerank(query, ["a"], { signal: AbortSignal.abort() })).rejects.toMatchObject({ code: "ABORTED" });
  await model.dispose();
  await expect(model.rerank(query, ["a"])).rejects.toMatchObject({ code: "DISPOSED" });
});

test("a text classifier takes one text or pair, and nothing else", async () => {
  await using model = await loadTextClassifier(device, encoderFolder("bert-classifier"));
  const { labels } = encoderCase("bert-classifier").expected;
  const near = (row: number) => labels[row].map(({ label, score }) => ({ label, score: expect.closeTo(score, 4) }));
  expect(await model.classify(texts[0])).toEqual(near(0));
  expect(await model.classify({ text: query, textPair: texts[0] })).toEqual(near(texts.length));
  await expect(model.classify([["a", "b"]] as never)).rejects.toEqual(failure("ARGUMENT", /{ text, textPair }/));
});

test("a token classifier can give every token, counts texts, and checks its arguments", async () => {
  await using model = await loadTokenClassifier(device, encoderFolder("bert-tagger"));
  const all = await model.classify("the  cats", { aggregation: "none", ignoreLabels: [] });
  expect(all.map(({ text }) => text)).toEqual(["the", "cat", "s"]);
  expect(await model.classify(["", " "])).toEqual([[], []]);
  const counts: object[] = [];
  await model.classify([TOO_LONG, "a"], { stride: 8, onProgress: (progress) => counts.push(progress) });
  expect(counts.at(-1)).toEqual({ texts: 2, totalTexts: 2 });
  for (const [options, message] of [
    [{}, /has \d+ tokens, but the model takes 256.*stride/],
    [{ stride: 254 }, /stride must be.*253/],
    [{ stride: 1, truncate: true }, /not both/],
    [{ aggregation: "best" }, /aggregation/],
    [{ ignoreLabels: "O" }, /ignoreLabels/],
  ] as const) {
    await expect(model.classify(TOO_LONG, options as never)).rejects.toEqual(failure("ARGUMENT", message));
  }
});

test.each(["bert", "roberta", "xlm-roberta"])(
  "%s places a long text's tokens alike, whole or in turns",
  async (name) => {
    const tokenizer = await loadTokenizer(fixture(`../encoders/tokenizers/${name}`));
    const text = texts.join(" ").repeat(12);
    expect(text.length).toBeGreaterThan(12_000);
    const places = ({ tokens }: ReturnType<typeof tokenizer.align>) =>
      tokens.map(({ id, start, end }) => [id, start, end]);
    const [whole, inTurns] = [tokenizer.align(text), await tokenizer.alignLong(text, undefined)];
    expect(places(inTurns)).toEqual(places(whole));
    if (name === "bert") expect(inTurns).toEqual(whole);
  },
);

test("a registered architecture declares its own head, which is converted with its labels", async () => {
  async function lookup(checkpoint: Checkpoint) {
    const labels = readLabels(checkpoint);
    const { table, head } = await checkpoint.load(
      {
        table: stored.vocabulary("bert.embeddings.word_embeddings", [66, 32]),
        head: stored.linear("classifier", [labels.length, 32]),
      },
      { ignore: [/./] },
    );
    const logits = ({ tokens }: TextBatch) => head(table.getRows(tokens));
    return { vocabularySize: 66, contextLength: 16, labels, logits };
  }
  registerArchitecture("lookup", { tokenClassification: lookup, textClassification: lookup });
  const folder = encoderFolder("bert-tagger", inConfig({ model_type: "lookup" }));
  const file = await openSafetensors(readFileSync(join(folder, "model.safetensors")));
  const read = async (name: string) => (await file.read(`${name}.weight`)).data as Float32Array;
  const [table, head] = [await read("bert.embeddings.word_embeddings"), await read("classifier")];
  for (const source of [folder, await converted(folder)]) {
    await using model = await loadTokenClassifier(device, source);
    expect(model.labels).toEqual(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]);
    const row = table.subarray(32 * model.tokenizer.encode("cat")[1]).subarray(0, 32);
    const weights = model.labels.map((_, i) => Math.exp(row.reduce((sum, x, j) => sum + x * head[32 * i + j], 0)));
    const [{ score }] = await model.classify("cat", { ignoreLabels: [] });
    expect(score).toBeCloseTo(Math.max(...weights) / weights.reduce((a, b) => a + b), 5);
  }
  const perToken = encoderFolder("bert-tagger", inConfig({ model_type: "lookup", architectures: null }));
  await using misshapen = await loadTextClassifier(device, perToken);
  await expect(misshapen.classify("cat")).rejects.toEqual(failure("SHAPE", /must have the shape \[1, 5\]/));
});
