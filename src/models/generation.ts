import { GgmlError } from "../index.js";
import { checkInteger, checkOptions, checkTokens } from "./checks.js";
import type { LanguageModel } from "./model.js";
import { createSampler, SAMPLING_OPTIONS, type Sampler, type SamplingOptions } from "./sampler.js";
import type { Session } from "./session.js";
import { StopStrings } from "./stop-strings.js";

export interface GenerateOptions extends SamplingOptions {
  /** The most tokens to generate. By default, only an end token or a full context stops it. */
  readonly maxTokens?: number | null;
  /** Ends the stream where its text first holds one of these, which is left out. */
  readonly stop?: string | readonly string[] | null;
  /** Aborting makes the stream throw, with the code ABORTED. */
  readonly signal?: AbortSignal | null;
}

/** One generated token. */
export interface Piece {
  /** The text that this token completes. The start of a character, or of a stop string, waits for a later token. */
  readonly text: string;
  readonly token: number;
}

export interface GenerationSummary {
  /** An end token or a stop string came; `maxTokens` or the context ran out; or the loop was left, aborted or failed. */
  readonly reason: "end" | "stop" | "length" | "context" | "interrupted";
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
  /** Besides the model's own. */
  readonly endTokens?: readonly number[];
  session(): Session;
  /** Gets all the text that was read, if any token came. */
  release?(text: string | undefined): Promise<void> | void;
}

type Prompt = string | ArrayLike<number>;
type Reason = GenerationSummary["reason"];

interface Settings {
  readonly sample: Sampler;
  readonly stops: StopStrings;
  readonly limit: number;
  readonly signal: AbortSignal | undefined;
}

/** A stream of tokens to read once, with `for await`. Each is computed when it is asked for. */
export class Generation implements AsyncIterable<Piece> {
  readonly #pieces: AsyncGenerator<Piece, void>;
  #summary: GenerationSummary | undefined;

  /** @internal A prompt that is a function is asked for, and checked, when the stream is first read. */
  constructor(model: LanguageModel, prompt: Prompt | (() => Promise<Prompt>), options: GenerateOptions, venue: Venue) {
    const given = checkOptions(options, [...SAMPLING_OPTIONS, "maxTokens", "stop", "signal"]);
    const { maxTokens, stop, signal, ...sampling } = given;
    const limit = maxTokens === undefined ? Number.POSITIVE_INFINITY : checkInteger("maxTokens", maxTokens, 0);
    const check = (text: Prompt): number[] => promptTokens(model, text, venue.contextLength);
    const tokens = typeof prompt === "function" ? (): Promise<number[]> => prompt().then(check) : check(prompt);
    const settings = { sample: createSampler(sampling), stops: new StopStrings(stop), limit, signal };
    this.#pieces = this.#run(model, venue, tokens, settings);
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
    { tokenizer, parts }: LanguageModel,
    venue: Venue,
    prompt: number[] | (() => Promise<number[]>),
    { sample, stops, limit, signal }: Settings,
  ): AsyncGenerator<Piece, void> {
    const endTokens = new Set([...parts.endTokens, ...(venue.endTokens ?? [])]);
    // A control token has no text to match.
    const stopTokens = new Set(stops.strings.map((spelling) => tokenizer.controlToken(spelling)));
    const prefill = { tokens: 0, seconds: 0 };
    const decode = { tokens: 0, seconds: 0 };
    let [promptTokens, generatedTokens] = [0, 0];
    const reachedLimit = (): Reason | undefined => {
      if (generatedTokens >= limit) return "length";
      return promptTokens + generatedTokens >= venue.contextLength ? "context" : undefined;
    };

    let reason: Reason | undefined;
    let written: string | undefined;
    try {
      const tokens = Array.isArray(prompt) ? prompt : await prompt();
      promptTokens = tokens.length;
      // How a token is spelt can depend on those before it: a text's first word loses its space.
      const stream = tokenizer.stream();
      for (const token of tokens) stream.push(token);

      for (reason = reachedLimit(); reason === undefined; ) {
        const session = venue.session();
        const phase = generatedTokens === 0 ? prefill : decode;
        const started = performance.now();
        // Checked at every step, since the caller may have used the session since the last.
        const fresh = tokens.slice(session.keepSharedStart(tokens));
        const token = sample(await session.feed(fresh, { signal }), tokens);
        phase.tokens += fresh.length;
        phase.seconds += (performance.now() - started) / 1000;

        tokens.push(token);
        generatedTokens++;
        reason = endTokens.has(token) ? "end" : stopTokens.has(token) ? "stop" : reachedLimit();
        const spelt = reason === "end" || reason === "stop" ? "" : stream.push(token);
        const passed = stops.push(reason === undefined ? spelt : spelt + stream.end());
        if (passed.isStopped) reason = "stop";
        const text = reason === undefined ? passed.text : passed.text + stops.end();
        written = (written ?? "") + text;
        yield { text, token };
      }
    } finally {
      this.#summary = { reason: reason ?? "interrupted", promptTokens, generatedTokens, prefill, decode };
      await venue.release?.(written);
    }
  }
}

function promptTokens(model: LanguageModel, prompt: Prompt, contextLength: number): number[] {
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
