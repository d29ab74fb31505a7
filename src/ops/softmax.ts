// Softmax and its relatives. Each subtracts the row's maximum for stability, and has a closed-form VJP.
import type { Node } from "../graph/node.js";
import { withUpcast } from "./cast.js";
import { type Axes, checkAxis } from "./checks.js";
import { add, div, eq, exp, log, maximum, mul, neg, sub, where } from "./elementwise.js";
import { max, sum, withReducedAxes } from "./reduce.js";
import { full, stopGradient, withGradient } from "./views.js";

/** The row maximum, to subtract so that `exp` cannot overflow. It is 0 for a row that is all -Infinity. */
export function stabilizingShift(x: Node, axes: Axes, sinks?: Node): Node {
  if (x.size === 0) return full([], 0, x.dtype);
  const rowMax = max(stopGradient(x), axes, true);
  const largest = sinks === undefined ? rowMax : maximum(rowMax, stopGradient(sinks));
  return where(eq(largest, Number.NEGATIVE_INFINITY), 0, largest);
}

/** The VJP of softmax, from its result `y` and that result's gradient. */
export function softmaxGradient(g: Node, y: Node, axis: number): Node {
  return mul(y, sub(g, sum(mul(g, y), axis, true)));
}

/**
 * A fully masked row (all -Infinity) gives zeros and has a zero gradient. An attention sink is an extra logit for its
 * row, which counts only in the denominator.
 */
export function softmax(input: Node, along: number, sinks?: Node): Node {
  const axis = checkAxis(along, input.shape);
  return withUpcast(input, (x) => {
    const shift = stabilizingShift(x, axis, sinks);
    const weights = exp(sub(x, shift));
    const sinkWeight = sinks && exp(sub(sinks, shift));
    const total = sinkWeight ? add(sum(weights, axis, true), sinkWeight) : sum(weights, axis, true);
    const inverse = where(eq(total, 0), 0, div(1, total));
    return withGradient(mul(weights, inverse), sinks ? [x, sinks] : [x], (g, y) => [
      softmaxGradient(g, y, axis),
      sinkWeight && neg(mul(mul(sinkWeight, inverse), sum(mul(g, y), axis, true))),
    ]);
  });
}

export function logSoftmax(input: Node, along: number): Node {
  const axis = checkAxis(along, input.shape);
  return withUpcast(input, (x) => {
    const shifted = sub(x, stabilizingShift(x, axis));
    const value = sub(shifted, log(sum(exp(shifted), axis, true)));
    return withGradient(value, [x], (g, y) => [sub(g, mul(exp(y), sum(g, axis, true)))]);
  });
}

export function logsumexp(input: Node, axes: Axes | undefined, keepDims: boolean): Node {
  return withReducedAxes(input, axes, keepDims, (reduced) =>
    withUpcast(input, (x) => {
      const largest = stabilizingShift(x, reduced);
      const shift = where(eq(largest, Number.POSITIVE_INFINITY), 0, largest);
      const logTotal = log(sum(exp(sub(x, shift)), reduced, true));
      // `exp(x - result)` would inherit the result's rounding error, which grows with the shift.
      return withGradient(add(logTotal, shift), [x], (g) => [mul(g, exp(sub(sub(x, shift), logTotal)))]);
    }),
  );
}
