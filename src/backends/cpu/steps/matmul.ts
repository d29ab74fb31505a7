/**
 * Lowers matmul nodes for the CPU backends, and hands them to kernels/matmul/plan.ts.
 *
 * - `dot` stays as it is for float weights, and becomes `quantizeActivations` and `quantizedDot` for quantised ones.
 * - It becomes `transposedDot` if B is the transposed view of a weight, as in a backward pass.
 * - A mixture of experts becomes `route`, a gather, `groupedDot`, and a gather that restores the order. Its
 *   weight gradient becomes two such gathers and `groupedGradient`, and its input gradient takes `transposedGroupedDot`.
 */

import { type DType, isQuantized } from "../../../dtypes/layout.js";
import { isBlockAligned } from "../../../graph/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import { isFloatElement, type Target } from "../../../kernels/language/emitter.js";
import type { Epilogue } from "../../../kernels/map/plan.js";
import { activationRowBytes, quantizeActivations } from "../../../kernels/matmul/activations.js";
import { expertGradient } from "../../../kernels/matmul/expert-gradient.js";
import { expertMatmul } from "../../../kernels/matmul/experts.js";
import type { Matrix } from "../../../kernels/matmul/pack.js";
import { matmul } from "../../../kernels/matmul/plan.js";
import { type RoutingTable, route, routingShape } from "../../../kernels/matmul/routing.js";
import { hasMatmul } from "../../../kernels/matmul/strategy.js";
import { mergeWork, type Work } from "../../../kernels/task.js";
import { accumulator, contiguous, copy } from "../../../ops/cast.js";
import { mul } from "../../../ops/elementwise.js";
import { takeRows } from "../../../ops/indexing.js";
import { dotOp, expertCost, expertDotOp, expertWeightGradientOp } from "../../../ops/matmul.js";
import { sum } from "../../../ops/reduce.js";
import { expand, reshape, transpose } from "../../../ops/views.js";
import { slotOp } from "../../../plan/computation.js";
import type { Tiling } from "../../../plan/step.js";
import { splitReduction } from "../../map-problem.js";
import { blockAligned, hasContiguousRows, pointerTo, withContiguousRows, withoutBroadcast } from "../../operands.js";
import type { CpuRule, StepContext } from "./context.js";

interface QuantizeAttrs {
  readonly weightType: DType;
  readonly rowBytes: number;
}

/** Quantises rows of activations for one type of weight. It is a node so that CSE shares it among Q, K and V. */
const quantizeOp: Op<QuantizeAttrs> = {
  name: "quantizeActivations",
  kind: "opaque",
  infer: ([rows], { rowBytes }) => ({ dtype: "i8", shape: [rows.shape[0], rowBytes] }),
};

const quantizedDotOp: Op<undefined> = { name: "quantizedDot", kind: "opaque", infer: dotOp.infer, cost: dotOp.cost };

/** `[..., M, K]` times a weight that is stored as `[..., K, N]`, and may be packed or quantised that way. */
const transposedDotOp: Op<undefined> = {
  name: "transposedDot",
  kind: "opaque",
  infer: ([a, weight]) => ({ dtype: "f32", shape: a.shape.with(-1, weight.shape[weight.rank - 1]) }),
  cost: ({ size, inputs: [a] }) => ({ flops: 2 * size * a.shape[a.rank - 1] }),
};

interface RouteAttrs {
  readonly table: RoutingTable;
  readonly experts: number;
}

/** One table of the assignments, sorted by expert. CSE shares it among all matmuls with the same ids. */
const routeOp: Op<RouteAttrs> = {
  name: "route",
  kind: "opaque",
  infer: ([ids], { table, experts }) => ({ dtype: "i32", shape: routingShape(table, ids.size, experts) }),
};

/** The grouped GEMM: takes sorted rows, experts and groups, and gives a row of results for each sorted row. */
const groupedDotOp: Op<undefined> = {
  name: "groupedDot",
  kind: "opaque",
  infer: ([rows, experts]) => ({ dtype: accumulator(experts.dtype), shape: [rows.shape[0], experts.shape[1]] }),
  cost: expertCost,
};

/** The same for f32 rows and experts that are stored as `[E, K, N]`, and may be packed or quantised that way. */
const transposedGroupedDotOp: Op<undefined> = {
  name: "transposedGroupedDot",
  kind: "opaque",
  infer: ([rows, experts]) => ({ dtype: "f32", shape: [rows.shape[0], experts.shape[2]] }),
  cost: ({ size, inputs: [rows] }) => ({ flops: 2 * size * rows.shape[1] }),
};

/** Takes sorted gradients, sorted rows and starts. Its attribute is the number of experts. */
const groupedGradientOp: Op<number> = {
  name: "groupedGradient",
  kind: "opaque",
  infer: ([g, rows], experts) => ({ dtype: g.dtype, shape: [experts, g.shape[1], rows.shape[1]] }),
  cost: expertWeightGradientOp.cost,
};

const MIN_SPLIT_DEPTH = 2 ** 16;
const PACKED_WEIGHT = { input: 1, wantsPacked: true };

/** Batch items count as rows. A group of columns must start at a panel. */
function matmulTiling({ size, shape }: Node, columnGrain?: number): Tiling {
  const columns = shape[shape.length - 1];
  return { shape: [size / columns, columns], columnGrain };
}

/** A GEMM's tasks divide its result, so one long inner product would get one thread. A reduction is split along K. */
function isLongInnerProduct({ size, inputs }: Node): boolean {
  return size === 1 && inputs[0].size >= MIN_SPLIT_DEPTH && inputs.every(({ dtype }) => dtype === "f32");
}

export const dotRule: CpuRule<undefined> = {
  op: dotOp,
  weight: PACKED_WEIGHT,
  lower(node, target) {
    const [a, given] = node.inputs;
    if (node.dtype === "f64") return lowerF64(node);
    if (isLongInnerProduct(node)) return splitReduction(sum(mul(a, given), -1, true).storage);
    if (needsTransposeB(given)) return apply(transposedDotOp, [withContiguousRows(a, ["f32"]), transpose(given)]);
    const b = blockAligned(given);
    if (!hasMatmul(b.dtype)) return node;
    const inputs = [activationsFor(a, b, target), b];
    return isQuantized(b.dtype) ? apply(quantizedDotOp, inputs) : node.withInputs(inputs);
  },
  supports: ({ dtype, inputs: [a, b] }) =>
    a.dtype === dtype && hasContiguousRows(a) && (dtype === "f64" ? b.dtype === dtype : isFloatElement(b.dtype)),
  tiling: (node, { lanes }) => matmulTiling(node, node.dtype === "f32" ? lanes : undefined),
  work: (node, context, epilogue) => floatMatmulWork(node, weightMatrix(node.inputs[1], context), context, epilogue),
};

export const transposedDotRule: CpuRule<undefined> = {
  op: transposedDotOp,
  weight: { input: 1, wantsPacked: false },
  supports: () => true,
  tiling: (node) => matmulTiling(node),
  work: (node, context, epilogue) =>
    floatMatmulWork(node, transposedMatrix(node.inputs[1], context), context, epilogue),
};

export const quantizedDotRule: CpuRule<undefined> = {
  op: quantizedDotOp,
  weight: PACKED_WEIGHT,
  supports: ({ inputs: [, b] }) => isBlockAligned(b, b.dtype),
  tiling: (node, { lanes }) => matmulTiling(node, lanes),
  work(node, context, epilogue) {
    const [a, b] = node.inputs;
    const strides = a.strides.map((stride) => Math.floor(stride / a.shape[a.rank - 1]));
    return matmulWork(node, strides, weightMatrix(b, context), b.shape[b.rank - 1], context, epilogue);
  },
};

export const quantizeRule: CpuRule<QuantizeAttrs> = {
  op: quantizeOp,
  supports: () => true,
  work(node, context) {
    const [source] = node.inputs;
    const [rows, depth] = source.shape;
    const problem = {
      weightType: node.attrs.weightType,
      rows,
      depth,
      source: pointerTo(source, context),
      rowStride: source.strides[0],
      out: pointerTo(node, context),
    };
    return quantizeActivations(context.target, problem, context.threads);
  },
};

/** Only the sources depend on which assignments share a token. */
function routed(table: RoutingTable, ids: Node, experts: number): Node {
  return apply(routeOp, [reshape(contiguous(ids), table === "sources" ? ids.shape : [ids.size, 1])], {
    table,
    experts,
  });
}

export const expertDotRule: CpuRule<undefined> = {
  op: expertDotOp,
  lower(node, target) {
    const [x, weights, ids] = node.inputs;
    const [sources, groups, positions] = (["sources", "groups", "positions"] as const).map((table) =>
      routed(table, ids, weights.shape[0]),
    );
    const grouped = (op: Op<undefined>, rows: Node, experts: Node): Node =>
      reshape(takeRows(apply(op, [takeRows(rows, sources), experts, groups]), positions), node.shape);
    if (node.dtype === "f32" && needsTransposeB(weights)) {
      return grouped(transposedGroupedDotOp, rowsIn(x, "f32"), transpose(weights));
    }
    const experts = node.dtype === "f64" ? inF64(weights) : blockAligned(weights);
    return grouped(groupedDotOp, activationsFor(x, experts, target), experts);
  },
  // Only the lowered form has kernels.
  supports: () => false,
  work: () => mergeWork([]),
};

/** CSE shares both sorted operands: the rows with the forward pass, and their gradients with the input's gradient. */
export const expertWeightGradientRule: CpuRule<number> = {
  op: expertWeightGradientOp,
  lower(node) {
    const [g, x, ids] = node.inputs;
    const sorted = (rows: Node, choices: Node): Node =>
      takeRows(rowsIn(rows, node.dtype), routed("sources", choices, node.attrs));
    const gradients = sorted(reshape(g, [ids.size, -1]), reshape(ids, [ids.size, 1]));
    const inputs = [gradients, sorted(x, ids), routed("starts", ids, node.attrs)];
    return apply(groupedGradientOp, inputs, node.attrs);
  },
  supports: () => false,
  work: () => mergeWork([]),
};

export const groupedGradientRule: CpuRule<number> = {
  op: groupedGradientOp,
  supports: () => true,
  work(node, context) {
    const [experts, outputs, inputs] = node.shape;
    const [g, x, starts, out] = [...node.inputs, node].map((each) => pointerTo(each, context));
    const problem = {
      dtype: accumulator(node.dtype),
      rows: node.inputs[0].shape[0],
      experts,
      outputs,
      inputs,
      g,
      x,
      starts,
      out,
    };
    return expertGradient(context.target, problem, context.threads);
  },
};

export const routeRule: CpuRule<RouteAttrs> = {
  op: routeOp,
  supports: () => true,
  work(node, context) {
    const [ids] = node.inputs;
    const [tokens, topK] = ids.shape;
    return route({ ...node.attrs, ids: pointerTo(ids, context), tokens, topK, out: pointerTo(node, context) });
  },
};

export const groupedDotRule: CpuRule<undefined> = {
  op: groupedDotOp,
  weight: PACKED_WEIGHT,
  supports: ({ inputs: [, experts] }) => isBlockAligned(experts, experts.dtype),
  work: (node, context) => groupedWork(node, weightMatrix(node.inputs[1], context), context),
};

export const transposedGroupedDotRule: CpuRule<undefined> = {
  op: transposedGroupedDotOp,
  weight: { input: 1, wantsPacked: false },
  supports: () => true,
  work: (node, context) => groupedWork(node, transposedMatrix(node.inputs[1], context), context),
};

function groupedWork(node: Node, b: Matrix, context: StepContext): Work {
  const [a, weights, groups] = node.inputs;
  const problem = {
    rows: a.shape[0],
    experts: weights.shape[0],
    columns: node.shape[1],
    depth: weights.size / weights.shape[0] / node.shape[1],
    a: pointerTo(a, context),
    b,
    groups: pointerTo(groups, context),
    out: pointerTo(node, context),
  };
  return expertMatmul(context.target, problem, context.threads);
}

/** Converts a narrower operand, but not once for each batch item that shares it. */
function inF64(x: Node): Node {
  if (x.dtype === "f64") return x;
  const distinct = blockAligned(withoutBroadcast(x, 2));
  return expand(copy(isQuantized(distinct.dtype) ? copy(distinct, "f32") : distinct, "f64"), x.shape);
}

const rowsIn = (x: Node, dtype: DType): Node => withContiguousRows(dtype === "f64" ? inF64(x) : x, [dtype]);

/** Only B can be read with any strides. So a transposed A that is the larger operand changes places with it. */
function lowerF64(node: Node): Node {
  const [a, b] = node.inputs.map(inF64);
  const [rows, columns] = node.shape.slice(-2);
  const swaps = !hasContiguousRows(a) && 4 * columns < Math.min(rows, a.shape[a.rank - 1]);
  const [left, right] = swaps ? [b, a] : [a, b];
  const result = apply(dotOp, [rowsIn(left, "f64"), right]);
  return swaps ? transpose(result) : result;
}

/** Whether B is the transposed view of a quantised weight, or of a frozen one that another matmul may pack. */
function needsTransposeB(b: Node): boolean {
  if (!hasMatmul(b.dtype) || (b.strides.at(-1) === 1 && isBlockAligned(b, b.dtype))) return false;
  if (isQuantized(b.dtype)) return isBlockAligned(transpose(b), b.dtype);
  return b.strides.at(-2) === 1 && b.storage.is(slotOp) && b.storage.attrs.source === "frozen";
}

/** The rows of `x` in the form that this weight multiplies: f32 or f64, or quantised once for each distinct row. */
function activationsFor(x: Node, weight: Node, target: Target): Node {
  const a = rowsIn(x, accumulator(weight.dtype));
  if (!isQuantized(weight.dtype)) return a;
  const distinct = withoutBroadcast(a, 2);
  const depth = a.shape[a.rank - 1];
  const rowBytes = activationRowBytes(target, weight.dtype, depth);
  const rows = apply(quantizeOp, [reshape(distinct, [-1, depth])], { weightType: weight.dtype, rowBytes });
  return expand(reshape(rows, distinct.shape.with(-1, rowBytes)), a.shape.with(-1, rowBytes));
}

function weightMatrix(b: Node, context: StepContext): Matrix {
  return { dtype: b.dtype, pointer: pointerTo(b, context), strides: b.strides, packed: context.segment.isPacked(b) };
}

/** A weight that is stored as [K, N]. Plain floats need only their strides swapped. */
function transposedMatrix(weight: Node, context: StepContext): Matrix {
  const b = weightMatrix(transpose(weight), context);
  return { ...b, transposeB: b.packed || isQuantized(b.dtype) };
}

function matmulWork(
  node: Node,
  aStrides: readonly number[],
  b: Matrix,
  depth: number,
  context: StepContext,
  epilogue?: Epilogue,
): Work {
  const [a] = node.inputs;
  const problem = {
    batch: node.shape.slice(0, -2),
    rows: node.shape[node.rank - 2],
    columns: node.shape[node.rank - 1],
    depth,
    a: { dtype: a.dtype, pointer: pointerTo(a, context), strides: aStrides },
    b,
    out: pointerTo(node, context),
    epilogue,
  };
  return matmul(context.target, problem, context.threads);
}

function floatMatmulWork(node: Node, b: Matrix, context: StepContext, epilogue?: Epilogue): Work {
  const [a] = node.inputs;
  return matmulWork(node, a.strides.with(-1, 1), b, a.shape[a.rank - 1], context, epilogue);
}
