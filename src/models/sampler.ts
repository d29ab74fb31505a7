// Picks the next token from the logits, in transformers' order: biases, repetition penalty, banned tokens, the caller's
// hook, temperature, top-k, top-p (nucleus) and min-p. Each filter finds a threshold, so nothing is sorted.
import { type Checked, checkCallback, checkFinite, checkInteger } from "../base/checks.js";
import type { GenerationDefaults } from "../formats/transformers/generation.js";
import { GgmlError } from "../index.js";

/** These apply in this order, as in transformers. A value in the model's files replaces the default given here. */
export interface SamplingOptions {
  /** Makes each token of the prompt and the output less likely, if it is over 1. The default is 1. */
  readonly repetitionPenalty?: number | null;
  /** Changes the logits in place, or returns new ones. -Infinity forbids a token. `tokens` is the prompt and the output. */
  // biome-ignore lint/suspicious/noConfusingVoidType: A function with no return statement must fit.
  readonly processLogits?: ((logits: Float32Array, tokens: readonly number[]) => Float32Array | void) | null;
  /** Divides the logits. 0 always takes the likeliest token. The default is 0.8. */
  readonly temperature?: number | null;
  /** Keeps this many of the likeliest tokens and any that tie with the last, or all for 0. The default is 40. */
  readonly topK?: number | null;
  /** Keeps the fewest tokens whose probabilities add up to this. The default is 0.95. */
  readonly topP?: number | null;
  /** Drops tokens whose probability is under this fraction of the likeliest one's. The default is 0.05. */
  readonly minP?: number | null;
  /** The same seed and logits give the same tokens. By default it is random. */
  readonly seed?: number | null;
}

/** @internal */
export const SAMPLING_OPTIONS = [
  "repetitionPenalty",
  "processLogits",
  "temperature",
  "topK",
  "topP",
  "minP",
  "seed",
] as const;

/** @internal Picks the token to follow `past`, whose last `generated` tokens are output. It may change the logits. */
export type Sampler = (logits: Float32Array, past?: readonly number[], generated?: number) => number;

/** @internal */
export function createSampler(
  options: Checked<SamplingOptions>,
  defaults: GenerationDefaults = {},
  endTokens: ReadonlySet<number> = new Set(),
): Sampler {
  // A caller who gives a temperature has chosen this way of decoding over the model's.
  if (defaults.unsupported && options.temperature === undefined) {
    const fix = "give a temperature, to sample without it";
    throw new GgmlError("UNSUPPORTED", `${defaults.unsupported}, a way of decoding that is not supported; ${fix}`);
  }
  const { repetitionPenalty = defaults.repetitionPenalty ?? 1, processLogits } = options;
  const penaltyWindow = options.repetitionPenalty === undefined ? defaults.penaltyWindow : undefined;
  if (checkFinite("repetitionPenalty", repetitionPenalty, 0) === 0) {
    throw new GgmlError("ARGUMENT", "repetitionPenalty must be more than 0; 1 turns it off");
  }
  checkCallback("processLogits", processLogits);
  const temperature = checkFinite("temperature", options.temperature ?? defaults.temperature ?? 0.8, 0);
  const topK = checkInteger("topK", options.topK ?? defaults.topK ?? 40, 0);
  const topP = checkFinite("topP", options.topP ?? defaults.topP ?? 0.95, 0, 1);
  const minP = checkFinite("minP", options.minP ?? defaults.minP ?? 0.05, 0, 1);
  const random = splitMix64(checkInteger("seed", options.seed ?? Math.floor(Math.random() * 2 ** 53), 0));

  return (given: Float32Array, past: readonly number[] = [], generated = 0): number => {
    let [logits, best] = [given, argmax(given)];
    if (!Number.isFinite(given[best])) throw nonFiniteLogit(best, given[best]);
    for (const [tokens, bias] of defaults.biases ?? []) {
      if (wouldComplete(past, tokens)) given[tokens[tokens.length - 1]] += bias;
    }
    const penalized = penaltyWindow === undefined ? past : past.slice(Math.max(0, past.length - penaltyWindow));
    if (repetitionPenalty !== 1) applyRepetitionPenalty(given, penalized, Math.fround(repetitionPenalty));
    banTokens(given, past, generated, defaults, endTokens);
    if (!Number.isFinite(given[best]) || repetitionPenalty !== 1 || defaults.biases?.length) best = argmax(given);
    if (processLogits) {
      logits = hookResult(given, processLogits(given, [...past]));
      best = argmax(logits);
      if (!(logits[best] > Number.NEGATIVE_INFINITY)) {
        throw new GgmlError("ARGUMENT", "processLogits must leave at least one token allowed, and no logit NaN");
      }
    }
    if (logits[best] === Number.NEGATIVE_INFINITY) {
      throw new GgmlError("FORMAT", "the model's generation settings forbid every token; mend or remove them");
    }
    if (temperature === 0 || logits[best] === Number.POSITIVE_INFINITY) return best;
    const minLogit = topK > 0 && topK < logits.length ? kthLargest(logits, topK) : Number.NEGATIVE_INFINITY;
    const { tokens, weights, total } = unnormalizedSoftmax(logits, logits[best], temperature, minLogit, minP);
    if (topP < 1) applyTopP(weights, topP * total);

    let left = random() * weights.reduce((sum, weight) => sum + weight, 0);
    for (let i = 0; i < weights.length; i++) {
      left -= weights[i];
      if (left < 0) return tokens[i];
    }
    return tokens[weights.findLastIndex((weight) => weight > 0)]; // Only rounding gets here.
  };
}

/** Whether `past` ends with all of a sequence but its last token. */
function wouldComplete(past: readonly number[], sequence: readonly number[]): boolean {
  const start = past.length - sequence.length + 1;
  return start >= 0 && sequence.every((token, i) => i === sequence.length - 1 || past[start + i] === token);
}

/** Masks the tokens that the model's generation config bans at this step. */
function banTokens(
  logits: Float32Array,
  past: readonly number[],
  generated: number,
  rules: GenerationDefaults,
  endTokens: ReadonlySet<number>,
): void {
  const { suppressed = [], suppressedFirst = [], badWords = [], forcedFirst } = rules;
  const { noRepeatNgramSize: n = 0, minTokens = 0, minLength = 0 } = rules;
  if (forcedFirst !== undefined && past.length === 1) {
    logits.fill(Number.NEGATIVE_INFINITY)[forcedFirst] = 0;
    return;
  }
  const banned = [...suppressed];
  const forced = forcedFirst !== undefined && past.length - generated === 1 ? 1 : 0;
  if (generated === forced) banned.push(...suppressedFirst);
  if (generated < minTokens || past.length < minLength) banned.push(...endTokens);
  for (const word of badWords) {
    // As in transformers, a text can always end.
    if (wouldComplete(past, word) && !(word.length === 1 && endTokens.has(word[0]))) banned.push(word[word.length - 1]);
  }
  for (let end = n; n > 0 && end <= past.length; end++) {
    if (wouldComplete(past, past.slice(end - n, end))) banned.push(past[end - 1]);
  }
  for (const token of banned) logits[token] = Number.NEGATIVE_INFINITY;
}

/** A token is penalised once, however often it has occurred. */
function applyRepetitionPenalty(logits: Float32Array, past: readonly number[], penalty: number): void {
  for (const token of new Set(past))
    logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
}

/** A number is ignored, since an arrow function that assigns one logit returns it. */
function hookResult(logits: Float32Array, result: unknown): Float32Array {
  if (typeof result !== "object") return logits;
  if (result instanceof Float32Array && result.length === logits.length) return result;
  const rule = `be synchronous, and return nothing or a Float32Array of ${logits.length} logits`;
  throw new GgmlError("ARGUMENT", `processLogits must ${rule}`);
}

/** Probabilities relative to the likeliest token's. Those under `minP` are left out, but count towards the total. */
function unnormalizedSoftmax(
  logits: Float32Array,
  maxLogit: number,
  temperature: number,
  minLogit: number,
  minP: number,
): { tokens: number[]; weights: number[]; total: number } {
  const [tokens, weights]: number[][] = [[], []];
  let total = 0;
  for (let token = 0; token < logits.length; token++) {
    if (logits[token] < minLogit) continue;
    const weight = Math.exp((logits[token] - maxLogit) / temperature);
    total += weight;
    if (weight < minP) continue;
    tokens.push(token);
    weights.push(weight);
  }
  return { tokens, weights, total };
}

/** The first token with the largest logit, or with NaN. */
function argmax(logits: Float32Array): number {
  let best = 0;
  let maxLogit = Number.NEGATIVE_INFINITY;
  for (let token = 0; token < logits.length; token++) {
    const logit = logits[token];
    if (logit <= maxLogit) continue;
    if (Number.isNaN(logit)) return token;
    best = token;
    maxLogit = logit;
  }
  return best;
}

function nonFiniteLogit(token: number, logit: number): GgmlError {
  const causes = "its weights may be damaged, or too large for f16: try the type f32";
  return new GgmlError("NOT_FINITE", `the model gave token ${token} the logit ${logit}; ${causes}`);
}

/** Keeps the k largest so far in a min-heap, so that most values cost one comparison. */
function kthLargest(values: Float32Array, k: number): number {
  const heap = new Float32Array(k).fill(Number.NEGATIVE_INFINITY);
  for (let i = 0; i < values.length; i++) {
    if (values[i] <= heap[0]) continue;
    let hole = 0;
    for (let child = 1; child < k; child = 2 * hole + 1) {
      if (child + 1 < k && heap[child + 1] < heap[child]) child++;
      if (heap[child] >= values[i]) break;
      heap[hole] = heap[child];
      hole = child;
    }
    heap[hole] = values[i];
  }
  return heap[0];
}

/** Zeroes all but the fewest weights that add up to `mass`. On a tie the last ones stay, as in transformers' sort. */
function applyTopP(weights: number[], mass: number): void {
  // A sum that falls short only by rounding is enough.
  const enough = mass * (1 - 1e-12);
  const threshold = nucleusThreshold(weights.slice(), enough);
  let kept = weights.reduce((sum, weight) => (weight > threshold ? sum + weight : sum), 0);
  for (let i = weights.length - 1; i >= 0; i--) {
    if (weights[i] > threshold) continue;
    if (weights[i] === threshold && (kept < enough || kept === 0)) kept += threshold;
    else weights[i] = 0;
  }
}

/**
 * The largest `t` such that the weights of at least `t` add up to `mass`. A quickselect, which overwrites `weights`.
 */
function nucleusThreshold(weights: number[], mass: number): number {
  let [count, missing, threshold] = [weights.length, mass, 0];
  while (count > 0) {
    const pivot = weights[Math.floor(count / 2)];
    let reached = 0;
    for (let i = 0; i < count; i++) if (weights[i] >= pivot) reached += weights[i];
    const isEnough = reached >= missing;
    if (isEnough) threshold = pivot;
    else missing -= reached;
    let kept = 0;
    for (let i = 0; i < count; i++)
      if (isEnough ? weights[i] > pivot : weights[i] < pivot) weights[kept++] = weights[i];
    count = kept;
  }
  return threshold;
}

/** Uniform numbers in [0, 1). */
function splitMix64(seed: number): () => number {
  let state = BigInt(seed);
  return (): number => {
    state = BigInt.asUintN(64, state + 0x9e3779b97f4a7c15n);
    let mixed = BigInt.asUintN(64, (state ^ (state >> 30n)) * 0xbf58476d1ce4e5b9n);
    mixed = BigInt.asUintN(64, (mixed ^ (mixed >> 27n)) * 0x94d049bb133111ebn);
    return Number((mixed ^ (mixed >> 31n)) >> 11n) / 2 ** 53;
  };
}
