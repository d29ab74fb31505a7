import type { GenerationDefaults } from "../formats/transformers/generation.js";
import { GgmlError } from "../index.js";
import type { LanguageNetwork } from "./architecture.js";
import { Chat, type ChatOptions } from "./chat.js";
import { checkChoice, checkInteger, checkOptions } from "./checks.js";
import { compileForward, type Forward } from "./forward.js";
import { type GenerateOptions, Generation } from "./generation.js";
import type { LoadedNetwork } from "./network.js";
import { type CacheMemory, SESSION_OPTIONS, Session, type SessionOptions } from "./session.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";

/** A cache for the 100,000 tokens and more that some models allow would take gigabytes that few prompts need. */
const DEFAULT_CONTEXT = 2048;

/** @internal */
export interface ModelParts extends LoadedNetwork<LanguageNetwork> {
  readonly tokenizer: Tokenizer;
  /** What an empty prompt stands for. */
  readonly startToken: number | undefined;
  readonly endTokens: readonly number[];
  /** False if the tokens that are fed together all see each other. */
  readonly isCausal: boolean;
  readonly defaults: GenerationDefaults;
  /** The hyperparameters as the files give them, by which a checkpoint knows its model. */
  readonly settings: Readonly<Record<string, unknown>>;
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
  readonly parts: ModelParts;
  /** @internal */
  readonly forward: Forward;
  /** @internal Those of the sessions that are open. */
  readonly caches = new Set<CacheMemory>();
  #disposal: Promise<unknown> | undefined;

  /** @internal */
  constructor(parts: ModelParts) {
    this.architecture = parts.architecture;
    this.tokenizer = parts.tokenizer;
    this.vocabularySize = parts.network.vocabularySize;
    this.maxContextLength = parts.network.contextLength;
    this.parts = parts;
    this.forward = compileForward(parts.device, parts.network, parts.isCausal);
  }

  /** A new, empty sequence with a KV cache of its own. */
  createSession(options: SessionOptions = {}): Session {
    if (this.#disposal) throw new GgmlError("DISPOSED", "the model has been disposed of");
    const given = checkOptions(options, SESSION_OPTIONS);
    const isF32 = this.parts.weights.every(({ tensors }) => tensors.every(({ dtype }) => dtype === "f32"));
    const { contextLength = this.#defaultContext, cacheType = isF32 ? "f32" : "f16" } = given;
    checkInteger("the context length", contextLength, 1, this.maxContextLength);
    return new Session(this, contextLength, checkChoice("cacheType", cacheType, ["f32", "f16", "q8_0"]));
  }

  /**
   * A new conversation, with a session of its own.
   * @example const chat = model.createChat({ system: "Answer in one sentence." });
   */
  createChat(options: ChatOptions = {}): Chat {
    return new Chat(this, options);
  }

  /**
   * Continues a prompt in a session of its own, which is freed when the stream ends.
   * @example for await (const { text } of model.generate("Once upon", { maxTokens: 32 })) process.stdout.write(text);
   */
  generate(prompt: string | ArrayLike<number>, options: GenerateOptions = {}): Generation {
    let session: Session | undefined;
    return new Generation(this, prompt, options, {
      contextLength: this.#defaultContext,
      session: (): Session => (session ??= this.createSession()),
      release: async (): Promise<void> => session?.dispose(),
    });
  }

  /** @internal For work that scores each token from those before it. */
  checkCausal(work: string): void {
    if (this.parts.isCausal) return;
    const fault = "its files say that its attention is not causal, so each token would see the one that it predicts";
    throw new GgmlError("UNSUPPORTED", `${work} means nothing for this model: ${fault}`);
  }

  /** Frees the weights and every session. */
  async dispose(): Promise<void> {
    this.#disposal ??= Promise.all(
      [...this.caches, this.forward, ...this.parts.weights].map((owned) => owned.dispose()),
    );
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  get #defaultContext(): number {
    return Math.min(this.maxContextLength, DEFAULT_CONTEXT);
  }
}
