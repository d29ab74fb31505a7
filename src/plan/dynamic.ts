// Bounded dynamic shapes, as in XLA: one plan serves every size of an outermost axis, such as a chunk's tokens.
//
// The function is traced and planned with that axis at its bound. The bound is a prime, so the extents that depend on
// it are exactly its multiples, through any reshape, and shapes stay plain numbers. Since the axis is outermost in
// memory, a smaller size uses a prefix of each buffer. Strides, offsets, fusion and barriers all stay valid, and only
// the extents are scaled. `isResizable` refuses any plan for which that might not give the same results as a new trace.
import { type Layout, type Shape, span } from "../graph/layout.js";
import { Node, type Op } from "../graph/node.js";
import { addRowsOp, getRowsOp, setRowsOp } from "../ops/indexing.js";
import { constantOp } from "../ops/leaves.js";
import { recurrenceUpdateOp } from "../ops/linear-recurrence.js";
import { shiftHistoryOp } from "../ops/short-convolution.js";
import { asStridedScatterOp } from "../ops/strided.js";
import type { Computation } from "./computation.js";
import { rebase } from "./simplify.js";
import type { Domain, Step } from "./step.js";

export interface DynamicSize {
  /** The extent that was traced: a prime. */
  readonly bound: number;
  /** From 1 to `bound`. */
  readonly size: number;
}

/** The ops that may lose the axis: they index its rows, or fold them into a state. */
const TAKE_ANY_ROWS: ReadonlySet<Op> = new Set([getRowsOp, setRowsOp, addRowsOp, recurrenceUpdateOp, shiftHistoryOp]);

const isMultiple = (value: number, bound: number): boolean => value !== 0 && value % bound === 0;

export function isDynamic(shape: Shape, bound: number): boolean {
  for (let axis = 0; axis < shape.length; axis++) if (isMultiple(shape[axis], bound)) return true;
  return false;
}

export function resizeShape(shape: Shape, { bound, size }: DynamicSize): Shape {
  return shape.map((extent) => (extent % bound === 0 ? (extent / bound) * size : extent));
}

export function hasResizableResults({ outputs }: Computation, bound: number): boolean {
  return outputs.every((output) => hasOutermost(output, bound) && staysInRows(output, output.storage, bound));
}

export function isResizable({ nodes }: Step, bound: number): boolean {
  return nodes.every((node) => {
    const isValidOperand = (input: Node): boolean => {
      const { storage } = input;
      // A constant such as the length of the axis would be stale.
      if (storage.is(constantOp) && isMultiple(storage.attrs.value, bound)) return false;
      return hasOutermost(storage, bound) && staysInRows(input, storage, bound);
    };
    if (!hasOutermost(node, bound) || !node.inputs.every(isValidOperand)) return false;
    if (node.is(asStridedScatterOp)) return staysInRows(node.attrs, node, bound);
    // Any other op that loses the axis combines its rows, and a mean would divide by the bound.
    return (
      TAKE_ANY_ROWS.has(node.op) ||
      isDynamic(node.shape, bound) ||
      !node.inputs.some(({ shape }) => isDynamic(shape, bound))
    );
  });
}

/** Whether any dynamic axis of a dense node is its outermost. */
function hasOutermost({ shape }: Node, bound: number): boolean {
  return !isDynamic(shape.slice(shape.findIndex((extent) => extent !== 1) + 1), bound);
}

/** Whether a view takes the whole of its storage's dynamic axis, in order, and no other axis reaches across it. */
function staysInRows(view: Layout, storage: Node, bound: number): boolean {
  if (view === storage) return true;
  const { shape, strides } = view;
  const axes = [...shape.keys()].filter((axis) => isMultiple(shape[axis], bound) && strides[axis] !== 0);
  if (!isDynamic(storage.shape, bound)) return axes.length === 0;
  if (axes.length !== 1) return false;
  const [axis] = axes;
  const { start, end } = span({ shape: shape.with(axis, 1), strides, offset: view.offset });
  return shape[axis] * strides[axis] === storage.size && start >= 0 && end <= strides[axis];
}

/** A copy of a step at another size, with the original of each node that it computes. */
export function resizeStep(step: Step, dynamic: DynamicSize): { step: Step; originals: Map<Node, Node> } {
  const resized = new Map<Node, Node>();
  const originals = new Map<Node, Node>();
  const layoutOf = ({ shape, strides, offset }: Layout): Layout => ({
    shape: resizeShape(shape, dynamic),
    strides,
    offset,
  });
  const operand = (node: Node): Node => rebase(layoutOf(node), resized.get(node.storage) ?? node.storage);
  const nodes = step.nodes.map((node) => {
    const attrs = node.is(asStridedScatterOp) ? layoutOf(node.attrs) : node.attrs;
    const result = { dtype: node.dtype, shape: resizeShape(node.shape, dynamic) };
    const copy = new Node(node.op, node.inputs.map(operand), attrs, result, node.userOp);
    resized.set(node, copy);
    originals.set(copy, node);
    return copy;
  });
  const resizeDomain = ({ shape, reduced }: Domain): Domain => ({
    shape: resizeShape(shape, dynamic),
    reduced: reduced && resizeShape(reduced, dynamic),
  });
  const resize = (part: Step): Step => ({
    backend: part.backend,
    nodes: nodes.slice(-part.nodes.length),
    domain: part.domain && resizeDomain(part.domain),
    reads: part.reads.map(operand),
    writes: part.writes.map((node) => resized.get(node) as Node),
  });
  const epilogue = step.epilogue && {
    ...resize(step.epilogue),
    domain: resizeDomain(step.epilogue.domain),
    shape: resizeShape(step.epilogue.shape, dynamic),
  };
  return { step: { ...resize(step), epilogue }, originals };
}
