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
import type { GgmlContext } from "../core/builder.js";
import { record } from "../core/builder.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { formatNe, type Steps, slidingFor, steps, withChannels, withRank } from "./conv-geometry.js";
import { ggml_permute } from "./views.js";

function convolved(kernel: Node, data: Node, given: Steps, groups = 1): Node {
  checkReal("the kernel", kernel);
  return cast(conv(data, kernel, slidingFor(kernel, data, given, groups), groups), "f32");
}

function signal([a, b]: Node[], given: Steps): Node {
  return convolved(withRank("the kernel", a, 3), withRank("the data", b, 3), given);
}

function signalDepthwise([a, b]: Node[], given: Steps): Node {
  const [kernel, data] = [withRank("the kernel", a, 3), withRank("the data", b, 3)];
  const channels = data.shape[1];
  if (kernel.shape[1] !== 1 || kernel.shape[0] % channels !== 0)
    refuse(
      "SHAPE",
      `data of ${channels} channels needs a kernel ne[length,1,${channels}], not ${formatNe(kernel.shape)}`,
    );
  return convolved(kernel, data, given, channels);
}

const image = ([a, b]: Node[], given: Steps): Node => convolved(a, b, given);

/** As in C, fewer kernels than channels serve a run of channels each. */
function imageDepthwise([a, b]: Node[], given: Steps): Node {
  const [kernels, channels, size] = [a.shape[0] * a.shape[1], b.shape[1], a.shape.slice(2)];
  if (channels % kernels !== 0)
    refuse(
      "SHAPE",
      `data of ${channels} channels needs a kernel ne[width,height,1,${channels}], not ${formatNe(a.shape)}`,
    );
  const each = expand(reshape(a, [kernels, 1, ...size]), [kernels, channels / kernels, ...size]);
  return convolved(reshape(each, [channels, 1, ...size]), b, given, channels);
}

function volume([a, b]: Node[], given: Steps & { channels: number }): Node {
  const [kernel, data] = [withChannels("the kernel", a, given.channels), withChannels("the data", b, given.channels)];
  return flatten(convolved(kernel, data, given), 0, 1);
}

/** C builds most of these from several tensors. Here each is one, under the nearest op. */
function convolution<Params>(
  ctx: GgmlContext,
  name: string,
  op: number,
  src: GgmlTensor[],
  params: Params,
  lower: (src: Node[], params: Params) => Node,
): GgmlTensor {
  return record(ctx, { name, op, src, params, lower });
}

function halfKernel(name: string, a: GgmlTensor, axis: number): number {
  return Math.floor(checkTensor(name, a).ne[axis] / 2);
}

/** The kernel `a` is ne[length, channels, outputs], and the data `b` ne[length, channels, batch]. */
export function ggml_conv_1d(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  p0: number,
  d0: number,
): GgmlTensor {
  return convolution(ctx, "ggml_conv_1d", GGML_OP_CONV_2D, [a, b], steps([s0], [p0], [d0]), signal);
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
  return convolution(ctx, "ggml_conv_1d_dw", GGML_OP_CONV_2D_DW, [a, b], steps([s0], [p0], [d0]), signalDepthwise);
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
  return convolution(ctx, "ggml_conv_2d", GGML_OP_CONV_2D, [a, b], steps([s1, s0], [p1, p0], [d1, d0]), image);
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
  const given = steps([s1, s0], [p1, p0], [d1, d0]);
  return convolution(ctx, "ggml_conv_2d_direct", GGML_OP_CONV_2D, [a, b], given, (src, given) =>
    cast(image(src, given), src[1].dtype),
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
  return convolution(
    ctx,
    "ggml_conv_2d_dw",
    GGML_OP_CONV_2D_DW,
    [a, b],
    steps([s1, s0], [p1, p0], [d1, d0]),
    imageDepthwise,
  );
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
  const params = { ...steps([s1, s0], [p1, p0], [d1, d0]), channelsLast };
  const result = convolution(ctx, name, GGML_OP_CONV_2D_DW, [a, b], params, (src, given) =>
    permute(cast(imageDepthwise(src, given), src[1].dtype), given.channelsLast ? [0, 2, 3, 1] : [0, 1, 2, 3]),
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
  const params = { ...steps([s2, s1, s0], [p2, p1, p0], [d2, d1, d0]), channels: IC };
  return convolution(ctx, "ggml_conv_3d", GGML_OP_CONV_3D, [a, b], params, volume);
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
    ...steps([s2, s1, s0], [p2, p1, p0], [d2, d1, d0]),
    channels: n_channels,
    outer: [n_channels_out, n_batch],
  };
  return convolution(ctx, "ggml_conv_3d_direct", GGML_OP_CONV_3D, [a, b], params, (src, given) => {
    const wanted = given.outer.map((count) => count * given.channels);
    if (wanted.some((extent, i) => src[i].shape[0] !== extent))
      refuse("SHAPE", `ne[3] must be ${wanted[0]} for the kernel, and ${wanted[1]} for the data`);
    return volume(src, given);
  });
}

function transposed(axes: number, [a, b]: Node[], settings: TransposedSettings): Node {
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

/** The kernel `a` is ne[length, outputs, channels], and the data `b` ne[length, channels, batch]. */
export function ggml_conv_transpose_1d(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  s0: number,
  p0: number,
  d0: number,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_conv_transpose_1d",
    op: GGML_OP_CONV_TRANSPOSE_1D,
    src: [a, b],
    params: steps([s0], [p0], [d0]),
    lower: (src, given) => transposed(1, src, given),
  });
}

/** The kernel `a` is ne[width, height, outputs, channels], and the data `b` ne[width, height, channels, batch]. */
export function ggml_conv_transpose_2d_p0(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, stride: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_conv_transpose_2d_p0",
    op: GGML_OP_CONV_TRANSPOSE_2D,
    src: [a, b],
    params: { stride },
    lower: (src, given) => transposed(2, src, given),
  });
}
