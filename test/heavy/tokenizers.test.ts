import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { type GgufMetadata, ggufValue, openGguf, writeGguf } from "ggml-ts/gguf";
import { loadTokenizer } from "ggml-ts/models";
import { beforeEach, describe, expect, test } from "vitest";
import { toByteLevel } from "../../src/formats/transformers/byte-level.js";
import { GGUF_PRE_TOKENIZERS } from "../../src/models/tokenizers/pre-tokenizers.js";
import { scratchFolder } from "../formats/support.js";
import { needsLlamaCpp } from "../support/skips.js";
import { llamaCppPath, sharedPath } from "../support/tools.js";

const shared = sharedPath("gguf/vocab/");
const pathOf = (name: string): string => join(shared, `ggml-vocab-${name}.gguf`);
const PLAIN = { addSpecial: false, parseSpecial: false };

describe("real vocabularies", () => {
  test.each(["gpt-2", "llama-spm", "bert-bge"])("%s gives every expected id", async (name) => {
    const tokenizer = await loadTokenizer(pathOf(name));
    const texts = readFileSync(`${pathOf(name)}.inp`, "utf8")
      .split("\n__ggml_vocab_test__\n")
      .slice(0, -1);
    const lines = readFileSync(`${pathOf(name)}.out`, "utf8")
      .split("\n")
      .slice(0, -1);
    const expected = lines.map((line) => line.match(/\d+/g)?.map(Number) ?? []);
    expect(texts.length).toBeGreaterThan(40);
    expect(texts.map((text) => tokenizer.encode(text, PLAIN))).toEqual(expected);
    if (name !== "bert-bge") expect(expected.map((ids) => tokenizer.decode(ids))).toEqual(texts);
  });
});

/** Pre-tokenizers that llama.cpp added or changed after the build that is the oracle here. */
const NEWER_NAMES = ["pixtral", "tekken-num3"];

const FRAGMENTS = [
  ...[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\r", "\u00a0", "\u0085", "\u2028", "\u3000", "\ufeff"],
  ...[
    "\u200d",
    "\u0001",
    "\u007f",
    "\ufffd",
    "\ue000",
    "🦙",
    "❤",
    "€",
    "…",
    "。",
    "，",
    "“",
    "▁",
    "²",
    "½",
    "٣٤",
    "７",
  ],
  ..."the Hello WORLD camelCase aaaaaaa a I 's 'S 't 'LL 're 'Ve 'd ' 1 23 456 78901 3.14 1,000".split(" "),
  ...'. ... ! ?! ( ) [ ] { } < > / // \\ | ^ ~ ` $ + = _ - # @ " : ; 中文 日本語 عربي __proto__'.split(" "),
];
const CASED = ["é", "Éa", "ß", "ſ", "İ", "Привет", "ΟΔΟΣ", "ǅ", "𐐀", "𝐀", "ა"];
const COMBINING = ["e\u0301", "\u0301", "\ufe0f", "한국어", "हिन्दी", "がぎ"];
const EVERYTHING = [...FRAGMENTS, ...CASED, ...COMBINING];

/** Leaves out what llama.cpp splits otherwise than the original tokenizer does: see docs/tokenizers.md. */
function comparableFragments([family]: readonly string[]): string[] {
  if (family === "tekken" || family === "gpt-4o") return FRAGMENTS;
  if (family === "deepseek-v3") return EVERYTHING.filter((fragment) => fragment !== "~");
  return family.startsWith("deepseek") ? EVERYTHING.filter((fragment) => !/[\u2028\u3000]/.test(fragment)) : EVERYTHING;
}

function awkwardTexts(fragments: readonly string[]): string[] {
  const parts = fc.array(fc.constantFrom(...fragments), { minLength: 1, maxLength: 10 });
  return fc.sample(parts, { seed: 5, numRuns: 400, unbiased: true }).map((each) => each.join(""));
}

/** Text between control tokens is split on its own, so one run of the program serves for all the texts. */
async function expectAgreement(path: string, texts: readonly string[], separator: string, parseSpecial = true) {
  const input = texts.join(separator);
  const flags = ["--stdin", "--ids", "--no-escape", "--log-disable", ...(parseSpecial ? [] : ["--no-parse-special"])];
  const output = execFileSync(llamaCppPath("llama-tokenize"), ["-m", path, ...flags], {
    input,
    stdio: "pipe",
  });
  const tokenizer = await loadTokenizer(path);
  const [boundary] = tokenizer.encode(separator, { addSpecial: false });
  const byText = (ids: number[]): string[] =>
    ` ${ids.join("  ")} `.split(` ${boundary} `).map((each, i) => `${JSON.stringify(texts[i])}:${each}`);
  expect(byText(tokenizer.encode(input, { parseSpecial }))).toEqual(byText(JSON.parse(String(output))));
}

/**
 * GPT-2's own merges never cross a boundary of GPT-2's words, so they would hide most wrong cuts. Here every pair of
 * neighbouring bytes in the texts merges, in a scrambled order, and some fragments are tokens that no merge leads to.
 */
function pairVocabulary(metadata: GgufMetadata, texts: readonly string[]): GgufMetadata {
  const bytes = (metadata.get("tokenizer.ggml.tokens") as string[]).slice(0, 256);
  const chars = [...EVERYTHING.join("")].map(toByteLevel);
  const withinChars = chars.flatMap((char) => [...char].slice(1).map((byte, i) => `${char.slice(0, i + 1)} ${byte}`));
  const pairs = texts.flatMap((text) =>
    [...text].map(toByteLevel).flatMap((char, i, all) => (i ? [`${all[i - 1]} ${char}`] : [])),
  );
  const merges = [...new Set([...withinChars, ...pairs])];
  const tokens = [
    ...new Set(["<|endoftext|>", ...bytes, ...merges.map((merge) => merge.replace(" ", "")), "Hello", "456"]),
  ];
  return metadata.with({
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": ggufValue(
      "i32[]",
      tokens.map((_, token) => (token === 0 ? 3 : 1)),
    ),
    "tokenizer.ggml.merges": merges,
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 0,
  });
}

describe("as llama-tokenize does", () => {
  beforeEach(needsLlamaCpp);
  test.each([
    ["gpt-2", "<|endoftext|>", EVERYTHING],
    ["llama-spm", "</s>", EVERYTHING],
    ["bert-bge", "[MASK]", [...FRAGMENTS, ...CASED]],
  ])("%s, with control tokens parsed and not", async (name, separator, fragments) => {
    for (const parse of [true, false]) await expectAgreement(pathOf(name), awkwardTexts(fragments), separator, parse);
  });

  const cases = GGUF_PRE_TOKENIZERS.flatMap(({ names }) =>
    names.filter((name) => !NEWER_NAMES.includes(name)).map((name) => [name, comparableFragments(names)] as const),
  );
  test.each(cases)("the pre-tokenizer %s", async (name, fragments) => {
    const texts = awkwardTexts(fragments);
    const path = join(scratchFolder(), "vocabulary.gguf");
    await using file = await openGguf(pathOf("gpt-2"));
    await writeGguf(path, { metadata: pairVocabulary(file.metadata, texts).with({ "tokenizer.ggml.pre": name }) });
    await expectAgreement(path, texts, "<|endoftext|>");
  });
});
