// Whisper's settings beyond its network: the feature extractor's, the control tokens, and the defaults for decoding.
// Older checkpoints' generation_config.json lacks most of these, so the tokenizer and config.json stand in for it.
import { show } from "../../base/values.js";
import type { Config } from "../../formats/transformers/config.js";
import { defaultsFromJson, type GenerationDefaults } from "../../formats/transformers/generation.js";
import { GgmlError } from "../../index.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import type { MelSettings } from "./mel.js";
import type { SpeechSeq2SeqNetwork } from "./network.js";
import type { AttentionHead } from "./seq2seq.js";

export type Task = "transcribe" | "translate";
export const TASKS: readonly Task[] = ["transcribe", "translate"];

export interface WhisperFiles {
  readonly preprocessor: Config;
  /** generation_config.json, or config.json where there is none. */
  readonly generation: Config;
  /** config.json */
  readonly model: Config;
  readonly tokenizer: Tokenizer;
}

/** Text has the ids below `end`, and timestamps those from `firstTimestamp` on. */
export interface ControlTokens {
  readonly end: number;
  readonly start: number;
  /** Opens the text that a window follows on from. */
  readonly previous: number;
  readonly noSpeech: number;
  readonly noTimestamps: number;
  readonly firstTimestamp: number;
  /** By code. Both maps are empty for an English-only model. */
  readonly languages: ReadonlyMap<string, number>;
  readonly tasks: ReadonlyMap<Task, number>;
}

export interface WhisperSettings {
  readonly mel: MelSettings;
  readonly tokens: ControlTokens;
  readonly rules: GenerationDefaults;
  /** The latest that a window's first timestamp can be, in audio positions. */
  readonly maxInitialTimestamp: number;
  readonly alignmentHeads: readonly AttentionHead[];
  readonly medianFilterWidth: number;
  readonly language: string | undefined;
  readonly task: Task;
  /** Whether even a recording that fits one window is decoded with timestamps. */
  readonly usesTimestamps: boolean;
  readonly conditionOnPreviousText: boolean;
  /** transformers' compression ratio is that of the token ids, and its threshold is on that scale. */
  readonly tokenCompressionThreshold: number | undefined;
  readonly logProbThreshold: number;
  readonly noSpeechThreshold: number;
}

/** Each code, with the names that transformers takes for it. */
const LANGUAGE_NAMES = new Map(
  `
  af:afrikaans, am:amharic, ar:arabic, as:assamese, az:azerbaijani, ba:bashkir, be:belarusian, bg:bulgarian,
  bn:bengali, bo:tibetan, br:breton, bs:bosnian, ca:catalan/valencian, cs:czech, cy:welsh, da:danish, de:german,
  el:greek, en:english, es:spanish/castilian, et:estonian, eu:basque, fa:persian, fi:finnish, fo:faroese, fr:french,
  gl:galician, gu:gujarati, ha:hausa, haw:hawaiian, he:hebrew, hi:hindi, hr:croatian, ht:haitian creole/haitian,
  hu:hungarian, hy:armenian, id:indonesian, is:icelandic, it:italian, ja:japanese, jw:javanese, ka:georgian,
  kk:kazakh, km:khmer, kn:kannada, ko:korean, la:latin, lb:luxembourgish/letzeburgesch, ln:lingala, lo:lao,
  lt:lithuanian, lv:latvian, mg:malagasy, mi:maori, mk:macedonian, ml:malayalam, mn:mongolian, mr:marathi, ms:malay,
  mt:maltese, my:myanmar/burmese, ne:nepali, nl:dutch/flemish, nn:nynorsk, no:norwegian, oc:occitan,
  pa:punjabi/panjabi, pl:polish, ps:pashto/pushto, pt:portuguese, ro:romanian/moldavian/moldovan, ru:russian,
  sa:sanskrit, sd:sindhi, si:sinhala/sinhalese, sk:slovak, sl:slovenian, sn:shona, so:somali, sq:albanian,
  sr:serbian, su:sundanese, sv:swedish, sw:swahili, ta:tamil, te:telugu, tg:tajik, th:thai, tk:turkmen, tl:tagalog,
  tr:turkish, tt:tatar, uk:ukrainian, ur:urdu, uz:uzbek, vi:vietnamese, yi:yiddish, yo:yoruba, yue:cantonese,
  zh:chinese/mandarin`
    .split(",")
    .map((entry) => entry.trim().split(":"))
    .map(([code, names]) => [code, names.split("/")]),
);

/** The code for a code, a token such as `<|de|>`, or an English name. */
export function languageCode(language: string): string {
  const name = language.toLowerCase().replace(/^<\|(.*)\|>$/, "$1");
  return [...LANGUAGE_NAMES].find(([, names]) => names.includes(name))?.[0] ?? name;
}

/** An English-only model has one token fewer. */
const MULTILINGUAL_VOCABULARY = 51_865;
/** Far above any real model's. They bound the work that a config can ask for. */
const [MAX_FILTER_WIDTH, MAX_FFT_LENGTH] = [255, 8192];

export function whisperSettings(files: WhisperFiles, network: SpeechSeq2SeqNetwork): WhisperSettings {
  const { generation, model } = files;
  const tokens = controlTokens(files, network.vocabularySize);
  const medianFilterWidth = model.count("median_filter_width", 7);
  const isUsable = medianFilterWidth % 2 === 1 && medianFilterWidth <= MAX_FILTER_WIDTH;
  model.check(isUsable, `median_filter_width must be odd, and at most ${MAX_FILTER_WIDTH}`);
  const optional = (key: string): number | undefined => (generation.has(key) ? generation.number(key) : undefined);
  return {
    mel: melSettings(files.preprocessor, network),
    tokens,
    rules: defaultsFromJson(generation),
    maxInitialTimestamp: Math.floor(optional("max_initial_timestamp_index") ?? network.vocabularySize),
    alignmentHeads: alignmentHeads(generation, network),
    medianFilterWidth,
    ...languageAndTask(files, tokens),
    usesTimestamps: generation.flag("return_timestamps", false),
    conditionOnPreviousText: generation.flag("condition_on_prev_tokens", false),
    tokenCompressionThreshold: optional("compression_ratio_threshold"),
    logProbThreshold: generation.read("logprob_threshold", -1, "a number", Number.isFinite),
    noSpeechThreshold: optional("no_speech_threshold") ?? 0.6,
  };
}

function melSettings(config: Config, { featureShape: [melBins, frames] }: SpeechSeq2SeqNetwork): MelSettings {
  for (const key of ["padding_value", "dither"]) config.choice(key, [0], 0);
  config.choice("padding_side", ["right"], "right");
  const sampleRate = config.count("sampling_rate", 16_000);
  const [fftLength, hopLength] = [config.count("n_fft", 400), config.count("hop_length", 160)];
  config.check(config.count("feature_size", 80) === melBins, `feature_size must be the model's ${melBins} mel bins`);
  config.check(
    config.number("chunk_length", 30) * sampleRate === frames * hopLength,
    `chunk_length seconds at sampling_rate must be the model's ${frames} frames of hop_length`,
  );
  config.check(
    fftLength % 2 === 0 && hopLength <= fftLength && fftLength <= Math.min(MAX_FFT_LENGTH, frames * hopLength),
    `n_fft must be even, from hop_length to ${MAX_FFT_LENGTH}, and within a window`,
  );
  return { sampleRate, melBins, fftLength, hopLength };
}

function controlTokens({ generation, model, tokenizer }: WhisperFiles, vocabularySize: number): ControlTokens {
  function idOf(config: Config, key: string, piece: string): number {
    const id = config.tokens(key)[0] ?? tokenizer.controlToken(piece);
    if (id === undefined) throw new GgmlError("FORMAT", `${config.label} lacks "${key}", and the tokenizer ${piece}`);
    config.check(id < vocabularySize, `${key} is ${id}, but the model has ${vocabularySize} tokens`);
    return id;
  }
  const end = idOf(generation, "eos_token_id", "<|endoftext|>");
  const noTimestamps = idOf(generation, "no_timestamps_token_id", "<|notimestamps|>");
  generation.check(
    end < noTimestamps && noTimestamps + 1 < vocabularySize,
    "no_timestamps_token_id must come after eos_token_id, and before the timestamps",
  );
  const [listed, taskIds] = [generation.section("lang_to_id"), generation.section("task_to_id")];
  const known = [...LANGUAGE_NAMES.keys()].map((code) => `<|${code}|>`);
  const pieces = listed.keys().length > 0 ? listed.keys() : known.filter((piece) => tokenizer.controlToken(piece));
  const isMultilingual = generation.flag(
    "is_multilingual",
    listed.keys().length > 0 || vocabularySize >= MULTILINGUAL_VOCABULARY,
  );
  generation.check(!isMultilingual || pieces.length > 0, "a multilingual model needs lang_to_id");
  return {
    end,
    start: idOf(
      generation.has("decoder_start_token_id") ? generation : model,
      "decoder_start_token_id",
      "<|startoftranscript|>",
    ),
    previous: idOf(generation, "prev_sot_token_id", "<|startofprev|>"),
    noSpeech: noTimestamps - 1,
    noTimestamps,
    firstTimestamp: noTimestamps + 1,
    languages: new Map(isMultilingual ? pieces.map((piece) => [languageCode(piece), idOf(listed, piece, piece)]) : []),
    tasks: new Map(isMultilingual ? TASKS.map((task) => [task, idOf(taskIds, task, `<|${task}|>`)]) : []),
  };
}

const isListOfPairs = (list: unknown, isValid: (first: unknown, second: unknown) => boolean): boolean =>
  Array.isArray(list) && list.every((pair) => Array.isArray(pair) && pair.length === 2 && isValid(pair[0], pair[1]));

/** A fine-tuned model often fixes these: by name, or in older files as the tokens that are forced at the start. */
function languageAndTask(
  { generation, model }: WhisperFiles,
  { languages, tasks, noTimestamps }: ControlTokens,
): Pick<WhisperSettings, "language" | "task"> {
  if (languages.size === 0) return { language: "en", task: "transcribe" };
  if (generation.has("language") || generation.has("task")) {
    const language = generation.has("language") ? languageCode(generation.text("language")) : undefined;
    generation.check(language === undefined || languages.has(language), `the language ${show(language)} has no token`);
    return { language, task: generation.choice("task", TASKS, "transcribe") };
  }
  const key = "forced_decoder_ids";
  const config = generation.has(key) ? generation : model;
  const forced = config
    .read<[number, number | null][]>(key, [], "pairs of a position and a token id", (list) =>
      isListOfPairs(list, (position, id) => Number.isInteger(position) && (id === null || Number.isInteger(id))),
    )
    .flatMap(([, id]) => id ?? []);
  const other = forced.find((id) => ![...languages.values(), ...tasks.values(), noTimestamps].includes(id));
  if (other !== undefined) {
    const rule = "only a language, a task and <|notimestamps|> can be forced";
    throw new GgmlError("UNSUPPORTED", `${config.label} has the token ${other} in "${key}", but ${rule}`);
  }
  const chosen = <Name>(ids: ReadonlyMap<Name, number>): Name | undefined =>
    [...ids].find(([, id]) => forced.includes(id))?.[0];
  return { language: chosen(languages), task: chosen(tasks) ?? "transcribe" };
}

/** Where the files name none, they are all the heads of the later half of the layers, as in OpenAI's code. */
function alignmentHeads(generation: Config, { cache: { layers, heads } }: SpeechSeq2SeqNetwork): AttentionHead[] {
  const all = Array.from({ length: layers * heads }, (_, i): AttentionHead => [Math.floor(i / heads), i % heads]);
  const later = all.filter(([layer]) => layer >= layers >> 1);
  const isIndex = (value: unknown): boolean => Number.isInteger(value) && Number(value) >= 0;
  const listed = generation.read<AttentionHead[]>("alignment_heads", [], "pairs of a layer and a head", (list) =>
    isListOfPairs(list, (layer, head) => isIndex(layer) && isIndex(head)),
  );
  return listed.length > 0 ? listed : later;
}
