// The `Chunk` that an architecture is given. In inference it reads and writes each layer's state. In training there is
// none: the chunk is a whole sequence.
import { attendOverRing, convolveRows, RING_GRAIN, recurInPlace } from "../api/layer-state.js";
import { checkInteger, checkNoSurplus, checkOptions, refuseArgument } from "../base/checks.js";
import { attention, GgmlError, type RecurrentResult, Tensor, type Variable, zeros } from "../index.js";
import { type Chunk, type LanguageNetwork, type LayerCache, layerCaches } from "./language-network.js";

/** The variables that a `LayerCache` describes. */
export interface LayerState {
  /** `[heads, rows, headSize]`. With the `ringRows` of its window, it is a ring: position `p` is in row `p % rows`. */
  readonly keys?: Variable;
  readonly values?: Variable;
  /** The convolution's latest inputs: `[size - 1, channels]`. */
  readonly history?: Variable;
  /** With a batch axis of 1. */
  readonly recurrent?: Variable;
}

/** The most tokens in a chunk of a causal model. Sessions take turns between chunks, so this bounds their wait. */
export const MAX_CHUNK = 512;

/** A ring holds the window of every token in a chunk. */
export const ringRows = (window: number): number => Math.ceil((window - 1 + MAX_CHUNK) / RING_GRAIN) * RING_GRAIN;

/** Whether each token changes the state for good. */
export const isRecurrent = ({ history, recurrent }: LayerState): boolean => (history ?? recurrent) !== undefined;

/** The sequence that a chunk continues. */
export interface CachedSequence {
  readonly cache: readonly LayerState[];
  /** How many tokens the cache holds, this chunk's included. */
  readonly length: Tensor;
  /** The chunk's tokens whose logits are wanted. */
  readonly rows: Tensor;
}

type ChunkInputs = Pick<Chunk, "tokens" | "positions" | "sequenceLength">;

interface ChunkOptions {
  readonly causal?: boolean;
  readonly cached?: CachedSequence;
  /** For each layer that has attended: all of its keys and values, as `[heads, rows, headSize]`. */
  readonly keyValues?: Map<number, Tensor[]>;
}

export function createChunk(
  network: Pick<LanguageNetwork, "cache">,
  { tokens, positions, sequenceLength }: ChunkInputs,
  { causal = true, cached, keyValues = new Map() }: ChunkOptions = {},
): Chunk {
  const layers = layerCaches(network);
  const declared = (method: string, layer: number): LayerCache => {
    if (Number.isInteger(layer) && layer >= 0 && layer < layers.length) return layers[layer];
    throw new GgmlError("ARGUMENT", `${method} takes a layer first, from 0 to ${layers.length - 1}, not ${layer}`);
  };
  const needed = (layer: number, x: Tensor): Tensor => {
    if (!cached || layer < layers.length - 1) return x;
    return x.rank > 2
      ? x
          .flatten(1)
          .getRows(cached.rows)
          .reshape([-1, ...x.shape.slice(1)])
      : x.getRows(cached.rows);
  };
  const advanced = new Set<string>();
  /** A second call would take the first one's tokens for earlier ones, and would differ from training. */
  const checkFirstCall = (method: string, layer: number): void => {
    if (advanced.has(method + layer)) throw new GgmlError("USAGE", `${method} was called twice for layer ${layer}`);
    advanced.add(method + layer);
  };

  const isRing = (layer: number): boolean => {
    const { window } = layers[layer];
    return causal && window !== undefined && cached?.cache[layer].keys?.shape[1] === ringRows(window);
  };

  function appendKeyValues(layer: number, keys: Tensor | undefined, values: Tensor | undefined): Tensor[] {
    const { heads, sharesWith } = layers[layer];
    if (sharesWith !== undefined) {
      const shared = keyValues.get(sharesWith);
      if (shared && !keys && !values) return shared;
      const rule = shared ? "give it no keys or values" : "that must attend first";
      throw new GgmlError("ARGUMENT", `attend: layer ${layer} shares the cache of layer ${sharesWith}, so ${rule}`);
    }
    if (heads === undefined) throw undeclared("attend", layer, "heads and headSize, or sharesWith");
    const all = (["keys", "values"] as const).map((name, i) => {
      const added = checkTensor(`attend: the ${name}`, [keys, values][i]).transpose(0, 1);
      const variable = cached?.cache[layer][name];
      variable?.setRows(isRing(layer) ? positions.remainder(variable.shape[1]) : positions, added);
      return variable ?? added;
    });
    keyValues.set(layer, all);
    return all;
  }

  return {
    tokens,
    positions,
    sequenceLength,
    attend(layer, queries, newKeys, newValues, options = {}, ...extra: unknown[]): Tensor {
      checkNoSurplus(extra, "it takes (layer, queries, keys, values, options)", "attend");
      const owner = declared("attend", layer).sharesWith ?? layer;
      const { window: kept } = layers[owner];
      const { window = kept, ...rest } = checkOptions(options, ["window", "scale", "softcap", "sinks"]);
      if (window !== undefined) checkInteger("window", window, 1, kept);
      const [keys, values] = appendKeyValues(layer, newKeys, newValues);
      if (cached && !causal && window !== undefined && window < keys.shape[1]) {
        throw new GgmlError(
          "UNSUPPORTED",
          "attend takes a window only in a causal model, and this one's files say otherwise",
        );
      }
      const byHead = checkTensor("attend: the queries", queries).transpose(0, 1);
      const attended =
        cached && isRing(owner)
          ? attendOverRing(byHead, [keys, values], cached.length, { ...rest, window })
          : attention(byHead, keys, values, { ...rest, causal, window, length: cached?.length });
      return needed(layer, attended.transpose(0, 1).flatten(1));
    },
    convolve(layer, x, weight, ...extra: unknown[]): Tensor {
      checkNoSurplus(extra, "it takes (layer, x, weight)", "convolve");
      const { convolution } = declared("convolve", layer);
      if (!convolution) throw undeclared("convolve", layer, "a convolution");
      const { channels, size } = convolution;
      checkShape("convolve: x", x, [tokens.shape[0], channels], `[tokens, ${channels}]`);
      checkShape("convolve: the weight", weight, [channels, size]);
      checkFirstCall("convolve", layer);
      return convolveRows(x, weight, cached?.cache[layer].history);
    },
    recur(layer, recurrence, inputs, ...extra: unknown[]): Tensor {
      checkNoSurplus(extra, "it takes (layer, recurrence, inputs)", "recur");
      const shape = declared("recur", layer).recurrent;
      if (!shape) throw undeclared("recur", layer, "a recurrent state");
      if (typeof recurrence !== "function") refuseArgument("recur: the recurrence", "a function", recurrence);
      checkFirstCall("recur", layer);
      const variable = cached?.cache[layer].recurrent;
      // The inputs with fewer axes broadcast over the batch, or have none.
      const batched = Object.entries(inputs ?? {}).map(([name, x]) => [
        name,
        x instanceof Tensor && x.rank === 3 ? x.unsqueeze(0) : x,
      ]);
      const recur = (state: Tensor): RecurrentResult => {
        const result = recurrence({ ...Object.fromEntries(batched), state });
        checkShape("recur: the new state", result?.state, [1, ...shape]);
        return result;
      };
      return (variable ? recurInPlace(variable, recur) : recur(zeros([1, ...shape])).output).squeeze(0);
    },
    needed(layer, x, ...extra: unknown[]): Tensor {
      checkNoSurplus(extra, "it takes (layer, x)", "needed");
      declared("needed", layer);
      return needed(layer, x);
    },
    lastToken() {
      if (!cached || !causal || cached.rows.shape[0] === tokens.shape[0]) return undefined;
      const pick = (x: Tensor): Tensor => needed(layers.length - 1, x);
      const [token, position] = [tokens, positions].map((x) => pick(x.unsqueeze(1)).flatten());
      const alone = { ...cached, length: position.add(1), rows: zeros([1], { dtype: "i32" }) };
      const inputs = { tokens: token, positions: position, sequenceLength };
      return { chunk: createChunk(network, inputs, { cached: alone, keyValues }), pick };
    },
  };
}

function undeclared(method: string, layer: number, what: string): GgmlError {
  return new GgmlError("ARGUMENT", `${method}: the network's cache must give layer ${layer} ${what}`);
}

function checkTensor(name: string, x: Tensor | undefined): Tensor {
  return x instanceof Tensor ? x : refuseArgument(name, "a Tensor", x);
}

function checkShape(name: string, x: Tensor, shape: readonly number[], shown = `[${shape.join(", ")}]`): void {
  if (String(checkTensor(name, x).shape) === String(shape)) return;
  throw new GgmlError("SHAPE", `${name} must be ${shown}, as the network's cache says, not [${x.shape.join(", ")}]`);
}
