// What a language architecture returns and is given: the state that each layer keeps, and the chunk that reaches it.
import { checkInteger, checkOptions, refuseArgument } from "../base/checks.js";
import { type AttentionOptions, GgmlError, type RecurrentResult, type Tensor } from "../index.js";

/** How a layer's attention differs from the usual. `scale`, `softcap` and `sinks` are those of `attention`. */
export interface AttendOptions extends Pick<AttentionOptions, "scale" | "softcap" | "sinks"> {
  /**
   * A sliding window: each token sees this many of the latest tokens, itself included. The default is the `window` of
   * the layer's cache, which also bounds its memory. With neither, a token sees all.
   */
  readonly window?: number | null;
}

/**
 * Tokens that go through a language model together. Only `attend`, `convolve` and `recur` know which of them see each
 * other, and what came before. Their number stands for that of any chunk, so use it only in shapes.
 */
export interface Chunk {
  /** i32 `[tokens]` */
  readonly tokens: Tensor;
  /** i32 `[tokens]` */
  readonly positions: Tensor;
  /** An i32 scalar: the length of the whole sequence, once all the tokens that are being fed have joined it. */
  readonly sequenceLength: Tensor;
  /**
   * Attends over these keys and values, and those that came before: causally, unless the model's files say otherwise.
   * The operands are `[tokens, heads, headSize]`, and the result is the `needed` rows of `[tokens, heads * headSize]`.
   * A layer that shares another's cache gives no keys or values.
   */
  attend(
    layer: number,
    queries: Tensor,
    keys: Tensor | undefined,
    values: Tensor | undefined,
    options?: AttendOptions,
  ): Tensor;
  /**
   * A causal depthwise convolution of `[tokens, channels]` with a weight of `[channels, size]`, whose last tap is for
   * the token itself. The result has every row.
   */
  convolve(layer: number, x: Tensor, weight: Tensor): Tensor;
  /**
   * Runs a recurrence, such as `gatedDeltaRule` or `selectiveScan`, from the layer's state. Its inputs have no batch
   * axis here, and nor has its output, which has every row.
   */
  recur<Inputs extends { readonly state?: Tensor }>(
    layer: number,
    recurrence: (inputs: Inputs) => RecurrentResult,
    inputs: NoInfer<Omit<Inputs, "state">>,
  ): Tensor;
  /**
   * The rows of `x` that are needed after a layer has mixed the tokens: all, but in the last layer only those whose
   * logits are wanted.
   */
  needed(layer: number, x: Tensor): Tensor;
  /**
   * @internal Where only the last token's logits are wanted: a chunk of that token alone, and the means to pick its row.
   * Final layers that only read other layers' caches can run on that.
   */
  lastToken?(): { readonly chunk: Chunk; pick(x: Tensor): Tensor } | undefined;
}

/** What one layer keeps of the earlier tokens. A layer that keeps nothing has `{}`. */
export interface LayerCache {
  /** For `attend`: a KV cache with this many key-value heads, of `headSize` each. */
  readonly heads?: number;
  readonly headSize?: number;
  /** A sliding window, as in `AttendOptions`. The KV cache drops the tokens that have left it. */
  readonly window?: number;
  /** For `attend`: the earlier layer whose KV cache, and window, this one uses. */
  readonly sharesWith?: number;
  /** For `convolve`: the shape of its weight. */
  readonly convolution?: { readonly channels: number; readonly size: number };
  /** For `recur`: the shape of the state without its batch axis, such as `[heads, valueSize, keySize]`. */
  readonly recurrent?: readonly number[];
}

/** A decoder, which predicts the next token. */
export interface LanguageNetwork {
  readonly vocabularySize: number;
  /** The most tokens that the model was made for. */
  readonly contextLength: number;
  /** Each layer's state, or the shape of a KV cache that all layers have alike. `heads` counts the key-value heads. */
  readonly cache:
    | { readonly layers: number; readonly heads: number; readonly headSize: number }
    | readonly LayerCache[];
  /**
   * For a network that depends on whether `sequenceLength` is above this, as with LongRoPE. A sequence that crosses it,
   * in either direction, is computed anew.
   */
  readonly recomputesPast?: number;
  /** Whether an f16 KV cache would show in the logits. It is then f32 by default, unless the weights are quantised. */
  readonly prefersF32Cache?: boolean;
  /** `[rows, vocabularySize]`, for the rows that the last layer needed. */
  logits(chunk: Chunk): Tensor;
}

/** @internal */
export function layerCaches({ cache }: Pick<LanguageNetwork, "cache">): readonly LayerCache[] {
  if (!("layers" in cache)) return cache;
  return Array.from({ length: cache.layers }, () => ({ heads: cache.heads, headSize: cache.headSize }));
}

/** @internal */
export function checkNetwork({ cache, recomputesPast }: LanguageNetwork): void {
  if (recomputesPast !== undefined) checkInteger("recomputesPast", recomputesPast, 1);
  if (!Array.isArray(cache) && !(typeof cache === "object" && cache !== null && "layers" in cache))
    refuseArgument(
      "a network's cache",
      "{ layers, heads, headSize }, or an array with an object for each layer",
      cache,
    );
  const layers = layerCaches({ cache });
  for (const [layer, given] of layers.entries()) {
    const name = `cache[${layer}]`;
    const known = ["heads", "headSize", "window", "sharesWith", "convolution", "recurrent"] as const;
    const { heads, headSize, window, sharesWith, convolution, recurrent } = checkOptions(given, known, name);
    const counts: Record<string, number | undefined> = {
      ...((heads ?? headSize ?? window) !== undefined && { heads, headSize, window: window ?? 1 }),
      ...(convolution && { "convolution.channels": convolution.channels, "convolution.size": convolution.size }),
    };
    for (const [key, count] of Object.entries(counts)) checkInteger(`${name}.${key}`, count as number, 1);
    if (recurrent !== undefined && !(Array.isArray(recurrent) && recurrent.every((n) => Number.isInteger(n) && n > 0)))
      refuseArgument(`${name}.recurrent`, "a shape", recurrent);
    if (sharesWith !== undefined && (heads !== undefined || !(sharesWith < layer && layers[sharesWith]?.heads))) {
      const rule = "must name an earlier layer that has a KV cache, in a layer that has none";
      throw new GgmlError("ARGUMENT", `${name}.sharesWith ${rule}, but is ${sharesWith}`);
    }
  }
}
