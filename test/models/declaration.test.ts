// Converting, quantising and LoRA follow from a user's own architecture, as they do from a built-in one.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf, mergeAdapter, openGguf, quantizeGguf, writeGguf } from "ggml-ts/gguf";
import { type Checkpoint, finetune, loadModel, type Name, registerArchitecture, stored } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { edited, expectedIn, failure, fixture, largestDifference, logitsFor, temporaryFolder } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

const newPath = (): string => join(temporaryFolder(), "model.gguf");
const folderOf = (type: string, keys: object = {}) => edited("qwen3", { "config.json": { model_type: type, ...keys } });

async function logitsOf(source: string, options: object = {}): Promise<Float32Array> {
  await using model = await loadModel(device, source, { type: "f32", ...options });
  return await model.createSession().feed([5, 6, 7]);
}

/** The embedding, a linear layer, a matrix that is held in f32, and a gain from the settings. */
function register(name: Name, gainOf: (checkpoint: Checkpoint) => number): void {
  registerArchitecture(name, {
    async language(checkpoint) {
      const [gain, inner] = [gainOf(checkpoint), checkpoint.config.count("intermediate_size")];
      const { words, up, down } = await checkpoint.load(
        {
          words: stored.embedding("model.embed_tokens", [320, 32]),
          up: stored.linear("model.layers.0.mlp.up_proj", [inner, 32]),
          down: stored.module("model.layers.0.mlp.gate_proj", [inner, 32]),
        },
        { ignore: [/./] },
      );
      return {
        vocabularySize: 320,
        contextLength: 64,
        cache: [{}],
        logits: ({ tokens, needed }) => words.unembed(needed(0, up(words.embed(tokens)).matmul(down.weight).mul(gain))),
      };
    },
  });
}

async function convert(folder: string): Promise<string> {
  const path = newPath();
  await convertToGguf(folder, path, { type: "f32" });
  return path;
}

test("settings with one key, nested or not, are carried into GGUF, and no others", async () => {
  register(
    "plain",
    ({ config }) => config.section("gains").number("last", 1) * (config.flag("negate", false) ? -1 : 1),
  );
  const folder = folderOf("plain", { gains: { last: 2.5 }, negate: true });
  const path = await convert(folder);
  const keys = [...(await openGguf(readFileSync(path))).metadata.keys()].filter((key) => key.startsWith("plain."));
  expect(keys.sort()).toEqual(["plain.gains.last", "plain.intermediate_size", "plain.negate"]);
  const usual = await logitsOf(folderOf("plain"));
  for (const source of [folder, path]) {
    const expected = usual.map((x) => -2.5 * x);
    expect(largestDifference(await logitsOf(source), expected)).toBeLessThan(1e-4);
  }
});

test("a pair of names or keys is written under GGUF's", async () => {
  register(["paired", "paired-gguf"], ({ config }) => config.number(["gain", "logit_scale"], 1));
  const folder = folderOf("paired", { gain: 3 });
  const path = await convert(folder);
  const { metadata } = await openGguf(readFileSync(path));
  expect(metadata.get("general.architecture")).toBe("paired-gguf");
  expect(metadata.entry("paired-gguf.logit_scale")).toMatchObject({ type: "f32", value: 3 });
  expect(await logitsOf(path)).toEqual(await logitsOf(folder));
});

test.for<[string, (checkpoint: Checkpoint) => number, RegExp]>([
  [
    "lost",
    ({ config }) => (config.isGguf ? 1 : config.number("gain", 1)),
    /reads "gain" from config.json, but not from/,
  ],
  ["unwritten", ({ config }) => config.number(config.isGguf ? "scale" : "gain"), /would not load.*"unwritten.scale"/],
  [
    "fixed",
    ({ config }) => config.fixedInGguf("gain", config.transformers.number("gain", 1), 1),
    /3 for "gain".* for 1/,
  ],
])("no file is written where a setting would be %s, and the folder still loads", async ([name, gainOf, message]) => {
  register(name, gainOf);
  const [folder, path] = [folderOf(name, { gain: 3 }), newPath()];
  await expect(convertToGguf(folder, path)).rejects.toEqual(failure("UNSUPPORTED", message));
  expect(existsSync(path)).toBe(false);
  expect(await logitsOf(folder)).toHaveLength(320);
});

test("the quantiser follows the declaration, whatever the names", async () => {
  register("roles", () => 1);
  const { tensors } = await quantizeGguf(await convert(folderOf("roles")), newPath(), "q4_0");
  expect(Object.fromEntries(tensors.map(({ name, dtype }) => [name, dtype]))).toEqual({
    "model.embed_tokens.weight": "q8_0",
    "model.layers.0.mlp.up_proj.weight": "q4_0",
    "model.layers.0.mlp.gate_proj.weight": "f32",
  });
});

test("an adapter that was trained on the folder applies to the GGUF file, and merges into it", async () => {
  register(["tuned", "tuned-gguf"], () => 1);
  const [folder, lora, merged] = [folderOf("tuned"), newPath(), newPath()];
  await using model = await loadModel(device, folder, { type: "f32" });
  const options = { steps: 3, learningRate: 0.05, contextLength: 16 };
  await writeGguf(lora, (await finetune(model, { text: "the cat sat ".repeat(40) }, options)).adapter);
  const [path, adapted] = [await convert(folder), await logitsOf(folder, { lora })];
  await mergeAdapter(path, lora, merged);
  expect(largestDifference(adapted, await logitsOf(folder))).toBeGreaterThan(0.01);
  expect(largestDifference(await logitsOf(path, { lora }), adapted)).toBeLessThan(1e-4);
  expect(largestDifference(await logitsOf(merged), adapted)).toBeLessThan(1e-4);
});

/** llama-3 as the text model of a LLaVA checkpoint, beside a vision tower. */
function multimodal(rename: (name: string) => string): string {
  const folder = edited("llama-3", {
    "config.json": (text: string) => JSON.stringify({ model_type: "llava", text_config: JSON.parse(text) }),
  });
  const bytes = readFileSync(join(folder, "model.safetensors"));
  const length = Number(bytes.readBigUInt64LE());
  const data = bytes.subarray(8 + length);
  const entries = Object.entries(JSON.parse(String(bytes.subarray(8, 8 + length))));
  const tower = { dtype: "F32", shape: [1], data_offsets: [data.length, data.length + 4] };
  const renamed = entries.filter(([name]) => name !== "__metadata__").map(([name, entry]) => [rename(name), entry]);
  const header = Buffer.from(JSON.stringify({ ...Object.fromEntries(renamed), "vision_tower.norm.weight": tower }));
  const size = new Uint8Array(BigUint64Array.of(BigInt(header.length)).buffer);
  writeFileSync(join(folder, "model.safetensors"), Buffer.concat([size, header, data, new Uint8Array(4)]));
  return folder;
}

test.for<[string, (name: string) => string]>([
  ["language_model.model.", (name) => `language_model.${name}`],
  ["model.language_model.", (name) => name.replace(/^model\./, "model.language_model.")],
])("the text model of a multimodal checkpoint loads and converts from under %s", async ([, rename]) => {
  const [folder, expected] = [multimodal(rename), await expectedIn(fixture("llama-3"))];
  for (const source of [folder, await convert(folder)]) {
    await using model = await loadModel(device, source, { type: "f32" });
    expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
  }
});

test("an architecture that is registered for a multimodal type gets the whole checkpoint", async () => {
  registerArchitecture("llava", {
    async language({ config, load }) {
      await load(stored.tensor("vision_tower.norm.weight", [1]), { ignore: [/./] });
      throw new Error(`${config.section("text_config").count("hidden_size")} wide`);
    },
  });
  await expect(loadModel(device, multimodal(String))).rejects.toThrow("32 wide");
});
