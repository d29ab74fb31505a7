// Perplexity as llama.cpp defines it, so that figures compare: the text is split into independent chunks of one context
// each, and the second half of each is scored.
import { checkInteger, checkOptions } from "../base/checks.js";
import { GgmlError } from "../index.js";
import { compileScoring } from "./forward.js";
import { LanguageModel } from "./model.js";
import { checkTokens, normalizeNewlines } from "./tokenizers/tokenizer.js";

const DEFAULT_CONTEXT = 512;
/** The shortest context that scores two tokens, as a standard error needs. */
const MIN_CONTEXT = 5;

export interface PerplexityOptions {
  /** The tokens in a chunk. The default is 512, or the model's limit if that is less. */
  readonly contextLength?: number | null;
  /** The most chunks to score. By default, as many as the text fills. */
  readonly maxChunks?: number | null;
  readonly signal?: AbortSignal | null;
  /** Called after each chunk, with the estimate so far. */
  readonly onProgress?: ((progress: PerplexityEstimate & { readonly totalChunks: number }) => void) | null;
}

export interface PerplexityEstimate {
  /** e to the power of the scored tokens' mean negative log-probability. */
  readonly perplexity: number;
  /** The perplexity's standard error, taking the tokens as independent. */
  readonly standardError: number;
  readonly chunks: number;
  readonly scoredTokens: number;
}

/**
 * How well a model predicts a text, or token ids, with llama.cpp's chunking. Lower is better.
 * A text's byte order mark is dropped, and its line ends count as `\n`.
 * @example const estimate = await perplexity(model, await readFile("wiki.test.raw", "utf8"), { maxChunks: 20 });
 */
export async function perplexity(
  model: LanguageModel,
  text: string | ArrayLike<number>,
  options: PerplexityOptions = {},
): Promise<PerplexityEstimate> {
  const given = checkOptions(options, ["contextLength", "maxChunks", "signal", "onProgress"]);
  if (!(model instanceof LanguageModel)) {
    throw new GgmlError(
      "ARGUMENT",
      "perplexity takes a model first: perplexity(await loadModel(device, source), text)",
    );
  }
  model.checkCausal("perplexity");
  const { contextLength = Math.min(DEFAULT_CONTEXT, model.maxContextLength), maxChunks, signal, onProgress } = given;
  checkInteger("the context length", contextLength, MIN_CONTEXT, model.maxContextLength);
  if (maxChunks !== undefined) checkInteger("the number of chunks", maxChunks, 1);
  const enough = (maxChunks ?? Number.POSITIVE_INFINITY) * contextLength;
  const all = await tokensOf(model, text, enough, signal);
  const totalChunks = Math.floor(Math.min(all.length, enough) / contextLength);
  if (totalChunks === 0) {
    const problem = `the text is too short: a chunk takes ${contextLength} tokens, and it has ${all.length}`;
    throw new GgmlError("ARGUMENT", `${problem}; give more text, or a shorter context`);
  }

  const session = model.createSession({ contextLength });
  const scoring = compileScoring(model.loaded.device, model.loaded.network);
  const losses = { count: 0, sum: 0, sumOfSquares: 0 };
  const feed = (all: readonly number[], from: number, to: number, isScored: boolean): Promise<void> => {
    const [tokens, targets] = [all.slice(from, to), all.slice(from + 1, to + 1)];
    const request = {
      past: all.slice(0, from),
      tokens,
      targets,
      sequenceLength: contextLength,
      allRows: isScored,
      signal,
    };
    return session.state.append(scoring, request, (result, _offset, count) => {
      for (const loss of result.subarray(0, isScored ? count : 0)) {
        losses.count++;
        losses.sum += loss;
        losses.sumOfSquares += loss * loss;
      }
    });
  };
  const estimate = (done: number): PerplexityEstimate => {
    const mean = losses.sum / losses.count;
    const variance = Math.max(0, losses.sumOfSquares / losses.count - mean * mean);
    const standardError = Math.exp(mean) * Math.sqrt(variance / (losses.count - 1));
    return { perplexity: Math.exp(mean), standardError, chunks: done, scoredTokens: losses.count };
  };

  try {
    const half = Math.floor(contextLength / 2);
    for (let index = 0; index < totalChunks; index++) {
      const tokens = withBos(model, all.slice(index * contextLength, (index + 1) * contextLength));
      await feed(tokens, 0, half, false);
      await feed(tokens, half, contextLength - 1, true);
      onProgress?.({ ...estimate(index + 1), totalChunks });
    }
    return estimate(totalChunks);
  } finally {
    await Promise.all([scoring.dispose(), session.dispose()]);
  }
}

async function tokensOf(
  { tokenizer, vocabularySize }: LanguageModel,
  text: string | ArrayLike<number>,
  enough: number,
  signal: AbortSignal | undefined,
): Promise<number[]> {
  if (typeof text !== "string") return checkTokens(text, vocabularySize);
  const tokens = await tokenizer.encodeLong(normalizeNewlines(text), { parseSpecial: false, enough, signal });
  return checkTokens(tokens, vocabularySize);
}

/** If the model's texts begin with BOS, that replaces the chunk's first token. */
function withBos({ tokenizer, loaded }: LanguageModel, tokens: number[]): number[] {
  const [bos] = tokenizer.encode("");
  return bos === undefined || bos !== (loaded.startToken ?? bos) ? tokens : tokens.fill(bos, 0, 1);
}
