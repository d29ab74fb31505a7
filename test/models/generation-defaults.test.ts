import { readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf, type GgufInput, ggufBytes, openGguf } from "ggml-ts/gguf";
import { type GenerateOptions, type LanguageModel, loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { createSampler } from "../../src/models/sampler.js";
import { collect, edited, failure, fixture, temporaryFolder } from "./support.js";

/** What test/oracles/generation.py got from transformers. */
const oracle: {
  runs: { settings: object; prompt: number[]; tokens: number[] }[];
  ties: { logits: number[]; options: object; kept: number[] }[];
} = JSON.parse(readFileSync(fixture("generation.json"), "utf8"));
const [{ prompt, tokens: greedy }] = oracle.runs;

const device = await openDevice();
afterAll(() => device.dispose());
const plain = await loadModel(device, fixture("llama-3"), { type: "f32" });

const folderWith = (settings: object): string => edited("llama-3", { "generation_config.json": settings });
const modelWith = (settings: object): Promise<LanguageModel> =>
  loadModel(device, folderWith(settings), { type: "f32" });
const tokensOf = async (model: LanguageModel, options: GenerateOptions = {}): Promise<number[]> =>
  (await collect(model.generate(prompt, { seed: 1, maxTokens: 24, ...options }))).tokens;

async function converted(settings: object, onWarning?: (message: string) => void): Promise<string> {
  const path = join(temporaryFolder(), "model.gguf");
  await convertToGguf(folderWith(settings), path, { type: "f32", onWarning });
  return path;
}

async function ggufWith(keys: Record<string, GgufInput>): Promise<LanguageModel> {
  await using file = await openGguf(await converted({}));
  const metadata = file.metadata.with(keys);
  return await loadModel(device, await ggufBytes({ metadata, tensors: file }));
}

test.each(oracle.runs)("a folder with $settings gives transformers' tokens", async ({ settings, prompt, tokens }) => {
  expect((await collect((await modelWith(settings)).generate(prompt))).tokens).toEqual(tokens);
});

test.each(oracle.ties)("of $logits, $options keeps transformers' tokens", ({ logits, options, kept }) => {
  const sample = createSampler({ ...options, temperature: 1, seed: 1 });
  const drawn = new Set(Array.from({ length: 400 }, () => sample(Float32Array.from(logits))));
  expect([...drawn].sort()).toEqual(kept);
});

test("a folder's values, and those of its GGUF, lie under the caller's options", async () => {
  const settings = { do_sample: true, temperature: 1.7, top_k: 9, top_p: 0.6, min_p: 0.3, repetition_penalty: 1.4 };
  const options = { temperature: 1.7, topK: 9, topP: 0.6, minP: 0.3, repetitionPenalty: 1.4 };
  const others = { temperature: 3, topK: 0, topP: 1, minP: 0, repetitionPenalty: 1 };
  for (const model of [await modelWith(settings), await loadModel(device, await converted(settings))]) {
    expect(await tokensOf(model, { topK: null })).toEqual(await tokensOf(plain, options));
    expect(await tokensOf(model, others)).toEqual(await tokensOf(plain, others));
    expect(await tokensOf(model, { topP: 1 })).toEqual(await tokensOf(plain, { ...options, topP: 1 }));
  }
  expect(await tokensOf(plain, options)).not.toEqual(await tokensOf(plain));
});

test("convert writes llama.cpp's keys, and names the settings that have none", async () => {
  const warnings: string[] = [];
  const settings = { do_sample: false, top_k: -1, top_p: 1, suppress_tokens: [greedy[1]], bad_words_ids: [[7]] };
  const path = await converted(settings, (message) => warnings.push(message));
  expect(warnings).toContainEqual(expect.stringMatching(/no key for "bad_words_ids" in generation_config.json/));
  await using file = await openGguf(path);
  expect(Object.fromEntries(file.metadata)).toMatchObject({
    "general.sampling.temp": 0,
    "general.sampling.top_k": 0,
    "general.sampling.top_p": 1,
    "tokenizer.ggml.suppress_tokens": Int32Array.of(greedy[1]),
  });
  expect(await tokensOf(await loadModel(device, path))).toEqual(await tokensOf(await modelWith(settings)));
});

test("general.sampling in a GGUF is honoured", async () => {
  expect(await tokensOf(await ggufWith({ "general.sampling.top_k": 1 }))).toEqual(greedy);
  const penalty = { "general.sampling.temp": -1, "general.sampling.penalty_repeat": 0.2 };
  const penalized = oracle.runs[3].tokens;
  expect(await tokensOf(await ggufWith({ ...penalty, "general.sampling.penalty_last_n": -1 }))).toEqual(penalized);
  const windowless = await ggufWith({ ...penalty, "general.sampling.penalty_last_n": 0 });
  expect(await tokensOf(windowless)).toEqual(greedy);
  expect(await tokensOf(windowless, { repetitionPenalty: 0.2 })).toEqual(penalized);
});

test("a folder with no generation_config.json keeps its settings in config.json", async () => {
  const folder = edited("llama-3", { "config.json": { do_sample: false } });
  rmSync(join(folder, "generation_config.json"));
  expect(await tokensOf(await loadModel(device, folder, { type: "f32" }))).toEqual(greedy);
});

test("the model's stop strings hold, unless the caller gives others", async () => {
  const text = plain.tokenizer.decode(greedy);
  const model = await modelWith({ do_sample: false, stop_strings: text.slice(6, 9) });
  const stopped = model.generate(prompt);
  await collect(stopped);
  expect(stopped.summary.reason).toBe("stop");
  expect(await tokensOf(model, { stop: [] })).toEqual(greedy);
});

test("another way of decoding is refused by name, until the caller chooses one", async () => {
  const models = {
    num_beams: await modelWith({ num_beams: 4 }),
    typical_p: await modelWith({ do_sample: true, typical_p: 0.5 }),
    mirostat: await ggufWith({ "general.sampling.mirostat": 2 }),
  };
  for (const [key, model] of Object.entries(models)) {
    expect(() => model.generate(prompt)).toThrow(failure("UNSUPPORTED", new RegExp(`${key}".*give a temperature`)));
    expect(await tokensOf(model, { temperature: 0 })).toEqual(greedy);
  }
  expect(await tokensOf(await modelWith({ do_sample: false, typical_p: 0.5, num_beams: 1, max_length: 6 }))).toEqual(
    greedy,
  );
  await expect(modelWith({ top_k: "5" })).rejects.toEqual(failure("FORMAT", /"top_k" in generation_config.json/));
});
