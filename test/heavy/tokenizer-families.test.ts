// The real vocabularies and chat templates that llama.cpp ships, which `.ci/install-tools` fetches. Each vocabulary
// comes with texts, and with the ids that transformers gives them.
import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { openGguf } from "ggml-ts/gguf";
import { loadModel, loadTokenizer, type Tokenizer } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { saying, user } from "../models/chat-support.js";
import { collect, edited, temporaryFolder } from "../models/support.js";
import { convertedTokenizer } from "../models/tokenizer-support.js";
import { needsLlamaCpp } from "../support/skips.js";
import { downloaded, llamaCppPath } from "../support/tools.js";

const shipped = (path: string): string => downloaded(`converter-0.3.38/models/${path}`);

function casesOf(name: string): { texts: string[]; ids: number[][] } {
  const read = (ending: string): string => readFileSync(shipped(`ggml-vocab-${name}.gguf.${ending}`), "utf8");
  const lines = read("out").split("\n").slice(0, -1);
  const texts = read("inp").split("\n__ggml_vocab_test__\n").slice(0, lines.length);
  return { texts, ids: lines.map((line) => line.match(/\d+/g)?.map(Number) ?? []) };
}

function expectCases(tokenizer: Tokenizer, name: string): void {
  const { texts, ids } = casesOf(name);
  expect(texts.length).toBeGreaterThan(40);
  expect(texts.map((text) => tokenizer.encode(text, { addSpecial: false, parseSpecial: false }))).toEqual(ids);
  expect(ids.map((each) => tokenizer.decode(each))).toEqual(texts);
}

test.each(["gemma-4", "phi-3", "qwen35"])("the GGUF vocabulary %s gives transformers' ids", async (name) => {
  expectCases(await loadTokenizer(shipped(`ggml-vocab-${name}.gguf`)), name);
});

test("Gemma 4 gives them from a folder too, and converted, both here and in llama.cpp", async (context) => {
  needsLlamaCpp(context);
  await using file = await openGguf(shipped("ggml-vocab-gemma-4.gguf"));
  const [tokens, merges] = ["tokens", "merges"].map((key) => file.metadata.get(`tokenizer.ggml.${key}`) as string[]);
  const types = file.metadata.get("tokenizer.ggml.token_type") as number[];
  const isSpecial = (id: number): boolean => types[id] === 3 || types[id] === 4;
  const replace = (from: string, content: string): object => ({ type: "Replace", pattern: { String: from }, content });
  const vocab = Object.fromEntries(tokens.map((text, id) => [text, id]));
  const json = {
    // As in Gemma 3's file, runs of metaspaces are added tokens too.
    added_tokens: tokens.flatMap((content, id) =>
      isSpecial(id) || /^▁▁+$/.test(content) ? { id, content, special: isSpecial(id), normalized: false } : [],
    ),
    normalizer: replace(" ", "▁"),
    pre_tokenizer: { type: "Split", pattern: { String: " " }, behavior: "MergedWithPrevious", invert: false },
    decoder: { type: "Sequence", decoders: [replace("▁", " "), { type: "ByteFallback" }, { type: "Fuse" }] },
    model: { type: "BPE", vocab, merges, unk_token: "<unk>", fuse_unk: true, byte_fallback: true },
  };
  const folder = temporaryFolder();
  writeFileSync(join(folder, "tokenizer.json"), JSON.stringify(json));
  writeFileSync(join(folder, "config.json"), JSON.stringify({ model_type: "gemma4_text", vocab_size: tokens.length }));
  const { tokenizer, bytes, warnings } = await convertedTokenizer(folder);
  expect(warnings).toEqual([]);
  for (const each of [await loadTokenizer(folder), tokenizer]) expectCases(each, "gemma-4");

  const { texts, ids } = casesOf("gemma-4");
  writeFileSync(join(folder, "converted.gguf"), bytes);
  const args = ["-m", join(folder, "converted.gguf"), "--stdin", "--ids", "--no-escape", "--log-disable"];
  const output = execFileSync(llamaCppPath("llama-tokenize"), args, {
    input: `${texts.join("<eos>")}<eos>`,
    stdio: "pipe",
  });
  expect(JSON.parse(String(output))).toEqual(ids.flatMap((each) => [...each, vocab["<eos>"]]));
});

const device = await openDevice();
afterAll(() => device.dispose());

const CHATML = ["<|im_end|>", "<|im_start|>"];
const HARMONY_REPLY = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.";

// The first token of each list ends a turn. A reply's "Hmm." is reasoning, which the next prompt must leave out.
test.each([
  [
    "openai-gpt-oss-120b",
    HARMONY_REPLY,
    ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"],
  ],
  [
    "google-gemma-4-31B-it",
    "<|channel>thought\nHmm.<channel|>Yes.",
    ["<turn|>", "<|turn>", "<|channel>", "<channel|>"],
  ],
  ["google-gemma-2-2b-it", "Yes.", ["<end_of_turn>", "<start_of_turn>"]],
  ["microsoft-Phi-3.5-mini-instruct", "Yes.", ["<|end|>", "<|user|>", "<|assistant|>"]],
  ["mistralai-Mistral-Nemo-Instruct-2407", "Yes.", ["</s>", "[INST]", "[/INST]"]],
  ["mistralai-Ministral-3-14B-Reasoning-2512", "Yes.", ["</s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]"]],
  ["ibm-granite-granite-4.0", "Yes.", ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"]],
  ["Qwen3.5-4B", "Hmm.\n</think>\n\nYes.", CHATML],
  ["HuggingFaceTB-SmolLM3-3B", "Yes.", CHATML],
  ["LFM2-8B-A1B", "Yes.", CHATML],
  ["LFM2.5-Instruct", "Yes.", CHATML],
])("a chat with the template %s ends its turn, and goes on", async (name, reply, specials) => {
  const chat_template = readFileSync(shipped(`templates/${name}.jinja`), "utf8");
  const folder = edited("llama-tied", {
    "config.json": { max_position_embeddings: 4096 },
    "tokenizer_config.json": {
      chat_template,
      additional_special_tokens: specials,
      bos_token: "<|endoftext|>",
      eos_token: "<|endoftext|>",
    },
  });
  await using model = await loadModel(device, folder);
  const chat = model.createChat();
  for (const question of ["Is it?", "Really?"]) {
    const stream = chat.send(question, { ...saying(model, reply + specials[0]), temperature: 0, maxTokens: 99 });
    await collect(stream);
    expect([stream.summary.reason, chat.messages.at(-1)?.content]).toEqual(["end", reply]);
  }
  const options = { addGenerationPrompt: true, adaptMessages: true };
  const prompt = model.tokenizer.decode(await model.tokenizer.encodeChat([...chat.messages, user("And?")], options));
  expect([prompt.match(/Yes\./g)?.length, prompt.includes("Hmm.")]).toEqual([2, false]);
});
