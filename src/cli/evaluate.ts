// `ggml-ts bench` and `ggml-ts perplexity`: measure a language model's speed and quality, by llama.cpp's definitions.
import { ProgressLine } from "../base/host/progress-line.js";
import type { Device } from "../index.js";
import { perplexity as measure } from "../models/index.js";
import { loadWithProgress, type ModelFlags } from "./load-model.js";
import { counted, describeDevice } from "./output.js";
import { readTextFile } from "./text-file.js";

export interface BenchFlags extends ModelFlags {
  readonly promptTokens?: number;
  readonly decodeTokens?: number;
  readonly repeats: number;
  readonly json?: boolean;
}

export interface PerplexityFlags extends ModelFlags {
  readonly file: string;
  readonly context?: number;
  readonly chunks?: number;
}

const PROMPT_TOKENS = 512;
const DECODE_TOKENS = 64;
/** A prime, so that the synthetic tokens are spread over the whole embedding table. */
const TOKEN_STRIDE = 7919;

/** Times prefill and decode, each from an empty KV cache, as llama-bench does. */
export async function bench(device: Device, source: string, flags: BenchFlags, signal: AbortSignal): Promise<void> {
  const model = await loadWithProgress(device, source, flags, signal);
  const { maxContextLength, vocabularySize } = model;
  const counts = {
    prefill: flags.promptTokens ?? Math.min(PROMPT_TOKENS, maxContextLength),
    decode: flags.decodeTokens ?? Math.min(DECODE_TOKENS, maxContextLength),
  };
  const contextLength = Math.max(counts.prefill, counts.decode);
  if (contextLength === 0) throw new Error("-p and -n are both 0, so there is nothing to time");
  if (contextLength > maxContextLength) {
    throw new Error(`${contextLength} tokens do not fit in the model's context of ${maxContextLength}`);
  }
  const session = model.createSession({ contextLength });
  const line = new ProgressLine();

  /** Tokens a second for each repeat, slowest first. An untimed warm-up run plans the graph and packs the weights. */
  const measure = async (phase: keyof typeof counts): Promise<number[]> => {
    const tokens = Array.from({ length: counts[phase] }, (_, i) => (i * TOKEN_STRIDE) % vocabularySize);
    const batches = phase === "prefill" ? [tokens] : tokens.map((token) => [token]);
    const speeds: number[] = [];
    for (let repeat = 0; repeat <= flags.repeats && tokens.length > 0; repeat++) {
      line.draw(phase, repeat / (flags.repeats + 1), () => `of ${counted(flags.repeats + 1, "run")}`);
      session.truncate(0);
      const start = performance.now();
      for (const batch of batches) await session.feed(batch, { signal });
      if (repeat > 0) speeds.push((tokens.length * 1000) / (performance.now() - start));
    }
    return speeds.sort((a, b) => a - b);
  };
  const prefill = await measure("prefill").finally(() => line.clear());
  const decode = await measure("decode").finally(() => line.clear());

  if (flags.json) return console.log(JSON.stringify({ prefill: median(prefill), decode: median(decode) }));
  console.log(describeDevice(device.info));
  if (prefill.length > 0) console.log(`prefill: ${describeSpeeds(counts.prefill, prefill)}`);
  if (decode.length > 0) console.log(`decode: ${describeSpeeds(counts.decode, decode)}`);
}

export async function perplexity(
  device: Device,
  source: string,
  flags: PerplexityFlags,
  signal: AbortSignal,
): Promise<void> {
  // Drop the trailing newline, as llama.cpp does.
  const text = (await readTextFile(flags.file, signal)).replace(/\n$/, "");
  const model = await loadWithProgress(device, source, flags, signal);
  const line = new ProgressLine();
  const { perplexity, standardError, chunks, scoredTokens } = await measure(model, text, {
    contextLength: flags.context,
    maxChunks: flags.chunks,
    signal,
    onProgress: ({ perplexity, chunks, totalChunks }) =>
      line.draw("scoring", chunks / totalChunks, () => `of ${totalChunks} chunks  ${perplexity.toFixed(4)} so far`),
  }).finally(() => line.clear());
  const extent = `${scoredTokens} tokens scored in ${chunks} chunk${chunks === 1 ? "" : "s"}`;
  console.log(`perplexity: ${perplexity.toFixed(4)} +/- ${standardError.toFixed(4)} (${extent})`);
}

function median(sorted: readonly number[]): number | null {
  const middle = (sorted.length - 1) / 2;
  return sorted.length === 0 ? null : (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
}

function describeSpeeds(tokens: number, sorted: readonly number[]): string {
  const [middle, min, max] = [median(sorted), sorted[0], sorted.at(-1)].map((speed) => speed?.toFixed(1));
  return `${counted(tokens, "token")}, ${middle} tokens/s (${min} to ${max} in ${counted(sorted.length, "run")})`;
}
