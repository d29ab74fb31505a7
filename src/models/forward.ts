// The forward pass of a language model: a chunk of tokens and a KV cache in, logits out. One program serves prefill and
// decode for all of a model's sessions. Positions and the cache's length are data, and the number of tokens is a dynamic
// axis, so one plan serves chunks of every length. Where it cannot, as on a GPU, chunks are padded to a few sizes.
import { checkInteger, checkNoSurplus, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import {
  type AttentionOptions,
  arange,
  attention,
  crossEntropy,
  type Device,
  GgmlError,
  type Program,
  type Tensor,
  type Variable,
} from "../index.js";
import type { Chunk, LanguageNetwork } from "./architecture.js";

/** For each layer, keys and values of shape `[heads, positions, headSize]`. */
export type KvLayers = readonly { readonly keys: Variable; readonly values: Variable }[];

interface ForwardInputs {
  readonly tokens: Tensor;
  readonly positions: Tensor;
  /** How many of the cache's positions are in use, this chunk's included. */
  readonly length: Tensor;
  /** The chunk's tokens whose logits are wanted. */
  readonly rows: Tensor;
  /** For scoring: the token that follows each of those. */
  readonly targets?: Tensor;
  readonly cache: KvLayers;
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

function logitsOf(
  network: LanguageNetwork,
  { tokens, positions, length, rows, cache }: ForwardInputs,
  causal: boolean,
): Tensor {
  const needed = (layer: number, x: Tensor): Tensor => (layer === cache.length - 1 ? x.getRows(rows) : x);
  const updateCache = (layer: number, newKeys: Tensor, newValues: Tensor): KeyValues => {
    const { keys, values } = cache[layer];
    keys.setRows(positions, newKeys);
    values.setRows(positions, newValues);
    return { keys, values, length, causal };
  };
  return network.logits(createChunk(network, { tokens, positions, needed }, updateCache));
}

/** The keys and values that a layer's queries attend over, as `[heads, positions, headSize]` from position 0. */
interface KeyValues extends Pick<AttentionOptions, "length" | "causal"> {
  readonly keys: Tensor;
  readonly values: Tensor;
}

/**
 * The `Chunk` that an architecture is given, in inference and in training.
 * @param updateCache Appends a layer's new keys and values to the earlier ones, and returns them all.
 */
export function createChunk(
  { cache }: LanguageNetwork,
  { tokens, positions, needed }: Omit<Chunk, "attend">,
  updateCache: (layer: number, keys: Tensor, values: Tensor) => KeyValues,
): Chunk {
  const checkLayer = (owner: string, layer: number): void => {
    if (Number.isInteger(layer) && layer >= 0 && layer < cache.layers) return;
    throw new GgmlError("ARGUMENT", `${owner} takes a layer first, from 0 to ${cache.layers - 1}, not ${layer}`);
  };
  return {
    tokens,
    positions,
    attend(layer, queries, newKeys, newValues, options = {}, ...extra: unknown[]): Tensor {
      checkNoSurplus(extra, "it takes (layer, queries, keys, values, options)", "attend");
      checkLayer("attend", layer);
      const { window, ...rest } = checkOptions(options, ["window", "scale", "softcap", "sinks"]);
      const cached = updateCache(layer, newKeys.transpose(0, 1), newValues.transpose(0, 1));
      const { keys, values, length, causal = true } = cached;
      const capacity = keys.shape[1];
      const isWindowed = window !== undefined && checkInteger("window", window, 1) < capacity;
      if (isWindowed && !causal) {
        throw new GgmlError(
          "UNSUPPORTED",
          "attend takes a window only in a causal model, and this one's files say otherwise",
        );
      }
      const mask = isWindowed ? arange(capacity).gt(positions.sub(window).unsqueeze(1)) : undefined;
      const attended = attention(queries.transpose(0, 1), keys, values, { ...rest, causal, length, mask });
      return needed(layer, attended.transpose(0, 1).flatten(1));
    },
    needed(layer, x, ...extra: unknown[]): Tensor {
      checkNoSurplus(extra, "it takes (layer, x)", "needed");
      checkLayer("needed", layer);
      return needed(layer, x);
    },
  };
}

/** Tokens to append to a KV cache. */
export interface FeedRequest {
  readonly tokens: readonly number[];
  /** For scoring: the token that follows each. */
  readonly targets?: readonly number[];
  readonly cache: KvLayers;
  readonly contextLength: number;
  /** How many of the cache's positions are in use beforehand. */
  readonly past: number;
  /** Whether every token's result is wanted, or only the last one's. */
  readonly allRows: boolean;
  readonly causal: boolean;
}

/**
 * The most tokens in a chunk, and the prime that stands for their number in the trace. Sessions take turns between
 * chunks, so these bound their wait. With every token's logits, a chunk takes far more memory.
 */
const DYNAMIC_CHUNK = { lastRow: { max: 512, bound: 521 }, allRows: { max: 128, bound: 131 } };

/** Runs the tokens in as few chunks as possible, and passes on each one's result with its range of them. */
export async function feedInChunks(
  forward: Forward,
  request: FeedRequest,
  signal: AbortSignal | undefined,
  consume: (result: Float32Array, offset: number, count: number) => void,
): Promise<void> {
  const { tokens, contextLength, past, allRows, causal } = request;
  const { max, bound } = allRows ? DYNAMIC_CHUNK.allRows : DYNAMIC_CHUNK.lastRow;
  for (let offset = 0, count = 0; offset < tokens.length; offset += count) {
    throwIfAborted(signal);
    const remaining = tokens.length - offset;
    // Chunks are near-equal, since a short last one would read all the weights for a few tokens. Bidirectional
    // attention needs all tokens in one.
    count = causal ? Math.ceil(remaining / Math.ceil(remaining / max)) : remaining;
    const dynamic = { bound, size: count };
    let result =
      count <= max ? await forward.runResized(chunkInputs(request, offset, count, bound), dynamic, signal) : undefined;
    if (result === undefined) {
      const size = (causal ? paddedSize : singlePaddedSize)(remaining, contextLength - past - offset);
      count = Math.min(size, remaining);
      const inputs = chunkInputs(request, offset, count, size);
      // Padding follows the tokens, where the causal mask or `length` hides it, and later tokens overwrite what it
      // leaves in the cache. Causal queries are the last of `length` positions.
      if (causal) inputs.length[0] += size - count;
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
  const { max, bound } = DYNAMIC_CHUNK.lastRow;
  const request = { tokens: [0], cache, contextLength, past: 0, allRows: false, causal: true };
  for (const size of [1, max]) await forward.prepareResized(chunkInputs(request, 0, 1, bound), { bound, size }, signal);
}

/** Each of these is traced and planned once. */
const PADDED_SIZES = [1, 8, 32, 128];
/** This much padding costs about as much as reading the weights again for a second, smaller chunk. */
const MAX_PADDING = 15;

/** The size of the next chunk, given the tokens that remain and the free positions in the cache. */
function paddedSize(remaining: number, free: number): number {
  const padded = PADDED_SIZES.find((size) => size >= remaining && size <= Math.min(remaining + MAX_PADDING, free));
  return padded ?? (PADDED_SIZES.findLast((size) => size <= remaining) as number);
}

/** The size of a chunk that takes all the tokens. It is rounded up, so that few sizes are planned. */
function singlePaddedSize(remaining: number, free: number): number {
  return Math.min(PADDED_SIZES.find((size) => size >= remaining) ?? Math.ceil(remaining / 64) * 64, free);
}

type ChunkInputs = Record<"tokens" | "positions" | "length" | "rows", Int32Array> & {
  readonly targets?: Int32Array;
  readonly cache: KvLayers;
};

/** The inputs for `count` of the tokens, from `offset` on, in arrays of `size`. */
export function chunkInputs(request: FeedRequest, offset: number, count: number, size: number): ChunkInputs {
  const { tokens, targets, cache, past, allRows } = request;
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
    length: Int32Array.of(past + offset + count),
    rows: allRows ? range(0) : Int32Array.of(count - 1),
    ...(targets && { targets: allRows ? part(targets) : Int32Array.of(targets[offset + count - 1]) }),
    cache,
  };
}
