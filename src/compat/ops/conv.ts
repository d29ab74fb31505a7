// ggml.h: convolutions in one to three dimensions, with their depthwise and transposed forms.
import { refuse } from "../../base/errors.js";
import { bytesFor } from "../../dtypes/layout.js";
import type { Node } from "../../graph/node.js";
import { cast } from "../../ops/cast.js";
import { checkReal } from "../../ops/checks.js";
import { conv, convTransposeNd, type TransposedSettings } from "../../ops/conv.js";
import { expand, flatten, permute, reshape } from "../../ops/views.js";
import {
  GGML_OP_CONV_2D,
  GGML_OP_CONV_2D_DW,
  GGML_OP_CONV_3D,
  GGML_OP_CONV_TRANSPOSE_1D,
  GGML_OP_CONV_TRANSPOSE_2D,
} from "../constants.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { type ConvParams, checkedConvWindow, convParams, formatNe, withChannels, withRank } from "./conv-geometry.js";
import { ggml_permute } from "./views.js";

/** The kernel `a` is ne[length, channels, outputs], and the data `b` ne[length, channels, batch]. */
export function ggml_conv_1d(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  p0: number,
  d0: number,
): GgmlTensor {
  return buildConv(ctx, "ggml_conv_1d", GGML_OP_CONV_2D, [a, b], convParams([s0], [p0], [d0]), lowerConv1d);
}

export function ggml_conv_1d_ph(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, s: number, d: number): GgmlTensor {
  return ggml_conv_1d(ctx, a, b, s, halfKernel("ggml_conv_1d_ph", a, 0), d);
}

export function ggml_conv_1d_dw(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  p0: number,
  d0: number,
): GgmlTensor {
  const params = convParams([s0], [p0], [d0]);
  return buildConv(ctx, "ggml_conv_1d_dw", GGML_OP_CONV_2D_DW, [a, b], params, lowerConv1dDepthwise);
}

export function ggml_conv_1d_dw_ph(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, s0: number, d0: number): GgmlTensor {
  return ggml_conv_1d_dw(ctx, a, b, s0, halfKernel("ggml_conv_1d_dw_ph", a, 0), d0);
}

/** The kernel `a` is ne[width, height, channels, outputs], and the data `b` ne[width, height, channels, batch]. */
export function ggml_conv_2d(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
  d0: number,
  d1: number,
): GgmlTensor {
  return buildConv(ctx, "ggml_conv_2d", GGML_OP_CONV_2D, [a, b], convParams([s1, s0], [p1, p0], [d1, d0]), lowerConv2d);
}

export function ggml_conv_2d_sk_p0(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  const [width, height] = checkTensor("ggml_conv_2d_sk_p0", a).ne;
  return ggml_conv_2d(ctx, a, b, width, height, 0, 0, 1, 1);
}

export function ggml_conv_2d_s1_ph(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  const [p0, p1] = [0, 1].map((axis) => halfKernel("ggml_conv_2d_s1_ph", a, axis));
  return ggml_conv_2d(ctx, a, b, 1, 1, p0, p1, 1, 1);
}

export function ggml_conv_2d_direct(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
  d0: number,
  d1: number,
): GgmlTensor {
  const params = convParams([s1, s0], [p1, p0], [d1, d0]);
  return buildConv(ctx, "ggml_conv_2d_direct", GGML_OP_CONV_2D, [a, b], params, (src, params) =>
    cast(lowerConv2d(src, params), src[1].dtype),
  );
}

export function ggml_conv_2d_dw(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
  d0: number,
  d1: number,
): GgmlTensor {
  const params = convParams([s1, s0], [p1, p0], [d1, d0]);
  return buildConv(ctx, "ggml_conv_2d_dw", GGML_OP_CONV_2D_DW, [a, b], params, lowerConv2dDepthwise);
}

/** If the data's channels are adjacent in memory, so are the result's. */
export function ggml_conv_2d_dw_direct(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  s1: number,
  p0: number,
  p1: number,
  d0: number,
  d1: number,
): GgmlTensor {
  const name = "ggml_conv_2d_dw_direct";
  const { nb, dtype } = checkTensor(name, b);
  const channelsLast = nb[2] === bytesFor(dtype, 1) && nb[0] > nb[2] && nb[1] > nb[0];
  const params = { ...convParams([s1, s0], [p1, p0], [d1, d0]), channelsLast };
  const result = buildConv(ctx, name, GGML_OP_CONV_2D_DW, [a, b], params, (src, params) =>
    permute(cast(lowerConv2dDepthwise(src, params), src[1].dtype), params.channelsLast ? [0, 2, 3, 1] : [0, 1, 2, 3]),
  );
  return channelsLast ? ggml_permute(ctx, result, 2, 0, 1, 3) : result;
}

/** The kernel `a` is ne[width, height, depth, IC * outputs], and the data `b` ne[width, height, depth, IC * batch]. */
export function ggml_conv_3d(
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
): GgmlTensor {
  const params = { ...convParams([s2, s1, s0], [p2, p1, p0], [d2, d1, d0]), channels: IC };
  return buildConv(ctx, "ggml_conv_3d", GGML_OP_CONV_3D, [a, b], params, lowerConv3d);
}

export function ggml_conv_3d_direct(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  s1: number,
  s2: number,
  p0: number,
  p1: number,
  p2: number,
  d0: number,
  d1: number,
  d2: number,
  n_channels: number,
  n_batch: number,
  n_channels_out: number,
): GgmlTensor {
  const params = {
    ...convParams([s2, s1, s0], [p2, p1, p0], [d2, d1, d0]),
    channels: n_channels,
    outer: [n_channels_out, n_batch],
  };
  return buildConv(ctx, "ggml_conv_3d_direct", GGML_OP_CONV_3D, [a, b], params, (src, params) => {
    const wanted = params.outer.map((count) => count * params.channels);
    if (wanted.some((extent, i) => src[i].shape[0] !== extent))
      refuse("SHAPE", `ne[3] must be ${wanted[0]} for the kernel, and ${wanted[1]} for the data`);
    return lowerConv3d(src, params);
  });
}

/** The kernel `a` is ne[length, outputs, channels], and the data `b` ne[length, channels, batch]. */
export function ggml_conv_transpose_1d(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  p0: number,
  d0: number,
): GgmlTensor {
  return buildConv(
    ctx,
    "ggml_conv_transpose_1d",
    GGML_OP_CONV_TRANSPOSE_1D,
    [a, b],
    convParams([s0], [p0], [d0]),
    (src, params) => lowerTransposed(1, src, params),
  );
}

/** The kernel `a` is ne[width, height, outputs, channels], and the data `b` ne[width, height, channels, batch]. */
export function ggml_conv_transpose_2d_p0(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, stride: number): GgmlTensor {
  return buildConv(ctx, "ggml_conv_transpose_2d_p0", GGML_OP_CONV_TRANSPOSE_2D, [a, b], { stride }, (src, params) =>
    lowerTransposed(2, src, params),
  );
}

/** C builds most convolutions from several ops. Here each is one node, labelled with the nearest `GGML_OP_*`. */
function buildConv<Params>(
  ctx: GgmlContext,
  name: string,
  op: number,
  src: GgmlTensor[],
  params: Params,
  lower: (src: Node[], params: Params) => Node,
): GgmlTensor {
  return buildOp(ctx, { name, op, src, params, lower });
}

function halfKernel(name: string, a: GgmlTensor, axis: number): number {
  return Math.floor(checkTensor(name, a).ne[axis] / 2);
}

function lowerConv1d([a, b]: Node[], params: ConvParams): Node {
  return convolve(withRank("the kernel", a, 3), withRank("the data", b, 3), params);
}

function lowerConv1dDepthwise([a, b]: Node[], params: ConvParams): Node {
  const [kernel, data] = [withRank("the kernel", a, 3), withRank("the data", b, 3)];
  const channels = data.shape[1];
  if (kernel.shape[1] !== 1 || kernel.shape[0] % channels !== 0)
    refuse(
      "SHAPE",
      `data of ${channels} channels needs a kernel ne[length,1,${channels}], not ${formatNe(kernel.shape)}`,
    );
  return convolve(kernel, data, params, channels);
}

function lowerConv2d([a, b]: Node[], params: ConvParams): Node {
  return convolve(a, b, params);
}

/** As in C, with fewer kernels than channels, each kernel serves consecutive channels. */
function lowerConv2dDepthwise([a, b]: Node[], params: ConvParams): Node {
  const [kernels, channels, size] = [a.shape[0] * a.shape[1], b.shape[1], a.shape.slice(2)];
  if (channels % kernels !== 0)
    refuse(
      "SHAPE",
      `data of ${channels} channels needs a kernel ne[width,height,1,${channels}], not ${formatNe(a.shape)}`,
    );
  const repeated = expand(reshape(a, [kernels, 1, ...size]), [kernels, channels / kernels, ...size]);
  return convolve(reshape(repeated, [channels, 1, ...size]), b, params, channels);
}

function lowerConv3d([a, b]: Node[], params: ConvParams & { channels: number }): Node {
  const [kernel, data] = [withChannels("the kernel", a, params.channels), withChannels("the data", b, params.channels)];
  return flatten(convolve(kernel, data, params), 0, 1);
}

function lowerTransposed(axes: number, [a, b]: Node[], settings: TransposedSettings): Node {
  const [kernel, data] = [withRank("the kernel", a, axes + 2), withRank("the data", b, axes + 2)];
  if (kernel.shape[0] !== data.shape[1]) {
    const shapes = `kernel ${formatNe(kernel.shape)} and data ${formatNe(data.shape)} do not fit`;
    refuse(
      "SHAPE",
      `${shapes}: the kernel's last two axes are its outputs, and then the data's ${data.shape[1]} channels`,
    );
  }
  return cast(convTransposeNd(axes, data, kernel, settings), "f32");
}

function convolve(kernel: Node, data: Node, params: ConvParams, groups = 1): Node {
  checkReal("the kernel", kernel);
  return cast(conv(data, kernel, checkedConvWindow(kernel, data, params, groups), groups), "f32");
}
