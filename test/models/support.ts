import { cpSync, mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { openSafetensors } from "ggml-ts/gguf";
import type { Generation, LanguageModel, Session } from "ggml-ts/models";
import { expect, onTestFinished } from "vitest";
import { chunkInputs } from "../../src/models/forward.js";
import { removeFolder } from "../support/remove-folder.js";

export const TINY_MODELS = ["llama-tied", "llama-2", "llama-3", "qwen2", "qwen3", "gpt2"];

export const fixture = (name: string): string => fileURLToPath(new URL(`../fixtures/models/${name}`, import.meta.url));

/** What transformers computed. `logits` has every `stride`th logit of each of `rows` of `tokens`. */
export interface Expected {
  tokens: number[];
  rows: number[];
  stride?: number;
  logits: Float32Array;
  prompt: string;
  greedy: number[];
  text: string;
  texts: { text: string; ids: number[]; decoded: string }[];
}

export async function expectedIn(folder: string): Promise<Expected> {
  const file = await openSafetensors(join(folder, "expected.safetensors"));
  const { data } = await file.read("logits").finally(() => file.close());
  return { ...JSON.parse(readFileSync(join(folder, "expected.json"), "utf8")), logits: data };
}

export function largestDifference(actual: ArrayLike<number>, expected: ArrayLike<number>): number {
  expect(actual.length).toBe(expected.length);
  return Array.from(actual).reduce((most, value, i) => Math.max(most, Math.abs(value - expected[i])), 0);
}

/** Those of the model's logits that `expected.logits` holds. */
export async function logitsFor(model: LanguageModel, { tokens, rows, stride = 1 }: Expected): Promise<number[]> {
  const session = model.createSession();
  const all = await session.feed(tokens, { logits: "all" }).finally(() => session.dispose());
  const size = model.vocabularySize;
  return rows.flatMap((row) => [...all.subarray(row * size, (row + 1) * size).filter((_, i) => i % stride === 0)]);
}

export async function collect(generation: Generation): Promise<{ tokens: number[]; text: string }> {
  const result = { tokens: [] as number[], text: "" };
  for await (const { token, text } of generation) {
    result.tokens.push(token);
    result.text += text;
  }
  return result;
}

export function explainChunk(model: LanguageModel, { cache, contextLength }: Session, size: number) {
  return model.forward.explain(
    chunkInputs({ tokens: [0], cache, contextLength, past: 0, allRows: false, causal: true }, 0, 1, size),
  );
}

/** The backends that take part in a chunk of each of these sizes. */
export async function backendsUsed(model: LanguageModel, sizes: number[]): Promise<string[]> {
  const session = model.createSession();
  const plans = sizes.map((size) => explainChunk(model, session, size));
  const steps = (await Promise.all(plans)).flatMap((plan) => plan.steps);
  await session.dispose();
  return [...new Set(steps.map(({ backend, ops }) => (backend === "reference" ? `reference: ${ops}` : backend)))];
}

export function temporaryFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), "ggml-ts-models-"));
  onTestFinished(() => removeFolder(folder));
  return folder;
}

/** A copy of a fixture, with keys laid over those of its JSON files, or with whole files rewritten. */
export function edited(name: string, edits: Record<string, object | ((text: string) => string)>): string {
  const folder = temporaryFolder();
  cpSync(fixture(name), folder, { recursive: true });
  for (const [file, edit] of Object.entries(edits)) {
    const path = join(folder, file);
    const text = readFileSync(path, { encoding: "utf8", flag: "a+" }) || "{}";
    writeFileSync(path, typeof edit === "function" ? edit(text) : JSON.stringify({ ...JSON.parse(text), ...edit }));
  }
  return folder;
}

export function failure(code: string, message: RegExp): unknown {
  return expect.objectContaining({ name: "GgmlError", code, message: expect.stringMatching(message) });
}
