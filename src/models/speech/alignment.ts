// Word timestamps for Whisper. Some cross-attention heads follow the audio as the text is written, so a monotonic path
// through their weights, found by dynamic time warping (DTW), gives each token a time. The steps are transformers'.
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import type { TimedText } from "./transcript.js";

/** Sums the alignment heads' weights into a matrix of tokens by audio positions, and finds the path through it. */
export class Alignment {
  readonly #tokens: number;
  readonly #positions: number;
  readonly #filterWidth: number;
  readonly #sums: Float32Array;

  /** @param positions How many of the window's audio positions have audio. */
  constructor(tokens: number, positions: number, filterWidth: number) {
    this.#tokens = tokens;
    this.#positions = positions;
    this.#filterWidth = positions > filterWidth >> 1 ? filterWidth : 1;
    this.#sums = new Float32Array(tokens * positions);
  }

  /** Standardises a head's weights at each position, and smooths each token's with a median filter. */
  add(weights: Float32Array): void {
    const [tokens, positions, width] = [this.#tokens, this.#positions, this.#filterWidth];
    const stride = weights.length / tokens;
    const [means, scales] = [new Float64Array(positions), new Float64Array(positions)];
    for (let at = 0; at < weights.length; at += stride) {
      for (let i = 0; i < positions; i++) means[i] += weights[at + i] / tokens;
    }
    for (let at = 0; at < weights.length; at += stride) {
      for (let i = 0; i < positions; i++) scales[i] += (weights[at + i] - means[i]) ** 2;
    }
    for (let i = 0; i < positions; i++) scales[i] = scales[i] > 0 ? Math.sqrt(tokens / scales[i]) : 0;

    const margin = width >> 1;
    const padded = new Float32Array(positions + 2 * margin);
    for (let token = 0; token < tokens; token++) {
      for (let i = 0; i < positions; i++) padded[margin + i] = (weights[token * stride + i] - means[i]) * scales[i];
      for (let i = 1; i <= margin; i++) {
        padded[margin - i] = padded[margin + i];
        padded[margin + positions - 1 + i] = padded[margin + positions - 1 - i];
      }
      addMedians(padded, width, this.#sums.subarray(token * positions, (token + 1) * positions));
    }
  }

  /** The position at which the path enters each token's row. */
  path(): Int32Array {
    const [tokens, positions, sums] = [this.#tokens, this.#positions, this.#sums];
    const moves = new Uint8Array(tokens * positions);
    let above = new Float64Array(positions + 1).fill(Number.POSITIVE_INFINITY, 1);
    for (let token = 0; token < tokens; token++) {
      const costs = new Float64Array(positions + 1).fill(Number.POSITIVE_INFINITY);
      for (let i = 0; i < positions; i++) {
        const diagonal = above[i];
        const up = above[i + 1];
        const left = costs[i];
        const move = diagonal < up && diagonal < left ? DIAGONAL : up < diagonal && up < left ? UP : LEFT;
        costs[i + 1] = (move === DIAGONAL ? diagonal : move === UP ? up : left) - sums[token * positions + i];
        moves[token * positions + i] = move;
      }
      above = costs;
    }
    const entries = new Int32Array(tokens);
    for (let [token, i] = [tokens - 1, positions - 1]; token >= 0 && i >= 0; ) {
      entries[token] = i;
      const move = moves[token * positions + i];
      if (move !== LEFT) token--;
      if (move !== UP) i--;
    }
    return entries;
  }
}

/** The cell that a step of the path comes from. */
const [DIAGONAL, UP, LEFT] = [0, 1, 2];

/** Slides a sorted window along the values, and adds its median to each sum. */
function addMedians(values: Float32Array, width: number, sums: Float32Array): void {
  const sorted = values.slice(0, width).sort();
  for (let i = 0; ; i++) {
    sums[i] += sorted[width >> 1];
    if (i + 1 === sums.length) return;
    const entering = values[i + width];
    let hole = 0;
    while (sorted[hole] < values[i]) hole++;
    for (; hole > 0 && sorted[hole - 1] > entering; hole--) sorted[hole] = sorted[hole - 1];
    for (; hole + 1 < width && sorted[hole + 1] < entering; hole++) sorted[hole] = sorted[hole + 1];
    sorted[hole] = entering;
  }
}

export interface TimedToken {
  readonly id: number;
  readonly start: number;
  readonly end: number;
}

/** These are written without spaces, so each run of tokens that ends with a whole character counts as a word. */
const UNSPACED_LANGUAGES = ["zh", "yue", "ja", "th", "lo", "my"];
const ASCII_PUNCTUATION = /^[!-/:-@[-`{-~]$/;
const OPENING_PUNCTUATION = /^ ["'“¡¿([{-]?$/;
const CLOSING_PUNCTUATION = /^["'.。,，!！?？:：”)\]}、]$/;

/** Groups a segment's tokens into words, and joins punctuation to the word that it opens or closes. */
export function wordsOf(tokens: readonly TimedToken[], tokenizer: Tokenizer, language: string): TimedText[] {
  const isUnspaced = UNSPACED_LANGUAGES.includes(language);
  const words = joined(
    charactersOf(tokens, tokenizer),
    (_, next) => !isUnspaced && !next.startsWith(" ") && !ASCII_PUNCTUATION.test(next),
  );
  const opened = joined(words, (text) => OPENING_PUNCTUATION.test(text));
  return joined(opened, (text, next) => !text.endsWith(" ") && CLOSING_PUNCTUATION.test(next))
    .map((word) => ({ ...word, text: word.text.trim() }))
    .filter(({ text }) => text !== "");
}

/** The shortest runs of tokens that split no character. */
function charactersOf(tokens: readonly TimedToken[], tokenizer: Tokenizer): TimedText[] {
  const runs: TimedText[] = [];
  let first = 0;
  for (const [i, { end }] of tokens.entries()) {
    const stream = tokenizer.stream();
    const text = tokens.slice(first, i + 1).reduce((text, { id }) => text + stream.push(id), "");
    const rest = stream.end();
    if (rest !== "" && i + 1 < tokens.length) continue;
    runs.push({ text: text + rest, start: tokens[first].start, end });
    first = i + 1;
  }
  return runs;
}

/** Joins each part to the one before it, where `belongTogether` says so of their own texts. */
function joined(parts: readonly TimedText[], belongTogether: (text: string, next: string) => boolean): TimedText[] {
  const result: TimedText[] = [];
  for (const [i, part] of parts.entries()) {
    const last = i > 0 && belongTogether(parts[i - 1].text, part.text) ? result.pop() : undefined;
    result.push(last ? { text: last.text + part.text, start: last.start, end: part.end } : part);
  }
  return result;
}
