import type { Node } from "../../../src/graph/node.js";
import { type AttentionAttrs, extrasOf } from "../../../src/ops/attention.js";
import {
  type Bounds,
  evaluate,
  exactly,
  INFINITY,
  magnitudes,
  middles,
  peakOf,
  radii,
  SMALLEST_NORMAL,
  settled,
  UNIT,
  unknown,
} from "./interval.js";
import { OVERFLOW } from "./sums.js";

/** With zeros past the live lengths, where a cache may hold anything. */
function live({ low, high }: Bounds, { shape: [, groups, keys, size] }: Node, lengths: Float64Array): Bounds {
  const isLive = (i: number): boolean => Math.floor(i / size) % keys < lengths[Math.floor(i / (size * keys * groups))];
  return settled({ low: low.map((x, i) => (isLive(i) ? x : 0)), high: high.map((x, i) => (isLive(i) ? x : 0)) });
}

function largestRowSum(values: Float64Array, length: number): number {
  let largest = 0;
  for (let start = 0; start < values.length; start += length)
    largest = Math.max(
      largest,
      values.subarray(start, start + length).reduce((a, b) => a + b),
    );
  return largest;
}

const NONE = exactly(new Float64Array());

/** If no score is off by more than d, no weight is off by more than a factor of e^2d. The lengths are exact. */
export function attention(node: Node<AttentionAttrs>, operands: readonly Bounds[]): Bounds {
  const lengths = operands[3].low;
  const [q, k, v] = [operands[0], ...[1, 2].map((i) => live(operands[i], node.inputs[i], lengths))];
  const { mask = NONE, maskScales = exactly(Float64Array.of(1)), sinks = NONE } = extrasOf(operands, node.attrs);
  const isTame = [q, k, v, maskScales, sinks].every((bounds) => magnitudes(bounds).every((x) => x < OVERFLOW ** 0.5));
  if (!isTame || !mask.high.every((x) => x < INFINITY) || !maskScales.low.every((x) => x > 0))
    return unknown(node.size);

  const [, , keys, depth] = node.inputs[1].shape;
  const [peak, radius] = [({ low, high }: Bounds) => peakOf(low, high), (bounds: Bounds) => peakOf(radii(bounds))];
  const [scale, queryNorm] = [Math.abs(node.attrs.scale), largestRowSum(magnitudes(q), depth)];
  const [product, added] = [scale * queryNorm * peak(k), peak(mask) * peak(maskScales) + peak(sinks)];
  const inherited =
    scale * (queryNorm * radius(k) + largestRowSum(radii(q), depth) * peak(k)) +
    (radius(mask) * peak(maskScales) + radius(maskScales) * peak(mask) + radius(sinks));
  const unit = node.dtype === "f64" ? 2 ** -52 : UNIT;
  const scoreError = inherited + unit * ((depth + 16) * product + 8 * added);
  // Each step of the running softmax rounds, and its exponentials are approximate.
  const relative = Math.expm1(2 * scoreError) + (2 * keys + 16) * unit;

  const mixed = (values: Float64Array): Float64Array =>
    evaluate(node, [middles(q), middles(k), values, ...operands.slice(3).map(middles)]);
  const [sizes, spreads] = [magnitudes(v), radii(v)];
  const errors = mixed(sizes.map((size, i) => relative * size + spreads[i]));
  // Weights that would be subnormal become zero.
  const floor = keys * (2 ** -120 * peak(v) + SMALLEST_NORMAL);
  const values = mixed(middles(v));
  if (!(relative < 1)) return unknown(node.size);
  return settled({
    low: values.map((x, i) => x - errors[i] - floor),
    high: values.map((x, i) => x + errors[i] + floor),
  });
}
