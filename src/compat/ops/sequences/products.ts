import { expertLinear } from "../../../ops/experts.js";
import { solveTriangular } from "../../../ops/solve.js";
import { record } from "../../builder.js";
import { GGML_OP_MUL_MAT_ID, GGML_OP_SOLVE_TRI } from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { exactly, stretched } from "./shapes.js";

export function ggml_mul_mat_id(ctx: GgmlContext, as: GgmlTensor, b: GgmlTensor, ids: GgmlTensor): GgmlTensor {
  return record(ctx, {
    name: "ggml_mul_mat_id",
    op: GGML_OP_MUL_MAT_ID,
    src: [as, b, ids],
    lower([as, b, ids]) {
      const [, tokens, rows] = b.shape;
      const used = ids.shape[3];
      const x = exactly("b", b, [tokens, rows, as.shape[3]]);
      return expertLinear(
        rows === 1 ? x : stretched("b", x, 1, used, "whole"),
        exactly("as", as, as.shape.slice(1)),
        exactly("ids", ids, [tokens, used]),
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
  return record(ctx, {
    name: "ggml_solve_tri",
    op: GGML_OP_SOLVE_TRI,
    src: [a, b],
    params: { left: Boolean(left), upper: !lower, unitriangular: Boolean(uni) },
    lower: ([a, b], triangle) => solveTriangular(a, b, triangle),
  });
}
