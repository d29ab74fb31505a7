// A model's generation defaults, from generation_config.json or GGUF metadata, and its end-of-generation (EOG) tokens.
import { show } from "../../base/values.js";
import { type GgufInput, ggufValue } from "../gguf/metadata.js";
import { isExtent } from "../tensors/lazy-tensor.js";
import type { Config } from "./config.js";

/** A bias on the logit of a sequence's last token, applied when the text so far ends with the tokens before it. */
type SequenceBias = readonly [tokens: readonly number[], bias: number];

/** A setting that the files omit is undefined, or empty. */
export interface GenerationDefaults {
  readonly temperature?: number;
  readonly topK?: number;
  readonly topP?: number;
  readonly minP?: number;
  readonly repetitionPenalty?: number;
  /** How many of the latest tokens the repetition penalty covers. Undefined means all. */
  readonly penaltyWindow?: number;
  readonly maxTokens?: number;
  readonly stop?: readonly string[];
  readonly suppressed?: readonly number[];
  readonly suppressedFirst?: readonly number[];
  /** The token that must follow a one-token prompt (`forced_bos_token_id`). */
  readonly forcedFirst?: number;
  readonly badWords?: readonly (readonly number[])[];
  readonly biases?: readonly SequenceBias[];
  readonly noRepeatNgramSize?: number;
  /** End tokens are suppressed until the output has `minTokens`, or the prompt and output have `minLength`. */
  readonly minTokens?: number;
  readonly minLength?: number;
  /** Describes a setting that asks for a decoding method that is not implemented. */
  readonly unsupported?: string;
}

const SAMPLING = "general.sampling.";
const SUPPRESS_TOKENS_KEY = "tokenizer.ggml.suppress_tokens";

/** Each key maps to the value that disables it. */
const UNSUPPORTED_SEARCHES = {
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
const UNSUPPORTED_FILTERS = { typical_p: 1, epsilon_cutoff: 0, eta_cutoff: 0, top_h: undefined };
const UNSUPPORTED_GGUF_FILTERS = { [`${SAMPLING}mirostat`]: 0, [`${SAMPLING}xtc_probability`]: 0 };

const isSequence = (value: unknown): boolean => Array.isArray(value) && value.length > 0 && value.every(isExtent);
const isBias = (value: unknown): boolean => Array.isArray(value) && isSequence(value[0]) && Number.isFinite(value[1]);
const isStop = (value: unknown): boolean => typeof value === "string" && value !== "";

/** These are control tokens whatever type a GGUF file gives them, since older converters mislabelled them. */
export const END_OF_TURN_TOKENS: ReadonlySet<string> = new Set([
  "<|endoftext|>",
  "<|end_of_text|>",
  "<|im_end|>",
  "<|eot_id|>",
  "<|eom_id|>",
  "<|end|>",
  "<end_of_turn>",
]);

/** Some models, such as DeepSeek's, do not flag tokens such as <|User|> or <|fim_prefix|> as special. */
export const looksLikeControl = (piece: string): boolean => /^<[|｜].*[|｜]>$/.test(piece);

/** llama.cpp's converter makes these of Gemma 4 user-defined tokens, so that its chat parser sees them. */
export const GEMMA_MARKERS = [
  "<|channel>",
  "<channel|>",
  "<|tool_call>",
  "<tool_call|>",
  "<|tool_response>",
  "<tool_response|>",
  '<|"|>',
];
const HARMONY_MARKERS = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"];

/** In the harmony format of gpt-oss, a turn has several messages, and <|end|> closes only one of them. */
const isHarmony = (has: (piece: string) => boolean): boolean =>
  ["<|call|>", "<|calls|>"].some(has) && ["<|return|>", "<|flush|>"].some(has);

/** The control tokens that set reasoning and tool calls apart within a reply, which could not be read without them. */
export function markerTokens(has: (piece: string) => boolean): string[] {
  return [...GEMMA_MARKERS, "[THINK]", "[/THINK]", ...(isHarmony(has) ? HARMONY_MARKERS : [])].filter(has);
}

const EOG_TOKENS = [
  ...END_OF_TURN_TOKENS,
  ...["</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "<turn|>", "<end_of_utterance>", "[e~["],
  ...["<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<|ifm|im_end|>"],
  "<｜end▁of▁sentence｜>",
];

/** Fill-in-the-middle (FIM) tokens that end a file, by GGUF's name for their role. Each role has one token. */
const FIM_EOG_TOKENS = {
  fim_pad: ["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
  fim_rep: ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
  fim_sep: ["<|file_sep|>", "<|plamo:file_separator|>"],
};

/**
 * `max_length`, `forced_eos_token_id` and `max_time` are not read. They set a budget, which here is the caller's
 * `maxTokens` and context, and old files hold transformers' own default of 20 tokens.
 */
export function defaultsFromJson(config: Config): GenerationDefaults {
  // If do_sample is absent, the file's temperature still applies, as it does in llama.cpp's converter.
  const isGreedy = !config.flag("do_sample", true);
  const count = (key: string): number | undefined => countIn(config, key);
  const ids = (key: string): number[] => listIn(config, key, "token ids", isExtent);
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
    unsupported: firstEnabled(config, { ...UNSUPPORTED_SEARCHES, ...(!isGreedy && UNSUPPORTED_FILTERS) }),
  };
}

/** `general.sampling.sequence` is not read: the filters always run in transformers' order. */
export function defaultsFromGguf(metadata: Config): GenerationDefaults {
  // Round each f32 to the short decimal that was meant, so that a folder and its GGUF file sample identically.
  const number = (key: string, max?: number): number | undefined => {
    const value = numberIn(metadata, SAMPLING + key, 0, max);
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
    suppressed: listIn<number>(metadata, SUPPRESS_TOKENS_KEY, "token ids", Number.isInteger).filter(isExtent),
    unsupported: temperature === 0 ? undefined : firstEnabled(metadata, UNSUPPORTED_GGUF_FILTERS),
  };
}

/** Converts a folder's defaults to GGUF metadata, and warns of any that GGUF has no key for. */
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
    [SUPPRESS_TOKENS_KEY]: suppressed.length > 0 ? Int32Array.from(suppressed) : undefined,
  };
}

/**
 * Finds the EOG tokens by their text. The lists, and the two exceptions to them, come from llama.cpp.
 * @param declared The token that the file declares for a FIM role, which takes precedence over the lists.
 */
export function endOfGenerationIds(
  idOf: (token: string) => number | undefined,
  declared: (role: string) => number | undefined = (): undefined => undefined,
): number[] {
  const has = (token: string): boolean => idOf(token) !== undefined;
  // Models with these tokens have </s> as an HTML tag. llama.cpp overlooks Gemma 3, which has the first.
  const hasHtml = ["<start_of_turn>", "<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'].some(has);
  const ends = EOG_TOKENS.filter((token) => !(token === "<|end|>" && isHarmony(has)) && !(hasHtml && token === "</s>"));
  const fim = Object.entries(FIM_EOG_TOKENS).map(
    ([role, tokens]) => declared(role) ?? tokens.map(idOf).find((id) => id !== undefined),
  );
  return [...ends.map(idOf), ...fim].filter((id) => id !== undefined);
}

/** Clamps the value, since files disable a setting with any value out of range, such as a `top_k` of -1. */
function numberIn(config: Config, key: string, min: number, max = Number.POSITIVE_INFINITY): number | undefined {
  if (!config.has(key)) return undefined;
  return Math.min(Math.max(config.read<number>(key, undefined, "a number", Number.isFinite), min), max);
}

function countIn(config: Config, key: string): number | undefined {
  const value = numberIn(config, key, 0, Number.MAX_SAFE_INTEGER);
  if (value !== undefined) config.read(key, undefined, "a whole number", () => Number.isInteger(value));
  return value;
}

/** Accepts a single item as a list of one. */
function listIn<Item>(config: Config, key: string, kind: string, isValid: (item: unknown) => boolean): Item[] {
  const itemsOf = (value: unknown): unknown[] =>
    ArrayBuffer.isView(value) ? Array.from(value as Int32Array) : [value].flat();
  return itemsOf(config.read(key, [], `a list of ${kind}`, (value) => itemsOf(value).every(isValid))) as Item[];
}

function firstEnabled(config: Config, settings: Readonly<Record<string, unknown>>): string | undefined {
  const key = Object.keys(settings).find((each) => config.has(each) && config.get(each) !== settings[each]);
  return key && `${config.label} has ${show(config.get(key))} for "${key}"`;
}
