import { GgmlError } from "../index.js";
import { checkInteger, checkOptions, checkTokens } from "./checks.js";
import type { LanguageModel } from "./model.js";
import { createSampler, SAMPLING_OPTIONS, type Sampler, type SamplingOptions } from "./sampler.js";
import type { Session } from "./session.js";

export interface GenerateOptions extends SamplingOptions {
  /** The most tokens to generate. By default, only an end token or a full context stops it. */
  readonly maxTokens?: number;
  /** Aborting makes the stream throw, with the code ABORTED. */
  readonly signal?: AbortSignal;
}

/** One generated token. */
export interface Piece {
  /** The characters that this token completes: none for a control token, or for the first bytes of a character. */
  readonly text: string;
  readonly token: number;
}

export interface GenerationSummary {
  /** An end token came; `maxTokens` was reached; the context is full; or the loop was left, aborted or failed. */
  readonly reason: "end" | "length" | "context" | "interrupted";
  readonly promptTokens: number;
  readonly generatedTokens: number;
  /** The prompt's tokens that the session did not hold already. They yield the first generated token. */
  readonly prefill: { readonly tokens: number; readonly seconds: number };
  /** The generated tokens after the first. The time includes sampling, and leaves out the reader's own. */
  readonly decode: { readonly tokens: number; readonly seconds: number };
}

/** @internal Where a generation runs. A stream that is never read never asks for its session. */
export interface Venue {
  readonly contextLength: number;
  session(): Session;
  release?(): Promise<void>;
}

/** A stream of tokens to read once, with `for await`. Each is computed when it is asked for. */
export class Generation implements AsyncIterable<Piece> {
  readonly #pieces: AsyncGenerator<Piece, void>;
  #summary: GenerationSummary | undefined;

  /** @internal */
  constructor(model: LanguageModel, prompt: string | ArrayLike<number>, options: GenerateOptions, venue: Venue) {
    const { maxTokens, signal } = checkOptions(options, [...SAMPLING_OPTIONS, "maxTokens", "signal"]);
    const limit = maxTokens === undefined ? Number.POSITIVE_INFINITY : checkInteger("maxTokens", maxTokens, 0);
    const tokens = promptTokens(model, prompt, venue.contextLength);
    this.#pieces = this.#run(model, venue, tokens, createSampler(options), limit, signal);
  }

  /** Why the stream ended, with its counts and times. It throws until then. */
  get summary(): GenerationSummary {
    if (this.#summary) return this.#summary;
    throw new GgmlError("USAGE", "the generation has no summary until it ends; read it with for await first");
  }

  [Symbol.asyncIterator](): AsyncIterator<Piece, void> {
    return this.#pieces;
  }

  async *#run(
    model: LanguageModel,
    venue: Venue,
    tokens: number[],
    sample: Sampler,
    limit: number,
    signal: AbortSignal | undefined,
  ): AsyncGenerator<Piece, void> {
    const promptTokens = tokens.length;
    const prefill = { tokens: 0, seconds: 0 };
    const decode = { tokens: 0, seconds: 0 };
    const reachedLimit = (): "length" | "context" | undefined => {
      if (tokens.length - promptTokens >= limit) return "length";
      return tokens.length >= venue.contextLength ? "context" : undefined;
    };
    // How a token is spelt can depend on those before it: a text's first word loses its space.
    const stream = model.tokenizer.stream();
    for (const token of tokens) stream.push(token);

    let reason: GenerationSummary["reason"] | undefined = reachedLimit();
    try {
      while (reason === undefined) {
        const session = venue.session();
        const phase = tokens.length === promptTokens ? prefill : decode;
        const started = performance.now();
        // Checked at every step, since the caller may have used the session since the last.
        const fresh = tokens.slice(session.keepSharedStart(tokens));
        const token = sample(await session.feed(fresh, { signal }));
        phase.tokens += fresh.length;
        phase.seconds += (performance.now() - started) / 1000;

        tokens.push(token);
        reason = model.parts.endTokens.includes(token) ? "end" : reachedLimit();
        const text = reason === "end" ? "" : stream.push(token);
        yield { text: reason === undefined ? text : text + stream.end(), token };
      }
    } finally {
      const generatedTokens = tokens.length - promptTokens;
      this.#summary = { reason: reason ?? "interrupted", promptTokens, generatedTokens, prefill, decode };
      await venue.release?.();
    }
  }
}

function promptTokens(model: LanguageModel, prompt: string | ArrayLike<number>, contextLength: number): number[] {
  const { tokenizer, vocabularySize, maxContextLength, parts } = model;
  const tokens = checkTokens(typeof prompt === "string" ? tokenizer.encode(prompt) : prompt, vocabularySize);
  if (tokens.length > contextLength) {
    const fix = tokens.length > maxContextLength ? "shorten it" : "shorten it, or ask for a longer context";
    const lengths = `the prompt has ${tokens.length} tokens, but the context holds ${contextLength}`;
    throw new GgmlError("ARGUMENT", `${lengths}; ${fix} (the model allows ${maxContextLength})`);
  }
  if (tokens.length > 0) return tokens;
  if (parts.startToken !== undefined) return [parts.startToken];
  throw new GgmlError("ARGUMENT", "the prompt is empty, and the model has no start token; give it some text");
}
