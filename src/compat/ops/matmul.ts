// ggml.h: matmuls, including the mixture-of-experts `ggml_mul_mat_id`, and triangular solves.

import { refuse } from "../../base/errors.js";
import type { Node } from "../../graph/node.js";
import { cast } from "../../ops/cast.js";
import { checkReal } from "../../ops/checks.js";
import { dot, expertLinear } from "../../ops/matmul.js";
import { solveTriangular } from "../../ops/triangular.js";
import { reshape, transpose } from "../../ops/views.js";
import { GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID, GGML_OP_OUT_PROD, GGML_OP_SOLVE_TRI } from "../constants.js";
import { buildOp, type GgmlContext, operationOf } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { expectShape, repeatAxis } from "./operands.js";

/** Computes b @ a^T. On ne[2] and ne[3], each matrix of `a` serves consecutive matrices of `b`, as in GQA. */
function groupedMatmul(a: Node, b: Node): Node {
  checkReal("a", a);
  checkReal("b", b);
  const groupSizes = [0, 1].map((axis) => (b.shape[axis] === a.shape[axis] ? 1 : b.shape[axis] / a.shape[axis]));
  if (!groupSizes.every(Number.isInteger)) refuse("SHAPE", "ne[2] and ne[3] of b must be multiples of those of a");
  const grouped = (x: Node, [outer, inner]: readonly number[]): Node =>
    reshape(x, [a.shape[0], outer, a.shape[1], inner, ...x.shape.slice(2)]);
  return cast(reshape(dot(grouped(b, groupSizes), grouped(a, [1, 1])), b.shape.with(-1, a.shape[2])), "f32");
}

export function ggml_mul_mat(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_mul_mat",
    op: GGML_OP_MUL_MAT,
    src: [a, b],
    lower([weight, x]) {
      if (weight.shape[3] !== x.shape[3]) {
        const hint = weight.shape[3] === x.shape[2] ? "; for the textbook product, transpose b" : "";
        refuse("SHAPE", `multiplies rows by rows, so a and b need the same ne[0]${hint}`);
      }
      return groupedMatmul(weight, x);
    },
  });
}

/** Changes nothing: accumulation is always in f32. */
export function ggml_mul_mat_set_prec(a: GgmlTensor, _prec: number): void {
  operationOf("ggml_mul_mat_set_prec", a, [GGML_OP_MUL_MAT]);
}

/** Changes nothing: the matmul always reads the matrix itself. */
export function ggml_mul_mat_set_hint(a: GgmlTensor, _hint: number): void {
  operationOf("ggml_mul_mat_set_hint", a, [GGML_OP_MUL_MAT]);
}

export function ggml_out_prod(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_out_prod",
    op: GGML_OP_OUT_PROD,
    src: [a, b],
    lower([left, right]) {
      if (left.shape[2] !== right.shape[2]) refuse("SHAPE", "sums over rows, so a and b need the same ne[1]");
      return groupedMatmul(transpose(left), transpose(right));
    },
  });
}

export function ggml_mul_mat_id(ctx: GgmlContext, as: GgmlTensor, b: GgmlTensor, ids: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_mul_mat_id",
    op: GGML_OP_MUL_MAT_ID,
    src: [as, b, ids],
    lower([as, b, ids]) {
      const [, tokens, rows] = b.shape;
      const used = ids.shape[3];
      const x = expectShape("b", b, [tokens, rows, as.shape[3]]);
      return expertLinear(
        rows === 1 ? x : repeatAxis("b", x, 1, used, "tile"),
        expectShape("as", as, as.shape.slice(1)),
        expectShape("ids", ids, [tokens, used]),
      );
    },
  });
}

export function ggml_solve_tri(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  left: boolean,
  lower: boolean,
  uni: boolean,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_solve_tri",
    op: GGML_OP_SOLVE_TRI,
    src: [a, b],
    params: { left: Boolean(left), upper: !lower, unitriangular: Boolean(uni) },
    lower: ([a, b], triangle) => solveTriangular(a, b, triangle),
  });
}
