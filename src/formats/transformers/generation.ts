// How a model's makers ask for it to be sampled: in generation_config.json, or under general.sampling in GGUF.
import { GgmlError } from "../../base/errors.js";
import { show } from "../../base/values.js";
import { type GgufInput, ggufValue } from "../gguf/metadata.js";
import type { Config } from "./config.js";

/** Adds to the logit of a sequence's last token, where the text so far ends with the rest of it. */
export type SequenceBias = readonly [tokens: readonly number[], bias: number];

/** What the files leave out is undefined, or empty. */
export interface GenerationDefaults {
  readonly temperature?: number;
  readonly topK?: number;
  readonly topP?: number;
  readonly minP?: number;
  readonly repetitionPenalty?: number;
  /** How many of the latest tokens that penalty covers, if not all. */
  readonly penaltyWindow?: number;
  readonly maxTokens?: number;
  readonly stop?: readonly string[];
  readonly suppressed?: readonly number[];
  readonly suppressedFirst?: readonly number[];
  /** What follows a prompt of one token. */
  readonly forcedFirst?: number;
  readonly badWords?: readonly (readonly number[])[];
  readonly biases?: readonly SequenceBias[];
  readonly noRepeatNgramSize?: number;
  /** No end token comes before the output, or else the prompt and the output, are so long. */
  readonly minTokens?: number;
  readonly minLength?: number;
  /** Says which setting asks for a way of decoding that is not implemented. */
  readonly unsupported?: string;
}

const SAMPLING = "general.sampling.";
const SUPPRESSED = "tokenizer.ggml.suppress_tokens";

/** Each with the value that turns it off. */
const OTHER_SEARCHES = {
  num_beams: 1,
  penalty_alpha: 0,
  guidance_scale: 1,
  dola_layers: undefined,
  force_words_ids: undefined,
  exponential_decay_length_penalty: undefined,
  encoder_repetition_penalty: 1,
  encoder_no_repeat_ngram_size: 0,
  token_healing: false,
  watermarking_config: undefined,
};
const OTHER_FILTERS = { typical_p: 1, epsilon_cutoff: 0, eta_cutoff: 0, top_h: undefined };
const OTHER_GGUF_FILTERS = { [`${SAMPLING}mirostat`]: 0, [`${SAMPLING}xtc_probability`]: 0 };

const isId = (value: unknown): boolean => Number.isSafeInteger(value) && Number(value) >= 0;
const isSequence = (value: unknown): boolean => Array.isArray(value) && value.length > 0 && value.every(isId);
const isBias = (value: unknown): boolean => Array.isArray(value) && isSequence(value[0]) && Number.isFinite(value[1]);
const isStop = (value: unknown): boolean => typeof value === "string" && value !== "";

/**
 * `max_length`, `forced_eos_token_id` and `max_time` are not read. They set a budget, which here is the caller's
 * `maxTokens` and context, and old files hold transformers' own default of 20 tokens.
 */
export function defaultsFromJson(config: Config): GenerationDefaults {
  // Without do_sample, a file's temperature is still taken to mean what it says, as llama.cpp's converter takes it.
  const isGreedy = !config.flag("do_sample", true);
  const count = (key: string): number | undefined => countIn(config, key);
  const ids = (key: string): number[] => listIn(config, key, "token ids", isId);
  return {
    temperature: isGreedy ? 0 : numberIn(config, "temperature", 0),
    topK: count("top_k"),
    topP: numberIn(config, "top_p", 0, 1),
    minP: numberIn(config, "min_p", 0, 1),
    repetitionPenalty: numberIn(config, "repetition_penalty", 0) || undefined,
    maxTokens: count("max_new_tokens") || undefined,
    stop: listIn(config, "stop_strings", "strings, none empty", isStop),
    suppressed: ids("suppress_tokens"),
    suppressedFirst: ids("begin_suppress_tokens"),
    forcedFirst: ids("forced_bos_token_id").at(0),
    badWords: listIn(config, "bad_words_ids", "lists of token ids", isSequence),
    biases: listIn(config, "sequence_bias", "pairs of a list of token ids and a number", isBias),
    noRepeatNgramSize: count("no_repeat_ngram_size"),
    minTokens: count("min_new_tokens"),
    minLength: config.has("min_new_tokens") ? undefined : count("min_length"),
    unsupported: firstInUse(config, isGreedy ? OTHER_SEARCHES : { ...OTHER_SEARCHES, ...OTHER_FILTERS }),
  };
}

/** `general.sampling.sequence` is not read: the filters have one order, which is transformers'. */
export function defaultsFromGguf(metadata: Config): GenerationDefaults {
  // An f32 is taken for the short decimal that was meant, so that a folder and its GGUF sample alike.
  const number = (key: string, most?: number): number | undefined => {
    const value = numberIn(metadata, SAMPLING + key, 0, most);
    return value && Number(value.toPrecision(7));
  };
  const [temperature, window] = [number("temp"), numberIn(metadata, `${SAMPLING}penalty_last_n`, -1)];
  return {
    temperature,
    topK: countIn(metadata, `${SAMPLING}top_k`),
    topP: number("top_p", 1),
    minP: number("min_p", 1),
    repetitionPenalty: number("penalty_repeat") || undefined,
    penaltyWindow: window === -1 ? undefined : window,
    suppressed: listIn<number>(metadata, SUPPRESSED, "token ids", Number.isInteger).filter(isId),
    unsupported: temperature === 0 ? undefined : firstInUse(metadata, OTHER_GGUF_FILTERS),
  };
}

/** The metadata that carries a folder's defaults. `warn` is told of those that GGUF has no key for. */
export function defaultsAsGguf(config: Config, warn: (message: string) => void): Record<string, GgufInput | undefined> {
  const defaults = defaultsFromJson(config);
  const { temperature, topK, topP, minP, repetitionPenalty, suppressed = [], unsupported } = defaults;
  const lost = Object.entries({
    stop_strings: defaults.stop?.length,
    begin_suppress_tokens: defaults.suppressedFirst?.length,
    forced_bos_token_id: defaults.forcedFirst !== undefined,
    bad_words_ids: defaults.badWords?.length,
    sequence_bias: defaults.biases?.length,
    no_repeat_ngram_size: defaults.noRepeatNgramSize,
    min_new_tokens: defaults.minTokens,
    min_length: defaults.minLength,
  }).flatMap(([key, isSet]) => (isSet ? `"${key}"` : []));
  if (lost.length > 0) warn(`GGUF has no key for ${lost.join(", ")} in ${config.label}, so the file goes without`);
  if (unsupported) warn(`${unsupported}, which GGUF has no key for, so the file goes without`);
  const f32 = (value: number | undefined): GgufInput | undefined =>
    value === undefined ? undefined : ggufValue("f32", value);
  return {
    [`${SAMPLING}temp`]: f32(temperature),
    [`${SAMPLING}top_k`]: topK === undefined ? undefined : ggufValue("i32", Math.min(topK, 2 ** 31 - 1)),
    [`${SAMPLING}top_p`]: f32(topP),
    [`${SAMPLING}min_p`]: f32(minP),
    [`${SAMPLING}penalty_repeat`]: f32(repetitionPenalty),
    [SUPPRESSED]: suppressed.length > 0 ? Int32Array.from(suppressed) : undefined,
  };
}

/** Files turn a setting off with any value past its end, such as a `top_k` of -1, so it is clamped. */
function numberIn(config: Config, key: string, least: number, most = Number.POSITIVE_INFINITY): number | undefined {
  const value = config.get(key);
  if (value === undefined) return undefined;
  if (Number.isFinite(value)) return Math.min(Math.max(Number(value), least), most);
  throw malformed(config, key, "a number");
}

function countIn(config: Config, key: string): number | undefined {
  const value = numberIn(config, key, 0, Number.MAX_SAFE_INTEGER);
  if (value === undefined || Number.isInteger(value)) return value;
  throw malformed(config, key, "a whole number");
}

/** One item may stand for a list of it. */
function listIn<Item>(config: Config, key: string, kind: string, isValid: (item: unknown) => boolean): Item[] {
  const value = config.get(key) ?? [];
  const items = ArrayBuffer.isView(value) ? Array.from(value as Int32Array) : [value].flat();
  if (items.every(isValid)) return items as Item[];
  throw malformed(config, key, `a list of ${kind}`);
}

function malformed(config: Config, key: string, kind: string): GgmlError {
  return new GgmlError("FORMAT", `"${key}" in ${config.label} must be ${kind}, not ${show(config.get(key))}`);
}

function firstInUse(config: Config, settings: Readonly<Record<string, unknown>>): string | undefined {
  const key = Object.keys(settings).find((each) => config.has(each) && config.get(each) !== settings[each]);
  return key && `${config.label} has ${show(config.get(key))} for "${key}"`;
}

// The tokens that end generation though no setting names them. llama.cpp knows them by their spelling, and so do we.

/** These are control tokens whatever type a GGUF file gives them, since older converters gave them others. */
export const END_OF_TURN_TOKENS: ReadonlySet<string> = new Set([
  "<|endoftext|>",
  "<|end_of_text|>",
  "<|im_end|>",
  "<|eot_id|>",
  "<|eom_id|>",
  "<|end|>",
  "<end_of_turn>",
]);

const ENDS = [
  ...END_OF_TURN_TOKENS,
  ...["</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "<turn|>", "<end_of_utterance>", "[e~["],
  ...["<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<|ifm|im_end|>"],
  "<｜end▁of▁sentence｜>",
];

/** Fill-in-the-middle tokens that end a file, by GGUF's name for their role. One token has each role. */
const FIM_ENDS = {
  fim_pad: ["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
  fim_rep: ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
  fim_sep: ["<|file_sep|>", "<|plamo:file_separator|>"],
};

/** @param declared The token that a file names for a role, which then needs no guess. */
export function endOfGenerationIds(
  idOf: (spelling: string) => number | undefined,
  declared: (role: string) => number | undefined = (): undefined => undefined,
): number[] {
  const has = (...spellings: string[]): boolean => spellings.some((spelling) => idOf(spelling) !== undefined);
  // In the harmony format, a turn has several messages, and <|end|> closes only one of them.
  const isHarmony = has("<|call|>", "<|calls|>") && has("<|return|>", "<|flush|>");
  // Models with these tokens have </s> as an HTML tag.
  const hasHtml = has("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="');
  const ends = ENDS.filter((spelling) => !(isHarmony && spelling === "<|end|>") && !(hasHtml && spelling === "</s>"));
  const fim = Object.entries(FIM_ENDS).map(
    ([role, spellings]) => declared(role) ?? spellings.map(idOf).find((id) => id !== undefined),
  );
  return [...ends.map(idOf), ...fim].filter((id) => id !== undefined);
}
