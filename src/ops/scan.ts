// Loops. A body is built once, of ordinary nodes in the same graph as everything else:
//
//   head ──> carry(head, initial), item(head, sequence) ──> body ──> end(head, carry, next, ...)
//   final(end, carry) is a carry after the last iteration, and stacked(end, value) a value in every iteration.
//
// So keys, CSE and lowering need not know of loops, and whatever depends on no carry or item is hoisted out by
// construction. Results can be added after the end, which is how the backward pass saves values without running the
// loop again. The gradient is in reverse-loop.ts, and the plan in plan/loops.ts.
import { refuse } from "../base/errors.js";
import { apply, endOf, isWithin, type Node, type Op } from "../graph/node.js";
import { updatable } from "./cast.js";
import { expand, unsqueeze } from "./views.js";

export interface LoopAttrs {
  readonly length: number;
  /** Runs from the last item to the first. Stacked values keep the items' order. */
  readonly reverse: boolean;
}

const TOKEN = { dtype: "i32", shape: [] } as const;

/** Its input, if it has one, is the head of the enclosing loop. */
export const headOp: Op<LoopAttrs> = {
  name: "loop",
  kind: "opaque",
  loopRole: "head",
  distinct: true,
  infer: () => TOKEN,
};

export const carryOp: Op<undefined> = {
  name: "carry",
  kind: "opaque",
  distinct: true,
  infer: ([, { dtype, shape }]) => ({ dtype, shape }),
};

export const itemOp: Op<undefined> = {
  name: "item",
  kind: "opaque",
  infer: ([, { dtype, shape }]) => ({ dtype, shape: shape.slice(1) }),
};

export const endOp: Op<undefined> = {
  name: "loop",
  kind: "opaque",
  loopRole: "end",
  distinct: true,
  infer: () => TOKEN,
};

export const finalOp: Op<undefined> = {
  name: "final",
  kind: "opaque",
  loopRole: "result",
  infer: ([, { dtype, shape }]) => ({ dtype, shape }),
};

export const stackedOp: Op<undefined> = {
  name: "stacked",
  kind: "opaque",
  loopRole: "result",
  infer: ([end, { dtype, shape }]) => ({ dtype, shape: [attrsOf(end.inputs[0]).length, ...shape] }),
};

export function attrsOf(head: Node): LoopAttrs {
  return (head as Node<LoopAttrs>).attrs;
}

/** Whether a node belongs to a loop's structure, and so has no kernel. */
export function isLoopNode({ op }: Node): boolean {
  return op.loopRole !== undefined || op === carryOp || op === itemOp;
}

let currentLoop: Node | undefined;

/** Any loop that `build` opens is nested in this one. */
export function inLoop<T>(head: Node | undefined, build: () => T): T {
  const outer = currentLoop;
  currentLoop = head;
  try {
    return build();
  } finally {
    currentLoop = outer;
  }
}

export function openLoop({ length, reverse }: LoopAttrs): Node {
  return apply(headOp, currentLoop ? [currentLoop] : [], { length, reverse });
}

export const carryOf = (head: Node, initial: Node): Node => apply(carryOp, [head, updatable(initial)]);
export const itemOf = (head: Node, sequence: Node): Node => apply(itemOp, [head, updatable(sequence)]);

export interface Carry {
  readonly carry: Node;
  /** Its value in the next iteration. */
  readonly next: Node;
}

export function closeLoop(head: Node, carries: readonly Carry[]): Node {
  return apply(endOp, [head, ...carries.flatMap(({ carry, next }) => [carry, next])]);
}

export function carriesOf({ inputs }: Node): Carry[] {
  return Array.from({ length: inputs.length >> 1 }, (_, i) => ({ carry: inputs[2 * i + 1], next: inputs[2 * i + 2] }));
}

export const finalOf = (carry: Node): Node => apply(finalOp, [endOf(carry.inputs[0]) as Node, carry]);

/** A value in each iteration of a closed loop, along a new first axis. */
export function stackedOf(head: Node, value: Node): Node {
  if (value.is(itemOp) && value.loop === head) return value.inputs[1];
  if (!isWithin(value.loop, head)) return expand(unsqueeze(value, 0), [attrsOf(head).length, ...value.shape]);
  return apply(stackedOp, [endOf(head) as Node, updatable(value)]);
}

/** A value stacked over each of the loops around it, outermost first. */
export function stackedOverLoops(value: Node): Node {
  return value.loop ? stackedOverLoops(stackedOf(value.loop, value)) : value;
}

export interface ScanValues {
  readonly carries: readonly Node[];
  readonly outputs: readonly Node[];
}

/**
 * Loops over the first axis of the sequences. `step` is called once, and each carry that it returns must have the dtype
 * and shape of the one that it got. Gives the last carries, and the stacked outputs.
 */
export function scan(
  initial: readonly Node[],
  sequences: readonly Node[],
  step: (carries: Node[], items: Node[]) => ScanValues,
  attrs: LoopAttrs,
): ScanValues {
  const head = openLoop(attrs);
  const carries = initial.map((value) => carryOf(head, value));
  const items = sequences.map((sequence) => itemOf(head, sequence));
  const { carries: next, outputs } = inLoop(head, () => step([...carries], items));
  closeLoop(
    head,
    carries.map((carry, i) => ({ carry, next: next[i] })),
  );
  return {
    carries: carries.map(finalOf),
    outputs: outputs.map((output) => stackedOf(head, output)),
  };
}

/** The loop in which a node reads its inputs. A loop's result lies outside it, but reads from inside. */
export const readingLoop = (node: Node): Node | undefined =>
  (node.op.loopRole === "result" ? node.inputs[0] : node).loop;

/** Refuses a graph in which a value of a loop's body is used after that body. `nodes` are all that the roots need. */
export function checkLoops(nodes: readonly Node[], roots: readonly Node[]): void {
  const check = ({ storage }: Node, loop: Node | undefined): void => {
    if (storage.loop === undefined || isWithin(loop, storage.loop)) return;
    refuse("USAGE", `a result of ${storage.userOp} in the body of a scan is used outside it; return it from the body`);
  };
  for (const root of roots) check(root, undefined);
  for (const node of nodes) {
    const loop = readingLoop(node);
    if (loop !== undefined) for (const input of node.inputs) check(input, loop);
  }
}
