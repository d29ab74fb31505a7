import { refuse } from "../base/errors.js";
import { elementCount, isQuantized } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { broadcastShapes, formatShape, isBlockAligned } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { add } from "./arithmetic.js";
import { cast } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import { stateOp } from "./leaves.js";
import { accumulator } from "./promotion.js";
import { expand, full, reshape, squeeze, transpose, unsqueeze } from "./views.js";

/** `[...batch, M, K]` and `[...batch, N, K]` give `[...batch, M, N]`: every row of one times every row of the other. */
export const dotOp: Op<undefined> = {
  name: "dot",
  kind: "opaque",
  infer: ([a, b]) => ({ dtype: accumulator(a.dtype, b.dtype), shape: a.shape.with(-1, b.shape[b.rank - 2]) }),
  cost: ({ size, inputs: [, b] }) => ({ flops: 2 * size * b.shape[b.rank - 1] }),
  gradient: (g, { inputs: [a, b] }) => [dotLike(a, g, across(b)), dotLike(b, transpose(g), across(a))],
  reference(out, [a, b]) {
    const [lefts, rights] = [a.slices(2), b.slices(2)];
    for (const [item, matrix] of out.slices(2).entries()) matrix.write(multiplyRows(lefts[item], rights[item]));
  },
};

/** On the host: every row of `a`, which may be a single one, times every row of a matrix. */
export function multiplyRows(a: HostView, b: HostView): Float64Array {
  const [columns, depth] = b.shape;
  const left = a.read();
  const rows = left.length / depth;
  const products = new Float64Array(rows * columns);
  for (let column = 0; column < columns; column++) {
    const right = b.at(column).read();
    for (let row = 0; row < rows; row++) {
      let total = 0;
      for (let k = 0; k < depth; k++) total += left[row * depth + k] * right[k];
      products[row * columns + column] = total;
    }
  }
  return products;
}

/** An operand's transpose. A product along quantised blocks would round the gradient to 8 bits, so those are decoded. */
export function across(x: Node): Node {
  const turned = transpose(x);
  return isQuantized(x.dtype) && isBlockAligned(turned, x.dtype) ? cast(turned, "f32") : turned;
}

/** `dot(a, b)`, lying in memory as `model` does, so that an optimiser walks a weight and its gradient in step. */
function dotLike(model: Node, a: Node, b: Node): Node {
  const isTransposed = model.strides.at(-2) === 1 && model.strides.at(-1) !== 1;
  // A frozen weight stays packed only as the right operand.
  const isFrozen = b.storage.is(stateOp) && b.storage.attrs.frozen;
  return isTransposed && !isFrozen ? transpose(dot(b, a)) : dot(a, b);
}

/** The primitive, with broadcasting over the batch axes. Its callers have checked the shapes. */
export function dot(a: Node, b: Node): Node {
  // Backends are fast with a quantised operand on the right.
  if (isQuantized(a.dtype) && !isQuantized(b.dtype)) return transpose(dot(b, a));
  const batch = broadcastShapes([a.shape.slice(0, -2), b.shape.slice(0, -2)]) ?? [];
  const rows = a.shape[a.rank - 2];
  const depth = a.shape[a.rank - 1];
  const shape = batch.concat(rows, b.shape[b.rank - 2]);
  if (depth === 0) return full(shape, 0, accumulator(a.dtype, b.dtype));
  if (b.rank === 2) return reshape(apply(dotOp, [reshape(a, [a.size / depth, depth]), b]), shape);

  // Batch axes that share one right matrix are more rows of one product, which also sums that matrix's gradient.
  let kept = b.rank - 2;
  while (kept > 0 && b.shape[kept - 1] === 1) kept--;
  const outer = batch.slice(0, kept === 0 ? 0 : batch.length - (b.rank - 2 - kept));
  const tall = elementCount(batch.slice(outer.length)) * rows;
  const left = reshape(expand(a, [...batch, rows, depth]), [...outer, tall, depth]);
  const right = expand(reshape(b, [...b.shape.slice(0, kept), ...b.shape.slice(-2)]), [...outer, ...b.shape.slice(-2)]);
  return reshape(apply(dotOp, [left, right]), shape);
}

function checkFactor(operand: Node): void {
  checkReal("each operand", operand);
  checkRank("each operand", operand, 1);
}

/** The textbook product, with PyTorch's rules for vectors and batches. */
export function matmul(a: Node, b: Node): Node {
  checkFactor(a);
  checkFactor(b);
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
  checkFactor(x);
  checkFactor(weight);
  const product = x.rank === 1 ? squeeze(dot(unsqueeze(x, 0), weight), 0) : dot(x, weight);
  if (bias === undefined) return product;
  if (bias.rank !== 1 || bias.shape[0] !== weight.shape[0]) {
    refuse(
      "SHAPE",
      `a weight of shape ${formatShape(weight.shape)} needs a bias of shape [${weight.shape[0]}], not ${formatShape(bias.shape)}`,
    );
  }
  return add(product, bias);
}
