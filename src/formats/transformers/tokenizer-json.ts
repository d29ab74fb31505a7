// Parses, validates and serialises tokenizer.json, the format of Hugging Face's tokenizers library.
import { GgmlError } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { isRecord, show } from "../../base/values.js";
import { Config, objectIn } from "./config.js";
import { BATCH_LENGTH, Batches } from "./json-batches.js";
import { MergeTable, PieceTable } from "./pieces.js";

export type JsonObject = Record<string, unknown>;

export interface AddedToken {
  readonly id: number;
  readonly content: string;
  readonly special: boolean;
  /** Whether the token is matched after normalisation. */
  readonly normalized: boolean;
  readonly lstrip: boolean;
  readonly rstrip: boolean;
  readonly single_word: boolean;
}

/** How a pair of texts becomes one sequence. Each item is a special token or one of the texts, with its token type. */
export type PairTemplate = readonly (readonly [item: number | "A" | "B", type: number])[];

/** Whether a token's offsets leave out its own spaces (`trim_offsets`). */
export type OffsetTrimming = "none" | "spaces" | "but for a prefix space";

/** A validated tokenizer.json, with each stage of the pipeline flattened to a list of steps. */
export interface TokenizerDefinition {
  readonly type: "BPE" | "WordPiece" | "Unigram" | "WordLevel";
  /** Its `vocab` and `merges` may be `Batches`. */
  readonly model: JsonObject;
  /** The model's own tokens, without the added ones. */
  readonly ids: PieceTable;
  /** By id, in a unigram model. */
  readonly scores: readonly number[];
  /** A repeated merge keeps its last rank, as in transformers. */
  readonly ranks: MergeTable;
  readonly added: readonly AddedToken[];
  readonly normalizers: readonly JsonObject[];
  readonly preTokenizers: readonly JsonObject[];
  readonly decoders: readonly JsonObject[];
  /** The special tokens that the post-processor puts before and after a text, such as BOS and EOS. */
  readonly opening: readonly number[];
  readonly closing: readonly number[];
  readonly pair: PairTemplate;
  readonly trimming: OffsetTrimming;
  /** Whether special tokens in a text are encoded as ordinary text by default (`split_special_tokens`). */
  readonly splitsSpecial: boolean;
  readonly truncatesLeft: boolean;
}

// The tokenizers library uses Unicode's White_Space. JavaScript's `trim` also strips U+FEFF, and leaves U+0085.
const WHITE_SPACE = /\p{White_Space}/u;

export async function parseDefinition(label: string, content: unknown): Promise<TokenizerDefinition> {
  const json = objectIn(label, content);
  const invalid = (reason: string): GgmlError => new GgmlError("FORMAT", `${label} cannot be used: ${reason}`);
  const listOf = (key: string, list: unknown): unknown[] => {
    if (Array.isArray(list ?? [])) return (list ?? []) as unknown[];
    throw invalid(`"${key}" must be a list, not ${show(list)}`);
  };
  const checkId = (id: unknown): number => {
    if (Number.isSafeInteger(id) && (id as number) >= 0) return id as number;
    throw invalid(`a token's id is ${show(id)}, and not a whole number`);
  };
  const stepsOf = (stage: unknown, key: string): JsonObject[] => {
    if (stage === undefined || stage === null) return [];
    const step = objectIn(`each of the ${key} in ${label}`, stage);
    return step.type === "Sequence" ? listOf(key, step[key]).flatMap((each) => stepsOf(each, key)) : [step];
  };

  const model = objectIn(`"model" in ${label}`, json.model);
  // Older files omit the model's type.
  const isList = model.vocab instanceof Batches ? model.vocab.isArray : Array.isArray(model.vocab);
  const defaultType = isList ? "Unigram" : model.merges ? "BPE" : "WordPiece";
  const type = new Config(label, model).choice("type", ["BPE", "WordPiece", "Unigram", "WordLevel"], defaultType);
  const ids = new PieceTable();
  const scores: number[] = [];
  if (type === "Unigram") {
    for (const batch of batchesOf(model.vocab, true)) {
      await visitInSlices(listOf("vocab", batch), (entry) => {
        const isPair = Array.isArray(entry) && typeof entry[0] === "string" && typeof entry[1] === "number";
        if (!isPair) throw invalid(`token ${ids.length} is ${show(entry)}, and not a text with a score`);
        ids.add(entry[0], ids.length);
        scores.push(entry[1]);
      });
    }
  } else {
    for (const batch of batchesOf(model.vocab, false)) {
      const vocab = objectIn(`"vocab" in ${label}`, batch);
      await visitInSlices(Object.keys(vocab), (text) => ids.add(text, checkId(vocab[text])));
    }
  }
  if (ids.length === 0) throw invalid("its vocabulary is empty");

  const prefix = typeof model.continuing_subword_prefix === "string" ? model.continuing_subword_prefix : "";
  const ranks = new MergeTable(ids, "last");
  const isPiece = (text: unknown): text is string => typeof text === "string" && ids.has(text);
  let rank = 0;
  const addMerge = (merge: unknown): void => {
    const halves = halvesOf(merge);
    if (!Array.isArray(halves) || halves.length !== 2)
      throw invalid(`the merge ${show(merge)} is not a pair of tokens`);
    const left = halves[0];
    const right = halves[1];
    const index = isPiece(left) && isPiece(right) ? ids.indexOf(left, right.slice(prefix.length)) : -1;
    if (index < 0) {
      const missing = [left, right, left + String(right).slice(prefix.length)].find((text) => !isPiece(text));
      throw invalid(`the merge ${show(merge)} needs ${show(missing)}, which is not in its vocabulary`);
    }
    // Within a word every right part has the prefix, so any other merge never applies.
    if (right.startsWith(prefix)) ranks.add(index, left.length, rank);
    rank++;
  };
  for (const batch of batchesOf(model.merges, true)) await visitInSlices(listOf("merges", batch), addMerge);

  let [opening, closing]: number[][] = [[], []];
  let pair = repeatedPair([], []);
  let trimming: OffsetTrimming = "none";
  for (const step of stepsOf(json.post_processor, "processors")) {
    const config = new Config(`the post-processor in ${label}`, step);
    const kind = config.choice("type", ["TemplateProcessing", "BertProcessing", "RobertaProcessing", "ByteLevel"]);
    if ((kind === "ByteLevel" || kind === "RobertaProcessing") && config.flag("trim_offsets", true)) {
      trimming = config.flag("add_prefix_space", true) ? "but for a prefix space" : "spaces";
    }
    if (kind === "ByteLevel") continue;
    let [before, after] = ["cls", "sep"].map((key) => listOf(key, step[key]).slice(1).map(checkId));
    pair = (kind === "BertProcessing" ? bertPair : robertaPair)(before, after);
    if (kind === "TemplateProcessing") {
      const templateOf = (key: string): PairTemplate =>
        listOf(key, step[key]).flatMap((json): PairTemplate => {
          const item = new Config(config.label, json);
          const inner = item.section(item.has("Sequence") ? "Sequence" : "SpecialToken");
          const [name, type] = [inner.text("id"), inner.tokens("type_id")[0] ?? 0];
          if (item.has("Sequence")) return [[name === "B" ? "B" : "A", type]];
          const tokens = config.section("special_tokens").section(name).tokens("ids");
          if (tokens.length > 0) return tokens.map((token) => [token, type]);
          throw invalid(`its template has no ids for ${show(name)}`);
        });
      const items = templateOf("single").map(([item]) => item);
      const at = items.findIndex((item) => typeof item === "string");
      if (at < 0 || items.some((item, i) => typeof item === "string" && i !== at))
        throw invalid("its template must hold the text once");
      [before, after] = [items.slice(0, at), items.slice(at + 1)] as number[][];
      pair = config.has("pair") ? templateOf("pair") : repeatedPair(before, after);
    }
    [opening, closing] = [[...before, ...opening], closing.concat(after)];
  }

  return {
    type,
    model,
    ids,
    scores,
    ranks,
    added: listOf("added_tokens", json.added_tokens).map((entry) =>
      addedToken(label, entry, checkId(objectIn(`an added token in ${label}`, entry).id)),
    ),
    normalizers: stepsOf(json.normalizer, "normalizers"),
    preTokenizers: stepsOf(json.pre_tokenizer, "pretokenizers"),
    decoders: stepsOf(json.decoder, "decoders"),
    opening,
    closing,
    pair,
    trimming,
    splitsSpecial: json.split_special_tokens === true,
    truncatesLeft: isRecord(json.truncation) && json.truncation.direction === "Left",
  };
}

const typed = (type: number, ...items: (number | "A" | "B")[]): PairTemplate => items.map((item) => [item, type]);

/** [CLS] A [SEP] B [SEP] */
export function bertPair(opening: readonly number[], closing: readonly number[], secondType = 1): PairTemplate {
  return [...typed(0, ...opening, "A", ...closing), ...typed(secondType, "B", ...closing)];
}

/** <s> A </s> </s> B </s> */
export function robertaPair(opening: readonly number[], closing: readonly number[]): PairTemplate {
  return typed(0, ...opening, "A", ...closing, ...closing, "B", ...closing);
}

/** Each text as if it were alone. */
export function repeatedPair(opening: readonly number[], closing: readonly number[]): PairTemplate {
  return [...typed(0, ...opening, "A", ...closing), ...typed(1, ...opening, "B", ...closing)];
}

/** A value of the wrong kind is given whole, for the error that refuses it. */
export function batchesOf(value: unknown, isArray: boolean): Iterable<unknown> {
  if (!(value instanceof Batches)) return [value];
  return value.isArray === isArray ? value : [value.toJSON()];
}

async function visitInSlices<T>(items: readonly T[], visit: (item: T) => void): Promise<void> {
  for (let start = 0; start < items.length; start += BATCH_LENGTH) {
    items.slice(start, start + BATCH_LENGTH).forEach(visit);
    await yieldIfDue();
  }
}

/** Older files write a merge as "a b", and newer ones as ["a", "b"]. */
function halvesOf(merge: unknown): unknown {
  if (typeof merge !== "string") return merge;
  // Several times faster than `split`.
  const gap = merge.indexOf(" ");
  return gap < 0 || merge.includes(" ", gap + 1) ? undefined : [merge.slice(0, gap), merge.slice(gap + 1)];
}

/** A definition's merges, in order. */
export function mergesOf({ model }: TokenizerDefinition): [string, string][] {
  const merges = [...batchesOf(model.merges ?? [], true)].flat();
  return merges.map(halvesOf) as [string, string][];
}

/** The inverse of `parseDefinition`. */
export function formatDefinition(definition: TokenizerDefinition): string {
  const { opening, closing, pair, trimming, splitsSpecial, truncatesLeft } = definition;
  const single = typed(0, ...opening, "A", ...closing);
  const itemsOf = (template: PairTemplate): JsonObject[] =>
    template.map(([item, type_id]) => ({
      [typeof item === "string" ? "Sequence" : "SpecialToken"]: { id: String(item), type_id },
    }));
  const specials = [...single, ...pair].map(([item]) => item).filter((item) => typeof item === "number");
  const special_tokens = Object.fromEntries(specials.map((id) => [id, { id: `${id}`, ids: [id], tokens: [`${id}`] }]));
  const processors = [
    { type: "ByteLevel", trim_offsets: trimming !== "none", add_prefix_space: trimming === "but for a prefix space" },
    { type: "TemplateProcessing", single: itemsOf(single), pair: itemsOf(pair), special_tokens },
  ];
  const sequence = (key: string, steps: readonly JsonObject[]): JsonObject | null =>
    steps.length > 0 ? { type: "Sequence", [key]: steps } : null;
  return JSON.stringify({
    version: "1.0",
    truncation: truncatesLeft ? { direction: "Left", max_length: 2 ** 31, strategy: "LongestFirst", stride: 0 } : null,
    split_special_tokens: splitsSpecial || undefined,
    added_tokens: definition.added,
    normalizer: sequence("normalizers", definition.normalizers),
    pre_tokenizer: sequence("pretokenizers", definition.preTokenizers),
    post_processor: sequence("processors", processors),
    decoder: sequence("decoders", definition.decoders),
    model: { ...definition.model, type: definition.type },
  });
}

export function addedToken(label: string, entry: unknown, id: number, isSpecial = false): AddedToken {
  const token = new Config(`an added token in ${label}`, typeof entry === "string" ? { content: entry } : entry);
  const special = isSpecial || token.flag("special", false);
  const [lstrip, rstrip, single_word] = ["lstrip", "rstrip", "single_word"].map((key) => token.flag(key, false));
  const normalized = token.flag("normalized", !special);
  return { id, content: token.text("content"), special, normalized, lstrip, rstrip, single_word };
}

/** Where a Metaspace step prepends "▁": to every piece, only at the start of the text, or nowhere. */
export function prependScheme(step: JsonObject): "always" | "first" | "never" {
  if (step.add_prefix_space === false) return "never";
  return new Config("a Metaspace step", step).choice("prepend_scheme", ["always", "first", "never"], "always");
}

export function trimStart(text: string): string {
  let start = 0;
  while (start < text.length && WHITE_SPACE.test(text[start])) start++;
  return text.slice(start);
}

export function trimEnd(text: string): string {
  let end = text.length;
  while (end > 0 && WHITE_SPACE.test(text[end - 1])) end--;
  return text.slice(0, end);
}

/** Decodes a Precompiled normaliser's character map. */
export function charsmapOf({ precompiled_charsmap: encoded }: JsonObject): Uint8Array {
  const text = atob(String(encoded ?? ""));
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}
