// Decodes one encoded window. Whisper can loop, or invent text for silence, so each attempt is judged by its
// log-probability and by how well it compresses, and one that fails is tried again at a higher temperature.
import { createSampler } from "../sampler.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import type { Seq2Seq } from "./seq2seq.js";
import type { TranscriptSegment } from "./transcript.js";
import type { ControlTokens, WhisperSettings } from "./whisper-settings.js";

/** A model, as decoding needs it. */
export interface WhisperParts {
  readonly seq2seq: Seq2Seq;
  readonly settings: WhisperSettings;
  readonly tokenizer: Tokenizer;
  readonly contextLength: number;
}

export interface DecodeRequest {
  /** The text that the window follows on from. */
  readonly context: readonly number[];
  /** The tokens after the start token: the language and the task, if the model has them. */
  readonly instructions: readonly number[];
  readonly usesTimestamps: boolean;
  /** Whether the window is all but silent. */
  readonly isQuiet: boolean;
  readonly temperatures: readonly number[];
  /** Undefined for the model's own. */
  readonly compressionRatioThreshold: number | undefined;
  readonly logProbThreshold: number;
  readonly noSpeechThreshold: number;
  readonly seed: number;
  readonly signal: AbortSignal | undefined;
}

export interface DecodedWindow {
  /** Without the end token. */
  readonly tokens: readonly number[];
  /** False if the token limit cut the text short. */
  readonly hasEnded: boolean;
  /** How many tokens come before them in the KV cache. */
  readonly past: number;
  readonly decoding: NonNullable<TranscriptSegment["decoding"]>;
}

const COMPRESSION_RATIO_THRESHOLD = 2.4;
/** transformers' default. */
const TOP_K = 50;

/** Undefined if the window has no speech. If every temperature fails, the last one's text stands. */
export async function decodeWindow(parts: WhisperParts, request: DecodeRequest): Promise<DecodedWindow | undefined> {
  const { seq2seq, settings, tokenizer } = parts;
  const { start, previous, noSpeech, noTimestamps, end } = settings.tokens;
  const { context, signal } = request;
  const opening = context.length > 0 ? [previous, ...context, start] : [start];
  const instructions = [...request.instructions, ...(request.usesTimestamps ? [] : [noTimestamps])];
  const prompt = [...opening, ...instructions];

  let logits = await seq2seq.feed(opening, 0, signal);
  const noSpeechProbability = Math.exp(logits[noSpeech] - (await seq2seq.logSumExp(logits, signal)));
  // Whisper writes "you" for dither, and is sure enough of it to pass the threshold on log-probability.
  if (request.isQuiet && noSpeechProbability > request.noSpeechThreshold) return undefined;
  if (instructions.length > 0) logits = await seq2seq.feed(instructions, opening.length, signal);

  let decoded: DecodedWindow | undefined;
  for (const temperature of request.temperatures) {
    const { tokens, hasEnded, meanLogProb } = await generate(parts, request, prompt, logits.slice(), temperature);
    const isUnlikely = meanLogProb < request.logProbThreshold;
    if (isUnlikely && noSpeechProbability > request.noSpeechThreshold) return undefined;
    const text = tokenizer.decode(tokens.filter((token) => token < end)).trim();
    const compressionRatio = await compressionRatioOf(new TextEncoder().encode(text));
    const decoding = { temperature, meanLogProb, compressionRatio, noSpeechProbability };
    decoded = { tokens, hasEnded, past: prompt.length, decoding };
    const isRepetitive =
      request.compressionRatioThreshold === undefined && settings.tokenCompressionThreshold !== undefined
        ? (await compressionRatioOf(Uint16Array.from([...tokens, end]))) > settings.tokenCompressionThreshold
        : compressionRatio > (request.compressionRatioThreshold ?? COMPRESSION_RATIO_THRESHOLD);
    if (!isUnlikely && !isRepetitive) break;
  }
  return decoded;
}

async function generate(
  { seq2seq, settings, contextLength }: WhisperParts,
  { usesTimestamps, seed, signal }: DecodeRequest,
  prompt: readonly number[],
  first: Float32Array,
  temperature: number,
): Promise<{ tokens: number[]; hasEnded: boolean; meanLogProb: number }> {
  const { rules, tokens: control, maxInitialTimestamp } = settings;
  const tokens: number[] = [];
  const processLogits = usesTimestamps
    ? (logits: Float32Array): void => applyTimestampRules(logits, tokens, control, maxInitialTimestamp)
    : undefined;
  const filters = { topK: rules.topK ?? TOP_K, topP: rules.topP ?? 1, minP: rules.minP ?? 0 };
  const sample = createSampler({ ...filters, temperature, seed, processLogits }, rules, new Set([control.end]));
  const limit = Math.min(contextLength - prompt.length, rules.maxTokens ?? contextLength);
  for (let [logits, sum] = [first, 0]; ; ) {
    const token = sample(logits, [...prompt, ...tokens], tokens.length);
    // The sampler has masked the logits in place.
    sum += logits[token] - (await seq2seq.logSumExp(logits, signal));
    const meanLogProb = sum / (tokens.length + 1);
    if (token === control.end) return { tokens, hasEnded: true, meanLogProb };
    if (tokens.push(token) >= limit) return { tokens, hasEnded: false, meanLogProb };
    logits = await seq2seq.feed([token], prompt.length + tokens.length - 1, signal);
  }
}

/**
 * Masks the logits so that the output is a series of segments, each some text between two timestamps, and time only
 * goes forward. A timestamp is forced where all of them together are likelier than any one other token.
 */
function applyTimestampRules(
  logits: Float32Array,
  output: readonly number[],
  { end, noTimestamps, firstTimestamp }: Pick<ControlTokens, "end" | "noTimestamps" | "firstTimestamp">,
  maxInitialTimestamp: number,
): void {
  const ban = (from: number, to?: number): void => void logits.fill(Number.NEGATIVE_INFINITY, from, to);
  const isTimestamp = (token: number): boolean => token >= firstTimestamp;
  ban(noTimestamps, firstTimestamp);
  const latest = output.findLast(isTimestamp);
  if (latest === undefined) {
    ban(0, firstTimestamp);
    ban(firstTimestamp + maxInitialTimestamp + 1);
  } else if (!isTimestamp(output[output.length - 1])) ban(firstTimestamp, latest + 1);
  else if (output.length === 1 || isTimestamp(output[output.length - 2])) ban(firstTimestamp);
  else {
    // A segment has just closed, and the next may open at the same time.
    ban(0, end);
    ban(firstTimestamp, latest);
  }
  const timestamps = logSumExp(logits.subarray(firstTimestamp));
  if (timestamps > maxOf(logits.subarray(0, firstTimestamp))) ban(0, firstTimestamp);
}

function maxOf(values: Float32Array): number {
  let max = Number.NEGATIVE_INFINITY;
  for (let i = 0; i < values.length; i++) if (values[i] > max) max = values[i];
  return max;
}

export function logSumExp(logits: Float32Array): number {
  const max = maxOf(logits);
  let sum = 0;
  for (let i = 0; i < logits.length; i++) if (logits[i] > Number.NEGATIVE_INFINITY) sum += Math.exp(logits[i] - max);
  return max + Math.log(sum);
}

async function compressionRatioOf(data: Uint8Array<ArrayBuffer> | Uint16Array<ArrayBuffer>): Promise<number> {
  const compressed = new Blob([data]).stream().pipeThrough(new CompressionStream("deflate"));
  return data.byteLength / (await new Response(compressed).arrayBuffer()).byteLength;
}
