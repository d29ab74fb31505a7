// The subword algorithms that cut one word into tokens: BPE, unigram and WordPiece. Also SentencePiece's byte
// fallback, for text that has no token.
import type { PieceTable } from "../../formats/transformers/pieces.js";

/** The priority of merging two adjacent symbols, lowest first. Undefined if they do not merge. */
export type MergeRank = (left: string, right: string) => number | undefined;

/**
 * BPE in O(n log n): starts from characters, and merges the pair of lowest rank, the leftmost on a tie, until none is
 * left. A tournament tree over the pairs keeps that pair at its root.
 */
export function bpeMerge(
  word: Iterable<string>,
  rankOf: MergeRank,
  join = (left: string, right: string): string => left + right,
): string[] {
  const symbols: string[] = [];
  for (const char of word) symbols.push(char);
  const { length } = symbols;
  if (length < 2) return symbols;
  // A merged symbol stays at the index of its first character. Pair i is symbol i and the one after it.
  const next = new Array<number>(length);
  const previous = new Array<number>(length);
  const ranks = new Array<number | undefined>(length);
  const tree = new Array<number>(2 * length);
  for (let i = 0; i < length; i++) {
    next[i] = i + 1;
    previous[i] = i - 1;
    ranks[i] = i + 1 < length ? rankOf(symbols[i], symbols[i + 1]) : undefined;
    tree[length + i] = i;
  }
  for (let node = length - 1; node > 0; node--) tree[node] = winner(ranks, tree[2 * node], tree[2 * node + 1]);

  for (let left = tree[1]; ranks[left] !== undefined; left = tree[1]) {
    const right = next[left];
    const before = previous[left];
    const after = next[right];
    symbols[left] = join(symbols[left], symbols[right]);
    next[left] = after;
    if (after < length) previous[after] = left;
    rerank(tree, ranks, right, undefined);
    rerank(tree, ranks, left, after < length ? rankOf(symbols[left], symbols[after]) : undefined);
    if (before >= 0) rerank(tree, ranks, before, rankOf(symbols[before], symbols[left]));
  }
  const merged: string[] = [];
  for (let i = 0; i < length; i = next[i]) merged.push(symbols[i]);
  return merged;
}

/** In the tree, pair i is the leaf `ranks.length + i`, and node k holds the winner of nodes 2k and 2k + 1. */
function rerank(tree: number[], ranks: (number | undefined)[], pair: number, rank: number | undefined): void {
  if (ranks[pair] === rank) return;
  ranks[pair] = rank;
  for (let node = (ranks.length + pair) >> 1; node > 0; node >>= 1) {
    tree[node] = winner(ranks, tree[2 * node], tree[2 * node + 1]);
  }
}

function winner(ranks: readonly (number | undefined)[], a: number, b: number): number {
  const rankA = ranks[a];
  const rankB = ranks[b];
  return rankB === undefined || (rankA !== undefined && (rankA === rankB ? a < b : rankA < rankB)) ? a : b;
}

/** How far below the worst token an unknown character scores, as in SentencePiece. */
const UNKNOWN_PENALTY = 10;

/**
 * The unigram model: Viterbi search for the segmentation with the highest sum of scores.
 * @param scoreOf Undefined for a token that no text may give.
 */
export function unigramEncoder(
  ids: PieceTable,
  scoreOf: (token: number) => number | undefined,
  encodeUnknown: (text: string) => number[],
): (word: string) => number[] {
  let worst = 0;
  for (let token = 0; token < ids.length; token++) worst = Math.min(worst, scoreOf(token) ?? 0);
  const unknownScore = worst - UNKNOWN_PENALTY;
  const longestByInitial = ids.longestByInitial();
  return (word: string): number[] => {
    // For each prefix of the word: the best path's score, its last token (-1 if unknown), and where that token starts.
    const best = new Float64Array(word.length + 1).fill(Number.NEGATIVE_INFINITY, 1);
    const [starts, tokens] = [new Int32Array(best.length), new Int32Array(best.length)];
    const relax = (start: number, end: number, token: number, score: number): void => {
      if (best[start] + score <= best[end]) return;
      best[end] = best[start] + score;
      starts[end] = start;
      tokens[end] = token;
    };
    for (let start = 0, next = 0; start < word.length; start = next) {
      next = start + ((word.codePointAt(start) as number) > 0xffff ? 2 : 1);
      const last = Math.min(word.length, Math.max(next, start + longestByInitial[word.charCodeAt(start)]));
      for (let end = next; end <= last; end++) {
        const token = ids.get(word.slice(start, end));
        const score = token === undefined ? undefined : scoreOf(token);
        if (score !== undefined) relax(start, end, token as number, score);
        else if (end === next) relax(start, end, -1, unknownScore);
      }
    }
    const reversed: number[] = [];
    for (let end = word.length, start = end; end > 0; end = start) {
      start = starts[end];
      if (tokens[end] >= 0) reversed.push(tokens[end]);
      else {
        while (start > 0 && tokens[start] < 0) start = starts[start];
        for (const token of encodeUnknown(word.slice(start, end)).reverse()) reversed.push(token);
      }
    }
    return reversed.reverse();
  };
}

/** WordPiece: greedy longest match first. Undefined for a word of over `maxChars` characters, or with no match. */
export function wordPiece(
  word: string,
  maxChars: number,
  idOf: (piece: string, startsWord: boolean) => number | undefined,
): number[] | undefined {
  if (word.length > maxChars && (word.length > 2 * maxChars || [...word].length > maxChars)) return undefined;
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

const utf8 = new TextEncoder();
const ALL_BYTES = Array.from({ length: 256 }, (_, byte) => byte);

/** Encodes a text as byte tokens such as <0x0A>, or gives undefined if the vocabulary lacks one of them. */
export function byteFallback(ids: PieceTable): (text: string) => number[] | undefined {
  const ofByte = ALL_BYTES.map((byte) => ids.get(`<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`));
  return (text) => {
    const tokens = Array.from(utf8.encode(text), (byte) => ofByte[byte]);
    return tokens.every((token) => token !== undefined) ? tokens : undefined;
  };
}
