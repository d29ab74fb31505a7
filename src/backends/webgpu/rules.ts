// How the WebGPU backend computes each op that is not fused.
import { isQuantized } from "../../dtypes/layout.js";
import { isBlockAligned, padShape } from "../../graph/layout.js";
import { apply, type Node, type Op } from "../../graph/node.js";
import { isFloatElement } from "../../kernels/language/emitter.js";
import { isLaneType } from "../../kernels/map/problem.js";
import type { Operand } from "../../kernels/task.js";
import { attentionDispatches, MAX_HEAD_DIM } from "../../kernels/wgsl/attention.js";
import { convolutionDispatches, weightGradientDispatches } from "../../kernels/wgsl/convolution.js";
import type { Dispatch, DispatchContext } from "../../kernels/wgsl/dispatch.js";
import { mapDispatches } from "../../kernels/wgsl/map.js";
import { matmulDispatches } from "../../kernels/wgsl/matmul.js";
import { type GpuRowsProblem, rowsDispatches } from "../../kernels/wgsl/rows.js";
import { type AttentionAttrs, attentionOp, extrasOf } from "../../ops/attention.js";
import { copy, copyOp } from "../../ops/cast.js";
import { type ConvAttrs, type ConvWeightGradientAttrs, convOp, convWeightGradientOp } from "../../ops/conv.js";
import { addRowsOp, getRowsOp, narrowIndicesOp, setRowsOp } from "../../ops/indexing.js";
import { emptyOp } from "../../ops/leaves.js";
import {
  recurrenceByScan,
  recurrenceGradientOp,
  recurrenceOp,
  recurrenceUpdateOp,
} from "../../ops/linear-recurrence.js";
import { dotOp } from "../../ops/matmul.js";
import { sum } from "../../ops/reduce.js";
import { substituteByScan, substituteOp } from "../../ops/triangular.js";
import { transpose } from "../../ops/views.js";
import { narrowingProblem } from "../map-problem.js";
import {
  blockAligned,
  convGeometry,
  lowerDequantize,
  operandOf,
  type SegmentContext,
  withContiguousRows,
} from "../operands.js";

interface GpuStepContext extends DispatchContext, SegmentContext {}

export interface GpuRule<Attrs = unknown> {
  readonly op: Op<Attrs>;
  /** Rewrites the node so that its operands are in a form that the kernel takes. */
  lower?(node: Node<Attrs>): Node;
  supports(node: Node<Attrs>): boolean;
  dispatches(node: Node<Attrs>, context: GpuStepContext): Dispatch[];
}

const isFloat = ({ dtype }: Node): boolean => isFloatElement(dtype);
const isWholeBlocks = (x: Node): boolean => isQuantized(x.dtype) && isBlockAligned(x, x.dtype);
const asFloats = (x: Node): Node => (isFloat(x) ? x : withContiguousRows(x, ["f32"]));
const dense = (x: Node): Node => (isFloat(x) && x.isWhole ? x : copy(asFloats(x), "f32"));

const isWeight = (b: Node): boolean =>
  isFloat(b) || isWholeBlocks(b) || (isQuantized(b.dtype) && isWholeBlocks(transpose(b)));

const dotRule: GpuRule<undefined> = {
  op: dotOp,
  lower(node) {
    const [a, b] = node.inputs;
    return node.dtype === "f32" ? node.withInputs([asFloats(a), isWeight(b) ? b : asFloats(b)]) : node;
  },
  supports: ({ inputs: [a, b] }) => isFloat(a) && isWeight(b),
  dispatches(node, context) {
    const [a, b] = node.inputs;
    // An axis of size 1 can have any stride, but the kernel infers from that stride which way the blocks run.
    const along =
      isQuantized(b.dtype) && !isWholeBlocks(b) && b.strides.at(-1) === 1 ? b.strides.with(-1, 0) : b.strides;
    const operands = {
      a: operandOf(a, context, a.strides.toSpliced(-1, 0, 0)),
      b: operandOf(b, context, along.toSpliced(-2, 0, 0)),
      out: operandOf(node, context, [...node.strides, 0]),
    };
    return matmulDispatches({ shape: [...node.shape, a.shape[a.rank - 1]], operands }, context);
  },
};

function rows(
  action: GpuRowsProblem["action"],
  table: Node,
  indices: Node,
  values: Node,
  context: GpuStepContext,
): Dispatch[] {
  const operands = {
    table: operandOf(table, context, [...table.strides.with(-2, 0), table.strides[table.rank - 2]]),
    indices: operandOf(indices, context, [...indices.strides, 0, 0]),
    values: operandOf(values, context, [...values.strides, 0]),
  };
  return rowsDispatches({ action, shape: [...values.shape, table.shape[table.rank - 2]], operands }, context);
}

const getRowsRule: GpuRule<undefined> = {
  op: getRowsOp,
  lower: (node) => node.withInputs([blockAligned(node.inputs[0]), node.inputs[1]]),
  // An empty table has no memory to bind, and every index into it is an error.
  supports: ({ inputs: [table] }) => table.size > 0 && (isLaneType(table.dtype) || isWholeBlocks(table)),
  dispatches: (node, context) => rows("get", node.inputs[0], node.inputs[1], node, context),
};

function updateRule(op: Op<undefined>, action: "set" | "add"): GpuRule<undefined> {
  const canHold = ({ dtype }: Node): boolean =>
    action === "set" ? isLaneType(dtype) || dtype === "q8_0" : dtype === "f32" || dtype === "i32";
  return {
    op,
    supports: (node) =>
      node.size > 0 &&
      canHold(node) &&
      (isQuantized(node.dtype) ? isFloat(node.inputs[2]) : isLaneType(node.inputs[2].dtype)),
    dispatches: (node, context) => rows(action, node, node.inputs[1], node.inputs[2], context),
  };
}

const dequantizeRule: GpuRule = {
  op: copyOp,
  lower: (node) => lowerDequantize(node, isWholeBlocks),
  supports: (node) => node.dtype === "f32" && isWholeBlocks(node.inputs[0]),
  dispatches(node, context) {
    const [table, values] = [node.inputs[0], node].map((x) => operandOf(x, context, [0, ...x.strides, 0]));
    const shape = [...padShape(node.shape, node.rank + 1), 1];
    return rowsDispatches({ action: "get", shape, operands: { table, values, indices: undefined } }, context);
  },
};

const isKvCache = (x: Node): boolean => isFloat(x) || (x.dtype === "q8_0" && isWholeBlocks(x));

const attentionRule: GpuRule<AttentionAttrs> = {
  op: attentionOp,
  lower(node) {
    if (node.dtype !== "f32") return node;
    return node.withInputs(node.inputs.map((x, i) => (i === 3 || (i > 0 && i < 3 && isKvCache(x)) ? x : asFloats(x))));
  },
  supports: ({ dtype, inputs }) =>
    dtype === "f32" &&
    inputs.every((x) => x.size > 0) &&
    Math.max(inputs[1].shape[3], inputs[2].shape[3]) <= MAX_HEAD_DIM,
  dispatches(node, context) {
    const [q, k, v, lengths] = node.inputs;
    const { mask, maskScales, sinks } = extrasOf(node.inputs, node.attrs);
    const [batch, heads, queries, headDim] = q.shape;
    const [, kvHeads, keys, valueDim] = v.shape;
    const over = (x: Node, strides: readonly number[]): Operand =>
      operandOf(x, context, [...strides, 0, 0, 0, 0, 0, 0].slice(0, 7));
    const byHead = (stride: number): number[] => [stride * (heads / kvHeads), stride];
    const operands = {
      q: over(q, [q.strides[0], ...byHead(q.strides[1]), q.strides[2], 0, q.strides[3]]),
      k: over(k, [k.strides[0], k.strides[1], 0, 0, k.strides[2], k.strides[3]]),
      v: over(v, [v.strides[0], v.strides[1], 0, 0, v.strides[2], 0, v.strides[3]]),
      lengths: over(lengths, lengths.strides),
      mask: mask && over(mask, [mask.strides[0], ...byHead(mask.strides[1]), mask.strides[2], mask.strides[3]]),
      maskScales: maskScales && over(maskScales, [0, ...byHead(maskScales.strides[0])]),
      sinks: sinks && over(sinks, [0, ...byHead(sinks.strides[0])]),
      out: over(node, [node.strides[0], ...byHead(node.strides[2]), node.strides[1], 0, 0, 1]),
    };
    const shape = [batch, kvHeads, heads / kvHeads, queries, keys, headDim, valueDim];
    return attentionDispatches({ ...node.attrs, shape, operands }, context);
  },
};

const convOperands = {
  lower: (node: Node): Node =>
    node.dtype === "f32" ? node.withInputs(node.inputs.map((x, i) => (i === 0 ? asFloats(x) : dense(x)))) : node,
  supports: ({ inputs }: Node): boolean => inputs.every((x, i) => x.size > 0 && isFloat(x) && (i === 0 || x.isWhole)),
};

const convRule: GpuRule<ConvAttrs> = {
  op: convOp,
  ...convOperands,
  dispatches(node, context) {
    const [images, weight, bias] = node.inputs.map((x) => operandOf(x, context));
    const geometry = convGeometry(node.inputs[0].shape, node.shape[1], node.attrs);
    return convolutionDispatches(geometry, { images, weight, bias, out: operandOf(node, context) }, context);
  },
};

/** A small weight's gradient is a few tiles with a very long K, so it is split over the batch (split-K). */
const PARTIAL_GRADIENT_ELEMENTS = 2 ** 21;

const weightGradientRule: GpuRule<ConvWeightGradientAttrs> = {
  op: convWeightGradientOp,
  supports: convOperands.supports,
  lower(node) {
    const { inputs } = convOperands.lower(node);
    const [batch] = inputs[0].shape;
    let parts = Math.max(1, Math.min(batch, Math.floor(PARTIAL_GRADIENT_ELEMENTS / node.size)));
    while (batch % parts !== 0) parts--;
    if (parts === 1 || !convOperands.supports(node.withInputs(inputs))) return node.withInputs(inputs);
    return sum(apply(convWeightGradientOp, inputs, { ...node.attrs, parts }), 0, true);
  },
  dispatches(node, context) {
    const [images, gradient] = node.inputs.map((x) => operandOf(x, context));
    const geometry = convGeometry(node.inputs[0].shape, node.shape[1], node.attrs);
    const tensors = { images, gradient, out: operandOf(node, context) };
    return weightGradientDispatches(geometry, node.attrs.parts, tensors, context);
  },
};

const narrowIndices: GpuRule["dispatches"] = (node, context) => mapDispatches(narrowingProblem(node, context), context);

/** For an op that runs only in its lowered form. */
function loweringRule<Attrs>(op: Op<Attrs>, lower: (node: Node<Attrs>) => Node): GpuRule<Attrs> {
  return { op, lower, supports: () => false, dispatches: () => [] };
}

const RULES = new Map<Op, GpuRule>(
  [
    { op: emptyOp, supports: () => true, dispatches: () => [] },
    { op: narrowIndicesOp, supports: () => true, dispatches: narrowIndices },
    dotRule,
    getRowsRule,
    updateRule(setRowsOp, "set"),
    updateRule(addRowsOp, "add"),
    dequantizeRule,
    ...[recurrenceOp, recurrenceUpdateOp, recurrenceGradientOp].map((op: Op) => loweringRule(op, recurrenceByScan)),
    loweringRule(substituteOp, substituteByScan),
    attentionRule,
    convRule,
    weightGradientRule,
  ].map((rule: GpuRule) => [rule.op, rule]),
);

export function ruleFor(node: Node): GpuRule | undefined {
  return RULES.get(node.op);
}
