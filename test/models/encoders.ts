// The small random encoders of test/oracles/encoders.py, and the checks of each job against what was recorded there.
import { cpSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import type { Device } from "ggml-ts";
import {
  type Aggregation,
  type Entity,
  type LabelScore,
  loadEmbeddingModel,
  loadReranker,
  loadTextClassifier,
  loadTokenClassifier,
} from "ggml-ts/models";
import { expect } from "vitest";
import { drawnSafetensors, type Family } from "./families.js";
import { fixture, largestDifference, temporaryFolder } from "./support.js";

type Found = [label: string, start: number, end: number, score: number][];

export interface Expected extends Record<Aggregation, Found[]> {
  readonly plain: number[][];
  readonly query?: number[][];
  readonly scores: number[];
  readonly labels: LabelScore[][];
  /** Each text's, largest first. */
  readonly logits: number[][];
  readonly truncated: { count: number; last: Found }[];
  readonly strided: { count: number; last: Found }[];
}

export interface EncoderCase {
  readonly job: keyof typeof LOADERS;
  readonly tokenizer: string;
  /** Whether llama.cpp's converter takes the model, and keeps all of it. */
  readonly converts: boolean;
  readonly files: Record<string, object>;
  readonly weights: Record<string, Family["tensors"]>;
  readonly expected: Expected;
}

export const recorded = (name: string) => JSON.parse(readFileSync(fixture(`../encoders/${name}.json`), "utf8"));

export const INPUTS: { texts: string[]; query: string; pairs: string[][]; stride: number; realTexts: string[] } =
  recorded("inputs");

export const ENCODERS = readdirSync(fixture("../encoders/cases")).map((file) => file.replace(/\.json$/, ""));

export const encoderCase = (name: string): EncoderCase => recorded(`cases/${name}`);

export const LOADERS = {
  embed: loadEmbeddingModel,
  rerank: loadReranker,
  classify: loadTextClassifier,
  tag: loadTokenClassifier,
};

/** The folder as it was saved. `edits` are laid over the keys of its JSON files, or replace one that is a list. */
export function encoderFolder(name: string, edits: Record<string, object> = {}, folder = temporaryFolder()): string {
  const { tokenizer, files, weights } = encoderCase(name);
  function write(path: string, contents: string | Uint8Array): void {
    mkdirSync(dirname(join(folder, path)), { recursive: true });
    writeFileSync(join(folder, path), contents);
  }
  for (const [path, values] of Object.entries({ ...files, ...edits })) {
    write(path, JSON.stringify(Array.isArray(values) ? values : { ...files[path], ...values }));
  }
  for (const [path, tensors] of Object.entries(weights)) write(path, drawnSafetensors(tensors));
  cpSync(fixture(`../encoders/tokenizers/${tokenizer}`), folder, { recursive: true });
  return folder;
}

const TOLERANCE = 1e-4;

function expectNear(actual: readonly ArrayLike<number>[], expected: readonly number[][], what: string): void {
  const gap = largestDifference(
    actual.flatMap((row) => Array.from(row)),
    expected.flat(),
  );
  expect(gap, what).toBeLessThan(TOLERANCE);
}

function expectEntities(actual: Entity[], expected: Found, text: string, what: string): void {
  const spans = expected.map(([label, start, end]) => ({ label, start, end, text: text.slice(start, end) }));
  expect(actual, what).toMatchObject(spans);
  expectNear([actual.map(({ score }) => score)], [expected.map((each) => each[3])], what);
}

export interface Trial extends Pick<EncoderCase, "job" | "expected"> {
  readonly texts?: string[];
  readonly pairs?: string[][];
  /** For a file that lacks the settings of sentence-transformers and of the pipelines. */
  readonly isBare?: boolean;
}

/** Runs the texts, which differ in length, in padded batches. */
export async function expectRecorded(device: Device, source: string, trial: Trial): Promise<void> {
  const { job, expected, texts = INPUTS.texts, pairs = INPUTS.pairs, isBare = false } = trial;
  const truncate = true;
  if (job === "embed") {
    const isUnit = Math.abs(Math.hypot(...expected.plain[0]) - 1) < TOLERANCE;
    await using model = await loadEmbeddingModel(device, source, isBare ? { normalize: isUnit } : {});
    expectNear(await model.embed(texts, { truncate }), expected.plain, "vectors");
    const prompt = isBare ? { prefix: "the query: " } : { promptName: "query" };
    if (expected.query) expectNear(await model.embed(texts, { truncate, ...prompt }), expected.query, "with a prompt");
  } else if (job === "rerank") {
    await using model = await loadReranker(device, source);
    const ranked = await model.rerank(INPUTS.query, texts, { truncate });
    const scores = ranked.map(({ score }) => score);
    expect(scores).toEqual(scores.toSorted((a, b) => b - a));
    ranked.sort((a, b) => a.index - b.index);
    expect(ranked.map(({ document }) => document)).toEqual(texts);
    for (const [query, document] of pairs) ranked.push(...(await model.rerank(query, [document], { truncate })));
    expectNear([ranked.map(({ score }) => score)], [expected.scores], "scores");
  } else if (job === "classify") {
    await using model = await loadTextClassifier(device, source);
    const inputs = [...texts, ...pairs.map(([text, textPair]) => ({ text, textPair }))];
    const scoresOf = (rows: LabelScore[][]) => rows.map((row) => row.map(({ score }) => score));
    const labelsOf = (rows: LabelScore[][]) => rows.map((row) => row.map(({ label }) => label));
    const logits = await model.classify(inputs, { truncate, scoring: "none" });
    expectNear(scoresOf(logits), expected.logits, "logits");
    expect(labelsOf(logits)).toEqual(labelsOf(expected.labels));
    if (!isBare) expectNear(scoresOf(await model.classify(inputs, { truncate })), scoresOf(expected.labels), "scores");
  } else {
    await using model = await loadTokenClassifier(device, source);
    for (const aggregation of ["none", "simple", "first", "average", "max"] as const) {
      const found = await model.classify(texts.slice(0, 4), { aggregation });
      for (const [i, each] of expected[aggregation].entries()) expectEntities(found[i], each, texts[i], aggregation);
    }
    for (const [name, options] of [
      ["truncated", { truncate }],
      ["strided", { stride: INPUTS.stride }],
    ] as const) {
      for (const { count, last } of expected[name]) {
        const [, found] = await model.classify([texts[0], texts[5]], { aggregation: "first", ...options });
        expect(found, name).toHaveLength(count);
        expectEntities(found.slice(count - last.length), last, texts[5], name);
      }
    }
  }
}
