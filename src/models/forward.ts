// The one program that serves all of a model's sessions: a chunk of tokens and a KV cache in, logits out.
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

export function compileForward(device: Device, network: LanguageNetwork, causal: boolean): Forward {
  return device.compile((inputs: Inputs) => logitsOf(network, inputs, causal));
}

/** Gives each row's negative log-probability of its target, so that no logits need leave the device. */
export function compileScoring(
  device: Device,
  network: LanguageNetwork,
): Program<Inputs & { targets: Tensor }, Tensor> {
  return device.compile((inputs: Inputs & { targets: Tensor }) =>
    crossEntropy(logitsOf(network, inputs, true), inputs.targets, { reduction: "none" }),
  );
}

function logitsOf(
  network: LanguageNetwork,
  { tokens, positions, length, rows, cache }: Inputs,
  causal: boolean,
): Tensor {
  const needed = (layer: number, x: Tensor): Tensor => (layer === cache.length - 1 ? x.getRows(rows) : x);
  const recall = (layer: number, newKeys: Tensor, newValues: Tensor): Context => {
    const { keys, values } = cache[layer];
    keys.setRows(positions, newKeys);
    values.setRows(positions, newValues);
    return { keys, values, length, causal };
  };
  return network.logits(chunkFor(network, { tokens, positions, needed }, recall));
}

/** All that a layer's queries may see, as `[heads, positions, headSize]`, from position 0 on. */
interface Context extends Pick<AttentionOptions, "length" | "causal"> {
  readonly keys: Tensor;
  readonly values: Tensor;
}

/** What an architecture is given, to generate or to train. `recall` puts a layer's keys and values after the earlier ones. */
export function chunkFor(
  { cache }: LanguageNetwork,
  { tokens, positions, needed }: Omit<Chunk, "attend">,
  recall: (layer: number, keys: Tensor, values: Tensor) => Context,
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
      const { keys, values, length, causal = true } = recall(layer, newKeys.transpose(0, 1), newValues.transpose(0, 1));
      const room = keys.shape[1];
      const isWindowed = window !== undefined && checkInteger("window", window, 1) < room;
      if (isWindowed && !causal) {
        throw new GgmlError(
          "UNSUPPORTED",
          "attend takes a window only in a causal model, and this one's files say otherwise",
        );
      }
      const mask = isWindowed ? arange(room).gt(positions.sub(window).unsqueeze(1)) : undefined;
      const mixed = attention(queries.transpose(0, 1), keys, values, { ...rest, causal, length, mask });
      return needed(layer, mixed.transpose(0, 1).flatten(1));
    },
    needed(layer, x, ...extra: unknown[]): Tensor {
      checkNoSurplus(extra, "it takes (layer, x)", "needed");
      checkLayer("needed", layer);
      return needed(layer, x);
    },
  };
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

/** Where attention is not causal, all tokens go in one chunk. Its size is rounded up, so that few are planned. */
export function wholeChunkSize(waiting: number, room: number): number {
  return Math.min(CHUNK_SIZES.find((size) => size >= waiting) ?? Math.ceil(waiting / 64) * 64, room);
}

/**
 * The program's data for tokens that follow `past` others. Padding comes after them, where causal attention hides it,
 * and later tokens overwrite what it leaves in the cache. Other attention hides it by the length.
 */
export function chunkData(
  tokens: readonly number[],
  past: number,
  size: number,
  allRows: boolean,
  causal = true,
): Record<Exclude<keyof Inputs, "cache">, Int32Array> {
  const counting = (from: number): Int32Array => new Int32Array(size).map((_, i) => from + i);
  return {
    tokens: new Int32Array(size).map((_, i) => tokens[i] ?? 0),
    positions: counting(past),
    length: Int32Array.of(past + (causal ? size : tokens.length)),
    rows: allRows ? counting(0) : Int32Array.of(tokens.length - 1),
  };
}
