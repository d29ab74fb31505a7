import { refuse } from "../base/errors.js";
import { isFloat, isQuantized } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";
import { apply, asGradient, nextNodeId, type Op, type OpCall, reachable } from "../graph/node.js";
import { accumulator, cast, copyOp } from "./cast.js";
import { isReal } from "./checks.js";
import type { MapAttrs } from "./elementwise.js";
import { add } from "./elementwise.js";
import { stateOp } from "./leaves.js";
import { sumTo } from "./reduce.js";
import { asStrided } from "./strided.js";
import { alias, stopGradientOp, withGradient } from "./views.js";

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

// Activation checkpointing: the backward pass builds a block's nodes a second time, and uses only those.

const checkpointedNodes = new WeakSet<Node>();

/** Gradients pass round such a node, so none can be asked for it. */
export function isRecomputed(node: Node): boolean {
  return checkpointedNodes.has(node);
}

/** The planner computes equal nodes once, which would undo all this. What comes of this copy equals nothing older. */
const distinctCopyOp: Op<MapAttrs> = { ...copyOp, distinct: true };

/** The same value in the same layout, since the block's views were worked out for that. */
function distinctCopy(x: Node): Node {
  return withGradient(asStrided(apply(distinctCopyOp, [x.storage], { dtype: x.dtype }), x), [x], (g) => [g]);
}

/** The nodes from `firstId` on that the roots need, oldest first, and the older ones and leaves that those use. */
function subgraphSince(firstId: number, roots: readonly Node[]): { inner: Node[]; outer: Node[] } {
  const isInner = (node: Node): boolean => node.id >= firstId && node.op.kind !== "leaf";
  const nodes = reachable(roots, (node) => (isInner(node) ? node.inputs : []));
  return { inner: nodes.filter(isInner), outer: nodes.filter((node) => !isInner(node)) };
}

/** Builds each node again from the twins of its inputs, and records the result as its twin. */
function cloneNodes(nodes: readonly Node[], twins: Map<Node, Node>): void {
  for (const node of nodes) twins.set(node, node.withInputs(node.inputs.map((input) => twins.get(input) ?? input)));
}

export function recomputed(args: readonly Node[], build: () => Node): Node {
  const firstId = nextNodeId();
  const value = build();
  const { inner, outer } = subgraphSince(firstId, [value]);
  for (const node of inner) checkpointedNodes.add(node);
  // Weights are too large to copy, and what is computed from weights alone is seldom large.
  const isWeight = (x: Node): boolean =>
    isQuantized(x.dtype) || (x.storage.is(stateOp) && isFloat(x.dtype) && !args.includes(x));

  return withGradient(value, outer, (g) => {
    const entries = outer.map((x) => (isWeight(x) ? alias(x) : distinctCopy(x)));
    const twins = new Map(outer.map((x, i) => [x, entries[i]]));
    cloneNodes(inner, twins);
    const firstGradient = nextNodeId();
    const gradients = backward(twins.get(value) as Node, g, entries);
    // A rule in closed form may have captured nodes of the first pass. Those must give way to their twins too.
    for (const x of outer) twins.delete(x);
    cloneNodes(
      subgraphSince(
        firstGradient,
        gradients.filter((gradient) => gradient !== undefined),
      ).inner,
      twins,
    );
    return gradients.map((gradient) => gradient && (twins.get(gradient) ?? gradient));
  });
}
