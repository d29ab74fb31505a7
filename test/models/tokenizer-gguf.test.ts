import { join } from "node:path";
import fc from "fast-check";
import { type GgufInput, type GgufMetadataInput, ggufBytes, ggufValue, writeGguf } from "ggml-ts/gguf";
import { loadTokenizer, type Tokenizer } from "ggml-ts/models";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { ggufPreTokenizer, regexSplitter } from "../../src/models/tokenizers/pre-tokenizers.js";
import { bpeMerge } from "../../src/models/tokenizers/subwords.js";
import { command } from "../cli/support.js";
import { expectError, scratchFolder } from "../formats/support.js";
import { fixture } from "./support.js";

type Keys = Record<string, GgufInput | undefined>;

const SENTENCE_PIECE = {
  model: "llama",
  tokens: ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab", "<", "s", ">", "[x]", "[x]]"],
  token_type: [2, 3, 3, 6, 6, 1, 1, 1, 1, 1, 1, 1, 1, 4, 4],
  scores: [0, 0, 0, 0, 0, -9, -9, -9, -2, -1, -9, -9, -9, 0, 0],
};
const BYTE_PAIRS = {
  model: "gpt2",
  pre: "gpt-2",
  tokens: ["<|endoftext|>", "a", "b", "Ġ", "ab", "Ġa", "ba", "Ã", "©"],
  merges: ["Ġ a", "a b"],
};
const WORD_PIECE = {
  model: "bert",
  tokens: ["[UNK]", "[CLS]", "[SEP]", "▁un", "▁u", "able", "a", "▁!", "▁中", "▁οσ", "▁ᄒ", "ᅡ"],
  token_type: [3, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1, 1],
};

function metadataOf(keys: Keys): Map<string, GgufInput> {
  const entries = Object.entries(keys).filter(([, value]) => value !== undefined);
  return new Map(entries.map(([key, value]) => [`tokenizer.ggml.${key}`, value as GgufInput]));
}

const tokenizerIn = async (metadata: GgufMetadataInput): Promise<Tokenizer> =>
  loadTokenizer(await ggufBytes({ metadata }));
const tokenizerOf = (keys: Keys): Promise<Tokenizer> => tokenizerIn(metadataOf(keys));

test("merging gives what a search for the best pair at every step does", () => {
  const word = fc.string({ unit: fc.constantFrom("a", "b", "🦙"), maxLength: 40, size: "max" });
  const rankOf = (left: string, right: string, salt: number): number | undefined =>
    [...`${left} ${right}`].reduce((hash, char) => (hash * 31 + char.charCodeAt(0)) % 7, salt) || undefined;
  const property = fc.property(word, fc.nat(6), (text, salt) => {
    const pieces = [...text];
    for (;;) {
      const ranks = pieces.slice(1).map((right, i) => rankOf(pieces[i], right, salt) ?? Infinity);
      const best = Math.min(...ranks);
      if (best === Infinity) break;
      const at = ranks.indexOf(best);
      pieces.splice(at, 2, pieces[at] + pieces[at + 1]);
    }
    expect(bpeMerge(text, (left, right) => rankOf(left, right, salt))).toEqual(pieces);
  });
  fc.assert(property, { seed: 1 });
});

test("merging a long word looks at each pair a bounded number of times", () => {
  let looks = 0;
  const pieces = bpeMerge("a".repeat(2 ** 15), (left, right) => {
    looks++;
    return left === right ? left.length : undefined;
  });
  expect(pieces).toHaveLength(1);
  expect(looks).toBeLessThan(3 * 2 ** 15);
});

describe("SentencePiece", async () => {
  const tokenizer = await tokenizerOf(SENTENCE_PIECE);

  test.each([
    ["", [1]],
    ["ab a", [1, 5, 9, 8]],
    ["aé?", [1, 8, 3, 4, 0]],
    ["a</s>a", [1, 8, 2, 8]],
    ["<s>a", [1, 8]],
    ["[x][x]]", [1, 13, 14]],
  ])("encodes %j", (text, ids) => expect(tokenizer.encode(text)).toEqual(ids));

  test("without parseSpecial, still finds user-defined tokens", () => {
    expect(tokenizer.encode("<s>[x]", { parseSpecial: false })).toEqual([1, 5, 10, 11, 12, 13]);
  });

  test("merges across a space where a token does", async () => {
    const joining = await tokenizerOf({
      model: "llama",
      tokens: ["<s>", "▁", "a", "b", "a▁", "a▁b"],
      scores: [0, 0, 0, 0, 1, 2],
    });
    expect(joining.encode("a b")).toEqual([0, 1, 5]);
  });

  test("follows the file's flags", async () => {
    const flags = { add_bos_token: false, add_eos_token: true, eos_token_id: 0, add_space_prefix: false };
    const other = await tokenizerOf({ ...SENTENCE_PIECE, ...flags });
    expect(other.encode("a a")).toEqual([6, 8, 0]);
    expect(other.decode([8])).toBe(" a");
  });

  test("streams without the added space, control tokens or half a character", () => {
    expect([1, 8, 8, 3, 4, 13, 2, 99].map(tokenizer.stream().push)).toEqual(["", "a", " a", "", "é", "[x]", "", ""]);
  });

  test("lets Phi-3's special tokens take the space after them", async () => {
    const phi = await tokenizerIn(metadataOf(SENTENCE_PIECE).set("general.name", "Phi3"));
    expect(phi.encode("<s> a[x] \na")).toEqual([1, 5, 8, 13, 8]);
  });
});

describe("byte-level BPE", () => {
  test("merges by rank, within words", async () => {
    const tokenizer = await tokenizerOf(BYTE_PAIRS);
    expect(tokenizer.encode("ab abé<|endoftext|>ba")).toEqual([4, 5, 2, 7, 8, 0, 2, 1]);
    expect(tokenizer.decode([4, 5, 2, 7, 8, 0])).toBe("ab abé");
  });

  test("Llama 3 adds a start token, and takes a word that is a token whole", async () => {
    expect((await tokenizerOf({ ...BYTE_PAIRS, pre: "llama-bpe" })).encode("ba")).toEqual([0, 6]);
  });

  test.each([
    ["gpt-2", ["a", "\u0085", "\u0085", "b", " \ufeff!", " é", "'", "S"]],
    ["llama-bpe", ["I", "'LL", "é", " ", "123", "4", "!\n"]],
    ["qwen2", ["1", "2", " \n", " a"]],
    ["tekken", ["при", "Вет", " हिन्दी", "'s"]],
    ["gpt-4o", ["é", "Éa'S", " ", "123", "4"]],
    ["deepseek-v3", ["a", "~b", " ~!"]],
  ])("%s cuts words by Unicode's rules", (name, words) => {
    expect(regexSplitter(ggufPreTokenizer(name))(words.join(""))).toEqual(words);
  });
});

describe("WordPiece", async () => {
  const tokenizer = await tokenizerOf(WORD_PIECE);

  test.each([
    ["ÚNa\u0301ble!", [3, 5, 7]],
    ["unx u\u200dn中ua", [0, 3, 8, 4, 6]],
    ["ΟΣ\u0085 하", [9, 10, 11]],
  ])("encodes %j", (text, ids) => expect(tokenizer.encode(text)).toEqual([1, ...ids, 2]));

  test("decodes words with spaces between", () => expect(tokenizer.decode([1, 3, 5, 4, 2])).toBe("unable u"));

  test("keeps case where the file says so", async () => {
    expect((await tokenizerOf({ ...WORD_PIECE, "normalizer.lowercase": false })).encode("Un un")).toEqual([1, 0, 3, 2]);
  });
});

test.each<[Keys, RegExp]>([
  [{}, /has no vocabulary/],
  [{ model: "llama" }, /tokens is missing/],
  [{ ...SENTENCE_PIECE, tokens: ggufValue("string[]", []) }, /tokens is empty/],
  [{ ...SENTENCE_PIECE, tokens: "a" }, /tokens must be an array, not "a"/],
  [{ ...SENTENCE_PIECE, tokens: [1n] }, /tokens\[0\] must be a string/],
  [{ ...SENTENCE_PIECE, scores: [0] }, /scores has 1 items for 15 tokens/],
  [{ ...SENTENCE_PIECE, scores: [0, Number.NaN] }, /scores\[1\] must be a number, not NaN/],
  [{ ...SENTENCE_PIECE, token_type: [7] }, /token_type\[0\] must be a type from 0 to 6/],
  [{ ...SENTENCE_PIECE, bos_token_id: 15 }, /bos_token_id must be an id below 15, not 15/],
  [{ ...SENTENCE_PIECE, add_bos_token: 1 }, /add_bos_token must be true or false/],
  [{ ...BYTE_PAIRS, merges: undefined }, /merges is missing/],
  [{ ...BYTE_PAIRS, merges: ["ab"] }, /merges\[0\] is "ab"/],
  [{ ...BYTE_PAIRS, merges: ["a b", "b b"] }, /merges\[1\] is "b b"/],
  [{ model: "bert", tokens: ["a"] }, /unknown_token_id is missing/],
])("damaged vocabulary %# is refused", (keys, message) => expectError(() => tokenizerOf(keys), "FORMAT", message));

test("an unknown tokenizer or pre-tokenizer is refused, with the known ones", async () => {
  await expectError(() => tokenizerOf({ model: "rwkv" }), "UNSUPPORTED", /"rwkv".*SentencePiece/);
  await expectError(() => tokenizerOf({ ...BYTE_PAIRS, pre: "__proto__" }), "UNSUPPORTED", /"__proto__".*qwen2/);
});

// The rules are those by which llama.cpp fills its set of end-of-generation tokens.
test.each<[string[], Keys, string[]]>([
  [
    ["<|file_sep|>", "<|fim_pad|>", "<|repo_name|>", "<|fim_middle|>"],
    {},
    ["<|file_sep|>", "<|fim_pad|>", "<|repo_name|>"],
  ],
  [["<end_of_turn>", "<start_of_turn>", "<eos>", "</s>"], {}, ["<end_of_turn>", "<eos>"]],
  [["x", "y", "z", "w"], { eos_token_id: 0, eot_token_id: 1, eom_token_id: 2 }, ["x", "y", "z"]],
  [["x", "<|fim_pad|>"], { fim_pad_token_id: 0 }, ["x"]],
  [["<|end|>", "<|call|>"], {}, ["<|end|>", "<|call|>"]],
  [["<|end|>", "<|call|>", "<|return|>"], {}, ["<|call|>", "<|return|>"]],
  [["</s>", "<|tool_response>"], {}, ["<|tool_response>"]],
])("of %j with %j, generation ends at %j", async (tokens, keys, ends) => {
  const { endTokens } = await tokenizerOf({ model: "llama", tokens, add_bos_token: false, ...keys });
  expect(new Set(endTokens.map((token) => tokens[token]))).toEqual(new Set(ends));
});

describe("loadTokenizer", () => {
  test("takes a GGUF file's bytes", async () => {
    const tokenizer = await loadTokenizer(await ggufBytes({ metadata: metadataOf(BYTE_PAIRS) }));
    expect(tokenizer.encode("ab")).toEqual([4]);
  });

  test.each([
    ["gpt2", "<|endoftext|>"],
    ["llama-2", "</s>"],
  ])("takes the folder %s, where %s may be ordinary text", async (name, control) => {
    const tokenizer = await loadTokenizer(fixture(name));
    expect(tokenizer.decode(tokenizer.encode(`a${control}`))).toBe("a");
    expect(tokenizer.decode(tokenizer.encode(`a${control}`, { parseSpecial: false }))).toBe(`a${control}`);
  });

  test("warns of a file without tokenizer.ggml.pre, and cuts words by llama.cpp's default rules", async () => {
    const warn = vi.spyOn(console, "warn").mockImplementation(() => {});
    onTestFinished(() => warn.mockRestore());
    const keys = { model: "gpt2", tokens: ["Ġ", "!", "Ġ!"], merges: ["Ġ !"] };
    const idsWith = async (pre?: string): Promise<number[]> =>
      (await loadTokenizer(await ggufBytes({ metadata: metadataOf({ ...keys, pre }) }))).encode(" !");
    expect([await idsWith("gpt-2"), await idsWith("default"), warn.mock.calls]).toEqual([[2], [0, 1], []]);
    expect(await idsWith()).toEqual([0, 1]);
    expect(warn.mock.calls).toEqual([[expect.stringMatching(/no tokenizer.ggml.pre.*"default"/)]]);
  });

  test("says what is missing", () => expectError(loadTokenizer("absent.gguf"), "NOT_FOUND", /absent\.gguf/));
});

test("ggml-ts tokenize prints a JSON array, for a file of any name", async () => {
  const path = join(scratchFolder(), "vocabulary");
  await writeGguf(path, { metadata: metadataOf(SENTENCE_PIECE) });
  const args = ["tokenize", path, "-p", "a<s>"];
  expect(await Promise.all([command(args), command([...args, "--no-special"])])).toEqual([
    { status: 0, stdout: "[1,8,1]\n", stderr: "" },
    { status: 0, stdout: "[8,10,11,12]\n", stderr: "" },
  ]);
});
