// Text embeddings, as sentence-transformers computes them: prefix and tokenise each text, batch texts of similar
// length, run the encoder, pool its hidden states, and normalise.
import { checkChoice, checkOptions, refuseArgument } from "../base/checks.js";
import { pause } from "../base/pause.js";
import { show } from "../base/values.js";
import { type EmbeddingPipeline, pipelineInGguf, readPipeline } from "../formats/transformers/sentence-transformers.js";
import { arange, type Device, GgmlError, l2Normalize, type Program, type Tensor, where } from "../index.js";
import type { FileSource } from "../tensor-files.js";
import type { EmbeddingNetwork } from "./architecture.js";
import type { ModelFiles } from "./files.js";
import { LOAD_OPTIONS, type LoadedNetwork, type LoadNetworkOptions, loadNetwork } from "./load.js";
import { lowerCase } from "./tokenizers/normalizers.js";
import { checkTokens, type Tokenizer } from "./tokenizers/tokenizer.js";

const POOLINGS = ["mean", "cls", "max", "last"] as const;

/** How a text's tokens become one vector: their mean, the first, each dimension's largest, or the last. */
export type Pooling = (typeof POOLINGS)[number];

export interface LoadEmbeddingModelOptions extends LoadNetworkOptions {
  /** The default is the model's own, or else the mean. */
  readonly pooling?: Pooling;
  /** Scales each vector to length 1. The default is what a sentence-transformers folder says, or else true. */
  readonly normalize?: boolean;
  /** Goes before every text, such as E5's `"query: "`. The default is the model's default prompt, if it has one. */
  readonly prefix?: string;
}

/**
 * Loads a text-embedding model from a GGUF file, a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadEmbeddingModel(await openDevice(), "hf:sentence-transformers/all-MiniLM-L6-v2");
 */
export async function loadEmbeddingModel(
  device: Device,
  source: FileSource,
  options: LoadEmbeddingModelOptions = {},
): Promise<EmbeddingModel> {
  options = checkOptions(options, [...LOAD_OPTIONS, "pooling", "normalize", "prefix"]);
  const { pooling, prefix } = options;
  if (pooling !== undefined) checkChoice("pooling", pooling, POOLINGS);
  if (prefix !== undefined && typeof prefix !== "string") refuseArgument("prefix", "a string", prefix);
  return loadNetwork(
    device,
    source,
    "embedding",
    options,
    (files) => resolvePipeline(files, options),
    (loaded) => new EmbeddingModel(loaded),
  );
}

export interface EmbedOptions {
  /** Truncates a text that is longer than the context, rather than refuse it. The default is false. */
  readonly truncate?: boolean | null;
  readonly signal?: AbortSignal | null;
  /** Counts texts, after each batch. */
  readonly onProgress?: ((progress: { readonly texts: number; readonly totalTexts: number }) => void) | null;
}

interface LoadedEmbeddingModel extends LoadedNetwork<EmbeddingNetwork> {
  readonly tokenizer: Tokenizer;
  readonly pipeline: ResolvedPipeline;
}

/** Turns texts into vectors, which lie close together where the texts have similar meanings. */
export class EmbeddingModel {
  /** Such as `"bert"`. */
  readonly architecture: string;
  readonly tokenizer: Tokenizer;
  /** How many numbers a vector has. */
  readonly dimensions: number;
  /** The most tokens that a text can have. */
  readonly maxContextLength: number;
  readonly pooling: Pooling;
  /** @internal */
  readonly forward: Program<{ tokens: Tensor; lengths: Tensor }, Tensor>;
  readonly #loaded: LoadedEmbeddingModel;
  #disposal: Promise<unknown> | undefined;

  /** @internal */
  constructor(loaded: LoadedEmbeddingModel) {
    const { device, network, pipeline } = loaded;
    this.architecture = loaded.architecture;
    this.tokenizer = loaded.tokenizer;
    this.dimensions = Math.min(network.width, pipeline.dimensions ?? network.width);
    this.maxContextLength = Math.min(network.contextLength, pipeline.contextLength ?? network.contextLength);
    this.pooling = pipeline.pooling;
    this.#loaded = loaded;
    this.forward = device.compile((batch: { tokens: Tensor; lengths: Tensor }) =>
      poolAndNormalize(pipeline, network.hidden(batch), batch.lengths),
    );
  }

  /**
   * A vector for a text, or one for each of several. Several are computed in batches, which is faster.
   * @example const [a, b] = await model.embed(["A cat sleeps.", "The kitten naps."]);
   */
  embed(text: string, options?: EmbedOptions): Promise<Float32Array>;
  embed(texts: readonly string[], options?: EmbedOptions): Promise<Float32Array[]>;
  async embed(texts: string | readonly string[], options: EmbedOptions = {}): Promise<Float32Array | Float32Array[]> {
    if (typeof texts === "string") return (await this.embed([texts], options))[0];
    const { truncate = false, signal, onProgress } = checkOptions(options, ["truncate", "signal", "onProgress"]);
    if (this.#disposal) throw new GgmlError("DISPOSED", "the model has been disposed of");
    if (!Array.isArray(texts)) {
      throw new GgmlError("ARGUMENT", `embed takes a string or an array of strings, not ${show(texts)}`);
    }
    const encoded: Int32Array[] = [];
    const sizes: number[] = [];
    // A copy, since the caller may change the array while this waits.
    for (const [i, text] of [...texts].entries()) {
      await pause(signal);
      encoded.push(Int32Array.from(this.#encode(text, `the text at index ${i}`, truncate)));
      sizes.push(encoded[i].length);
    }
    const vectors = new Array<Float32Array>(encoded.length);
    let done = 0;
    for (const { members, length } of batchByLength(sizes, this.maxContextLength)) {
      const tokens = { data: new Int32Array(members.length * length), shape: [members.length, length] };
      for (const [row, index] of members.entries()) tokens.data.set(encoded[index], row * length);
      const lengths = Int32Array.from(members, (index) => sizes[index]);
      const data = (await this.forward.run({ tokens, lengths }, { signal })).data as Float32Array;
      for (const [row, index] of members.entries()) {
        vectors[index] = data.slice(row * this.dimensions, (row + 1) * this.dimensions);
      }
      done += members.length;
      onProgress?.({ texts: done, totalTexts: encoded.length });
    }
    return vectors;
  }

  /** Frees the weights. */
  async dispose(): Promise<void> {
    this.#disposal ??= Promise.all([this.forward, ...this.#loaded.weights].map((owned) => owned.dispose()));
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  #encode(text: unknown, label: string, truncate: boolean): number[] {
    if (typeof text !== "string") refuseArgument(label, "a string", text);
    const { pipeline, network } = this.#loaded;
    const { tokenizer, maxContextLength: limit } = this;
    const input = preparedText(pipeline, text);
    const tokens = truncate ? tokenizer.encodeTruncated(input, limit) : tokenizer.encodeWithin(input, limit);
    if (tokens === undefined || tokens.length > limit) {
      const lengths = `${label} has ${tokens?.length ?? `over ${limit}`} tokens, but the model takes ${limit}`;
      throw new GgmlError("ARGUMENT", `${lengths}; split it, or pass { truncate: true }`);
    }
    if (tokens.length === 0) throw new GgmlError("ARGUMENT", `${label} has no tokens`);
    return checkTokens(tokens, network.vocabularySize);
  }
}

interface ResolvedPipeline extends EmbeddingPipeline {
  /** How many of a text's first tokens the pooling leaves out. */
  readonly skipped: number;
  /** A model's own normalisation comes before the truncation to `dimensions`, and a caller's after it. */
  readonly normalizesLast: boolean;
}

/** The model's own pipeline, overridden by the caller's options. */
async function resolvePipeline(
  files: ModelFiles,
  { pooling, normalize, prefix }: LoadEmbeddingModelOptions,
): Promise<{ pipeline: ResolvedPipeline; tokenizer: Tokenizer }> {
  const { folder, config } = files;
  const own = folder
    ? await readPipeline(async (name) => ((await folder.has(name)) ? folder.json(name) : undefined), pooling)
    : pipelineInGguf(config);
  const pipeline = {
    ...own,
    pooling: pooling ?? own.pooling,
    normalize: normalize ?? own.normalize,
    prefix: prefix ?? own.prefix,
  };
  const tokenizer = await files.tokenizer();
  const skipped = pipeline.poolsPrefix || pipeline.prefix === "" ? 0 : prefixLength(pipeline, tokenizer);
  return { pipeline: { ...pipeline, skipped, normalizesLast: normalize === true }, tokenizer };
}

/** The prefix's token count, with [CLS] but without [SEP]. */
function prefixLength(pipeline: EmbeddingPipeline, tokenizer: Tokenizer): number {
  const tokens = tokenizer.encode(preparedText(pipeline, ""));
  return tokens.length - (tokens.at(-1) === tokenizer.encode("").at(-1) ? 1 : 0);
}

function preparedText(pipeline: EmbeddingPipeline, text: string): string {
  return pipeline.lowerCase ? lowerCase(pipeline.prefix + text) : pipeline.prefix + text;
}

/** `[texts, tokens, width]` gives each text's vector. */
function poolAndNormalize(pipeline: ResolvedPipeline, hidden: Tensor, lengths: Tensor): Tensor {
  const { dimensions, normalize, normalizesLast } = pipeline;
  const cut = (x: Tensor): Tensor => (dimensions && dimensions < x.shape[1] ? x.slice(1, 0, dimensions) : x);
  const pooled = pool(hidden, lengths, pipeline.pooling, pipeline.skipped);
  if (!normalize) return cut(pooled);
  return normalizesLast ? l2Normalize(cut(pooled)) : cut(l2Normalize(pooled));
}

/** `[texts, tokens, width]` gives `[texts, width]`. Padding takes no part, and nor do the first `skipped` tokens. */
function pool(hidden: Tensor, lengths: Tensor, pooling: Pooling, skipped: number): Tensor {
  const positions = arange(hidden.shape[1]).reshape([-1, 1]);
  const ends = lengths.reshape([-1, 1, 1]);
  if (pooling === "last") return where(positions.eq(ends.sub(1)), hidden, 0).sum(1);
  if (pooling === "cls" && skipped === 0) return hidden.select(1, 0);
  // A text that merges with its prefix into fewer tokens still has its last one.
  const starts = ends.sub(1).minimum(skipped);
  if (pooling === "cls") return where(positions.eq(starts), hidden, 0).sum(1);
  const kept = (other: number): Tensor =>
    where(positions.lt(ends), skipped === 0 ? hidden : where(positions.lt(starts), other, hidden), other);
  if (pooling === "max") return kept(Number.NEGATIVE_INFINITY).max(1);
  return kept(0).sum(1).div(ends.sub(starts).squeeze(1));
}

/** Enough rows for GEMM to run at full speed, and few enough that the activations stay in cache. */
const MAX_BATCH_TOKENS = 1024;
/** Below this, a second batch costs more than the padding that it would save. */
const SMALL_BATCH_TOKENS = 64;

interface TextBatch {
  /** The texts' indices. */
  readonly members: number[];
  /** The padded length. */
  readonly length: number;
}

/**
 * @internal Groups texts of similar length. Each shape is planned once, so lengths are rounded up: long ones by at most
 * an eighth.
 */
export function* batchByLength(lengths: readonly number[], contextLength: number): Generator<TextBatch, void> {
  // A counting sort, since comparing would stall the event loop for a million texts.
  const byLength = new Map<number, number[]>();
  for (let index = 0; index < lengths.length; index++) {
    const peers = byLength.get(lengths[index]);
    if (peers) peers.push(index);
    else byLength.set(lengths[index], [index]);
  }
  let batch: TextBatch | undefined;
  for (const [exact, indices] of [...byLength].sort(([a], [b]) => b - a)) {
    const step = Math.max(4, 2 ** (Math.ceil(Math.log2(exact)) - 4));
    const length = Math.min(Math.ceil(exact / step) * step, contextLength);
    for (const index of indices) {
      if (batch && !hasRoom(batch, length)) {
        yield batch;
        batch = undefined;
      }
      batch ??= { members: [], length };
      batch.members.push(index);
    }
  }
  if (batch) yield batch;
}

function hasRoom(batch: TextBatch, length: number): boolean {
  const tokens = (batch.members.length + 1) * batch.length;
  return tokens <= SMALL_BATCH_TOKENS || (tokens <= MAX_BATCH_TOKENS && length >= 0.8 * batch.length);
}
