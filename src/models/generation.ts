// The generation loop. Each step feeds the session the tokens that it lacks (the prompt in prefill, and then one token
// per decode step), samples from the logits, detokenises the new token, and passes the text through the stop strings.
import { checkInteger, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { show } from "../base/values.js";
import { GgmlError } from "../index.js";
import type { LoadedModel } from "./load.js";
import { createSampler, SAMPLING_OPTIONS, type Sampler, type SamplingOptions } from "./sampler.js";
import type { AppendOptions } from "./state.js";
import { checkTokens } from "./tokenizers/tokenizer.js";

export interface GenerateOptions extends SamplingOptions {
  /** The most tokens to generate. Unless the model sets a limit, only an end token or a full context stops it. */
  readonly maxTokens?: number | null;
  /** Ends the stream at the first of these strings, which is left out. They replace the model's own. */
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
  /**
   * `end`: an end token. `stop`: a stop string. `length`: `maxTokens`. `context`: the context is full. `interrupted`:
   * the loop was left, aborted or failed.
   */
  readonly reason: "end" | "stop" | "length" | "context" | "interrupted";
  readonly promptTokens: number;
  readonly generatedTokens: number;
  /** The prompt's tokens that the session did not hold already. They yield the first generated token. */
  readonly prefill: { readonly tokens: number; readonly seconds: number };
  /** The generated tokens after the first. The time includes sampling, and leaves out the reader's own. */
  readonly decode: { readonly tokens: number; readonly seconds: number };
}

/** What the loop needs of a `Session`. */
interface CachedSequence {
  append(tokens: readonly number[], options: AppendOptions): Promise<Float32Array>;
  truncate(length: number): void;
  keepCommonPrefix(tokens: readonly number[]): number;
}

/** The model, session or chat that started a generation. */
interface GenerationOwner {
  readonly contextLength: number;
  /** Whether the session outlives the stream, so that a later prompt may go back to this one. */
  readonly keepsSession: boolean;
  /** Never called for a stream that is never read, so that such a stream allocates no KV cache. */
  session(): CachedSequence;
  /** Called once at the end, with the text that was yielded, if any token was. */
  release?(text: string | undefined): Promise<void> | void;
}

/**
 * A snapshot of the state is taken this many tokens before a prompt's end. The next prompt often departs just there, as
 * when a chat template drops the `<think>` that opened the last reply.
 */
const PROMPT_TAIL = 8;

type Prompt = string | ArrayLike<number>;
type FinishReason = GenerationSummary["reason"];

interface LoopSettings {
  readonly sample: Sampler;
  readonly endTokens: ReadonlySet<number>;
  readonly stops: StopStrings;
  readonly maxNewTokens: number;
  readonly signal: AbortSignal | undefined;
}

/** A stream of tokens to read once, with `for await`. Each is computed when it is asked for. */
export class Generation implements AsyncIterable<Piece> {
  readonly #pieces: AsyncGenerator<Piece, void>;
  readonly #state: GenerationState;

  /** @internal A prompt that is a function is called, and checked, when the stream is first read. */
  constructor(
    loaded: LoadedModel,
    prompt: Prompt | (() => Promise<Prompt>),
    options: GenerateOptions,
    owner: GenerationOwner,
  ) {
    const { defaults } = loaded;
    const given = checkOptions(options, [...SAMPLING_OPTIONS, "maxTokens", "stop", "signal"]);
    const { maxTokens = defaults.maxTokens, stop = defaults.stop, signal, ...sampling } = given;
    const maxNewTokens = maxTokens === undefined ? Number.POSITIVE_INFINITY : checkInteger("maxTokens", maxTokens, 0);
    const check = (text: Prompt): number[] => encodePrompt(loaded, text, owner.contextLength);
    const tokens = typeof prompt === "function" ? (): Promise<number[]> => prompt().then(check) : check(prompt);
    const endTokens = new Set(loaded.endTokens);
    const sample = createSampler(sampling, defaults, endTokens);
    this.#state = new GenerationState(owner, signal);
    const stops = new StopStrings(stop);
    this.#pieces = this.#run(loaded, owner, tokens, { sample, endTokens, stops, maxNewTokens, signal });
  }

  /** Why the stream ended, with its counts and times. Reading it before the end throws. */
  get summary(): GenerationSummary {
    if (this.#state.summary) return this.#state.summary;
    throw new GgmlError("USAGE", "the generation has no summary until it ends; read it with for await first");
  }

  [Symbol.asyncIterator](): AsyncIterator<Piece, void> {
    return this.#pieces;
  }

  async *#run(
    { tokenizer, isCausal }: LoadedModel,
    owner: GenerationOwner,
    prompt: number[] | (() => Promise<number[]>),
    { sample, endTokens, stops, maxNewTokens, signal }: LoopSettings,
  ): AsyncGenerator<Piece, void> {
    const state = this.#state;
    // A stop string that names a control token is matched by id, since such a token decodes to no text.
    const stopTokens = new Set(stops.strings.map((text) => tokenizer.controlToken(text)));
    const reachedLimit = (): FinishReason | undefined => {
      if (state.generatedTokens >= maxNewTokens) return "length";
      return state.promptTokens + state.generatedTokens >= owner.contextLength ? "context" : undefined;
    };

    try {
      state.begin(this.#pieces);
      const tokens = Array.isArray(prompt) ? prompt : await prompt();
      state.promptTokens = tokens.length;
      // The prompt primes the detokeniser, because a text's first word loses its leading space.
      const detokenizer = tokenizer.stream();
      for (const token of tokens) detokenizer.push(token);

      for (state.reason = reachedLimit(); state.reason === undefined; ) {
        // After an abort the session is gone, or is serving the next stream.
        throwIfAborted(signal);
        const session = owner.session();
        const phase = state.generatedTokens === 0 ? state.prefill : state.decode;
        const started = performance.now();
        // Without causal attention, what the cache holds for a token depends on the tokens after it.
        if (state.generatedTokens === 0 && !isCausal) session.truncate(0);
        // Checked at every step, since the caller may have used the session since the last.
        const uncached = tokens.slice(session.keepCommonPrefix(tokens));
        const snapshotAt = owner.keepsSession && phase === state.prefill ? tokens.length - PROMPT_TAIL : undefined;
        const logits = await session.append(uncached, { allRows: false, signal, snapshotAt });
        const token = sample(logits, tokens, state.generatedTokens);
        throwIfAborted(signal);
        phase.tokens += uncached.length;
        phase.seconds += (performance.now() - started) / 1000;

        tokens.push(token);
        state.generatedTokens++;
        let reason = endTokens.has(token) ? "end" : stopTokens.has(token) ? "stop" : reachedLimit();
        const decoded = reason === "end" || reason === "stop" ? "" : detokenizer.push(token);
        const passed = stops.push(reason === undefined ? decoded : decoded + detokenizer.end());
        if (passed.isStopped) reason = "stop";
        const text = reason === undefined ? passed.text : passed.text + stops.end();
        state.text = (state.text ?? "") + text;
        state.reason = reason;
        yield { text, token };
      }
    } finally {
      await state.end();
    }
  }
}

function encodePrompt(loaded: LoadedModel, prompt: Prompt, contextLength: number): number[] {
  const { tokenizer, network, startToken } = loaded;
  const given = typeof prompt === "string" ? tokenizer.encodeWithin(prompt, contextLength) : prompt;
  if (given === undefined && typeof prompt === "string") throw promptTooLong(loaded, contextLength);
  if (given && given.length > contextLength) throw promptTooLong(loaded, contextLength, given.length);
  const tokens = checkTokens(given as ArrayLike<number>, network.vocabularySize);
  if (tokens.length > 0) return tokens;
  if (startToken !== undefined) return [startToken];
  throw new GgmlError("ARGUMENT", "the prompt is empty, and the model has no start token; give it some text");
}

/** @internal `count` is absent for a text that was too long to encode to its end. */
export function promptTooLong({ network }: LoadedModel, contextLength: number, count?: number): GgmlError {
  const mayFit = (count ?? contextLength + 1) <= network.contextLength;
  const fix = mayFit ? "shorten it, or ask for a longer context" : "shorten it";
  const lengths = `the prompt has ${count ?? `over ${contextLength}`} tokens, but the context holds ${contextLength}`;
  return new GgmlError("ARGUMENT", `${lengths}; ${fix} (the model allows ${network.contextLength})`);
}

/** One listener serves all of a signal's streams, since Node warns about a signal that has many. */
const streamsBySignal = new WeakMap<AbortSignal, Set<GenerationState>>();

function interruptStreams(this: AbortSignal): void {
  for (const state of streamsBySignal.get(this) ?? []) state.interrupt();
}

/**
 * A stream's counts, and the means to end it while nobody is reading. The signal and the finalizer hold this, so it
 * must not refer to its stream, which could then never be collected.
 */
class GenerationState {
  readonly prefill = { tokens: 0, seconds: 0 };
  readonly decode = { tokens: 0, seconds: 0 };
  promptTokens = 0;
  generatedTokens = 0;
  text: string | undefined;
  /** Set when the last token is yielded. */
  reason: FinishReason | undefined;
  summary: GenerationSummary | undefined;
  readonly #owner: GenerationOwner;
  readonly #signal: AbortSignal | undefined;
  #release: Promise<void> | undefined;

  constructor(owner: GenerationOwner, signal: AbortSignal | undefined) {
    this.#owner = owner;
    this.#signal = signal;
  }

  begin(stream: object): void {
    const signal = this.#signal;
    throwIfAborted(signal);
    finalizer.register(stream, this, this);
    if (signal === undefined) return;
    streamsBySignal.set(signal, (streamsBySignal.get(signal) ?? new Set<GenerationState>()).add(this));
    signal.addEventListener("abort", interruptStreams);
  }

  /** Idempotent. The owner is released synchronously, and its memory is free once the promise settles. */
  end(): Promise<void> {
    if (this.#release) return this.#release;
    const { reason = "interrupted", promptTokens, generatedTokens, prefill, decode } = this;
    this.summary = { reason, promptTokens, generatedTokens, prefill, decode };
    finalizer.unregister(this);
    const peers = this.#signal && streamsBySignal.get(this.#signal);
    if (peers?.delete(this) && peers.size === 0) this.#signal?.removeEventListener("abort", interruptStreams);
    this.#release = Promise.resolve(this.#owner.release?.(this.text));
    return this.#release;
  }

  /** An error is kept for the reader, if it reads on. */
  interrupt(): void {
    this.end().catch(() => {});
  }
}

const finalizer = new FinalizationRegistry<GenerationState>((state) => state.interrupt());

/** @internal Passes text through up to its first stop string, and holds back any suffix that may begin one. */
export class StopStrings {
  /** Longest first, so that of two that end together, the longer is removed. */
  readonly strings: readonly string[];
  #pending = "";

  constructor(stop: string | readonly string[] = []) {
    const strings = [stop].flat();
    if (!strings.every((each) => typeof each === "string" && each !== "")) {
      throw new GgmlError("ARGUMENT", `stop must be a string or an array of them, none empty, not ${show(stop)}`);
    }
    this.strings = strings.sort((a, b) => b.length - a.length);
  }

  /** The text that is now safe to show. The string that ends first wins, however the text is cut into tokens. */
  push(added: string): { readonly text: string; readonly isStopped: boolean } {
    const text = this.#pending + added;
    for (let end = this.#pending.length + 1; end <= text.length; end++) {
      const found = this.strings.find((each) => text.endsWith(each, end));
      if (found === undefined) continue;
      this.#pending = "";
      return { text: text.slice(0, end - found.length), isStopped: true };
    }
    let safe = 0;
    while (safe < text.length && !this.strings.some((each) => each.startsWith(text.slice(safe)))) safe++;
    this.#pending = text.slice(safe);
    return { text: text.slice(0, safe), isStopped: false };
  }

  /** Flushes the text that was held back. */
  end(): string {
    return this.#pending;
  }
}
