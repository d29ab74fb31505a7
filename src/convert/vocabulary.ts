// Converts a Hugging Face tokenizer to GGUF's `tokenizer.*` keys, as one of llama.cpp's tokenizers: byte-level BPE,
// SentencePiece BPE, WordPiece or Unigram. Where their few options cannot express a setting, the converter warns, and
// embeds the whole tokenizer.json for ggml-ts to use.
import { GgmlError } from "../base/errors.js";
import { ggufValue } from "../formats/gguf/metadata.js";
import type { ByteSource } from "../formats/io/byte-source.js";
import { readAndClose, readJson, readText } from "../formats/io/text.js";
import { describe, quote } from "../formats/messages.js";
import { END_OF_TURN_TOKENS, GEMMA_MARKERS, looksLikeControl } from "../formats/transformers/generation.js";
import { impliedLayout } from "../formats/transformers/gguf-conventions.js";
import { parseSentencePiece, TOKEN_TYPES } from "../formats/transformers/sentencepiece.js";
import {
  type FolderTokenizer,
  QWEN_SPLIT_PATTERNS,
  resolveTokenizer,
  type TokenizerFolder,
  VOCABULARY_FILES,
} from "../formats/transformers/tokenizer.js";
import {
  charsmapOf,
  formatDefinition,
  type JsonObject,
  mergesOf,
  prependScheme,
} from "../formats/transformers/tokenizer-json.js";
import { type CheckpointFiles, type MetadataKeys, StrictConfig, type Warn, withPrefix } from "./model-files.js";
import { readChatTemplates, specialKeys } from "./special-tokens.js";

interface VocabularyToken {
  readonly text: string;
  readonly type: number;
  readonly score?: number;
}

/** One of llama.cpp's tokenizers, configured to match the model's as closely as it can. */
interface GgufTokenizer {
  readonly model: "gpt2" | "llama" | "bert" | "t5";
  /** Further keys, without the "tokenizer.ggml." prefix. */
  readonly keys: MetadataKeys;
  /** The settings that those keys cannot express. */
  readonly unsupported: readonly (string | false | undefined)[];
  /** Whether white space only separates words, so that `lstrip` and `rstrip` change nothing. */
  readonly dropsSpaces?: boolean;
  token(text: string, id: number): VocabularyToken;
}

/** Lower than the score of any real token. llama.cpp's converter uses the same value. */
const PADDING_SCORE = -10_000;

const BYTE_TOKEN = /^<0x[\dA-F]{2}>$/;
const marksSpaces = ({ type, pattern, content }: JsonObject): boolean =>
  type === "Replace" && (pattern as JsonObject)?.String === " " && content === "▁";
const addsSpacePrefix = (step: JsonObject): boolean => step.type === "Metaspace" && prependScheme(step) !== "never";

/** @param size The number of rows in the token embedding. llama.cpp wants a token for each. */
export async function readVocabulary(
  files: CheckpointFiles,
  config: StrictConfig,
  size: number,
  warn: Warn,
): Promise<MetadataKeys> {
  const folder = asFolder(files);
  const tokenizer = await resolveTokenizer(folder);
  if (!tokenizer) {
    warn(`the model has none of ${VOCABULARY_FILES.join(", ")}, so the file has no vocabulary`);
    return { "tokenizer.ggml.model": "none" };
  }
  const target = await chooseTokenizer(tokenizer, folder, config);
  const tokens = buildTokenList(tokenizer, target, size, warn);
  const generation = (await files.json("generation_config.json")) ?? new StrictConfig("generation_config.json", {});
  const special = specialKeys(tokenizer, [config, generation], size, target.model === "bert");
  const unsupported = [
    ...target.unsupported,
    ...unsupportedInAddedTokens(tokenizer, target),
    ...special.unsupported,
    ...unsupportedInLayout(tokenizer, target, tokens),
  ].filter(Boolean);
  if (unsupported.length > 0) {
    const problem = `llama.cpp has no setting for ${unsupported.join(", or for ")}, so it may split text into other tokens`;
    warn(`${problem}; ggml-ts will follow the copy of the tokenizer in tokenizer.huggingface.json`);
  }
  const isScored = target.model === "llama" || target.model === "t5";
  return {
    ...withPrefix("tokenizer.ggml", {
      model: target.model,
      tokens: tokens.map(({ text }) => text),
      scores: isScored ? Float32Array.from(tokens, ({ score }) => score ?? 0) : undefined,
      token_type: Int32Array.from(tokens, ({ type }) => type),
      ...target.keys,
      ...special.keys,
      // llama.cpp sizes BERT's token-type embedding by this key, whatever the tokenizer.
      token_type_count: config.has("type_vocab_size") ? config.count("type_vocab_size") : target.keys.token_type_count,
    }),
    "tokenizer.huggingface.json": unsupported.length > 0 ? formatDefinition(tokenizer) : undefined,
    ...(await readChatTemplates(files, new StrictConfig("tokenizer_config.json", tokenizer.settings))),
  };
}

function asFolder(files: CheckpointFiles): TokenizerFolder {
  const open = async (name: string): Promise<ByteSource> => (await files.open(name)) as ByteSource;
  return {
    async has(name: string): Promise<boolean> {
      const file = await files.open(name);
      await file?.close();
      return file !== undefined;
    },
    text: (name: string): Promise<string> => open(name).then(readText),
    json: (name: string): Promise<unknown> => open(name).then(readJson),
    bytes: (name: string): Promise<Uint8Array> => open(name).then(readAndClose),
  };
}

async function chooseTokenizer(
  tokenizer: FolderTokenizer,
  folder: TokenizerFolder,
  config: StrictConfig,
): Promise<GgufTokenizer> {
  const { type, model, preTokenizers } = tokenizer;
  if (type === "WordPiece") return wordPiece(tokenizer);
  if (type === "Unigram") return unigram(tokenizer);
  if (type === "BPE" && preTokenizers.some((step) => step.type === "ByteLevel")) return byteLevelBpe(tokenizer);
  if (type === "BPE" && model.byte_fallback)
    return sentencePieceBpe(tokenizer, await sentencePieceTokens(tokenizer, folder));
  const what = type === "BPE" ? "BPE that is neither byte-level nor has byte fallback" : type;
  throw new GgmlError("UNSUPPORTED", `the tokenizer of this ${config.text("model_type")} is ${what}, which GGUF lacks`);
}

const typesOf = (steps: readonly JsonObject[]): string => steps.map(({ type }) => type).join(", ");
const describeSteps = (stage: string, steps: readonly JsonObject[]): string =>
  `the ${stage} ${describe(typesOf(steps))}`;
const optionsInUse = (model: JsonObject, ...keys: string[]): string[] => keys.filter((key) => model[key]);

/** GGUF joins a merge's pair with a space, so a space within either part takes its byte-level form. */
function mergesKey(merges: readonly [string, string][]): MetadataKeys[string] {
  const joined = merges.map((pair) => pair.map((part) => part.replaceAll(" ", "Ġ")).join(" "));
  // For a duplicate merge, transformers keeps the last rank and llama.cpp the first.
  return ggufValue("string[]", [...new Set(joined.reverse())].reverse());
}

function byteLevelBpe(tokenizer: FolderTokenizer): GgufTokenizer {
  const { model, normalizers, preTokenizers } = tokenizer;
  const ignoresMerges = model.ignore_merges === true;
  // llama.cpp goes by the name alone, so where two names have the same steps, this setting chooses.
  const names = preTokenizerNames(preTokenizers);
  const fitting = names.find((name) => IGNORING_MERGES.includes(name) === ignoresMerges);
  const [pre, isImplied] = [fitting ?? names.at(0), names.length > 0 ? fitting !== undefined : !ignoresMerges];
  return {
    model: "gpt2",
    keys: {
      pre,
      merges: mergesKey(mergesOf(tokenizer)),
      ignore_merges: isImplied ? undefined : ignoresMerges,
      "normalizer.nfc": typesOf(normalizers) === "NFC" || undefined,
    },
    unsupported: [
      pre === undefined && `${describeSteps("pre-tokenizer", preTokenizers)}, which is unknown to it`,
      !["", "NFC"].includes(typesOf(normalizers)) && describeSteps("normalizer", normalizers),
      ...optionsInUse(model, "continuing_subword_prefix", "end_of_word_suffix"),
    ],
    token: (text: string): VocabularyToken => ({ text, type: TOKEN_TYPES.normal }),
  };
}

/** The tokens of a matching tokenizer.model, which has the scores that tokenizer.json only implies. */
async function sentencePieceTokens(tokenizer: FolderTokenizer, folder: TokenizerFolder): Promise<VocabularyToken[]> {
  const label = "tokenizer.model";
  if (tokenizer.sentencePiece) return [...tokenizer.sentencePiece.pieces];
  if (!(await folder.has(label))) return [];
  const bytes = await folder.bytes(label);
  const { pieces } = parseSentencePiece(bytes, { label, size: bytes.length });
  const renamed = new Set(tokenizer.added.map(({ id }) => id));
  return pieces.every(({ text }, id) => tokenizer.ids.get(text) === id || renamed.has(id)) ? [...pieces] : [];
}

/** SentencePiece merges the pair whose result scores best, so a token's score comes from its first merge's rank. */
function sentencePieceBpe(tokenizer: FolderTokenizer, pieces: readonly VocabularyToken[]): GgufTokenizer {
  const { model, normalizers, preTokenizers, ids } = tokenizer;
  const merges = mergesOf(tokenizer);
  const ranks = new Map([...new Set(merges.map((pair) => pair.join("")))].map((text, rank) => [text, rank]));
  // Gemma splits at spaces, when none is left.
  const splitsAtSpace = ({ type, pattern }: JsonObject): boolean =>
    type === "Split" && (pattern as JsonObject)?.String === " ";
  const isMarked = normalizers.some(marksSpaces);
  const steps = [...normalizers, ...preTokenizers.filter((step) => !(isMarked && splitsAtSpace(step) && !step.invert))];
  const kinds = steps.map((step) => {
    if (step.type === "Prepend" && step.prepend === "▁") return "prepend";
    if (marksSpaces(step)) return "mark";
    return step.type === "Metaspace" && step.replacement === "▁" && step.split === false ? "metaspace" : "other";
  });
  const metaspace = steps[kinds.indexOf("metaspace")];
  const scheme = metaspace && prependScheme(metaspace);
  const isKnown = ["prepend mark", "mark", "metaspace", "mark metaspace"].includes(kinds.join(" "));
  const hasEveryByte = Array.from({ length: 256 }, (_, byte) => byte.toString(16).toUpperCase().padStart(2, "0")).every(
    (hex) => ids.has(`<0x${hex}>`),
  );
  return {
    model: "llama",
    keys: {
      pre: "default",
      merges: mergesKey(merges),
      add_space_prefix: kinds.includes("prepend") || steps.some(addsSpacePrefix),
      "metaspace.prepend_scheme": scheme,
    },
    unsupported: [
      !isKnown && describeSteps("steps", steps),
      !hasEveryByte && model.fuse_unk === true && "fuse_unk",
      ...optionsInUse(model, "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"),
    ],
    token(text: string, id: number): VocabularyToken {
      if (pieces[id]?.text === text) return pieces[id];
      if (text === model.unk_token) return { text, type: TOKEN_TYPES.unknown };
      if (BYTE_TOKEN.test(text)) return { text, type: TOKEN_TYPES.byte };
      return { text, type: TOKEN_TYPES.normal, score: -1 - (ranks.get(text) ?? ranks.size) };
    },
  };
}

function wordPiece({ model, normalizers, preTokenizers, ids }: FolderTokenizer): GgufTokenizer {
  const isBert = typesOf(normalizers) === "BertNormalizer";
  const bert = new StrictConfig("the tokenizer's normalizer", isBert ? normalizers[0] : {});
  const lowercase = bert.flag("lowercase", isBert || normalizers.some(({ type }) => type === "Lowercase"));
  const prefix = String(model.continuing_subword_prefix ?? "##");
  return {
    model: "bert",
    keys: {
      pre: "default",
      token_type_count: 1,
      unknown_token_id: ids.get(String(model.unk_token)),
      "normalizer.lowercase": lowercase,
      "normalizer.strip_accents": bert.flag("strip_accents", lowercase),
    },
    unsupported: [
      !isBert && describeSteps("normalizer", normalizers),
      ...["clean_text", "handle_chinese_chars"].map((key) => !bert.flag(key, true) && `${key}: false`),
      typesOf(preTokenizers) !== "BertPreTokenizer" && describeSteps("pre-tokenizer", preTokenizers),
      (model.max_input_chars_per_word ?? 100) !== 100 && "max_input_chars_per_word",
    ],
    dropsSpaces: true,
    // GGUF marks the pieces that start a word, whereas BERT marks the continuations.
    token: (text: string): VocabularyToken => ({
      text: text.startsWith(prefix) && text !== prefix ? text.slice(prefix.length) : `▁${text}`,
      type: TOKEN_TYPES.normal,
    }),
  };
}

function unigram({ scores, model, normalizers, preTokenizers }: FolderTokenizer): GgufTokenizer {
  const charsmap = normalizers.find(({ type }) => type === "Precompiled");
  const metaspace = preTokenizers[1];
  const isKnown =
    typesOf(preTokenizers) === "WhitespaceSplit, Metaspace" &&
    metaspace.replacement === "▁" &&
    metaspace.split !== false &&
    prependScheme(metaspace) === "always";
  return {
    model: "t5",
    keys: {
      pre: "default",
      unknown_token_id: (model.unk_id ?? undefined) as number | undefined,
      add_space_prefix: preTokenizers.some(addsSpacePrefix),
      remove_extra_whitespaces: true,
      precompiled_charsmap: charsmap && charsmapOf(charsmap),
    },
    unsupported: [
      !["", "Precompiled"].includes(typesOf(normalizers)) && describeSteps("normalizer", normalizers),
      !isKnown && describeSteps("pre-tokenizer", preTokenizers),
      ...optionsInUse(model, "byte_fallback"),
    ],
    dropsSpaces: isKnown,
    token: (text: string, id: number): VocabularyToken => ({
      text,
      type: id === model.unk_id ? TOKEN_TYPES.unknown : TOKEN_TYPES.normal,
      score: scores[id],
    }),
  };
}

/** llama.cpp matches every added token in the raw text, with no options, and matches no other token that way. */
function unsupportedInAddedTokens(
  tokenizer: FolderTokenizer,
  { dropsSpaces }: GgufTokenizer,
): (string | false | undefined)[] {
  const { added, normalizers, ids } = tokenizer;
  const normalizes = normalizers.some(({ type }) => type !== "NFC");
  const flags = ["single_word", ...(dropsSpaces ? [] : ["lstrip", "rstrip"]), ...(normalizes ? ["normalized"] : [])];
  const ordinary = [...END_OF_TURN_TOKENS].find(
    (text) => ids.has(text) && !added.some(({ content }) => content === text),
  );
  return [
    ...flags.map((flag) => {
      const token = added.find((each) => each[flag as "lstrip"]);
      return token && `${flag} on the token ${quote(token.content)}`;
    }),
    ordinary && `${quote(ordinary)} as an ordinary token`,
    tokenizer.splitsSpecial && "split_special_tokens",
    tokenizer.truncatesLeft && "truncation on the left",
  ];
}

/** Only an encoder, which has special tokens on both sides of a text, is given pairs or asked for offsets. */
function unsupportedInLayout(
  { opening, closing, pair, trimming, added }: FolderTokenizer,
  { model }: GgufTokenizer,
  tokens: readonly VocabularyToken[],
): (string | false)[] {
  if (opening.length === 0 || closing.length === 0) return [];
  const implied = impliedLayout(model, opening, closing, (id) => tokens[id]?.text);
  return [
    String(implied.pair) !== String(pair) && "its template for pairs of texts",
    model === "gpt2" && implied.trimming !== trimming && "its trim_offsets",
    added.some(({ content, lstrip }) => content === implied.lstrips && !lstrip) && "a mask token without lstrip",
  ];
}

function buildTokenList(
  { ids, added }: FolderTokenizer,
  target: GgufTokenizer,
  size: number,
  warn: Warn,
): VocabularyToken[] {
  const tokens = Array.from(
    { length: size },
    (_, id): VocabularyToken => ({ text: `[PAD${id}]`, type: TOKEN_TYPES.unused, score: PADDING_SCORE }),
  );
  const beyond = (text: string, id: number): string =>
    `the token ${quote(text)} has id ${id}, but the model's embedding has only ${size} rows`;
  for (const [text, id] of ids.toMap()) {
    if (id >= size) throw new GgmlError("FORMAT", `${beyond(text, id)}; is this the model's own tokenizer?`);
    tokens[id] = target.token(text, id);
  }
  for (const { id, content: text, special } of added) {
    if (id >= size || tokens[id].type === TOKEN_TYPES.unknown) continue;
    const isControl = (special || looksLikeControl(text)) && !GEMMA_MARKERS.includes(text);
    // Gemma lists its runs of metaspaces as added tokens, but it is merges that make them of spaces.
    const isMerged = target.model === "llama" && !isControl && /^▁+$/.test(text) && ids.has(text);
    if (isMerged) tokens[id] = { ...tokens[id], type: TOKEN_TYPES.normal };
    else tokens[id] = { text, type: isControl ? TOKEN_TYPES.control : TOKEN_TYPES.userDefined };
  }
  const dropped = added.find(({ id }) => id >= size);
  if (dropped) warn(`${beyond(dropped.content, dropped.id)}, so added tokens from id ${size} on are left out`);
  return tokens;
}

// The parts of the split patterns that llama.cpp knows.
const CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD = String.raw`[^\r\n\p{L}\p{N}]?`;
const UPPER = String.raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = String.raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;
const SPACES = String.raw`\s*[\r\n]+|\s+(?!\S)|\s+`;

const GPT4_PATTERN = String.raw`${CONTRACTIONS}|${LEAD}\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|${SPACES}`;
const byCase = (suffix: string, digits: string): string =>
  String.raw`${LEAD}${UPPER}*${LOWER}+${suffix}|${LEAD}${UPPER}+${LOWER}*${suffix}|${digits}| ?[^\s\p{L}\p{N}]+[\r\n/]*|${SPACES}`;

/** GGUF only names one of llama.cpp's built-in pre-tokenizers. These are their steps, in `describeStep`'s form. */
const PRE_TOKENIZERS: Readonly<Record<string, readonly string[]>> = {
  "gpt-2": ["words"],
  smollm: ["each digit", "words"],
  "llama-bpe": [GPT4_PATTERN, "bytes"],
  dbrx: [GPT4_PATTERN, "bytes"],
  qwen2: [QWEN_SPLIT_PATTERNS.Qwen2, "bytes"],
  qwen35: [QWEN_SPLIT_PATTERNS.Qwen3_5, "bytes"],
  "gpt-4o": [byCase(`${CONTRACTIONS}?`, String.raw`\p{N}{1,3}`), "bytes"],
  tekken: [byCase("", String.raw`\p{N}`), "bytes"],
  "tekken-num3": [byCase("", String.raw`\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}`), "bytes"],
};
const IGNORING_MERGES = ["llama-bpe", "tekken", "tekken-num3"];

function preTokenizerNames(steps: readonly JsonObject[]): string[] {
  const description = JSON.stringify(steps.map((step) => describeStep(new StrictConfig("a pre-tokenizer", step))));
  return Object.keys(PRE_TOKENIZERS).filter((name) => JSON.stringify(PRE_TOKENIZERS[name]) === description);
}

function describeStep(step: StrictConfig): unknown {
  switch (step.get("type")) {
    case "ByteLevel":
      if (step.flag("add_prefix_space", true)) return undefined;
      return step.flag("use_regex", true) ? "words" : "bytes";
    case "Digits":
      return step.flag("individual_digits", false) ? "each digit" : undefined;
    case "Split": {
      // Both forms keep each match as a piece. The known patterns leave nothing between their matches.
      const keepsMatches = step.get("behavior") === (step.flag("invert", false) ? "Removed" : "Isolated");
      return keepsMatches ? step.section("pattern").get("Regex") : undefined;
    }
    default:
      return undefined;
  }
}
