import { checkOptions } from "../base/checks.js";
import { attention as attend, alibiSlopes as slopes } from "../ops/attention.js";
import { build, nodeOf, operandOf, optionalNodeOf, type Tensor } from "./tensor.js";

export interface AttentionOptions {
  /** Multiplies the scores. The default is one over the root of the head size. */
  readonly scale?: number;
  /** The queries stand at the last of the live positions, and each sees the keys up to its own. */
  readonly causal?: boolean;
  /** How many keys are live, for each batch item; the rest are never read. By default, all. */
  readonly length?: Tensor | number;
  /** Broadcasts to `[...batch, heads, queries, keys]`. A bool mask is true where a query may look; any other is added. */
  readonly mask?: Tensor;
  /** `[heads]`, positive: multiplies each head's mask, so that all heads can share one. See `alibiSlopes`. */
  readonly maskScales?: Tensor;
  /** Bounds each scaled score `s` as `softcap * tanh(s / softcap)`, before the mask is added. */
  readonly softcap?: number;
  /** `[heads]`: one more logit in each softmax, which takes its share of the weight and adds no value. */
  readonly sinks?: Tensor;
}

/**
 * Scaled dot-product attention, without the score matrix in memory. Each operand is `[...batch, heads, positions,
 * size]`; keys and values may have fewer heads, each serving a group of neighbouring query heads. The result is f32,
 * and zero for a query that sees no key.
 */
export function attention(queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions = {}): Tensor {
  return build("attention", () => {
    const { length, mask, maskScales, sinks, ...rest } = checkOptions(options, [
      "scale",
      "causal",
      "length",
      "mask",
      "maskScales",
      "softcap",
      "sinks",
    ]);
    return attend(nodeOf(queries, "the queries"), nodeOf(keys, "the keys"), nodeOf(values, "the values"), {
      ...rest,
      length: length === undefined ? undefined : operandOf(length),
      mask: optionalNodeOf(mask, "mask"),
      maskScales: optionalNodeOf(maskScales, "maskScales"),
      sinks: optionalNodeOf(sinks, "sinks"),
    });
  });
}

/**
 * ALiBi's slopes, `[heads]`, for attention's `maskScales`. They fall from near 1 to `2 ** -maxBias`.
 * @example
 * // A softmax ignores a shift, so under `causal` a key's position does the work of its distance from the query.
 * attention(q, k, v, { causal: true, mask: arange(keys).to("f32"), maskScales: alibiSlopes(heads) });
 */
export function alibiSlopes(heads: number, maxBias = 8): Tensor {
  return build("alibiSlopes", () => slopes(heads, maxBias));
}
