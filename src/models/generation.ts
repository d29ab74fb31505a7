import { checkInteger, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { show } from "../base/values.js";
import { GgmlError } from "../index.js";
import type { LanguageModel } from "./model.js";
import { createSampler, SAMPLING_OPTIONS, type Sampler, type SamplingOptions } from "./sampler.js";
import type { Session } from "./session.js";
import { checkTokens } from "./tokenizers/tokenizer.js";

export interface GenerateOptions extends SamplingOptions {
  /** The most tokens to generate. Unless the model sets a limit, only an end token or a full context stops it. */
  readonly maxTokens?: number | null;
  /** Ends the stream where its text first holds one of these, which is left out. They replace the model's own. */
  readonly stop?: string | readonly string[] | null;
  /** Aborting ends the stream and frees what it holds, at once. Reading on throws, with the code ABORTED. */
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
  session(): Session;
  /** Gets all the text that was read, if any token came. */
  release?(text: string | undefined): Promise<void> | void;
}

type Prompt = string | ArrayLike<number>;
type Reason = GenerationSummary["reason"];

interface Settings {
  readonly sample: Sampler;
  readonly endTokens: ReadonlySet<number>;
  readonly stops: StopStrings;
  readonly limit: number;
  readonly signal: AbortSignal | undefined;
}

/** What each signal is to end. One listener serves them all, since Node warns about a signal that has many. */
const watched = new WeakMap<AbortSignal, Set<Progress>>();

function endWatchers(this: AbortSignal): void {
  for (const progress of watched.get(this) ?? []) progress.interrupt();
}

/**
 * How far a stream has come, and the means to end it while nobody is reading. A signal and the collector keep this, so it
 * must not refer to its stream.
 */
class Progress {
  readonly prefill = { tokens: 0, seconds: 0 };
  readonly decode = { tokens: 0, seconds: 0 };
  promptTokens = 0;
  generatedTokens = 0;
  written: string | undefined;
  /** Known once the last token has been handed over. */
  reason: Reason | undefined;
  summary: GenerationSummary | undefined;
  readonly #venue: Venue;
  readonly #signal: AbortSignal | undefined;
  #release: Promise<void> | undefined;

  constructor(venue: Venue, signal: AbortSignal | undefined) {
    this.#venue = venue;
    this.#signal = signal;
  }

  begin(stream: object): void {
    const signal = this.#signal;
    throwIfAborted(signal);
    dropped.register(stream, this, this);
    if (signal === undefined) return;
    watched.set(signal, (watched.get(signal) ?? new Set<Progress>()).add(this));
    signal.addEventListener("abort", endWatchers);
  }

  /** Only the first call counts. The venue is released before it returns, and its memory by the time that it settles. */
  end(): Promise<void> {
    if (this.#release) return this.#release;
    const { reason = "interrupted", promptTokens, generatedTokens, prefill, decode } = this;
    this.summary = { reason, promptTokens, generatedTokens, prefill, decode };
    dropped.unregister(this);
    const peers = this.#signal && watched.get(this.#signal);
    if (peers?.delete(this) && peers.size === 0) this.#signal?.removeEventListener("abort", endWatchers);
    this.#release = Promise.resolve(this.#venue.release?.(this.written));
    return this.#release;
  }

  /** A failure is left for the reader, if one comes back. */
  interrupt(): void {
    this.end().catch(() => {});
  }
}

const dropped = new FinalizationRegistry<Progress>((progress) => progress.interrupt());

/** A stream of tokens to read once, with `for await`. Each is computed when it is asked for. */
export class Generation implements AsyncIterable<Piece> {
  readonly #pieces: AsyncGenerator<Piece, void>;
  readonly #progress: Progress;

  /** @internal A prompt that is a function is asked for, and checked, when the stream is first read. */
  constructor(model: LanguageModel, prompt: Prompt | (() => Promise<Prompt>), options: GenerateOptions, venue: Venue) {
    const { defaults } = model.parts;
    const given = checkOptions(options, [...SAMPLING_OPTIONS, "maxTokens", "stop", "signal"]);
    const { maxTokens = defaults.maxTokens, stop = defaults.stop, signal, ...sampling } = given;
    const limit = maxTokens === undefined ? Number.POSITIVE_INFINITY : checkInteger("maxTokens", maxTokens, 0);
    const check = (text: Prompt): number[] => promptTokens(model, text, venue.contextLength);
    const tokens = typeof prompt === "function" ? (): Promise<number[]> => prompt().then(check) : check(prompt);
    const endTokens = new Set(model.parts.endTokens);
    const sample = createSampler(sampling, defaults, endTokens);
    this.#progress = new Progress(venue, signal);
    this.#pieces = this.#run(model, venue, tokens, { sample, endTokens, stops: new StopStrings(stop), limit, signal });
  }

  /** Why the stream ended, with its counts and times. It throws until then. */
  get summary(): GenerationSummary {
    if (this.#progress.summary) return this.#progress.summary;
    throw new GgmlError("USAGE", "the generation has no summary until it ends; read it with for await first");
  }

  [Symbol.asyncIterator](): AsyncIterator<Piece, void> {
    return this.#pieces;
  }

  async *#run(
    { tokenizer, parts }: LanguageModel,
    venue: Venue,
    prompt: number[] | (() => Promise<number[]>),
    { sample, endTokens, stops, limit, signal }: Settings,
  ): AsyncGenerator<Piece, void> {
    const progress = this.#progress;
    // A control token has no text to match.
    const stopTokens = new Set(stops.strings.map((spelling) => tokenizer.controlToken(spelling)));
    const reachedLimit = (): Reason | undefined => {
      if (progress.generatedTokens >= limit) return "length";
      return progress.promptTokens + progress.generatedTokens >= venue.contextLength ? "context" : undefined;
    };

    try {
      progress.begin(this.#pieces);
      const tokens = Array.isArray(prompt) ? prompt : await prompt();
      progress.promptTokens = tokens.length;
      // How a token is spelt can depend on those before it: a text's first word loses its space.
      const stream = tokenizer.stream();
      for (const token of tokens) stream.push(token);

      for (progress.reason = reachedLimit(); progress.reason === undefined; ) {
        // After an abort the session is gone, or is serving the next stream.
        throwIfAborted(signal);
        const session = venue.session();
        const phase = progress.generatedTokens === 0 ? progress.prefill : progress.decode;
        const started = performance.now();
        // Without causal attention, what the cache holds for a token depends on the tokens after it.
        if (progress.generatedTokens === 0 && !parts.isCausal) session.truncate(0);
        // Checked at every step, since the caller may have used the session since the last.
        const fresh = tokens.slice(session.keepSharedStart(tokens));
        const token = sample(await session.feed(fresh, { signal }), tokens, progress.generatedTokens);
        throwIfAborted(signal);
        phase.tokens += fresh.length;
        phase.seconds += (performance.now() - started) / 1000;

        tokens.push(token);
        progress.generatedTokens++;
        let reason = endTokens.has(token) ? "end" : stopTokens.has(token) ? "stop" : reachedLimit();
        const spelt = reason === "end" || reason === "stop" ? "" : stream.push(token);
        const passed = stops.push(reason === undefined ? spelt : spelt + stream.end());
        if (passed.isStopped) reason = "stop";
        const text = reason === undefined ? passed.text : passed.text + stops.end();
        progress.written = (progress.written ?? "") + text;
        progress.reason = reason;
        yield { text, token };
      }
    } finally {
      await progress.end();
    }
  }
}

function promptTokens(model: LanguageModel, prompt: Prompt, contextLength: number): number[] {
  const { tokenizer, vocabularySize, parts } = model;
  const given = typeof prompt === "string" ? tokenizer.encodeWithin(prompt, contextLength) : prompt;
  if (given === undefined && typeof prompt === "string") throw promptTooLong(model, contextLength);
  if (given && given.length > contextLength) throw promptTooLong(model, contextLength, given.length);
  const tokens = checkTokens(given as ArrayLike<number>, vocabularySize);
  if (tokens.length > 0) return tokens;
  if (parts.startToken !== undefined) return [parts.startToken];
  throw new GgmlError("ARGUMENT", "the prompt is empty, and the model has no start token; give it some text");
}

/** @internal A text that is far too long has no `count`, since it was not encoded to its end. */
export function promptTooLong({ maxContextLength }: LanguageModel, contextLength: number, count?: number): GgmlError {
  const mayFit = (count ?? contextLength + 1) <= maxContextLength;
  const fix = mayFit ? "shorten it, or ask for a longer context" : "shorten it";
  const lengths = `the prompt has ${count ?? `over ${contextLength}`} tokens, but the context holds ${contextLength}`;
  return new GgmlError("ARGUMENT", `${lengths}; ${fix} (the model allows ${maxContextLength})`);
}

/** Passes a stream of text on up to its first stop string, and holds back whatever may yet become one. */
export class StopStrings {
  /** Longest first, so that of two that end together, the whole of the longer is cut. */
  readonly strings: readonly string[];
  #held = "";

  constructor(stop: string | readonly string[] = []) {
    const strings = [stop].flat();
    if (!strings.every((each) => typeof each === "string" && each !== "")) {
      throw new GgmlError("ARGUMENT", `stop must be a string or an array of them, none empty, not ${show(stop)}`);
    }
    this.strings = strings.sort((a, b) => b.length - a.length);
  }

  /** The text that is now safe to show. The string that ends first wins, however the text is cut into tokens. */
  push(added: string): { readonly text: string; readonly isStopped: boolean } {
    const text = this.#held + added;
    for (let end = this.#held.length + 1; end <= text.length; end++) {
      const found = this.strings.find((each) => text.endsWith(each, end));
      if (found === undefined) continue;
      this.#held = "";
      return { text: text.slice(0, end - found.length), isStopped: true };
    }
    let safe = 0;
    while (safe < text.length && !this.strings.some((each) => each.startsWith(text.slice(safe)))) safe++;
    this.#held = text.slice(safe);
    return { text: text.slice(0, safe), isStopped: false };
  }

  /** What was held back, once no more text can come. */
  end(): string {
    return this.#held;
  }
}
