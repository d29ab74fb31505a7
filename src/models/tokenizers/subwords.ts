import { GgmlError } from "../../index.js";

interface Piece {
  text: string;
  readonly position: number;
  previous?: Piece;
  next?: Piece;
  /** The merge with `next` that is still possible. Any other merge of this piece in the queue is out of date. */
  merge?: Merge;
}

interface Merge {
  readonly rank: number;
  readonly left: Piece;
}

const precedes = (a: Merge, b: Merge): boolean =>
  a.rank === b.rank ? a.left.position < b.left.position : a.rank < b.rank;

/** A binary heap. */
class MergeQueue {
  readonly #heap: Merge[] = [];

  add(merge: Merge): void {
    const heap = this.#heap;
    let at = heap.length;
    for (let parent = (at - 1) >> 1; at > 0 && precedes(merge, heap[parent]); parent = (at - 1) >> 1) {
      heap[at] = heap[parent];
      at = parent;
    }
    heap[at] = merge;
  }

  take(): Merge | undefined {
    const heap = this.#heap;
    const last = heap.pop();
    if (last === undefined || heap.length === 0) return last;
    const first = heap[0];
    let at = 0;
    for (let child = 1; child < heap.length; child = 2 * at + 1) {
      if (child + 1 < heap.length && precedes(heap[child + 1], heap[child])) child++;
      if (!precedes(heap[child], last)) break;
      heap[at] = heap[child];
      at = child;
    }
    heap[at] = last;
    return first;
  }
}

/** A repeated merge keeps its last rank, as in transformers. */
export function pairRanks(
  merges: readonly (readonly [string, string])[],
): (left: string, right: string) => number | undefined {
  const byLeft = new Map<string, Map<string, number>>();
  merges.forEach(([left, right], rank) => {
    byLeft.set(left, (byLeft.get(left) ?? new Map<string, number>()).set(right, rank));
  });
  return (left, right) => byLeft.get(left)?.get(right);
}

/** Starts from characters and joins neighbours, the lowest rank first and then the leftmost, in O(n log n). */
export function mergeByRank(
  text: Iterable<string>,
  rankOf: (left: string, right: string) => number | undefined,
  join = (left: string, right: string): string => left + right,
): string[] {
  const queue = new MergeQueue();
  const link = (left: Piece, right: Piece | undefined): void => {
    const rank = right && rankOf(left.text, right.text);
    left.next = right;
    if (right) right.previous = left;
    left.merge = rank === undefined ? undefined : { rank, left };
    if (left.merge) queue.add(left.merge);
  };

  const pieces: Piece[] = [];
  for (const char of text) {
    pieces.push({ text: char, position: pieces.length, previous: undefined, next: undefined, merge: undefined });
  }
  for (let i = 1; i < pieces.length; i++) link(pieces[i - 1], pieces[i]);

  for (let merge = queue.take(); merge; merge = queue.take()) {
    const { left } = merge;
    const right = left.next;
    if (left.merge !== merge || !right) continue;
    left.text = join(left.text, right.text);
    right.merge = undefined;
    link(left, right.next);
    if (left.previous) link(left.previous, left);
  }

  const merged: string[] = [];
  for (let piece: Piece | undefined = pieces[0]; piece; piece = piece.next) merged.push(piece.text);
  return merged;
}

// SentencePiece's unigram model, which GGUF calls "t5", and the table with which it normalises text.

/** How far below the worst token a character without one scores. */
const UNKNOWN_PENALTY = 10;
const utf8 = new TextEncoder();

/** Cuts a word into the tokens whose scores have the highest sum, by Viterbi's algorithm. */
export function unigramEncoder(
  ids: ReadonlyMap<string, number>,
  scores: readonly number[],
  unknownText: (text: string) => number[],
): (word: string) => number[] {
  const unknownScore = scores.reduce((least, score) => Math.min(least, score), 0) - UNKNOWN_PENALTY;
  const longestByInitial = new Int32Array(2 ** 16);
  for (const spelling of ids.keys()) {
    const initial = spelling.charCodeAt(0);
    longestByInitial[initial] = Math.max(longestByInitial[initial], spelling.length);
  }
  return (word: string): number[] => {
    // For each end, the best sum, and the last token on the way there with its start. An unknown character is -1.
    const best = new Float64Array(word.length + 1).fill(Number.NEGATIVE_INFINITY, 1);
    const [starts, tokens] = [new Int32Array(best.length), new Int32Array(best.length)];
    const offer = (start: number, end: number, token: number, score: number): void => {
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
        if (token !== undefined) offer(start, end, token, scores[token]);
        else if (end === next) offer(start, end, -1, unknownScore);
      }
    }
    const reversed: number[] = [];
    for (let end = word.length, start = end; end > 0; end = start) {
      start = starts[end];
      if (tokens[end] >= 0) reversed.push(tokens[end]);
      else {
        while (start > 0 && tokens[start] < 0) start = starts[start];
        for (const token of unknownText(word.slice(start, end)).reverse()) reversed.push(token);
      }
    }
    return reversed.reverse();
  };
}

/** Grapheme clusters, but for the rules that make only clusters of six bytes or more. Intl.Segmenter is quadratic. */
const EXTENDS = String.raw`\p{Grapheme_Extend}\p{Mc}\p{Emoji_Modifier}\u0e33\u0eb3`;
const PREPENDS = String.raw`\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e`;
const BREAKS = String.raw`(?![\u200c\u200d${PREPENDS}])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]`;
const CLUSTER = new RegExp(String.raw`\r\n|${BREAKS}|[${PREPENDS}]*(?!${BREAKS})[^](?:[${EXTENDS}]|\u200d)*`, "gu");

/**
 * A precompiled charsmap is the size of a double-array trie of UTF-8, the trie, and the replacements that its leaves
 * point to. As in transformers, a cluster of under six bytes is looked up whole, and any other by its characters.
 */
export function charsmapNormalizer(charsmap: Uint8Array): (text: string) => string {
  if (charsmap.length === 0) return (text) => text;
  const view = new DataView(charsmap.buffer, charsmap.byteOffset, charsmap.length);
  const size = charsmap.length < 4 ? 0 : view.getUint32(0, true);
  if (size === 0 || 4 + size > charsmap.length) {
    throw new GgmlError("FORMAT", "the tokenizer's precompiled_charsmap is cut short; download the model again");
  }
  const replacements = charsmap.subarray(4 + size);
  const unitAt = (node: number): number => (4 * node + 4 <= size ? view.getUint32(4 + 4 * node, true) : 0);
  const offsetOf = (unit: number): number => (unit >>> 10) << (unit & 0x200 ? 8 : 0);
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

  /** What replaces the shortest start of the bytes that the table has. */
  const lookUp = (bytes: Uint8Array): string | undefined => {
    let node = offsetOf(unitAt(0));
    for (const byte of bytes) {
      const unit = unitAt(node ^ byte);
      if (byte === 0 || (unit & 0x800000ff) !== byte) return undefined;
      node ^= byte ^ offsetOf(unit);
      if (unit & 0x100) {
        const start = unitAt(node) & 0x7fffffff;
        return decoder.decode(replacements.subarray(start, replacements.indexOf(0, start)));
      }
    }
    return undefined;
  };
  const chars = new Map<string, string>();
  const ofChar = (char: string): string => {
    if (!chars.has(char)) chars.set(char, lookUp(utf8.encode(char)) ?? char);
    return chars.get(char) as string;
  };
  return (text) =>
    text.replace(CLUSTER, (cluster) => {
      if (cluster.length === 1) return ofChar(cluster);
      const bytes = utf8.encode(cluster);
      return (bytes.length < 6 ? lookUp(bytes) : undefined) ?? Array.from(cluster, ofChar).join("");
    });
}

// Byte-level BPE spells each byte as a visible character: Latin-1's own where it has one, or the next from U+0100 on.
const isVisible = (byte: number): boolean => (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);

const ALL_BYTES = Array.from({ length: 256 }, (_, byte) => byte);
const BYTE_OF = new Map([
  ...ALL_BYTES.filter(isVisible).map((byte) => [String.fromCharCode(byte), byte] as const),
  ...ALL_BYTES.filter((byte) => !isVisible(byte)).map((byte, i) => [String.fromCharCode(0x100 + i), byte] as const),
]);
const CHAR_OF = new Map([...BYTE_OF].map(([char, byte]) => [byte, char]));

/** The bytes that a token of a byte-level vocabulary stands for. */
export function byteLevelBytes(spelling: string): Uint8Array {
  const bytes = [...spelling].map((char) => BYTE_OF.get(char));
  return bytes.includes(undefined) ? utf8.encode(spelling) : Uint8Array.from(bytes as number[]);
}

/** The reverse of `byteLevelBytes`, for a text's UTF-8. */
export function byteLevelSpelling(text: string): string {
  let spelling = "";
  for (const byte of utf8.encode(text)) spelling += CHAR_OF.get(byte);
  return spelling;
}
