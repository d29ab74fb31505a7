import { readFileSync } from "node:fs";
import type { ChatMessage, GenerateOptions, LanguageModel } from "ggml-ts/models";
import { edited } from "./support.js";

const read = (name: string): string => readFileSync(new URL(`../fixtures/chat/${name}`, import.meta.url), "utf8");

/** What test/oracles/chat.py got from transformers. */
export const EXPECTED = JSON.parse(read("expected.json"));

export const templateOf = (style: string): string => read(`${style}.jinja`);

export const user = (content: string): ChatMessage => ({ role: "user", content });

/** A tiny model's folder, with the tokens and the template of a style. */
export function chatFolder(style: string, settings: object = {}): string {
  const { base, config, changes } = EXPECTED.styles.find(({ name }: { name: string }) => name === style);
  const tokenizerConfig = { ...config, chat_template: templateOf(style), ...settings };
  return edited(base, { "tokenizer.json": changes, "tokenizer_config.json": tokenizerConfig });
}

/** Options that make a model write this text. */
export function saying(model: LanguageModel, text: string): GenerateOptions {
  const tokens = model.tokenizer.encode(text, { addSpecial: false });
  return {
    processLogits(logits: Float32Array): void {
      logits[tokens.shift() as number] = Number.POSITIVE_INFINITY;
    },
  };
}

/** A tool call as OpenAI's API has it. */
export const call = (name: string, args: unknown, id = "call00001"): object => ({
  id,
  type: "function",
  function: { name, arguments: args },
});
