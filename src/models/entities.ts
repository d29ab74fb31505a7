// From a text to windows of tokens, and from the tokens' scores to entities, as in transformers' token-classification
// pipeline.
import { pause } from "../base/pause.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";

/**
 * How tokens become entities. `"none"` gives each token. `"simple"` joins a `B-` token and the `I-` tokens after it,
 * which may split a word. The others first give each word one label: that of its first token, of its tokens' average
 * scores, or of its surest token.
 */
export type Aggregation = "none" | "simple" | "first" | "average" | "max";

/** @internal */
export const AGGREGATIONS: readonly Aggregation[] = ["none", "simple", "first", "average", "max"];

export interface Entity {
  /** Such as `"PER"`. Without aggregation it is the token's own, such as `"B-PER"`. */
  readonly label: string;
  /** The mean probability of the labels of its tokens, or of its words. */
  readonly score: number;
  /** The given text's `slice(start, end)`. */
  readonly text: string;
  readonly start: number;
  readonly end: number;
}

/** @internal As much of a text as the model reads at once. */
export interface TokenWindow {
  /** The whole text. */
  readonly text: string;
  /** With the special tokens. */
  readonly ids: readonly number[];
  /** Where `tokens` start in `ids`. */
  readonly first: number;
  readonly tokens: readonly { readonly start: number; readonly end: number; readonly continuesWord: boolean }[];
}

/**
 * @internal Windows of `room` tokens that overlap by `stride`. Without a stride there is one, and the rest of the text is
 * cut off.
 */
export async function windowsOf(
  tokenizer: Tokenizer,
  text: string,
  room: number,
  { stride, signal }: { readonly stride?: number; readonly signal?: AbortSignal },
): Promise<TokenWindow[]> {
  const { prefix, tokens, suffix } =
    stride === undefined ? tokenizer.align(text, room) : await tokenizer.alignLong(text, signal);
  const { marksSubwords, unknownToken } = tokenizer.wordMarks;
  const placed = tokens.map(({ id, start, end, word }, i) => ({
    start,
    end,
    // Where the vocabulary does not mark subwords, the pipeline starts a word only at a space or an unknown token.
    continuesWord: marksSubwords
      ? word === tokens[i - 1]?.word
      : id !== unknownToken && start > 0 && !text.slice(start - 1, start + 1).includes(" "),
  }));
  const windows: TokenWindow[] = [];
  for (let start = 0, end = 0; end < tokens.length; start = end - (stride ?? 0)) {
    end = Math.min(start + room, tokens.length);
    const ids = [...prefix, ...tokens.slice(start, end).map(({ id }) => id), ...suffix];
    windows.push({ text, ids, first: prefix.length, tokens: placed.slice(start, end) });
    await pause(signal);
  }
  return windows;
}

/** @internal `scores` has each token's probabilities of the labels. */
export function findEntities(
  { text, tokens }: TokenWindow,
  scores: readonly (readonly number[])[],
  labels: readonly string[],
  aggregation: Aggregation,
): Entity[] {
  const spanning = (parts: readonly Pick<Entity, "start" | "end">[], label: string, score: number): Entity => {
    const [{ start }, { end }] = [parts[0], parts[parts.length - 1]];
    return { label, score, text: text.slice(start, end), start, end };
  };
  const isByWord = aggregation !== "none" && aggregation !== "simple";
  const scored = tokens.map((token, i) => ({ ...token, scores: scores[i] }));
  const units = runsOf(scored, ({ continuesWord }) => isByWord && continuesWord).map((word) => {
    const own = wordScores(
      word.map((token) => token.scores),
      aggregation,
    );
    const best = argmax(own);
    return spanning(word, labels[best], own[best]);
  });
  if (aggregation === "none") return units;

  const typeOf = ({ label }: Entity): string => label.replace(/^[BI]-/, "");
  const continues = (unit: Entity, last: Entity): boolean =>
    !unit.label.startsWith("B-") && typeOf(unit) === typeOf(last);
  // As in the pipeline, an entity's label loses any prefix, such as BIOES's `S-`.
  return runsOf(units, continues).map((run) =>
    spanning(run, run[0].label.replace(/^[^-]*-/, ""), mean(run.map(({ score }) => score))),
  );
}

/** @internal Where the entities of a text's windows overlap, the longer is kept, or else the surer. */
export function mergeWindows(windows: readonly Entity[][]): Entity[] {
  if (windows.length === 1) return windows[0];
  const merged: Entity[] = [];
  for (const entity of windows.flat().sort((a, b) => a.start - b.start)) {
    const last = merged.at(-1);
    if (last === undefined || entity.start >= last.end) merged.push(entity);
    else if ((entity.text.length - last.text.length || entity.score - last.score) > 0)
      merged[merged.length - 1] = entity;
  }
  return merged;
}

function wordScores(tokens: readonly (readonly number[])[], aggregation: Aggregation): readonly number[] {
  if (aggregation === "average") return tokens[0].map((_, label) => mean(tokens.map((scores) => scores[label])));
  return tokens[aggregation === "max" ? argmax(tokens.map((scores) => scores[argmax(scores)])) : 0];
}

function runsOf<Item>(items: readonly Item[], continues: (item: Item, last: Item) => boolean): Item[][] {
  const runs: Item[][] = [];
  for (const [i, item] of items.entries()) {
    if (i > 0 && continues(item, items[i - 1])) runs[runs.length - 1].push(item);
    else runs.push([item]);
  }
  return runs;
}

function argmax(values: readonly number[]): number {
  return values.reduce((best, value, i) => (value > values[best] ? i : best), 0);
}

function mean(values: readonly number[]): number {
  return values.reduce((sum, value) => sum + value) / values.length;
}
