// ggml.h: ops that move elements, or mask them by position: repeat, concat, roll, diagonals, triangles and padding.
import { checkInteger } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import type { Shape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { cast } from "../../ops/cast.js";
import { checkShape } from "../../ops/checks.js";
import {
  concat,
  diagonalMatrices,
  interleaveAxes,
  type PadMode,
  pad,
  repeat,
  roll,
  tril,
  triu,
} from "../../ops/rearrange.js";
import { sum } from "../../ops/reduce.js";
import { select } from "../../ops/strided.js";
import { reshape } from "../../ops/views.js";
import * as C from "../constants.js";
import { enumEntry } from "../core/arguments.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { type Builder, type OpSpec, tileCounts, withInplace } from "./operands.js";

function repeatTo(name: string, ctx: GgmlContext, a: GgmlTensor, shape: Shape): GgmlTensor {
  return buildOp(ctx, {
    name,
    op: C.GGML_OP_REPEAT,
    src: [a],
    params: shape,
    lower: ([x], shape) => cast(repeat(x, tileCounts(x.shape, checkShape(shape))), x.dtype),
  });
}

export function ggml_repeat(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return repeatTo("ggml_repeat", ctx, a, checkTensor("ggml_repeat", b).shape);
}

export function ggml_repeat_4d(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
): GgmlTensor {
  return repeatTo("ggml_repeat_4d", ctx, a, [ne3, ne2, ne1, ne0]);
}

/** The VJP of `ggml_repeat`: `a` is the gradient of its result, and `b` gives only its input's shape. */
export function ggml_repeat_back(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  const name = "ggml_repeat_back";
  return buildOp(ctx, {
    name,
    op: C.GGML_OP_REPEAT_BACK,
    src: [a],
    params: checkTensor(name, b).shape,
    lower: ([x], tile) => cast(sum(reshape(x, interleaveAxes(tileCounts(tile, x.shape), tile)), [0, 2, 4, 6]), x.dtype),
  });
}

export function ggml_concat(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, dim: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_concat",
    op: C.GGML_OP_CONCAT,
    src: [a, b],
    params: dim,
    lower([x, y], dim) {
      if (![0, 1, 2, 3].includes(dim)) refuse("SHAPE", `dim must be 0, 1, 2 or 3, not ${String(dim)}`);
      return concat([x, y], 3 - dim, x.dtype);
    },
  });
}

export function ggml_roll(
  ctx: GgmlContext,
  a: GgmlTensor,
  shift0: number,
  shift1: number,
  shift2: number,
  shift3: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_roll",
    op: C.GGML_OP_ROLL,
    src: [a],
    params: [shift0, shift1, shift2, shift3],
    lower: ([x], shifts) => cast(roll(x, shifts, [3, 2, 1, 0]), x.dtype),
  });
}

export function ggml_diag(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_diag",
    op: C.GGML_OP_DIAG,
    src: [a],
    lower([x]) {
      if (x.shape[2] !== 1) refuse("SHAPE", "each diagonal is one row, so ne[1] must be 1");
      return cast(diagonalMatrices(select(x, 2, 0)), x.dtype);
    },
  });
}

const TRIANGLES: Readonly<Record<number, (x: Node) => Node>> = {
  [C.GGML_TRI_TYPE_UPPER_DIAG]: (x) => triu(x, 0),
  [C.GGML_TRI_TYPE_UPPER]: (x) => triu(x, 1),
  [C.GGML_TRI_TYPE_LOWER_DIAG]: (x) => tril(x, 0),
  [C.GGML_TRI_TYPE_LOWER]: (x) => tril(x, -1),
};

export function ggml_tri(ctx: GgmlContext, a: GgmlTensor, type: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_tri",
    op: C.GGML_OP_TRI,
    src: [a],
    params: type,
    lower: ([x], type) => cast(enumEntry(TRIANGLES, type, "GGML_TRI_TYPE")(x), x.dtype),
  });
}

function diagonalMask(name: string, op: number, fill: number): Builder<[n_past: number]>[] {
  return withInplace(
    name,
    (a, n_past: number): OpSpec<number> => ({
      op,
      src: [a],
      params: n_past,
      lower: ([x], past) => cast(tril(x, checkInteger("n_past", past), fill), x.dtype),
    }),
  );
}

export const [ggml_diag_mask_inf, ggml_diag_mask_inf_inplace] = diagonalMask(
  "ggml_diag_mask_inf",
  C.GGML_OP_DIAG_MASK_INF,
  Number.NEGATIVE_INFINITY,
);
export const [ggml_diag_mask_zero, ggml_diag_mask_zero_inplace] = diagonalMask(
  "ggml_diag_mask_zero",
  C.GGML_OP_DIAG_MASK_ZERO,
  0,
);

/** `arrange` maps the C arguments to the amounts before and after each axis, from ne[0] on. */
function padBuilder<Args extends number[]>(
  name: string,
  mode: PadMode,
  arrange: (...args: Args) => number[],
): Builder<Args> {
  return (ctx, a, ...args) =>
    buildOp(ctx, {
      name,
      op: mode === "reflect" ? C.GGML_OP_PAD_REFLECT_1D : C.GGML_OP_PAD,
      src: [a],
      params: arrange(...args),
      lower: ([x], amounts) => cast(pad(x, amounts, mode), x.dtype),
    });
}

const padAfter = (p0: number, p1: number, p2: number, p3: number): number[] => [0, p0, 0, p1, 0, p2, 0, p3];

function padBothSides(
  lp0: number,
  rp0: number,
  lp1: number,
  rp1: number,
  lp2: number,
  rp2: number,
  lp3: number,
  rp3: number,
): number[] {
  return [lp0, rp0, lp1, rp1, lp2, rp2, lp3, rp3];
}

export const ggml_pad = padBuilder("ggml_pad", "constant", padAfter);
export const ggml_pad_circular = padBuilder("ggml_pad_circular", "circular", padAfter);
export const ggml_pad_ext = padBuilder("ggml_pad_ext", "constant", padBothSides);
export const ggml_pad_ext_circular = padBuilder("ggml_pad_ext_circular", "circular", padBothSides);
export const ggml_pad_reflect_1d = padBuilder("ggml_pad_reflect_1d", "reflect", (p0: number, p1: number) => [p0, p1]);
