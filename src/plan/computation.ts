import { Interner, operandKey, pushShape } from "../graph/key.js";
import type { Node } from "../graph/node.js";
import { storageNodes } from "../graph/node.js";
import { literalOp, stateOp } from "../ops/leaves.js";

/** The value that a piece of state is to hold after a run. */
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

/** A computation, with what it takes to find a plan for it and to run that. */
export interface KeyedGraph extends Computation {
  /** Spells out the whole structure: computations with equal keys differ only in what their leaves hold. */
  readonly key: string;
  /** All that own memory, oldest first. */
  readonly nodes: readonly Node[];
  /** What a run must supply, in this order. */
  readonly leaves: readonly Node[];
  readonly slotOf: ReadonlyMap<Node, number>;
}

/** The values that must reach their state all together or not at all. */
export function committedValues({ writes }: Computation): Set<Node> {
  return new Set(writes.filter((write) => !write.inPlace).map((write) => write.value));
}

export function rootsOf({ outputs, writes }: Computation): Node[] {
  return [...outputs, ...writes.flatMap(({ state, value }) => [state, value])];
}

export type LeafSource = "host" | "state" | "frozen";

export function sourceOf(leaf: Node): LeafSource {
  return leaf.is(stateOp) ? (leaf.attrs.frozen ? "frozen" : "state") : "host";
}

export function keyedGraph(computation: Computation): KeyedGraph {
  const leaves: Node[] = [];
  const slotOf = new Map<Node, number>();
  const slotsByIdentity = new Map<unknown, number>();
  const numbers = new Map<Node, number>();
  // Layers repeat, so the key has each distinct text once, and then numbers for the leaves and for the other nodes.
  const words = new Interner();
  const head: number[] = [];
  const body: number[] = [];

  // Leaves are numbered as they are first used, so the order in which they were made does not matter.
  const slotFor = (leaf: Node): number => {
    const identity = (leaf.is(literalOp) && leaf.attrs.identity) || leaf;
    let slot = slotsByIdentity.get(identity);
    if (slot === undefined) {
      slot = leaves.push(leaf) - 1;
      slotsByIdentity.set(identity, slot);
      head.push(words.intern(sourceOf(leaf)), words.intern(leaf.dtype));
      pushShape(head, leaf.shape);
    }
    slotOf.set(leaf, slot);
    return slot;
  };
  const addOperand = ({ storage }: Node): void => {
    body.push(numbers.get(storage) ?? -1 - slotFor(storage));
  };

  const roots = rootsOf(computation);
  const nodes = storageNodes(roots);
  for (const node of nodes) {
    if (node.op.kind === "leaf") continue;
    numbers.set(node, numbers.size);
    // A plan's errors and its profile name the ops that the user called.
    body.push(words.intern(node.structuralKey), words.intern(node.userOp));
    node.inputs.forEach(addOperand);
  }
  roots.forEach(addOperand);
  const ends = [roots.map(operandKey).join(""), computation.writes.map((write) => write.inPlace)];
  return { ...computation, key: [...words.texts, head, body, ...ends].join("\n"), nodes, leaves, slotOf };
}
