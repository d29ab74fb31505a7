// A folder's tokenizer, and that of the GGUF made from it, against transformers: test/oracles/tokenizer_files.py.
import { copyFileSync, cpSync, existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { loadTokenizer } from "ggml-ts/models";
import { expect, test } from "vitest";
import { edited, failure, temporaryFolder } from "./support.js";
import { convertedTokenizer, pair, places } from "./tokenizer-support.js";

interface Case {
  name: string;
  base: string;
  files: Record<string, string | null | { copy?: string }>;
  ids: number[][];
  truncated: number[];
  places: string;
  pair: string;
}

const FIXTURES = fileURLToPath(new URL("../fixtures", import.meta.url));
const readJson = (path: string) => JSON.parse(readFileSync(path, "utf8"));
const { texts, placed, cases }: { texts: string[]; placed: string; cases: Case[] } = readJson(
  join(FIXTURES, "tokenizers/cases.json"),
);

function folderOf({ base, files }: Case): string {
  const folder = temporaryFolder();
  cpSync(join(FIXTURES, base), folder, { recursive: true });
  for (const [file, value] of Object.entries(files)) {
    const path = join(folder, file);
    if (value === null) rmSync(path);
    else if (typeof value === "string") writeFileSync(path, value);
    else if (value.copy) copyFileSync(join(FIXTURES, value.copy), path);
    else writeFileSync(path, JSON.stringify({ ...(existsSync(path) && readJson(path)), ...value }));
  }
  return folder;
}

test.each(cases.map((each) => [each.name, each] as const))("%s gives transformers' ids", async (_, each) => {
  const folder = folderOf(each);
  const tokenizers = { folder: await loadTokenizer(folder), gguf: (await convertedTokenizer(folder, 320)).tokenizer };
  for (const [source, tokenizer] of Object.entries(tokenizers)) {
    // Unlike transformers, we give no second start token to a text that spells one out.
    const [start] = each.ids[0];
    const once = (ids: number[]): number[] => (ids[0] === start && ids[1] === start ? ids.slice(1) : ids);
    const actual = texts.map((text) => `${JSON.stringify(text)} ${tokenizer.encode(text)}`);
    expect(actual, source).toEqual(texts.map((text, i) => `${JSON.stringify(text)} ${once(each.ids[i])}`));
    // An encoder's text does get the second.
    const framed = texts.map((text) => [tokenizer.encodeWithin(text, 999, true), tokenizer.encodeTruncated(text, 999)]);
    expect(framed, source).toEqual(each.ids.map((ids) => [ids, ids]));
    expect(tokenizer.encodeTruncated(texts[1].repeat(200), 8), source).toEqual(each.truncated);
    const aligned = texts.map((text) => tokenizer.align(text).tokens.map(({ id }) => id));
    expect(aligned, source).toEqual(texts.map((text) => tokenizer.encode(text, { addSpecial: false })));
    // GGUF implies these only for an encoder, which has special tokens on both sides of a text.
    if (source === "gguf" && each.ids[0].length < 2) continue;
    // Nor does it record that a token strips the spaces which WordPiece drops anyway.
    if (source === "gguf" && /with [lr]strip/.test(each.name)) continue;
    expect(places(tokenizer, placed), source).toBe(each.places);
    expect(pair(tokenizer, texts[1], "the cat ".repeat(900), 9), source).toBe(each.pair);
  }
});

test("a template knows the tokens that only special_tokens_map.json names", async () => {
  const folder = edited("llama-tied", {
    "special_tokens_map.json": { bos_token: "<|im_start|>", eos_token: { content: "<|im_end|>" } },
  });
  for (const tokenizer of [await loadTokenizer(folder), (await convertedTokenizer(folder, 320)).tokenizer]) {
    const template = "{{ bos_token }}{{ eos_token }}";
    expect(await tokenizer.encodeChat([{ role: "user", content: "" }], { template })).toEqual([1, 2]);
  }
});

test.each([
  [{ normalizer: { type: "Other" } }, /"Other"/],
  [{ pre_tokenizer: { type: "UnicodeScripts" } }, /"UnicodeScripts"/],
  [{ post_processor: { type: "Other" } }, /"Other"/],
])("the step %j is refused by name", async (changes, message) => {
  const folder = edited("llama-tied", { "tokenizer.json": changes });
  await expect(loadTokenizer(folder)).rejects.toEqual(failure("UNSUPPORTED", message));
});

test("a class whose code we lack is refused, where no tokenizer.json stands for it", async () => {
  const folder = edited("llama-tied", {
    "tokenizer_config.json": { tokenizer_class: "BertJapaneseTokenizer" },
    "vocab.txt": () => "[UNK]\n",
  });
  rmSync(join(folder, "tokenizer.json"));
  await expect(loadTokenizer(folder)).rejects.toEqual(failure("UNSUPPORTED", /"BertJapaneseTokenizer"/));
});

test.each([
  ["vocab.txt", "vocab.txt"],
  ["merges.txt", "vocab.json and merges.txt"],
])("%s may have any line ends and trailing spaces, but may not be empty", async (file, name) => {
  const each = cases.find((other) => other.name === name) as Case;
  const saved = (text: string): string => folderOf({ ...each, files: { ...each.files, [file]: text } });
  for (const end of ["\r", "\r\n", "  \n"]) {
    const tokenizer = await loadTokenizer(saved(`\ufeff${each.files[file]} \n`.replaceAll("\n", end)));
    expect(tokenizer.encode(texts[1])).toEqual(each.ids[1]);
  }
  await expect(loadTokenizer(saved(""))).rejects.toEqual(failure("FORMAT", new RegExp(`${file} is empty`)));
});
