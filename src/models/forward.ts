// The one program that serves all of a model's sessions: a chunk of tokens and a KV cache in, logits out.
import { attention, crossEntropy, type Device, type Program, type Tensor, type Variable } from "../index.js";
import type { LanguageNetwork } from "./architecture.js";

/** For each layer, keys and values of shape `[heads, positions, headSize]`. */
export type KvCache = readonly { readonly keys: Variable; readonly values: Variable }[];

interface Inputs {
  readonly tokens: Tensor;
  readonly positions: Tensor;
  /** How many of the cache's positions are live, this chunk's included. */
  readonly length: Tensor;
  /** The chunk's tokens whose logits are wanted. */
  readonly rows: Tensor;
  readonly cache: KvCache;
}

export type Forward = Program<Inputs, Tensor>;

export function compileForward(device: Device, network: LanguageNetwork): Forward {
  return device.compile((inputs: Inputs) => logitsOf(network, inputs));
}

/** Gives each row's negative log-probability of its target, so that no logits need leave the device. */
export function compileScoring(
  device: Device,
  network: LanguageNetwork,
): Program<Inputs & { targets: Tensor }, Tensor> {
  return device.compile((inputs: Inputs & { targets: Tensor }) =>
    crossEntropy(logitsOf(network, inputs), inputs.targets, { reduction: "none" }),
  );
}

function logitsOf(network: LanguageNetwork, { tokens, positions, length, rows, cache }: Inputs): Tensor {
  const needed = (layer: number, x: Tensor): Tensor => (layer === cache.length - 1 ? x.getRows(rows) : x);
  const attend = (layer: number, queries: Tensor, newKeys: Tensor, newValues: Tensor): Tensor => {
    const { keys, values } = cache[layer];
    keys.setRows(positions, newKeys.transpose(0, 1));
    values.setRows(positions, newValues.transpose(0, 1));
    const mixed = attention(queries.transpose(0, 1), keys, values, { causal: true, length });
    return needed(layer, mixed.transpose(0, 1).flatten(1));
  };
  return network.logits({ tokens, positions, attend, needed });
}

/** Each size is traced and planned once. Sessions take turns between chunks, so the largest also bounds their wait. */
const CHUNK_SIZES = [1, 8, 32, 128];
/** Computing this many tokens in vain costs about as much as reading the weights again for a second, smaller chunk. */
const MOST_PADDING = 15;

/** The size of the next chunk, given how many tokens are waiting and how many positions the cache has left. */
export function chunkSize(waiting: number, room: number): number {
  const padded = CHUNK_SIZES.find((size) => size >= waiting && size <= Math.min(waiting + MOST_PADDING, room));
  return padded ?? (CHUNK_SIZES.findLast((size) => size <= waiting) as number);
}

/**
 * The program's data for tokens that follow `past` others. Padding comes after them, where causal attention hides it,
 * and later tokens overwrite what it leaves in the cache.
 */
export function chunkData(
  tokens: readonly number[],
  past: number,
  size: number,
  allRows: boolean,
): Record<Exclude<keyof Inputs, "cache">, Int32Array> {
  const counting = (from: number): Int32Array => new Int32Array(size).map((_, i) => from + i);
  return {
    tokens: new Int32Array(size).map((_, i) => tokens[i] ?? 0),
    positions: counting(past),
    length: Int32Array.of(past + size),
    rows: allRows ? counting(0) : Int32Array.of(tokens.length - 1),
  };
}
