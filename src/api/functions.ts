// Ops that take several tensors on an equal footing, or have many options.
import { checkOptions } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import type { Node } from "../graph/node.js";
import * as assemble from "../ops/assemble.js";
import { where as choose } from "../ops/compare.js";
import { crossEntropy as entropy } from "../ops/softmax.js";
import { build, nodeOf, operandOf, type Tensor } from "./tensor.js";

function nodesOf(tensors: readonly Tensor[]): Node[] {
  if (!Array.isArray(tensors)) refuse("ARGUMENT", `needs an array of tensors, not ${describeValue(tensors)}`);
  return tensors.map((each) => nodeOf(each, "each part"));
}

/** `a` where the bool condition holds, and `b` elsewhere. */
export function where(condition: Tensor, a: Tensor | number, b: Tensor | number): Tensor {
  return build("where", () => choose(nodeOf(condition, "the condition"), operandOf(a), operandOf(b)));
}

/** Joins tensors along an axis that they have. */
export function concat(tensors: readonly Tensor[], axis = 0): Tensor {
  return build("concat", () => assemble.concat(nodesOf(tensors), axis));
}

/** Joins tensors of one shape along a new axis. */
export function stack(tensors: readonly Tensor[], axis = 0): Tensor {
  return build("stack", () => assemble.stack(nodesOf(tensors), axis));
}

export interface LossOptions {
  /** How the losses of all items are combined. The default is `"mean"`. */
  readonly reduction?: "mean" | "sum" | "none";
}

/** Classes lie on the logits' last axis. The target holds integer class indices, or a probability for each class. */
export function crossEntropy(logits: Tensor, target: Tensor, options: LossOptions = {}): Tensor {
  return build("crossEntropy", () => {
    const { reduction = "mean" } = checkOptions(options, ["reduction"]);
    return entropy(nodeOf(logits, "the logits"), nodeOf(target, "the target"), reduction);
  });
}
