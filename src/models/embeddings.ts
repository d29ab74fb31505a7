// Text embeddings, as sentence-transformers computes them: prefix each text, run the encoder, pool its hidden states,
// apply any dense layers, and normalise.
import { checkChoice, checkOptions, refuseArgument } from "../base/checks.js";
import { show } from "../base/values.js";
import { type Device, GgmlError, l2Normalize, type Tensor } from "../index.js";
import type { FileSource } from "../tensor-files.js";
import { pool } from "./blocks/encoder.js";
import { type BatchOptions, Encoder, type LoadedEncoder, mapInTurns } from "./encoder.js";
import { LOAD_OPTIONS, type LoadedNetwork, type LoadNetworkOptions, loadNetwork } from "./load.js";
import { type Embedder, embedderOf } from "./pipelines.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";

const POOLINGS = ["mean", "cls", "max", "last"] as const;

/** How a text's tokens become one vector: their mean, the first, each dimension's largest, or the last. */
export type Pooling = (typeof POOLINGS)[number];

export interface LoadEmbeddingModelOptions extends LoadNetworkOptions {
  /** The default is the model's own, or else the mean, or for a causal model the last token. */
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
  const { pooling, normalize, prefix } = options;
  if (pooling !== undefined) checkChoice("pooling", pooling, POOLINGS);
  if (prefix !== undefined && typeof prefix !== "string") refuseArgument("prefix", "a string", prefix);
  return loadNetwork(
    device,
    source,
    "embedding",
    options,
    async (files) => ({ tokenizer: await files.tokenizer() }),
    (loaded: LoadedNetwork<Embedder> & { tokenizer: Tokenizer }) => {
      const own = loaded.network.pipeline;
      const pipeline = { ...own, normalize: normalize ?? own.normalize, prefix: prefix ?? own.prefix };
      return new EmbeddingModel({ ...loaded, pipeline }, normalize === true);
    },
    (build, folder) => embedderOf(build, folder, pooling),
  );
}

export interface EmbedOptions extends BatchOptions {
  /** One of the model's `prompts`, such as `"query"` or `"document"`, which then goes before each text. */
  readonly promptName?: string | null;
  /** Goes before each text, in place of the prefix that the model was loaded with. */
  readonly prefix?: string | null;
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
  /** The prefixes that the model's files name, for `promptName`. */
  readonly prompts: Readonly<Record<string, string>>;
  /** @internal */
  readonly encoder: Encoder;
  readonly #pipeline: Embedder["pipeline"];

  /** @internal A model's own normalisation comes before the truncation to `dimensions`, and a caller's after it. */
  constructor(loaded: LoadedEncoder<Embedder, Embedder["pipeline"]>, normalizesLast: boolean) {
    const { network, pipeline } = loaded;
    const width = pipeline.dense.at(-1)?.shape[0] ?? network.width;
    this.architecture = loaded.architecture;
    this.tokenizer = loaded.tokenizer;
    this.dimensions = Math.min(width, pipeline.dimensions ?? width);
    this.pooling = pipeline.pooling;
    this.prompts = Object.freeze({ ...pipeline.prompts });
    this.#pipeline = pipeline;
    const cut = (x: Tensor): Tensor => (this.dimensions < width ? x.slice(1, 0, this.dimensions) : x);
    this.encoder = new Encoder(loaded, (batch, skipped) => {
      const hidden = network.hidden({ ...batch, firstOnly: pipeline.pooling === "cls" && !skipped });
      const vectors = network.project(pool(hidden, batch.lengths, pipeline.pooling, skipped));
      if (!pipeline.normalize) return cut(vectors);
      return normalizesLast ? l2Normalize(cut(vectors)) : cut(l2Normalize(vectors));
    });
    this.maxContextLength = this.encoder.maxContextLength;
  }

  /**
   * A vector for a text, or one for each of several. Several are computed in batches, which is faster.
   * @example const [a, b] = await model.embed(["A cat sleeps.", "The kitten naps."]);
   */
  embed(text: string, options?: EmbedOptions): Promise<Float32Array>;
  embed(texts: readonly string[], options?: EmbedOptions): Promise<Float32Array[]>;
  async embed(texts: string | readonly string[], options: EmbedOptions = {}): Promise<Float32Array | Float32Array[]> {
    if (typeof texts === "string") return (await this.embed([texts], options))[0];
    const { encoder } = this;
    const checked = encoder.begin(options, ["promptName", "prefix"]);
    if (!Array.isArray(texts)) {
      throw new GgmlError("ARGUMENT", `embed takes a string or an array of strings, not ${show(texts)}`);
    }
    const prefix = this.prefixFor(checked);
    const sequences = await mapInTurns(texts, checked.signal, (text, i) =>
      encoder.tokenize({ text, prefix }, `the text at index ${i}`, checked.truncate ?? false),
    );
    const isPooled = this.#pipeline.poolsPrefix || prefix === "";
    return encoder.run(sequences, checked, isPooled ? 0 : this.#prefixLength(prefix));
  }

  /** Frees the weights. */
  dispose(): Promise<void> {
    return this.encoder.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /** @internal */
  prefixFor({ promptName, prefix }: { readonly promptName?: string; readonly prefix?: string }): string {
    if (prefix !== undefined && typeof prefix !== "string") refuseArgument("prefix", "a string", prefix);
    if (promptName === undefined) return prefix ?? this.#pipeline.prefix;
    if (prefix !== undefined) throw new GgmlError("ARGUMENT", "give either a prompt's name or a prefix, not both");
    const names = Object.keys(this.prompts);
    if (names.includes(promptName)) return this.prompts[promptName];
    const fix = names.length > 0 ? `its prompts are ${names.map(show).join(", ")}` : "its files name none";
    throw new GgmlError("ARGUMENT", `the model has no prompt ${show(promptName)}: ${fix}; any text can be the prefix`);
  }

  /** With [CLS] but without [SEP]. */
  #prefixLength(prefix: string): number {
    const { tokens } = this.encoder.tokenize({ text: "", prefix }, "the prefix", true);
    return tokens.length - (tokens.at(-1) === this.tokenizer.encode("").at(-1) ? 1 : 0);
  }
}
