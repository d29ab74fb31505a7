import { openModelFolder } from "ggml-ts/gguf";
import type { Tokenizer } from "ggml-ts/models";
import { describe, expect, test } from "vitest";
import { readTokenizer } from "../../src/models/tokenizers/huggingface.js";
import { edited, expectedIn, failure, fixture, TINY_MODELS } from "./support.js";

const tokenizerIn = async (folder: string): Promise<Tokenizer> => readTokenizer(await openModelFolder(folder));

describe.each(TINY_MODELS)("%s", async (name) => {
  const [tokenizer, { texts }] = [await tokenizerIn(fixture(name)), await expectedIn(fixture(name))];

  test.each(texts)("treats $text as the Python library does", ({ text, ids, decoded }) => {
    expect(tokenizer.encode(text)).toEqual(ids);
    expect(tokenizer.decode(ids)).toBe(decoded);
  });

  test("holds back a character until its last byte", () => {
    const bytes = tokenizer.encode("🦙", { addSpecial: false }).slice(-4);
    const stream = tokenizer.stream();
    expect(bytes.map(stream.push)).toEqual(["", "", "", "🦙"]);
    expect([stream.push(bytes[0]), stream.end()]).toEqual(["", "\ufffd"]);
  });

  test("holds back nothing else, however long a run of bad bytes is", () => {
    const [, stray] = tokenizer.encode("🦙", { addSpecial: false }).slice(-4);
    const stream = tokenizer.stream();
    expect(Array.from({ length: 50 }, () => stream.push(stray))).toEqual(Array(50).fill("\ufffd"));
  });

  test("decodes an id past its vocabulary, which a padded model can produce, as nothing", () => {
    expect(tokenizer.decode([1_000_000])).toBe("");
  });
});

test.each([
  ["llama-3", "<s>", 1],
  ["llama-tied", "<|im_start|>", 0],
])("%s, whose start token is %s, puts %i before a text, and never a second", async (name, bos, count) => {
  const tokenizer = await tokenizerIn(edited(name, { "tokenizer_config.json": { bos_token: { content: bos } } }));
  const starts = (text: string): number => tokenizer.encode(text).filter((token) => token === 1).length;
  expect([starts("cat"), starts(`${bos}cat`)]).toEqual([count, 1]);
});

test("refuses a merge of tokens that the vocabulary lacks", async () => {
  const folder = edited("llama-2", { "tokenizer.json": (text) => text.replace('["h","e"]', '["H","e"]') });
  await expect(tokenizerIn(folder)).rejects.toEqual(failure("FORMAT", /tokenizer.json.*needs "H"/));
});

test("refuses an id that is not a whole number", async () => {
  const folder = edited("llama-tied", { "tokenizer.json": (text) => text.replace(/"~":\d+/, '"~":"7"') });
  await expect(tokenizerIn(folder)).rejects.toEqual(failure("FORMAT", /tokenizer.json.*id is "7"/));
});

// SmolLM2's vocabulary has such gaps, and no unknown token.
test("skips a byte that the vocabulary lacks, as the Python library does", async () => {
  const tokenizer = await tokenizerIn(
    edited("llama-tied", { "tokenizer.json": (text) => text.replace(/"~":\d+,/, "") }),
  );
  expect(tokenizer.encode("x~y")).toEqual(tokenizer.encode("xy"));
});

test("streams the byte tokens F0, 9F, A6, 99 as three empty pieces, then U+1F999", async () => {
  const tokenizer = await tokenizerIn(fixture("llama-2"));
  // The byte tokens follow the three special ones.
  const tokens = [0xf0, 0x9f, 0xa6, 0x99].map((byte) => 3 + byte);
  expect(tokens.map(tokenizer.stream().push)).toEqual(["", "", "", "\u{1f999}"]);
});
