// A model's tokenizer files, as GGUF's tokenizer.* keys.
import { GgmlError } from "../../base/errors.js";
import { ggufValue } from "../../formats/gguf/metadata.js";
import type { ByteSource } from "../../formats/io/byte-source.js";
import { readAndClose, readJson, readText } from "../../formats/io/text.js";
import { describe, quote } from "../../formats/messages.js";
import { END_OF_TURN_TOKENS } from "../../formats/transformers/generation.js";
import { parseSentencePiece, TOKEN_TYPES } from "../../formats/transformers/sentencepiece.js";
import {
  type FolderTokenizer,
  resolveTokenizer,
  type TokenizerFolder,
  VOCABULARY_FILES,
} from "../../formats/transformers/tokenizer.js";
import {
  charsmapOf,
  formatDefinition,
  type JsonObject,
  prependScheme,
} from "../../formats/transformers/tokenizer-json.js";
import { type Keys, withPrefix } from "./architecture.js";
import type { ModelFiles, Warn } from "./model-files.js";
import { Settings } from "./model-files.js";
import { readChatTemplates, specialKeys } from "./special-tokens.js";

interface Token {
  readonly text: string;
  readonly type: number;
  readonly score?: number;
}

/** One of llama.cpp's tokenizers, set up to come as close as it can to the model's. */
interface Method {
  readonly model: "gpt2" | "llama" | "bert" | "t5";
  /** Further keys, without "tokenizer.ggml." in front. */
  readonly keys: Keys;
  /** The settings that those keys cannot express. */
  readonly lost: readonly (string | false | undefined)[];
  /** White space only separates words, so a token that strips it changes nothing. */
  readonly dropsSpaces?: boolean;
  token(text: string, id: number): Token;
}

/** Below the score of any token that text can make. llama.cpp's converter gives the same. */
const PADDING_SCORE = -10_000;

/** @param size The number of rows in the token embedding. llama.cpp wants a token for each. */
export async function readVocabulary(files: ModelFiles, config: Settings, size: number, warn: Warn): Promise<Keys> {
  const folder = asFolder(files);
  const tokenizer = await resolveTokenizer(folder);
  if (!tokenizer) {
    warn(`the model has none of ${VOCABULARY_FILES.join(", ")}, so the file has no vocabulary`);
    return { "tokenizer.ggml.model": "none" };
  }
  const method = await methodOf(tokenizer, folder, config);
  const tokens = layOut(tokenizer, method, size, warn);
  const generation = (await files.json("generation_config.json")) ?? new Settings("generation_config.json", {});
  const special = specialKeys(tokenizer, [config, generation], size, method.model === "bert");
  const lost = [...method.lost, ...lostInAdded(tokenizer, method), ...special.lost].filter(Boolean);
  if (lost.length > 0) {
    const fault = `llama.cpp has no setting for ${lost.join(", or for ")}, so it may split text into other tokens`;
    warn(`${fault}; ggml-ts will follow the copy of the tokenizer in tokenizer.huggingface.json`);
  }
  const isScored = method.model === "llama" || method.model === "t5";
  return {
    ...withPrefix("tokenizer.ggml", {
      model: method.model,
      tokens: tokens.map(({ text }) => text),
      scores: isScored ? Float32Array.from(tokens, ({ score }) => score ?? 0) : undefined,
      token_type: Int32Array.from(tokens, ({ type }) => type),
      ...method.keys,
      ...special.keys,
      // llama.cpp sizes a BERT's table of segments by this, whatever its tokenizer.
      token_type_count: config.has("type_vocab_size") ? config.count("type_vocab_size") : method.keys.token_type_count,
    }),
    "tokenizer.huggingface.json": lost.length > 0 ? formatDefinition(tokenizer) : undefined,
    ...(await readChatTemplates(files, new Settings("tokenizer_config.json", tokenizer.settings))),
  };
}

function asFolder(files: ModelFiles): TokenizerFolder {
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

async function methodOf(tokenizer: FolderTokenizer, folder: TokenizerFolder, config: Settings): Promise<Method> {
  const { type, model, preTokenizers } = tokenizer;
  if (type === "WordPiece") return wordPiece(tokenizer);
  if (type === "Unigram") return unigram(tokenizer);
  if (type === "BPE" && preTokenizers.some((step) => step.type === "ByteLevel")) return byteLevel(tokenizer);
  if (type === "BPE" && model.byte_fallback) return byteFallback(tokenizer, await trueScores(tokenizer, folder));
  const what = type === "BPE" ? "BPE that is neither byte-level nor has byte fallback" : type;
  throw new GgmlError("UNSUPPORTED", `the tokenizer of this ${config.text("model_type")} is ${what}, which GGUF lacks`);
}

const typesOf = (steps: readonly JsonObject[]): string => steps.map(({ type }) => type).join(", ");
const lostSteps = (stage: string, steps: readonly JsonObject[]): string => `the ${stage} ${describe(typesOf(steps))}`;
const lostOptions = (model: JsonObject, ...keys: string[]): string[] => keys.filter((key) => model[key]);

/** GGUF puts a space between the two halves, so one within a half takes its byte-level form. */
function mergesKey({ merges }: FolderTokenizer): Keys[string] {
  const joined = merges.map((halves) => halves.map((half) => half.replaceAll(" ", "Ġ")).join(" "));
  // Of a repeated merge, transformers keeps the last rank and llama.cpp the first.
  return ggufValue("string[]", [...new Set(joined.reverse())].reverse());
}

function byteLevel(tokenizer: FolderTokenizer): Method {
  const { model, normalizers, preTokenizers } = tokenizer;
  const pre = preTokenizerName(preTokenizers);
  const takesWholeWords = model.ignore_merges === true;
  const isImplied = takesWholeWords === (pre === "llama-bpe" || pre === "tekken");
  return {
    model: "gpt2",
    keys: {
      pre,
      merges: mergesKey(tokenizer),
      ignore_merges: isImplied ? undefined : takesWholeWords,
      "normalizer.nfc": typesOf(normalizers) === "NFC" || undefined,
    },
    lost: [
      pre === undefined && `${lostSteps("pre-tokenizer", preTokenizers)}, which is unknown to it`,
      !["", "NFC"].includes(typesOf(normalizers)) && lostSteps("normalizer", normalizers),
      ...lostOptions(model, "continuing_subword_prefix", "end_of_word_suffix"),
    ],
    token: (text: string): Token => ({ text, type: TOKEN_TYPES.normal }),
  };
}

/** tokenizer.json only implies the scores that a tokenizer.model of the same tokens has. */
async function trueScores(tokenizer: FolderTokenizer, folder: TokenizerFolder): Promise<Token[]> {
  const label = "tokenizer.model";
  if (tokenizer.sentencePiece) return [...tokenizer.sentencePiece.pieces];
  if (!(await folder.has(label))) return [];
  const bytes = await folder.bytes(label);
  const { pieces } = parseSentencePiece(bytes, { label, size: bytes.length });
  const renamed = new Set(tokenizer.added.map(({ id }) => id));
  return pieces.every(({ text }, id) => tokenizer.ids.get(text) === id || renamed.has(id)) ? [...pieces] : [];
}

/** SentencePiece joins the pair whose result scores best, so a token scores by the rank of its first merge. */
function byteFallback(tokenizer: FolderTokenizer, pieces: readonly Token[]): Method {
  const { model, normalizers, preTokenizers, merges, ids } = tokenizer;
  const ranks = new Map([...new Set(merges.map((halves) => halves.join("")))].map((text, rank) => [text, rank]));
  const steps = [...normalizers, ...preTokenizers];
  const words = steps.map((step) => {
    if (step.type === "Prepend" && step.prepend === "▁") return "prepend";
    if (step.type === "Replace" && (step.pattern as JsonObject)?.String === " " && step.content === "▁") return "mark";
    return step.type === "Metaspace" && step.replacement === "▁" && step.split === false ? "metaspace" : "other";
  });
  const metaspace = steps[words.indexOf("metaspace")];
  const scheme = metaspace && prependScheme(metaspace);
  const isKnown = ["prepend mark", "mark", "metaspace", "mark metaspace"].includes(words.join(" "));
  const hasEveryByte = [...ids.keys()].filter((text) => BYTE_SPELLING.test(text)).length === 256;
  return {
    model: "llama",
    keys: {
      pre: "default",
      merges: mergesKey(tokenizer),
      add_space_prefix: words.includes("prepend") || steps.some(prependsMark),
      "metaspace.prepend_scheme": scheme,
    },
    lost: [
      !isKnown && lostSteps("steps", steps),
      !hasEveryByte && model.fuse_unk === true && "fuse_unk",
      ...lostOptions(model, "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"),
    ],
    token(text: string, id: number): Token {
      if (pieces[id]?.text === text) return pieces[id];
      if (text === model.unk_token) return { text, type: TOKEN_TYPES.unknown };
      if (BYTE_SPELLING.test(text)) return { text, type: TOKEN_TYPES.byte };
      return { text, type: TOKEN_TYPES.normal, score: -1 - (ranks.get(text) ?? ranks.size) };
    },
  };
}

const BYTE_SPELLING = /^<0x[\dA-F]{2}>$/;
const prependsMark = (step: JsonObject): boolean => step.type === "Metaspace" && prependScheme(step) !== "never";

function wordPiece({ model, normalizers, preTokenizers, ids }: FolderTokenizer): Method {
  const isBert = typesOf(normalizers) === "BertNormalizer";
  const bert = new Settings("the tokenizer's normalizer", isBert ? normalizers[0] : {});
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
    lost: [
      !isBert && lostSteps("normalizer", normalizers),
      ...["clean_text", "handle_chinese_chars"].map((key) => !bert.flag(key, true) && `${key}: false`),
      typesOf(preTokenizers) !== "BertPreTokenizer" && lostSteps("pre-tokenizer", preTokenizers),
      (model.max_input_chars_per_word ?? 100) !== 100 && "max_input_chars_per_word",
    ],
    dropsSpaces: true,
    // GGUF marks the pieces that start a word, where BERT marks the others.
    token: (text: string): Token => ({
      text: text.startsWith(prefix) && text !== prefix ? text.slice(prefix.length) : `▁${text}`,
      type: TOKEN_TYPES.normal,
    }),
  };
}

function unigram({ model, normalizers, preTokenizers }: FolderTokenizer): Method {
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
      add_space_prefix: preTokenizers.some(prependsMark),
      remove_extra_whitespaces: true,
      precompiled_charsmap: charsmap && charsmapOf(charsmap),
    },
    lost: [
      !["", "Precompiled"].includes(typesOf(normalizers)) && lostSteps("normalizer", normalizers),
      !isKnown && lostSteps("pre-tokenizer", preTokenizers),
      ...lostOptions(model, "byte_fallback"),
    ],
    dropsSpaces: isKnown,
    token: (text: string, id: number): Token => ({
      text,
      type: id === model.unk_id ? TOKEN_TYPES.unknown : TOKEN_TYPES.normal,
      score: (model.vocab as [string, number][])[id][1],
    }),
  };
}

/** llama.cpp looks for every added token in the text as it was typed, and for no other. */
function lostInAdded(tokenizer: FolderTokenizer, { dropsSpaces }: Method): (string | false | undefined)[] {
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

function layOut({ ids, added }: FolderTokenizer, method: Method, size: number, warn: Warn): Token[] {
  const tokens = Array.from(
    { length: size },
    (_, id): Token => ({ text: `[PAD${id}]`, type: TOKEN_TYPES.unused, score: PADDING_SCORE }),
  );
  const beyond = (text: string, id: number): string =>
    `the token ${quote(text)} has id ${id}, but the model's embedding has only ${size} rows`;
  for (const [text, id] of ids) {
    if (id >= size) throw new GgmlError("FORMAT", `${beyond(text, id)}; is this the model's own tokenizer?`);
    tokens[id] = method.token(text, id);
  }
  for (const { id, content: text, special } of added) {
    if (id >= size || tokens[id].type === TOKEN_TYPES.unknown) continue;
    // llama.cpp expects tokens such as <|fim_prefix|> to be control tokens, though some models do not mark them.
    const isControl = special || /^<[|｜].*[|｜]>$/.test(text);
    tokens[id] = { text, type: isControl ? TOKEN_TYPES.control : TOKEN_TYPES.userDefined };
  }
  const dropped = added.find(({ id }) => id >= size);
  if (dropped) warn(`${beyond(dropped.content, dropped.id)}, so added tokens from id ${size} on are left out`);
  return tokens;
}

// llama.cpp has its pre-tokenizers built in, so a GGUF file holds only a name for the way that text is split.

const CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD = String.raw`[^\r\n\p{L}\p{N}]?`;
const UPPER = String.raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = String.raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;
const SPACES = String.raw`\s*[\r\n]+|\s+(?!\S)|\s+`;

const byLetters = (digits: string): string =>
  String.raw`${CONTRACTIONS}|${LEAD}\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|${SPACES}`;
const byCase = (suffix: string, digits: string): string =>
  String.raw`${LEAD}${UPPER}*${LOWER}+${suffix}|${LEAD}${UPPER}+${LOWER}*${suffix}|${digits}| ?[^\s\p{L}\p{N}]+[\r\n/]*|${SPACES}`;

/** Each name's steps, in the words of `describeStep`. */
const KNOWN: Readonly<Record<string, readonly string[]>> = {
  "gpt-2": ["words"],
  smollm: ["each digit", "words"],
  "llama-bpe": [byLetters(String.raw`\p{N}{1,3}`), "bytes"],
  qwen2: [byLetters(String.raw`\p{N}`), "bytes"],
  "gpt-4o": [byCase(`${CONTRACTIONS}?`, String.raw`\p{N}{1,3}`), "bytes"],
  tekken: [byCase("", String.raw`\p{N}`), "bytes"],
};

export function preTokenizerName(steps: readonly JsonObject[]): string | undefined {
  const description = JSON.stringify(steps.map((step) => describeStep(new Settings("a pre-tokenizer", step))));
  return Object.keys(KNOWN).find((name) => JSON.stringify(KNOWN[name]) === description);
}

function describeStep(step: Settings): unknown {
  switch (step.get("type")) {
    case "ByteLevel":
      if (step.flag("add_prefix_space", true)) return undefined;
      return step.flag("use_regex", true) ? "words" : "bytes";
    case "Digits":
      return step.flag("individual_digits", false) ? "each digit" : undefined;
    case "Split": {
      // Both keep each match as a piece. The known patterns leave nothing between their matches.
      const keepsMatches = step.get("behavior") === (step.flag("invert", false) ? "Removed" : "Isolated");
      return keepsMatches ? step.section("pattern").get("Regex") : undefined;
    }
    default:
      return undefined;
  }
}
