import { pause } from "../../base/pause.js";
import { isRecord, show } from "../../base/values.js";
import { GgmlError } from "../../index.js";
import { checkInteger, checkOptions, checkTokens } from "../checks.js";
import { ChatEncoder, type EncodeChatOptions } from "./chat/encoder.js";
import { type ChatFormat, END_MARKERS } from "./chat/format.js";
import type { ChatMessage } from "./chat/messages.js";
import { withOpening } from "./literals.js";
import { encodeInPieces } from "./pieces.js";

/** @internal What a format of tokenizer provides. */
export interface Vocabulary {
  /** What goes before and after every text, such as a start token. */
  readonly opening: readonly number[];
  readonly closing: readonly number[];
  readonly chat: ChatFormat;
  /** The text's own tokens. Without `parseSpecial`, a control token that it spells out is ordinary text. */
  encode(text: string, parseSpecial: boolean): number[];
  /** A token's UTF-8, which may be part of a character. Control tokens and unused ids have none. */
  bytes(token: number, startsText: boolean): Uint8Array;
}

/** @internal */
export interface LongTextOptions {
  readonly parseSpecial?: boolean;
  readonly enough?: number;
  readonly signal: AbortSignal | undefined;
}

/** Decodes tokens as they come, each in constant time. */
export interface TextStream {
  /** The characters that this token completes. */
  push(token: number): string;
  /** U+FFFD if the tokens stopped within a character, and otherwise nothing. */
  end(): string;
}

/** Turns text into token ids, and back. */
export class Tokenizer {
  readonly #vocabulary: Vocabulary;
  #chat: ChatEncoder | undefined;

  /** @internal */
  constructor(vocabulary: Vocabulary) {
    this.#vocabulary = vocabulary;
  }

  /**
   * Adds what the model expects round a text, unless `addSpecial` is false. A text that spells out its own start token
   * does not get a second. Control tokens spelt out in the text are recognised, unless `parseSpecial` is false.
   */
  encode(text: string, options: { readonly addSpecial?: boolean; readonly parseSpecial?: boolean } = {}): number[] {
    const { addSpecial = true, parseSpecial = true } = checkOptions(options, ["addSpecial", "parseSpecial"]);
    if (typeof text !== "string") throw new GgmlError("ARGUMENT", `encode takes a string, not ${show(text)}`);
    const tokens = this.#vocabulary.encode(text, parseSpecial);
    if (!addSpecial) return tokens;
    const { opening, closing } = this.#vocabulary;
    return [...withOpening(opening, tokens), ...closing];
  }

  /**
   * Lays out a conversation with the model's chat template, as transformers' `apply_chat_template` does. Control tokens
   * come from the template alone: one that a message spells out is ordinary text.
   * @example const prompt = await tokenizer.encodeChat([{ role: "user", content: "Hi" }], { addGenerationPrompt: true });
   */
  encodeChat(messages: readonly ChatMessage[], options: EncodeChatOptions = {}): Promise<number[]> {
    this.#chat ??= new ChatEncoder(this.#vocabulary);
    return this.#chat.encode(messages, options);
  }

  /** @internal */
  controlToken(spelling: string): number | undefined {
    return this.#vocabulary.chat.controls.get(spelling);
  }

  /** @internal The tokens that end a reply. A model's settings often name only the one that ends a whole text. */
  get turnEnds(): number[] {
    const eos = new Map(this.#vocabulary.chat.namedTokens).get("eos_token") ?? "";
    return [eos, ...END_MARKERS].flatMap((spelling) => this.controlToken(spelling) ?? []);
  }

  /** @internal As `encode`, but it leaves the event loop running, and may stop once it has `enough` tokens. */
  async encodeLong(
    text: string,
    { parseSpecial, enough = Number.POSITIVE_INFINITY, signal }: LongTextOptions,
  ): Promise<number[]> {
    const { opening, closing } = this.#vocabulary;
    const tokens: number[] = [];
    await pause(signal);
    for (const piece of encodeInPieces(text, (part) => this.encode(part, { addSpecial: false, parseSpecial }))) {
      for (const token of tokens.length === 0 ? withOpening(opening, piece) : piece) tokens.push(token);
      if (tokens.length >= enough) break;
      await pause(signal);
    }
    tokens.push(...closing);
    return tokens;
  }

  /** The text, without control tokens. */
  decode(tokens: ArrayLike<number>): string;
  decode(tokens: ArrayLike<number>, options?: unknown): string {
    // transformers takes an object here. `Array.map` passes an index.
    if (isRecord(options))
      throw new GgmlError("ARGUMENT", "decode takes no options: it always leaves out control tokens");
    const stream = this.stream();
    const pieces = checkTokens(tokens, Number.POSITIVE_INFINITY).map((token) => stream.push(token));
    return pieces.join("") + stream.end();
  }

  /** Decodes one token at a time, and never splits a character. */
  stream(): TextStream {
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    let startsText = true;
    return {
      push: (token: number): string => {
        const bytes = this.#vocabulary.bytes(checkInteger("a token", token, 0), startsText);
        startsText &&= this.#vocabulary.bytes(token, false).length === 0;
        return decoder.decode(bytes, { stream: true });
      },
      end: (): string => decoder.decode(),
    };
  }
}
