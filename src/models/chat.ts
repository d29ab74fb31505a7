// A chat re-encodes its whole conversation for each reply. The session's KV cache skips the prefix that it has seen.
import { checkOptions, refuseArgument } from "../base/checks.js";
import { GgmlError } from "../index.js";
import { type GenerateOptions, Generation, promptTooLong } from "./generation.js";
import type { LoadedModel } from "./load.js";
import { SESSION_OPTIONS, type Session, type SessionOptions } from "./session.js";
import type { EncodeChatOptions } from "./tokenizers/chat/encoder.js";
import { type ChatMessage, checkMessages, cloneJson } from "./tokenizers/chat/messages.js";

export interface ChatOptions extends SessionOptions, Pick<EncodeChatOptions, "template" | "variables"> {
  /** Becomes the first message. Without it, the template may supply its own. */
  readonly system?: string | null;
  /** An earlier conversation to go on from. */
  readonly messages?: readonly ChatMessage[] | null;
}

/** A conversation with a model, and a session that keeps its KV cache from turn to turn. */
export class Chat {
  readonly #loaded: LoadedModel;
  readonly #session: Session;
  readonly #encodeOptions: EncodeChatOptions;
  #messages: readonly ChatMessage[];
  #isReplying = false;

  /** @internal */
  constructor(loaded: LoadedModel, createSession: (options: SessionOptions) => Session, options: ChatOptions) {
    const given = checkOptions(options, ["system", "messages", "template", "variables", ...SESSION_OPTIONS]);
    const { system, messages = [], template, variables, ...sessionOptions } = given;
    if (system !== undefined && typeof system !== "string") refuseArgument("system", "a string", system);
    const opening = system === undefined ? [] : [{ role: "system", content: system }];
    this.#loaded = loaded;
    this.#messages = cloneJson([...opening, ...checkMessages(messages)]);
    this.#encodeOptions = { addGenerationPrompt: true, adaptMessages: true, template, variables };
    this.#session = createSession(sessionOptions);
  }

  /** How many tokens the whole conversation can take. */
  get contextLength(): number {
    return this.#session.contextLength;
  }

  /** A copy of the conversation. Assign to it to drop or edit turns; an unchanged prefix stays in the KV cache. */
  get messages(): ChatMessage[] {
    return cloneJson([...this.#messages]);
  }

  set messages(messages: readonly ChatMessage[]) {
    this.#checkIdle();
    this.#messages = cloneJson(checkMessages(messages));
  }

  /**
   * Streams the reply to a user's text, or to a message of any role. When the stream ends, in whatever way, the message
   * and the text that was read join `messages`, unless no token came.
   * @example for await (const { text } of chat.send("Hello")) process.stdout.write(text);
   */
  send(message: string | ChatMessage, options: GenerateOptions = {}): Generation {
    const given = typeof message === "string" ? { role: "user", content: message } : message;
    const [sent] = cloneJson(checkMessages([given]));
    this.#session.checkOpen();
    const { tokenizer } = this.#loaded;
    let hasTurn = false;
    const prompt = async (): Promise<number[]> => {
      this.#checkIdle();
      this.#isReplying = hasTurn = true;
      const tokens = await tokenizer.encodeChatWithin(
        [...this.#messages, sent],
        this.#encodeOptions,
        this.contextLength,
      );
      if (tokens === undefined) throw promptTooLong(this.#loaded, this.contextLength);
      return tokens;
    };
    return new Generation(this.#loaded, prompt, options, {
      contextLength: this.contextLength,
      keepsSession: true,
      session: (): Session => this.#session,
      release: (content: string | undefined): void => {
        if (content !== undefined) this.#messages = [...this.#messages, sent, { role: "assistant", content }];
        if (hasTurn) this.#isReplying = false;
      },
    });
  }

  /** Frees the cache. `messages` can still be read. */
  dispose(): Promise<void> {
    return this.#session.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  #checkIdle(): void {
    if (!this.#isReplying) return;
    throw new GgmlError(
      "USAGE",
      "the chat is writing a reply; read that to its end, leave its loop or abort it, first",
    );
  }
}
