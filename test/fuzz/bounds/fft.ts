// Bounds on the FFT primitive. Every output is a sum of all inputs of its transform, each times a factor of size 1.
import { broadcastStrides, denseLayout, forEachOffset, type Layout } from "../../../src/graph/layout.js";
import type { Node } from "../../../src/graph/node.js";
import { type FftAttrs, withPartsLast } from "../../../src/ops/fft.js";
import { type Bounds, evaluate, forget, magnitudes, middles, radii, SMALLEST_NORMAL, settled } from "./interval.js";
import { OVERFLOW, unitOf } from "./sums.js";

export function fft(node: Node, [x, roots]: readonly Bounds[]): Bounds {
  const attrs = node.attrs as FftAttrs;
  const { axis, length, scale, result } = attrs;
  const { shape } = node.inputs[0];
  const transforms = denseLayout(shape.with(axis, 1).with(-1, 1));
  /** For each element of a side, the index of its transform. */
  const ownersOf = (side: readonly number[]): Layout => ({
    shape: side,
    strides: broadcastStrides(transforms, side),
    offset: 0,
  });
  const totalsOf = (values: Float64Array): number[] => {
    const totals: number[] = [];
    // A bin of a real signal stands for its mirror image too.
    forEachOffset(ownersOf(shape), (owner, i) => {
      totals[owner] = (totals[owner] ?? 0) + (result === "real" ? 2 : 1) * values[i];
    });
    return totals;
  };
  const [sizes, spreads] = [magnitudes(x), radii(x)].map(totalsOf);
  // A few for each pass, and one for each term of the largest butterfly.
  const roundings = 4 * Math.log2(2 * length) + Math.min(length, 61) / 2;

  const values = evaluate(node, [middles(x), roots.low]);
  const bounds = { low: values.slice(), high: values.slice() };
  const output = withPartsLast(node, attrs);
  const offsets: number[] = [];
  forEachOffset(output, (offset) => offsets.push(offset));
  forEachOffset(ownersOf(output.shape), (owner, i) => {
    const rounding = sizes[owner] === 0 ? 0 : roundings * (unitOf(node) * sizes[owner] + SMALLEST_NORMAL);
    bounds.low[offsets[i]] -= scale * (spreads[owner] + rounding);
    bounds.high[offsets[i]] += scale * (spreads[owner] + rounding);
    if (!(sizes[owner] < OVERFLOW)) forget(bounds, offsets[i]);
  });
  return settled(bounds);
}
