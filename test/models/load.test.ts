import { openDevice } from "ggml-ts";
import { type LanguageModel, loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { edited, expectedIn, failure, fixture, largestDifference, logitsFor } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

function dtypesOf(model: LanguageModel, pattern: RegExp): string[] {
  const tensors = model.loaded.weights.flatMap((weights) => weights.tensors);
  return [...new Set(tensors.filter(({ name }) => pattern.test(name)).map(({ dtype }) => dtype))];
}

test("keeps matrices as they are stored, holds a tied weight once, and caches in f16", async () => {
  const model = await loadModel(device, fixture("llama-tied"));
  expect(dtypesOf(model, /proj|embed/)).toEqual(["bf16"]);
  expect(model.loaded.weights[0].tensors.filter(({ shape }) => shape[0] === model.vocabularySize)).toHaveLength(1);
  expect(model.createSession().cache[0].keys?.dtype).toBe("f16");
});

test("q4_0 keeps the vocabulary finer, and falls back for rows that are not whole blocks", async () => {
  const model = await loadModel(device, fixture("llama-3"), { type: "q4_0" });
  expect(dtypesOf(model, /[qkvo]_proj.weight|gate_proj.weight/)).toEqual(["q4_0"]);
  expect(dtypesOf(model, /embed_tokens|lm_head/)).toEqual(["q8_0"]);
  expect(dtypesOf(model, /down_proj.weight/)).toEqual(["f16"]);
  expect(dtypesOf(model, /norm|bias/)).toEqual(["f32"]);
});

test("leaves out tensors that the model does not use", async () => {
  const model = await loadModel(device, edited("gpt2", { "config.json": { n_layer: 1 } }));
  expect(dtypesOf(model, /h\.0\./)).toEqual(["f32"]);
  expect(dtypesOf(model, /h\.1\./)).toEqual([]);
});

test("reads files with a byte order mark and CRLF", async () => {
  const windows = (text: string): string =>
    `\ufeff${JSON.stringify(JSON.parse(text), null, 2)}\n`.replaceAll("\n", "\r\n");
  const files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
  const folder = edited("llama-3", Object.fromEntries(files.map((file) => [file, windows])));
  const [model, expected] = [await loadModel(device, folder, { type: "f32" }), await expectedIn(folder)];
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
  expect(model.tokenizer.encode(expected.texts[0].text)).toEqual(expected.texts[0].ids);
});

test.each([
  [{ model_type: "mamba" }, "UNSUPPORTED", /"mamba".*"gpt2".*"llama"/],
  [{ model_type: "constructor" }, "UNSUPPORTED", /"constructor"/],
  [{ model_type: null }, "FORMAT", /lacks "model_type"/],
  [{ hidden_size: "32" }, "FORMAT", /"hidden_size".*whole number.*not "32"/],
  [{ num_key_value_heads: 3 }, "FORMAT", /4 attention heads.*3 key-value/],
  [{ hidden_act: "relu" }, "UNSUPPORTED", /"relu" for "hidden_act"/],
  [{ rope_scaling: { rope_type: "longrope", factor: 4 } }, "UNSUPPORTED", /"longrope".*"llama3"/],
  [{ partial_rotary_factor: 0.5 }, "UNSUPPORTED", /partial_rotary_factor/],
  [{ num_hidden_layers: 3 }, "NOT_FOUND", /"model.layers.2.input_layernorm.weight"/],
  [{ tie_word_embeddings: false }, "NOT_FOUND", /"lm_head.weight"/],
  [{ intermediate_size: 96 }, "SHAPE", /gate_proj.weight" has shape \[64, 32\].*\[96, 32\]/],
])("refuses a config with %j", async (edit, code, message) => {
  const { variableBytes } = device.stats;
  await expect(loadModel(device, edited("llama-tied", { "config.json": edit }))).rejects.toEqual(
    failure(code, message),
  );
  expect(device.stats.variableBytes).toBe(variableBytes);
});

test("refuses what is not a model that it can load", async () => {
  await expect(loadModel(device, fixture("gpt2/config.json"))).rejects.toEqual(failure("FORMAT", /GGUF/));
  await expect(loadModel(device, fixture("absent"))).rejects.toEqual(failure("NOT_FOUND", /absent/));
  await expect(loadModel(device, fixture("real-gpt2"))).rejects.toEqual(failure("NOT_FOUND", /config.json/));
  await expect(loadModel(fixture("gpt2") as never, "")).rejects.toEqual(failure("ARGUMENT", /device first/));
  const badType = loadModel(device, fixture("gpt2"), { type: "q3" as never });
  await expect(badType).rejects.toEqual(failure("ARGUMENT", /q4_0, not "q3"/));
  const badTokenizer = loadModel(device, edited("gpt2", { "tokenizer.json": () => "{}" }));
  await expect(badTokenizer).rejects.toEqual(failure("FORMAT", /tokenizer.json/));
});

test("reports progress, and leaves nothing behind when it is aborted", async () => {
  const shares: number[] = [];
  await loadModel(device, fixture("gpt2"), { onProgress: ({ loaded, total }) => shares.push(loaded / total) });
  expect(shares).toEqual(shares.toSorted((a, b) => a - b));
  expect(shares.at(-1)).toBe(1);

  const { variableBytes } = device.stats;
  const controller = new AbortController();
  const loading = loadModel(device, fixture("gpt2"), {
    signal: controller.signal,
    onProgress: () => controller.abort(),
  });
  await expect(loading).rejects.toMatchObject({ code: "ABORTED" });
  expect(device.stats.variableBytes).toBe(variableBytes);
});
