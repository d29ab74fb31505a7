// The forward pass of a language model: a chunk of tokens and a sequence's state in, logits out. One program serves
// prefill and decode for all of a model's sessions. Positions and lengths are data, and the number of tokens is a dynamic
// axis, so one plan serves chunks of every length. Where it cannot, as on a GPU, chunks have a few fixed sizes.
import { throwIfAborted } from "../base/errors.js";
import { crossEntropy, type Device, type Program, type Result, type Tensor } from "../index.js";
import { type CachedSequence, createChunk, isRecurrent, type LayerState, MAX_CHUNK } from "./chunk.js";
import type { Chunk, LanguageNetwork } from "./language-network.js";

interface ForwardInputs extends Pick<Chunk, "tokens" | "positions">, Omit<CachedSequence, "length"> {
  /** The cache's `length`, and then the chunk's `sequenceLength`. */
  readonly lengths: Tensor;
  /** For scoring: the token that follows each of `rows`. */
  readonly targets?: Tensor;
}

export type Forward = Program<ForwardInputs, Tensor>;

export function compileForward(device: Device, network: LanguageNetwork, causal: boolean): Forward {
  return device.compile((inputs: ForwardInputs) => logitsOf(network, inputs, causal));
}

/** Gives each row's negative log-probability of its target, so that no logits need leave the device. */
export function compileScoring(device: Device, network: LanguageNetwork): Forward {
  return device.compile((inputs: ForwardInputs) =>
    crossEntropy(logitsOf(network, inputs, true), inputs.targets as Tensor, { reduction: "none" }),
  );
}

function logitsOf(network: LanguageNetwork, inputs: ForwardInputs, causal: boolean): Tensor {
  const [length, sequenceLength] = [0, 1].map((index) => inputs.lengths.select(0, index));
  return network.logits(createChunk(network, { ...inputs, sequenceLength }, { causal, cached: { ...inputs, length } }));
}

/** Tokens to append to a sequence. */
export interface FeedRequest {
  readonly tokens: readonly number[];
  /** For scoring: the token that follows each. */
  readonly targets?: readonly number[];
  readonly cache: readonly LayerState[];
  readonly contextLength: number;
  /** How many tokens the cache holds beforehand. */
  readonly past: number;
  /** See `Chunk.sequenceLength`. By default the sequence ends with these tokens. */
  readonly sequenceLength?: number;
  /** Whether every token's result is wanted, or only the last one's. */
  readonly allRows: boolean;
  readonly causal: boolean;
}

/** The most tokens in a chunk, and the prime that stands for their number in the trace. */
interface DynamicChunk {
  readonly max: number;
  readonly bound: number;
}

const LAST_ROW: DynamicChunk = { max: MAX_CHUNK, bound: 521 };
/** Every token's logits take far more memory. */
const ALL_ROWS: DynamicChunk = { max: 128, bound: 131 };
/** For a vocabulary so large that `ALL_ROWS` is refused. Without padding, the fixed sizes would take many small chunks. */
const FEWER_ROWS: DynamicChunk = { max: 64, bound: 67 };

export interface ChunkObserver {
  /** Called before a run that may write the positions below `end`. The run waits for any promise. */
  beforeRun(end: number): Promise<void> | undefined;
  /** Gets each chunk's result, with its range of the tokens. */
  consume(result: Float32Array, offset: number, count: number): void;
}

/** Runs the tokens in as few chunks as possible. */
export async function feedInChunks(
  forward: Forward,
  request: FeedRequest,
  signal: AbortSignal | undefined,
  { beforeRun, consume }: ChunkObserver,
): Promise<void> {
  const { tokens, cache, past, allRows, causal } = request;
  const choices = allRows ? [ALL_ROWS, ...(cache.some(isRecurrent) ? [FEWER_ROWS] : [])] : [LAST_ROW];
  for (let offset = 0, count = 0; offset < tokens.length; offset += count) {
    throwIfAborted(signal);
    const remaining = tokens.length - offset;
    // Chunks are near-equal, since a short last one would read all the weights for a few tokens. Bidirectional
    // attention needs all tokens in one.
    const countFor = ({ max }: DynamicChunk): number =>
      causal ? Math.ceil(remaining / Math.ceil(remaining / max)) : remaining;
    const size = fixedSize(request, offset);
    const pending = beforeRun(past + offset + Math.max(countFor(choices[0]), size));
    if (pending) await pending;
    let result: Result | undefined;
    for (const choice of choices) {
      const { max, bound } = choice;
      count = countFor(choice);
      if (count <= max)
        result = await forward.runResized(chunkInputs(request, offset, count, bound), { bound, size: count }, signal);
      if (result) break;
    }
    if (result === undefined) {
      count = Math.min(size, remaining);
      const inputs = chunkInputs(request, offset, count, size);
      // Padding follows the tokens, where the causal mask or `length` hides it, and later tokens overwrite what it
      // leaves in the cache. Causal queries are the last of `length` positions.
      if (causal) inputs.lengths[0] += size - count;
      result = await forward.run(inputs, { signal });
    }
    consume(result.data as Float32Array, offset, count);
  }
}

/** Traces and plans the pass that all chunks share, and generates the kernels of decode and prefill. It runs nothing. */
export async function prepareForward(
  forward: Forward,
  { cache, contextLength }: Pick<FeedRequest, "cache" | "contextLength">,
  signal: AbortSignal,
): Promise<void> {
  const { max, bound } = LAST_ROW;
  const request = { tokens: [0], cache, contextLength, past: 0, allRows: false, causal: true };
  for (const size of [1, max]) await forward.prepareResized(chunkInputs(request, 0, 1, bound), { bound, size }, signal);
}

/** Each of these is traced and planned once. */
const FIXED_SIZES = [1, 8, 32, 128];
/** This much padding costs about as much as reading the weights again for a second, smaller chunk. */
const MAX_PADDING = 15;

/** The size of the chunk that starts at `offset`, padding included, where there is no dynamic axis. */
function fixedSize({ tokens, cache, contextLength, past, causal }: FeedRequest, offset: number): number {
  const remaining = tokens.length - offset;
  // Padding would enter a recurrent state.
  const limit = cache.some(isRecurrent) ? remaining : contextLength - past - offset;
  const padded = FIXED_SIZES.find((size) => size >= remaining);
  if (!causal) return Math.min(padded ?? Math.ceil(remaining / 64) * 64, limit);
  if (padded !== undefined && padded <= Math.min(remaining + MAX_PADDING, limit)) return padded;
  return FIXED_SIZES.findLast((size) => size <= remaining) as number;
}

type ChunkInputs = Record<"tokens" | "positions" | "lengths" | "rows", Int32Array> & {
  readonly targets?: Int32Array;
  readonly cache: readonly LayerState[];
};

/** The inputs for `count` of the tokens, from `offset` on, in arrays of `size`. */
export function chunkInputs(request: FeedRequest, offset: number, count: number, size: number): ChunkInputs {
  const { tokens, targets, cache, past, allRows, sequenceLength = past + tokens.length } = request;
  const range = (from: number): Int32Array => {
    const values = new Int32Array(size);
    for (let i = 0; i < size; i++) values[i] = from + i;
    return values;
  };
  const part = (all: readonly number[]): Int32Array => {
    const values = new Int32Array(size);
    values.set(all.slice(offset, offset + count));
    return values;
  };
  return {
    tokens: part(tokens),
    positions: range(past + offset),
    lengths: Int32Array.of(past + offset + count, sequenceLength),
    rows: allRows ? range(0) : Int32Array.of(count - 1),
    ...(targets && { targets: allRows ? part(targets) : Int32Array.of(targets[offset + count - 1]) }),
    cache,
  };
}
