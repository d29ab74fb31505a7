import { isQuantized } from "../dtypes/layout.js";
import { Interner } from "../graph/key.js";
import { isDense, sameLayout } from "../graph/layout.js";
import { apply, asOp, Node, nextNodeId, type Op, storageNodes } from "../graph/node.js";
import { copy } from "../ops/cast.js";
import { blank, constantOp, type Signature } from "../ops/leaves.js";
import {
  type Computation,
  type KeyedGraph,
  type LeafSource,
  rootsOf,
  type StateWrite,
  sourceOf,
} from "./computation.js";
import type { Placement } from "./placement.js";
import type { Capabilities } from "./step.js";

export interface SlotAttrs extends Signature {
  readonly index: number;
  readonly source: LeafSource;
}

/** Stands for a leaf in a plan, which must keep no user's data alive. */
export const slotOp: Op<SlotAttrs> = { name: "slot", kind: "leaf", infer: (_, signature) => signature };

const layoutOp: Op<undefined> = { name: "layout", kind: "view", infer: ([x]) => x };

/** A graph that is ready to plan. Its outputs are dense, and each written value is a node with memory of its own. */
export interface SimplifiedGraph extends Computation {
  readonly slots: readonly Node<SlotAttrs>[];
  /** All that own memory, oldest first. */
  readonly nodes: readonly Node[];
}

/** The layout of `operand`, over another node's memory. */
export function rebase(operand: Node, storage: Node): Node {
  if (sameLayout(operand, storage)) return storage;
  const { shape, strides, offset } = operand;
  return new Node(layoutOp, [storage], undefined, { dtype: storage.dtype, shape, strides, offset });
}

/** A node that owns memory, and holds this value in order. */
function inOwnMemory(value: Node): Node {
  return value.isWhole ? value.storage : copy(value);
}

/** Builds the graph again, in order. `replace` gets each node that owns memory, with its inputs already replaced. */
export function rebuild(
  computation: Computation,
  replace: (node: Node, original: Node) => Node,
  nodes: readonly Node[] = storageNodes(rootsOf(computation)),
): Computation {
  const replaced = new Map<Node, Node>();
  const operand = (node: Node): Node => rebase(node, replaced.get(node.storage) as Node);
  for (const node of nodes) {
    const twin = node.op.kind === "leaf" ? node : node.withInputs(node.inputs.map(operand));
    replaced.set(
      node,
      asOp(node.userOp, () => inOwnMemory(replace(twin, node))),
    );
  }
  return {
    outputs: computation.outputs.map(operand),
    writes: computation.writes.map(({ state, value, inPlace }) => ({
      state: operand(state),
      value: operand(value),
      inPlace,
    })),
  };
}

/** The updates that lead from a state's old value to its new one; none, unless nothing else lies between the two. */
export function updateChain({ state, value, inPlace }: StateWrite): Node[] {
  const chain: Node[] = [];
  for (let node = value; inPlace && node.isWhole; node = node.storage.inputs[0]) {
    if (node.storage === state.storage) return chain;
    if (!node.storage.op.updates) break;
    chain.push(node.storage);
  }
  return [];
}

/** Copies what would otherwise be read from state that the run changes, or has no memory of its own to be placed. */
function separateResults({ outputs, writes }: Computation): Computation {
  const chains = writes.map(updateChain);
  const inState = new Set(chains.flat());
  const claimed = new Set<Node>();
  const own = (write: StateWrite, i: number): Node => {
    const { storage, isWhole } = write.value;
    // Only an op that cannot fail can wait for the commit.
    const canWait = storage.op.infallible || (storage.op.kind === "map" && !storage.op.updates);
    const canWrite = write.inPlace ? storage.op.kind !== "leaf" : canWait;
    const isFree = isWhole && !storage.is(constantOp) && !claimed.has(storage) && !inState.has(storage);
    if (chains[i].length === 0 && !(canWrite && isFree)) return copy(write.value);
    claimed.add(storage);
    return storage;
  };
  const readable = (output: Node): boolean =>
    isDense(output) &&
    output.storage.op.kind !== "leaf" &&
    !inState.has(output.storage) &&
    (output.isWhole || !isQuantized(output.dtype));
  return {
    outputs: outputs.map((output) => (readable(output) ? output : copy(output))),
    writes: writes.map((write, i) => ({ ...write, value: own(write, i) })),
  };
}

/** Puts slots for leaves, lets the backend choose its own nodes, and computes each distinct value once. */
export function simplify(recipe: KeyedGraph, backend: Capabilities, placement?: Placement): SimplifiedGraph {
  const slots = recipe.leaves.map((leaf, index) =>
    apply<SlotAttrs>(slotOp, [], { dtype: leaf.dtype, shape: leaf.shape, index, source: sourceOf(leaf) }),
  );
  const firstCopy = nextNodeId();
  // Values are read through outputs of their own, so that lowering sees those copies too.
  const outputs = recipe.outputs.map((output) => (isQuantized(output.dtype) ? copy(output, "f32") : output));
  const nodes = [...recipe.nodes, ...outputs.filter((output) => output.id >= firstCopy)];

  const duplicates = new Duplicates();
  const first = (node: Node): Node => placement?.record(duplicates.first(node)) ?? duplicates.first(node);
  /** Nodes from `firstId` on are yet to be merged. They are what one node was lowered to, so they are few. */
  const merged = (node: Node, firstId: number): Node => {
    if (node.id < firstId) return node;
    if (node.inputs.every(({ storage }) => storage.id < firstId)) return first(node);
    const inputs = node.inputs.map((input) => rebase(input, merged(input.storage, firstId)));
    return first(node.withInputs(inputs));
  };
  const lower = (node: Node, original: Node): Node => {
    if (node.op.kind === "leaf") return slots[recipe.slotOf.get(node) as number];
    if (node.size === 0) return merged(blank(node.dtype, node.shape), node.id);
    return merged(inOwnMemory(placement?.offload(node, original) ?? backend.lower(node)), node.id);
  };
  const graph = separateResults(rebuild({ outputs, writes: recipe.writes }, lower, nodes));
  return { ...graph, slots, nodes: storageNodes(rootsOf(graph)) };
}

const HASH_FACTOR = 0x9e3779b1;

const mix = (hash: number, { storage }: Node): number => (Math.imul(hash, HASH_FACTOR) >>> 2) ^ storage.id;

function sameValue(a: Node, b: Node): boolean {
  return a.structuralKey === b.structuralKey && a.inputs.every(({ storage }, i) => storage === b.inputs[i].storage);
}

/** Finds nodes that compute the same value from the same memory. */
export class Duplicates {
  readonly #forms = new Interner();
  readonly #byHash = new Map<number, Node[]>();

  /** The first node that it was given with this one's value. */
  first(node: Node): Node {
    if (node.op.distinct) return node;
    const hash = node.inputs.reduce(mix, this.#forms.intern(node.structuralKey));
    const candidates = this.#byHash.get(hash);
    const known = candidates?.find((other) => sameValue(node, other));
    if (known === undefined) this.#byHash.set(hash, candidates ? [...candidates, node] : [node]);
    return known ?? node;
  }
}
