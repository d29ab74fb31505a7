// Builds a tokenizer from a GGUF file's metadata, for each of the values of `tokenizer.ggml.model`.
//
// These keys are ignored: clean_spaces and the fill-in-the-middle tokens, which change no id, and add_sep_token, which
// files set alike for models whose pairs differ. As in llama.cpp, add_space_prefix counts only for
// SentencePiece, and remove_extra_whitespaces and precompiled_charsmap only for its unigram model.
import { yieldIfDue } from "../../base/host/event-loop.js";
import { show } from "../../base/values.js";
import { fromByteLevel } from "../../formats/transformers/byte-level.js";
import { Config } from "../../formats/transformers/config.js";
import {
  END_OF_TURN_TOKENS,
  endOfGenerationIds,
  looksLikeControl,
  markerTokens,
} from "../../formats/transformers/generation.js";
import { impliedLayout } from "../../formats/transformers/gguf-conventions.js";
import { readInBatches } from "../../formats/transformers/json-batches.js";
import { parseDefinition } from "../../formats/transformers/tokenizer-json.js";
import { GgmlError } from "../../index.js";
import type { GgufValue } from "../../tensor-files.js";
import { type GgufValues, GgufVocabulary, type TokenType, vocabularyError } from "./gguf-vocabulary.js";
import { tokenizerJsonCodec } from "./huggingface.js";
import {
  BYTE_LEVEL,
  bertNormalizer,
  charsmapNormalizer,
  LOWER_CASE,
  normalForm,
  STRIP_ACCENTS,
  STRIP_END,
  STRIP_START,
} from "./normalizers.js";
import { type MatchedToken, pipelineCodec } from "./pipeline.js";
import {
  BERT_SPLIT,
  ggufPreTokenizer,
  METASPACE,
  metaspace,
  metaspaceSplitter,
  type PreTokenizerStep,
  regexSplitter,
  WHITESPACE_SPLIT,
} from "./pre-tokenizers.js";
import { prepending, type Rewrite, replacing, sequence } from "./rewrites.js";
import { bpeMerge, byteFallback, type MergeRank, unigramEncoder, wordPiece } from "./subwords.js";
import { Tokenizer } from "./tokenizer.js";
import { NAMED_TOKENS, type TextCodec } from "./vocabulary.js";

/** How one kind of tokenizer encodes text that has no special tokens, and decodes its ordinary tokens. */
interface TokenizerModel extends Pick<TextCodec, "prefixTokens" | "suffixTokens"> {
  readonly isBpe?: boolean;
  readonly normalizer?: Rewrite;
  readonly steps: readonly PreTokenizerStep[];
  encodeWord(word: string): number[];
  /** The part of a word that a piece stands for, if not the piece itself. */
  spelling?(piece: string, startsWord: boolean): string;
  bytes(piece: string, startsText: boolean): Uint8Array;
}

type ModelBuilder = (vocab: GgufVocabulary) => TokenizerModel | Promise<TokenizerModel>;

const TOKENIZER_MODELS = new Map<GgufValue, ModelBuilder>([
  ["llama", sentencePieceBpe],
  ["gemma4", gemmaBpe],
  ["gpt2", byteLevelBpe],
  ["bert", bertWordPiece],
  ["t5", sentencePieceUnigram],
]);

const USUAL_PIECES: Readonly<Record<string, string>> = { bos: "<s>", eos: "</s>", unknown: "<unk>" };
const utf8 = new TextEncoder();
const TOKENIZER_JSON = "tokenizer.huggingface.json";

/** A file holds a whole tokenizer.json where GGUF's own keys cannot describe its tokenizer. */
export async function readGgufTokenizer(metadata: GgufValues): Promise<Tokenizer> {
  const definition = metadata.get(TOKENIZER_JSON)?.value;
  if (definition !== undefined) {
    const text = String(definition);
    const parsed = await readInBatches(
      utf8.encode(text),
      () => parseJson(text),
      (json) => parseDefinition(TOKENIZER_JSON, json),
    );
    const codec = await tokenizerJsonCodec(parsed);
    return tokenizerFromGguf(metadata, codec);
  }
  const tokenizer = await tokenizerFromGguf(metadata);
  if (metadata.get("tokenizer.ggml.model")?.value === "gpt2" && !metadata.get("tokenizer.ggml.pre")?.value) {
    const problem = 'the GGUF file has no tokenizer.ggml.pre, so text is cut into words by the rules "default"';
    const fix = "convert the model again, or set the key with ggml-ts edit";
    console.warn(
      `ggml-ts: warning: ${problem}, which may not be the model's and would then degrade its output; ${fix}`,
    );
  }
  return tokenizer;
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new GgmlError("FORMAT", `${TOKENIZER_JSON} in the GGUF file is not JSON; convert the model again`, { cause });
  }
}

async function tokenizerFromGguf(metadata: GgufValues, given?: TextCodec): Promise<Tokenizer> {
  const build = modelBuilder(metadata.get("tokenizer.ggml.model")?.value);
  const vocab = await GgufVocabulary.read(metadata);
  const declared = (role: string): number | undefined => vocab.declaredIds(role)[0];
  const byPiece = endOfGenerationIds((piece) => vocab.ids.get(piece), declared);
  const usualToken = (role: string): number | undefined =>
    role in USUAL_PIECES ? vocab.ids.get(USUAL_PIECES[role]) : undefined;
  const codec = given ?? ggufCodec(vocab, await build(vocab), new Set(byPiece), metadata.get("general.name")?.value);
  return new Tokenizer({
    ...codec,
    endTokens: [...["eos", "eot", "eom"].flatMap((role) => vocab.declaredIds(role)), ...byPiece],
    chatTemplates: ggufTemplates(metadata),
    namedTokens: Object.entries(NAMED_TOKENS).map(([variable, key]) => {
      const token = metadata.get(`tokenizer.ggml.${key}_token_id`)?.value ?? usualToken(key);
      return [variable, vocab.piece(Number(token))];
    }),
  });
}

function ggufTemplates(metadata: GgufValues): Map<string, unknown> {
  const templates = new Map<string, unknown>();
  for (const [key, stored] of metadata) {
    const match = /^tokenizer\.chat_template(?:\.(.+))?$/.exec(key);
    if (match) templates.set(match[1] ?? "default", stored.value);
  }
  return templates;
}

function ggufCodec(
  vocab: GgufVocabulary,
  model: TokenizerModel,
  ends: Set<number>,
  name: GgufValue | undefined,
): TextCodec {
  const markers = markerTokens((piece) => vocab.ids.has(piece));
  // An ordinary token that only looks like an end token, as </s> does in Qwen's vocabulary, stays ordinary.
  const typeOf = (token: number, piece: string): TokenType => {
    const type = vocab.type(token);
    const isPromoted = type === "user-defined" && (ends.has(token) || markers.includes(piece));
    return isPromoted || END_OF_TURN_TOKENS.has(piece) ? "control" : type;
  };
  const [userDefined, special] = [new Map<string, number>(), new Map<string, number>()];
  const endsOfTurn = [...END_OF_TURN_TOKENS].flatMap((piece) => vocab.ids.get(piece) ?? []);
  for (const token of [...vocab.unusual, ...endsOfTurn].sort((a, b) => a - b)) {
    const piece = vocab.ids.pieceAt(token);
    const type = typeOf(token, piece);
    if (type === "user-defined") userDefined.set(piece, token);
    if (type === "user-defined" || type === "control" || type === "unknown") special.set(piece, token);
  }
  const rstrips = rstripTokens(name, special);
  const normalizer = sequence([
    vocab.flag("normalizer.nfc", false) && normalForm("NFC"),
    model.normalizer ?? false,
    vocab.flag("normalizer.strip_accents", false) && STRIP_ACCENTS,
    vocab.flag("normalizer.lowercase", false) && LOWER_CASE,
  ]);
  const { prefixTokens, suffixTokens, steps, encodeWord, spelling = (piece: string): string => piece } = model;
  const pieceOf = (token: number): string => vocab.ids.pieceAt(token);
  const { pair, trimming, lstrips } = impliedLayout(vocab.text("model") as string, prefixTokens, suffixTokens, pieceOf);
  // ModernBERT's tokens for runs of spaces are matched late, after its mask token has stripped any before it.
  const added = [...special].map(([content, id]): MatchedToken => {
    const normalized = lstrips !== undefined && content.trim() === "";
    return { id, content, normalized, lstrip: content === lstrips, rstrip: rstrips.has(id) };
  });

  return {
    prefixTokens,
    suffixTokens,
    pair,
    controlTokens: new Map([...special].filter(([piece]) => !userDefined.has(piece) || looksLikeControl(piece))),
    marksSubwords: vocab.text("model") === "bert",
    unknownToken: vocab.text("model") === "t5" ? vocab.specialToken("unknown", "<unk>") : undefined,
    longestToken: model.isBpe ? vocab.ids.longest : undefined,
    ...pipelineCodec({
      added,
      isSpecial: (token) => !userDefined.has(pieceOf(token)),
      normalizer,
      steps,
      encodeWord,
      spelling: (token, startsWord) => spelling(pieceOf(token), startsWord),
      trimming,
    }),
    bytes(token: number, startsText: boolean): Uint8Array {
      const piece = vocab.piece(token);
      if (piece === undefined) return new Uint8Array();
      const type = typeOf(token, piece);
      if (type === "user-defined") return utf8.encode(piece);
      return type === "normal" || type === "byte" ? model.bytes(piece, startsText) : new Uint8Array();
    },
  };
}

function modelBuilder(model: GgufValue | undefined): ModelBuilder {
  if (typeof model !== "string") {
    throw new GgmlError("FORMAT", "the file has no vocabulary: tokenizer.ggml.model is missing, or is not a string");
  }
  const build = TOKENIZER_MODELS.get(model);
  if (build) return build;
  const known = "llama and gemma4 (SentencePiece), gpt2 (byte-level BPE), bert (WordPiece) and t5 (unigram)";
  throw new GgmlError("UNSUPPORTED", `tokenizer.ggml.model is ${show(model)}; the supported tokenizers are ${known}`);
}

/** Phi-3's chat tokens strip the white space after them. GGUF has no key for that, so its name or tokens tell. */
function rstripTokens(modelName: GgufValue | undefined, special: ReadonlyMap<string, number>): Set<number> {
  if (!/phi-?3/i.test(String(modelName)) && !special.has("<|placeholder1|>")) return new Set();
  const others = ["<unk>", "<s>", "<|endoftext|>"];
  return new Set([...special].filter(([piece]) => !others.includes(piece)).map(([, token]) => token));
}

async function byteLevelBpe(vocab: GgufVocabulary): Promise<TokenizerModel> {
  // So llama.cpp's converter writes a Gemma 3 that has no tokenizer.model, though it is not byte-level.
  if (["gemma4", "granite-embed-multi-311m"].includes(vocab.text("pre") ?? "")) return gemmaBpe(vocab);
  const pre = ggufPreTokenizer(vocab.text("pre") || "default");
  if ((vocab.prependScheme() ?? "never") !== "never") {
    throw new GgmlError("UNSUPPORTED", "tokenizer.ggml.metaspace.prepend_scheme is not supported for byte-level BPE");
  }
  const ignoresMerges = vocab.flag("ignore_merges", pre.ignoresMerges ?? false);
  const merges = await vocab.merges(true);
  const rankOf: MergeRank = (left, right) => merges?.rankOf(vocab.ids.indexOf(left, right), left.length);

  const encodeWord = (word: string): number[] => {
    const whole = ignoresMerges ? vocab.ids.get(word) : undefined;
    if (whole !== undefined) return [whole];
    // Some vocabularies lack a few bytes. The models were trained with those bytes left out.
    const symbols = [...word].filter((symbol) => vocab.ids.has(symbol));
    return bpeMerge(symbols, rankOf).map((piece) => vocab.ids.get(piece) as number);
  };

  return {
    prefixTokens: vocab.addedTokens("bos", "<|endoftext|>", pre.addsBos ?? false),
    suffixTokens: vocab.addedTokens("eos", "<|endoftext|>", false),
    isBpe: true,
    steps: [{ split: regexSplitter(pre) }, BYTE_LEVEL],
    encodeWord,
    bytes: fromByteLevel,
  };
}

const BYTE_PIECE = /^<0x([\dA-F]{2})>$/;

function metaspaceBytes(piece: string, dropsFirstSpace: boolean): Uint8Array {
  const text = piece.replaceAll(METASPACE, " ");
  return utf8.encode(dropsFirstSpace ? text.replace(/^ /, "") : text);
}

/** What SentencePiece's two models share: the metaspace, and the fallback for text that has no token. */
function sentencePieceSteps(vocab: GgufVocabulary, addsSpaceByDefault: boolean) {
  const addsSpace = vocab.flag("add_space_prefix", addsSpaceByDefault);
  const prepend = vocab.prependScheme();
  const asBytes = byteFallback(vocab.ids);
  const unknown = vocab.specialToken("unknown", "<unk>");
  return {
    addsSpace,
    // SentencePiece adds a space even before another. transformers, whose files name a prepend scheme, does not.
    mark: prepend
      ? metaspace(METASPACE, addsSpace ? prepend : "never")
      : [replacing(/ /g, METASPACE), prepending(addsSpace ? METASPACE : "")],
    fallBack(text: string): number[] {
      const tokens = asBytes(text) ?? (unknown === undefined ? undefined : [unknown]);
      if (tokens) return tokens;
      throw vocabularyError("tokens", `has no token for ${show(text)}, for its bytes, or for unknown text`);
    },
    bytes(piece: string, startsText: boolean): Uint8Array {
      const hex = BYTE_PIECE.exec(piece)?.[1];
      return hex ? Uint8Array.of(Number.parseInt(hex, 16)) : metaspaceBytes(piece, startsText && addsSpace);
    },
  };
}

/** Gemma 4 needs its BOS, though its first GGUF files said otherwise. */
async function gemmaBpe(vocab: GgufVocabulary): Promise<TokenizerModel> {
  return { ...(await sentencePieceBpe(vocab, false)), prefixTokens: [vocab.requiredSpecialToken("bos", "<bos>")] };
}

async function sentencePieceBpe(vocab: GgufVocabulary, addsSpaceByDefault = true): Promise<TokenizerModel> {
  const { mark, fallBack, bytes } = sentencePieceSteps(vocab, addsSpaceByDefault);
  const scores = vocab.scores();
  await yieldIfDue();
  const split = metaspaceSplitter(vocab.ids);
  // Scores only approximate the merges of a tokenizer.json, so the merges decide if the file kept them.
  const merges = vocab.has("merges") ? await vocab.merges(false) : undefined;
  const rankOf: MergeRank = (left, right) => {
    const token = vocab.ids.indexOf(left, right);
    if (token < 0) return undefined;
    return merges ? merges.rankOf(token, left.length) : -(scores?.[token] ?? 0);
  };
  return {
    prefixTokens: vocab.addedTokens("bos", "<s>", true),
    suffixTokens: vocab.addedTokens("eos", "</s>", false),
    isBpe: true,
    steps: [...mark, { split, isShortcut: true }],
    encodeWord: (word: string): number[] =>
      bpeMerge(word, rankOf).flatMap((piece) => vocab.ids.get(piece) ?? fallBack(piece)),
    bytes,
  };
}

async function sentencePieceUnigram(vocab: GgufVocabulary): Promise<TokenizerModel> {
  const { addsSpace, mark, fallBack, bytes } = sentencePieceSteps(vocab, false);
  const scores = vocab.scores();
  if (!scores) throw vocabularyError("scores", "is missing");
  await yieldIfDue();
  const split = metaspaceSplitter(vocab.ids);
  await yieldIfDue();
  // Where extra white space is removed, each word gets one metaspace.
  const markWords = addsSpace
    ? [WHITESPACE_SPLIT, ...metaspace(METASPACE, "always")]
    : [STRIP_START, STRIP_END, replacing(/\p{White_Space}+/gu, METASPACE)];
  const prefixTokens = vocab.addedTokens("bos", "<s>", false);
  // Only XLM-R starts a text with a token. It always removes extra space, which llama.cpp's converter can get wrong.
  const joinsSpaces = vocab.flag("remove_extra_whitespaces", false) || prefixTokens.length > 0;
  return {
    prefixTokens,
    suffixTokens: vocab.addedTokens("eos", "</s>", true),
    normalizer: charsmapNormalizer(vocab.bytes("precompiled_charsmap")),
    steps: joinsSpaces
      ? [...markWords, { split: (part: string): string[] => part.split(/(?=▁)/).filter(Boolean) }]
      : [...mark, { split }],
    // Only normal tokens count: the padding token's score would lower that of unknown text.
    encodeWord: unigramEncoder(
      vocab.ids,
      (token) => (vocab.type(token) === "normal" ? scores[token] : undefined),
      fallBack,
    ),
    bytes,
  };
}

/** In characters. A longer word is unknown. */
const MAX_WORD_LENGTH = 100;

/** GGUF marks the pieces that start a word with a metaspace, where BERT marks the others with ##. */
function bertWordPiece(vocab: GgufVocabulary): TokenizerModel {
  const unknown = vocab.requiredSpecialToken("unknown", "[UNK]");
  const lowercase = vocab.flag("normalizer.lowercase", true);
  const strip_accents = vocab.flag("normalizer.strip_accents", lowercase);
  const idOf = (piece: string, startsWord: boolean): number | undefined => {
    if (startsWord) return vocab.ids.get(METASPACE + piece);
    // A metaspace in the text itself does not start a word.
    return piece.length > 1 && piece[0] === METASPACE ? undefined : vocab.ids.get(piece);
  };
  return {
    // BERT needs both, whatever add_bos_token and add_eos_token say. The misspelling is GGUF's.
    prefixTokens: [vocab.specialToken("cls", "[CLS]") ?? vocab.requiredSpecialToken("bos", "[CLS]")],
    suffixTokens: [vocab.requiredSpecialToken("seperator", "[SEP]")],
    normalizer: bertNormalizer(new Config("the GGUF file", { lowercase, strip_accents })),
    steps: [BERT_SPLIT],
    spelling: (piece: string, startsWord: boolean): string => piece.slice(startsWord ? 1 : 0),
    encodeWord: (word: string): number[] => wordPiece(word, MAX_WORD_LENGTH, idOf) ?? [unknown],
    bytes: metaspaceBytes,
  };
}
