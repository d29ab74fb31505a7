import type { Node } from "../../../src/graph/node.js";
import type { PoolAttrs } from "../../../src/ops/pooling.js";
import { type Bounds, forget, magnitudes, settled, UNIT } from "./interval.js";
import { OVERFLOW } from "./sums.js";

/** Widens the bounds of a pool's composed gradient, which adds in one order, to hold for any order. */
export function inAnyOrder({ shape, size, inputs, attrs }: Node<PoolAttrs>, g: Bounds, composed: Bounds): Bounds {
  const [[, length, inner], [, outputs]] = [shape, inputs[0].shape];
  const sizes = new Float64Array(size);
  for (const [index, magnitude] of magnitudes(g).entries()) {
    const [plane, output] = [Math.floor(index / inner / outputs), Math.floor(index / inner) % outputs];
    for (let tap = 0; tap < attrs.taps; tap++) {
      const position = output * attrs.stride + tap * attrs.dilation - attrs.padding[0];
      if (position >= 0 && position < length) sizes[(plane * length + position) * inner + (index % inner)] += magnitude;
    }
  }
  // Each of the two orders errs by at most one rounding of all the magnitudes for each addition.
  const errors = sizes.map((total) => 2 * (attrs.taps - 1) * UNIT * total);
  const result = { low: composed.low.map((x, i) => x - errors[i]), high: composed.high.map((x, i) => x + errors[i]) };
  for (let i = 0; i < size; i++) if (!(sizes[i] < OVERFLOW)) forget(result, i);
  return settled(result);
}
