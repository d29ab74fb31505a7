// What we convert, run by llama.cpp and compared with transformers.
import { execFile } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { openDevice } from "ggml-ts";
import { convertToGguf, openGguf, openSafetensors } from "ggml-ts/gguf";
import { loadEmbeddingModel, loadModel } from "ggml-ts/models";
import { afterAll, beforeAll, beforeEach, describe, expect, test } from "vitest";
import { fixture, largestDifference } from "../models/support.js";
import { needsLlamaCpp } from "../support/skips.js";
import { llamaCppPath, pythonPath, sharedPath } from "../support/tools.js";

const run = promisify(execFile);
const python = pythonPath();
const ORACLE = fileURLToPath(new URL("../oracles/convert.py", import.meta.url));
const VOCABULARY = sharedPath("gguf/vocab/ggml-vocab-gpt-2.gguf");

const scratch = mkdtempSync(join(tmpdir(), "ggml-ts-"));
afterAll(() => rmSync(scratch, { recursive: true, force: true }));

/**
 * llama.cpp's ids for a prompt, and the logits that follow it, or with `--embedding` its vector. They are read from
 * files, since its programs print through a logging thread and may exit before that has finished.
 */
async function lastLogits(file: string, prompt: string, ...flags: string[]) {
  const exact = ["-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"];
  const saving = ["--save-logits", "--logits-output-dir", scratch];
  const all = ["-m", file, "-p", prompt, ...exact, ...saving, ...flags];
  await run(llamaCppPath("llama-debug"), all, { maxBuffer: 2 ** 26 });
  const stem = `llamacpp-${basename(file, ".gguf")}${flags.includes("--embedding") ? "-embeddings" : ""}`;
  const saved = (suffix: string) => new Uint8Array(readFileSync(join(scratch, stem + suffix))).buffer;
  return { tokens: [...new Int32Array(saved("-tokens.bin"))], logits: [...new Float32Array(saved(".bin"))] };
}

describe("in llama.cpp", () => {
  beforeEach(needsLlamaCpp);
  beforeAll(() => run(python, [ORACLE, join(scratch, "models")]), 120_000);

  test.for([
    // llama.cpp looks GELU up in a table of f16 values.
    ["gpt2", "f32", 2e-3],
    ["llama-2", "f32", 1e-4],
    ["llama-3", "f32", 1e-4],
    ["llama-tied", "f32", 1e-4],
    ["qwen2", "f32", 1e-4],
    ["qwen3", "f32", 1e-4],
    ["qwen3-bidirectional", "f32", 1e-4],
    ["llama-own-head", "f32", 1e-4],
    ["qwen3", "f16", 1e-2],
    ["qwen2", "bf16", 5e-2],
  ] as const)("%s in %s gives transformers' tokens and logits", async ([name, type, tolerance]) => {
    const [folder, file] = [join(scratch, "models", name), join(scratch, `${name}.gguf`)];
    const { prompt, ids, logits } = JSON.parse(readFileSync(join(folder, "expected.json"), "utf8"));
    await convertToGguf(folder, file, { type, onWarning: (message) => expect.fail(message) });

    const { tokens, logits: actual } = await lastLogits(file, prompt);
    expect(tokens).toEqual(ids);
    expect(actual).toHaveLength(logits.length);
    const error = Math.hypot(...actual.map((logit, i) => logit - logits[i])) / Math.hypot(...logits);
    expect(error).toBeLessThan(tolerance);
  });
});

describe("beside llama.cpp", () => {
  beforeEach(needsLlamaCpp);
  test("an adapter of the embedding and the output gives the same logits", async () => {
    const [file, lora] = [join(scratch, "adapted.gguf"), fixture("../model-files/llama-3-ends.gguf")];
    await convertToGguf(fixture("llama-3"), file, { type: "f32" });
    const { tokens, logits } = await lastLogits(file, "The cat sat on 12 mats", "--lora", lora);
    await using device = await openDevice();
    const model = await loadModel(device, file, { lora });
    expect(largestDifference(await model.createSession().feed(tokens), logits)).toBeLessThan(1e-3);
  });

  test.for(["f32", "q8_0"] as const)("MiniLM in %s gives sentence-transformers' vectors in both", async (type) => {
    const file = join(scratch, `minilm-${type}.gguf`);
    await convertToGguf("hf:sentence-transformers/all-MiniLM-L6-v2", file, { type, onWarning: expect.fail });
    const { texts } = JSON.parse(readFileSync(fixture("../embeddings/texts.json"), "utf8"));
    const results = await openSafetensors(readFileSync(fixture("../embeddings/minilm.expected.safetensors")));
    const expected = (await results.read("own")).data as Float32Array;
    await using device = await openDevice();
    const model = await loadEmbeddingModel(device, file);
    expect(model.maxContextLength).toBe(256);
    const cosine = (vector: ArrayLike<number>, row: number): number =>
      Array.from(vector).reduce((sum, value, i) => sum + value * expected[row * model.dimensions + i], 0);
    const ours = await model.embed(texts as string[]);
    expect(Math.min(...ours.map(cosine))).toBeGreaterThan(type === "f32" ? 0.99999 : 0.998);
    const { logits: theirs } = await lastLogits(file, texts[0], "--embedding");
    expect(theirs).toHaveLength(model.dimensions);
    expect(cosine(theirs, 0) / Math.hypot(...theirs)).toBeGreaterThan(type === "f32" ? 0.9999 : 0.998);
  });
});

test.for([
  ["cross-encoder/ms-marco-MiniLM-L6-v2", /is a reranker \(cross-encoder\)/],
  ["dslim/bert-base-NER", /is a token classifier/],
] as const)("%s is no embedder, and says what it is", async ([name, message]) => {
  await using device = await openDevice();
  await expect(loadEmbeddingModel(device, `hf:${name}`)).rejects.toThrow(message);
});

test("the real GPT-2 gets the vocabulary that llama.cpp's converter gave it", async () => {
  const path = join(scratch, "real-gpt2.gguf");
  await convertToGguf("hf:openai-community/gpt2", path);
  const [ours, theirs] = [await openGguf(path), await openGguf(VOCABULARY)];
  const keys = [...theirs.metadata.keys()].filter((key) => /^(gpt2|tokenizer)\./.test(key));
  expect(keys).toContain("tokenizer.ggml.merges");
  for (const key of keys) {
    expect(ours.metadata.entry(key)?.type, key).toBe(theirs.metadata.entry(key)?.type);
    expect(ours.metadata.get(key), key).toEqual(theirs.metadata.get(key));
  }
  await Promise.all([ours.close(), theirs.close()]);
});
