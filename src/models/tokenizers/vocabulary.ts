// The interface between `Tokenizer` and its two formats (gguf.ts and huggingface.ts), and the steps that both share.
//
// Encoding goes: split out the special tokens, normalise, pre-tokenise into words, and cut each word into subwords.
// As in SentencePiece, a token's "piece" is its string in the vocabulary.

/** Encodes and decodes text. */
export interface TextCodec {
  /** The tokens added before and after every text, such as BOS. */
  readonly prefixTokens: readonly number[];
  readonly suffixTokens: readonly number[];
  /** By piece. In a chat, only the template may write these. */
  readonly controlTokens: ReadonlyMap<string, number>;
  /** In UTF-16 units. Set only for BPE: the others can give one unknown token for a word of any length. */
  readonly longestToken?: number;
  /** transformers' `split_special_tokens`: `parseSpecial` then defaults to false. */
  readonly splitsSpecial?: boolean;
  /** Truncation keeps the end of a text. */
  readonly truncatesLeft?: boolean;
  /** Adds no prefix or suffix. Without `parseSpecial`, a control token's piece in the text is ordinary text. */
  encode(text: string, parseSpecial: boolean): number[];
  /** A token's UTF-8, which may be part of a character. Control tokens and unused ids have none. */
  bytes(token: number, startsText: boolean): Uint8Array;
}

/** A codec, with what the model's other files or keys say about generation and chat. */
export interface Vocabulary extends TextCodec {
  /** The tokens that end generation: those that the files declare, and then those recognised by their piece. */
  readonly endTokens: readonly number[];
  /** By name; most models have only "default". Each is checked when used, so a broken one stops only chats. */
  readonly chatTemplates: ReadonlyMap<string, unknown>;
  /** Template variables such as `bos_token`, with their pieces where the model has them. */
  readonly namedTokens: readonly (readonly [string, string | undefined])[];
}

/** Text that is still to be encoded, or a token id. */
export type Segment = string | number;

/** The tokens that a template knows by name, with GGUF's name for each. The misspelling is GGUF's. */
export const NAMED_TOKENS = {
  bos_token: "bos",
  eos_token: "eos",
  unk_token: "unknown",
  sep_token: "seperator",
  pad_token: "padding",
  cls_token: "cls",
  mask_token: "mask",
};

/** Splits a text at the given tokens, by leftmost-longest match. A match that `accepts` rejects stays text. */
export function tokenSplitter(
  tokens: ReadonlyMap<string, number>,
  accepts?: (token: number, text: string, start: number, end: number) => boolean,
): (text: string) => Segment[] {
  if (tokens.size === 0) return (text) => (text ? [text] : []);
  const lengthSets = new Map<string, Set<number>>();
  for (const piece of tokens.keys()) {
    lengthSets.set(piece[0], (lengthSets.get(piece[0]) ?? new Set<number>()).add(piece.length));
  }
  const lengthsByInitial = new Map([...lengthSets].map(([initial, set]) => [initial, [...set].sort((a, b) => b - a)]));

  return (text: string): Segment[] => {
    const parts: Segment[] = [];
    let start = 0;
    for (let at = 0; at < text.length; at = Math.max(at + 1, start)) {
      for (const length of lengthsByInitial.get(text[at]) ?? []) {
        const token = tokens.get(text.slice(at, at + length));
        if (token === undefined || at + length > text.length) continue;
        if (accepts && !accepts(token, text, at, at + length)) {
          at += length - 1;
          break;
        }
        if (at > start) parts.push(text.slice(start, at));
        parts.push(token);
        start = at + length;
        break;
      }
    }
    if (start < text.length) parts.push(text.slice(start));
    return parts;
  };
}

const MAX_CACHED_WORDS = 2 ** 20;

/** Gives a function that appends a word's tokens to `tokens`, through a cache of the words that it has encoded. */
export function wordAppender(tokens: number[], encodeWord: (word: string) => number[]): (word: string) => void {
  const cache = new Map<string, number[]>();
  return (word: string): void => {
    let encoded = cache.get(word);
    if (encoded === undefined) {
      encoded = encodeWord(word);
      if (cache.size < MAX_CACHED_WORDS) cache.set(word, encoded);
    }
    for (const token of encoded) tokens.push(token);
  };
}

/** Prepends the prefix unless the tokens already start with it, so that no text gets two BOS tokens. */
export function withPrefix(prefix: readonly number[], tokens: number[]): number[] {
  return prefix.every((token, i) => tokens[i] === token) ? tokens : [...prefix, ...tokens];
}
