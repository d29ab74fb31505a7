// Tokenises training data into sequences with a loss mask, and splits them into training and validation sets.
import type { Checked } from "../../base/checks.js";
import { pause } from "../../base/pause.js";
import { GgmlError } from "../../index.js";
import type { LanguageModel } from "../model.js";
import { type ChatMessage, contentText } from "../tokenizers/chat/messages.js";
import { checkTokens } from "../tokenizers/tokenizer.js";
import { type Conversation, type LabelledExample, parseExamples, type TrainingData } from "./examples.js";
import type { FinetuneOptions } from "./options.js";

const TEXT_CONTEXT = 128;
const EXAMPLE_CONTEXT = 2048;
const HELD_OUT_FRACTION = 0.1;
/** More would add little precision, and take longer than the steps between two validations. */
const MAX_HELD_OUT = 32;

export interface TrainingSequence {
  readonly tokens: readonly number[];
  /** Which tokens count in the loss. The first never does, since nothing comes before it. */
  readonly lossMask: readonly boolean[];
}

export interface Corpus {
  readonly training: readonly TrainingSequence[];
  readonly validation: readonly TrainingSequence[];
  readonly contextLength: number;
}

export async function buildCorpus(
  model: LanguageModel,
  data: TrainingData,
  options: Checked<FinetuneOptions>,
): Promise<Corpus> {
  const { validation, signal } = options;
  const isText = typeof data === "object" && data !== null && "text" in data;
  const contextLength =
    options.contextLength ?? Math.min(isText ? TEXT_CONTEXT : EXAMPLE_CONTEXT, model.maxContextLength);
  const groups = await sequenceGroups(model, data, "the training data", contextLength, signal);
  if (typeof validation === "object") {
    const held = await sequenceGroups(model, validation, "the validation data", contextLength, signal);
    return { training: groups.flat(), validation: held.flat(), contextLength };
  }
  const wanted =
    validation === undefined ? Math.min(groups.length * HELD_OUT_FRACTION, MAX_HELD_OUT) : groups.length * validation;
  const count = Math.min(Math.ceil(wanted), groups.length - 1);
  // A text's end is held out, since the rest leaks least about it. Examples may be sorted, so they are sampled evenly.
  const heldAt = (i: number): number =>
    isText ? groups.length - 1 - i : Math.floor(((i + 0.5) * groups.length) / count);
  const held = new Set(Array.from({ length: count }, (_, i) => heldAt(i)));
  const part = (isHeld: boolean): TrainingSequence[] => groups.filter((_, i) => held.has(i) === isHeld).flat();
  return { training: part(false), validation: part(true), contextLength };
}

/** A group, such as the chunks of one example, stays on one side of the validation split. */
async function sequenceGroups(
  model: LanguageModel,
  data: TrainingData,
  label: string,
  contextLength: number,
  signal: AbortSignal | undefined,
): Promise<TrainingSequence[][]> {
  const examples = parseExamples(data, label);
  const groups: TrainingSequence[][] = [];
  const add = async (group: TrainingSequence[]): Promise<void> => {
    for (const { tokens } of group) checkTokens(tokens, model.vocabularySize);
    if (group.length > 0) groups.push(group);
    await pause(signal);
  };
  if ("text" in data) {
    const { text } = examples[0].example as { text: string };
    const tokens = await model.tokenizer.encodeLong(text, { signal });
    for (const chunk of textSequences(model, tokens, contextLength)) await add([chunk]);
  } else {
    for (const example of examples) await add(await exampleSequences(model, example, contextLength, signal));
  }
  if (groups.length === 0) throw new GgmlError("FORMAT", `${label} is empty`);
  return groups;
}

/** FNV-1a over the tokens and their loss masks, to tell whether a checkpoint was made from this data. */
export function fingerprint({ training, validation }: Corpus): number {
  let hash = 0x811c9dc5 ^ training.length;
  for (const { tokens, lossMask } of [...training, ...validation]) {
    for (let i = 0; i < tokens.length; i++) hash = Math.imul(hash ^ (2 * tokens[i] + Number(lossMask[i])), 0x01000193);
  }
  return hash >>> 0;
}

/** Splits a long text into chunks that fill the context. */
function* textSequences(
  model: LanguageModel,
  tokens: readonly number[],
  contextLength: number,
): Generator<TrainingSequence, void> {
  // If the model's texts begin with BOS, each chunk does.
  const bos = model.tokenizer.encode("").filter((token, i) => i === 0 && token === tokens[0]);
  for (let start = 1; start < tokens.length; start += contextLength) {
    const chunk = [bos.at(0) ?? tokens[start - 1], ...tokens.slice(start, start + contextLength)];
    yield { tokens: chunk, lossMask: chunk.map((_, i) => i > 0) };
  }
}

async function exampleSequences(
  model: LanguageModel,
  { location, example }: LabelledExample,
  contextLength: number,
  signal: AbortSignal | undefined,
): Promise<TrainingSequence[]> {
  if ("text" in example) {
    if (example.text.trim() === "") throw new GgmlError("FORMAT", `${location} has no text to learn`);
    const tokens = await model.tokenizer.encodeLong(example.text, { signal });
    return [...textSequences(model, withEos(model, tokens), contextLength)];
  }
  if (textsOf(example).some((text) => model.tokenizer.isFarPast(text, contextLength))) {
    throw tooLong(location, `over ${contextLength}`, contextLength);
  }
  const sequences =
    "prompt" in example
      ? [completionSequence(model, example.prompt, example.completion)]
      : await conversationSequences(model, example, contextLength, signal).catch((cause: Error) => {
          if (signal?.aborted) throw cause;
          const code = cause instanceof GgmlError ? cause.code : "FORMAT";
          throw new GgmlError(code, `${location}: ${cause.message}`, { cause });
        });
  const trimmed = sequences.flatMap(({ tokens, lossMask }) => {
    const last = lossMask.lastIndexOf(true);
    if (last > contextLength) throw tooLong(location, last, contextLength);
    return last < 1 ? [] : [{ tokens: tokens.slice(0, last + 1), lossMask: lossMask.slice(0, last + 1) }];
  });
  if (trimmed.length === 0) throw new GgmlError("FORMAT", `${location} has no tokens to learn`);
  return trimmed;
}

/** The texts that must fit the context. A template may cut a masked reply, and nothing after the last reply counts. */
function textsOf(example: Exclude<LabelledExample["example"], { text: string }>): string[] {
  if ("prompt" in example) return [example.prompt + example.completion];
  const { messages, replies } = example;
  return messages
    .slice(0, replies[replies.length - 1] + 1)
    .filter(({ role }, i) => role !== "assistant" || replies.includes(i))
    .map(({ content }) => contentText(content));
}

function tooLong(location: string, count: number | string, contextLength: number): GgmlError {
  const lengths = `${location} has ${count} tokens, but the context holds ${contextLength}`;
  return new GgmlError("ARGUMENT", `${lengths}; shorten it, or ask for a longer context`);
}

function completionSequence(model: LanguageModel, prompt: string, completion: string): TrainingSequence {
  const tokens = withEos(model, model.tokenizer.encode(prompt + completion));
  const start = Math.max(1, commonPrefixLength(tokens, model.tokenizer.encode(prompt)));
  return { tokens, lossMask: tokens.map((_, i) => i >= start) };
}

/**
 * Each reply is learnt as the template renders it when it is the last message, which is how the model must generate it.
 * One sequence holds them all, unless the template rewrites earlier turns, as Qwen3's does.
 */
async function conversationSequences(
  { tokenizer }: LanguageModel,
  { messages, replies, variables }: Conversation,
  contextLength: number,
  signal: AbortSignal | undefined,
): Promise<TrainingSequence[]> {
  const encode = (some: readonly ChatMessage[], addGenerationPrompt = false): Promise<number[]> =>
    tokenizer.encodeChat(some, { addGenerationPrompt, variables, adaptMessages: true });
  const withEmptyMask = (tokens: number[]): { tokens: number[]; lossMask: boolean[] } => ({
    tokens,
    lossMask: tokens.map(() => false),
  });
  const hasEnd = (tokens: number[]): boolean => tokens.some((token) => tokenizer.endTokens.includes(token));

  const startOfReply = async (earlier: readonly ChatMessage[], tokens: number[]): Promise<number> => {
    const prompt = earlier.length > 0 ? await encode(earlier, true) : [];
    const shared = commonPrefixLength(tokens, prompt);
    if (shared > 0 && shared === prompt.length) return shared;
    // The template renders an answered prompt differently, so find where other answers would diverge from this one.
    const divergences: number[] = [];
    for (const content of ["a", "0"]) {
      divergences.push(commonPrefixLength(tokens, await encode([...earlier, { role: "assistant", content }])));
    }
    return Math.max(1, shared, Math.min(...divergences));
  };

  const sequences = [withEmptyMask(await encode(messages))];
  for (const i of [...replies].reverse()) {
    const tokens = i === messages.length - 1 ? sequences[0].tokens : await encode(messages.slice(0, i + 1));
    const start = await startOfReply(messages.slice(0, i), tokens);
    const end = commonPrefixLength(tokens, sequences[0].tokens);
    // Tokens that only close the conversation, such as EOS after the end of the turn, may be missing from the sequence.
    const rest = tokens.slice(end);
    const isContained =
      end > start && tokenizer.decode(rest).trim() === "" && (!hasEnd(rest) || hasEnd(tokens.slice(start, end)));
    if (!isContained) sequences.unshift(withEmptyMask(tokens));
    sequences[0].lossMask.fill(true, start, isContained ? end : tokens.length);
    // The caller will refuse the example, and the other replies could take long.
    if (sequences[0].lossMask.lastIndexOf(true) > contextLength) break;
    await pause(signal);
  }
  return sequences;
}

/** With an end token, so that the model learns to stop. */
function withEos({ loaded: { endTokens } }: LanguageModel, tokens: number[]): number[] {
  return endTokens.includes(tokens[tokens.length - 1]) ? tokens : [...tokens, ...endTokens.slice(0, 1)];
}

function commonPrefixLength(a: readonly number[], b: readonly number[]): number {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}
