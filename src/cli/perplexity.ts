import { ProgressLine } from "../base/host/progress-line.js";
import type { Device } from "../index.js";
import { perplexity as measure } from "../models/index.js";
import { loadWithProgress, type ModelFlags } from "./load-model.js";
import { readTextFile } from "./text-file.js";

export interface PerplexityFlags extends ModelFlags {
  readonly file: string;
  readonly context?: number;
  readonly chunks?: number;
}

export async function perplexity(
  device: Device,
  source: string,
  flags: PerplexityFlags,
  signal: AbortSignal,
): Promise<void> {
  // llama.cpp drops the last line's end too.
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
