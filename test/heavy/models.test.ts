// Models at full size. GPT-2 (550 MB) comes from the Hugging Face cache, or is downloaded into it.
import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { type Device, openDevice } from "ggml-ts";
import { type LanguageModel, loadModel } from "ggml-ts/models";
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
import { engines } from "../support/kernels.js";

const GPT2 = "hf:openai-community/gpt2";
const BACKENDS = engines.map((engine) => engine.name);
const python = process.env.GGML_TS_PYTHON;
const gpt2 = await expectedIn(fixture("real-gpt2"));

async function deviceFor(backend: "native" | "wasm"): Promise<Device> {
  const device = await openDevice({ backend });
  onTestFinished(() => device.dispose());
  return device;
}

async function checkAgainstTransformers(model: LanguageModel, expected: Expected): Promise<void> {
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-3);
  const { tokens } = await collect(model.generate(expected.prompt, { temperature: 0, maxTokens: 32 }));
  expect(tokens).toEqual(expected.greedy);
}

async function checkDecodingIsWarm(device: Device, model: LanguageModel): Promise<void> {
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

test("a random model of SmolLM2-135M's configuration matches transformers", async ({ skip }) => {
  if (python === undefined) return skip("GGML_TS_PYTHON does not name a Python that has torch and transformers");
  const folder = temporaryFolder();
  await promisify(execFile)(python, [fileURLToPath(new URL("../oracles/smollm2.py", import.meta.url)), folder]);
  const expected = await expectedIn(folder);
  const norm = (values: number[]): number => Math.sqrt(values.reduce((total, value) => total + value * value, 0));

  for (const backend of BACKENDS) {
    const device = await deviceFor(backend);
    const exact = await loadModel(device, folder, { type: "f32" });
    await checkAgainstTransformers(exact, expected);
    await exact.dispose();
    // As stored, only the f16 cache rounds. Unrelated logits would be off by 1.4.
    for (const [type, bound] of [
      [undefined, 0.01],
      ["q8_0", 0.15],
    ] as const) {
      const model = await loadModel(device, folder, { type });
      const errors = (await logitsFor(model, expected)).map((value, i) => value - expected.logits[i]);
      expect(norm(errors) / norm([...expected.logits])).toBeLessThan(bound);
      await checkDecodingIsWarm(device, model);
      await model.dispose();
    }
  }
});
