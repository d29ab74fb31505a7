// What embedding, reranking and classifying share: tokenising within the context, batching texts of similar length,
// running a network on each padded batch, and owning its weights.
import { type Checked, checkOptions, refuseArgument } from "../base/checks.js";
import { pause } from "../base/pause.js";
import type { TextSettings } from "../formats/transformers/sentence-transformers.js";
import { GgmlError, type Program, type Tensor } from "../index.js";
import type { TextBatch } from "./architecture.js";
import type { LoadedNetwork } from "./load.js";
import { lowerCase } from "./tokenizers/normalizers.js";
import { checkTokens, type Tokenizer } from "./tokenizers/tokenizer.js";

export interface BatchOptions {
  /** Truncates a text that is longer than the context, rather than refuse it. The default is false. */
  readonly truncate?: boolean | null;
  readonly signal?: AbortSignal | null;
  /** Counts texts, after each batch. */
  readonly onProgress?: ((progress: { readonly texts: number; readonly totalTexts: number }) => void) | null;
}

const BATCH_OPTIONS = ["truncate", "signal", "onProgress"] as const;

/** @internal */
export interface LoadedEncoder<Network, Pipeline> extends LoadedNetwork<Network> {
  readonly tokenizer: Tokenizer;
  readonly pipeline: Pipeline;
}

/** @internal */
export interface EncoderInput {
  readonly text: string;
  readonly textPair?: string;
  /** The default is the model's. */
  readonly prefix?: string;
}

/** @internal */
export interface Sequence {
  readonly tokens: Int32Array;
  /** Only for a pair. */
  readonly types?: Int32Array;
}

/** `skipped` is for pooling: how many of each text's first tokens it leaves out. */
type EncoderBatch = { tokens: Tensor; lengths: Tensor; types?: Tensor; skipped?: Tensor };

/** @internal */
export class Encoder {
  readonly maxContextLength: number;
  readonly forward: Program<EncoderBatch, Tensor>;
  readonly #loaded: LoadedEncoder<{ readonly vocabularySize: number }, TextSettings>;
  #disposal: Promise<unknown> | undefined;

  /** @param forward Gives `[texts, ...]`. */
  constructor(
    loaded: LoadedEncoder<{ readonly vocabularySize: number; readonly contextLength: number }, TextSettings>,
    forward: (batch: TextBatch, skipped: Tensor | undefined) => Tensor,
  ) {
    const { device, network, pipeline } = loaded;
    this.maxContextLength = Math.min(network.contextLength, pipeline.contextLength ?? network.contextLength);
    this.forward = device.compile(({ skipped, ...batch }: EncoderBatch) => forward(batch, skipped));
    this.#loaded = loaded;
  }

  /** Checks a call's options, and that the model is still there. */
  begin<Options extends BatchOptions>(options: Options, own: readonly (keyof Options & string)[]): Checked<Options> {
    const checked = checkOptions(options, [...BATCH_OPTIONS, ...own]);
    if (this.#disposal) throw new GgmlError("DISPOSED", "the model has been disposed of");
    return checked;
  }

  /** @param label Names the input in an error, and `fix` names the option that truncates it. */
  tokenize(input: EncoderInput, label: string, truncate: boolean, fix?: string): Sequence {
    const { tokenizer, pipeline } = this.#loaded;
    const { text, textPair, prefix = pipeline.prefix } = input;
    if (typeof text !== "string") refuseArgument(label, "a string", text);
    const limit = this.maxContextLength;
    const [first, second] = [prefix + text, textPair].map((each) =>
      each !== undefined && pipeline.lowerCase ? lowerCase(each) : each,
    ) as [string, string | undefined];
    if (second !== undefined) {
      const { tokens, types, isTruncated } = tokenizer.encodePair(first, second, limit);
      if (isTruncated && !truncate) throw this.tooLong(label, undefined, fix);
      return { ...this.sequenceOf(tokens, label), types: Int32Array.from(types) };
    }
    const tokens = truncate ? tokenizer.encodeTruncated(first, limit) : tokenizer.encodeWithin(first, limit, true);
    if (tokens === undefined || tokens.length > limit) throw this.tooLong(label, tokens?.length, fix);
    return this.sequenceOf(tokens, label);
  }

  sequenceOf(tokens: readonly number[], label: string): Sequence {
    if (tokens.length === 0) throw new GgmlError("ARGUMENT", `${label} has no tokens`);
    return { tokens: Int32Array.from(checkTokens(tokens, this.#loaded.network.vocabularySize)) };
  }

  tooLong(label: string, length: number | undefined, fix = "pass { truncate: true }"): GgmlError {
    const limit = this.maxContextLength;
    const lengths = `${label} has ${length ?? `over ${limit}`} tokens, but the model takes ${limit}`;
    return new GgmlError("ARGUMENT", `${lengths}; split it, or ${fix}`);
  }

  /** Each sequence's row of the network's result. A row for each token includes those of the padding. */
  async run(
    sequences: readonly Sequence[],
    { signal, onProgress }: Checked<BatchOptions>,
    skipped = 0,
  ): Promise<Float32Array[]> {
    const sizes = sequences.map(({ tokens }) => tokens.length);
    const results = new Array<Float32Array>(sequences.length);
    let done = 0;
    for (const { members, length } of batchByLength(sizes, this.maxContextLength)) {
      const padded = (part: keyof Sequence): { data: Int32Array; shape: number[] } => {
        const data = new Int32Array(members.length * length);
        for (const [row, index] of members.entries()) data.set(sequences[index][part] ?? [], row * length);
        return { data, shape: [members.length, length] };
      };
      const inputs = {
        tokens: padded("tokens"),
        lengths: Int32Array.from(members, (index) => sizes[index]),
        ...(members.some((index) => sequences[index].types) && { types: padded("types") }),
        ...(skipped > 0 && { skipped: Int32Array.of(skipped) }),
      };
      const data = (await this.forward.run(inputs, { signal })).data as Float32Array;
      const size = data.length / members.length;
      for (const [row, index] of members.entries()) results[index] = data.slice(row * size, (row + 1) * size);
      done += members.length;
      onProgress?.({ texts: done, totalTexts: sequences.length });
    }
    return results;
  }

  async dispose(): Promise<void> {
    this.#disposal ??= Promise.all([this.forward, ...this.#loaded.weights].map((owned) => owned.dispose()));
    await this.#disposal;
  }
}

/** @internal Like `Array.map`, but it leaves the event loop running, and the caller free to change the array. */
export async function mapInTurns<Item, Result>(
  items: readonly Item[],
  signal: AbortSignal | undefined,
  transform: (item: Item, index: number) => Result | Promise<Result>,
): Promise<Result[]> {
  const results: Result[] = [];
  for (const [index, item] of [...items].entries()) {
    await pause(signal);
    results.push(await transform(item, index));
  }
  return results;
}

/** Enough rows for GEMM to run at full speed, and few enough that the activations stay in cache. */
const MAX_BATCH_TOKENS = 1024;
/** Below this, a second batch costs more than the padding that it would save. */
const SMALL_BATCH_TOKENS = 64;

interface BatchPlan {
  /** The texts' indices. */
  readonly members: number[];
  /** The padded length. */
  readonly length: number;
}

/**
 * @internal Groups texts of similar length. Each shape is planned once, so lengths are rounded up: long ones by at most
 * an eighth.
 */
export function* batchByLength(lengths: readonly number[], contextLength: number): Generator<BatchPlan, void> {
  // A counting sort, since comparing would stall the event loop for a million texts.
  const byLength = new Map<number, number[]>();
  for (let index = 0; index < lengths.length; index++) {
    const peers = byLength.get(lengths[index]);
    if (peers) peers.push(index);
    else byLength.set(lengths[index], [index]);
  }
  let batch: BatchPlan | undefined;
  for (const [exact, indices] of [...byLength].sort(([a], [b]) => b - a)) {
    const step = Math.max(4, 2 ** (Math.ceil(Math.log2(exact)) - 4));
    const length = Math.min(Math.ceil(exact / step) * step, contextLength);
    for (const index of indices) {
      if (batch && !hasRoom(batch, length)) {
        yield batch;
        batch = undefined;
      }
      batch ??= { members: [], length };
      batch.members.push(index);
    }
  }
  if (batch) yield batch;
}

function hasRoom(batch: BatchPlan, length: number): boolean {
  const tokens = (batch.members.length + 1) * batch.length;
  return tokens <= SMALL_BATCH_TOKENS || (tokens <= MAX_BATCH_TOKENS && length >= 0.8 * batch.length);
}
