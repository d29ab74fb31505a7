// A session is one sequence and its state (state.ts). `feed` does both prefill and decode, and `truncate` rolls back.
import { checkChoice, checkInteger, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { GgmlError } from "../index.js";
import type { LayerState } from "./chunk.js";
import type { Forward } from "./forward.js";
import { type GenerateOptions, Generation } from "./generation.js";
import type { LoadedModel } from "./load.js";
import type { AppendOptions, SequenceState } from "./state.js";
import { checkTokens } from "./tokenizers/tokenizer.js";

export interface SessionOptions {
  /** How many tokens the session can hold. The default is the model's limit, or 2048 if that is less. */
  readonly contextLength?: number | null;
  /**
   * The KV cache's dtype: by default f32 for a model that is all f32, or an unquantised GPT-NeoX, and otherwise f16. q8_0
   * is about half the size of f16.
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

const finalizer = new FinalizationRegistry<SequenceState>((state) => void state.dispose().catch(() => {}));

/** One sequence of tokens, and its KV cache or recurrent state. */
export class Session {
  /** How many tokens the session can hold. */
  readonly contextLength: number;
  readonly #loaded: LoadedModel;
  readonly #forward: Forward;
  readonly #state: SequenceState;
  readonly #tokens: number[] = [];
  #activeFeed: { readonly signal: AbortSignal | undefined } | undefined;

  /** @internal */
  constructor(loaded: LoadedModel, forward: Forward, state: SequenceState) {
    this.contextLength = state.contextLength;
    this.#loaded = loaded;
    this.#forward = forward;
    this.#state = state;
    finalizer.register(this, state, state);
  }

  /** A copy of the tokens that the cache holds. */
  get tokens(): number[] {
    return this.#state.isOpen ? [...this.#tokens] : [];
  }

  /** Appends tokens, and returns the logits for the next token. A call that fails or is aborted appends none. */
  async feed(tokens: ArrayLike<number>, options: FeedOptions = {}): Promise<Float32Array> {
    const { logits = "last", signal } = checkOptions(options, ["logits", "signal"]);
    const allRows = checkChoice("logits", logits, ["last", "all"]) === "all";
    return this.append(tokens, { allRows, signal, snapshotAt: "end" });
  }

  /** @internal */
  async append(tokens: ArrayLike<number>, options: AppendOptions): Promise<Float32Array> {
    const { signal } = options;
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
      const result = await this.#compute(added, options);
      throwIfAborted(signal);
      for (const token of added) this.#tokens.push(token);
      return result;
    } finally {
      if (this.#activeFeed === call) this.#activeFeed = undefined;
    }
  }

  /**
   * Forgets all but the first `length` tokens. In a model with recurrent layers or sliding windows, the next `feed` may
   * have to compute some of those again.
   */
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
    return new Generation(this.#loaded, prompt, options, {
      contextLength,
      keepsSession: true,
      session: (): Session => this,
    });
  }

  /** Frees the cache. */
  dispose(): Promise<void> {
    finalizer.unregister(this.#state);
    return this.#state.dispose();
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
    if (!this.#state.isOpen) throw new GgmlError("DISPOSED", "the session has been disposed of");
  }

  /** @internal */
  get state(): SequenceState {
    return this.#state;
  }

  /** @internal */
  get cache(): readonly LayerState[] {
    return this.#state.layers;
  }

  async #compute(tokens: readonly number[], { allRows, signal, snapshotAt }: AppendOptions): Promise<Float32Array> {
    const { vocabularySize } = this.#loaded.network;
    const all = allRows ? new Float32Array(tokens.length * vocabularySize) : undefined;
    let logits: Float32Array | undefined;
    const request = { past: this.#tokens, tokens, allRows, signal, snapshotAt };
    await this.#state.append(this.#forward, request, (result, offset, count) => {
      logits = result;
      all?.set(result.subarray(0, count * vocabularySize), offset * vocabularySize);
    });
    return all ?? (logits as Float32Array);
  }

  #checkReady(): void {
    this.checkOpen();
    // An aborted `feed` starts no further run, and the next one waits for it.
    if (this.#activeFeed && !this.#activeFeed.signal?.aborted) {
      throw new GgmlError("USAGE", "the session is busy; await its last call, or give each sequence its own session");
    }
  }
}
