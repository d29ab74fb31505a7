import { checkInteger } from "../../../base/checks.js";
import { refuse } from "../../../base/errors.js";
import type { Shape } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { widely } from "../../../ops/cast.js";
import { checkShape } from "../../../ops/checks.js";
import {
  antialiasedTaps,
  centres,
  cubic,
  filterTaps,
  nearestTaps,
  resample,
  type Taps,
  TRIANGLE,
} from "../../../ops/resample.js";
import { full } from "../../../ops/views.js";
import { record } from "../../builder.js";
import {
  GGML_OP_UPSCALE,
  GGML_SCALE_FLAG_ALIGN_CORNERS,
  GGML_SCALE_FLAG_ANTIALIAS,
  GGML_SCALE_MODE_BICUBIC,
  GGML_SCALE_MODE_COUNT,
  GGML_SCALE_MODE_NEAREST,
} from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { formatNe } from "./geometry.js";

const FLAGS = GGML_SCALE_FLAG_ALIGN_CORNERS | GGML_SCALE_FLAG_ANTIALIAS;

function tapsFor(extent: number, size: number, mode: number): Taps {
  const aligned = (mode & GGML_SCALE_FLAG_ALIGN_CORNERS) !== 0;
  const factor = aligned && extent > 1 && size > 1 ? (size - 1) / (extent - 1) : size / extent;
  const kind = mode & ~FLAGS;
  // Which element is nearest depends on C's rounding to f32.
  if (kind === GGML_SCALE_MODE_NEAREST) return nearestTaps(extent, size, (i) => Math.fround(i / Math.fround(factor)));
  const at = centres(size, 1 / factor, aligned);
  const isCubic = kind === GGML_SCALE_MODE_BICUBIC;
  return mode & GGML_SCALE_FLAG_ANTIALIAS
    ? antialiasedTaps(extent, at, isCubic ? cubic(-0.5) : TRIANGLE, 1 / factor)
    : filterTaps(extent, at, isCubic ? cubic(-0.75) : TRIANGLE);
}

/** The mode is for the width and height. The outer axes always take the nearest element. */
function resized(x: Node, shape: Shape, mode: number): Node {
  if ((checkInteger("the mode", mode, 0) & ~FLAGS) >= GGML_SCALE_MODE_COUNT)
    refuse("ARGUMENT", `the mode must be one of GGML_SCALE_MODE_*, with any of GGML_SCALE_FLAG_*, not ${mode}`);
  if (checkShape(shape).includes(0)) return full(shape, 0, x.dtype);
  if (x.size === 0) refuse("SHAPE", `an empty tensor cannot be resized to ${formatNe(shape)}`);
  const taps = shape.map((size, axis) => tapsFor(x.shape[axis], size, axis < 2 ? GGML_SCALE_MODE_NEAREST : mode));
  return widely(x, (wide) => resample(wide, taps));
}

function resizeTo(ctx: GgmlContext, name: string, a: GgmlTensor, shape: Shape, mode: number): GgmlTensor {
  return record(ctx, {
    name,
    op: GGML_OP_UPSCALE,
    src: [a],
    params: { shape, mode },
    lower: ([x], { shape, mode }) => resized(x, shape, mode),
  });
}

export function ggml_upscale(ctx: GgmlContext, a: GgmlTensor, scale_factor: number, mode: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_upscale",
    op: GGML_OP_UPSCALE,
    src: [a],
    params: { factor: scale_factor, mode },
    lower: ([x], { factor, mode }) => {
      checkInteger("scale_factor", factor, 1);
      return resized(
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
