// WordPiece, which GGUF calls "bert". GGUF marks the pieces that start a word, where BERT marks the others with ##.
import { Config } from "../../formats/transformers/config.js";
import { bertNormalizer, bertWords } from "./corrections.js";
import { markedBytes, WORD_MARK } from "./sentence-piece.js";
import type { Scheme, TokenTable } from "./token-table.js";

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
