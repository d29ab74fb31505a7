// The forward pass of a language model: a chunk of tokens and a KV cache in, logits out. One program serves prefill and
// decode for all of a model's sessions. Positions and the cache's length are data, and chunks are padded to a few
// sizes, so a new token needs no new plan.
import { checkInteger, checkNoSurplus, checkOptions } from "../base/checks.js";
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
  readonly cache: KvLayers;
}

export type Forward = Program<ForwardInputs, Tensor>;

export function compileForward(device: Device, network: LanguageNetwork, causal: boolean): Forward {
  return device.compile((inputs: ForwardInputs) => logitsOf(network, inputs, causal));
}

/** Gives each row's negative log-probability of its target, so that no logits need leave the device. */
export function compileScoring(
  device: Device,
  network: LanguageNetwork,
): Program<ForwardInputs & { targets: Tensor }, Tensor> {
  return device.compile((inputs: ForwardInputs & { targets: Tensor }) =>
    crossEntropy(logitsOf(network, inputs, true), inputs.targets, { reduction: "none" }),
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

/** Each size is traced and planned once. Sessions take turns between chunks, so the largest bounds their wait. */
const CHUNK_SIZES = [1, 8, 32, 128];
/** This much padding costs about as much as reading the weights again for a second, smaller chunk. */
const MAX_PADDING = 15;

/** Splits tokens that follow `past` cached ones into chunks. Each has `count` of them, from `offset` on. */
export function* splitIntoChunks(
  tokens: readonly number[],
  past: number,
  contextLength: number,
  allRows: boolean,
  causal: boolean,
): Generator<{ offset: number; count: number; inputs: ChunkInputs }, void> {
  for (let offset = 0; offset < tokens.length; ) {
    const size = (causal ? chunkSize : singleChunkSize)(tokens.length - offset, contextLength - past - offset);
    const chunk = tokens.slice(offset, offset + size);
    yield { offset, count: chunk.length, inputs: chunkInputs(chunk, past + offset, size, allRows, causal) };
    offset += chunk.length;
  }
}

/** The padded size of the next chunk, given the tokens that remain and the free positions in the cache. */
function chunkSize(remaining: number, free: number): number {
  const padded = CHUNK_SIZES.find((size) => size >= remaining && size <= Math.min(remaining + MAX_PADDING, free));
  return padded ?? (CHUNK_SIZES.findLast((size) => size <= remaining) as number);
}

/** Bidirectional attention needs all tokens in one chunk. Its size is rounded up, so that few sizes are planned. */
function singleChunkSize(remaining: number, free: number): number {
  return Math.min(CHUNK_SIZES.find((size) => size >= remaining) ?? Math.ceil(remaining / 64) * 64, free);
}

type ChunkInputs = Record<Exclude<keyof ForwardInputs, "cache">, Int32Array>;

/**
 * Padding goes after the tokens, where the causal mask hides it, and later tokens overwrite what it leaves in the
 * cache. Without a causal mask, `length` hides it.
 */
export function chunkInputs(
  tokens: readonly number[],
  past: number,
  size: number,
  allRows: boolean,
  causal = true,
): ChunkInputs {
  const range = (from: number): Int32Array => new Int32Array(size).map((_, i) => from + i);
  return {
    tokens: new Int32Array(size).map((_, i) => tokens[i] ?? 0),
    positions: range(past),
    length: Int32Array.of(past + (causal ? size : tokens.length)),
    rows: allRows ? range(0) : Int32Array.of(tokens.length - 1),
  };
}
