// How the CPU backends compute a short convolution and shift its history: as map kernels over ranges of rows, which
// read the history and the new rows where they lie.
import type { Node } from "../../../graph/node.js";
import { times } from "../../../kernels/loops.js";
import { mapWork } from "../../../kernels/map/plan.js";
import type { MapOperand, Term } from "../../../kernels/map/problem.js";
import { mergeWork, type Work } from "../../../kernels/task.js";
import { shiftHistoryOp, shortConvolutionOp } from "../../../ops/short-convolution.js";
import { pointerTo, withContiguousRows } from "../../operands.js";
import type { CpuRule, StepContext } from "./context.js";

/** Each tap takes two of a map kernel's address registers. */
const MAX_TAPS = 5;

const lower = (node: Node): Node => node.withInputs(node.inputs.map((x) => withContiguousRows(x, ["f32"])));

function rowsFrom(x: Node, row: number, context: StepContext, stride = x.strides[0]): MapOperand {
  return { dtype: "f32", pointer: pointerTo(x, context, x.offset + row * x.strides[0]), strides: [stride, 1] };
}

/** The history's rows are numbered first, and then the new ones. */
function joinedRowsFrom({ inputs: [history, x] }: Node, row: number, context: StepContext): MapOperand {
  const kept = history.shape[0];
  return row < kept ? rowsFrom(history, row, context) : rowsFrom(x, row - kept, context);
}

/** Stores the last term, for `count` of a node's rows from `first`. The terms start with a load of each input. */
function mapRows(
  node: Node,
  first: number,
  count: number,
  inputs: MapOperand[],
  terms: Term[],
  context: StepContext,
): Work {
  if (count <= 0) return mergeWork([]);
  const loads = inputs.map((_, operand): Term => ({ kind: "load", dtype: "f32", inputs: [], operand }));
  const problem = {
    shape: [count, node.shape[1]],
    reduced: [false, false],
    operands: [...inputs, rowsFrom(node, first, context)],
    terms: [...loads, ...terms],
    stores: [{ term: inputs.length + terms.length - 1, operand: inputs.length }],
  };
  return mapWork(context.target, problem, context.threads);
}

/** Terms for the sum of input `i` times input `size + i`. */
function sumOfProducts(size: number): Term[] {
  const term = (name: string, ...inputs: number[]): Term => ({ kind: "elementwise", dtype: "f32", name, inputs });
  const products = times(size, (tap) => term("mul", tap, size + tap));
  const sums = times(size - 1, (i) => term("add", i === 0 ? 2 * size : 3 * size + i - 1, 2 * size + i + 1));
  return [...products, ...sums];
}

const convolutionRule: CpuRule<undefined> = {
  op: shortConvolutionOp,
  lower,
  supports: ({ inputs: [, , taps] }) => taps.shape[0] <= MAX_TAPS,
  work(node, context) {
    const [[tokens], [, , taps]] = [node.shape, node.inputs];
    const [size] = taps.shape;
    const weights = times(size, (tap) => rowsFrom(taps, tap, context, 0));
    const convolve = (first: number, count: number): Work => {
      const rows = times(size, (tap) => joinedRowsFrom(node, first + tap, context));
      return mapRows(node, first, count, [...rows, ...weights], sumOfProducts(size), context);
    };
    const readingHistory = Math.min(tokens, size - 1);
    return mergeWork([
      ...times(readingHistory, (row) => convolve(row, 1)),
      convolve(size - 1, tokens - readingHistory),
    ]);
  },
};

const shiftRule: CpuRule<undefined> = {
  op: shiftHistoryOp,
  lower,
  supports: () => true,
  work(node, context) {
    const [[rows], [tokens]] = [node.shape, node.inputs[1].shape];
    const kept = Math.max(0, rows - tokens);
    const copy = (first: number, count: number): Work =>
      mapRows(node, first, count, [joinedRowsFrom(node, first + tokens, context)], [], context);
    return mergeWork([copy(0, kept), copy(kept, rows - kept)]);
  },
};

export const SHORT_CONVOLUTION_RULES: readonly CpuRule[] = [convolutionRule, shiftRule];
