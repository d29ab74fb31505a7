// Our files in llama.cpp, and its files here. GPT-2 (550 MB) comes from the Hugging Face cache, or is downloaded into it.
import { execFile, execFileSync, spawn } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { promisify } from "node:util";
import { convertToGguf, quantizeGguf } from "ggml-ts/gguf";
import { afterAll, beforeEach, expect, test } from "vitest";
import { command } from "../cli/support.js";
import { fixture, TINY_MODELS } from "../models/support.js";
import { needsLlamaCpp } from "../support/skips.js";
import { llamaCppPath } from "../support/tools.js";

const bible = (verses: string) =>
  execFileSync("bible", [verses], { encoding: "utf8", env: { ...process.env, COLUMNS: "79" } });
const genesis = bible("gen1:1-gen20:1");
const folder = mkdtempSync(join(tmpdir(), "ggml-ts-llama-cpp-"));
const text = join(folder, "genesis.txt");
const CONTEXT = 128;
const CHUNKS = 8;
const CHUNKING = ["-f", text, "-c", `${CONTEXT}`];

beforeEach(needsLlamaCpp);
beforeEach(() => writeFileSync(text, genesis));
afterAll(() => rmSync(folder, { recursive: true, force: true }));

interface Estimate {
  value: number;
  error: number;
}

/** llama-perplexity can exit before its last lines are written, so it is given more chunks and stopped after ours. */
async function inLlamaCpp(model: string, ...flags: string[]): Promise<Estimate> {
  const args = ["-m", model, ...CHUNKING, "-b", `${CONTEXT}`, "-t", "1", "--ppl-output-type", "1", ...flags];
  const child = spawn(llamaCppPath("llama-perplexity"), args, { stdio: ["ignore", "pipe", "ignore"] });
  for await (const line of createInterface(child.stdout)) {
    // A chunk's start, then the perplexity so far, its logarithm, and the logarithm's standard error.
    const [start, value, , relativeError] = line.trim().split(/\s+/).map(Number);
    if (start !== (CHUNKS - 1) * CONTEXT) continue;
    child.kill();
    return { value, error: value * relativeError };
  }
  throw new Error(`llama-perplexity ${args.join(" ")} ended before chunk ${CHUNKS}`);
}

async function here(model: string, ...flags: string[]): Promise<Estimate> {
  const { stdout, stderr } = await command(["perplexity", model, ...CHUNKING, "--chunks", `${CHUNKS}`, ...flags]);
  const [, value, error] = (/([\d.]+) \+\/- ([\d.]+)/.exec(stdout) ?? expect.fail(stderr)).map(Number);
  return { value, error };
}

// In f32 the two differ only in rounding, so this checks the chunking, the start token, the row order and RoPE scaling.
test.each(TINY_MODELS)("%s, converted by us, has the same perplexity and error in both", async (name) => {
  const path = join(folder, `${name}.gguf`);
  await convertToGguf(fixture(name), path, { type: "f32" });
  const [ours, theirs] = await Promise.all([here(path), inLlamaCpp(path)]);
  expect(Math.abs(ours.value / theirs.value - 1)).toBeLessThan(1e-3);
  expect(Math.abs(ours.error / theirs.error - 1)).toBeLessThan(1e-3);
});

const f16 = join(folder, "gpt2-f16.gguf");
let conversion: Promise<unknown> | undefined;

test.each(["q8_0", "q4_0", "q4_k_m"] as const)(
  "GPT-2 in %s is as good as llama-quantize's, which runs here",
  async (type) => {
    conversion ??= convertToGguf("hf:openai-community/gpt2", f16, { type: "f16" });
    await conversion;
    const [ours, theirs] = ["ours", "theirs"].map((maker) => join(folder, `${maker}.gguf`));
    await Promise.all([
      quantizeGguf(f16, ours, type),
      promisify(execFile)(llamaCppPath("llama-quantize"), [f16, theirs, type]),
    ]);

    const [ofOurs, ofTheirs] = await Promise.all([ours, theirs].map((model) => inLlamaCpp(model)));
    const ofTheirsHere = await here(theirs);
    console.log(`${type}: ours ${ofOurs.value}, theirs ${ofTheirs.value}, theirs run here ${ofTheirsHere.value}`);
    expect(ofOurs.value / ofTheirs.value).toBeLessThan(1.01);
    // With BLAS, as conda-forge builds it, llama.cpp keeps activations in f32, where we round them to 8 bits.
    expect(Math.abs(ofTheirsHere.value / ofTheirs.value - 1)).toBeLessThan(0.02);
  },
);

test("an adapter that we train on quantised GPT-2 helps as much in llama.cpp", async () => {
  const [model, data, adapter] = ["base.gguf", "exodus.txt", "adapter.gguf"].map((name) => join(folder, name));
  await convertToGguf("hf:openai-community/gpt2", model, { type: "q8_0" });
  writeFileSync(data, bible("exo1:1-exo10:1"));
  const flags = ["--steps", "8", "-c", "48", "--lr", "0.003", "--hold-out", "0.01"];
  const { stdout, stderr } = await command(["finetune", model, "-f", data, "-o", adapter, ...flags]);
  const losses = [...stdout.matchAll(/validation loss (.*)/g)].map(([, loss]) => Number(loss));
  expect(losses, stderr).toHaveLength(2);
  expect(losses[1]).toBeLessThan(losses[0] - 0.1);
  const [ours, theirs] = await Promise.all([here, inLlamaCpp].map((measure) => measure(model, "--lora", adapter)));
  expect(Math.abs(ours.value / theirs.value - 1)).toBeLessThan(0.02);
});

test.each(["llama-3", "qwen3"])("an adapter that we train on %s's folder means the same in llama.cpp", async (name) => {
  const [model, adapter] = [`${name}.gguf`, "adapter.gguf"].map((file) => join(folder, file));
  await convertToGguf(fixture(name), model, { type: "f32" });
  const flags = ["--type", "f32", "--steps", "20", "--lr", "0.02", "--hold-out", "0"];
  await command(["finetune", fixture(name), "-f", text, "-o", adapter, ...flags]);
  const [plain, ours, theirs] = await Promise.all([
    here(model),
    here(fixture(name), "--type", "f32", "--lora", adapter),
    inLlamaCpp(model, "--lora", adapter),
  ]);
  expect(ours.value).toBeLessThan(plain.value / 2);
  expect(Math.abs(ours.value / theirs.value - 1)).toBeLessThan(1e-3);
});
