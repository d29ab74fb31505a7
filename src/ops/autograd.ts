// Reverse-mode automatic differentiation, and activation checkpointing. The backward pass applies each op's VJP (its
// `gradient`) from the newest node to the oldest, and its results are ordinary nodes, so it can be differentiated
// again.
import { refuse } from "../base/errors.js";
import { isFloat, isQuantized } from "../dtypes/layout.js";
import { apply, asGradient, type Node, nextNodeId, type Op, type OpCall, reachable } from "../graph/node.js";
import { accumulator, cast, copyOp, type MapAttrs } from "./cast.js";
import { isReal } from "./checks.js";
import { stateOp } from "./leaves.js";
import { sumTo } from "./reduce.js";
import { addSparse, asStrided } from "./strided.js";
import { alias, stopGradientOp, withGradient } from "./views.js";

/**
 * The gradient of `sum(output * seed)` for each target. Gradients are f32 or f64, whatever the values' dtypes.
 * Undefined means zero.
 */
export function backward(output: Node, seed: Node, targets: readonly Node[]): (Node | undefined)[] {
  const onPath = pathsBetween(targets, output);
  const gradients = new Map<Node, Node>([[output, seed]]);
  const calls = new Map<OpCall | undefined, OpCall>();

  const accumulate = (node: Node, gradient: Node): void => {
    const reduced = sumTo(cast(gradient, accumulator(node.dtype)), node.shape);
    const earlier = gradients.get(node);
    gradients.set(node, earlier === undefined ? reduced : addSparse(earlier, reduced));
  };

  for (const node of [...onPath].reverse()) {
    const g = gradients.get(node);
    if (g === undefined || !node.inputs.some((input) => onPath.has(input))) continue;
    const vjp = node.op.gradient;
    if (vjp === undefined) {
      refuse("GRADIENT", `the op "${node.op.name}" has no gradient; give it one, or put stopGradient after it`);
    }
    const call = calls.get(node.call) ?? { name: gradientName(node.call?.name ?? node.userOp), isGradient: true };
    calls.set(node.call, call);
    asGradient(gradientName(node.userOp), call, () => {
      for (const [i, gradient] of vjp(g, node).entries()) {
        if (gradient !== undefined && onPath.has(node.inputs[i])) accumulate(node.inputs[i], gradient);
      }
    });
  }
  return targets.map((target) => gradients.get(target));
}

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

const gradientName = (op: string): string => (op.startsWith("gradient of ") ? op : `gradient of ${op}`);

/** The VJP of a fused op, by differentiating a composition that gives the same value. */
export function gradientThrough(
  g: Node,
  inputs: readonly Node[],
  compose: (inputs: readonly Node[]) => Node,
): (Node | undefined)[] {
  const aliases = inputs.map((input) => alias(input));
  return backward(compose(aliases), g, aliases);
}

/** Activation checkpointing: the backward pass clones the nodes that `build` made, and differentiates the clones. */
export function recomputed(args: readonly Node[], build: () => Node): Node {
  const firstId = nextNodeId();
  const value = build();
  const { inner, outer } = subgraphSince(firstId, [value]);
  for (const node of inner) checkpointedNodes.add(node);
  // The CSE barrier is a copy, so weights skip it. Values computed from weights alone, seldom large, may be saved.
  const isWeight = (x: Node): boolean =>
    isQuantized(x.dtype) || (x.storage.is(stateOp) && isFloat(x.dtype) && !args.includes(x));

  return withGradient(value, outer, (g) => {
    const entries = outer.map((x) => (isWeight(x) ? alias(x) : cseBarrier(x)));
    const clones = new Map(outer.map((x, i) => [x, entries[i]]));
    cloneNodes(inner, clones);
    const firstGradient = nextNodeId();
    const gradients = backward(clones.get(value) as Node, g, entries);
    // A custom VJP may have captured nodes of the forward pass, which must be replaced by their clones too.
    for (const x of outer) clones.delete(x);
    const roots = gradients.filter((gradient) => gradient !== undefined);
    cloneNodes(subgraphSince(firstGradient, roots).inner, clones);
    return gradients.map((gradient) => gradient && (clones.get(gradient) ?? gradient));
  });
}

const checkpointedNodes = new WeakSet<Node>();

/** Whether the node is inside a checkpoint. The backward pass uses its clone, so the node itself gets no gradient. */
export function isRecomputed(node: Node): boolean {
  return checkpointedNodes.has(node);
}

/** CSE would merge the recomputation with the forward pass. Nothing that depends on this copy equals an older node. */
const distinctCopyOp: Op<MapAttrs> = { ...copyOp, distinct: true };

/** A CSE barrier. It keeps the layout of `x`, since the block's views were computed for that layout. */
function cseBarrier(x: Node): Node {
  return withGradient(asStrided(apply(distinctCopyOp, [x.storage], { dtype: x.dtype }), x), [x], (g) => [g]);
}

/** `inner` has the nodes from `firstId` on that the roots need, oldest first. `outer` has their other inputs. */
function subgraphSince(firstId: number, roots: readonly Node[]): { inner: Node[]; outer: Node[] } {
  const isInner = (node: Node): boolean => node.id >= firstId && node.op.kind !== "leaf";
  const nodes = reachable(roots, (node) => (isInner(node) ? node.inputs : []));
  return { inner: nodes.filter(isInner), outer: nodes.filter((node) => !isInner(node)) };
}

/** Rebuilds each node on the clones of its inputs, and records the result as its clone. */
function cloneNodes(nodes: readonly Node[], clones: Map<Node, Node>): void {
  for (const node of nodes) clones.set(node, node.withInputs(node.inputs.map((input) => clones.get(input) ?? input)));
}
