// Examples as tokens, with a mark on each one that is to be learnt.
import { GgmlError } from "../../index.js";
import type { LanguageModel } from "../model.js";
import type { Placed, TrainingExample } from "./examples.js";

export interface Sequence {
  readonly tokens: readonly number[];
  /** The first token is never learnt, since nothing comes before it. */
  readonly isLearnt: readonly boolean[];
}

/** A long text is cut into pieces that fill the context. */
export function* textSequences(
  model: LanguageModel,
  tokens: readonly number[],
  contextLength: number,
): Generator<Sequence, void> {
  // Where the model's texts begin with a start token, each piece does.
  const opening = model.tokenizer.encode("").filter((token, i) => i === 0 && token === tokens[0]);
  for (let start = 1; start < tokens.length; start += contextLength) {
    const piece = [opening.at(0) ?? tokens[start - 1], ...tokens.slice(start, start + contextLength)];
    yield { tokens: piece, isLearnt: piece.map((_, i) => i > 0) };
  }
}

export async function exampleSequences(
  model: LanguageModel,
  { place, example }: Placed,
  contextLength: number,
  signal: AbortSignal | undefined,
): Promise<Sequence[]> {
  if ("text" in example) {
    if (example.text.trim() === "") throw new GgmlError("FORMAT", `${place} has no text to learn`);
    const tokens = await model.tokenizer.encodeLong(example.text, { signal });
    return [...textSequences(model, ended(model, tokens), contextLength)];
  }
  const sequence = await answered(model, example).catch((cause: Error) => {
    throw new GgmlError(cause instanceof GgmlError ? cause.code : "FORMAT", `${place}: ${cause.message}`, { cause });
  });
  const last = sequence.isLearnt.lastIndexOf(true);
  if (last < 1) throw new GgmlError("FORMAT", `${place} has no tokens to learn`);
  if (last > contextLength) {
    const lengths = `${place} has ${last} tokens, but the context holds ${contextLength}`;
    throw new GgmlError("ARGUMENT", `${lengths}; shorten it, or ask for a longer context`);
  }
  return [{ tokens: sequence.tokens.slice(0, last + 1), isLearnt: sequence.isLearnt.slice(0, last + 1) }];
}

async function answered(model: LanguageModel, example: Exclude<TrainingExample, { text: string }>): Promise<Sequence> {
  const { tokenizer } = model;
  if ("prompt" in example) {
    const tokens = ended(model, tokenizer.encode(example.prompt + example.completion));
    const start = Math.max(1, sharedLength(tokens, tokenizer.encode(example.prompt)));
    return { tokens, isLearnt: tokens.map((_, i) => i >= start) };
  }
  const { messages } = example;
  const tokens = await tokenizer.encodeChat(messages, { addGenerationPrompt: false });
  const isLearnt = tokens.map(() => false);
  // A reply lies between where the template asks for it, and where the conversation would end with it.
  const reach = async (count: number, addGenerationPrompt: boolean): Promise<number> =>
    sharedLength(tokens, await tokenizer.encodeChat(messages.slice(0, count), { addGenerationPrompt }));
  for (const [i, { role }] of messages.entries()) {
    if (role === "assistant") isLearnt.fill(true, i === 0 ? 1 : await reach(i, true), await reach(i + 1, false));
  }
  return { tokens, isLearnt };
}

/** With an end token, so that the model learns to stop. */
function ended({ parts: { endTokens } }: LanguageModel, tokens: number[]): number[] {
  return endTokens.includes(tokens[tokens.length - 1]) ? tokens : [...tokens, ...endTokens.slice(0, 1)];
}

function sharedLength(a: readonly number[], b: readonly number[]): number {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}
