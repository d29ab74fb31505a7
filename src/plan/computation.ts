// The planner's input: the outputs and state writes of one run, and the key under which its plan is cached.

import { Interner, operandKey, pushShape } from "../graph/key.js";
import { apply, type Node, type Op, storageNodes } from "../graph/node.js";
import { NodeMap } from "../graph/node-map.js";
import { literalOp, type Signature, stateOp } from "../ops/leaves.js";
import { checkLoops } from "../ops/scan.js";

/** The value that a state leaf must hold after the run. */
export interface StateWrite {
  readonly state: Node;
  readonly value: Node;
  /** The value may be built up in the state's own memory during the run, instead of being committed at its end. */
  readonly inPlace: boolean;
}

export interface Computation {
  readonly outputs: readonly Node[];
  readonly writes: readonly StateWrite[];
}

/** A computation with its plan cache key, and with its leaves numbered as slots. */
export interface KeyedGraph extends Computation {
  /** The structural key of the whole graph: computations with equal keys differ only in their leaves' data. */
  readonly key: string;
  /** Every node but views, in topological order. */
  readonly nodes: readonly Node[];
  /** What a run must bind, in slot order. */
  readonly leaves: readonly Node[];
  readonly slotOf: ReadonlyMap<Node, number>;
}

/** The new values that are committed atomically, at the end of the run. */
export function committedValues({ writes }: Computation): Set<Node> {
  return new Set(writes.filter((write) => !write.inPlace).map((write) => write.value));
}

export function rootsOf({ outputs, writes }: Computation): Node[] {
  return [...outputs, ...writes.flatMap(({ state, value }) => [state, value])];
}

type LeafSource = "host" | "state" | "frozen";

function sourceOf(leaf: Node): LeafSource {
  return leaf.is(stateOp) ? (leaf.attrs.frozen ? "frozen" : "state") : "host";
}

export interface SlotAttrs extends Signature {
  readonly index: number;
  readonly source: LeafSource;
}

/** A placeholder for a leaf, so that a cached plan keeps no user data alive. */
export const slotOp: Op<SlotAttrs> = { name: "slot", kind: "leaf", infer: (_, signature) => signature };

export function makeSlot(leaf: Node, index: number): Node<SlotAttrs> {
  return apply<SlotAttrs>(slotOp, [], { dtype: leaf.dtype, shape: leaf.shape, index, source: sourceOf(leaf) });
}

export function keyedGraph(computation: Computation): KeyedGraph {
  const leaves: Node[] = [];
  const slotOf = new Map<Node, number>();
  const slotsByIdentity = new Map<unknown, number>();
  const indexOf = new NodeMap<number>();
  // Layers repeat, so the key holds each distinct string once, followed by ids for the leaves and for the other nodes.
  const interner = new Interner();
  const leafKey: number[] = [];
  const nodeKey: number[] = [];

  // Leaves are numbered as they are first used, so the order in which they were made does not matter.
  const slotFor = (leaf: Node): number => {
    const identity = (leaf.is(literalOp) && leaf.attrs.identity) || leaf;
    let slot = slotsByIdentity.get(identity);
    if (slot === undefined) {
      slot = leaves.push(leaf) - 1;
      slotsByIdentity.set(identity, slot);
      leafKey.push(interner.intern(sourceOf(leaf)), interner.intern(leaf.dtype));
      pushShape(leafKey, leaf.shape);
    }
    slotOf.set(leaf, slot);
    return slot;
  };
  const addOperand = ({ storage }: Node): void => {
    nodeKey.push(indexOf.get(storage) ?? -1 - slotFor(storage));
  };

  const roots = rootsOf(computation);
  const nodes = storageNodes(roots);
  checkLoops(nodes, roots);
  let count = 0;
  for (const node of nodes) {
    if (node.op.kind === "leaf") continue;
    indexOf.set(node, count++);
    // A plan's errors and its profile name the ops that the user called.
    nodeKey.push(node.internKey(interner), interner.intern(node.userOp));
    node.inputs.forEach(addOperand);
  }
  roots.forEach(addOperand);
  const rootKey = [roots.map(operandKey).join(""), computation.writes.map((write) => write.inPlace)];
  return { ...computation, key: [...interner.strings, leafKey, nodeKey, ...rootKey].join("\n"), nodes, leaves, slotOf };
}
