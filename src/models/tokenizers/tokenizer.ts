// The public tokenizer, over either format's `Vocabulary`. Its internal methods bound the work on a huge text: they
// encode only as much as a token limit needs, or yield to the event loop between chunks.
import { checkInteger, checkOptions } from "../../base/checks.js";
import { pause } from "../../base/pause.js";
import { describeValue, isRecord, show } from "../../base/values.js";
import { markerTokens } from "../../formats/transformers/generation.js";
import { GgmlError } from "../../index.js";
import { ChatEncoder, type EncodeChatOptions } from "./chat/encoder.js";
import { type ChatMessage, contentText } from "./chat/messages.js";
import { type AlignedToken, type Vocabulary, withPrefix } from "./vocabulary.js";

/** Cutting a text changes the tokens next to the cut, so this many more are encoded than are needed. */
const MARGIN = 256;

/** An incremental detokeniser, which takes constant time for each token. */
export interface TextStream {
  /** The characters that this token completes. */
  push(token: number): string;
  /** U+FFFD if the tokens stopped within a character, and otherwise nothing. */
  end(): string;
}

/** @internal */
export interface EncodedPair {
  readonly tokens: number[];
  readonly types: number[];
  readonly isTruncated: boolean;
}

/** Turns text into token ids, and back. */
export class Tokenizer {
  readonly #vocabulary: Vocabulary;
  #chatEncoder: ChatEncoder | undefined;

  /** @internal */
  constructor(vocabulary: Vocabulary) {
    // Half of a surrogate pair has no UTF-8.
    const wellFormed = (text: string): string => text.replace(/\p{Cs}/gu, "\ufffd");
    const { controlTokens } = vocabulary;
    const markers = new Map(
      markerTokens((piece) => controlTokens.has(piece)).map((piece) => [
        controlTokens.get(piece),
        new TextEncoder().encode(piece),
      ]),
    );
    this.#vocabulary = {
      ...vocabulary,
      encode: (text: string, parseSpecial: boolean): number[] => vocabulary.encode(wellFormed(text), parseSpecial),
      align: (text: string, parseSpecial: boolean): AlignedToken[] => vocabulary.align(wellFormed(text), parseSpecial),
      bytes: (token: number, startsText: boolean): Uint8Array =>
        markers.get(token) ?? vocabulary.bytes(token, startsText),
    };
  }

  /**
   * Encodes a text, and adds the tokens that the model expects round it, such as BOS, unless `addSpecial` is false. A
   * text that begins with its own BOS does not get a second. Control tokens written in the text are recognised, unless
   * `parseSpecial` is false.
   */
  encode(text: string, options: { readonly addSpecial?: boolean; readonly parseSpecial?: boolean } = {}): number[] {
    const { addSpecial = true, parseSpecial } = checkOptions(options, ["addSpecial", "parseSpecial"]);
    if (typeof text !== "string") throw new GgmlError("ARGUMENT", `encode takes a string, not ${show(text)}`);
    const tokens = this.#vocabulary.encode(text, parseSpecial ?? !this.#vocabulary.splitsSpecial);
    return addSpecial ? this.#addSpecial(tokens) : tokens;
  }

  /**
   * @internal As `encode`, but gives up early, with undefined, on a text that is far past `limit` tokens.
   * @param repeatsBos Adds BOS even to a text that begins with its own, as transformers does.
   */
  encodeWithin(text: string, limit: number, repeatsBos = false): number[] | undefined {
    const short = isShort(text, limit);
    if (!short && this.#cannotFit(text, limit)) return undefined;
    const { tokens, isWhole } = this.#encodePart(text, short ? Number.POSITIVE_INFINITY : limit, false);
    return isWhole ? this.#addSpecial(tokens, repeatsBos) : undefined;
  }

  /** @internal Whether a text is far past `limit` tokens. A short text gives false, without being encoded. */
  isFarPast(text: string, limit: number): boolean {
    return !isShort(text, limit) && this.encodeWithin(text, limit) === undefined;
  }

  /** @internal transformers' ids, cut to `limit` with the prefix and suffix. It encodes little more than it keeps. */
  encodeTruncated(text: string, limit: number): number[] {
    const { prefixTokens, suffixTokens, truncatesLeft = false } = this.#vocabulary;
    const body = this.#encodePart(text, limit, truncatesLeft).tokens;
    const room = Math.max(0, limit - prefixTokens.length - suffixTokens.length);
    const kept = truncatesLeft ? body.slice(Math.max(0, body.length - room)) : body.slice(0, room);
    return [...prefixTokens, ...kept, ...suffixTokens].slice(0, limit);
  }

  /**
   * @internal A pair of texts as one sequence, with the model's special tokens and each token's type. Past `limit`
   * tokens in all, the longer text is cut first, as by transformers' `longest_first`.
   */
  encodePair(first: string, second: string, limit = Number.POSITIVE_INFINITY): EncodedPair {
    const { pair, truncatesLeft = false } = this.#vocabulary;
    const room = Math.max(0, limit - pair.filter(([item]) => typeof item === "number").length);
    let parts = [first, second].map((text) => this.#encodePart(text, limit, truncatesLeft));
    const shorter = parts[parts[0].tokens.length > parts[1].tokens.length ? 1 : 0];
    // Where both are cut, an odd token goes to the longer text, and only their full lengths tell which that is.
    if (room % 2 === 1 && !shorter.isWhole) {
      parts = [first, second].map((text) => this.#encodePart(text, Number.POSITIVE_INFINITY, false));
    }
    const [a, b] = parts.map(({ tokens }) => tokens);
    const keptOfShorter = Math.min(a.length, b.length, Math.floor(room / 2));
    const [A, B] = [a, b].map((tokens) => {
      const count = tokens === (a.length > b.length ? b : a) ? keptOfShorter : room - keptOfShorter;
      return truncatesLeft ? tokens.slice(Math.max(0, tokens.length - count)) : tokens.slice(0, count);
    });
    const sections = pair.map(([item]) => (typeof item === "number" ? [item] : { A, B }[item]));
    return {
      tokens: sections.flat().slice(0, limit),
      types: sections.flatMap((tokens, i) => tokens.map(() => pair[i][1])).slice(0, limit),
      isTruncated: A.length < a.length || B.length < b.length,
    };
  }

  /**
   * @internal A text's own tokens with their places in it, and the special tokens that go before and after them. The
   * places are those of transformers' `offset_mapping` and `word_ids`, but in UTF-16 units.
   * @param limit Keeps only this many of the text's own tokens, and looks at little more of it.
   */
  align(
    text: string,
    limit?: number,
  ): { prefix: readonly number[]; tokens: AlignedToken[]; suffix: readonly number[] } {
    const { prefixTokens: prefix, suffixTokens: suffix, splitsSpecial, truncatesLeft = false } = this.#vocabulary;
    const part = limit === undefined ? text : this.#encodePart(text, limit, truncatesLeft).part;
    const all = this.#vocabulary.align(part, !splitsSpecial);
    if (limit === undefined || !truncatesLeft) return { prefix, tokens: all.slice(0, limit), suffix };
    const cut = text.length - part.length;
    const kept = all.slice(Math.max(0, all.length - limit));
    return {
      prefix,
      tokens: kept.map((token) => ({ ...token, start: token.start + cut, end: token.end + cut })),
      suffix,
    };
  }

  /** @internal As `align` of a whole text, but it leaves the event loop running. */
  async alignLong(text: string, signal: AbortSignal | undefined): Promise<ReturnType<Tokenizer["align"]>> {
    const tokens: AlignedToken[] = [];
    for (const { start, end, repeated } of chunksOf(text, (part) => this.encode(part, { addSpecial: false }))) {
      const own = this.align(text.slice(start, end)).tokens.slice(repeated);
      const words = (tokens.at(-1)?.word ?? -1) + 1 - (own[0]?.word ?? 0);
      for (const token of own) {
        tokens.push({ id: token.id, start: token.start + start, end: token.end + start, word: token.word + words });
      }
      await pause(signal);
    }
    return { prefix: this.#vocabulary.prefixTokens, tokens, suffix: this.#vocabulary.suffixTokens };
  }

  /** @internal What tells where an aligned text's words start. */
  get wordMarks(): Pick<Vocabulary, "marksSubwords" | "unknownToken"> {
    return this.#vocabulary;
  }

  /** Normalisation may shorten a text, so its length has to be twice what the longest tokens could cover. */
  #cannotFit(text: string, limit: number): boolean {
    return text.length > 2 * (limit + MARGIN) * (this.#vocabulary.longestToken ?? Number.POSITIVE_INFINITY);
  }

  /** Encodes a growing part from one end of a text, until the part has well over `limit` tokens or is the whole. */
  #encodePart(text: string, limit: number, fromEnd: boolean): { part: string; tokens: number[]; isWhole: boolean } {
    const wanted = limit + MARGIN;
    for (let length = 4 * wanted; ; ) {
      const isWhole = length >= text.length;
      const part = isWhole ? text : fromEnd ? text.slice(-length) : text.slice(0, length);
      const tokens = this.#vocabulary.encode(part, !this.#vocabulary.splitsSpecial);
      if (isWhole || tokens.length > wanted) return { part, tokens, isWhole };
      length = Math.ceil(length * Math.min(16, Math.max(2, (1.25 * wanted) / tokens.length)));
    }
  }

  #addSpecial(tokens: number[], repeatsBos = false): number[] {
    const { prefixTokens, suffixTokens } = this.#vocabulary;
    return (repeatsBos ? prefixTokens.concat(tokens) : withPrefix(prefixTokens, tokens)).concat(suffixTokens);
  }

  /**
   * Renders a conversation with the model's chat template and encodes it, as transformers' `apply_chat_template` does.
   * Only the template can write control tokens: in a message they are ordinary text.
   * @example const prompt = await tokenizer.encodeChat([{ role: "user", content: "Hi" }], { addGenerationPrompt: true });
   */
  async encodeChat(messages: readonly ChatMessage[], options: EncodeChatOptions = {}): Promise<number[]> {
    return this.#chat.encode(await this.#chat.render(messages, options));
  }

  /** @internal As `encodeChat`, but gives up early, with undefined, on a conversation far past `limit` tokens. */
  async encodeChatWithin(
    messages: readonly ChatMessage[],
    options: EncodeChatOptions,
    limit: number,
  ): Promise<number[] | undefined> {
    // A template may leave out earlier turns, or their thinking, but not the message that is to be answered.
    if (this.isFarPast(contentText(messages.at(-1)?.content), limit)) return undefined;
    const segments = await this.#chat.render(messages, options);
    const text = segments.filter((segment) => typeof segment === "string").join("");
    return this.isFarPast(text, limit) ? undefined : this.#chat.encode(segments);
  }

  get #chat(): ChatEncoder {
    this.#chatEncoder ??= new ChatEncoder(this.#vocabulary);
    return this.#chatEncoder;
  }

  /** @internal */
  controlToken(piece: string): number | undefined {
    return this.#vocabulary.controlTokens.get(piece);
  }

  /** @internal The tokens that end a text or a reply. A model's settings often name only one of them. */
  get endTokens(): readonly number[] {
    return this.#vocabulary.endTokens;
  }

  /** @internal As `encode`, but it leaves the event loop running, and may stop once it has `enough` tokens. */
  async encodeLong(
    text: string,
    {
      parseSpecial,
      enough = Number.POSITIVE_INFINITY,
      signal,
    }: { parseSpecial?: boolean; enough?: number; signal: AbortSignal | undefined },
  ): Promise<number[]> {
    const { prefixTokens, suffixTokens } = this.#vocabulary;
    const tokens: number[] = [];
    await pause(signal);
    const encode = (part: string): number[] => this.encode(part, { addSpecial: false, parseSpecial });
    for (const { start, end, repeated } of chunksOf(text, encode)) {
      const chunk = encode(text.slice(start, end)).slice(repeated);
      for (const token of tokens.length === 0 ? withPrefix(prefixTokens, chunk) : chunk) tokens.push(token);
      if (tokens.length >= enough) break;
      await pause(signal);
    }
    tokens.push(...suffixTokens);
    return tokens;
  }

  /** The text, without control tokens, but for those that mark reasoning or a tool call within a reply. */
  decode(tokens: ArrayLike<number>): string;
  decode(tokens: ArrayLike<number>, options?: unknown): string {
    // transformers takes an object here. `Array.map` passes an index.
    if (isRecord(options))
      throw new GgmlError("ARGUMENT", "decode takes no options: it always leaves out control tokens");
    const stream = this.stream();
    const texts = checkTokens(tokens, Number.POSITIVE_INFINITY).map((token) => stream.push(token));
    return texts.join("") + stream.end();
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

/** A short text is cheap to encode whole, so that an error can give its exact token count. */
function isShort(text: string, limit: number): boolean {
  return text.length <= Math.max(2 ** 14, 8 * (limit + MARGIN));
}

/** In UTF-16 units. A chunk takes a few milliseconds. */
const CHUNK_LENGTH = 4096;
/** How much text on each side of a cut is assumed to decide the tokens there. */
const OVERLAP = 128;

/**
 * Yields parts of a text whose tokens, but for the first `repeated` of each, are together those of `encode(text)`. It cuts
 * only at a word's end that is also a token's end.
 */
function* chunksOf(
  text: string,
  encode: (text: string) => number[],
): Generator<{ start: number; end: number; repeated: number }, void> {
  // Within a word or a run of spaces or digits, the tokens can depend on where it began, however long ago.
  const wordEnds = /[\p{L}\p{M}\p{N}](?=[\s\p{P}])/gu;
  // Each chunk is encoded after the end of the last, whose tokens are dropped, because a text's start may gain a space.
  let [start, repeated] = [0, 0];
  for (wordEnds.lastIndex = CHUNK_LENGTH; wordEnds.test(text); ) {
    const cut = wordEnds.lastIndex;
    wordEnds.lastIndex = cut + OVERLAP;
    const context = text.slice(cut - OVERLAP, cut);
    if (!/[\s\p{P}]/u.test(context)) continue;
    const [before, across] = [encode(context), encode(text.slice(cut - OVERLAP, cut + OVERLAP))];
    if (before.some((token, i) => token !== across[i])) continue;
    yield { start, end: cut, repeated };
    [start, repeated] = [cut - OVERLAP, before.length];
    wordEnds.lastIndex = cut + CHUNK_LENGTH;
  }
  yield { start, end: text.length, repeated };
}

/** @internal Drops a byte order mark, and makes every line end `\n`. */
export function normalizeNewlines(text: string): string {
  return text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n");
}

/** @internal Checks a caller's token ids, and copies them. */
export function checkTokens(tokens: ArrayLike<number>, vocabularySize: number): number[] {
  if (!Array.isArray(tokens) && !ArrayBuffer.isView(tokens)) {
    throw new GgmlError("ARGUMENT", `expected an array of token ids, as tokenizer.encode gives, not ${show(tokens)}`);
  }
  if (describeValue(tokens) === "a Buffer") {
    throw new GgmlError("ARGUMENT", 'a Buffer holds bytes, not token ids; read a text with the encoding "utf8"');
  }
  const copy = new Array<number>((tokens as ArrayLike<number>).length ?? 0);
  for (let index = 0; index < copy.length; index++) {
    const token = (tokens as ArrayLike<number>)[index];
    if (!(Number.isInteger(token) && token >= 0 && token < vocabularySize)) refuseToken(token, index, vocabularySize);
    copy[index] = token;
  }
  return copy;
}

function refuseToken(token: unknown, index: number, vocabularySize: number): never {
  if (typeof token === "string" || typeof token === "object") {
    const advice = "a prompt is one string, and messages go to a chat or to tokenizer.encodeChat";
    throw new GgmlError("ARGUMENT", `expected token ids, but item ${index} is ${show(token)}; ${advice}`);
  }
  const reason = `token ${show(token)}, at index ${index}, is not in the model's vocabulary of ${vocabularySize}`;
  throw new GgmlError("INDEX", reason);
}
