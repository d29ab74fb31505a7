import { pause } from "../../base/pause.js";
import { show } from "../../base/values.js";
import { GgmlError, type Program, type Tensor } from "../../index.js";
import type { EmbeddingNetwork } from "../architecture.js";
import { checkOptions, checkTokens } from "../checks.js";
import type { LoadedNetwork } from "../network.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import { batchesOf } from "./batches.js";
import type { Pooling } from "./pooling.js";
import { preparedText, type Recipe, vectorsOf } from "./recipe.js";

export interface EmbedOptions {
  /** Cuts a text that is longer than the context, rather than refuse it. The default is false. */
  readonly truncate?: boolean | null;
  readonly signal?: AbortSignal | null;
  /** Counts texts, after each batch. */
  readonly onProgress?: ((progress: { readonly texts: number; readonly totalTexts: number }) => void) | null;
}

/** @internal */
export interface EmbeddingParts extends LoadedNetwork<EmbeddingNetwork> {
  readonly tokenizer: Tokenizer;
  readonly recipe: Recipe;
}

/** Turns texts into vectors, which lie close together where the texts mean much the same. */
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
  readonly #parts: EmbeddingParts;
  #disposal: Promise<unknown> | undefined;

  /** @internal */
  constructor(parts: EmbeddingParts) {
    const { device, network, recipe } = parts;
    this.architecture = parts.architecture;
    this.tokenizer = parts.tokenizer;
    this.dimensions = Math.min(network.width, recipe.dimensions ?? network.width);
    this.maxContextLength = Math.min(network.contextLength, recipe.contextLength ?? network.contextLength);
    this.pooling = recipe.pooling;
    this.#parts = parts;
    this.forward = device.compile((batch: { tokens: Tensor; lengths: Tensor }) =>
      vectorsOf(recipe, network.hidden(batch), batch.lengths),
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
    for (const { members, length } of batchesOf(sizes, this.maxContextLength)) {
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
    this.#disposal ??= Promise.all([this.forward, ...this.#parts.weights].map((owned) => owned.dispose()));
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  #encode(text: unknown, place: string, truncate: boolean): number[] {
    if (typeof text !== "string") throw new GgmlError("ARGUMENT", `${place} must be a string, not ${show(text)}`);
    const { recipe, network } = this.#parts;
    const { tokenizer, maxContextLength: limit } = this;
    const input = preparedText(recipe, text);
    const tokens = truncate ? tokenizer.encodeTruncated(input, limit) : tokenizer.encodeWithin(input, limit);
    if (tokens === undefined || tokens.length > limit) {
      const lengths = `${place} has ${tokens?.length ?? `over ${limit}`} tokens, but the model takes ${limit}`;
      throw new GgmlError("ARGUMENT", `${lengths}; split it, or pass { truncate: true }`);
    }
    if (tokens.length === 0) throw new GgmlError("ARGUMENT", `${place} has no tokens`);
    return checkTokens(tokens, network.vocabularySize);
  }
}
