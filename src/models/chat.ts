import { checkOptions } from "../base/checks.js";
import { show } from "../base/values.js";
import { GgmlError } from "../index.js";
import { type GenerateOptions, Generation, promptTooLong } from "./generation.js";
import type { LanguageModel } from "./model.js";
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
  readonly #model: LanguageModel;
  readonly #session: Session;
  readonly #layout: EncodeChatOptions;
  #messages: readonly ChatMessage[];
  #isReplying = false;

  /** @internal */
  constructor(model: LanguageModel, options: ChatOptions) {
    const given = checkOptions(options, ["system", "messages", "template", "variables", ...SESSION_OPTIONS]);
    const { system, messages = [], template, variables, ...sessionOptions } = given;
    const opening = system === undefined ? [] : [{ role: "system", content: checkText("system", system) }];
    this.#model = model;
    this.#messages = cloneJson([...opening, ...checkMessages(messages)]);
    this.#layout = { addGenerationPrompt: true, adaptMessages: true, template, variables };
    this.#session = model.createSession(sessionOptions);
  }

  /** How many tokens the whole conversation can take. */
  get contextLength(): number {
    return this.#session.contextLength;
  }

  /** A copy of the conversation. Assign to it to drop or edit turns; the start that stays is not computed again. */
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
    const [sent] = cloneJson(
      checkMessages([typeof message === "string" ? { role: "user", content: message } : message]),
    );
    this.#session.checkOpen();
    const { tokenizer } = this.#model;
    let hasTurn = false;
    const prompt = async (): Promise<number[]> => {
      this.#checkIdle();
      this.#isReplying = hasTurn = true;
      const tokens = await tokenizer.encodeChatWithin([...this.#messages, sent], this.#layout, this.contextLength);
      if (tokens === undefined) throw promptTooLong(this.#model, this.contextLength);
      return tokens;
    };
    return new Generation(this.#model, prompt, options, {
      contextLength: this.contextLength,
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

function checkText(name: string, text: string): string {
  if (typeof text === "string") return text;
  throw new GgmlError("ARGUMENT", `${name} must be a string, not ${show(text)}`);
}
