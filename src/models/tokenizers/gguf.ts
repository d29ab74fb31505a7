// Builds a tokenizer from a GGUF file's metadata, for each of the four values of `tokenizer.ggml.model`.
//
// These keys are ignored, since they change no id of a single text: add_sep_token and token_type_count, which are for
// pairs, clean_spaces, and the fill-in-the-middle tokens. As in llama.cpp, add_space_prefix counts only for
// SentencePiece, and remove_extra_whitespaces and precompiled_charsmap only for its unigram model.
import { show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import { END_OF_TURN_TOKENS, endOfGenerationIds, looksLikeControl } from "../../formats/transformers/generation.js";
import { parseDefinition, trimStart } from "../../formats/transformers/tokenizer-json.js";
import type { GgufValue } from "../../gguf.js";
import { GgmlError } from "../../index.js";
import { GgufVocabulary, type TokenType, vocabularyError } from "./gguf-vocabulary.js";
import { tokenizerJsonCodec } from "./huggingface.js";
import { bertNormalizer, charsmapNormalizer, lowerCase, sequence, stripAccents } from "./normalizers.js";
import {
  bertWords,
  ggufPreTokenizer,
  METASPACE,
  metaspace,
  metaspaceSplitter,
  regexSplitter,
} from "./pre-tokenizers.js";
import {
  bpeMerge,
  byteFallback,
  fromByteLevel,
  type MergeRank,
  toByteLevel,
  unigramEncoder,
  wordPiece,
} from "./subwords.js";
import { Tokenizer } from "./tokenizer.js";
import { NAMED_TOKENS, type TextCodec, tokenSplitter, wordAppender } from "./vocabulary.js";

/** How one kind of tokenizer encodes text that has no special tokens, and decodes its ordinary tokens. */
interface TokenizerModel extends Pick<TextCodec, "prefixTokens" | "suffixTokens"> {
  readonly isBpe?: boolean;
  normalize?(text: string): string;
  preTokenize(text: string, startsText: boolean): Iterable<string>;
  encodeWord(word: string): number[];
  bytes(piece: string, startsText: boolean): Uint8Array;
}

type GgufValues = ReadonlyMap<string, GgufValue>;

const TOKENIZER_MODELS = new Map<GgufValue, (vocab: GgufVocabulary) => TokenizerModel>([
  ["llama", sentencePieceBpe],
  ["gpt2", byteLevelBpe],
  ["bert", bertWordPiece],
  ["t5", sentencePieceUnigram],
]);

const USUAL_PIECES: Readonly<Record<string, string>> = { bos: "<s>", eos: "</s>", unknown: "<unk>" };
const utf8 = new TextEncoder();
const TOKENIZER_JSON = "tokenizer.huggingface.json";

/** A file holds a whole tokenizer.json where GGUF's own keys cannot describe its tokenizer. */
export async function readGgufTokenizer(metadata: GgufValues): Promise<Tokenizer> {
  const definition = metadata.get(TOKENIZER_JSON);
  if (definition !== undefined) {
    const codec = await tokenizerJsonCodec(parseDefinition(TOKENIZER_JSON, parseJson(definition)));
    return tokenizerFromGguf(metadata, codec);
  }
  const tokenizer = tokenizerFromGguf(metadata);
  if (metadata.get("tokenizer.ggml.model") === "gpt2" && !metadata.get("tokenizer.ggml.pre")) {
    const problem = 'the GGUF file has no tokenizer.ggml.pre, so text is cut into words by the rules "default"';
    const fix = "convert the model again, or set the key with ggml-ts edit";
    console.warn(
      `ggml-ts: warning: ${problem}, which may not be the model's and would then degrade its output; ${fix}`,
    );
  }
  return tokenizer;
}

function parseJson(text: GgufValue): unknown {
  try {
    return JSON.parse(String(text));
  } catch (cause) {
    throw new GgmlError("FORMAT", `${TOKENIZER_JSON} in the GGUF file is not JSON; convert the model again`, { cause });
  }
}

export function tokenizerFromGguf(metadata: GgufValues, given?: TextCodec): Tokenizer {
  const build = modelBuilder(metadata.get("tokenizer.ggml.model"));
  const vocab = new GgufVocabulary(metadata);
  const declared = (role: string): number | undefined => vocab.declaredIds(role)[0];
  const byPiece = endOfGenerationIds((piece) => vocab.ids.get(piece), declared);
  const codec = given ?? ggufCodec(vocab, build(vocab), new Set(byPiece), metadata.get("general.name"));
  return new Tokenizer({
    ...codec,
    endTokens: [...["eos", "eot", "eom"].flatMap((role) => vocab.declaredIds(role)), ...byPiece],
    chatTemplates: ggufTemplates(metadata),
    namedTokens: Object.entries(NAMED_TOKENS).map(([variable, key]) => {
      const token = metadata.get(`tokenizer.ggml.${key}_token_id`) ?? vocab.ids.get(USUAL_PIECES[key]);
      return [variable, vocab.pieces[Number(token)]];
    }),
  });
}

function ggufTemplates(metadata: GgufValues): Map<string, unknown> {
  const templates = new Map<string, unknown>();
  for (const [key, value] of metadata) {
    const match = /^tokenizer\.chat_template(?:\.(.+))?$/.exec(key);
    if (match) templates.set(match[1] ?? "default", value);
  }
  return templates;
}

function ggufCodec(
  vocab: GgufVocabulary,
  model: TokenizerModel,
  ends: Set<number>,
  name: GgufValue | undefined,
): TextCodec {
  // An ordinary token that only looks like an end token, as </s> does in Qwen's vocabulary, stays ordinary.
  const typeOf = (token: number): TokenType => {
    const type = vocab.type(token);
    return END_OF_TURN_TOKENS.has(vocab.pieces[token]) || (type === "user-defined" && ends.has(token))
      ? "control"
      : type;
  };
  const [userDefined, special] = [new Map<string, number>(), new Map<string, number>()];
  vocab.pieces.forEach((piece, token) => {
    const type = typeOf(token);
    if (type === "user-defined") userDefined.set(piece, token);
    if (type === "user-defined" || type === "control" || type === "unknown") special.set(piece, token);
  });
  const [splitPlain, splitSpecial] = [userDefined, special].map((tokens) => tokenSplitter(tokens));
  const rstrips = rstripTokens(name, special);
  const normalize = sequence([
    vocab.flag("normalizer.nfc", false) && ((text): string => text.normalize("NFC")),
    model.normalize ?? false,
    vocab.flag("normalizer.strip_accents", false) && stripAccents,
    vocab.flag("normalizer.lowercase", false) && lowerCase,
  ]);

  return {
    prefixTokens: model.prefixTokens,
    suffixTokens: model.suffixTokens,
    controlTokens: new Map([...special].filter(([piece]) => !userDefined.has(piece) || looksLikeControl(piece))),
    longestToken: model.isBpe ? vocab.pieces.reduce((max, { length }) => Math.max(max, length), 0) : undefined,
    encode(text: string, parseSpecial: boolean): number[] {
      const tokens: number[] = [];
      const append = wordAppender(tokens, model.encodeWord);
      for (const part of (parseSpecial ? splitSpecial : splitPlain)(text)) {
        if (typeof part === "number") tokens.push(part);
        else {
          const rest = normalize(rstrips.has(tokens[tokens.length - 1]) ? trimStart(part) : part);
          if (rest) for (const word of model.preTokenize(rest, tokens.length === 0)) append(word);
        }
      }
      return tokens;
    },
    bytes(token: number, startsText: boolean): Uint8Array {
      const type = token < vocab.pieces.length ? typeOf(token) : "unused";
      if (type === "user-defined") return utf8.encode(vocab.pieces[token]);
      return type === "normal" || type === "byte" ? model.bytes(vocab.pieces[token], startsText) : new Uint8Array();
    },
  };
}

function modelBuilder(model: GgufValue | undefined): (vocab: GgufVocabulary) => TokenizerModel {
  if (typeof model !== "string") {
    throw new GgmlError("FORMAT", "the file has no vocabulary: tokenizer.ggml.model is missing, or is not a string");
  }
  const build = TOKENIZER_MODELS.get(model);
  if (build) return build;
  const known = "llama (SentencePiece), gpt2 (byte-level BPE), bert (WordPiece) and t5 (unigram)";
  throw new GgmlError("UNSUPPORTED", `tokenizer.ggml.model is ${show(model)}; the supported tokenizers are ${known}`);
}

/** Phi-3's chat tokens strip the white space after them. GGUF has no key for that, so the model's name decides. */
function rstripTokens(modelName: GgufValue | undefined, special: ReadonlyMap<string, number>): Set<number> {
  if (typeof modelName !== "string" || !/phi-?3/i.test(modelName)) return new Set();
  const others = ["<unk>", "<s>", "<|endoftext|>"];
  return new Set([...special].filter(([piece]) => !others.includes(piece)).map(([, token]) => token));
}

function byteLevelBpe(vocab: GgufVocabulary): TokenizerModel {
  const pre = ggufPreTokenizer(vocab.text("pre") || "default");
  if ((vocab.prependScheme() ?? "never") !== "never") {
    throw new GgmlError("UNSUPPORTED", "tokenizer.ggml.metaspace.prepend_scheme is not supported for byte-level BPE");
  }
  const ignoresMerges = vocab.flag("ignore_merges", pre.ignoresMerges ?? false);
  const ranks = readRanks(vocab);
  const rankOf: MergeRank = (left, right) => ranks.get(`${left} ${right}`);

  const encodeWord = (word: string): number[] => {
    const mapped = toByteLevel(word);
    if (ignoresMerges && vocab.ids.has(mapped)) return [vocab.ids.get(mapped) as number];
    // Some vocabularies lack a few bytes. The models were trained with those bytes left out.
    const symbols = [...mapped].filter((symbol) => vocab.ids.has(symbol));
    return bpeMerge(symbols, rankOf).map((piece) => vocab.ids.get(piece) as number);
  };

  return {
    prefixTokens: vocab.addedTokens("bos", "<|endoftext|>", pre.addsBos ?? false),
    suffixTokens: vocab.addedTokens("eos", "<|endoftext|>", false),
    isBpe: true,
    preTokenize: regexSplitter(pre),
    encodeWord,
    bytes: fromByteLevel,
  };
}

function readRanks(vocab: GgufVocabulary): Map<string, number> {
  const ranks = new Map<string, number>();
  const merges = vocab.strings("merges");
  // Backwards, so that a repeated merge keeps its first rank.
  for (let rank = merges.length - 1; rank >= 0; rank--) {
    const merge = merges[rank];
    const gap = merge.indexOf(" ", 1);
    if (gap < 0 || !vocab.ids.has(merge.slice(0, gap) + merge.slice(gap + 1))) {
      throw vocabularyError(
        `merges[${rank}]`,
        `is ${show(merge)}, which is not two parts of a token with a space between`,
      );
    }
    ranks.set(merge, rank);
  }
  return ranks;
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
      : (text: string): string => (addsSpace ? ` ${text}` : text).replaceAll(" ", METASPACE),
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

function sentencePieceBpe(vocab: GgufVocabulary): TokenizerModel {
  const { mark, fallBack, bytes } = sentencePieceSteps(vocab, true);
  const scores = vocab.scores();
  const split = metaspaceSplitter(vocab.pieces);
  // Scores only approximate the merges of a tokenizer.json, so the merges decide if the file kept them.
  const merges = vocab.has("merges") ? vocab.strings("merges") : [];
  const ranks = new Map(merges.map((merge, rank) => [merge, rank]));
  const rankOf: MergeRank = (left, right) => {
    const token = vocab.ids.get(left + right);
    if (token === undefined) return undefined;
    return ranks.size > 0 ? ranks.get(`${left} ${right}`) : -(scores?.[token] ?? 0);
  };
  return {
    prefixTokens: vocab.addedTokens("bos", "<s>", true),
    suffixTokens: vocab.addedTokens("eos", "</s>", false),
    isBpe: true,
    preTokenize: (text: string, startsText: boolean): string[] => split(mark(text, startsText)),
    encodeWord: (word: string): number[] =>
      bpeMerge(word, rankOf).flatMap((piece) => vocab.ids.get(piece) ?? fallBack(piece)),
    bytes,
  };
}

function sentencePieceUnigram(vocab: GgufVocabulary): TokenizerModel {
  const { addsSpace, mark, fallBack, bytes } = sentencePieceSteps(vocab, false);
  const scores = vocab.scores();
  if (!scores) throw vocabularyError("scores", "is missing");
  const split = metaspaceSplitter(vocab.pieces);
  const ids = new Map([...vocab.ids].filter(([, token]) => vocab.type(token) === "normal"));
  const markWord = metaspace(METASPACE, addsSpace ? "always" : "never");
  const joinsSpaces = vocab.flag("remove_extra_whitespaces", false);
  return {
    prefixTokens: vocab.addedTokens("bos", "<s>", false),
    suffixTokens: vocab.addedTokens("eos", "</s>", true),
    normalize: charsmapNormalizer(vocab.bytes("precompiled_charsmap")),
    preTokenize(text: string, startsText: boolean): string[] {
      if (!joinsSpaces) return split(mark(text, startsText));
      const words = text.match(/\P{White_Space}+/gu) ?? [];
      return words.flatMap((word, i) => markWord(i > 0 && !addsSpace ? ` ${word}` : word, true).split(/(?=▁)/));
    },
    // Only normal tokens keep their scores: the padding token's would lower the score of unknown text.
    encodeWord: unigramEncoder(
      ids,
      scores.map((score, token) => (vocab.type(token) === "normal" ? score : 0)),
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
    normalize: bertNormalizer(new Config("the GGUF file", { lowercase, strip_accents })),
    preTokenize: bertWords,
    encodeWord: (word: string): number[] => wordPiece(word, MAX_WORD_LENGTH, idOf) ?? [unknown],
    bytes: metaspaceBytes,
  };
}
