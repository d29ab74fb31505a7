// A language model, and the way from its files to generated text:
//
//   load.ts        opens the files (files.ts), builds the architecture, and loads the weights (weights/)
//   generation.ts  encodes the prompt, and runs the loop: feed, sample (sampler.ts), detokenise, check the stop strings
//   session.ts     holds a sequence's tokens
//   state.ts       holds each layer's KV cache or recurrent state, and rolls them back
//   forward.ts     splits prefill into chunks, and runs them
//   chunk.ts       connects the architecture's layers to their state
import { checkChoice, checkFinite, checkInteger, checkOptions } from "../base/checks.js";
import { type Device, GgmlError } from "../index.js";
import { type FileSource, openGguf, storedBytes } from "../tensor-files.js";
import { Chat, type ChatOptions } from "./chat.js";
import type { ModelFiles } from "./files.js";
import { compileForward, type Forward, prepareForward } from "./forward.js";
import { type GenerateOptions, Generation } from "./generation.js";
import { checkNetwork } from "./language-network.js";
import { LOAD_OPTIONS, type LoadedModel, type LoadedNetwork, type LoadNetworkOptions, loadNetwork } from "./load.js";
import { applyAdapter, checkAdapter } from "./lora/adapter.js";

import { ggufNameOf } from "./registry.js";
import { SESSION_OPTIONS, Session, type SessionOptions } from "./session.js";
import { type CacheType, layerStates, SequenceState } from "./state.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";
import { cacheTypeFor } from "./weights/load.js";

/** A cache for the 100,000 tokens and more that some models allow would take gigabytes that few prompts need. */
const DEFAULT_CONTEXT = 2048;
/** Smaller weights are read at once, and make a network that is quick to plan. */
const MIN_BYTES_TO_PLAN_AHEAD = 2 ** 25;

export interface LoadModelOptions extends LoadNetworkOptions {
  /** A LoRA adapter in llama.cpp's GGUF format, such as `finetune` makes. The model's own weights stay as they are. */
  readonly lora?: FileSource;
  /** Multiplies what the adapter adds. The default is 1. */
  readonly loraScale?: number;
}

/**
 * Loads a language model from a GGUF file (whatever `openGguf` takes), a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadModel(await openDevice(), "hf:openai-community/gpt2", { type: "q8_0" });
 */
export async function loadModel(
  device: Device,
  source: FileSource,
  options: LoadModelOptions = {},
): Promise<LanguageModel> {
  options = checkOptions(options, [...LOAD_OPTIONS, "lora", "loraScale"]);
  const { lora, loraScale = 1, signal, onProgress } = options;
  checkFinite("loraScale", loraScale, 0);
  if (lora === undefined && options.loraScale !== undefined) {
    throw new GgmlError("ARGUMENT", "loraScale scales an adapter, but no lora was given");
  }
  const adapter = lora === undefined ? undefined : await openGguf(lora, { signal, onProgress });
  const readExtras = async (files: ModelFiles): Promise<Omit<LoadedModel, keyof LoadedNetwork<unknown>>> => {
    if (adapter) checkAdapter(adapter, [files.architecture, ggufNameOf(files.architecture, files.config)]);
    const tokenizer = await files.tokenizer();
    return {
      defaults: files.generationDefaults(),
      hyperparameters: hyperparametersOf(files),
      tokenizer,
      isCausal: files.isCausal(),
      startToken: files.startToken,
      endTokens: [...new Set([...files.endTokens, ...tokenizer.endTokens])],
    };
  };
  try {
    return await loadNetwork(device, source, "language", options, readExtras, async (loaded, reading) => {
      const factors = adapter ? [await applyAdapter(loaded, adapter, loraScale, { signal })] : [];
      const model = new LanguageModel({ ...loaded, weights: [...loaded.weights, ...factors] });
      await model.planAhead(reading);
      return model;
    });
  } finally {
    await adapter?.close();
  }
}

/** A network's weights on a device, with its tokenizer. Any number of sessions share it. */
export class LanguageModel {
  /** Such as `"llama"` or `"gpt2"`. */
  readonly architecture: string;
  readonly tokenizer: Tokenizer;
  /** How many logits each token has. */
  readonly vocabularySize: number;
  /** The longest context that a session can have. */
  readonly maxContextLength: number;
  /** @internal */
  readonly loaded: LoadedModel;
  /** @internal */
  readonly forward: Forward;
  readonly #openStates = new Set<SequenceState>();
  #latestSession: { readonly contextLength?: number; readonly cacheType?: CacheType } = {};
  #disposal: Promise<unknown> | undefined;

  /** @internal */
  constructor(loaded: LoadedModel) {
    checkNetwork(loaded.network);
    this.architecture = loaded.architecture;
    this.tokenizer = loaded.tokenizer;
    this.vocabularySize = loaded.network.vocabularySize;
    this.maxContextLength = loaded.network.contextLength;
    this.loaded = loaded;
    this.forward = compileForward(loaded.device, loaded.network, loaded.isCausal);
  }

  /** A new, empty sequence with a KV cache of its own. */
  createSession(options: SessionOptions = {}): Session {
    if (this.#disposal) throw new GgmlError("DISPOSED", "the model has been disposed of");
    const given = checkOptions(options, SESSION_OPTIONS);
    const { contextLength = this.#defaultContext, cacheType = this.#defaultCacheType } = given;
    checkInteger("the context length", contextLength, 1, this.maxContextLength);
    checkChoice("cacheType", cacheType, ["f32", "f16", "q8_0"]);
    this.#latestSession = { contextLength, cacheType };
    return new Session(
      this.loaded,
      this.forward,
      new SequenceState(this.loaded, this.#openStates, contextLength, cacheType),
    );
  }

  /**
   * A new conversation, with a session of its own.
   * @example const chat = model.createChat({ system: "Answer in one sentence." });
   */
  createChat(options: ChatOptions = {}): Chat {
    return new Chat(this.loaded, (sessionOptions) => this.createSession(sessionOptions), options);
  }

  /**
   * Continues a prompt in a session of its own, which is freed when the stream ends.
   * @example for await (const { text } of model.generate("Once upon", { maxTokens: 32 })) process.stdout.write(text);
   */
  generate(prompt: string | ArrayLike<number>, options: GenerateOptions = {}): Generation {
    let session: Session | undefined;
    return new Generation(this.loaded, prompt, options, {
      contextLength: this.#defaultContext,
      keepsSession: false,
      session: (): Session => (session ??= this.createSession()),
      release: async (): Promise<void> => session?.dispose(),
    });
  }

  /** @internal For work that predicts each token from those before it. */
  checkCausal(work: string): void {
    if (this.loaded.isCausal) return;
    const reason = "its files say that its attention is not causal, so each token would see the one that it predicts";
    throw new GgmlError("UNSUPPORTED", `${work} means nothing for this model: ${reason}`);
  }

  /** @internal Plans the forward pass during the wait for the weights, and finishes that when the device is idle. */
  async planAhead(reading: AbortSignal): Promise<void> {
    const { device, weights } = this.loaded;
    const bytes = weights.flatMap(({ tensors }) => tensors).reduce((sum, each) => sum + storedBytes(each), 0);
    if (bytes < MIN_BYTES_TO_PLAN_AHEAD) return;
    // Unless it is the abort, the first run will meet the same error.
    if (!reading.aborted) await this.#prepare(reading).catch(() => {});
    if (reading.aborted) device.runtime.whenIdle((signal) => this.#prepare(signal));
  }

  /** Frees the weights and every session. */
  async dispose(): Promise<void> {
    this.#disposal ??= Promise.all(
      [...this.#openStates, this.forward, ...this.loaded.weights].map((owned) => owned.dispose()),
    );
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /** Plans for a session like the latest. */
  async #prepare(signal: AbortSignal): Promise<void> {
    const { contextLength = this.#defaultContext, cacheType = this.#defaultCacheType } = this.#latestSession;
    const cache = layerStates(this.loaded, contextLength, cacheType, (spec) =>
      this.loaded.device.placeholder({ ...spec, frozen: false }),
    );
    await prepareForward(this.forward, { cache, contextLength }, signal);
  }

  get #defaultCacheType(): "f32" | "f16" {
    return cacheTypeFor(this.loaded.weights, this.loaded.network.prefersF32Cache);
  }

  get #defaultContext(): number {
    return Math.min(this.maxContextLength, DEFAULT_CONTEXT);
  }
}

/** The keys of config.json that describe how it was saved, or its tokens, and not the network. */
const NOT_HYPERPARAMETERS = /^(_.*|transformers_version|architectures|(torch_)?dtype|use_cache|.*_token_id)$/;

function hyperparametersOf({ config }: ModelFiles): Record<string, unknown> {
  const keys = config.keys().filter((key) => !NOT_HYPERPARAMETERS.test(key));
  return Object.fromEntries(keys.map((key) => [key, config.peek(key)]));
}
