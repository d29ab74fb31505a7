// The planner's first pass. In one walk over the graph it replaces leaves with slots, lets the backend lower each node,
// and eliminates common subexpressions (CSE).
import { isQuantized } from "../dtypes/layout.js";
import { Interner } from "../graph/key.js";
import { isDense, type Layout, sameLayout } from "../graph/layout.js";
import { asOp, Node, nextNodeId, type Op, storageNodes } from "../graph/node.js";
import { copy } from "../ops/cast.js";
import { constantOp, empty } from "../ops/leaves.js";
import {
  type Computation,
  type KeyedGraph,
  makeSlot,
  rootsOf,
  type SlotAttrs,
  type StateWrite,
} from "./computation.js";
import type { Placement } from "./placement.js";
import type { Capabilities } from "./step.js";

const layoutOp: Op<undefined> = { name: "layout", kind: "view", infer: ([x]) => x };

/** A graph that is ready to plan. Its outputs are dense, and each written value is a node with memory of its own. */
export interface SimplifiedGraph extends Computation {
  readonly slots: readonly Node<SlotAttrs>[];
  /** Every node but views, in topological order. */
  readonly nodes: readonly Node[];
}

/** With a `placement`, the nodes that it offloads are lowered for the accelerator instead of `backend`. */
export function simplify(keyed: KeyedGraph, backend: Capabilities, placement?: Placement): SimplifiedGraph {
  const slots = keyed.leaves.map(makeSlot);
  const firstCopy = nextNodeId();
  // Quantised outputs are dequantised here, so that lowering sees those copies too.
  const outputs = keyed.outputs.map((output) => (isQuantized(output.dtype) ? copy(output, "f32") : output));
  const nodes = [...keyed.nodes, ...outputs.filter((output) => output.id >= firstCopy)];

  const cse = new CseTable();
  const canonical = (node: Node): Node => placement?.record(cse.canonical(node)) ?? cse.canonical(node);
  /** Applies CSE to the few nodes that one node was lowered to, which have ids from `firstId` on. */
  const deduplicate = (node: Node, firstId: number): Node => {
    if (node.id < firstId) return node;
    if (node.inputs.every(({ storage }) => storage.id < firstId)) return canonical(node);
    const inputs = node.inputs.map((input) => rebase(input, deduplicate(input.storage, firstId)));
    return canonical(node.withInputs(inputs));
  };
  const lower = (node: Node, original: Node): Node => {
    if (node.op.kind === "leaf") return slots[keyed.slotOf.get(node) as number];
    if (node.size === 0) return deduplicate(empty(node.dtype, node.shape), node.id);
    return deduplicate(materialize(placement?.offload(node, original) ?? backend.lower(node)), node.id);
  };
  const graph = isolateResults(rebuild({ outputs, writes: keyed.writes }, lower, nodes));
  placement?.close();
  return { ...graph, slots, nodes: storageNodes(rootsOf(graph)) };
}

/** A view of `storage` with the layout of `operand`. */
export function rebase(operand: Layout, storage: Node): Node {
  if (sameLayout(operand, storage)) return storage;
  const { shape, strides, offset } = operand;
  return new Node(layoutOp, [storage], undefined, { dtype: storage.dtype, shape, strides, offset });
}

/** A dense node with this value that is not a view: its storage if possible, or else a copy. */
function materialize(value: Node): Node {
  return value.isWhole ? value.storage : copy(value);
}

/** Rewrites a graph in topological order. `replace` gets each node but views, with its inputs already replaced. */
export function rebuild(
  computation: Computation,
  replace: (node: Node, original: Node) => Node,
  nodes: readonly Node[] = storageNodes(rootsOf(computation)),
): Computation {
  const replaced = new Map<Node, Node>();
  const operand = (node: Node): Node => rebase(node, replaced.get(node.storage) as Node);
  for (const node of nodes) {
    const clone = node.op.kind === "leaf" ? node : node.withInputs(node.inputs.map(operand));
    const replacement = asOp(node.userOp, () => materialize(replace(clone, node)));
    replaced.set(node, replacement);
  }
  return {
    outputs: computation.outputs.map(operand),
    writes: computation.writes.map((write) => ({ ...write, state: operand(write.state), value: operand(write.value) })),
  };
}

/** The in-place updates that lead from a state's old value to its new one. Empty if any other op lies between them. */
export function updateChain({ state, value, inPlace }: StateWrite): Node[] {
  const chain: Node[] = [];
  for (let node = value; inPlace && node.isWhole; node = node.storage.inputs[0]) {
    if (node.storage === state.storage) return chain;
    if (!node.storage.op.updates) break;
    chain.push(node.storage);
  }
  return [];
}

/**
 * Inserts the copies that let each result be assigned a buffer. An output must be dense, and must not alias a leaf or a
 * state that the run changes. A written value needs a storage that no other write has claimed.
 */
function isolateResults({ outputs, writes }: Computation): Computation {
  const chains = writes.map(updateChain);
  const inState = new Set(chains.flat());
  const claimed = new Set<Node>();
  const writable = (write: StateWrite, i: number): Node => {
    const { storage, isWhole } = write.value;
    // Only an op that cannot fail may be deferred to the commit phase.
    const canDefer = storage.op.infallible || (storage.op.kind === "map" && !storage.op.updates);
    const canWrite = write.inPlace ? storage.op.kind !== "leaf" : canDefer;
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
    writes: writes.map((write, i) => ({ ...write, value: writable(write, i) })),
  };
}

const HASH_FACTOR = 0x9e3779b1;

const hashInput = (hash: number, { storage }: Node): number => (Math.imul(hash, HASH_FACTOR) >>> 2) ^ storage.id;

function sameValue(a: Node, b: Node): boolean {
  return a.structuralKey === b.structuralKey && a.inputs.every(({ storage }, i) => storage === b.inputs[i].storage);
}

/** Hash-consing: finds nodes with the same structural key and the same input storages. */
class CseTable {
  readonly #keys = new Interner();
  readonly #byHash = new Map<number, Node[]>();

  /** The first node seen that has the same value as this one. */
  canonical(node: Node): Node {
    if (node.op.distinct) return node;
    const hash = node.inputs.reduce(hashInput, this.#keys.intern(node.structuralKey));
    const candidates = this.#byHash.get(hash);
    const known = candidates?.find((other) => sameValue(node, other));
    if (known === undefined) this.#byHash.set(hash, candidates ? [...candidates, node] : [node]);
    return known ?? node;
  }
}
