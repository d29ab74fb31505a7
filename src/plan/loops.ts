// Plans a graph's blocks: the graph itself, and the body of each loop in it (ops/scan.ts). A body is planned once, like a
// graph of its own whose state is what it shares with the block around it: it updates its carries in place, reads each
// item where it lies in its sequence, and computes each stacked value where it lies in the result. To the enclosing
// block, the loop is one step.
import { bytesFor } from "../dtypes/layout.js";
import { asOp, enclosingLoop, type Node } from "../graph/node.js";
import { empty } from "../ops/leaves.js";
import { attrsOf, carriesOf, carryOp, endOp, finalOp, headOp, itemOp } from "../ops/scan.js";
import type { StateWrite } from "./computation.js";
import { isolateWrites } from "./simplify.js";
import { allOperands, type BlockPlan, type Capabilities, type Step, type Window } from "./step.js";

/** A graph's nodes by the block that computes them. A loop stands in its enclosing block as its end. */
export class Blocks {
  /** Keyed by the loop's head. Undefined is the graph itself. */
  readonly #nodes = new Map<Node | undefined, Node[]>([[undefined, []]]);
  /** Keyed by the loop's end. */
  readonly #results = new Map<Node, Node[]>();

  constructor(nodes: readonly Node[]) {
    for (const node of nodes) {
      if (node.is(headOp)) this.#nodes.set(node, []);
      else if (node.op.loopRole === "result") this.resultsOf(node.inputs[0]).push(node);
      else if (node.op !== endOp) this.nodesOf(node.loop).push(node);
      else {
        this.nodesOf(enclosingLoop(node.inputs[0])).push(node);
        this.#results.set(node, []);
      }
    }
  }

  nodesOf(head: Node | undefined): Node[] {
    return this.#nodes.get(head) as Node[];
  }

  resultsOf(end: Node): Node[] {
    return this.#results.get(end) as Node[];
  }
}

/** How plan.ts plans a block, in its two halves. */
export interface BlockPlanner {
  steps(nodes: readonly Node[], writes: readonly StateWrite[]): Step[];
  /** `states` are the values in regions 1 and up. */
  memory(steps: readonly Step[], writes: readonly StateWrite[], states: readonly Node[]): BlockPlan;
}

const isShared = (node: Node): boolean => node.op === carryOp || node.op === itemOp;

/** The step for the loop with this end. */
export function planLoop(end: Node, blocks: Blocks, planner: BlockPlanner, backend: Capabilities): Step {
  const [head] = end.inputs;
  const { length, reverse } = attrsOf(head);
  const results = blocks.resultsOf(end);
  const all = blocks.nodesOf(head);
  const emptyLike = ({ dtype, shape }: Node): Node => asOp(end.userOp, () => empty(dtype, shape));

  /** The memory of each value that the body shares, in the enclosing block. */
  const windows = new Map<Node, Window>();
  const moving = (sequence: Node, stride: number): Window => ({
    node: sequence.storage,
    offset: bytesFor(sequence.dtype, sequence.offset + (reverse ? (length - 1) * stride : 0)),
    stride: bytesFor(sequence.dtype, reverse ? -stride : stride),
  });
  const items = all.filter((node) => node.is(itemOp));
  for (const item of items) windows.set(item, moving(item.inputs[1], item.inputs[1].strides[0]));

  const given: StateWrite[] = [];
  const bases = new Map<Node, Node>();
  // An empty carry has become an `empty` node.
  for (const { carry, next } of carriesOf(end).filter(({ carry }) => carry.storage.is(carryOp))) {
    const state = carry.storage;
    const final = results.find((each) => each.is(finalOp) && each.inputs[1].storage === state) ?? emptyLike(state);
    windows.set(state, { node: final, offset: 0, stride: 0 });
    bases.set(final, state.inputs[1]);
    if (next.storage !== state || !next.isWhole) given.push({ state, value: next, inPlace: true });
  }
  const stacks = results.filter((result) => !result.is(finalOp));
  for (const stack of stacks) {
    const state = emptyLike(stack.inputs[1]);
    windows.set(state, moving(stack, state.size));
    given.push({ state, value: stack.inputs[1], inPlace: true });
  }

  const isComputed = (storage: Node): boolean => storage.loop === head && !isShared(storage);
  const writes = asOp(end.userOp, () => isolateWrites(given, isComputed));
  const copies = writes.map(({ value }) => value).filter((value, i) => value !== given[i].value.storage);
  const body = all.filter((node) => !isShared(node));
  const steps = planner.steps(withCopies(body, copies, blocks), writes);

  const reads = items.map((item) => item.inputs[1]);
  const computed = new Set(steps.flatMap((step) => step.writes));
  for (const { storage } of steps.flatMap(allOperands)) {
    if (computed.has(storage) || windows.has(storage)) continue;
    windows.set(storage, { node: storage, offset: 0, stride: 0 });
    reads.push(storage);
  }
  const plan = planner.memory(steps, writes, [...windows.keys()]);
  const arena = asOp(end.userOp, () => empty("i8", [plan.arenaBytes]));
  return {
    backend,
    nodes: [end],
    domain: undefined,
    reads,
    writes: [...bases.keys(), ...stacks, arena],
    loop: { length, body: plan, bases, windows: [{ node: arena, offset: 0, stride: 0 }, ...windows.values()] },
  };
}

/**
 * Puts each copy right after its source, so that it fuses with it and keeps nothing alive. Copies of carries come first,
 * which frees a carry for its next value as soon as the body has read it.
 */
function withCopies(body: readonly Node[], copies: readonly Node[], blocks: Blocks): Node[] {
  const copiesOf = (storage: Node): Node[] => copies.filter((copy) => copy.inputs[0].storage === storage);
  const sources = new Set(copies.map((copy) => copy.inputs[0].storage));
  const ordered = body.flatMap((node) => {
    const values = node.is(endOp) ? blocks.resultsOf(node) : [node];
    return [node, ...values.flatMap((value) => (sources.delete(value) ? copiesOf(value) : []))];
  });
  return [...[...sources].flatMap(copiesOf), ...ordered];
}
