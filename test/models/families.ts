// The small random models of test/oracles/families/harness.py, which says how to add one.
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { LanguageModel, Session } from "ggml-ts/models";
import { expect } from "vitest";
import { fixture, temporaryFolder } from "./support.js";

type Recipe = readonly [dtype: "F32" | "BF16" | "U8", shape: number[], low: number, high: number];

/** Every `stride`th logit that transformers gives for the prompt, and for its first `shortLength` tokens alone. */
export interface Logits {
  readonly stride: number;
  readonly logits: ArrayLike<number>;
  readonly shortLogits?: ArrayLike<number>;
}

/** test/oracles/families/case.py explains the fields. */
export interface Family extends Logits {
  readonly config: Readonly<Record<string, unknown>>;
  readonly tensors: Readonly<Record<string, Recipe>>;
  readonly length: number;
  readonly shortLength: number | null;
  readonly converters: readonly string[];
  readonly llamaCpp: readonly string[];
  readonly llamaCppLength: number;
  readonly converterKeepsWindow?: boolean;
  readonly llamaCppTolerance: number;
  readonly refused: string | null;
}

export const FAMILY_PATTERN = process.env.GGML_TS_FAMILIES ?? "";

export const FAMILIES = readdirSync(fixture("../families"))
  .map((file) => file.replace(/\.json$/, ""))
  .filter((name) => new RegExp(FAMILY_PATTERN).test(name))
  .sort();

export const family = (name: string): Family => JSON.parse(readFileSync(fixture(`../families/${name}.json`), "utf8"));

/** From 0 up to 1, by MurmurHash3's finaliser. */
function uniform(seed: number, index: number): number {
  let x = (index + Math.imul(seed + 1, 0x9e3779b9)) | 0;
  x = Math.imul(x ^ (x >>> 16), 0x85ebca6b);
  x = Math.imul(x ^ (x >>> 13), 0xc2b2ae35);
  return ((x ^ (x >>> 16)) >>> 0) / 2 ** 32;
}

export const promptOf = ({ length }: Family): number[] =>
  Array.from({ length }, (_, i) => Math.floor(3 + 297 * uniform(-1, i)));

function draw(seed: number, [dtype, shape, low, high]: Recipe): Uint8Array {
  const values = new Float64Array(shape.reduce((count, extent) => count * extent, 1));
  for (let i = 0; i < values.length; i++) values[i] = low + (high - low) * uniform(seed, i);
  if (dtype === "U8") return new Uint8Array(values);
  const { buffer } = new Float32Array(values);
  if (dtype === "F32") return new Uint8Array(buffer);
  return new Uint8Array(new Uint16Array(new Uint32Array(buffer).map((bits) => bits >>> 16)).buffer);
}

export function drawnSafetensors(tensors: Family["tensors"]): Uint8Array {
  const header: Record<string, object> = {};
  let offset = 0;
  const data = Object.entries(tensors).map(([key, recipe], seed) => {
    const bytes = draw(seed, recipe);
    header[key] = { dtype: recipe[0], shape: recipe[1], data_offsets: [offset, offset + bytes.length] };
    offset += bytes.length;
    return bytes;
  });
  const json = Buffer.from(JSON.stringify(header));
  const length = new Uint8Array(BigUint64Array.of(BigInt(json.length)).buffer);
  return Buffer.concat([length, json, ...data]);
}

/** A folder as transformers saved it, which lasts as long as the test. `edits` are laid over its config. */
export function familyFolder(name: string, edits: object = {}): string {
  const { config, tensors } = family(name);
  const folder = temporaryFolder();
  writeFileSync(join(folder, "model.safetensors"), drawnSafetensors(tensors));
  writeFileSync(join(folder, "config.json"), JSON.stringify({ ...config, ...edits }));
  copyFileSync(fixture("llama-tied/tokenizer.json"), join(folder, "tokenizer.json"));
  return folder;
}

/** The largest difference from transformers, of logits that start at index `first` of the prompt's. NaN spreads. */
export function gapFrom(expected: ArrayLike<number>, stride: number, actual: Float32Array, first = 0): number {
  let gap = 0;
  for (let i = Math.ceil(first / stride); i * stride < first + actual.length; i++) {
    gap = Math.max(gap, Math.abs(actual[i * stride - first] - expected[i]));
  }
  return gap;
}

interface Comparison {
  /** By default, the fixture's sample. */
  readonly expected?: Logits;
  /** How much of the prompt to use. */
  readonly length?: number;
  /** For a slow backend: the prompt is computed about once. */
  readonly isBrief?: boolean;
}

/** Feeds the prompt whole, in pieces and after `truncate`. */
export async function expectTransformersLogits(
  model: LanguageModel,
  recorded: Family,
  { expected = recorded, length = recorded.length, isBrief = false }: Comparison = {},
): Promise<void> {
  const { stride, logits, shortLogits = logits } = expected;
  const tokens = promptOf(recorded);
  const size = model.vocabularySize;

  async function feedTo(session: Session, end: number, rows: "all" | "last", how: string): Promise<void> {
    const start = session.tokens.length;
    if (start >= Math.min(end, length)) return;
    end = Math.min(end, length);
    const first = rows === "all" ? start : end - 1;
    const actual = await session.feed(tokens.slice(start, end), { logits: rows });
    expect(actual.length).toBe((end - first) * size);
    const gap = gapFrom(end <= (recorded.shortLength ?? 0) ? shortLogits : logits, stride, actual, first * size);
    expect(gap, `tokens ${start} to ${end}, ${how}`).toBeLessThan(1e-4);
  }

  const [whole, session] = [0, 1].map(() => model.createSession({ cacheType: "f32" }));
  if (!isBrief) await feedTo(whole, length, "all", "whole");
  for (const end of [1, 2, 7, 8, 9, 45, 46, 47, 120, 121, length]) await feedTo(session, end, "all", "in pieces");

  // Back by one token, by less than a window, by more than one, and to the start. Other tokens come in between.
  for (const kept of isBrief ? [] : [length - 1, length - 4, Math.floor(length / 4), 0]) {
    session.truncate(kept);
    await session.feed(tokens.slice(0, 23).reverse());
    session.truncate(kept);
    await feedTo(session, kept + 1, "last", "after truncate");
    await feedTo(session, kept + 30, "last", "after truncate");
  }
  await Promise.all([whole.dispose(), session.dispose()]);
}
