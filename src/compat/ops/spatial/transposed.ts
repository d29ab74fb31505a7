import { refuse } from "../../../base/errors.js";
import type { Node } from "../../../graph/node.js";
import { cast } from "../../../ops/cast.js";
import { convolveTransposed, type TransposedSettings } from "../../../ops/convolution.js";
import { record } from "../../builder.js";
import { GGML_OP_CONV_TRANSPOSE_1D, GGML_OP_CONV_TRANSPOSE_2D } from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { formatNe, steps, withRank } from "./geometry.js";

function transposed(axes: number, [a, b]: Node[], settings: TransposedSettings): Node {
  const [kernel, data] = [withRank("the kernel", a, axes + 2), withRank("the data", b, axes + 2)];
  if (kernel.shape[0] !== data.shape[1]) {
    const shapes = `kernel ${formatNe(kernel.shape)} and data ${formatNe(data.shape)} do not fit`;
    refuse(
      "SHAPE",
      `${shapes}: the kernel's last two axes are its outputs, and then the data's ${data.shape[1]} channels`,
    );
  }
  return cast(convolveTransposed(axes, data, kernel, settings), "f32");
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
