// Cross-entropy, over classes and binary. Both take logits, and have a closed-form VJP that makes one pass over them.
import { checkChoice, checkFinite, checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { broadcastsTo, formatShape, sameShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { sigmoid, softplus } from "./activations.js";
import { accumulator, cast } from "./cast.js";
import { checkRank, checkReal, isReal } from "./checks.js";
import { abs, add, div, eq, exp, log, log1p, maximum, mul, ne, neg, sub, where } from "./elementwise.js";
import { asIndices, boundsChecked, gather } from "./indexing.js";
import { constant } from "./leaves.js";
import { indicesAlong } from "./rearrange.js";
import { mean, sum } from "./reduce.js";
import { logSoftmax, stabilizingShift } from "./softmax.js";
import { expand, reshape, squeeze, unsqueeze, withGradient } from "./views.js";

export type Reduction = "mean" | "sum" | "none";

function reduced(losses: Node, reduction: Reduction): Node {
  if (checkChoice("reduction", reduction, ["mean", "sum", "none"]) === "none") return losses;
  return reduction === "mean" ? mean(losses) : sum(losses);
}

const weighted = (x: Node, weight: Node | undefined): Node => (weight ? mul(x, weight) : x);

export interface ClassSettings {
  /** One for each class. */
  readonly weight?: Node;
  readonly ignoreIndex?: number;
  readonly labelSmoothing?: number;
}

const DEFAULT_IGNORE_INDEX = -100;

/** Classes are on the last axis. The target holds class indices, or a probability for each class. */
export function crossEntropy(logits: Node, target: Node, reduction: Reduction, settings: ClassSettings = {}): Node {
  const { ignoreIndex = DEFAULT_IGNORE_INDEX, labelSmoothing = 0 } = settings;
  checkInteger("ignoreIndex", ignoreIndex, 1 - 2 ** 31, 2 ** 31 - 2);
  checkFinite("labelSmoothing", labelSmoothing, 0, 1);
  checkClassShapes(logits, target, settings.weight);
  const x = cast(logits, accumulator(logits.dtype));
  const weight = settings.weight && cast(settings.weight, x.dtype);
  if (isReal(target.dtype)) {
    if (ignoreIndex >= 0) refuse("ARGUMENT", "ignoreIndex needs a target of class indices, not of probabilities");
    return reduced(lossesOfProbabilities(x, target, weight, labelSmoothing), reduction);
  }

  const given = unsqueeze(asIndices("the target", target), -1);
  const isCounted = ne(given, ignoreIndex);
  const labels = where(isCounted, given, 0);
  const labelWeight = weight && reshape(gather(weight, 0, reshape(labels, [labels.size])), labels.shape);
  const all = lossesOfLabels(x, labels, smoothedTarget(x, labelWeight, weight, labelSmoothing));
  const losses = squeeze(where(isCounted, all, 0), -1);
  if (reduction !== "mean") return reduced(losses, reduction);
  return div(sum(losses), sum(labelWeight ? where(isCounted, labelWeight, 0) : isCounted));
}

function checkClassShapes(logits: Node, target: Node, weight: Node | undefined): void {
  checkReal("the logits", logits);
  checkRank("the logits", logits, 1);
  const needs = `logits of shape ${formatShape(logits.shape)} need`;
  const isSoftTarget = isReal(target.dtype);
  const expected = isSoftTarget ? logits.shape : logits.shape.slice(0, -1);
  if (!sameShape(target.shape, expected)) {
    const shapes = `${needs} a ${target.dtype} target of shape ${formatShape(expected)}, not ${formatShape(target.shape)}`;
    const hint = isSoftTarget
      ? "class indices must be integers, such as an Int32Array"
      : "classes lie on the last axis";
    refuse("SHAPE", `${shapes}; ${hint}`);
  }
  const classes = logits.shape.slice(-1);
  if (weight !== undefined && !sameShape(weight.shape, classes)) {
    refuse(
      "SHAPE",
      `${needs} a weight for each class, shape ${formatShape(classes)}, not ${formatShape(weight.shape)}`,
    );
  }
}

function lossesOfProbabilities(x: Node, target: Node, weight: Node | undefined, smoothing: number): Node {
  const uniform = smoothing / x.shape[x.rank - 1];
  const smoothed = smoothing === 0 ? target : add(mul(cast(target, accumulator(target.dtype)), 1 - smoothing), uniform);
  const shares = weighted(smoothed, weight);
  const logs = logSoftmax(x, -1);
  // A masked class (-Infinity) with zero probability must add 0, and not NaN.
  return neg(sum(mul(shares, where(eq(logs, Number.NEGATIVE_INFINITY), where(eq(shares, 0), 0, logs), logs)), -1));
}

/** A weighted target distribution: `onLabel` at each item's label (by default 1), plus `onAll` at every class. */
interface TargetShares {
  readonly onLabel?: Node;
  readonly onAll?: Node;
}

function smoothedTarget(
  x: Node,
  labelWeight: Node | undefined,
  weight: Node | undefined,
  smoothing: number,
): TargetShares {
  if (smoothing === 0) return { onLabel: labelWeight };
  const classes = x.shape[x.rank - 1];
  return {
    onLabel: weighted(constant(1 - smoothing, x.dtype), labelWeight),
    onAll: weighted(expand(constant(smoothing / classes, x.dtype), [classes]), weight),
  };
}

/** The log-probabilities are never stored. The labels and the losses have a last axis of size 1. */
function lossesOfLabels(x: Node, labels: Node, { onLabel, onAll }: TargetShares): Node {
  const shift = stabilizingShift(x, -1);
  const logTotal = log(sum(exp(sub(x, shift)), -1, true));
  const logProbability = (logits: Node): Node => sub(sub(logits, shift), logTotal);
  const ofLabel = logProbability(gather(x, -1, labels));
  const own = weighted(ofLabel, onLabel);
  const losses = neg(onAll ? add(own, sum(mul(logProbability(x), onAll), -1, true)) : own);

  const unit = constant(1, x.dtype);
  return withGradient(losses, [x, onLabel ?? unit, onAll ?? unit], (g) => {
    // A program may ask for the gradient alone, which must not pass over a bad label.
    const checked = boundsChecked(labels, x.shape[x.rank - 1]);
    // Spelt apart from the forward pass, whose shifted logits CSE would otherwise store.
    const logs = sub(add(x, neg(shift)), logTotal);
    const atLabel = weighted(g, onLabel);
    const total = onAll ? add(atLabel, mul(g, sum(onAll))) : atLabel;
    const isLabel = eq(indicesAlong(x.shape, x.rank - 1), checked);
    const sharp = sub(mul(exp(logs), total), where(isLabel, atLabel, 0));
    return [onAll ? sub(sharp, mul(onAll, g)) : sharp, neg(mul(g, ofLabel)), neg(mul(g, logs))];
  });
}

export interface BinarySettings {
  /** Multiplies each element's loss. */
  readonly weight?: Node;
  /** Multiplies the loss of the positive class. */
  readonly posWeight?: Node;
}

/** The target is the probability of the positive class. */
export function binaryCrossEntropy(logits: Node, target: Node, reduction: Reduction, settings: BinarySettings): Node {
  checkReal("the logits", logits);
  const given = `logits of shape ${formatShape(logits.shape)}`;
  if (!sameShape(target.shape, logits.shape)) {
    refuse("SHAPE", `${given} need a target of the same shape, not ${formatShape(target.shape)}`);
  }
  for (const name of ["weight", "posWeight"] as const) {
    const shape = settings[name]?.shape ?? [];
    if (shape.length > logits.rank || !broadcastsTo(shape, logits.shape)) {
      refuse("SHAPE", `a ${name} of shape ${formatShape(shape)} does not broadcast to ${given}`);
    }
  }
  const dtype = accumulator(logits.dtype, target.dtype);
  const [x, y] = [cast(logits, dtype), cast(target, dtype)];
  const [positive, negative] = [weighted(y, settings.posWeight), sub(1, y)];
  // softplus(x) and softplus(-x) share this term.
  const tail = log1p(exp(neg(abs(x))));
  const value = add(mul(negative, add(maximum(x, 0), tail)), mul(positive, add(maximum(neg(x), 0), tail)));
  const losses = withGradient(value, [x, positive, negative], (g) => [
    mul(g, sub(mul(add(positive, negative), sigmoid(x)), positive)),
    mul(g, softplus(neg(x))),
    mul(g, softplus(x)),
  ]);
  return reduced(weighted(losses, settings.weight), reduction);
}
