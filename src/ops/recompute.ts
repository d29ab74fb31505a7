// Activation checkpointing: the backward pass builds a block's nodes a second time, and uses only those.
import { isFloat, isQuantized } from "../dtypes/layout.js";
import { apply, type Node, nextNodeId, type Op, reachable } from "../graph/node.js";
import { alias, withGradient } from "./aliases.js";
import { backward } from "./backward.js";
import { copyOp } from "./cast.js";
import { stateOp } from "./leaves.js";
import type { MapAttrs } from "./map.js";
import { readWindow } from "./windows.js";

const insideBlocks = new WeakSet<Node>();

/** Gradients pass round such a node, so none can be asked for it. */
export function isRecomputed(node: Node): boolean {
  return insideBlocks.has(node);
}

/** The planner computes equal nodes once, which would undo all this. What comes of this copy equals nothing older. */
const distinctCopyOp: Op<MapAttrs> = { ...copyOp, distinct: true };

/** The same value in the same layout, since the block's views were worked out for that. */
function disguised(x: Node): Node {
  return withGradient(readWindow(apply(distinctCopyOp, [x.storage], { dtype: x.dtype }), x), [x], (g) => [g]);
}

/** The nodes from `firstId` on that the roots need, oldest first, and the older ones and leaves that those use. */
function since(firstId: number, roots: readonly Node[]): { inner: Node[]; outer: Node[] } {
  const isInner = (node: Node): boolean => node.id >= firstId && node.op.kind !== "leaf";
  const nodes = reachable(roots, (node) => (isInner(node) ? node.inputs : []));
  return { inner: nodes.filter(isInner), outer: nodes.filter((node) => !isInner(node)) };
}

/** Builds each node again from the twins of its inputs, and records the result as its twin. */
function repeatNodes(nodes: readonly Node[], twins: Map<Node, Node>): void {
  for (const node of nodes) twins.set(node, node.withInputs(node.inputs.map((input) => twins.get(input) ?? input)));
}

export function recomputed(args: readonly Node[], build: () => Node): Node {
  const firstId = nextNodeId();
  const value = build();
  const { inner, outer } = since(firstId, [value]);
  for (const node of inner) insideBlocks.add(node);
  // Weights are too large to copy, and what is computed from weights alone is seldom large.
  const isWeight = (x: Node): boolean =>
    isQuantized(x.dtype) || (x.storage.is(stateOp) && isFloat(x.dtype) && !args.includes(x));

  return withGradient(value, outer, (g) => {
    const entries = outer.map((x) => (isWeight(x) ? alias(x) : disguised(x)));
    const twins = new Map(outer.map((x, i) => [x, entries[i]]));
    repeatNodes(inner, twins);
    const firstGradient = nextNodeId();
    const gradients = backward(twins.get(value) as Node, g, entries);
    // A rule in closed form may have captured nodes of the first pass. Those must give way to their twins too.
    for (const x of outer) twins.delete(x);
    repeatNodes(
      since(
        firstGradient,
        gradients.filter((gradient) => gradient !== undefined),
      ).inner,
      twins,
    );
    return gradients.map((gradient) => gradient && (twins.get(gradient) ?? gradient));
  });
}
