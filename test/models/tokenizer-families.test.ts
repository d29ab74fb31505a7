// What is particular to one family's tokenizer. test/heavy/tokenizer-families.test.ts has real vocabularies.
import { rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { loadTokenizer, type Tokenizer } from "ggml-ts/models";
import { describe, expect, test } from "vitest";
import { user } from "./chat-support.js";
import { edited, failure } from "./support.js";
import { convertedTokenizer } from "./tokenizer-support.js";

const bothOf = async (folder: string): Promise<Tokenizer[]> => [
  await loadTokenizer(folder),
  (await convertedTokenizer(folder, 320)).tokenizer,
];
const withSpecial = (tokens: string[]): string =>
  edited("llama-tied", { "tokenizer_config.json": { additional_special_tokens: tokens } });

test.each([
  ["gpt-oss", ["<|channel|>", "<|message|>", "<|end|>"], ["<|return|>", "<|call|>"]],
  ["Gemma 4", ["<|channel>", "<channel|>"], ["<turn|>"]],
  ["Ministral", ["[THINK]", "[/THINK]"], ["</s>"]],
])("%s's markers are decoded, end no turn, and cannot be written by a message", async (_, markers, ends) => {
  for (const tokenizer of await bothOf(withSpecial([...markers, ...ends]))) {
    const ids = tokenizer.encode([...markers, ...ends].join(""));
    expect(tokenizer.decode(ids)).toBe(markers.join(""));
    expect(ids.filter((id) => tokenizer.endTokens.includes(id))).toEqual(ids.slice(markers.length));
    const sent = await tokenizer.encodeChat([user(markers.join(""))], { template: "{{ messages[0].content }}" });
    expect(sent.filter((id) => ids.includes(id))).toEqual([]);
  }
});

test("Phi's <|end|> ends a turn and has no text, and Gemma 3's </s> is HTML", async () => {
  const added = ["<|end|>", "<start_of_turn>", "</s>"].map((content, i) => [303 + i, { content, special: i < 2 }]);
  const folder = edited("llama-tied", { "tokenizer_config.json": { added_tokens_decoder: Object.fromEntries(added) } });
  for (const tokenizer of await bothOf(folder)) {
    expect(tokenizer.endTokens.filter((id) => id >= 303)).toEqual([303]);
    expect(tokenizer.decode([303, 305])).toBe("</s>");
  }
});

test("a template that was saved only for a processor is found", async () => {
  const folder = edited("llama-tied", {
    "tokenizer_config.json": { processor_class: "Gemma3Processor", chat_template: null },
    "chat_template.json": { chat_template: "<|im_end|>" },
  });
  for (const tokenizer of await bothOf(folder)) expect(await tokenizer.encodeChat([user("")])).toEqual([2]);
});

describe("a folder with only tekken.json", () => {
  const words = ["b", "a", " ", "1", "ab", " a", " ab", "11", "bab"];
  const vocab = words.map((text, rank) => ({ rank, token_bytes: btoa(text) }));
  const config = { pattern: " ?\\p{L}+|\\p{N}|\\s+", default_vocab_size: 28, default_num_special_tokens: 20 };
  function folderOf(text: string): string {
    const folder = edited("llama-tied", { "config.json": { model_type: "mistral" } });
    for (const name of ["tokenizer.json", "tokenizer_config.json"]) rmSync(join(folder, name), { force: true });
    writeFileSync(join(folder, "tekken.json"), text);
    return folder;
  }

  test("merges by rank, after the special tokens and within the vocabulary's size", async () => {
    for (const tokenizer of await bothOf(folderOf(JSON.stringify({ config, vocab })))) {
      expect(tokenizer.encode("[INST]bab abb11</s>")).toEqual([1, 3, 20, 24, 26, 20, 23, 23, 2]);
      expect(tokenizer.endTokens).toContain(2);
    }
  });

  test.each([
    [JSON.stringify({ config, vocab }).slice(0, -30), /tekken.json.*JSON is invalid/],
    [JSON.stringify({ config, vocab: [{ rank: 0, token_bytes: "%" }] }), /token 0 .*base64/],
    [JSON.stringify({ config }), /"vocab" must be a list/],
  ])("is refused when damaged, %#", async (text, message) => {
    await expect(loadTokenizer(folderOf(text))).rejects.toEqual(failure("FORMAT", message));
  });
});
