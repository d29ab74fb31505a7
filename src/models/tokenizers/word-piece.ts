// WordPiece, which GGUF calls "bert". GGUF marks the pieces that start a word, where BERT marks the others with ##.
import { markedBytes, WORD_MARK } from "./sentence-piece.js";
import type { Scheme, TokenTable } from "./token-table.js";

const IGNORED = /(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\ufffd]/gu;
const IDEOGRAPHS = String.raw`\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}`;
const ALONE = String.raw`\p{P}$+<=>^\x60|~${IDEOGRAPHS}`;
const WORDS = new RegExp(String.raw`[${ALONE}]|[^${ALONE}\p{White_Space}]+`, "gu");

export function wordPiece(table: TokenTable): Scheme {
  const unknown = table.requiredRole("unknown", "[UNK]");
  const lowersCase = table.flag("normalizer.lowercase", true);
  const stripsAccents = table.flag("normalizer.strip_accents", lowersCase);
  const longest = table.spellings.reduce((most, { length }) => Math.max(most, length), 0);

  const normalize = (text: string): string => {
    const visible = text.replace(IGNORED, "");
    const plain = stripsAccents ? visible.normalize("NFD").replace(/\p{Mn}/gu, "") : visible;
    // BERT lowers one character at a time, so a sigma never takes its final form.
    return lowersCase ? plain.replaceAll("Σ", "σ").toLowerCase() : plain;
  };

  const longestPieces = (word: string): number[] => {
    const tokens: number[] = [];
    for (let start = 0; start < word.length; ) {
      let end = Math.min(word.length, start + longest);
      while (end > start && !table.ids.has(word.slice(start, end))) end--;
      if (end === start) return [unknown];
      tokens.push(table.ids.get(word.slice(start, end)) as number);
      start = end;
    }
    return tokens;
  };

  return {
    // BERT needs both, whatever add_bos_token and add_eos_token say. The misspelling is GGUF's.
    opening: [table.role("cls", "[CLS]") ?? table.requiredRole("bos", "[CLS]")],
    closing: [table.requiredRole("seperator", "[SEP]")],
    words: (text: string): string[] => normalize(text).match(WORDS) ?? [],
    encodeWord: (word: string): number[] => longestPieces(WORD_MARK + word),
    bytes: markedBytes,
  };
}
