import { type DType, isQuantized } from "../../../dtypes/layout.js";
import { isBlockAligned } from "../../../graph/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import type { Target } from "../../../kernels/language/emitter.js";
import {
  activationFormat,
  hasMatmul,
  type Matrix,
  matmul,
  quantizeActivations,
} from "../../../kernels/matmul/index.js";
import type { Work } from "../../../kernels/task.js";
import { dotOp } from "../../../ops/matmul.js";
import { expand, reshape } from "../../../ops/views.js";
import { type Context, hasAdjacentRows, inRows, pointerTo, type Rule, wholeBlocks, withoutRepeats } from "./context.js";

interface Quantizing {
  readonly weightType: DType;
  readonly rowBytes: number;
}

/** Rows of activations in the form that a type of weight multiplies. As a node, it is shared by Q, K and V. */
const quantizeOp: Op<Quantizing> = {
  name: "quantizeActivations",
  kind: "opaque",
  infer: ([rows], { rowBytes }) => ({ dtype: "i8", shape: [rows.shape[0], rowBytes] }),
};

const quantizedDotOp: Op<undefined> = { name: "quantizedDot", kind: "opaque", infer: dotOp.infer, cost: dotOp.cost };

/** The rows of `x`, in the form that this weight multiplies. */
export function activationsFor(x: Node, weight: Node, target: Target): Node {
  const a = inRows(x, ["f32"]);
  if (!isQuantized(weight.dtype)) return a;
  const distinct = withoutRepeats(a, 2);
  const depth = a.shape[a.rank - 1];
  const { rowBytes } = activationFormat(target, weight.dtype, depth);
  const rows = apply(quantizeOp, [reshape(distinct, [-1, depth])], { weightType: weight.dtype, rowBytes });
  return expand(reshape(rows, distinct.shape.with(-1, rowBytes)), a.shape.with(-1, rowBytes));
}

export function weightMatrix(b: Node, context: Context): Matrix {
  return { dtype: b.dtype, pointer: pointerTo(b, context), strides: b.strides, packed: context.segment.isPacked(b) };
}

function product(node: Node, aStrides: readonly number[], context: Context): Work {
  const [a, b] = node.inputs;
  const problem = {
    batch: node.shape.slice(0, -2),
    rows: node.shape[node.rank - 2],
    columns: node.shape[node.rank - 1],
    depth: b.shape[b.rank - 1],
    a: { dtype: a.dtype, pointer: pointerTo(a, context), strides: aStrides },
    b: weightMatrix(b, context),
    out: pointerTo(node, context),
  };
  return matmul(context.target, problem, context.threads);
}

const weight = { input: 1, wantsPacked: true };

export const dotRule: Rule<undefined> = {
  op: dotOp,
  weight,
  lower(node, target) {
    if (node.dtype !== "f32") return node;
    const b = wholeBlocks(node.inputs[1]);
    if (!hasMatmul(b.dtype)) return node;
    const inputs = [activationsFor(node.inputs[0], b, target), b];
    return isQuantized(b.dtype) ? apply(quantizedDotOp, inputs) : node.withInputs(inputs);
  },
  supports: ({ inputs: [a, b] }) =>
    a.dtype === "f32" && hasAdjacentRows(a) && hasMatmul(b.dtype) && !isQuantized(b.dtype),
  work: (node, context) => product(node, node.inputs[0].strides.with(-1, 1), context),
};

export const quantizedDotRule: Rule<undefined> = {
  op: quantizedDotOp,
  weight,
  supports: ({ inputs: [, b] }) => isBlockAligned(b, b.dtype),
  work(node, context) {
    const { shape, strides } = node.inputs[0];
    return product(
      node,
      strides.map((stride) => Math.floor(stride / shape[shape.length - 1])),
      context,
    );
  },
};

export const quantizeRule: Rule<Quantizing> = {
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
