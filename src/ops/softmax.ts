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

/** What to subtract so that `exp` cannot overflow. A row that is all -Infinity is left as it is. */
function shiftFor(x: Node, axes: Axes, sinks?: Node): Node {
  if (x.size === 0) return full([], 0, x.dtype);
  const inRow = max(stopGradient(x), axes, true);
  const largest = sinks === undefined ? inRow : maximum(inRow, stopGradient(sinks));
  return where(eq(largest, Number.NEGATIVE_INFINITY), 0, largest);
}

/** The gradient of a softmax's input, from its result `y` and that result's gradient. */
export function softmaxGradient(g: Node, y: Node, axis: number): Node {
  return mul(y, sub(g, sum(mul(g, y), axis, true)));
}

/**
 * A row that is all -Infinity, as masking leaves it, gives zeros and has a zero gradient. A sink is one more logit in
 * its row, whose share is left out of the result.
 */
export function softmax(input: Node, along: number, sinks?: Node): Node {
  const axis = checkAxis(along, input.shape);
  return withUpcast(input, (x) => {
    const shift = shiftFor(x, axis, sinks);
    const weights = exp(sub(x, shift));
    const sunk = sinks && exp(sub(sinks, shift));
    const total = sunk ? add(sum(weights, axis, true), sunk) : sum(weights, axis, true);
    const inverse = where(eq(total, 0), 0, div(1, total));
    return withGradient(mul(weights, inverse), sinks ? [x, sinks] : [x], (g, y) => [
      softmaxGradient(g, y, axis),
      sunk && neg(mul(mul(sunk, inverse), sum(mul(g, y), axis, true))),
    ]);
  });
}

export function logSoftmax(input: Node, along: number): Node {
  const axis = checkAxis(along, input.shape);
  return withUpcast(input, (x) => {
    const shifted = sub(x, shiftFor(x, axis));
    const value = sub(shifted, log(sum(exp(shifted), axis, true)));
    return withGradient(value, [x], (g, y) => [sub(g, mul(exp(y), sum(g, axis, true)))]);
  });
}

export function logsumexp(input: Node, axes: Axes | undefined, keepDims: boolean): Node {
  return withReducedAxes(input, axes, keepDims, (folded) =>
    withUpcast(input, (x) => {
      const largest = shiftFor(x, folded);
      const shift = where(eq(largest, Number.POSITIVE_INFINITY), 0, largest);
      const logTotal = log(sum(exp(sub(x, shift)), folded, true));
      // Subtracting the result itself would bring in its rounding, which grows with the shift.
      return withGradient(add(logTotal, shift), [x], (g) => [mul(g, exp(sub(sub(x, shift), logTotal)))]);
    }),
  );
}

export type Reduction = "mean" | "sum" | "none";

/** Classes lie on the last axis. The target holds class indices, or a probability for each class. */
export function crossEntropy(logits: Node, target: Node, reduction: Reduction): Node {
  checkChoice("reduction", reduction, ["mean", "sum", "none"]);
  checkReal("the logits", logits);
  checkRank("the logits", logits, 1);
  const dense = isReal(target.dtype);
  const expected = dense ? logits.shape : logits.shape.slice(0, -1);
  if (!sameShape(target.shape, expected)) {
    const shapes = `logits of shape ${formatShape(logits.shape)} need a ${target.dtype} target of shape ${formatShape(expected)}`;
    const hint = dense ? "; class indices must be integers, such as an Int32Array" : "; classes lie on the last axis";
    refuse("SHAPE", `${shapes}, not ${formatShape(target.shape)}${hint}`);
  }
  const logs = logSoftmax(cast(logits, accumulator(logits.dtype)), -1);
  // A class that is masked out (-Infinity) and has no probability adds nothing.
  const picked = dense
    ? sum(mul(target, where(eq(logs, Number.NEGATIVE_INFINITY), where(eq(target, 0), 0, logs), logs)), -1)
    : squeeze(gather(logs, -1, unsqueeze(target, -1)), -1);
  const losses = neg(picked);
  if (reduction === "none") return losses;
  return reduction === "mean" ? mean(losses) : sum(losses);
}
