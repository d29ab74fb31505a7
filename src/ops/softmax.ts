// Softmax, its relatives and cross-entropy. Each subtracts the row's maximum for stability, and has a closed-form VJP.
import { checkChoice } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { formatShape, sameShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { accumulator, cast, withUpcast } from "./cast.js";
import { type Axes, checkAxis, checkRank, checkReal, isReal } from "./checks.js";
import { add, div, eq, exp, log, maximum, mul, neg, sub, where } from "./elementwise.js";
import { gather } from "./indexing.js";
import { max, mean, sum, withReducedAxes } from "./reduce.js";
import { full, squeeze, stopGradient, unsqueeze, withGradient } from "./views.js";

/** The row maximum, to subtract so that `exp` cannot overflow. It is 0 for a row that is all -Infinity. */
function stabilizingShift(x: Node, axes: Axes, sinks?: Node): Node {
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

export type Reduction = "mean" | "sum" | "none";

/** Classes are on the last axis. The target holds class indices, or a probability for each class. */
export function crossEntropy(logits: Node, target: Node, reduction: Reduction): Node {
  checkChoice("reduction", reduction, ["mean", "sum", "none"]);
  checkReal("the logits", logits);
  checkRank("the logits", logits, 1);
  const isSoftTarget = isReal(target.dtype);
  const expected = isSoftTarget ? logits.shape : logits.shape.slice(0, -1);
  if (!sameShape(target.shape, expected)) {
    const shapes = `logits of shape ${formatShape(logits.shape)} need a ${target.dtype} target of shape ${formatShape(expected)}`;
    const hint = isSoftTarget
      ? "; class indices must be integers, such as an Int32Array"
      : "; classes lie on the last axis";
    refuse("SHAPE", `${shapes}, not ${formatShape(target.shape)}${hint}`);
  }
  const logProbabilities = logSoftmax(cast(logits, accumulator(logits.dtype)), -1);
  const picked = isSoftTarget
    ? expectation(logProbabilities, target)
    : squeeze(gather(logProbabilities, -1, unsqueeze(target, -1)), -1);
  const losses = neg(picked);
  if (reduction === "none") return losses;
  return reduction === "mean" ? mean(losses) : sum(losses);
}

/** A masked class (-Infinity) with zero probability must add 0, and not NaN. */
function expectation(logs: Node, target: Node): Node {
  return sum(mul(target, where(eq(logs, Number.NEGATIVE_INFINITY), where(eq(target, 0), 0, logs), logs)), -1);
}
