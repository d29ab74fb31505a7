// Examples as tokens, with a mark on each one that is to be learnt.
import { pause } from "../../base/pause.js";
import { GgmlError } from "../../index.js";
import type { LanguageModel } from "../model.js";
import type { ChatMessage } from "../tokenizers/chat/messages.js";
import type { Conversation, Placed } from "./examples.js";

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
  if (textsOf(example).some((text) => model.tokenizer.isFarPast(text, contextLength))) {
    throw tooLong(place, `over ${contextLength}`, contextLength);
  }
  const sequences =
    "prompt" in example
      ? [completed(model, example.prompt, example.completion)]
      : await conversationSequences(model, example, contextLength, signal).catch((cause: Error) => {
          if (signal?.aborted) throw cause;
          const code = cause instanceof GgmlError ? cause.code : "FORMAT";
          throw new GgmlError(code, `${place}: ${cause.message}`, { cause });
        });
  const trimmed = sequences.flatMap(({ tokens, isLearnt }) => {
    const last = isLearnt.lastIndexOf(true);
    if (last > contextLength) throw tooLong(place, last, contextLength);
    return last < 1 ? [] : [{ tokens: tokens.slice(0, last + 1), isLearnt: isLearnt.slice(0, last + 1) }];
  });
  if (trimmed.length === 0) throw new GgmlError("FORMAT", `${place} has no tokens to learn`);
  return trimmed;
}

/** What must fit the context. A template may cut a reply that is not learnt, and nothing after the last one counts. */
function textsOf(example: Exclude<Placed["example"], { text: string }>): string[] {
  if ("prompt" in example) return [example.prompt + example.completion];
  const { messages, replies } = example;
  return messages
    .slice(0, replies[replies.length - 1] + 1)
    .filter(({ role }, i) => role !== "assistant" || replies.includes(i))
    .map(({ content }) => (typeof content === "string" ? content : (content ?? []).map(({ text }) => text).join("")));
}

function tooLong(place: string, count: number | string, contextLength: number): GgmlError {
  const lengths = `${place} has ${count} tokens, but the context holds ${contextLength}`;
  return new GgmlError("ARGUMENT", `${lengths}; shorten it, or ask for a longer context`);
}

function completed(model: LanguageModel, prompt: string, completion: string): Sequence {
  const tokens = ended(model, model.tokenizer.encode(prompt + completion));
  const start = Math.max(1, sharedLength(tokens, model.tokenizer.encode(prompt)));
  return { tokens, isLearnt: tokens.map((_, i) => i >= start) };
}

/**
 * Each reply is learnt as it is laid out when it is the last message, which is how the model has to write it. One
 * sequence holds them all, unless the template rewrites earlier turns, as Qwen3's does.
 */
async function conversationSequences(
  { tokenizer }: LanguageModel,
  { messages, replies, variables }: Conversation,
  contextLength: number,
  signal: AbortSignal | undefined,
): Promise<Sequence[]> {
  const encode = (some: readonly ChatMessage[], addGenerationPrompt = false): Promise<number[]> =>
    tokenizer.encodeChat(some, { addGenerationPrompt, variables, adaptMessages: true });
  const unmarked = (tokens: number[]): { tokens: number[]; isLearnt: boolean[] } => ({
    tokens,
    isLearnt: tokens.map(() => false),
  });
  const hasEnd = (tokens: number[]): boolean => tokens.some((token) => tokenizer.endTokens.includes(token));

  const startOfReply = async (earlier: readonly ChatMessage[], tokens: number[]): Promise<number> => {
    const prompt = earlier.length > 0 ? await encode(earlier, true) : [];
    const shared = sharedLength(tokens, prompt);
    if (shared > 0 && shared === prompt.length) return shared;
    // The template lays out a question otherwise once it is answered, so see where other answers would part from this.
    const partings: number[] = [];
    for (const content of ["a", "0"]) {
      partings.push(sharedLength(tokens, await encode([...earlier, { role: "assistant", content }])));
    }
    return Math.max(1, shared, Math.min(...partings));
  };

  const sequences = [unmarked(await encode(messages))];
  for (const i of [...replies].reverse()) {
    const tokens = i === messages.length - 1 ? sequences[0].tokens : await encode(messages.slice(0, i + 1));
    const start = await startOfReply(messages.slice(0, i), tokens);
    const end = sharedLength(tokens, sequences[0].tokens);
    // What only closes the conversation, such as an end of text after the end of the turn, need not be there.
    const rest = tokens.slice(end);
    const isHeld =
      end > start && tokenizer.decode(rest).trim() === "" && (!hasEnd(rest) || hasEnd(tokens.slice(start, end)));
    if (!isHeld) sequences.unshift(unmarked(tokens));
    sequences[0].isLearnt.fill(true, start, isHeld ? end : tokens.length);
    // The caller refuses it, and the other replies could take long.
    if (sequences[0].isLearnt.lastIndexOf(true) > contextLength) break;
    await pause(signal);
  }
  return sequences;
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
