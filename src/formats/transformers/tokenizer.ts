// Resolves a folder's tokenizer files into one definition, as transformers' AutoTokenizer does. Loading and converting
// both start from that definition, so a folder and its GGUF file agree.
//
// Ignored, since they change no id: padding and its side, and clean_up_tokenization_spaces. BPE dropout is only for
// training, and the length limit is the model's own.
// transformers itself ignores do_basic_tokenize, never_split, remove_space, keep_accents and sp_model_kwargs.
import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import { Config, objectIn } from "./config.js";
import { readInBatches } from "./json-batches.js";
import type { PieceTable } from "./pieces.js";
import { parseSentencePiece, type SentencePieceModel, TOKEN_TYPES } from "./sentencepiece.js";
import { fromTekken } from "./tekken.js";
import {
  type AddedToken,
  addedToken,
  bertPair,
  type JsonObject,
  parseDefinition,
  repeatedPair,
  robertaPair,
  type TokenizerDefinition,
  trimEnd,
} from "./tokenizer-json.js";

export interface TokenizerFolder {
  has(name: string): Promise<boolean>;
  text(name: string): Promise<string>;
  json(name: string): Promise<unknown>;
  bytes(name: string): Promise<Uint8Array>;
}

export interface FolderTokenizer extends TokenizerDefinition {
  /** The text of `bos_token` and the other named special tokens. */
  readonly named: ReadonlyMap<string, string>;
  /** The content of tokenizer_config.json. */
  readonly settings: JsonObject;
  /** The SentencePiece model that the definition came from, in a folder without tokenizer.json. */
  readonly sentencePiece: SentencePieceModel | undefined;
}

type ClassName = keyof typeof CLASSES;

/** added_tokens.json has no flags, so its tokens are normalised unless they turn out to be special. */
type ListedToken = AddedToken & { readonly isBare?: boolean };

export const VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"];

const TOKENIZER_CONFIG = "tokenizer_config.json";
const SPECIAL_TOKEN_KEYS = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].map((role) => `${role}_token`);
const END_OF_TEXT = "<|endoftext|>";
const BERT_TOKENS = { unk: "[UNK]", sep: "[SEP]", pad: "[PAD]", cls: "[CLS]", mask: "[MASK]" };
const QWEN_TOKENS = { eos: END_OF_TEXT, unk: END_OF_TEXT, pad: END_OF_TEXT };
const ROBERTA_TOKENS = { bos: "<s>", eos: "</s>", unk: "<unk>", sep: "</s>", pad: "<pad>", cls: "<s>", mask: "<mask>" };

/** transformers' tokenizer classes whose settings we apply, with the special tokens that each has by default. */
const CLASSES = {
  Bert: BERT_TOKENS,
  MPNet: { ...ROBERTA_TOKENS, unk: "[UNK]" },
  GPT2: { bos: END_OF_TEXT, eos: END_OF_TEXT, unk: END_OF_TEXT },
  GPTNeoX: { bos: END_OF_TEXT, eos: END_OF_TEXT, unk: END_OF_TEXT, pad: "<|padding|>" },
  Whisper: { bos: END_OF_TEXT, eos: END_OF_TEXT, unk: END_OF_TEXT },
  Qwen3_5: QWEN_TOKENS,
  Qwen2: QWEN_TOKENS,
  Llama: { bos: "<s>", eos: "</s>", unk: "<unk>" },
  Roberta: ROBERTA_TOKENS,
  XLMRoberta: ROBERTA_TOKENS,
  T5: { eos: "</s>", unk: "<unk>", pad: "<pad>" },
} as const;

/** The other names of each class: as `tokenizer_class` without "Tokenizer" or "TokenizerFast", or as `model_type`. */
const ALIASES: Readonly<Record<ClassName, readonly string[]>> = {
  Bert: ["DistilBert", "Electra", "bert", "distilbert", "electra", "nomic_bert"],
  MPNet: ["mpnet"],
  GPT2: ["gpt2"],
  GPTNeoX: ["gpt_neox"],
  Whisper: ["whisper"],
  Qwen2: ["qwen2", "qwen3", "qwen3_moe"],
  Qwen3_5: ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
  Llama: [],
  Roberta: ["Bart", "roberta", "bart"],
  XLMRoberta: ["xlm-roberta"],
  T5: ["t5"],
};
const GENERIC_CLASSES = ["", "PreTrained", "TokenizersBackend", "MistralCommonBackend"];
/** transformers overrules the `tokenizer_class` of these model types, whose published files name a wrong one. */
const GENERIC_MODEL_TYPES = ["mistral", "mixtral", "mistral3", "ministral3", "phi3", "modernbert", "granitemoehybrid"];
const OVERRULED_MODEL_TYPES = [...GENERIC_MODEL_TYPES, "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"];

const classNamed = (name: string): ClassName | undefined =>
  (Object.keys(ALIASES) as ClassName[]).find((each) => each === name || ALIASES[each].includes(name));

export const QWEN_SPLIT_PATTERNS = {
  Qwen2: String.raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`,
  Qwen3_5: String.raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`,
};

const replace = (pattern: JsonObject, content: string): JsonObject => ({ type: "Replace", pattern, content });
const isolate = (pattern: string): JsonObject => ({ type: "Split", pattern: { Regex: pattern }, behavior: "Isolated" });
const metaspace = (prepend_scheme: string, split: boolean): JsonObject => ({
  type: "Metaspace",
  replacement: "▁",
  prepend_scheme,
  split,
});
const sentencePieceDecoders = (stripsSpace: boolean): JsonObject[] => [
  replace({ String: "▁" }, " "),
  { type: "ByteFallback" },
  { type: "Fuse" },
  ...(stripsSpace ? [{ type: "Strip", content: " ", start: 1, stop: 0 }] : []),
];

/** A folder on the web cannot be listed, so these known names are tried. */
const ADDITIONAL_TEMPLATES = ["tool_use", "rag"];

/** Undefined for a folder that has none of `VOCABULARY_FILES`. */
export async function resolveTokenizer(folder: TokenizerFolder): Promise<FolderTokenizer | undefined> {
  let file: string | undefined;
  for (const name of VOCABULARY_FILES) file ??= (await folder.has(name)) ? name : undefined;
  if (file === undefined) return undefined;
  const optional = async (name: string): Promise<JsonObject> =>
    (await folder.has(name)) ? objectIn(name, await folder.json(name)) : {};
  const settings = { ...(await optional(TOKENIZER_CONFIG)) };
  // A multimodal model's template may be saved only for its processor.
  if (settings.processor_class) settings.chat_template ??= (await optional("chat_template.json")).chat_template;
  const model = new Config("config.json", await optional("config.json"));
  const config = new Config(TOKENIZER_CONFIG, settings);
  const className = config.text("tokenizer_class", model.text("tokenizer_class", ""));
  const modelType = model.text("model_type", "");
  const stem = OVERRULED_MODEL_TYPES.includes(modelType) ? "" : className.replace(/Tokenizer(Fast)?$/, "");
  const namedClass = classNamed(stem || modelType);

  const hasJson = file === "tokenizer.json";
  if (!hasJson && !namedClass && !GENERIC_CLASSES.includes(stem)) {
    const reason = `the tokenizer_class ${show(className)} is supported only with a tokenizer.json`;
    throw new GgmlError("UNSUPPORTED", `${reason}; save the tokenizer with transformers, which writes one`);
  }
  let sentencePiece: SentencePieceModel | undefined;
  if (file === "tokenizer.model") {
    const bytes = await folder.bytes(file);
    sentencePiece = parseSentencePiece(bytes, { label: file, size: bytes.length });
  }
  const base = sentencePiece
    ? await parseDefinition(file, fromSentencePiece(sentencePiece, namedClass, config))
    : await readDefinition(folder, file, namedClass);
  // Each class expects one model type, such as BPE. A file of another type is used unchanged.
  const matchesModel = (name: ClassName): boolean => {
    if (name === "Bert" || name === "MPNet") return base.type === "WordPiece";
    if (name === "XLMRoberta" || name === "T5") return base.type === "Unigram";
    return base.type === "BPE" && base.preTokenizers.some(({ type }) => type === "ByteLevel") === (name !== "Llama");
  };
  const defaultClass = ({ "vocab.txt": "Bert", "vocab.json": "GPT2" } as Record<string, ClassName | undefined>)[file];
  const appliedClass = namedClass && matchesModel(namedClass) ? namedClass : defaultClass;

  // The two legacy files are read only if tokenizer_config.json does not list the added tokens itself.
  const isLegacy = !config.has("added_tokens_decoder");
  const tokenMap = isLegacy ? await optional("special_tokens_map.json") : {};
  const isTekken = file === "tekken.json";
  const defaults = Object.entries(
    appliedClass ? CLASSES[appliedClass] : sentencePiece || isTekken ? CLASSES.Llama : {},
  );
  const listed = isLegacy ? legacyTokens(await optional("added_tokens.json")) : decoderTokens(config);
  const known = new Set([...base.added, ...listed].map(({ content }) => content));
  const roles = {
    ...Object.fromEntries(
      defaults.filter(([, text]) => base.ids.has(text) || known.has(text)).map(([key, text]) => [`${key}_token`, text]),
    ),
    ...settings,
    ...tokenMap,
  };
  const { named, specials } = specialTokens(roles);
  const added = mergeAddedTokens(base.ids, isLegacy ? [listed, base.added] : [base.added, listed], specials);

  const idsOfText = (text?: string): number[] => added.filter(({ content }) => content === text).map(({ id }) => id);
  const idOf = (role: string): number[] => idsOfText(named.get(role));
  const definition = { ...base, ...(appliedClass && classSettings(appliedClass, base, config, named)), added };
  const frame = (opening: number[], closing: number[], pairOf: typeof repeatedPair): void => {
    Object.assign(definition, { opening, closing, pair: pairOf(opening, closing) });
  };
  if (appliedClass === "Bert") frame(idOf("cls_token"), idOf("sep_token"), bertPair);
  else if (appliedClass === "Roberta" || appliedClass === "XLMRoberta" || appliedClass === "MPNet") {
    frame(idOf("cls_token"), idOf("sep_token"), robertaPair);
  } else if (appliedClass === "T5") frame([], idOf("eos_token"), (opening, closing) => bertPair(opening, closing, 0));
  else if (appliedClass === "Whisper" && !hasJson) {
    const opening = ["<|startoftranscript|>", "<|notimestamps|>"].flatMap(idsOfText);
    frame(opening, idOf("eos_token"), repeatedPair);
  } else if (!hasJson || appliedClass === "GPTNeoX") {
    // With a tokenizer.json, transformers ignores these two flags, and the post-processor decides.
    const [bos, eos] = ["bos", "eos"].map((role) =>
      !hasJson && config.flag(`add_${role}_token`, isTekken && role === "bos") ? idOf(`${role}_token`) : [],
    );
    frame(bos, eos, repeatedPair);
  }
  const side = config.choice("truncation_side", ["right", "left"], base.truncatesLeft ? "left" : "right");
  const splitsSpecial = config.flag("split_special_tokens", false);
  return { ...definition, truncatesLeft: side === "left", splitsSpecial, named, settings, sentencePiece };
}

/**
 * The chat templates that transformers saved as files, by name. They replace any in tokenizer_config.json.
 * @param read Gives a file's text, or undefined if there is no such file.
 */
export async function readTemplateFiles(
  read: (name: string) => Promise<string | undefined>,
): Promise<Map<string, string> | undefined> {
  const main = await read("chat_template.jinja");
  if (main === undefined) return undefined;
  const templates = new Map([["default", main]]);
  for (const name of ADDITIONAL_TEMPLATES) {
    const text = await read(`additional_chat_templates/${name}.jinja`);
    if (text !== undefined) templates.set(name, text);
  }
  return templates;
}

/**
 * The settings in tokenizer_config.json with which a class overrides tokenizer.json. A byte-level vocabulary keeps the
 * file's pre-tokenizer, which the model was trained with, though transformers 5 substitutes the class's own.
 */
function classSettings(
  name: ClassName,
  base: TokenizerDefinition,
  config: Config,
  named: ReadonlyMap<string, string>,
): Partial<TokenizerDefinition> {
  if (name === "Bert" || name === "MPNet") {
    const lowercase = config.flag("do_lower_case", true);
    const handle_chinese_chars = config.flag("tokenize_chinese_chars", true);
    const strip_accents = config.flag("strip_accents", lowercase);
    const unk_token = named.get("unk_token") ?? base.model.unk_token;
    return {
      model: { ...base.model, unk_token, continuing_subword_prefix: "##", max_input_chars_per_word: 100 },
      normalizers: [{ type: "BertNormalizer", clean_text: true, handle_chinese_chars, strip_accents, lowercase }],
      preTokenizers: [{ type: "BertPreTokenizer" }],
      trimming: name === "MPNet" ? "spaces" : "none",
    };
  }
  const addsSpace = name === "T5" || config.flag("add_prefix_space", name === "Llama" || name === "XLMRoberta");
  if (name === "Llama") {
    const scheme = addsSpace ? (config.flag("legacy", false) ? "always" : "first") : "never";
    return { normalizers: [], preTokenizers: [metaspace(scheme, false)], decoders: sentencePieceDecoders(addsSpace) };
  }
  if (name === "XLMRoberta" || name === "T5") {
    return {
      normalizers: base.normalizers.filter(({ type }) => type === "Precompiled"),
      preTokenizers: [{ type: "WhitespaceSplit" }, metaspace(addsSpace ? "always" : "never", true)],
    };
  }
  const withSpace = (step: JsonObject): JsonObject =>
    step.type === "ByteLevel" ? { ...step, add_prefix_space: addsSpace } : step;
  const preTokenizers = base.preTokenizers.map(withSpace);
  if (name === "GPTNeoX") return { preTokenizers, normalizers: [{ type: "NFC" }] };
  if (name !== "Roberta") return { preTokenizers };
  const trimming = addsSpace ? "but for a prefix space" : "spaces";
  return { preTokenizers, trimming: config.flag("trim_offsets", true) ? trimming : "none" };
}

async function readDefinition(
  folder: TokenizerFolder,
  file: string,
  namedClass: ClassName | undefined,
): Promise<TokenizerDefinition> {
  if (file.startsWith("vocab.")) return parseDefinition(file, await fromLegacyFiles(folder, file, namedClass));
  const read = async (json: unknown): Promise<TokenizerDefinition> =>
    parseDefinition(file, file === "tekken.json" ? await fromTekken(json) : json);
  return readInBatches(await folder.bytes(file), () => folder.json(file), read);
}

/** The equivalent tokenizer.json. These files leave the pipeline to the class. */
async function fromLegacyFiles(
  folder: TokenizerFolder,
  file: string,
  namedClass: ClassName | undefined,
): Promise<unknown> {
  const linesOf = async (name: string): Promise<string[]> => {
    const text = trimEnd(await folder.text(name));
    if (text === "") throw new GgmlError("FORMAT", `the model's ${name} is empty; download the model again`);
    return text.split(/\r\n?|\n/).map(trimEnd);
  };
  if (file === "vocab.txt") {
    const vocab = Object.fromEntries((await linesOf(file)).map((line, id) => [line, id]));
    const decoder = { type: "WordPiece", prefix: "##", cleanup: true };
    return { model: { type: "WordPiece", vocab, unk_token: "[UNK]" }, decoder };
  }
  if (!(await folder.has("merges.txt"))) {
    throw new GgmlError("NOT_FOUND", "the model has vocab.json, but not the merges.txt that goes with it");
  }
  const merges = (await linesOf("merges.txt")).filter((line) => line && !line.startsWith("#version"));
  const isQwen = namedClass === "Qwen2" || namedClass === "Qwen3_5";
  const bytes = { type: "ByteLevel", add_prefix_space: false, use_regex: !isQwen };
  return {
    model: { type: "BPE", vocab: await folder.json(file), merges },
    normalizer: isQwen || namedClass === "GPTNeoX" ? { type: "NFC" } : null,
    pre_tokenizer: {
      type: "Sequence",
      pretokenizers: isQwen ? [isolate(QWEN_SPLIT_PATTERNS[namedClass]), bytes] : [bytes],
    },
    decoder: { type: "ByteLevel" },
  };
}

/** transformers ranks merges by id for Llama's class, and otherwise by score, with the file's own normalisation. */
function fromSentencePiece(source: SentencePieceModel, namedClass: ClassName | undefined, config: Config): JsonObject {
  const isLlama = namedClass === "Llama";
  const pieces = source.pieces.map((piece, id) => ({ ...piece, id }));
  const textsOf = (type: number): string[] => pieces.filter((piece) => piece.type === type).map(({ text }) => text);
  const ranked = isLlama
    ? pieces
    : pieces.filter(({ type }) => type === TOKEN_TYPES.normal).sort((a, b) => b.score - a.score);
  const mergeable = new Set(ranked.map(({ text }) => text));
  const merges = ranked.flatMap(({ text }) =>
    Array.from({ length: text.length }, (_, at) => [text.slice(0, at), text.slice(at)]).filter((halves) =>
      halves.every((half) => mergeable.has(half)),
    ),
  );
  const userDefined = isLlama ? [] : textsOf(TOKEN_TYPES.userDefined).sort((a, b) => b.length - a.length);
  const escaped = userDefined.map((text) => text.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&"));
  const isLegacy = config.flag("legacy", true);
  const normalizers = [
    source.charsmap.length > 0 && { type: "Precompiled", precompiled_charsmap: toBase64(source.charsmap) },
    source.removesExtraSpaces && replace({ Regex: String.raw`\A +|(?<! ) +\z| (?= )` }, ""),
    source.addsDummyPrefix && isLegacy && { type: "Prepend", prepend: "▁" },
    replace({ String: " " }, "▁"),
  ];
  const pretokenizers = [
    source.addsDummyPrefix && !isLegacy && metaspace("first", false),
    escaped.length > 0 && isolate(escaped.join("|")),
  ];
  return {
    model: {
      type: "BPE",
      vocab: Object.fromEntries(pieces.map(({ text, id }) => [text, id])),
      merges,
      unk_token: textsOf(TOKEN_TYPES.unknown)[0],
      fuse_unk: true,
      byte_fallback: true,
      ignore_merges: userDefined.length > 0,
    },
    added_tokens: pieces
      .filter(({ type }) => type === TOKEN_TYPES.control || (isLlama && type === TOKEN_TYPES.userDefined))
      .map(({ text, id, type }) => ({ id, content: text, special: type === TOKEN_TYPES.control, normalized: false })),
    normalizer: { type: "Sequence", normalizers: normalizers.filter(Boolean) },
    pre_tokenizer: { type: "Sequence", pretokenizers: pretokenizers.filter(Boolean) },
    decoder: { type: "Sequence", decoders: sentencePieceDecoders(source.addsDummyPrefix) },
  };
}

function legacyTokens(ids: JsonObject): ListedToken[] {
  const config = new Config("added_tokens.json", ids);
  return Object.keys(ids).map((text) => ({ ...addedToken(config.label, text, config.tokens(text)[0]), isBare: true }));
}

function decoderTokens(config: Config): AddedToken[] {
  const decoder = config.section("added_tokens_decoder");
  return decoder.keys().map((id) => {
    decoder.check(/^\d+$/.test(id), `${show(id)} is no token id`);
    return addedToken(TOKENIZER_CONFIG, decoder.get(id), Number(id));
  });
}

/** Any setting whose name ends in "_token" can name a special token. Their order decides the ids of new ones. */
function specialTokens(settings: JsonObject): { named: Map<string, string>; specials: AddedToken[] } {
  const { extra_special_tokens: extra, additional_special_tokens: additional } = settings;
  const others = Object.keys(settings).filter((key) => key.endsWith("_token") && !SPECIAL_TOKEN_KEYS.includes(key));
  const entries = [
    ...SPECIAL_TOKEN_KEYS.map((key) => [key, settings[key]] as const),
    ...others.map((key) => [key, settings[key]] as const).filter(([, value]) => typeof value === "string"),
    ...Object.entries(isRecord(extra) ? extra : {}),
  ].filter(([, value]) => value !== undefined && value !== null);
  const unnamed = [extra, additional].find((list): list is unknown[] => Array.isArray(list) && list.length > 0) ?? [];
  const specials = [...entries.map(([, value]) => value), ...unnamed].map((each) =>
    addedToken(TOKENIZER_CONFIG, each, 0, true),
  );
  return { named: new Map(entries.map(([key], i) => [key, specials[i].content])), specials };
}

/**
 * Later lists override a token's flags. As in transformers, the listed ids only give an order: each token takes its id
 * in the vocabulary, or else the next free one.
 */
function mergeAddedTokens(
  ids: PieceTable,
  lists: readonly (readonly ListedToken[])[],
  specials: readonly AddedToken[],
): AddedToken[] {
  const listed = new Map(lists.flat().map((token) => [token.content, token]));
  const tokens = new Map([...listed].sort(([, a], [, b]) => a.id - b.id));
  for (const token of specials) {
    const known = tokens.get(token.content);
    const merged = known ? { ...known, special: true, normalized: known.normalized && !known.isBare } : token;
    tokens.set(token.content, merged);
  }
  tokens.delete("");
  let next = 0;
  for (let index = 0; index < ids.length; index++) next = Math.max(next, ids.idAt(index) + 1);
  return [...tokens.values()].map(({ isBare: _, ...token }) => ({ ...token, id: ids.get(token.content) ?? next++ }));
}

function toBase64(bytes: Uint8Array): string {
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}
