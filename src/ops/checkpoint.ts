// Activation checkpointing: the backward pass clones the nodes of a block, and differentiates the clones.
import { isFloat, isQuantized } from "../dtypes/layout.js";
import { apply, type Node, nextNodeId, type Op, subgraphSince } from "../graph/node.js";
import { backwardFrom } from "./autograd.js";
import { copyOp, type MapAttrs } from "./cast.js";
import { Clones } from "./clone.js";
import { stateOp } from "./leaves.js";
import { headOp } from "./scan.js";
import { asStrided } from "./strided.js";
import { alias, withGradient, withJointGradient } from "./views.js";

/** The values that `build` gives, with a gradient that recomputes them. */
export function recomputed(args: readonly Node[], build: () => readonly Node[]): Node[] {
  const firstId = nextNodeId();
  const values = build();
  const rearrangesOlder = (node: Node): boolean =>
    node.id < firstId || (node.op.rearranges === true && rearrangesOlder(node.inputs[0]));
  // A block that takes one slice of a long sequence must not copy all of it, or give all of it a gradient.
  const { inner, outer } = subgraphSince(firstId, values, (node) => isSmallPart(node) && rearrangesOlder(node));
  for (const node of inner) checkpointedNodes.add(node);
  // The CSE barrier is a copy, so weights skip it. Values computed from weights alone, seldom large, may be saved.
  const isWeight = (x: Node): boolean =>
    isQuantized(x.dtype) || (x.storage.is(stateOp) && isFloat(x.dtype) && !args.includes(x));
  const entryFor = (x: Node): Node => (x.is(headOp) ? x : isWeight(x) ? alias(x) : cseBarrier(x));

  return withJointGradient(values, outer, (seeds) => {
    const entries = outer.map(entryFor);
    const clones = new Clones(outer.map((x, i) => [x, entries[i]]));
    for (const node of inner) clones.add(node);
    const seeded = values.flatMap((value, i) => (seeds[i] ? [[clones.of(value), seeds[i]] as const] : []));
    return backwardFrom(seeded, entries);
  });
}

const checkpointedNodes = new WeakSet<Node>();

/** Whether the node is inside a checkpoint. The backward pass uses its clone, so the node itself gets no gradient. */
export function isRecomputed(node: Node): boolean {
  return checkpointedNodes.has(node);
}

const isSmallPart = ({ size, storage }: Node): boolean => 2 * size <= storage.size;

/** CSE would merge the recomputation with the forward pass. Nothing that depends on this copy equals an older node. */
const distinctCopyOp: Op<MapAttrs> = { ...copyOp, distinct: true };

/** Copies the lesser of a view and its storage. */
function cseBarrier(x: Node): Node {
  const copyOf = (source: Node): Node => apply(distinctCopyOp, [source], { dtype: x.dtype });
  return isSmallPart(x) ? copyOf(x) : withGradient(asStrided(copyOf(x.storage), x), [x], (g) => [g]);
}
