// Turns the data into sequences to train on, and others to hold out.
import { pause } from "../../base/pause.js";
import { GgmlError } from "../../index.js";
import { type Checked, checkTokens } from "../checks.js";
import type { LanguageModel } from "../model.js";
import { examplesOf, type TrainingData } from "./examples.js";
import type { FinetuneOptions } from "./options.js";
import { exampleSequences, type Sequence, textSequences } from "./sequences.js";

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
