// The planner's first pass. In one walk over the graph it replaces leaves with slots, lets the backend lower each node,
// and eliminates common subexpressions (CSE).

import { isQuantized } from "../dtypes/layout.js";
import { HASH_FACTOR, Interner } from "../graph/key.js";
import { denseLayout, isDense, type Layout, sameLayout } from "../graph/layout.js";
import { asOp, Node, nextNodeId, type Op, storageNodes } from "../graph/node.js";
import { NodeMap } from "../graph/node-map.js";
import { copy } from "../ops/cast.js";
import { constantOp, empty } from "../ops/leaves.js";
import { carriesOf, endOp, finalOp, inLoop, itemOp } from "../ops/scan.js";
import { select } from "../ops/strided.js";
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
  /** Applies CSE to the nodes that one node was lowered to, which have ids from `firstId` on. */
  const deduplicate = (lowered: Node, firstId: number): Node => {
    if (lowered.id < firstId) return lowered;
    if (lowered.inputs.every(({ storage }) => storage.id < firstId)) return canonical(lowered);
    const replaced = new Map<Node, Node>();
    const operand = (input: Node): Node => rebase(input, replaced.get(input.storage) ?? input.storage);
    for (const node of storageNodes([lowered], firstId)) {
      const clone = node.withInputs(node.inputs.map(operand));
      replaced.set(node, clone.is(itemOp) ? lowerItem(clone) : canonical(clone));
    }
    return replaced.get(lowered) as Node;
  };
  /** The plan reads an item in place, so it must be dense. One that never changes is hoisted out of the loop. */
  const lowerItem = (item: Node): Node => {
    const [head, sequence] = item.inputs;
    const { shape, strides } = sequence;
    if (shape[0] === 1 || (shape[0] > 1 && strides[0] === 0))
      return deduplicate(materialize(select(sequence, 0, 0)), item.id);
    const hasDenseItems = isDense({ shape: item.shape, strides: strides.slice(1), offset: 0 });
    return canonical(hasDenseItems ? item : item.withInputs([head, canonical(copy(sequence))]));
  };
  const lower = (node: Node, original: Node): Node => {
    if (node.op.kind === "leaf") return slots[keyed.slotOf.get(node) as number];
    if (node.size === 0) return deduplicate(empty(node.dtype, node.shape), node.id);
    const offloaded = placement?.offload(node, original);
    if (node.is(itemOp)) return lowerItem(node);
    const { op, inputs, attrs, id } = node as Node;
    const lowered = offloaded ?? backend.lower(node);
    // An op's parts on the accelerator beat a kernel on the host.
    if (
      op.decompose &&
      !offloaded &&
      (placement?.staysOnHost(original) === false || !backend.supports(lowered.storage))
    ) {
      const value = op.decompose(inputs, attrs);
      const parts = storageNodes([value], id);
      return rebuild({ outputs: [value], writes: [] }, (part) => lower(part, original), parts).outputs[0];
    }
    return deduplicate(materialize(lowered), id);
  };
  const given = { outputs, writes: keyed.writes };
  const graph = isolateResults(rebuild(given, lower, nodes, lateReads(given, nodes)));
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

/**
 * Rewrites a graph in topological order. `replace` gets each node but views, with its inputs already replaced.
 * @param copiedBefore For a node, the operands to copy just before it. Later nodes read the copies.
 */
export function rebuild(
  computation: Computation,
  replace: (node: Node, original: Node) => Node,
  nodes: readonly Node[] = storageNodes(rootsOf(computation)),
  copiedBefore?: ReadonlyMap<Node, Iterable<Node>>,
): Computation {
  const replaced = new NodeMap<Node>();
  const copies = new NodeMap<Node>();
  const operand = (node: Node): Node => copies.get(node) ?? rebase(node, replaced.get(node.storage) ?? node.storage);
  // Any loop that `replace` builds is nested in the node's own.
  const replacementOf = (node: Node, original: Node): Node =>
    materialize(node.loop ? inLoop(node.loop, () => replace(node, original)) : replace(node, original));
  for (const node of nodes) {
    const replacement = asOp(node.userOp, () => {
      for (const view of copiedBefore?.get(node) ?? [])
        copies.set(view, rebase(denseLayout(view.shape), replacementOf(copy(operand(view)), node)));
      return replacementOf(node.op.kind === "leaf" ? node : node.withInputs(node.inputs.map(operand)), node);
    });
    replaced.set(node, replacement);
  }
  return {
    outputs: computation.outputs.map(operand),
    writes: computation.writes.map((write) => ({ ...write, state: operand(write.state), value: operand(write.value) })),
  };
}

/**
 * An update must copy its base if that is read later. Where only small views of it are, as when a loop fills a buffer and
 * the backward pass reads back each step's slice, it is cheaper to copy those. Maps such updates to their views.
 */
function lateReads({ outputs, writes }: Computation, nodes: readonly Node[]): Map<Node, Set<Node>> {
  const updateOf = new NodeMap<Node>();
  const reads = new Map<Node, Set<Node>>();
  const read = (operand: Node): void => {
    const update = updateOf.get(operand.storage);
    if (update) reads.set(update, (reads.get(update) ?? new Set()).add(operand));
  };
  for (const node of nodes) {
    // An end and a final only name their carries.
    if (node.is(endOp)) for (const { next } of carriesOf(node)) read(next);
    else if (node.op !== finalOp) (node as Node).inputs.forEach(read);
    const base = node.op.updates ? node.inputs[0].storage : undefined;
    if (base && base.loop === node.loop && !updateOf.has(base) && !isQuantized(base.dtype) && !base.is(constantOp))
      updateOf.set(base, node);
  }
  [...outputs, ...writes.map(({ value }) => value)].forEach(read);
  const isSmall = (update: Node, views: Set<Node>): boolean =>
    2 * [...views].reduce((total, { size }) => total + size, 0) <= update.size;
  return new Map([...reads].filter(([update, views]) => isSmall(update, views)));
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

/** Inserts copies so that each output is dense, and aliases neither a leaf nor a state that the run changes. */
function isolateResults({ outputs, writes }: Computation): Computation {
  const inState = new Set(writes.flatMap(updateChain));
  const readable = (output: Node): boolean =>
    isDense(output) &&
    output.storage.op.kind !== "leaf" &&
    !inState.has(output.storage) &&
    (output.isWhole || !isQuantized(output.dtype));
  return {
    outputs: outputs.map((output) => (readable(output) ? output : copy(output))),
    writes: isolateWrites(writes, ({ op }) => op.kind !== "leaf"),
  };
}

/** Inserts copies so that each written value is a storage that the block computes, and that no other write has claimed. */
export function isolateWrites(writes: readonly StateWrite[], isComputed: (storage: Node) => boolean): StateWrite[] {
  const chains = writes.map(updateChain);
  const inState = new Set(chains.flat());
  const claimed = new Set<Node>();
  return writes.map((write, i) => {
    const { storage, isWhole } = write.value;
    // Only an op that cannot fail may be deferred to the commit phase.
    const canDefer = storage.op.infallible || (storage.op.kind === "map" && !storage.op.updates);
    const canWrite = write.inPlace ? isComputed(storage) : canDefer;
    const isFree = isWhole && !storage.is(constantOp) && !claimed.has(storage) && !inState.has(storage);
    if (chains[i].length === 0 && !(canWrite && isFree)) return { ...write, value: copy(write.value) };
    claimed.add(storage);
    return { ...write, value: storage };
  });
}

const hashInput = (hash: number, { storage }: Node): number =>
  Math.imul(Math.imul(hash, HASH_FACTOR) ^ storage.id, HASH_FACTOR) >>> 3;

function sameValue(a: Node, b: Node): boolean {
  return a.structuralKey === b.structuralKey && a.inputs.every(({ storage }, i) => storage === b.inputs[i].storage);
}

/** Hash-consing: finds nodes with the same structural key and the same input storages. */
class CseTable {
  readonly #keys = new Interner();
  /** Open addressing: a node that finds its hash taken has the next. */
  readonly #byHash = new Map<number, Node>();

  /** The first node seen that has the same value as this one. */
  canonical(node: Node): Node {
    if (node.op.distinct) return node;
    for (let hash = node.inputs.reduce(hashInput, node.internKey(this.#keys)); ; hash++) {
      const known = this.#byHash.get(hash);
      if (known === undefined) this.#byHash.set(hash, node);
      if (known === undefined || sameValue(node, known)) return known ?? node;
    }
  }
}
