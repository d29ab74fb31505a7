// Bounds on the product of many elements, which hold in whatever order a backend multiplies.
import { isFloat } from "../../../src/dtypes/layout.js";
import type { Node } from "../../../src/graph/node.js";
import { type Bounds, evaluate, exactly, forget, isExact, magnitudes, middles, settled, unknown } from "./interval.js";
import { OVERFLOW, unitOf } from "./sums.js";

export function product(node: Node, x: Bounds): Bounds {
  if (!isFloat(node.dtype)) return isExact(x) ? exactly(evaluate(node, [x.low])) : unknown(node.size);
  const of = (factors: Float64Array): Float64Array => evaluate(node, [factors]);
  const values = of(middles(x));
  const sizes = of(magnitudes(x));
  // No partial product lies outside these two.
  const largest = of(magnitudes(x).map((size) => Math.max(size, 1)));
  const least = of(magnitudes(x).map((size) => Math.min(size || 1, 1)));
  const roundings = node.inputs[0].size / node.size;
  const errors = sizes.map((size, i) => size - Math.abs(values[i]) + roundings * unitOf(node) * size);
  const result = {
    low: values.map((value, i) => value - errors[i]),
    high: values.map((value, i) => value + errors[i]),
  };
  for (let i = 0; i < node.size; i++) if (!(largest[i] < OVERFLOW && least[i] > 1 / OVERFLOW)) forget(result, i);
  return settled(result);
}
