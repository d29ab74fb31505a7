import { readFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertTensors, convertToGguf, type GgufFile, ggufBytes, openGguf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import {
  backendsUsed,
  collect,
  expectedIn,
  failure,
  fixture,
  largestDifference,
  logitsFor,
  TINY_MODELS,
  temporaryFolder,
} from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

/** The path has no extension, as in a cache. */
async function converted(name: string): Promise<string> {
  const path = join(temporaryFolder(), name);
  await convertToGguf(fixture(name), path, { type: "f32" });
  return path;
}

const opened = async (name: string): Promise<GgufFile> => openGguf(readFileSync(await converted(name)));

// Between them: tied and separate outputs, grouped heads, biases, linear scaling and rope_freqs.
test.each(TINY_MODELS)("%s as GGUF gives transformers' logits and greedy text", async (name) => {
  const [model, expected] = [await loadModel(device, await converted(name)), await expectedIn(fixture(name))];
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
  const { tokens } = await collect(model.generate(expected.prompt, { temperature: 0, maxTokens: 16 }));
  expect(tokens).toEqual(expected.greedy);
  expect(await backendsUsed(model, [1, 8])).toEqual([device.info.backend]);
});

test("holds each matrix once in its stored type, and joins only neighbours of one type", async () => {
  const file = await opened("llama-3");
  const tensors = convertTensors(file, ({ name }) => {
    if (/attn_[qk].weight|ffn_gate.weight/.test(name)) return "q8_0";
    return /attn_v.weight/.test(name) ? "q5_1" : undefined;
  });
  const bytes = await ggufBytes({ metadata: file.metadata, tensors });
  const model = await loadModel(device, bytes);
  const held = model.loaded.weights[0].tensors.filter(({ name }) => /blk\.0\.(attn_[qkv]|ffn_(gate|up))\.w/.test(name));
  expect(held.map(({ dtype, shape }) => `${dtype} ${shape}`)).toEqual([
    "q8_0 96,32",
    "q5_1 32,32",
    "q8_0 40,32",
    "f32 40,32",
  ]);
  expect(await backendsUsed(model, [1, 8])).toEqual([device.info.backend]);

  // Decoded to f32 all parts are joined, and only the rounding of activations to 8 bits sets the two apart.
  const expected = await expectedIn(fixture("llama-3"));
  const decoded = await logitsFor(await loadModel(device, bytes, { type: "f32" }), expected);
  const errors = (await logitsFor(model, expected)).map((value, i) => value - decoded[i]);
  expect(Math.hypot(...errors) / Math.hypot(...decoded)).toBeLessThan(0.06);
});

test("stops at the file's end token, and takes 64-bit settings", async () => {
  const [file, { prompt, greedy }] = [await opened("llama-tied"), await expectedIn(fixture("llama-tied"))];
  const metadata = file.metadata
    .with({ "llama.block_count": undefined })
    .with({ "llama.block_count": 2n, "tokenizer.ggml.eot_token_id": greedy[0] });
  const model = await loadModel(device, await ggufBytes({ metadata, tensors: file }));
  const generation = model.generate(prompt, { temperature: 0 });
  await collect(generation);
  expect(generation.summary).toMatchObject({ reason: "end", generatedTokens: 1 });
});

test.each([
  [{ "general.architecture": "mamba" }, "UNSUPPORTED", /"mamba".*"gpt2".*"llama"/],
  [{ "general.architecture": undefined }, "FORMAT", /lacks "general.architecture"/],
  [{ "llama.embedding_length": undefined }, "FORMAT", /lacks "llama.embedding_length"/],
  [{ "llama.rope.scaling.type": "longrope" }, "UNSUPPORTED", /"longrope" for "llama.rope.scaling.type"/],
  [{ "llama.rope.dimension_count": 4 }, "UNSUPPORTED", /4 for "llama.rope.dimension_count"/],
  [{ "llama.expert_count": 8 }, "FORMAT", /lacks "llama.expert_used_count"/],
  [{ "llama.block_count": 1 }, "UNSUPPORTED", /"blk\.1\..*does not use/],
  [{ "llama.block_count": 3 }, "NOT_FOUND", /"blk.2.attn_norm.weight"/],
  [{ "llama.block_count": 4096 }, "NOT_FOUND", /"blk.2.attn_norm.weight"/],
  [{ "llama.block_count": 4e9 }, "FORMAT", /the limit is 4096/],
  [{ "llama.feed_forward_length": 96 }, "SHAPE", /ffn_gate.weight" has shape \[64, 32\]/],
])("refuses a file with %o", async (changes, code, message) => {
  const file = await opened("llama-tied");
  const { variableBytes } = device.stats;
  const bytes = await ggufBytes({ metadata: file.metadata.with(changes), tensors: file });
  await expect(loadModel(device, bytes)).rejects.toEqual(failure(code, message));
  expect(device.stats.variableBytes).toBe(variableBytes);
});
