// ggml.h: views, reshapes and permutations, which share their source's memory, and then copies and casts.

import { refuse } from "../../base/errors.js";
import { elementCount } from "../../dtypes/layout.js";
import { isDense } from "../../graph/layout.js";
import { cast, copy } from "../../ops/cast.js";
import { reshape } from "../../ops/views.js";
import {
  GGML_OP_CONT,
  GGML_OP_CPY,
  GGML_OP_DUP,
  GGML_OP_NONE,
  GGML_OP_PERMUTE,
  GGML_OP_RESHAPE,
  GGML_OP_TRANSPOSE,
  GGML_OP_VIEW,
} from "../constants.js";
import { dtypeOf } from "../core/arguments.js";
import {
  buildOp,
  checkContext,
  denseTensor,
  type GgmlContext,
  placeholder,
  readThrough,
  viewOf,
  withSourcesInErrors,
} from "../core/builder.js";
import { checkTensor, type GgmlTensor, reshapeAndCast } from "../core/tensor.js";
import { withInplace } from "./operands.js";

const NAME_SUFFIXES: Readonly<Record<number, string>> = {
  [GGML_OP_NONE]: "view",
  [GGML_OP_VIEW]: "view",
  [GGML_OP_RESHAPE]: "reshaped",
  [GGML_OP_PERMUTE]: "permuted",
  [GGML_OP_TRANSPOSE]: "transposed",
};

type ViewGeometry = Partial<Pick<GgmlTensor, "ne" | "nb" | "view_offs">>;

function view(name: string, ctx: GgmlContext, op: number, a: GgmlTensor, geometry: () => ViewGeometry): GgmlTensor {
  checkContext(name, ctx);
  return withSourcesInErrors(name, [checkTensor(name, a)], () => {
    const tensor = Object.assign(viewOf(a), geometry(), { opNumber: op, name: `${a.name} (${NAME_SUFFIXES[op]})` });
    if (op !== GGML_OP_NONE) tensor.src[0] = a;
    // Refuses a view that reaches outside its storage.
    readThrough(tensor, placeholder(tensor.root));
    return ctx.adopt(tensor);
  });
}

export function ggml_view_tensor(ctx: GgmlContext, src: GgmlTensor): GgmlTensor {
  return view("ggml_view_tensor", ctx, GGML_OP_NONE, src, () => ({}));
}

/** `strides` starts at axis 1. Any further axes are contiguous. */
function stridedView(
  name: string,
  ctx: GgmlContext,
  a: GgmlTensor,
  sizes: number[],
  strides: number[],
  offset: number,
): GgmlTensor {
  return view(name, ctx, GGML_OP_VIEW, a, () => {
    const { ne, nb } = denseTensor(a.type, sizes);
    for (let axis = 1; axis < 4 && strides.length > 0; axis++)
      nb[axis] = axis <= strides.length ? strides[axis - 1] : nb[axis - 1] * ne[axis - 1];
    return { ne, nb, view_offs: a.view_offs + offset };
  });
}

export function ggml_view_1d(ctx: GgmlContext, a: GgmlTensor, ne0: number, offset: number): GgmlTensor {
  return stridedView("ggml_view_1d", ctx, a, [ne0], [], offset);
}

export function ggml_view_2d(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  nb1: number,
  offset: number,
): GgmlTensor {
  return stridedView("ggml_view_2d", ctx, a, [ne0, ne1], [nb1], offset);
}

export function ggml_view_3d(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  ne2: number,
  nb1: number,
  nb2: number,
  offset: number,
): GgmlTensor {
  return stridedView("ggml_view_3d", ctx, a, [ne0, ne1, ne2], [nb1, nb2], offset);
}

export function ggml_view_4d(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
  nb1: number,
  nb2: number,
  nb3: number,
  offset: number,
): GgmlTensor {
  return stridedView("ggml_view_4d", ctx, a, [ne0, ne1, ne2, ne3], [nb1, nb2, nb3], offset);
}

/** C aborts unless `a` is contiguous. Here the result is then a copy. */
function reshapeView(name: string, ctx: GgmlContext, a: GgmlTensor, sizes: readonly number[]): GgmlTensor {
  const { ne, nb } = withSourcesInErrors(name, [checkTensor(name, a)], () => {
    const dense = denseTensor(a.type, sizes);
    if (elementCount(sizes) !== elementCount(a.ne)) refuse("SHAPE", `ne[${sizes}] has another number of elements`);
    return dense;
  });
  if (isDense(a.layout)) return view(name, ctx, GGML_OP_RESHAPE, a, () => ({ ne, nb }));
  return buildOp(ctx, {
    name,
    op: GGML_OP_RESHAPE,
    src: [a],
    params: ne.toReversed(),
    lower: ([x], shape) => reshape(copy(x), shape),
  });
}

export function ggml_reshape(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return reshapeView("ggml_reshape", ctx, a, checkTensor("ggml_reshape", b).ne);
}

export function ggml_reshape_1d(ctx: GgmlContext, a: GgmlTensor, ne0: number): GgmlTensor {
  return reshapeView("ggml_reshape_1d", ctx, a, [ne0]);
}

export function ggml_reshape_2d(ctx: GgmlContext, a: GgmlTensor, ne0: number, ne1: number): GgmlTensor {
  return reshapeView("ggml_reshape_2d", ctx, a, [ne0, ne1]);
}

export function ggml_reshape_3d(ctx: GgmlContext, a: GgmlTensor, ne0: number, ne1: number, ne2: number): GgmlTensor {
  return reshapeView("ggml_reshape_3d", ctx, a, [ne0, ne1, ne2]);
}

export function ggml_reshape_4d(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
): GgmlTensor {
  return reshapeView("ggml_reshape_4d", ctx, a, [ne0, ne1, ne2, ne3]);
}

function permuteView(
  name: string,
  ctx: GgmlContext,
  op: number,
  a: GgmlTensor,
  targets: readonly number[],
): GgmlTensor {
  return view(name, ctx, op, a, () => {
    const sources = [0, 1, 2, 3].map((target) => targets.indexOf(target));
    if (sources.includes(-1))
      refuse("SHAPE", `the axes must be 0, 1, 2 and 3 in some order, not ${targets.join(", ")}`);
    return { ne: sources.map((axis) => a.ne[axis]), nb: sources.map((axis) => a.nb[axis]) };
  });
}

/** Each argument says where that axis of `a` goes: the inverse of PyTorch's convention. */
export function ggml_permute(
  ctx: GgmlContext,
  a: GgmlTensor,
  axis0: number,
  axis1: number,
  axis2: number,
  axis3: number,
): GgmlTensor {
  return permuteView("ggml_permute", ctx, GGML_OP_PERMUTE, a, [axis0, axis1, axis2, axis3]);
}

export function ggml_transpose(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return permuteView("ggml_transpose", ctx, GGML_OP_TRANSPOSE, a, [1, 0, 2, 3]);
}

export const [ggml_dup, ggml_dup_inplace] = withInplace("ggml_dup", (a) => ({
  op: GGML_OP_DUP,
  src: [a],
  lower: ([x]) => x,
}));

export function ggml_cpy(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_cpy",
    op: GGML_OP_CPY,
    src: [a, b],
    into: b,
    lower: ([x, target]) => reshapeAndCast(x, target.shape, target.dtype),
  });
}

export function ggml_cast(ctx: GgmlContext, a: GgmlTensor, type: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_cast",
    op: GGML_OP_CPY,
    src: [a],
    params: type,
    lower: ([x], type) => cast(x, dtypeOf(type)),
  });
}

export function ggml_cont(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return buildOp(ctx, { name: "ggml_cont", op: GGML_OP_CONT, src: [a], lower: ([x]) => x });
}

function contiguousAs(ctx: GgmlContext, a: GgmlTensor, ne: readonly number[]): GgmlTensor {
  return buildOp(ctx, {
    name: `ggml_cont_${ne.length}d`,
    op: GGML_OP_CONT,
    src: [a],
    params: ne.toReversed(),
    lower: ([x], shape) => reshapeAndCast(x, shape),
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
