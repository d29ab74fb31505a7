// Turns the data into sequences to train on, and others to hold out.
import type { Checked } from "../../base/checks.js";
import { pause } from "../../base/pause.js";
import { GgmlError } from "../../index.js";
import type { LanguageModel } from "../model.js";
import type { ChatMessage } from "../tokenizers/chat/messages.js";
import { checkTokens } from "../tokenizers/tokenizer.js";
import type { Conversation, Placed } from "./examples.js";
import { examplesOf, type TrainingData } from "./examples.js";
import type { FinetuneOptions } from "./options.js";

const TEXT_CONTEXT = 128;
const EXAMPLE_CONTEXT = 2048;
const HELD_OUT_SHARE = 0.1;
/** More would tell little more, and take longer than the steps between two validations. */
const MOST_HELD_OUT = 32;

export interface Corpus {
  readonly training: readonly Sequence[];
  readonly validation: readonly Sequence[];
  readonly contextLength: number;
}

export async function corpusOf(
  model: LanguageModel,
  data: TrainingData,
  options: Checked<FinetuneOptions>,
): Promise<Corpus> {
  const { validation, signal } = options;
  const isText = typeof data === "object" && data !== null && "text" in data;
  const contextLength =
    options.contextLength ?? Math.min(isText ? TEXT_CONTEXT : EXAMPLE_CONTEXT, model.maxContextLength);
  const groups = await groupsOf(model, data, "the training data", contextLength, signal);
  if (typeof validation === "object") {
    const held = await groupsOf(model, validation, "the validation data", contextLength, signal);
    return { training: groups.flat(), validation: held.flat(), contextLength };
  }
  const wanted =
    validation === undefined ? Math.min(groups.length * HELD_OUT_SHARE, MOST_HELD_OUT) : groups.length * validation;
  const count = Math.min(Math.ceil(wanted), groups.length - 1);
  // The end of a text is the part that the rest gives away least. Examples may be sorted, so they are taken from all over.
  const heldAt = (i: number): number =>
    isText ? groups.length - 1 - i : Math.floor(((i + 0.5) * groups.length) / count);
  const held = new Set(Array.from({ length: count }, (_, i) => heldAt(i)));
  const part = (isHeld: boolean): Sequence[] => groups.filter((_, i) => held.has(i) === isHeld).flat();
  return { training: part(false), validation: part(true), contextLength };
}

/** Sequences that belong together, such as the pieces of one example, are on one side of the split. */
async function groupsOf(
  model: LanguageModel,
  data: TrainingData,
  label: string,
  contextLength: number,
  signal: AbortSignal | undefined,
): Promise<Sequence[][]> {
  const examples = examplesOf(data, label);
  const groups: Sequence[][] = [];
  const add = async (group: Sequence[]): Promise<void> => {
    for (const { tokens } of group) checkTokens(tokens, model.vocabularySize);
    if (group.length > 0) groups.push(group);
    await pause(signal);
  };
  if ("text" in data) {
    const { text } = examples[0].example as { text: string };
    const tokens = await model.tokenizer.encodeLong(text, { signal });
    for (const piece of textSequences(model, tokens, contextLength)) await add([piece]);
  } else {
    for (const example of examples) await add(await exampleSequences(model, example, contextLength, signal));
  }
  if (groups.length === 0) throw new GgmlError("FORMAT", `${label} is empty`);
  return groups;
}

/** FNV-1a over the tokens and their marks, to tell whether a checkpoint was made from this data. */
export function fingerprint({ training, validation }: Corpus): number {
  let hash = 0x811c9dc5 ^ training.length;
  for (const { tokens, isLearnt } of [...training, ...validation]) {
    for (let i = 0; i < tokens.length; i++) hash = Math.imul(hash ^ (2 * tokens[i] + Number(isLearnt[i])), 0x01000193);
  }
  return hash >>> 0;
}

// Examples as tokens, with a mark on each one that is to be learnt.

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
