// A session is one sequence and its KV cache. `feed` does both prefill and decode, and `truncate` rolls back.
import { checkChoice, checkInteger, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { GgmlError, type Variable } from "../index.js";
import { type Forward, feedInChunks, type KvLayers } from "./forward.js";
import { type GenerateOptions, Generation } from "./generation.js";
import type { LoadedModel } from "./load.js";
import { checkTokens } from "./tokenizers/tokenizer.js";
import { staysOnCpu } from "./weights/load.js";

const Q8_0_BLOCK_SIZE = 32;

export interface SessionOptions {
  /** How many tokens the session can hold. The default is the model's limit, or 2048 if that is less. */
  readonly contextLength?: number | null;
  /**
   * The KV cache's dtype: by default f32 for a model that is all f32, and otherwise f16. q8_0 is about half the size of
   * f16.
   */
  readonly cacheType?: "f32" | "f16" | "q8_0" | null;
}

/** @internal */
export const SESSION_OPTIONS = ["contextLength", "cacheType"] as const;

export interface FeedOptions {
  /** Whose logits to return: the last token's, which is the default, or every token's, one row after another. */
  readonly logits?: "last" | "all" | null;
  readonly signal?: AbortSignal | null;
}

/** @internal */
export type CacheType = NonNullable<SessionOptions["cacheType"]>;

/**
 * @internal The model holds its open caches, and not their sessions, so that an unreachable session is collected and
 * frees its cache.
 */
export class KvCache {
  readonly contextLength: number;
  readonly layers: KvLayers;
  readonly #open: Set<KvCache>;
  readonly #variables: Variable[] = [];

  constructor(
    { device, network, gpuLayers }: LoadedModel,
    open: Set<KvCache>,
    contextLength: number,
    dtype: CacheType,
  ) {
    const { layers, heads, headSize } = network.cache;
    if (dtype === "q8_0" && headSize % Q8_0_BLOCK_SIZE !== 0) {
      const rule = `a q8_0 cache needs a head size that is a multiple of ${Q8_0_BLOCK_SIZE}`;
      throw new GgmlError("UNSUPPORTED", `${rule}, and this model's is ${headSize}; use f16`);
    }
    const allocate = (layer: number): Variable => {
      const onCpu = staysOnCpu(layer, layers, gpuLayers);
      this.#variables.push(device.variable({ shape: [heads, contextLength, headSize], dtype }, { onCpu }));
      return this.#variables.at(-1) as Variable;
    };
    this.contextLength = contextLength;
    this.#open = open;
    try {
      this.layers = Array.from({ length: layers }, (_, i) => ({ keys: allocate(i), values: allocate(i) }));
    } catch (error) {
      void this.dispose();
      throw error;
    }
    this.#open.add(this);
  }

  get isOpen(): boolean {
    return this.#open.has(this);
  }

  async dispose(): Promise<void> {
    this.#open.delete(this);
    finalizer.unregister(this);
    await Promise.all(this.#variables.map((variable) => variable.dispose()));
  }
}

const finalizer = new FinalizationRegistry<KvCache>((cache) => void cache.dispose().catch(() => {}));

/** One sequence of tokens, and its KV cache. */
export class Session {
  /** How many tokens the session can hold. */
  readonly contextLength: number;
  readonly #loaded: LoadedModel;
  readonly #forward: Forward;
  readonly #cache: KvCache;
  readonly #tokens: number[] = [];
  #activeFeed: { readonly signal: AbortSignal | undefined } | undefined;

  /** @internal */
  constructor(loaded: LoadedModel, forward: Forward, cache: KvCache) {
    this.contextLength = cache.contextLength;
    this.#loaded = loaded;
    this.#forward = forward;
    this.#cache = cache;
    finalizer.register(this, cache, cache);
  }

  /** A copy of the tokens that the cache holds. */
  get tokens(): number[] {
    return this.#cache.isOpen ? [...this.#tokens] : [];
  }

  /** Appends tokens, and returns the logits for the next token. A call that fails or is aborted appends none. */
  async feed(tokens: ArrayLike<number>, options: FeedOptions = {}): Promise<Float32Array> {
    const { logits = "last", signal } = checkOptions(options, ["logits", "signal"]);
    const allRows = checkChoice("logits", logits, ["last", "all"]) === "all";
    this.#checkReady();
    if (typeof tokens === "object" && this.#tokens.length + tokens?.length > this.contextLength) {
      const lengths = `${tokens.length} tokens after ${this.#tokens.length}`;
      throw new GgmlError("ARGUMENT", `${lengths} do not fit in the context of ${this.contextLength}`);
    }
    const added = checkTokens(tokens, this.#loaded.network.vocabularySize);
    if (added.length === 0) throw new GgmlError("ARGUMENT", "feed needs at least one token");
    const call = { signal };
    this.#activeFeed = call;
    try {
      const result = await this.#compute(added, allRows, signal);
      throwIfAborted(signal);
      for (const token of added) this.#tokens.push(token);
      return result;
    } finally {
      if (this.#activeFeed === call) this.#activeFeed = undefined;
    }
  }

  /** Forgets all but the first `length` tokens. */
  truncate(length: number): void {
    this.#checkReady();
    this.#tokens.length = checkInteger("the length", length, 0, this.#tokens.length);
  }

  /**
   * Continues a prompt, which is the whole text so far. The session reuses the prefix of the prompt that is in its
   * cache, and forgets whatever else it holds.
   */
  generate(prompt: string | ArrayLike<number>, options: GenerateOptions = {}): Generation {
    this.#checkReady();
    const { contextLength } = this;
    return new Generation(this.#loaded, prompt, options, { contextLength, session: (): Session => this });
  }

  /** Frees the cache. */
  dispose(): Promise<void> {
    return this.#cache.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /**
   * @internal Truncates to the common prefix with `tokens`, and returns its length. The last token never counts, since
   * its logits are needed.
   */
  keepCommonPrefix(tokens: readonly number[]): number {
    let shared = 0;
    while (shared < tokens.length - 1 && tokens[shared] === this.#tokens[shared]) shared++;
    this.truncate(shared);
    return shared;
  }

  /** @internal */
  checkOpen(): void {
    if (!this.#cache.isOpen) throw new GgmlError("DISPOSED", "the session has been disposed of");
  }

  /** @internal */
  get cache(): KvLayers {
    return this.#cache.layers;
  }

  async #compute(tokens: readonly number[], allRows: boolean, signal: AbortSignal | undefined): Promise<Float32Array> {
    const { vocabularySize } = this.#loaded.network;
    const all = allRows ? new Float32Array(tokens.length * vocabularySize) : undefined;
    let logits: Float32Array | undefined;
    const { cache, contextLength } = this;
    const request = { tokens, cache, contextLength, past: this.#tokens.length, allRows, causal: this.#loaded.isCausal };
    await feedInChunks(this.#forward, request, signal, (result, offset, count) => {
      logits = result;
      all?.set(result.subarray(0, count * vocabularySize), offset * vocabularySize);
    });
    return all ?? (logits as Float32Array);
  }

  #checkReady(): void {
    this.checkOpen();
    // An aborted `feed` starts no further run, and the device finishes the current run before any later one.
    if (this.#activeFeed && !this.#activeFeed.signal?.aborted) {
      throw new GgmlError("USAGE", "the session is busy; await its last call, or give each sequence its own session");
    }
  }
}
