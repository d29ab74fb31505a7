// The gradient of a loop is a loop in the other direction. Its carries are the gradients of the forward carries, and the
// running sums for whatever the body captured. Its items are the gradients of the stacked outputs, and the residuals:
// the forward values that the body's VJPs read, which the forward loop is made to stack.
import { enclosingLoop, endOf, type Node, reachable } from "../graph/node.js";
import { Clones } from "./clone.js";
import { GradientSums, type Views, zerosFor } from "./gradient-sums.js";
import {
  attrsOf,
  type Carry,
  carriesOf,
  carryOf,
  closeLoop,
  finalOf,
  finalOp,
  headOp,
  inLoop,
  itemOf,
  itemOp,
  openLoop,
  stackedOf,
} from "./scan.js";
import { asStrided } from "./strided.js";
import { withGradient } from "./views.js";

/** The backward pass of a loop's body. */
export interface BodyPass {
  readonly views: Views;
  /** The nodes that need a gradient, in the whole graph. */
  readonly onPath: ReadonlySet<Node>;
  /** Those of the body. */
  readonly nodes: readonly Node[];
  run(sums: GradientSums): void;
}

/** Adds to `outer` the gradients of all that a loop reads, given those of its results. */
export function reverseLoop(end: Node, results: ReadonlyMap<Node, Node>, outer: GradientSums, body: BodyPass): void {
  const [forward] = end.inputs;
  const { length, reverse } = attrsOf(forward);
  const head = openLoop({ length, reverse: !reverse });

  const captured = new Map<Node, Node>();
  const sums = new GradientSums(body.views, (node) => {
    if (node.loop === forward) return undefined;
    captured.set(node, carryOf(head, outer.get(node) ?? zerosFor(node)));
    return captured.get(node);
  });

  const ofFinals = new Map([...results].flatMap(([result, g]) => (result.is(finalOp) ? [[result.inputs[1], g]] : [])));
  const carries = carriesOf(end).filter(({ carry }) => body.onPath.has(carry));
  const cotangents = carries.map(({ carry }) => carryOf(head, ofFinals.get(carry) ?? zerosFor(carry)));
  inLoop(head, () => {
    for (const [i, { next }] of carries.entries()) if (body.onPath.has(next)) sums.add(next, cotangents[i]);
    for (const [result, g] of results) if (!result.is(finalOp)) sums.add(result.inputs[1], itemOf(head, g));
    body.run(sums);
  });

  const items = body.nodes.filter((node) => node.is(itemOp) && body.onPath.has(node.inputs[1]) && sums.get(node));
  const updates: Carry[] = [
    ...carries.map(({ carry }, i) => ({ carry: cotangents[i], next: sums.get(carry) ?? zerosFor(carry) })),
    ...[...captured].map(([node, carry]) => ({ carry, next: sums.get(node) as Node })),
  ];
  const roots = [...updates.map(({ next }) => next), ...items.map((item) => sums.get(item) as Node)];
  const values = withResiduals(roots, forward, head);
  closeLoop(
    head,
    updates.map(({ carry }, i) => ({ carry, next: values[i] })),
  );

  for (const [node, carry] of captured) outer.set(node, finalOf(carry));
  for (const [i, item] of items.entries()) outer.add(item.inputs[1], stackedOf(head, values[updates.length + i]));
  for (const [i, { carry }] of carries.entries()) {
    if (body.onPath.has(carry.inputs[1])) outer.add(carry.inputs[1], finalOf(cotangents[i]));
  }
}

const depthOf = (loop: Node | undefined): number => (loop ? 1 + depthOf(enclosingLoop(loop)) : 0);

/** Rebuilds the values that the VJPs made, so that they read each forward value as an item of the reverse loop. */
function withResiduals(roots: readonly Node[], forward: Node, head: Node): Node[] {
  const depth = depthOf(forward);
  const isOld = (node: Node): boolean => (node.op.loopRole === "result" ? node.inputs[0] : node).id < head.id;
  // A VJP may have captured a node of the loop that `forward` was cloned from, so any finished loop at its depth counts.
  const isForward = ({ storage, loop }: Node): boolean =>
    loop !== undefined && isOld(storage) && endOf(loop) !== undefined && depthOf(loop) === depth;

  const nodes = reachable(roots, (node) => (isForward(node) || isOld(node) ? [] : node.inputs));
  const elementsRead = new Map<Node, number>();
  for (const { storage, size } of nodes.filter(isForward))
    elementsRead.set(storage, (elementsRead.get(storage) ?? 0) + size);

  const saved = (node: Node): Node => itemOf(head, stackedOf(node.loop as Node, node));
  const residual = (node: Node): Node => {
    const { storage } = node;
    if (node.is(headOp)) return head;
    // Stacking all of a large carry for the sake of one slice would take quadratic memory.
    const isSparse = 2 * (elementsRead.get(storage) as number) <= storage.size && !storage.is(itemOp);
    if (storage === node || isSparse || storage.loop !== node.loop) return saved(node);
    // The views of a storage share its stack. A second derivative must still pass through each view's own VJP.
    return withGradient(asStrided(saved(storage), node), [saved(node)], (g) => [g]);
  };

  const clones = new Clones();
  for (const node of nodes) {
    if (isForward(node)) clones.set(node, residual(node));
    else if (!isOld(node)) clones.addIfAffected(node);
  }
  return roots.map(clones.of);
}
