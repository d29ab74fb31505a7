// How the CPU backends compute each op that is not fused: row gathers and scatters, and the table of all rules. Each
// larger family has a file of its own.
import { bytesFor, isQuantized } from "../../../dtypes/layout.js";
import { forEachOffset, isBlockAligned, padShape } from "../../../graph/layout.js";
import type { Node, Op } from "../../../graph/node.js";
import { encodeRowsWork } from "../../../kernels/encode/rows.js";
import { isEncodedType } from "../../../kernels/encode/types.js";
import { mapWork } from "../../../kernels/map/plan.js";
import { type RowsProblem, rowsWork } from "../../../kernels/map/rows.js";
import { decodeRows } from "../../../kernels/matmul/decode.js";
import { hasMatmul } from "../../../kernels/matmul/strategy.js";
import { mergeWork, type Pointer, type Work } from "../../../kernels/task.js";
import { copy, copyOp, type MapAttrs } from "../../../ops/cast.js";
import { addRowsOp, getRowsOp, indexError, narrowIndicesOp, setRowsOp } from "../../../ops/indexing.js";
import { emptyOp } from "../../../ops/leaves.js";
import type { Regions, Segment } from "../../backend.js";
import type { Block } from "../../heap.js";
import { narrowingProblem } from "../../map-problem.js";
import {
  blockAligned,
  hasContiguousRows,
  lowerDequantize,
  operandOf,
  pointerTo,
  withContiguousRows,
} from "../../operands.js";
import { ATTENTION_RULES } from "./attention.js";
import type { CpuRule, OperandBytes, StepContext } from "./context.js";
import { CONV_RULES } from "./conv.js";
import { CUMSUM_RULES } from "./cumsum.js";
import {
  asIntegers,
  copyBlocksWork,
  encodable,
  encodedRows,
  encodeRowsRule,
  encodingError,
  encodingWork,
  isEncoding,
  movesBlocks,
} from "./encode.js";
import { fftRule } from "./fft.js";
import {
  dotRule,
  expertDotRule,
  expertWeightGradientRule,
  groupedDotRule,
  groupedGradientRule,
  quantizedDotRule,
  quantizeRule,
  routeRule,
  transposedDotRule,
  transposedGroupedDotRule,
} from "./matmul.js";
import { POOL_RULES } from "./pool.js";
import { RECURRENCE_RULES } from "./recurrence.js";
import { SHORT_CONVOLUTION_RULES } from "./short-convolution.js";
import { SORT_RULES } from "./sort.js";
import { substituteRule } from "./triangular.js";

function rowsProblem(table: Node, indices: Node, values: Node, context: StepContext): Omit<RowsProblem, "action"> {
  return {
    shape: values.shape,
    table: operandOf(table, context, table.strides.with(-2, 0)),
    rows: table.shape[table.rank - 2],
    rowStride: table.strides[table.rank - 2],
    indices: operandOf(indices, context, [...indices.strides, 0]),
    values: operandOf(values, context),
  };
}

function moveRows(action: RowsProblem["action"], table: Node, indices: Node, values: Node, context: StepContext): Work {
  return rowsWork(context.target, { action, ...rowsProblem(table, indices, values, context) }, context.threads);
}

/** Decodes each matrix of a quantised or packed table into `out`: the indexed rows, or all of them. */
function decodeTable(table: Node, indices: Node | undefined, out: Node, context: StepContext): Work {
  const [rows, depth] = padShape(table.shape, 2).slice(-2);
  const count = indices?.shape.at(-1) ?? rows;
  const batch = table.shape.slice(0, -2);
  const lists: Pointer[] = [];
  if (indices) forEachOffset({ ...indices, shape: batch }, (offset) => lists.push(pointerTo(indices, context, offset)));
  const works: Work[] = [];
  forEachOffset({ shape: batch, strides: table.strides, offset: table.offset }, (offset, item) => {
    const lookup = {
      dtype: table.dtype,
      packed: context.segment.isPacked(table),
      pointer: pointerTo(table, context, offset),
      rows,
      depth,
      rowStride: rows > 1 ? table.strides[table.rank - 2] : depth,
      indices: lists[item],
      count,
      out: pointerTo(out, context, item * count * depth),
    };
    works.push(decodeRows(context.target, lookup, context.threads));
  });
  return mergeWork(works);
}

const canDecode = (table: Node): boolean =>
  isQuantized(table.dtype) && hasMatmul(table.dtype) && isBlockAligned(table, table.dtype);

/** Single elements at a stride each take a cache line. If a gather reads many of them, a transposing copy is cheaper. */
function copiedIfStrided(table: Node, { size }: Node): Node {
  const isStrided = table.shape.at(-1) === 1 && table.strides[table.rank - 2] > 1;
  return isStrided && 4 * size >= table.size ? copy(table) : table;
}

const getRowsRule: CpuRule<undefined> = {
  op: getRowsOp,
  weight: { input: 0, wantsPacked: false },
  lower: (node) =>
    node.withInputs([copiedIfStrided(blockAligned(node.inputs[0]), node), withContiguousRows(node.inputs[1], ["i32"])]),
  supports: ({ inputs: [table, indices] }) =>
    (!isQuantized(table.dtype) || canDecode(table)) && hasContiguousRows(indices),
  work(node, context) {
    const [table, indices] = node.inputs;
    const isPlain = !isQuantized(table.dtype) && !context.segment.isPacked(table);
    return isPlain ? moveRows("get", table, indices, node, context) : decodeTable(table, indices, node, context);
  },
};

function updateRule(op: CpuRule<undefined>["op"], action: "set" | "add"): CpuRule<undefined> {
  return {
    op,
    supports: (node) => !node.inputs.some((input) => isQuantized(input.dtype)),
    work: (node, context) => moveRows(action, node, node.inputs[1], node.inputs[2], context),
  };
}

const setPlainRows = updateRule(setRowsOp, "set");
const isQ8Cache = (table: Node): boolean => table.dtype === "q8_0" && isBlockAligned(table, table.dtype);

const setRowsRule: CpuRule<undefined> = {
  op: setRowsOp,
  lower(node) {
    const [, , values] = node.inputs;
    if (!isEncodedType(node.dtype) || values.dtype === node.dtype) return node;
    const lowered = isQ8Cache(node) ? withContiguousRows(values, ["f32"]) : encodedRows(values, node.dtype);
    return node.withInputs(node.inputs.with(2, lowered));
  },
  supports: (node) => isEncodedType(node.dtype) || setPlainRows.supports(node),
  work(node, context) {
    if (!isQuantized(node.dtype)) return setPlainRows.work(node, context);
    const [, indices, values] = node.inputs;
    const problem = rowsProblem(node, indices, values, context);
    if (isQ8Cache(node)) return encodeRowsWork(context.target, problem, context.threads);
    const [table, list] = [node, values].map((each) => asIntegers(each, context));
    const onIntegers = {
      shape: list.shape,
      table: { ...table, strides: table.strides.with(-2, 0) },
      rowStride: table.strides[node.rank - 2],
      values: list,
    };
    return rowsWork(context.target, { ...problem, ...onIntegers, action: "set" }, context.threads);
  },
};

/** The copies that are not fused: those from or to a quantised type. */
const quantizedCopyRule: CpuRule<MapAttrs> = {
  op: copyOp,
  weight: { input: 0, wantsPacked: false, matrix: (node) => (node.dtype === "f32" ? node.inputs[0] : undefined) },
  lower(node) {
    const [x] = node.inputs;
    if (!isEncodedType(node.dtype) || movesBlocks(x, node.dtype)) return lowerDequantize(node, canDecode);
    return node.withInputs([encodable(x, node.dtype)]);
  },
  supports(node) {
    const [x] = node.inputs;
    if (isQuantized(node.dtype)) return movesBlocks(x, node.dtype) || isEncoding(node);
    return node.dtype === "f32" && canDecode(x);
  },
  work(node, context) {
    if (!isQuantized(node.dtype)) return decodeTable(node.inputs[0], undefined, node, context);
    return (isEncoding(node) ? encodingWork : copyBlocksWork)(node, context);
  },
  error: encodingError,
};

const narrowIndicesRule: CpuRule = {
  op: narrowIndicesOp,
  supports: () => true,
  work: (node, context) => mapWork(context.target, narrowingProblem(node, context), context.threads),
};

const RULES = new Map<Op, CpuRule>(
  [
    { op: emptyOp, supports: () => true, work: () => mergeWork([]) },
    dotRule,
    quantizedDotRule,
    transposedDotRule,
    quantizeRule,
    expertDotRule,
    routeRule,
    groupedDotRule,
    transposedGroupedDotRule,
    expertWeightGradientRule,
    groupedGradientRule,
    ...SORT_RULES,
    ...CUMSUM_RULES,
    narrowIndicesRule,
    getRowsRule,
    setRowsRule,
    updateRule(addRowsOp, "add"),
    quantizedCopyRule,
    encodeRowsRule,
    ...RECURRENCE_RULES,
    ...SHORT_CONVOLUTION_RULES,
    substituteRule,
    ...ATTENTION_RULES,
    ...CONV_RULES,
    ...POOL_RULES,
    fftRule,
  ].map((rule: CpuRule) => [rule.op, rule]),
);

/** The rule for a node that is not fused, if the CPU backends have one. */
export function ruleFor(node: Node): CpuRule | undefined {
  return RULES.get(node.op);
}

/** The error for a node whose kernel failed. Its operands are still in the regions. */
export function kernelError(node: Node, detail: number, segment: Segment, regions: Regions["host"]): Error {
  const bytesOf: OperandBytes = (operand, first, count) => {
    const { region, offset } = pointerTo(operand, { segment }, operand.offset + first);
    return (regions[region] as Block).bytes(offset, bytesFor(operand.dtype, count));
  };
  return ruleFor(node)?.error?.(node, detail, bytesOf) ?? indexError(node, detail);
}
