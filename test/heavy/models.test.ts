// Models at full size. They come from the Hugging Face cache, or are downloaded into it.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { type Device, openDevice } from "ggml-ts";
import { convertToGguf, openSafetensors } from "ggml-ts/gguf";
import { type LanguageModel, loadEmbeddingModel, loadModel } from "ggml-ts/models";
import { describe, expect, onTestFinished, test } from "vitest";
import { command } from "../cli/support.js";
import {
  backendsUsed,
  collect,
  type Expected,
  expectedIn,
  fixture,
  largestDifference,
  logitsFor,
  temporaryFolder,
} from "../models/support.js";
import { SMOLLM2 } from "../support/hub.js";
import { engines } from "../support/kernels.js";
import { needsModel } from "../support/skips.js";

const GPT2 = "hf:openai-community/gpt2";
const PYTHIA = "hf:EleutherAI/pythia-70m";
const BACKENDS = engines.map((engine) => engine.name);
const gpt2 = await expectedIn(fixture("real-gpt2"));

async function deviceFor(backend: "native" | "wasm"): Promise<Device> {
  const device = await openDevice({ backend });
  onTestFinished(() => device.dispose());
  return device;
}

async function checkAgainstTransformers(model: LanguageModel, expected: Expected, bound = 1e-3): Promise<void> {
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(bound);
  const { tokens } = await collect(model.generate(expected.prompt, { temperature: 0, maxTokens: 32 }));
  expect(tokens).toEqual(expected.greedy);
}

async function checkDecodingIsWarm(device: Device, model: LanguageModel): Promise<void> {
  await model.planAhead(new AbortController().signal);
  const ahead = device.stats.plans;
  await model.createSession().feed([1, 2, 3]);
  expect(device.stats.plans).toBe(ahead);
  expect(await backendsUsed(model, [1, 8, 32, 128])).toEqual([device.info.backend]);
  const session = model.createSession();
  await session.feed([0]);
  const { plans, kernels } = device.stats;
  for (let token = 1; token < 70; token++) await session.feed([token]);
  expect(device.stats).toMatchObject({ plans, kernels });
}

describe.each(BACKENDS)("GPT-2 on %s", (backend) => {
  test("matches transformers in f32", async () => {
    const device = await deviceFor(backend);
    const model = await loadModel(device, GPT2);
    for (const { text, ids } of gpt2.texts) expect(model.tokenizer.encode(text)).toEqual(ids);
    await checkAgainstTransformers(model, gpt2);
    await checkDecodingIsWarm(device, model);
  });

  test("continues a text in q8_0, through the command", async () => {
    const flags = ["-n", "12", "--temp", "0", "--type", "q8_0", "--backend", backend];
    const { status, stdout, stderr } = await command(["run", GPT2, "-p", "Monday, Tuesday, Wednesday,", ...flags]);
    expect(stderr).toContain(`backend: ${backend}`);
    expect(status).toBe(0);
    expect(stdout).toMatch(/^Monday, Tuesday, Wednesday, Thursday, Friday, Saturday/);
  });
});

test.for(BACKENDS)("SmolLM2-135M matches transformers on %s", async (backend, context) => {
  await needsModel(context, SMOLLM2);
  const [device, expected] = [await deviceFor(backend), await expectedIn(fixture("real-smollm2"))];
  const exact = await loadModel(device, SMOLLM2, { type: "f32" });
  for (const { text, ids } of expected.texts) expect(exact.tokenizer.encode(text)).toEqual(ids);
  await checkAgainstTransformers(exact, expected);
  await exact.dispose();
  // As stored, only the f16 cache rounds. Unrelated logits would be off by 1.4.
  for (const [type, bound] of [
    [undefined, 0.01],
    ["q8_0", 0.15],
  ] as const) {
    const model = await loadModel(device, SMOLLM2, { type });
    const errors = (await logitsFor(model, expected)).map((value, i) => value - expected.logits[i]);
    expect(Math.hypot(...errors) / Math.hypot(...expected.logits)).toBeLessThan(bound);
    await checkDecodingIsWarm(device, model);
    await model.dispose();
  }
});

test.for(BACKENDS)("Pythia-70m matches transformers on %s, as stored and from our GGUF", async (backend, context) => {
  await needsModel(context, PYTHIA);
  const [device, expected] = [await deviceFor(backend), await expectedIn(fixture("real-pythia"))];
  const path = join(temporaryFolder(), "pythia.gguf");
  await convertToGguf(PYTHIA, path);
  for (const source of [PYTHIA, path]) {
    const model = await loadModel(device, source);
    for (const { text, ids } of expected.texts) expect(model.tokenizer.encode(text)).toEqual(ids);
    // Its logits exceed 1,000, and transformers' own differ by 0.011 between f32 and f64.
    await checkAgainstTransformers(model, expected, 0.03);
    await model.dispose();
  }
});

test.each(BACKENDS)("MiniLM gives sentence-transformers' vectors on %s", async (backend) => {
  const { texts, long } = JSON.parse(readFileSync(fixture("../embeddings/texts.json"), "utf8"));
  const file = await openSafetensors(readFileSync(fixture("../embeddings/minilm.expected.safetensors")));
  const model = await loadEmbeddingModel(await deviceFor(backend), "hf:sentence-transformers/all-MiniLM-L6-v2");
  expect(model).toMatchObject({ pooling: "mean", maxContextLength: 256, dimensions: 384 });
  const expected = (await file.read("own")).data as Float32Array;
  for (const [i, vector] of (await model.embed([...texts, long], { truncate: true })).entries()) {
    const theirs = expected.subarray(384 * i, 384 * (i + 1));
    const cosine = vector.reduce((sum, value, j) => sum + value * theirs[j], 0) / Math.hypot(...vector);
    expect(cosine).toBeGreaterThan(0.9999);
    expect(largestDifference(vector, theirs)).toBeLessThan(1e-5);
  }
  const tokens = { data: new Int32Array(64), shape: [4, 16] };
  const { steps } = await model.encoder.forward.explain({ tokens, lengths: Int32Array.of(16, 9, 5, 2) });
  expect(new Set(steps.map((step) => step.backend))).toEqual(new Set([backend]));
});
