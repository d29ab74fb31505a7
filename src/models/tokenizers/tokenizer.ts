import { checkInteger, checkOptions } from "../../base/checks.js";
import { pause } from "../../base/pause.js";
import { isRecord, show } from "../../base/values.js";
import { GgmlError } from "../../index.js";
import { checkTokens } from "../checks.js";
import { ChatEncoder, type EncodeChatOptions } from "./chat/encoder.js";
import type { ChatMessage } from "./chat/messages.js";
import type { ChatFormat } from "./vocabulary.js";
import { withOpening } from "./vocabulary.js";

/** @internal What a format of tokenizer provides. */
export interface Vocabulary {
  /** What goes before and after every text, such as a start token. */
  readonly opening: readonly number[];
  readonly closing: readonly number[];
  readonly chat: ChatFormat;
  /** The tokens that end generation: those that the tokenizer's files name, and then those known by their spelling. */
  readonly endTokens: readonly number[];
  /** In UTF-16 units, for a method that keeps the whole text. WordPiece has one token for an unknown word of any length. */
  readonly longestToken?: number;
  /** `parseSpecial` is false by default. */
  readonly splitsSpecial?: boolean;
  /** A text that is too long keeps its end. */
  readonly truncatesLeft?: boolean;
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

/** @internal Appends each word's tokens, and encodes a word that recurs only once. */
export function wordAppender(tokens: number[], encodeWord: (word: string) => number[]): (word: string) => void {
  const seen = new Map<string, number[]>();
  return (word: string): void => {
    let encoded = seen.get(word);
    if (encoded === undefined) {
      encoded = encodeWord(word);
      if (seen.size < REMEMBERED_WORDS) seen.set(word, encoded);
    }
    for (const token of encoded) tokens.push(token);
  };
}

const REMEMBERED_WORDS = 2 ** 20;

/** Cutting a text changes the tokens next to the cut, so this many more are read than are needed. */
const MARGIN = 256;

/** Such a text is cheap to encode whole, so that a refusal can give its count of tokens. */
const isShort = (text: string, limit: number): boolean => text.length <= Math.max(2 ** 14, 8 * (limit + MARGIN));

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
    // Half of a surrogate pair has no UTF-8.
    const encode: Vocabulary["encode"] = (text, parseSpecial) =>
      vocabulary.encode(text.replace(/\p{Cs}/gu, "\ufffd"), parseSpecial);
    this.#vocabulary = { ...vocabulary, encode };
  }

  /**
   * Adds what the model expects round a text, unless `addSpecial` is false. A text that spells out its own start token
   * does not get a second. Control tokens spelt out in the text are recognised, unless `parseSpecial` is false.
   */
  encode(text: string, options: { readonly addSpecial?: boolean; readonly parseSpecial?: boolean } = {}): number[] {
    const { addSpecial = true, parseSpecial } = checkOptions(options, ["addSpecial", "parseSpecial"]);
    if (typeof text !== "string") throw new GgmlError("ARGUMENT", `encode takes a string, not ${show(text)}`);
    const tokens = this.#vocabulary.encode(text, parseSpecial ?? !this.#vocabulary.splitsSpecial);
    return addSpecial ? this.#framed(tokens) : tokens;
  }

  /** @internal As `encode`, but undefined for a text that is far past `limit` tokens, of which little is then read. */
  encodeWithin(text: string, limit: number): number[] | undefined {
    if (isShort(text, limit)) return this.encode(text);
    if (this.#cannotFit(text, limit)) return undefined;
    const { tokens, isWhole } = this.#read(text, limit, false);
    return isWhole ? this.#framed(tokens) : undefined;
  }

  /** @internal Whether a text alone is far past `limit` tokens. One that is too short to tell cheaply is not encoded. */
  isFarPast(text: string, limit: number): boolean {
    return !isShort(text, limit) && this.encodeWithin(text, limit) === undefined;
  }

  /** @internal At most `limit` tokens, with those that go round every text. It reads little more than it keeps. */
  encodeTruncated(text: string, limit: number): number[] {
    const { opening, closing, truncatesLeft = false } = this.#vocabulary;
    const body = withOpening(opening, this.#read(text, limit, truncatesLeft).tokens).slice(opening.length);
    const room = Math.max(0, limit - opening.length - closing.length);
    const kept = truncatesLeft ? body.slice(Math.max(0, body.length - room)) : body.slice(0, room);
    return [...opening, ...kept, ...closing].slice(0, limit);
  }

  /** Normalisation may shorten a text, so its length has to be twice what the longest tokens could cover. */
  #cannotFit(text: string, limit: number): boolean {
    return text.length > 2 * (limit + MARGIN) * (this.#vocabulary.longestToken ?? Number.POSITIVE_INFINITY);
  }

  /** Encodes ever more of one end of a text, until that has well over `limit` tokens or is the whole. */
  #read(text: string, limit: number, fromEnd: boolean): { tokens: number[]; isWhole: boolean } {
    const wanted = limit + MARGIN;
    for (let length = 4 * wanted; ; ) {
      const isWhole = length >= text.length;
      const part = isWhole ? text : fromEnd ? text.slice(-length) : text.slice(0, length);
      const tokens = this.#vocabulary.encode(part, !this.#vocabulary.splitsSpecial);
      if (isWhole || tokens.length > wanted) return { tokens, isWhole };
      length = Math.ceil(length * Math.min(16, Math.max(2, (1.25 * wanted) / tokens.length)));
    }
  }

  #framed(tokens: number[]): number[] {
    return withOpening(this.#vocabulary.opening, tokens).concat(this.#vocabulary.closing);
  }

  /**
   * Lays out a conversation with the model's chat template, as transformers' `apply_chat_template` does. Control tokens
   * come from the template alone: one that a message spells out is ordinary text.
   * @example const prompt = await tokenizer.encodeChat([{ role: "user", content: "Hi" }], { addGenerationPrompt: true });
   */
  async encodeChat(messages: readonly ChatMessage[], options: EncodeChatOptions = {}): Promise<number[]> {
    this.#chat ??= new ChatEncoder(this.#vocabulary);
    return this.#chat.encode(await this.#chat.layOut(messages, options));
  }

  /** @internal As `encodeChat`, but undefined for a conversation that is far past `limit` tokens, which is not encoded. */
  async encodeChatWithin(
    messages: readonly ChatMessage[],
    options: EncodeChatOptions,
    limit: number,
  ): Promise<number[] | undefined> {
    // A template may leave out earlier turns, or their thinking, but not the message that is to be answered.
    const last = messages.at(-1)?.content ?? [];
    if (this.isFarPast(typeof last === "string" ? last : last.map(({ text }) => text).join(""), limit))
      return undefined;
    this.#chat ??= new ChatEncoder(this.#vocabulary);
    const parts = await this.#chat.layOut(messages, options);
    const text = parts.filter((part) => typeof part === "string").join("");
    return this.isFarPast(text, limit) ? undefined : this.#chat.encode(parts);
  }

  /** @internal */
  controlToken(spelling: string): number | undefined {
    return this.#vocabulary.chat.controls.get(spelling);
  }

  /** @internal The tokens that end a text or a reply. A model's settings often name only one of them. */
  get endTokens(): readonly number[] {
    return this.#vocabulary.endTokens;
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

// A long text is encoded a piece at a time, so that the work can be aborted or left early, with the ids of the whole.

/** In UTF-16 units. A piece takes a few milliseconds. */
const PIECE_LENGTH = 4096;
/** How much of the text on each side of a cut is taken to decide the tokens there. */
const REACH = 128;

/** The tokens of `encode(text)`, in runs. A stretch with no end of a word in it is never cut. */
export function* encodeInPieces(text: string, encode: (text: string) => number[]): Generator<number[], void> {
  // Within a word or a run of spaces or digits, the tokens can depend on where it began, however long ago.
  const wordEnds = /[\p{L}\p{M}\p{N}](?=[\s\p{P}])/gu;
  // Each piece is encoded after the end of the last, whose tokens are dropped: a text's start may get a space.
  let [start, repeated] = [0, 0];
  for (wordEnds.lastIndex = PIECE_LENGTH; wordEnds.test(text); ) {
    const cut = wordEnds.lastIndex;
    wordEnds.lastIndex = cut + REACH;
    const context = text.slice(cut - REACH, cut);
    if (!/[\s\p{P}]/u.test(context)) continue;
    const [before, across] = [encode(context), encode(text.slice(cut - REACH, cut + REACH))];
    if (before.some((token, i) => token !== across[i])) continue;
    yield encode(text.slice(start, cut)).slice(repeated);
    [start, repeated] = [cut - REACH, before.length];
    wordEnds.lastIndex = cut + PIECE_LENGTH;
  }
  yield encode(text.slice(start)).slice(repeated);
}
