// SentencePiece's two models in GGUF: BPE, which it calls "llama", and unigram, which it calls "t5".
import { show } from "../../base/values.js";
import { metaspace } from "./corrections.js";
import { mergeByRank } from "./merging.js";
import { damaged, type Scheme, type TokenTable } from "./token-table.js";
import { charsmapNormalizer, unigramEncoder } from "./unigram.js";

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
