// ggml.h: pooling and interpolation.
import { checkInteger, checkNumber } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import { type Shape, sameShape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { gradientThrough } from "../../ops/autograd.js";
import { cast, withUpcast } from "../../ops/cast.js";
import { checkShape } from "../../ops/checks.js";
import {
  antialiasedTaps,
  cubic,
  filterTaps,
  nearestTaps,
  resample,
  sourceCoordinates,
  type Taps,
  TRIANGLE,
} from "../../ops/interpolate.js";
import { maxOverWindows, meanOverWindows } from "../../ops/pooling.js";
import { padForOutputSize, perAxis, slidingWindow } from "../../ops/sliding.js";
import { full } from "../../ops/views.js";
import {
  GGML_OP_POOL_1D,
  GGML_OP_POOL_2D,
  GGML_OP_POOL_2D_BACK,
  GGML_OP_POOL_AVG,
  GGML_OP_POOL_MAX,
  GGML_OP_UPSCALE,
  GGML_SCALE_FLAG_ALIGN_CORNERS,
  GGML_SCALE_FLAG_ANTIALIAS,
  GGML_SCALE_MODE_BICUBIC,
  GGML_SCALE_MODE_COUNT,
  GGML_SCALE_MODE_NEAREST,
} from "../constants.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { formatNe } from "./conv-geometry.js";

/** The maximum of a window that lies wholly in the padding: C's `-FLT_MAX`. */
const MIN_FLOAT = -3.4028234663852886e38;

const SCALE_FLAGS = GGML_SCALE_FLAG_ALIGN_CORNERS | GGML_SCALE_FLAG_ANTIALIAS;

/** The lists are outermost first. */
interface PoolParams {
  readonly op: number;
  readonly kernel: readonly number[];
  readonly stride: readonly number[];
  readonly padding: readonly number[];
}

export function ggml_pool_1d(
  ctx: GgmlContext,
  a: GgmlTensor,
  op: number,
  k0: number,
  s0: number,
  p0: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_pool_1d",
    op: GGML_OP_POOL_1D,
    src: [a],
    params: { op, kernel: [k0], stride: [s0], padding: [p0] },
    lower: ([x], pooling) => pool(x, pooling),
  });
}

export function ggml_pool_2d(
  ctx: GgmlContext,
  a: GgmlTensor,
  op: number,
  k0: number,
  k1: number,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_pool_2d",
    op: GGML_OP_POOL_2D,
    src: [a],
    params: { op, kernel: [k1, k0], stride: [s1, s0], padding: [p1, p0] },
    lower: ([x], pooling) => pool(x, pooling),
  });
}

/** The gradient for the input `af`, from the gradient `a` for its pooled form. */
export function ggml_pool_2d_back(
  ctx: GgmlContext,
  a: GgmlTensor,
  af: GgmlTensor,
  op: number,
  k0: number,
  k1: number,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_pool_2d_back",
    op: GGML_OP_POOL_2D_BACK,
    src: [a, af],
    params: { op, kernel: [k1, k0], stride: [s1, s0], padding: [p1, p0] },
    lower: ([g, x], pooling) => {
      const { shape } = pool(x, pooling);
      if (!sameShape(shape, g.shape))
        refuse("SHAPE", `the gradient must be ${formatNe(shape)}, not ${formatNe(g.shape)}`);
      return gradientThrough(cast(g, "f32"), [cast(x, "f32")], ([input]) => pool(input, pooling))[0] as Node;
    },
  });
}

export function ggml_upscale(ctx: GgmlContext, a: GgmlTensor, scale_factor: number, mode: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_upscale",
    op: GGML_OP_UPSCALE,
    src: [a],
    params: { factor: scale_factor, mode },
    lower: ([x], { factor, mode }) => {
      checkInteger("scale_factor", factor, 1);
      return resize(
        x,
        x.shape.map((extent, axis) => (axis < 2 ? extent : extent * factor)),
        mode,
      );
    },
  });
}

export function ggml_interpolate(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
  mode: number,
): GgmlTensor {
  return resizeTo(ctx, "ggml_interpolate", a, [ne3, ne2, ne1, ne0], mode);
}

/** @deprecated As in C: use `ggml_interpolate`. */
export function ggml_upscale_ext(
  ctx: GgmlContext,
  a: GgmlTensor,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
  mode: number,
): GgmlTensor {
  return resizeTo(ctx, "ggml_upscale_ext", a, [ne3, ne2, ne1, ne0], mode);
}

/** A fractional padding applies only at the far end: 0.5 adds one element there, which YOLO uses to keep its size. */
function pool(x: Node, { op, kernel, stride, padding }: PoolParams): Node {
  const axes = kernel.length;
  const before = padding.map((side) => Math.floor(checkNumber("padding", side)));
  const symmetric = slidingWindow(perAxis("the kernel size", kernel, axes, 1), { stride, padding: before });
  const outputSize = x.shape
    .slice(-axes)
    .map((extent, axis) => Math.floor((extent + 2 * padding[axis] - kernel[axis]) / stride[axis]) + 1);
  if (outputSize.some((count) => count < 1))
    refuse(
      "SHAPE",
      `a window of ${formatNe(kernel)} with a padding of [${padding.toReversed()}] does not fit into ${formatNe(x.shape)}`,
    );
  const window = padForOutputSize(outputSize, x.shape, symmetric);
  if (op === GGML_OP_POOL_MAX) return maxOverWindows(cast(x, "f32"), window, MIN_FLOAT);
  if (op !== GGML_OP_POOL_AVG) refuse("ARGUMENT", `op must be GGML_OP_POOL_MAX or GGML_OP_POOL_AVG, not ${op}`);
  // C's average includes the padding in two dimensions, but not in one.
  return meanOverWindows(cast(x, "f32"), window, axes === 2 ? window.padding : [[0, 0]]);
}

function resizeTo(ctx: GgmlContext, name: string, a: GgmlTensor, shape: Shape, mode: number): GgmlTensor {
  return buildOp(ctx, {
    name,
    op: GGML_OP_UPSCALE,
    src: [a],
    params: { shape, mode },
    lower: ([x], { shape, mode }) => resize(x, shape, mode),
  });
}

/** The mode is for the width and height. The outer axes always take the nearest element. */
function resize(x: Node, shape: Shape, mode: number): Node {
  if ((checkInteger("the mode", mode, 0) & ~SCALE_FLAGS) >= GGML_SCALE_MODE_COUNT)
    refuse("ARGUMENT", `the mode must be one of GGML_SCALE_MODE_*, with any of GGML_SCALE_FLAG_*, not ${mode}`);
  if (checkShape(shape).includes(0)) return full(shape, 0, x.dtype);
  if (x.size === 0) refuse("SHAPE", `an empty tensor cannot be resized to ${formatNe(shape)}`);
  const taps = shape.map((size, axis) => tapsFor(x.shape[axis], size, axis < 2 ? GGML_SCALE_MODE_NEAREST : mode));
  return withUpcast(x, (wide) => resample(wide, taps));
}

function tapsFor(extent: number, size: number, mode: number): Taps {
  const aligned = (mode & GGML_SCALE_FLAG_ALIGN_CORNERS) !== 0;
  const factor = aligned && extent > 1 && size > 1 ? (size - 1) / (extent - 1) : size / extent;
  const baseMode = mode & ~SCALE_FLAGS;
  // Which element is nearest depends on C's rounding to f32.
  if (baseMode === GGML_SCALE_MODE_NEAREST)
    return nearestTaps(extent, size, (i) => Math.fround(i / Math.fround(factor)));
  const at = sourceCoordinates(size, 1 / factor, aligned);
  const isCubic = baseMode === GGML_SCALE_MODE_BICUBIC;
  return mode & GGML_SCALE_FLAG_ANTIALIAS
    ? antialiasedTaps(extent, at, isCubic ? cubic(-0.5) : TRIANGLE, 1 / factor)
    : filterTaps(extent, at, isCubic ? cubic(-0.75) : TRIANGLE);
}
