import { cast } from "../../ops/cast.js";
import { record } from "../builder.js";
import { GGML_OP_CONT, GGML_OP_CPY, GGML_OP_DUP } from "../constants.js";
import type { GgmlContext } from "../context.js";
import { type GgmlTensor, refilled } from "../tensor.js";
import { dtypeOf } from "../types.js";

export function ggml_dup(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return record(ctx, { name: "ggml_dup", op: GGML_OP_DUP, src: [a], lower: ([x]) => x });
}

export function ggml_dup_inplace(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return record(ctx, { name: "ggml_dup_inplace", op: GGML_OP_DUP, src: [a], into: a, lower: ([x]) => x });
}

export function ggml_cpy(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return record(ctx, {
    name: "ggml_cpy",
    op: GGML_OP_CPY,
    src: [a, b],
    into: b,
    lower: ([x, target]) => refilled(x, target.shape, target.dtype),
  });
}

export function ggml_cast(ctx: GgmlContext, a: GgmlTensor, type: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_cast",
    op: GGML_OP_CPY,
    src: [a],
    params: type,
    lower: ([x], type) => cast(x, dtypeOf(type)),
  });
}

export function ggml_cont(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return record(ctx, { name: "ggml_cont", op: GGML_OP_CONT, src: [a], lower: ([x]) => x });
}

function contiguousAs(ctx: GgmlContext, a: GgmlTensor, ne: readonly number[]): GgmlTensor {
  return record(ctx, {
    name: `ggml_cont_${ne.length}d`,
    op: GGML_OP_CONT,
    src: [a],
    params: ne.toReversed(),
    lower: ([x], shape) => refilled(x, shape),
  });
}

export function ggml_cont_1d(ctx: GgmlContext, a: GgmlTensor, ne0: number): GgmlTensor {
  return contiguousAs(ctx, a, [ne0]);
}

export function ggml_cont_2d(ctx: GgmlContext, a: GgmlTensor, ne0: number, ne1: number): GgmlTensor {
  return contiguousAs(ctx, a, [ne0, ne1]);
}

export function ggml_cont_3d(ctx: GgmlContext, a: GgmlTensor, ne0: number, ne1: number, ne2: number): GgmlTensor {
  return contiguousAs(ctx, a, [ne0, ne1, ne2]);
}

export function ggml_cont_4d(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
): GgmlTensor {
  return contiguousAs(ctx, a, [ne0, ne1, ne2, ne3]);
}
