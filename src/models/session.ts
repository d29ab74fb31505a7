import { checkChoice, checkInteger, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { GgmlError, type Variable } from "../index.js";
import { chunkData, chunkSize, type KvCache, wholeChunkSize } from "./forward.js";
import { type GenerateOptions, Generation } from "./generation.js";
import type { LanguageModel } from "./model.js";
import { checkTokens } from "./tokenizers/tokenizer.js";
import { staysOnCpu } from "./weights/load.js";

const Q8_BLOCK = 32;

export interface SessionOptions {
  /** How many tokens it can hold. The default is the model's limit, or 2048 if that is less. */
  readonly contextLength?: number | null;
  /** q8_0 takes about half the memory of f16. The default is f32 for a model that is all f32, and otherwise f16. */
  readonly cacheType?: "f32" | "f16" | "q8_0" | null;
}

/** @internal */
export const SESSION_OPTIONS = ["contextLength", "cacheType"] as const;

export interface FeedOptions {
  /** Whose logits to return: the last token's, which is the default, or every token's, one row after another. */
  readonly logits?: "last" | "all" | null;
  readonly signal?: AbortSignal | null;
}

type CacheType = NonNullable<SessionOptions["cacheType"]>;

/** @internal A session's memory. The model owns this and not the session, so that a dropped session can be collected. */
export class CacheMemory {
  readonly layers: KvCache;
  readonly #open: Set<CacheMemory>;
  readonly #variables: Variable[] = [];

  constructor(model: LanguageModel, contextLength: number, dtype: CacheType) {
    const { device, network, gpuLayers } = model.parts;
    const { layers, heads, headSize } = network.cache;
    if (dtype === "q8_0" && headSize % Q8_BLOCK !== 0) {
      const rule = `a q8_0 cache needs a head size that is a multiple of ${Q8_BLOCK}`;
      throw new GgmlError("UNSUPPORTED", `${rule}, and this model's is ${headSize}; use f16`);
    }
    const allocate = (layer: number): Variable => {
      const onCpu = staysOnCpu(layer, layers, gpuLayers);
      this.#variables.push(device.variable({ shape: [heads, contextLength, headSize], dtype }, { onCpu }));
      return this.#variables.at(-1) as Variable;
    };
    this.#open = model.caches;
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
    dropped.unregister(this);
    await Promise.all(this.#variables.map((variable) => variable.dispose()));
  }
}

const dropped = new FinalizationRegistry<CacheMemory>((memory) => void memory.dispose().catch(() => {}));

/** One sequence of tokens, and its KV cache. */
export class Session {
  /** How many tokens it can hold. */
  readonly contextLength: number;
  readonly #model: LanguageModel;
  readonly #memory: CacheMemory;
  readonly #tokens: number[] = [];
  /** The `feed` that is under way. */
  #call: { readonly signal: AbortSignal | undefined } | undefined;

  /** @internal */
  constructor(model: LanguageModel, contextLength: number, dtype: CacheType) {
    this.contextLength = contextLength;
    this.#model = model;
    this.#memory = new CacheMemory(model, contextLength, dtype);
    dropped.register(this, this.#memory, this.#memory);
  }

  /** A copy of the tokens that the cache holds. */
  get tokens(): number[] {
    return this.#memory.isOpen ? [...this.#tokens] : [];
  }

  /** Appends tokens, and gives the logits of the token to follow. A call that fails or is aborted appends none. */
  async feed(tokens: ArrayLike<number>, options: FeedOptions = {}): Promise<Float32Array> {
    const { logits = "last", signal } = checkOptions(options, ["logits", "signal"]);
    const allRows = checkChoice("logits", logits, ["last", "all"]) === "all";
    this.#checkReady();
    if (typeof tokens === "object" && this.#tokens.length + tokens?.length > this.contextLength) {
      const lengths = `${tokens.length} tokens after ${this.#tokens.length}`;
      throw new GgmlError("ARGUMENT", `${lengths} do not fit in the context of ${this.contextLength}`);
    }
    const added = checkTokens(tokens, this.#model.vocabularySize);
    if (added.length === 0) throw new GgmlError("ARGUMENT", "feed needs at least one token");
    const call = { signal };
    this.#call = call;
    try {
      const result = await this.#compute(added, allRows, signal);
      throwIfAborted(signal);
      for (const token of added) this.#tokens.push(token);
      return result;
    } finally {
      if (this.#call === call) this.#call = undefined;
    }
  }

  /** Forgets all but the first `length` tokens. */
  truncate(length: number): void {
    this.#checkReady();
    this.#tokens.length = checkInteger("the length", length, 0, this.#tokens.length);
  }

  /**
   * Continues a prompt, which is the whole text so far. As much of its start as the session already holds is not
   * computed again, and whatever else the session holds is forgotten.
   */
  generate(prompt: string | ArrayLike<number>, options: GenerateOptions = {}): Generation {
    this.#checkReady();
    const { contextLength } = this;
    return new Generation(this.#model, prompt, options, { contextLength, session: (): Session => this });
  }

  /** Frees the cache. */
  dispose(): Promise<void> {
    return this.#memory.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /** @internal Keeps the start that it shares with these tokens, short of their last, and says how long that is. */
  keepSharedStart(tokens: readonly number[]): number {
    let shared = 0;
    while (shared < tokens.length - 1 && tokens[shared] === this.#tokens[shared]) shared++;
    this.truncate(shared);
    return shared;
  }

  /** @internal */
  checkOpen(): void {
    if (!this.#memory.isOpen) throw new GgmlError("DISPOSED", "the session has been disposed of");
  }

  /** @internal */
  get cache(): KvCache {
    return this.#memory.layers;
  }

  async #compute(tokens: readonly number[], allRows: boolean, signal: AbortSignal | undefined): Promise<Float32Array> {
    const { forward, vocabularySize, parts } = this.#model;
    const sizeOf = parts.isCausal ? chunkSize : wholeChunkSize;
    const start = this.#tokens.length;
    const all = allRows ? new Float32Array(tokens.length * vocabularySize) : undefined;
    for (let done = 0; ; ) {
      throwIfAborted(signal);
      const size = sizeOf(tokens.length - done, this.contextLength - start - done);
      const chunk = tokens.slice(done, done + size);
      const inputs = { ...chunkData(chunk, start + done, size, allRows, parts.isCausal), cache: this.cache };
      const logits = (await forward.run(inputs, { signal })).data as Float32Array;
      all?.set(logits.subarray(0, chunk.length * vocabularySize), done * vocabularySize);
      done += chunk.length;
      if (done === tokens.length) return all ?? logits;
    }
  }

  #checkReady(): void {
    this.checkOpen();
    // An aborted call starts no further run, and the device finishes its present one before any later call's.
    if (this.#call && !this.#call.signal?.aborted) {
      throw new GgmlError("USAGE", "the session is busy; await its last call, or give each sequence its own session");
    }
  }
}
