import { refuse } from "../base/errors.js";
import type { Node } from "../graph/node.js";
import { asGradient, type OpCall, reachable } from "../graph/node.js";
import { alias, stopGradientOp } from "./aliases.js";
import { add } from "./arithmetic.js";
import { cast } from "./cast.js";
import { isReal } from "./checks.js";
import { accumulator } from "./promotion.js";
import { sumTo } from "./reduce.js";

const gradientName = (op: string): string => (op.startsWith("gradient of ") ? op : `gradient of ${op}`);

/** The nodes through which `output` depends on the targets, oldest first. */
function pathsBetween(targets: readonly Node[], output: Node): Set<Node> {
  // Nothing older than every target can depend on one.
  const oldest = targets.reduce((id, target) => Math.min(id, target.id), Number.POSITIVE_INFINITY);
  const wanted = new Set(targets);
  const onPath = new Set<Node>();
  for (const node of reachable([output], (node) => (node.id > oldest ? node.inputs : []))) {
    const depends = !node.is(stopGradientOp) && node.inputs.some((input) => onPath.has(input));
    if (isReal(node.dtype) && (depends || wanted.has(node))) onPath.add(node);
  }
  return onPath;
}

/**
 * Reverse-mode differentiation: the gradient of `sum(output * seed)` for each target, as more graph. Gradients are
 * f32 or f64, whatever the values' dtypes. Undefined means zero.
 */
export function backward(output: Node, seed: Node, targets: readonly Node[]): (Node | undefined)[] {
  const onPath = pathsBetween(targets, output);
  const gradients = new Map<Node, Node>([[output, seed]]);
  const calls = new Map<OpCall | undefined, OpCall>();

  const accumulate = (node: Node, gradient: Node): void => {
    const fitted = sumTo(cast(gradient, accumulator(node.dtype)), node.shape);
    const earlier = gradients.get(node);
    gradients.set(node, earlier === undefined ? fitted : add(earlier, fitted));
  };

  for (const node of [...onPath].reverse()) {
    const g = gradients.get(node);
    if (g === undefined || !node.inputs.some((input) => onPath.has(input))) continue;
    const rule = node.op.gradient;
    if (rule === undefined) {
      refuse("GRADIENT", `the op "${node.op.name}" has no gradient; give it one, or put stopGradient after it`);
    }
    const call = calls.get(node.call) ?? { name: gradientName(node.call?.name ?? node.userOp), isGradient: true };
    calls.set(node.call, call);
    asGradient(gradientName(node.userOp), call, () => {
      for (const [i, gradient] of rule(g, node).entries()) {
        if (gradient !== undefined && onPath.has(node.inputs[i])) accumulate(node.inputs[i], gradient);
      }
    });
  }
  return targets.map((target) => gradients.get(target));
}

/** The gradient rule of a fused op, from a composition that gives the same value. */
export function gradientThrough(
  g: Node,
  inputs: readonly Node[],
  compose: (inputs: readonly Node[]) => Node,
): (Node | undefined)[] {
  const separate = inputs.map((input) => alias(input));
  return backward(compose(separate), g, separate);
}
