// ggml.h: reductions and sorting. They work along ne[0], unless they reduce the whole tensor.
import { checkInteger } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import { sameShape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { cast } from "../../ops/cast.js";
import { eq } from "../../ops/elementwise.js";
import { cumsum, mean, sum } from "../../ops/reduce.js";
import { argmax, argsort } from "../../ops/sort.js";
import * as C from "../constants.js";
import { enumEntry } from "../core/arguments.js";
import { buildOp, type GgmlContext, withSourcesInErrors } from "../core/builder.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { type Builder, inOperandType, upcast } from "./operands.js";
import { ggml_view_4d } from "./views.js";

function reduction(name: string, op: number, compute: (x: Node) => Node): Builder {
  return (ctx, a) => buildOp(ctx, { name, op, src: [a], lower: ([x]) => compute(x) });
}

export const ggml_sum = reduction("ggml_sum", C.GGML_OP_SUM, (x) => inOperandType(x, sum));
export const ggml_sum_rows = reduction("ggml_sum_rows", C.GGML_OP_SUM_ROWS, (x) => cast(sum(x, -1, true), x.dtype));
export const ggml_mean = reduction("ggml_mean", C.GGML_OP_MEAN, (x) => cast(mean(upcast(x), -1, true), "f32"));
export const ggml_cumsum = reduction("ggml_cumsum", C.GGML_OP_CUMSUM, (x) => cast(cumsum(x, -1), x.dtype));
/** Of equal maxima, the last wins. */
export const ggml_argmax = reduction("ggml_argmax", C.GGML_OP_ARGMAX, (x) => argmax(x, -1, false, "last"));

export function ggml_count_equal(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_count_equal",
    op: C.GGML_OP_COUNT_EQUAL,
    src: [a, b],
    lower([x, y]) {
      if (!sameShape(x.shape, y.shape)) refuse("SHAPE", "the two tensors must have the same shape");
      return cast(sum(eq(x, y)), "i64");
    },
  });
}

const IS_DESCENDING = { [C.GGML_SORT_ORDER_ASC]: false, [C.GGML_SORT_ORDER_DESC]: true };

export function ggml_argsort(ctx: GgmlContext, a: GgmlTensor, order: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_argsort",
    op: C.GGML_OP_ARGSORT,
    src: [a],
    params: order,
    lower: ([x], order) => argsort(x, -1, enumEntry(IS_DESCENDING, order, "GGML_SORT_ORDER")),
  });
}

/** The indices of the `k` largest elements. C leaves their order open; here the largest comes first. */
export function ggml_top_k(ctx: GgmlContext, a: GgmlTensor, k: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_top_k",
    op: C.GGML_OP_TOP_K,
    src: [a],
    params: k,
    lower: ([x], k) => argsort(x, -1, true, checkInteger("k", k, 0)),
  });
}

/** As `ggml_top_k`, but a view of a full sort, since a program may rely on those strides. */
export function ggml_argsort_top_k(ctx: GgmlContext, a: GgmlTensor, k: number): GgmlTensor {
  const name = "ggml_argsort_top_k";
  const [length] = checkTensor(name, a).ne;
  withSourcesInErrors(name, [a], () => {
    if (checkInteger("k", k, 0) > length) refuse("SHAPE", `k is ${k}, but a row has only ${length} elements`);
  });
  const sorted = ggml_argsort(ctx, a, C.GGML_SORT_ORDER_DESC);
  const { ne, nb } = sorted;
  return ggml_view_4d(ctx, sorted, k, ne[1], ne[2], ne[3], nb[1], nb[2], nb[3], 0);
}
