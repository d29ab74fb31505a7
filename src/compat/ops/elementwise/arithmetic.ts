import { refuse } from "../../../base/errors.js";
import { broadcastsTo } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { leakyRelu, siluSlope } from "../../../ops/activations.js";
import { add, clamp, div, mul, square, sub } from "../../../ops/arithmetic.js";
import { cast } from "../../../ops/cast.js";
import { inTiles } from "../../../ops/extend.js";
import { cos, log, sin, sqrt } from "../../../ops/math.js";
import { reshape } from "../../../ops/views.js";
import { record } from "../../builder.js";
import * as C from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { dtypeOf } from "../../types.js";
import { type Builder, float, inOwnType, tileCounts, twins, type Unnamed, widened } from "./conventions.js";

type Combine = (x: Node, y: Node) => Node;

/** Repeats `y` to the shape of `x`, by splitting axes until it broadcasts, and so without a copy. */
function tiled(combine: Combine, x: Node, y: Node): Node {
  if (broadcastsTo(y.shape, x.shape)) return combine(x, y);
  const tiles = reshape(x, inTiles(tileCounts(y.shape, x.shape), y.shape));
  return reshape(combine(tiles, reshape(y, inTiles([1, 1, 1, 1], y.shape))), x.shape);
}

function binary(name: string, op: number, combine: Combine): Builder<[b: GgmlTensor]>[] {
  return twins(name, (a, b: GgmlTensor) => ({
    op,
    src: [a, b],
    lower: ([x, y]) => inOwnType(x, (wide) => tiled(combine, wide, y)),
  }));
}

export const [ggml_add, ggml_add_inplace] = binary("ggml_add", C.GGML_OP_ADD, add);
export const [ggml_sub, ggml_sub_inplace] = binary("ggml_sub", C.GGML_OP_SUB, sub);
export const [ggml_mul, ggml_mul_inplace] = binary("ggml_mul", C.GGML_OP_MUL, mul);
export const [ggml_div, ggml_div_inplace] = binary("ggml_div", C.GGML_OP_DIV, div);
export const [ggml_add1, ggml_add1_inplace] = binary("ggml_add1", C.GGML_OP_ADD1, (x, y) =>
  y.size === 1 ? add(x, y) : refuse("SHAPE", "the second tensor must have one element; use ggml_add"),
);

export function ggml_add_cast(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, type: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_add_cast",
    op: C.GGML_OP_ADD,
    src: [a, b],
    params: type,
    lower: ([x, y], type) => cast(tiled(add, widened(x), y), dtypeOf(type)),
  });
}

function unary(name: string, op: number, compute: (x: Node) => Node): Builder[] {
  return twins(name, (a) => ({ op, src: [a], lower: ([x]) => inOwnType(x, compute) }));
}

export const [ggml_sqr, ggml_sqr_inplace] = unary("ggml_sqr", C.GGML_OP_SQR, square);
export const [ggml_sqrt, ggml_sqrt_inplace] = unary("ggml_sqrt", C.GGML_OP_SQRT, sqrt);
export const [ggml_log, ggml_log_inplace] = unary("ggml_log", C.GGML_OP_LOG, log);
export const [ggml_sin, ggml_sin_inplace] = unary("ggml_sin", C.GGML_OP_SIN, sin);
export const [ggml_cos, ggml_cos_inplace] = unary("ggml_cos", C.GGML_OP_COS, cos);

function scaled(a: GgmlTensor, s: number, b: number): Unnamed<number[]> {
  return {
    op: C.GGML_OP_SCALE,
    src: [a],
    params: [s, b],
    lower: ([x], [factor, bias]) =>
      inOwnType(x, (wide) => {
        const product = mul(wide, float("the scale", factor));
        return bias === 0 ? product : add(product, float("the bias", bias));
      }),
  };
}

export const [ggml_scale, ggml_scale_inplace] = twins("ggml_scale", (a, s: number) => scaled(a, s, 0));
export const [ggml_scale_bias, ggml_scale_bias_inplace] = twins("ggml_scale_bias", scaled);

/** Works in place, as in C. Where the bounds cross, `min` wins. */
export function ggml_clamp(ctx: GgmlContext, a: GgmlTensor, min: number, max: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_clamp",
    op: C.GGML_OP_CLAMP,
    src: [a],
    into: a,
    params: { min, max },
    lower: ([x], { min, max }) => clamp(widened(x), float("min", min), Math.max(float("max", max), min)),
  });
}

export function ggml_leaky_relu(ctx: GgmlContext, a: GgmlTensor, negative_slope: number, inplace: boolean): GgmlTensor {
  return record(ctx, {
    name: "ggml_leaky_relu",
    op: C.GGML_OP_LEAKY_RELU,
    src: [a],
    into: inplace ? a : undefined,
    params: negative_slope,
    lower: ([x], slope) => inOwnType(x, (wide) => leakyRelu(wide, float("the slope", slope))),
  });
}

/** `a` is the gradient of SiLU's result, and `b` is its input. */
export function ggml_silu_back(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return record(ctx, {
    name: "ggml_silu_back",
    op: C.GGML_OP_SILU_BACK,
    src: [a, b],
    lower: ([g, x]) => inOwnType(g, (wide) => tiled(mul, wide, siluSlope(widened(x)))),
  });
}
