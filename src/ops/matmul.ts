// Matrix multiplication. The primitive is `dot`, a batched matmul with B transposed (BLAS's NT form), so both operands
// run along K, as weights are stored. `matmul` and `linear` lower to it. `expertDot` is its mixture-of-experts form,
// which picks B for each row at run time.
import { refuse } from "../base/errors.js";
import { elementCount, isQuantized } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { broadcastShapes, formatShape, isBlockAligned, padShape, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op, type OpCost } from "../graph/node.js";
import { accumulator, cast } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import { add } from "./elementwise.js";
import { asIndices, takeRows } from "./indexing.js";
import { iota, stateOp } from "./leaves.js";
import { sum } from "./reduce.js";
import { expand, full, permute, reshape, squeeze, transpose, unsqueeze } from "./views.js";

/** `torch.matmul`, with its rules for vectors and batches. */
export function matmul(a: Node, b: Node): Node {
  checkOperand(a);
  checkOperand(b);
  const left = a.rank === 1 ? unsqueeze(a, 0) : a;
  const right = b.rank === 1 ? unsqueeze(b, 0) : transpose(b);
  const shapes = (): string => `cannot multiply ${formatShape(a.shape)} by ${formatShape(b.shape)}`;
  const [columns, rows] = [left.shape.at(-1), right.shape.at(-1)];
  if (columns !== rows) {
    const hint = columns === b.shape.at(-1) ? "; for a weight stored as [outputs, inputs], use x.linear(weight)" : "";
    refuse("SHAPE", `${shapes()}: the first has ${columns} columns, and the second ${rows} rows${hint}`);
  }
  if (broadcastShapes([left.shape.slice(0, -2), right.shape.slice(0, -2)]) === undefined) {
    refuse("SHAPE", `${shapes()}: their batch axes do not broadcast`);
  }
  return squeeze(dot(left, right), [...(a.rank === 1 ? [-2] : []), ...(b.rank === 1 ? [-1] : [])]);
}

/** `x` times the transpose of a weight stored as `[outputs, inputs]`. */
export function linear(x: Node, weight: Node, bias?: Node): Node {
  checkRank("the input", x, 1);
  if (weight.rank !== 2 || weight.shape[1] !== x.shape.at(-1)) {
    const needs = `an input of shape ${formatShape(x.shape)} needs a weight of shape [outputs, ${x.shape.at(-1)}]`;
    const hint =
      weight.shape[0] === x.shape.at(-1) ? "; for a weight stored as [inputs, outputs], use x.matmul(weight)" : "";
    refuse("SHAPE", `${needs}, not ${formatShape(weight.shape)}${hint}`);
  }
  checkOperand(x);
  checkOperand(weight);
  const result = x.rank === 1 ? squeeze(dot(unsqueeze(x, 0), weight), 0) : dot(x, weight);
  if (bias === undefined) return result;
  if (bias.rank !== 1 || bias.shape[0] !== weight.shape[0]) {
    refuse(
      "SHAPE",
      `a weight of shape ${formatShape(weight.shape)} needs a bias of shape [${weight.shape[0]}], not ${formatShape(bias.shape)}`,
    );
  }
  return add(result, bias);
}

function checkOperand(operand: Node): void {
  checkReal("each operand", operand);
  checkRank("each operand", operand, 1);
}

/** `dotOp`, with broadcasting over the batch axes. Callers have checked the shapes. */
export function dot(a: Node, b: Node): Node {
  // The quantised kernels take the quantised operand as B.
  if (isQuantized(a.dtype) && !isQuantized(b.dtype)) return transpose(dot(b, a));
  const batch = broadcastShapes([a.shape.slice(0, -2), b.shape.slice(0, -2)]) ?? [];
  const rows = a.shape[a.rank - 2];
  const depth = a.shape[a.rank - 1];
  const shape = batch.concat(rows, b.shape[b.rank - 2]);
  if (depth === 0) return full(shape, 0, accumulator(a.dtype, b.dtype));
  if (b.rank === 2) return reshape(apply(dotOp, [reshape(a, [a.size / depth, depth]), b]), shape);

  // Batch axes over which B is broadcast are merged into M. The VJP then sums B's gradient within one matmul.
  let kept = b.rank - 2;
  while (kept > 0 && b.shape[kept - 1] === 1) kept--;
  const outer = batch.slice(0, kept === 0 ? 0 : batch.length - (b.rank - 2 - kept));
  const mergedRows = elementCount(batch.slice(outer.length)) * rows;
  const left = reshape(expand(a, [...batch, rows, depth]), [...outer, mergedRows, depth]);
  const right = expand(reshape(b, [...b.shape.slice(0, kept), ...b.shape.slice(-2)]), [...outer, ...b.shape.slice(-2)]);
  // An operand that is still broadcast is read, and gets a gradient, once for each item of the batch. That may cost
  // more than copying the other operand and the result.
  const resultSize = elementCount(shape);
  const isCostly = (given: Node, broadcast: Node, other: Node): boolean =>
    broadcast.size > given.size && broadcast.size > other.size + resultSize;
  const merges = resultSize > 0 && !isQuantized(b.dtype) && (isCostly(a, left, right) || isCostly(b, right, left));
  if (merges) return mergedDot(a, b, shape);
  return reshape(apply(dotOp, [left, right]), shape);
}

/** Merges each batch axis that only A has into M, and each that only B has into N. The result is a permuted view. */
function mergedDot(a: Node, b: Node, shape: Shape): Node {
  const [left, right] = [a, b].map((operand) => reshape(operand, padShape(operand.shape, shape.length)));
  const [batch, rowAxis, lastAxis] = [[...shape.keys()].slice(0, -2), shape.length - 2, shape.length - 1];
  const shared = batch.filter((axis) => left.shape[axis] === right.shape[axis]);
  const [ofA, ofB] = [left, right].map((x) => batch.filter((axis) => !shared.includes(axis) && x.shape[axis] !== 1));
  const extents = (axes: readonly number[]): number[] => axes.map((axis) => shape[axis]);
  const matrices = [left, right].map((x) => {
    const permuted = permute(x, [...shared, ...ofA, ...ofB, rowAxis, lastAxis]);
    return reshape(permuted, [...extents(shared), -1, x.shape[lastAxis]]);
  });
  const order = [...shared, ...ofA, rowAxis, ...ofB, lastAxis];
  const inverse = [...shape.keys()].map((axis) => order.indexOf(axis));
  return permute(reshape(apply(dotOp, matrices), extents(order)), inverse);
}

/** `[...batch, M, K]` and `[...batch, N, K]` give `[...batch, M, N]`. */
export const dotOp: Op<undefined> = {
  name: "dot",
  kind: "opaque",
  infer: ([a, b]) => ({ dtype: accumulator(a.dtype, b.dtype), shape: a.shape.with(-1, b.shape[b.rank - 2]) }),
  cost: ({ size, inputs: [, b] }) => ({ flops: 2 * size * b.shape[b.rank - 1] }),
  gradient: (g, { inputs: [a, b] }) => [
    dotLike(a, g, transposeForVjp(b)),
    dotLike(b, transpose(g), transposeForVjp(a)),
  ],
  reference(out, [a, b]) {
    const [lefts, rights] = [a.slices(2), b.slices(2)];
    for (const [item, matrix] of out.slices(2).entries()) matrix.write(referenceDot(lefts[item], rights[item]));
  },
};

/** `a`, which is `[M, K]` or a single row, times the transpose of `b`, `[N, K]`. */
function referenceDot(a: HostView, b: HostView): Float64Array {
  const [columns, depth] = b.shape;
  const left = a.read();
  const rows = left.length / depth;
  const result = new Float64Array(rows * columns);
  for (let column = 0; column < columns; column++) {
    const right = b.at(column).read();
    for (let row = 0; row < rows; row++) {
      let total = 0;
      for (let k = 0; k < depth; k++) total += left[row * depth + k] * right[k];
      result[row * columns + column] = total;
    }
  }
  return result;
}

/**
 * Transposes an operand for a VJP. If quantised blocks would then run along K, the operand is dequantised, since a
 * quantised matmul would round the gradient to int8.
 */
function transposeForVjp(x: Node): Node {
  const transposed = transpose(x);
  return isQuantized(x.dtype) && isBlockAligned(transposed, x.dtype) ? cast(transposed, "f32") : transposed;
}

/** `dot(a, b)` in the memory order of `like`, so that an optimiser reads a weight and its gradient contiguously. */
function dotLike(like: Node, a: Node, b: Node): Node {
  const isTransposed = like.strides.at(-2) === 1 && like.strides.at(-1) !== 1;
  // A frozen weight stays packed only while it is B.
  const isFrozen = b.storage.is(stateOp) && b.storage.attrs.frozen;
  return isTransposed && !isFrozen ? transpose(dot(b, a)) : dot(a, b);
}

/** Each row of `x` times the transpose of the expert that its id selects. The ids broadcast against the rows. */
export function expertLinear(x: Node, experts: Node, ids: Node): Node {
  checkRank("the input", x, 1);
  for (const [name, operand] of Object.entries({ "the input": x, "the experts": experts })) {
    checkReal(name, operand);
  }
  const input = `an input of shape ${formatShape(x.shape)}`;
  const [count, outputs, depth] = experts.shape;
  if (experts.rank !== 3 || count === 0 || depth !== x.shape.at(-1)) {
    const needs = `at least one expert, in shape [experts, outputs, ${x.shape.at(-1)}]`;
    refuse("SHAPE", `${input} needs ${needs}, not ${formatShape(experts.shape)}`);
  }
  const uses = broadcastShapes([x.shape.slice(0, -1), ids.shape]);
  if (uses === undefined) {
    const hint = "to send each row to several experts, use x.unsqueeze(-2)";
    refuse("SHAPE", `ids of shape ${formatShape(ids.shape)} do not broadcast against the rows of ${input}; ${hint}`);
  }
  const shape = [...uses, outputs];
  if (elementCount(shape) === 0 || depth === 0) return full(shape, 0, accumulator(x.dtype, experts.dtype));

  // Gathering from 0..count-1 is the bounds check: an id out of range fails the run.
  const checked = takeRows(unsqueeze(iota(count), -1), reshape(asIndices("the ids", ids), [ids.size]));
  // Trailing axes over which a row is broadcast become the U axis, so that each row is quantised or packed once.
  const own = padShape(x.shape.slice(0, -1), uses.length);
  const distinct = uses.slice(0, own.findLastIndex((extent) => extent !== 1) + 1);
  const rows = expand(reshape(x, [...own.slice(0, distinct.length), depth]), [...distinct, depth]);
  const choices = reshape(expand(reshape(checked, ids.shape), uses), [elementCount(distinct), -1]);
  return reshape(apply(expertDotOp, [reshape(rows, [-1, depth]), experts, choices]), shape);
}

/** Rows `[M, K]`, experts `[E, N, K]` and ids `[M, U]` give `[M, U, N]`. The ids are known to be in range. */
export const expertDotOp: Op<undefined> = {
  name: "expertDot",
  kind: "opaque",
  infer: ([x, experts, ids]) => ({
    dtype: accumulator(x.dtype, experts.dtype),
    shape: [...ids.shape, experts.shape[1]],
  }),
  cost: expertCost,
  gradient: (g, { inputs: [x, experts, ids] }) => [
    expertInputGradient(g, experts, ids),
    apply(expertWeightGradientOp, [g, cast(x, g.dtype), ids], experts.shape[0]),
  ],
  reference(out, [x, experts, ids]) {
    const results = out.slices(1);
    const selected = ids.read();
    for (const [use, result] of results.entries()) {
      result.write(referenceDot(x.at(Math.floor(use / ids.shape[1])), experts.at(selected[use])));
    }
  },
};

/** The gradient of `expertDot` for its rows: each use goes back through its expert, and a row's uses add up. */
function expertInputGradient(g: Node, experts: Node, ids: Node): Node {
  const uses = [reshape(g, [ids.size, -1]), transposeForVjp(experts), reshape(ids, [ids.size, 1])];
  return sum(reshape(apply(expertDotOp, uses), [...ids.shape, -1]), 1);
}

/**
 * The gradient of `expertDot` for its experts. `[M, U, N]`, rows `[M, K]` and ids `[M, U]` give `[E, N, K]`: each use
 * adds an outer product to its own expert. The attribute is E.
 */
export const expertWeightGradientOp: Op<number> = {
  name: "expertWeightGradient",
  kind: "opaque",
  infer: ([g, x], count) => ({ dtype: accumulator(g.dtype, x.dtype), shape: [count, g.shape[2], x.shape[1]] }),
  cost: ({ inputs: [g, x] }) => ({ flops: 2 * g.size * x.shape[1] }),
  gradient: (h, { inputs: [g, x, ids] }) => [apply(expertDotOp, [x, h, ids]), expertInputGradient(g, h, ids)],
  reference(out, [g, x, ids]) {
    const [, outputs, depth] = out.shape;
    const [gradients, rows, totals] = [g.read(), x.read(), new Float64Array(out.size)];
    for (const [use, expert] of ids.read().entries()) {
      const row = Math.floor(use / ids.shape[1]) * depth;
      for (let n = 0, at = expert * outputs * depth; n < outputs; n++) {
        for (let k = 0; k < depth; k++) totals[at++] += gradients[use * outputs + n] * rows[row + k];
      }
    }
    out.write(totals);
  },
};

/** Each row of the result reads one expert, so a small batch reads only some of them. */
export function expertCost({ size, inputs: [, experts] }: Node): OpCost {
  const [count, outputs, depth] = experts.shape;
  return { flops: 2 * size * depth, partialReads: [[experts, size / outputs / count]] };
}
