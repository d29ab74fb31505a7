// The interface between `Tokenizer` and its two formats (gguf.ts and huggingface.ts), and the steps that both share.
// As in SentencePiece, a token's "piece" is its string in the vocabulary.
import type { PairTemplate } from "../../formats/transformers/tokenizer-json.js";

/** A token with its place in a text, in UTF-16 units. */
export interface AlignedToken {
  readonly id: number;
  readonly start: number;
  readonly end: number;
  /** Counts the pre-tokenizer's words from 0. An added token is a word of its own. */
  readonly word: number;
}

/** Encodes and decodes text. */
export interface TextCodec {
  /** The tokens added before and after every text, such as BOS. */
  readonly prefixTokens: readonly number[];
  readonly suffixTokens: readonly number[];
  readonly pair: PairTemplate;
  /** By piece. In a chat, only the template may write these. */
  readonly controlTokens: ReadonlyMap<string, number>;
  /** In UTF-16 units. Set only for BPE: the others can give one unknown token for a word of any length. */
  readonly longestToken?: number;
  /** transformers' `split_special_tokens`: `parseSpecial` then defaults to false. */
  readonly splitsSpecial?: boolean;
  /** As in WordPiece, a piece tells whether it starts a word. */
  readonly marksSubwords?: boolean;
  readonly unknownToken?: number;
  /** Truncation keeps the end of a text. */
  readonly truncatesLeft?: boolean;
  /** Adds no prefix or suffix. Without `parseSpecial`, a control token's piece in the text is ordinary text. */
  encode(text: string, parseSpecial: boolean): number[];
  /** The same tokens as `encode`, with their places. Several times slower. */
  align(text: string, parseSpecial: boolean): AlignedToken[];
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

export interface TokenMatch {
  readonly token: number;
  start: number;
  end: number;
}

/** Finds the given tokens in a text, by leftmost-longest match. A match that `accepts` rejects stays text. */
export function tokenFinder(
  tokens: ReadonlyMap<string, number>,
  accepts?: (token: number, text: string, start: number, end: number) => boolean,
): (text: string) => TokenMatch[] {
  if (tokens.size === 0) return () => [];
  const lengthSets = new Map<string, Set<number>>();
  for (const piece of tokens.keys()) {
    lengthSets.set(piece[0], (lengthSets.get(piece[0]) ?? new Set<number>()).add(piece.length));
  }
  const lengthsByInitial = new Map([...lengthSets].map(([initial, set]) => [initial, [...set].sort((a, b) => b - a)]));

  return (text: string): TokenMatch[] => {
    const matches: TokenMatch[] = [];
    for (let at = 0; at < text.length; at++) {
      for (const length of lengthsByInitial.get(text[at]) ?? []) {
        const end = at + length;
        const token = tokens.get(text.slice(at, end));
        if (token === undefined || end > text.length) continue;
        if (accepts?.(token, text, at, end) ?? true) matches.push({ token, start: at, end });
        at = end - 1;
        break;
      }
    }
    return matches;
  };
}

/** Prepends the prefix unless the tokens already start with it, so that no text gets two BOS tokens. */
export function withPrefix(prefix: readonly number[], tokens: number[]): number[] {
  return prefix.every((token, i) => tokens[i] === token) ? tokens : [...prefix, ...tokens];
}
