import { isQuantized } from "../dtypes/layout.js";
import { isDense } from "../graph/layout.js";
import { apply, Node, type Op } from "../graph/node.js";
import { asOp } from "../graph/origin.js";
import { storageNodes } from "../graph/traverse.js";
import { copy } from "../ops/cast.js";
import { blank, constantOp, type Signature, stateOp } from "../ops/leaves.js";
import { type Computation, type Recipe, rootsOf, spellNode, type Write } from "./computation.js";
import type { Abilities } from "./step.js";

export interface SlotAttrs extends Signature {
  readonly index: number;
  readonly source: "host" | "state" | "frozen";
}

/** Stands for a leaf in a plan, which must keep no user's data alive. */
export const slotOp: Op<SlotAttrs> = { name: "slot", kind: "leaf", infer: (_, signature) => signature };

const layoutOp: Op<undefined> = { name: "layout", kind: "view", infer: ([x]) => x };

/** A graph that is ready to plan. Its outputs are dense, and each written value is a node with memory of its own. */
export interface Simplified extends Computation {
  readonly slots: readonly Node<SlotAttrs>[];
}

/** The layout of `operand`, over another node's memory. */
export function rebase(operand: Node, storage: Node): Node {
  const unchanged = operand.storage === operand && storage.shape === operand.shape;
  if (unchanged) return storage;
  const { shape, strides, offset } = operand;
  return new Node(layoutOp, [storage], undefined, { dtype: storage.dtype, shape, strides, offset });
}

/** Builds the graph again, in order. `replace` gets each node that owns memory, with its inputs already replaced. */
export function rebuild(computation: Computation, replace: (node: Node) => Node): Computation {
  const replaced = new Map<Node, Node>();
  const operand = (node: Node): Node => rebase(node, replaced.get(node.storage) as Node);
  for (const node of storageNodes(rootsOf(computation))) {
    const result = asOp(node.origin, () => {
      const value = replace(node.op.kind === "leaf" ? node : node.withInputs(node.inputs.map(operand)));
      return value.isWhole ? value.storage : copy(value);
    });
    replaced.set(node, result);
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
export function updateChain({ state, value, inPlace }: Write): Node[] {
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
  const own = (write: Write, i: number): Node => {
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

function mergeDuplicates(computation: Computation): Computation {
  const known = new Map<string, Node>();
  return rebuild(computation, (node) => {
    if (node.op.kind === "leaf" || node.op.distinct) return node;
    const key = spellNode(node, (storage) => storage.id);
    if (!known.has(key)) known.set(key, node);
    return known.get(key) as Node;
  });
}

/** Puts slots for leaves, lets the backend choose its own nodes, and computes each distinct value once. */
export function simplify(recipe: Recipe, backend: Abilities): Simplified {
  const slots = recipe.leaves.map((leaf, index) => {
    const source = leaf.is(stateOp) ? (leaf.attrs.frozen ? "frozen" : "state") : "host";
    return apply<SlotAttrs>(slotOp, [], { dtype: leaf.dtype, shape: leaf.shape, index, source });
  });
  // Values are read through outputs of their own, so that lowering sees those copies too.
  const outputs = recipe.outputs.map((output) => (isQuantized(output.dtype) ? copy(output, "f32") : output));
  const lowered = rebuild({ outputs, writes: recipe.writes }, (node) => {
    if (node.op.kind === "leaf") return slots[recipe.slotOf.get(node) as number];
    return node.size === 0 ? blank(node.dtype, node.shape) : backend.lower(node);
  });
  return { ...separateResults(mergeDuplicates(lowered)), slots };
}
