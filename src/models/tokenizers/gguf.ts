// Tokenizers from a GGUF file's metadata.
//
// Ignored, since they change no id of a single text: add_sep_token and token_type_count, which are for pairs,
// clean_spaces, and the tokens that lay out a fill-in-the-middle prompt. As in llama.cpp, add_space_prefix counts only
// for SentencePiece, and remove_extra_whitespaces and precompiled_charsmap only for its unigram model.

import { show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import { END_OF_TURN_TOKENS, endOfGenerationIds } from "../../formats/transformers/generation.js";
import { parseDefinition, trimStart } from "../../formats/transformers/tokenizer-json.js";
import type { GgufValue } from "../../gguf.js";
import { GgmlError } from "../../index.js";
import { damaged, type Scheme, type TokenKind, TokenTable } from "./gguf-vocabulary.js";
import { codecOf, type TextCodec } from "./huggingface.js";
import { bertNormalizer, bertWords, inTurn, lowerCase, metaspace, stripAccents } from "./normalizers.js";
import { wordRules, wordSplitter } from "./pre-tokenizers.js";
import { byteLevelBytes, byteLevelSpelling, charsmapNormalizer, mergeByRank, unigramEncoder } from "./subwords.js";
import { Tokenizer, wordAppender } from "./tokenizer.js";
import { ggufTemplates, literalSplitter, looksLikeControl, NAMED_TOKENS } from "./vocabulary.js";

type Metadata = ReadonlyMap<string, GgufValue>;

const SCHEMES = new Map<GgufValue, (table: TokenTable) => Scheme>([
  ["llama", sentencePiece],
  ["gpt2", bytePairs],
  ["bert", wordPiece],
  ["t5", unigram],
]);

const USUAL_SPELLINGS: Readonly<Record<string, string>> = { bos: "<s>", eos: "</s>", unknown: "<unk>" };
const DEFINITION = "tokenizer.huggingface.json";

/** A file holds a whole tokenizer.json where GGUF's own keys cannot describe its tokenizer. */
export async function readGgufTokenizer(
  metadata: Metadata,
  warn: (message: string) => void = (message): void => console.warn(`ggml-ts: warning: ${message}`),
): Promise<Tokenizer> {
  const definition = metadata.get(DEFINITION);
  if (definition !== undefined) {
    return tokenizerFromGguf(metadata, await codecOf(parseDefinition(DEFINITION, parseJson(definition))));
  }
  const tokenizer = tokenizerFromGguf(metadata);
  if (metadata.get("tokenizer.ggml.model") === "gpt2" && !metadata.get("tokenizer.ggml.pre")) {
    const fault = 'the GGUF file has no tokenizer.ggml.pre, so text is cut into words by the rules "default"';
    const fix = "convert the model again, or set the key with ggml-ts edit";
    warn(`${fault}, which may not be the model's and would then degrade its output; ${fix}`);
  }
  return tokenizer;
}

function parseJson(text: GgufValue): unknown {
  try {
    return JSON.parse(String(text));
  } catch (cause) {
    throw new GgmlError("FORMAT", `${DEFINITION} in the GGUF file is not JSON; convert the model again`, { cause });
  }
}

export function tokenizerFromGguf(metadata: Metadata, given?: TextCodec): Tokenizer {
  const build = schemeOf(metadata.get("tokenizer.ggml.model"));
  const table = new TokenTable(metadata);
  const declared = (role: string): number | undefined => table.declared(role)[0];
  const spelt = endOfGenerationIds((spelling) => table.ids.get(spelling), declared);
  const { controls, ...codec } =
    given ?? schemeCodec(table, build(table), new Set(spelt), metadata.get("general.name"));
  return new Tokenizer({
    ...codec,
    endTokens: [...["eos", "eot", "eom"].flatMap((role) => table.declared(role)), ...spelt],
    chat: {
      controls,
      templates: ggufTemplates(metadata),
      namedTokens: Object.entries(NAMED_TOKENS).map(([variable, key]) => {
        const token = metadata.get(`tokenizer.ggml.${key}_token_id`) ?? table.ids.get(USUAL_SPELLINGS[key]);
        return [variable, table.spellings[Number(token)]];
      }),
    },
  });
}

function schemeCodec(table: TokenTable, scheme: Scheme, ends: Set<number>, name: GgufValue | undefined): TextCodec {
  // An ordinary token that only looks like an end, as </s> does in Qwen's vocabulary, stays ordinary in a text.
  const kindOf = (token: number): TokenKind => {
    const kind = table.kind(token);
    return END_OF_TURN_TOKENS.has(table.spellings[token]) || (kind === "user-defined" && ends.has(token))
      ? "control"
      : kind;
  };
  const [userDefined, special] = [new Map<string, number>(), new Map<string, number>()];
  table.spellings.forEach((spelling, token) => {
    const kind = kindOf(token);
    if (kind === "user-defined") userDefined.set(spelling, token);
    if (kind === "user-defined" || kind === "control" || kind === "unknown") special.set(spelling, token);
  });
  const [splitPlain, splitSpecial] = [userDefined, special].map((tokens) => literalSplitter(tokens));
  const swallowsSpace = spaceSwallowers(name, special);
  const normalize = inTurn([
    table.flag("normalizer.nfc", false) && ((text): string => text.normalize("NFC")),
    scheme.normalize ?? false,
    table.flag("normalizer.strip_accents", false) && stripAccents,
    table.flag("normalizer.lowercase", false) && lowerCase,
  ]);

  return {
    opening: scheme.opening,
    closing: scheme.closing,
    controls: new Map([...special].filter(([spelling]) => !userDefined.has(spelling) || looksLikeControl(spelling))),
    longestToken: scheme.isBpe ? table.spellings.reduce((most, { length }) => Math.max(most, length), 0) : undefined,
    encode(text: string, parseSpecial: boolean): number[] {
      const tokens: number[] = [];
      const append = wordAppender(tokens, scheme.encodeWord);
      for (const part of (parseSpecial ? splitSpecial : splitPlain)(text)) {
        if (typeof part === "number") tokens.push(part);
        else {
          const rest = normalize(swallowsSpace.has(tokens[tokens.length - 1]) ? trimStart(part) : part);
          if (rest) for (const word of scheme.words(rest, tokens.length === 0)) append(word);
        }
      }
      return tokens;
    },
    bytes(token: number, startsText: boolean): Uint8Array {
      const kind = token < table.spellings.length ? kindOf(token) : "unused";
      if (kind === "user-defined") return new TextEncoder().encode(table.spellings[token]);
      return kind === "normal" || kind === "byte" ? scheme.bytes(table.spellings[token], startsText) : new Uint8Array();
    },
  };
}

function schemeOf(model: GgufValue | undefined): (table: TokenTable) => Scheme {
  if (typeof model !== "string") {
    throw new GgmlError("FORMAT", "the file has no vocabulary: tokenizer.ggml.model is missing, or is not a string");
  }
  const scheme = SCHEMES.get(model);
  if (scheme) return scheme;
  const known = "llama (SentencePiece), gpt2 (byte-level BPE), bert (WordPiece) and t5 (unigram)";
  throw new GgmlError("UNSUPPORTED", `tokenizer.ggml.model is ${show(model)}; the supported tokenizers are ${known}`);
}

/** Phi-3's chat tokens take the white space after them. GGUF has no key for that, so the model's name decides. */
function spaceSwallowers(modelName: GgufValue | undefined, special: ReadonlyMap<string, number>): Set<number> {
  if (typeof modelName !== "string" || !/phi-?3/i.test(modelName)) return new Set();
  const others = ["<unk>", "<s>", "<|endoftext|>"];
  return new Set([...special].filter(([spelling]) => !others.includes(spelling)).map(([, token]) => token));
}

// Byte-level BPE, which GGUF calls "gpt2".

export function bytePairs(table: TokenTable): Scheme {
  const rules = wordRules(table.text("pre") || "default");
  if ((table.prependScheme() ?? "never") !== "never") {
    throw new GgmlError("UNSUPPORTED", "tokenizer.ggml.metaspace.prepend_scheme is not supported for byte-level BPE");
  }
  const takesWholeWords = table.flag("ignore_merges", rules.takesWholeWords ?? false);
  const ranks = readRanks(table);
  const rankOf = (left: string, right: string): number | undefined => ranks.get(`${left} ${right}`);

  const encodeWord = (word: string): number[] => {
    const spelling = byteLevelSpelling(word);
    if (takesWholeWords && table.ids.has(spelling)) return [table.ids.get(spelling) as number];
    // Some vocabularies lack a few bytes. The models were trained with those bytes left out.
    const symbols = [...spelling].filter((symbol) => table.ids.has(symbol));
    return mergeByRank(symbols, rankOf).map((piece) => table.ids.get(piece) as number);
  };

  return {
    opening: table.added("bos", "<|endoftext|>", rules.addsStart ?? false),
    closing: table.added("eos", "<|endoftext|>", false),
    isBpe: true,
    words: wordSplitter(rules),
    encodeWord,
    bytes: byteLevelBytes,
  };
}

function readRanks(table: TokenTable): Map<string, number> {
  const ranks = new Map<string, number>();
  const merges = table.strings("merges");
  // Backwards, so that a repeated merge keeps its first rank.
  for (let rank = merges.length - 1; rank >= 0; rank--) {
    const merge = merges[rank];
    const gap = merge.indexOf(" ", 1);
    if (gap < 0 || !table.ids.has(merge.slice(0, gap) + merge.slice(gap + 1))) {
      throw damaged(`merges[${rank}]`, `is ${show(merge)}, which is not two parts of a token with a space between`);
    }
    ranks.set(merge, rank);
  }
  return ranks;
}

// SentencePiece's two models in GGUF: BPE, which it calls "llama", and unigram, which it calls "t5".

/** Stands for a space, or for the start of a word. */
export const WORD_MARK = "▁";
const WORD_START = new RegExp(`(?<=[^${WORD_MARK}])(?=${WORD_MARK})`);
const BYTE_SPELLING = /^<0x([\dA-F]{2})>$/;
const utf8 = new TextEncoder();

export function markedBytes(spelling: string, dropsFirstSpace: boolean): Uint8Array {
  const text = spelling.replaceAll(WORD_MARK, " ");
  return utf8.encode(dropsFirstSpace ? text.replace(/^ /, "") : text);
}

/** Cuts a marked text before each word, unless some token reaches across such a place. */
export function wordCutter(spellings: Iterable<string>): (marked: string) => string[] {
  for (const spelling of spellings) if (WORD_START.test(spelling)) return (marked) => [marked];
  return (marked) => marked.split(WORD_START);
}

/** Spells a text with tokens such as <0x0A>, if the vocabulary has each that it needs. */
export function byteTokens(ids: ReadonlyMap<string, number>): (text: string) => number[] | undefined {
  const ofByte = Array.from({ length: 256 }, (_, byte) =>
    ids.get(`<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`),
  );
  return (text) => {
    const tokens = Array.from(utf8.encode(text), (byte) => ofByte[byte]);
    return tokens.every((token) => token !== undefined) ? tokens : undefined;
  };
}

/** What the two models share: how spaces are marked, and what stands for text without a token. */
function markedScheme(table: TokenTable, addsSpaceByDefault: boolean) {
  const addsSpace = table.flag("add_space_prefix", addsSpaceByDefault);
  const scheme = table.prependScheme();
  const asBytes = byteTokens(table.ids);
  const unknown = table.role("unknown", "<unk>");
  return {
    addsSpace,
    // SentencePiece adds a space even before another. transformers, whose files name a scheme, does not.
    mark: scheme
      ? metaspace(WORD_MARK, addsSpace ? scheme : "never")
      : (text: string): string => (addsSpace ? ` ${text}` : text).replaceAll(" ", WORD_MARK),
    fallBack(text: string): number[] {
      const tokens = asBytes(text) ?? (unknown === undefined ? undefined : [unknown]);
      if (tokens) return tokens;
      throw damaged("tokens", `has no token for ${show(text)}, for its bytes, or for unknown text`);
    },
    bytes(spelling: string, startsText: boolean): Uint8Array {
      const hex = BYTE_SPELLING.exec(spelling)?.[1];
      return hex ? Uint8Array.of(Number.parseInt(hex, 16)) : markedBytes(spelling, startsText && addsSpace);
    },
  };
}

export function sentencePiece(table: TokenTable): Scheme {
  const { mark, fallBack, bytes } = markedScheme(table, true);
  const scores = table.scores();
  const cut = wordCutter(table.spellings);
  // Scores only approximate the merges of a tokenizer.json, so a file that kept those is read by them.
  const merges = table.has("merges") ? table.strings("merges") : [];
  const ranks = new Map(merges.map((merge, rank) => [merge, rank]));
  const rankOf = (left: string, right: string): number | undefined => {
    const token = table.ids.get(left + right);
    if (token === undefined) return undefined;
    return ranks.size > 0 ? ranks.get(`${left} ${right}`) : -(scores?.[token] ?? 0);
  };
  return {
    opening: table.added("bos", "<s>", true),
    closing: table.added("eos", "</s>", false),
    isBpe: true,
    words: (text: string, startsText: boolean): string[] => cut(mark(text, startsText)),
    encodeWord: (word: string): number[] =>
      mergeByRank(word, rankOf).flatMap((piece) => table.ids.get(piece) ?? fallBack(piece)),
    bytes,
  };
}

export function unigram(table: TokenTable): Scheme {
  const { addsSpace, mark, fallBack, bytes } = markedScheme(table, false);
  const scores = table.scores();
  if (!scores) throw damaged("scores", "is missing");
  const cut = wordCutter(table.spellings);
  const ids = new Map([...table.ids].filter(([, token]) => table.kind(token) === "normal"));
  const markWord = metaspace(WORD_MARK, addsSpace ? "always" : "never");
  const joinsSpaces = table.flag("remove_extra_whitespaces", false);
  return {
    opening: table.added("bos", "<s>", false),
    closing: table.added("eos", "</s>", true),
    normalize: charsmapNormalizer(table.bytes("precompiled_charsmap")),
    words(text: string, startsText: boolean): string[] {
      if (!joinsSpaces) return cut(mark(text, startsText));
      const words = text.match(/\P{White_Space}+/gu) ?? [];
      return words.flatMap((word, i) => markWord(i > 0 && !addsSpace ? ` ${word}` : word, true).split(/(?=▁)/));
    },
    // The padding's score would lower that of unknown text.
    encodeWord: unigramEncoder(
      ids,
      scores.map((score, token) => (table.kind(token) === "normal" ? score : 0)),
      fallBack,
    ),
    bytes,
  };
}

// WordPiece, which GGUF calls "bert". GGUF marks the pieces that start a word, where BERT marks the others with ##.

/** In characters. A longer word is unknown. */
const LONGEST_WORD = 100;

/** Takes the longest piece again and again. Undefined for a word that is too long, or that has no such pieces. */
export function longestPieces(
  word: string,
  limit: number,
  idOf: (piece: string, startsWord: boolean) => number | undefined,
): number[] | undefined {
  if (word.length > limit && (word.length > 2 * limit || [...word].length > limit)) return undefined;
  const tokens: number[] = [];
  for (let start = 0, end = word.length; start < word.length; ) {
    if (end === start) return undefined;
    const token = idOf(word.slice(start, end), start === 0);
    if (token === undefined) end--;
    else {
      tokens.push(token);
      [start, end] = [end, word.length];
    }
  }
  return tokens;
}

export function wordPiece(table: TokenTable): Scheme {
  const unknown = table.requiredRole("unknown", "[UNK]");
  const lowercase = table.flag("normalizer.lowercase", true);
  const strip_accents = table.flag("normalizer.strip_accents", lowercase);
  const idOf = (piece: string, startsWord: boolean): number | undefined => {
    if (startsWord) return table.ids.get(WORD_MARK + piece);
    // A mark in the text itself does not start a word.
    return piece.length > 1 && piece[0] === WORD_MARK ? undefined : table.ids.get(piece);
  };
  return {
    // BERT needs both, whatever add_bos_token and add_eos_token say. The misspelling is GGUF's.
    opening: [table.role("cls", "[CLS]") ?? table.requiredRole("bos", "[CLS]")],
    closing: [table.requiredRole("seperator", "[SEP]")],
    normalize: bertNormalizer(new Config("the GGUF file", { lowercase, strip_accents })),
    words: bertWords,
    encodeWord: (word: string): number[] => longestPieces(word, LONGEST_WORD, idOf) ?? [unknown],
    bytes: markedBytes,
  };
}
