// ggml.h: im2col, its gradient, and col2im. The convolution builders do not use them.
import { checkInteger } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import { elementCount } from "../../dtypes/layout.js";
import { padShape, sameShape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { cast, withUpcast } from "../../ops/cast.js";
import { checkShape } from "../../ops/checks.js";
import {
  outputSize,
  overlapAdd,
  patches,
  receptiveField,
  type SlidingWindow,
  slidingWindow,
} from "../../ops/sliding.js";
import { slice } from "../../ops/strided.js";
import { flatten, moveAxis, permute, reshape, transpose } from "../../ops/views.js";
import { GGML_OP_COL2IM_1D, GGML_OP_IM2COL, GGML_OP_IM2COL_3D, GGML_OP_IM2COL_BACK } from "../constants.js";
import { dtypeOf } from "../core/arguments.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import {
  type ConvParams,
  checkedConvWindow,
  convParams,
  convWindow,
  formatNe,
  withChannels,
  withRank,
} from "./conv-geometry.js";

/** The kernel `a` gives only its shape. */
export function ggml_im2col(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
  d0: number,
  d1: number,
  is_2D: boolean,
  dst_type: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_im2col",
    op: GGML_OP_IM2COL,
    src: [a, b],
    params: { ...paramsFor1dOr2d(convParams([s1, s0], [p1, p0], [d1, d0]), is_2D), type: dst_type },
    lower: ([a, b], params) => {
      const rank = params.stride.length + 2;
      const data = withRank("the data", b, rank);
      return im2col(data, checkedConvWindow(rank === 4 ? a : flatten(a, 0, 1), data, params), params.type);
    },
  });
}

export function ggml_im2col_3d(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  IC: number,
  s0: number,
  s1: number,
  s2: number,
  p0: number,
  p1: number,
  p2: number,
  d0: number,
  d1: number,
  d2: number,
  dst_type: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_im2col_3d",
    op: GGML_OP_IM2COL_3D,
    src: [a, b],
    params: { ...convParams([s2, s1, s0], [p2, p1, p0], [d2, d1, d0]), channels: IC, type: dst_type },
    lower: ([a, b], params) => {
      // As in C, what is left over after the last whole item is ignored.
      const items = slice(b, 0, 0, b.shape[0] - (b.shape[0] % checkInteger("IC", params.channels, 1)));
      const data = withChannels("the data", items, params.channels);
      return flatten(im2col(data, convWindow(data.shape, a.shape.slice(1), params), params.type), 0, 1);
    },
  });
}

/** The gradient for data of this `ne`, from the gradient `a` for its columns. The kernel `b` gives only its shape. */
export function ggml_im2col_back(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  ne: ArrayLike<number>,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
  d0: number,
  d1: number,
  is_2D: boolean,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_im2col_back",
    op: GGML_OP_IM2COL_BACK,
    src: [a, b],
    params: { ...paramsFor1dOr2d(convParams([s1, s0], [p1, p0], [d1, d0]), is_2D), ne: Array.from(ne ?? [], Number) },
    lower: ([g, kernel], params) => {
      const axes = params.stride.length;
      const whole = padShape(checkShape(params.ne).toReversed(), 4);
      const shape = whole.slice(-axes - 2);
      const window = convWindow(shape, kernel.shape.slice(-axes), params);
      const wanted = [shape[0], ...outputSize(shape, window), shape[1] * elementCount(window.kernel)];
      if (!sameShape(padShape(wanted, 4), g.shape))
        refuse("SHAPE", `data of ${formatNe(whole)} needs a gradient of ${formatNe(wanted)}, not ${formatNe(g.shape)}`);
      return reshape(overlapAdd(moveAxis(reshape(cast(g, "f32"), wanted), -1, 1), shape, window), whole);
    },
  });
}

/** Overlap-adds columns ne[kernel * oc, positions] into ne[length, oc], and crops `p0` from both ends. */
export function ggml_col2im_1d(ctx: GgmlContext, a: GgmlTensor, s0: number, oc: number, p0: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_col2im_1d",
    op: GGML_OP_COL2IM_1D,
    src: [a],
    params: { stride: s0, padding: p0, channels: oc },
    lower: ([x], params) => {
      const [positions, depth] = withRank("the columns", x, 2).shape;
      const { channels, padding } = params;
      if (x.size === 0 || depth % checkInteger("oc", channels, 1) !== 0)
        refuse("SHAPE", `the columns must be ne[kernel * ${channels},positions], not ${formatNe([positions, depth])}`);
      const window = slidingWindow([depth / channels], params);
      const length = receptiveField(window, 0, positions) - 2 * padding;
      if (length < 1)
        refuse("SHAPE", `a padding of ${padding} leaves nothing of ${receptiveField(window, 0, positions)} elements`);
      return withUpcast(transpose(x), (wide) => overlapAdd(wide, [channels, length], window));
    },
  });
}

/** Unfolds `[batch, channels, ...spatial]` to `[batch, ...output positions, channels * kernel]`. */
function im2col(data: Node, window: SlidingWindow, type: number): Node {
  const axes = window.kernel.length;
  const all = patches(data, window);
  const order = [...all.shape.keys()];
  const channelsLast = permute(all, [0, ...order.slice(-axes), ...order.slice(1, -axes)]);
  return cast(flatten(channelsLast, 1 + axes), dtypeOf(type));
}

/** In one dimension, drops the height's parameters, which C ignores. */
function paramsFor1dOr2d({ stride, padding, dilation }: ConvParams, is2D: boolean): ConvParams {
  const first = is2D ? 0 : 1;
  return convParams(stride.slice(first), padding.slice(first), dilation.slice(first));
}
