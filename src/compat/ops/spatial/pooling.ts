import { checkNumber } from "../../../base/checks.js";
import { refuse } from "../../../base/errors.js";
import { sameShape } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { gradientThrough } from "../../../ops/backward.js";
import { cast } from "../../../ops/cast.js";
import { patchMaxima, patchMeans } from "../../../ops/pooling.js";
import { extendedTo, perAxis, sliding } from "../../../ops/sliding.js";
import { record } from "../../builder.js";
import {
  GGML_OP_POOL_1D,
  GGML_OP_POOL_2D,
  GGML_OP_POOL_2D_BACK,
  GGML_OP_POOL_AVG,
  GGML_OP_POOL_MAX,
} from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { formatNe } from "./geometry.js";

/** The maximum of a window that lies wholly in the padding: C's `-FLT_MAX`. */
const LOWEST = -3.4028234663852886e38;

/** The lists are outermost first. */
interface Pooling {
  readonly op: number;
  readonly kernel: readonly number[];
  readonly stride: readonly number[];
  readonly padding: readonly number[];
}

/** A padding's fraction counts only at the far end: 0.5 adds one element there, which is how YOLO keeps its size. */
function pooled(x: Node, { op, kernel, stride, padding }: Pooling): Node {
  const axes = kernel.length;
  const before = padding.map((side) => Math.floor(checkNumber("padding", side)));
  const even = sliding(perAxis("the kernel size", kernel, axes, 1), { stride, padding: before });
  const places = x.shape
    .slice(-axes)
    .map((extent, axis) => Math.floor((extent + 2 * padding[axis] - kernel[axis]) / stride[axis]) + 1);
  if (places.some((count) => count < 1))
    refuse(
      "SHAPE",
      `a window of ${formatNe(kernel)} with a padding of [${padding.toReversed()}] does not fit into ${formatNe(x.shape)}`,
    );
  const slide = extendedTo(places, x.shape, even);
  if (op === GGML_OP_POOL_MAX) return patchMaxima(cast(x, "f32"), slide, LOWEST);
  if (op !== GGML_OP_POOL_AVG) refuse("ARGUMENT", `op must be GGML_OP_POOL_MAX or GGML_OP_POOL_AVG, not ${op}`);
  // C counts the padding in two dimensions, and not in one.
  return patchMeans(cast(x, "f32"), slide, axes === 2 ? slide.padding : [[0, 0]]);
}

export function ggml_pool_1d(
  ctx: GgmlContext,
  a: GgmlTensor,
  op: number,
  k0: number,
  s0: number,
  p0: number,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_pool_1d",
    op: GGML_OP_POOL_1D,
    src: [a],
    params: { op, kernel: [k0], stride: [s0], padding: [p0] },
    lower: ([x], pooling) => pooled(x, pooling),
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
  return record(ctx, {
    name: "ggml_pool_2d",
    op: GGML_OP_POOL_2D,
    src: [a],
    params: { op, kernel: [k1, k0], stride: [s1, s0], padding: [p1, p0] },
    lower: ([x], pooling) => pooled(x, pooling),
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
  return record(ctx, {
    name: "ggml_pool_2d_back",
    op: GGML_OP_POOL_2D_BACK,
    src: [a, af],
    params: { op, kernel: [k1, k0], stride: [s1, s0], padding: [p1, p0] },
    lower: ([g, x], pooling) => {
      const { shape } = pooled(x, pooling);
      if (!sameShape(shape, g.shape))
        refuse("SHAPE", `the gradient must be ${formatNe(shape)}, not ${formatNe(g.shape)}`);
      return gradientThrough(cast(g, "f32"), [cast(x, "f32")], ([input]) => pooled(input, pooling))[0] as Node;
    },
  });
}
