import { readFileSync } from "node:fs";
import { join } from "node:path";
import { compare, grad, openDevice } from "ggml-ts";
import { convertToGguf, type GgufFile, ggufBytes, openGguf, openSafetensors, tensorsOf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";
import { afterAll, describe, expect, test } from "vitest";
import { type Batch, batchOf, lossOf, tokenWeight } from "../../src/models/lora/training.js";
import { describeEachDevice } from "../support/each-device.js";
import { expectedIn, failure, fixture, largestDifference, logitsFor, temporaryFolder } from "./support.js";

const adapterFor = (name: string): string => fixture(`../lora/${name}/adapter.gguf`);
const ADAPTED = ["llama-3", "qwen3", "gpt2"];

await describeEachDevice((device) => {
  test.each(ADAPTED)("%s has PEFT's loss and gradients", async (name) => {
    const model = await loadModel(device, fixture(name), { type: "f32" });
    const { tokens, loss } = JSON.parse(readFileSync(fixture(`../lora/${name}/expected.json`), "utf8"));
    const file = await openGguf(readFileSync(adapterFor(name)));
    const factors = await device.load(file, { frozen: false });
    const layers = new Set(file.tensors.map((tensor) => tensor.name.replace(/\.weight.*/, "")));
    const factor = (layer: string, which: string) => factors.get(`${layer}.weight.lora_${which}`);
    const adapter = new Map([...layers].map((at) => [at, { a: factor(at, "a"), b: factor(at, "b"), scale: 3 / 2 }]));
    const step = device.compile((batch: Batch) => {
      const value = lossOf(model, adapter, batch);
      return { value, gradients: grad(value, Object.fromEntries(factors)) };
    });
    const sequence = { tokens, lossMask: tokens.map((_: number, i: number) => i > 0) };
    const batch = batchOf(sequence, tokenWeight([sequence]), 160);
    const { value, gradients } = await step.run(batch);
    expect(value.item()).toBeCloseTo(loss, 4);
    const expected = await openSafetensors(readFileSync(fixture(`../lora/${name}/expected.safetensors`)));
    for (const [key] of factors) {
      const comparison = compare(gradients[key], await expected.read(key), { absolute: 2e-5, relative: 1e-4 });
      expect(comparison, key).toMatchObject({ close: true });
    }
    const backends = (await step.explain(batch)).steps.map(({ backend }) => backend);
    expect(new Set(backends)).toEqual(new Set([device.info.backend]));
  });
});

const device = await openDevice();
afterAll(() => device.dispose());

describe.each(ADAPTED)("an adapter from gguf-py gives PEFT's logits on %s", async (name) => {
  const expected = await expectedIn(fixture(`../lora/${name}`));

  test.each(["a folder", "GGUF"])("as %s", async (form) => {
    const source = form === "GGUF" ? join(temporaryFolder(), "model.gguf") : fixture(name);
    if (form === "GGUF") await convertToGguf(fixture(name), source, { type: "f32" });
    const model = await loadModel(device, source, { type: "f32", lora: adapterFor(name) });
    expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
    const { plans } = device.stats;
    await using session = model.createSession();
    await session.feed([1], { logits: "all" });
    expect(device.stats.plans).toBe(plans);
  });
});

test("a scale of 0 gives the model's own logits, and disposal frees the adapter", async () => {
  const { variableBytes } = device.stats;
  const model = await loadModel(device, fixture("gpt2"), { lora: adapterFor("gpt2"), loraScale: 0 });
  const expected = await expectedIn(fixture("gpt2"));
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
  await model.dispose();
  expect(device.stats.variableBytes).toBe(variableBytes);
});

test("an adapter is no model, and a scale needs an adapter", async () => {
  await expect(loadModel(device, adapterFor("gpt2"))).rejects.toThrow(/is an adapter.*as its lora/);
  await expect(loadModel(device, fixture("gpt2"), { loraScale: 2 })).rejects.toThrow(/no lora was given/);
});

const zeros = (...shape: number[]) => ({ data: new Float32Array(shape[0] * shape[1]), shape });
const UP = "blk.0.ffn_up.weight.lora_";

test.each<[string, (file: GgufFile) => object, string, RegExp]>([
  ["a model", ({ metadata }) => ({ metadata: metadata.with({ "general.type": "model" }) }), "FORMAT", /is not one/],
  [
    "Llama's",
    ({ metadata }) => ({ metadata: metadata.with({ "general.architecture": "llama" }) }),
    "FORMAT",
    /"llama".*"gpt2"/,
  ],
  ["empty", () => ({ tensors: undefined }), "FORMAT", /no tensors/],
  ["half there", () => ({ tensors: tensorsOf({ [`${UP}a`]: zeros(2, 32) }) }), "NOT_FOUND", /ffn_up.weight.lora_b/],
  [
    "of another size",
    () => ({ tensors: tensorsOf({ [`${UP}a`]: zeros(2, 32), [`${UP}b`]: zeros(64, 2) }) }),
    "SHAPE",
    /lora_b" has shape \[64, 2\].*\[128, 2\]/,
  ],
  [
    "for the embedding, but laid out as for a linear layer",
    () => ({
      tensors: tensorsOf({ "token_embd.weight.lora_a": zeros(2, 32), "token_embd.weight.lora_b": zeros(320, 2) }),
    }),
    "SHAPE",
    /token_embd.weight.lora_a" has shape \[2, 32\].*\[320, /,
  ],
  ["for a norm", () => ({ tensors: tensorsOf({ "output_norm.weight": zeros(1, 32) }) }), "UNSUPPORTED", /output_norm/],
  [
    "activated by certain tokens",
    ({ metadata }) => ({ metadata: metadata.with({ "adapter.alora.invocation_tokens": [1, 2] }) }),
    "UNSUPPORTED",
    /activated LoRA/,
  ],
])("refuses an adapter that is %s, and leaves nothing on the device", async (_, edit, code, message) => {
  const file = await openGguf(readFileSync(adapterFor("gpt2")));
  const lora = await ggufBytes({ metadata: file.metadata, tensors: file, ...edit(file) });
  const { variableBytes } = device.stats;
  await expect(loadModel(device, fixture("gpt2"), { lora })).rejects.toEqual(failure(code, message));
  expect(device.stats.variableBytes).toBe(variableBytes);
});
