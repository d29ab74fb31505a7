// ggml.h: elementwise arithmetic, the variants of `GGML_OP_UNARY`, and gated linear units.

import { refuse } from "../../base/errors.js";
import { broadcastsTo, sameShape } from "../../graph/layout.js";
import { asOp, type Node } from "../../graph/node.js";
import * as activations from "../../ops/activations.js";
import { cast } from "../../ops/cast.js";
import {
  abs,
  add,
  ceil,
  clamp,
  cos,
  div,
  exp,
  expm1,
  floor,
  ge,
  gt,
  log,
  mul,
  neg,
  sign,
  sin,
  sqrt,
  square,
  sub,
  tanh,
  trunc,
  where,
} from "../../ops/elementwise.js";
import { interleaveAxes } from "../../ops/rearrange.js";
import { slice } from "../../ops/strided.js";
import { reshape } from "../../ops/views.js";
import * as C from "../constants.js";
import { dtypeOf, enumEntry } from "../core/arguments.js";
import { buildOp, type GgmlContext, operationOf } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { type Builder, float, inOperandType, type OpSpec, tileCounts, upcast, withInplace } from "./operands.js";

type BinaryFunction = (x: Node, y: Node) => Node;

/** Combines `x` with `y` repeated to its shape. Axes are split until `y` broadcasts, so nothing is copied. */
function combineTiled(combine: BinaryFunction, x: Node, y: Node): Node {
  if (broadcastsTo(y.shape, x.shape)) return combine(x, y);
  const tiles = reshape(x, interleaveAxes(tileCounts(y.shape, x.shape), y.shape));
  return reshape(combine(tiles, reshape(y, interleaveAxes([1, 1, 1, 1], y.shape))), x.shape);
}

function binary(name: string, op: number, combine: BinaryFunction): Builder<[b: GgmlTensor]>[] {
  return withInplace(name, (a, b: GgmlTensor) => ({
    op,
    src: [a, b],
    lower: ([x, y]) => inOperandType(x, (wide) => combineTiled(combine, wide, y)),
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
  return buildOp(ctx, {
    name: "ggml_add_cast",
    op: C.GGML_OP_ADD,
    src: [a, b],
    params: type,
    lower: ([x, y], type) => cast(combineTiled(add, upcast(x), y), dtypeOf(type)),
  });
}

function unary(name: string, op: number, compute: (x: Node) => Node): Builder[] {
  return withInplace(name, (a) => ({ op, src: [a], lower: ([x]) => inOperandType(x, compute) }));
}

export const [ggml_sqr, ggml_sqr_inplace] = unary("ggml_sqr", C.GGML_OP_SQR, square);
export const [ggml_sqrt, ggml_sqrt_inplace] = unary("ggml_sqrt", C.GGML_OP_SQRT, sqrt);
export const [ggml_log, ggml_log_inplace] = unary("ggml_log", C.GGML_OP_LOG, log);
export const [ggml_sin, ggml_sin_inplace] = unary("ggml_sin", C.GGML_OP_SIN, sin);
export const [ggml_cos, ggml_cos_inplace] = unary("ggml_cos", C.GGML_OP_COS, cos);

function defineScale(a: GgmlTensor, s: number, b: number): OpSpec<number[]> {
  return {
    op: C.GGML_OP_SCALE,
    src: [a],
    params: [s, b],
    lower: ([x], [factor, bias]) =>
      inOperandType(x, (wide) => {
        const product = mul(wide, float("the scale", factor));
        return bias === 0 ? product : add(product, float("the bias", bias));
      }),
  };
}

export const [ggml_scale, ggml_scale_inplace] = withInplace("ggml_scale", (a, s: number) => defineScale(a, s, 0));
export const [ggml_scale_bias, ggml_scale_bias_inplace] = withInplace("ggml_scale_bias", defineScale);

/** Works in place, as in C. Where the bounds cross, `min` wins. */
export function ggml_clamp(ctx: GgmlContext, a: GgmlTensor, min: number, max: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_clamp",
    op: C.GGML_OP_CLAMP,
    src: [a],
    into: a,
    params: { min, max },
    lower: ([x], { min, max }) => clamp(upcast(x), float("min", min), Math.max(float("max", max), min)),
  });
}

export function ggml_leaky_relu(ctx: GgmlContext, a: GgmlTensor, negative_slope: number, inplace: boolean): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_leaky_relu",
    op: C.GGML_OP_LEAKY_RELU,
    src: [a],
    into: inplace ? a : undefined,
    params: negative_slope,
    lower: ([x], slope) => inOperandType(x, (wide) => activations.leakyRelu(wide, float("the slope", slope))),
  });
}

/** `a` is the gradient of SiLU's result, and `b` is its input. */
export function ggml_silu_back(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_silu_back",
    op: C.GGML_OP_SILU_BACK,
    src: [a, b],
    lower: ([g, x]) => inOperandType(g, (wide) => combineTiled(mul, wide, activations.siluDerivative(upcast(x)))),
  });
}

function roundHalfAway(x: Node): Node {
  const whole = trunc(x);
  return where(ge(abs(sub(x, whole)), 0.5), add(whole, sign(x)), whole);
}

const UNARY_OPS: Readonly<Record<number, (x: Node, coefficients: readonly number[]) => Node>> = {
  [C.GGML_UNARY_OP_ABS]: abs,
  [C.GGML_UNARY_OP_SGN]: sign,
  [C.GGML_UNARY_OP_NEG]: neg,
  [C.GGML_UNARY_OP_STEP]: (x) => where(gt(x, 0), 1, 0),
  [C.GGML_UNARY_OP_TANH]: tanh,
  [C.GGML_UNARY_OP_ELU]: (x) => activations.elu(x),
  [C.GGML_UNARY_OP_RELU]: activations.relu,
  [C.GGML_UNARY_OP_SIGMOID]: activations.sigmoid,
  [C.GGML_UNARY_OP_GELU]: activations.geluTanh,
  [C.GGML_UNARY_OP_GELU_QUICK]: activations.geluQuick,
  [C.GGML_UNARY_OP_SILU]: activations.silu,
  [C.GGML_UNARY_OP_HARDSWISH]: activations.hardswish,
  [C.GGML_UNARY_OP_HARDSIGMOID]: activations.hardsigmoid,
  [C.GGML_UNARY_OP_EXP]: exp,
  [C.GGML_UNARY_OP_EXPM1]: expm1,
  [C.GGML_UNARY_OP_SOFTPLUS]: activations.softplus,
  [C.GGML_UNARY_OP_GELU_ERF]: activations.gelu,
  [C.GGML_UNARY_OP_XIELU]: (x, [negative, positive, beta, eps]) => activations.xielu(x, negative, positive, beta, eps),
  [C.GGML_UNARY_OP_FLOOR]: floor,
  [C.GGML_UNARY_OP_CEIL]: ceil,
  [C.GGML_UNARY_OP_ROUND]: roundHalfAway,
  [C.GGML_UNARY_OP_TRUNC]: trunc,
};

interface UnaryParams {
  readonly variant: number;
  /** Used only by xIELU. */
  readonly coefficients: readonly number[];
}

function defineUnary(
  a: GgmlTensor,
  variant: number,
  coefficients: readonly number[] = [0, 0, 0, 0],
): OpSpec<UnaryParams> {
  return {
    op: C.GGML_OP_UNARY,
    src: [a],
    params: { variant, coefficients },
    lower: ([x], { variant, coefficients }) =>
      inOperandType(x, (wide) => enumEntry(UNARY_OPS, variant, "GGML_UNARY_OP")(wide, coefficients)),
  };
}

const unaryVariant = (name: string, variant: number): Builder[] => withInplace(name, (a) => defineUnary(a, variant));

export const [ggml_unary, ggml_unary_inplace] = withInplace("ggml_unary", (a, op: number) => defineUnary(a, op));
export const [ggml_abs, ggml_abs_inplace] = unaryVariant("ggml_abs", C.GGML_UNARY_OP_ABS);
export const [ggml_sgn, ggml_sgn_inplace] = unaryVariant("ggml_sgn", C.GGML_UNARY_OP_SGN);
export const [ggml_neg, ggml_neg_inplace] = unaryVariant("ggml_neg", C.GGML_UNARY_OP_NEG);
export const [ggml_step, ggml_step_inplace] = unaryVariant("ggml_step", C.GGML_UNARY_OP_STEP);
export const [ggml_tanh, ggml_tanh_inplace] = unaryVariant("ggml_tanh", C.GGML_UNARY_OP_TANH);
export const [ggml_elu, ggml_elu_inplace] = unaryVariant("ggml_elu", C.GGML_UNARY_OP_ELU);
export const [ggml_relu, ggml_relu_inplace] = unaryVariant("ggml_relu", C.GGML_UNARY_OP_RELU);
export const [ggml_sigmoid, ggml_sigmoid_inplace] = unaryVariant("ggml_sigmoid", C.GGML_UNARY_OP_SIGMOID);
export const [ggml_gelu, ggml_gelu_inplace] = unaryVariant("ggml_gelu", C.GGML_UNARY_OP_GELU);
export const [ggml_gelu_quick, ggml_gelu_quick_inplace] = unaryVariant("ggml_gelu_quick", C.GGML_UNARY_OP_GELU_QUICK);
export const [ggml_silu, ggml_silu_inplace] = unaryVariant("ggml_silu", C.GGML_UNARY_OP_SILU);
export const [ggml_hardswish] = unaryVariant("ggml_hardswish", C.GGML_UNARY_OP_HARDSWISH);
export const [ggml_hardsigmoid] = unaryVariant("ggml_hardsigmoid", C.GGML_UNARY_OP_HARDSIGMOID);
export const [ggml_exp, ggml_exp_inplace] = unaryVariant("ggml_exp", C.GGML_UNARY_OP_EXP);
export const [ggml_expm1, ggml_expm1_inplace] = unaryVariant("ggml_expm1", C.GGML_UNARY_OP_EXPM1);
export const [ggml_softplus, ggml_softplus_inplace] = unaryVariant("ggml_softplus", C.GGML_UNARY_OP_SOFTPLUS);
export const [ggml_gelu_erf, ggml_gelu_erf_inplace] = unaryVariant("ggml_gelu_erf", C.GGML_UNARY_OP_GELU_ERF);
export const [ggml_floor, ggml_floor_inplace] = unaryVariant("ggml_floor", C.GGML_UNARY_OP_FLOOR);
export const [ggml_ceil, ggml_ceil_inplace] = unaryVariant("ggml_ceil", C.GGML_UNARY_OP_CEIL);
export const [ggml_round, ggml_round_inplace] = unaryVariant("ggml_round", C.GGML_UNARY_OP_ROUND);
export const [ggml_trunc, ggml_trunc_inplace] = unaryVariant("ggml_trunc", C.GGML_UNARY_OP_TRUNC);

const softplus = (x: number): number => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)));

/** The alphas are given as trained: softplus is applied to them here. */
export function ggml_xielu(
  ctx: GgmlContext,
  a: GgmlTensor,
  alpha_n: number,
  alpha_p: number,
  beta: number,
  eps: number,
): GgmlTensor {
  const name = "ggml_xielu";
  const coefficients = asOp(name, () => [
    beta + softplus(float("alpha_n", alpha_n)),
    softplus(float("alpha_p", alpha_p)),
    float("beta", beta),
    float("eps", eps),
  ]);
  return buildOp(ctx, { ...defineUnary(a, C.GGML_UNARY_OP_XIELU, coefficients), name });
}

export function ggml_get_unary_op(tensor: GgmlTensor): number {
  return operationOf<{ variant: number }>("ggml_get_unary_op", tensor, [C.GGML_OP_UNARY]).params.variant;
}

interface GluParams {
  readonly variant: number;
  readonly swapped?: boolean;
  readonly alpha?: number;
  readonly limit?: number;
}

/** Each variant multiplies an activation of `x` by `gate`. */
const GLU_OPS: Readonly<Record<number, (x: Node, gate: Node, params: GluParams) => Node>> = {
  [C.GGML_GLU_OP_REGLU]: (x, gate) => mul(activations.relu(x), gate),
  [C.GGML_GLU_OP_GEGLU]: (x, gate) => mul(activations.geluTanh(x), gate),
  [C.GGML_GLU_OP_SWIGLU]: (x, gate) => mul(activations.silu(x), gate),
  [C.GGML_GLU_OP_GEGLU_ERF]: (x, gate) => mul(activations.gelu(x), gate),
  [C.GGML_GLU_OP_GEGLU_QUICK]: (x, gate) => mul(activations.geluQuick(x), gate),
  [C.GGML_GLU_OP_SWIGLU_OAI]: (x, gate, { alpha = 0, limit = 0 }) => {
    const bound = float("limit", limit);
    return mul(
      activations.swish(clamp(x, undefined, bound), float("alpha", alpha)),
      add(clamp(gate, -bound, bound), 1),
    );
  },
};

/** An odd element at the end of a row is left out, as in C. */
function splitHalves(x: Node, swapped: boolean | undefined): Node[] {
  const length = Math.floor(x.shape[3] / 2);
  const parts = [slice(x, -1, 0, length), slice(x, -1, length, 2 * length)];
  return swapped ? parts.reverse() : parts;
}

function glu(name: string, ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor | null, params: GluParams): GgmlTensor {
  return buildOp(ctx, {
    name,
    op: C.GGML_OP_GLU,
    src: [a],
    optional: [b],
    params,
    lower([first, second], params) {
      const [x, gate] = (second ? [first, second] : splitHalves(first, params.swapped)).map(upcast);
      if (!sameShape(x.shape, gate.shape)) refuse("SHAPE", "the two tensors must have the same shape");
      return cast(enumEntry(GLU_OPS, params.variant, "GGML_GLU_OP")(x, gate, params), first.dtype);
    },
  });
}

export function ggml_glu(ctx: GgmlContext, a: GgmlTensor, op: number, swapped: boolean): GgmlTensor {
  return glu("ggml_glu", ctx, a, null, { variant: op, swapped });
}

export function ggml_glu_split(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor | null, op: number): GgmlTensor {
  return glu("ggml_glu_split", ctx, a, b, { variant: op });
}

function gluBuilders(name: string, variant: number): [Builder, Builder, Builder<[b: GgmlTensor | null]>] {
  return [
    (ctx, a) => glu(name, ctx, a, null, { variant }),
    (ctx, a) => glu(`${name}_swapped`, ctx, a, null, { variant, swapped: true }),
    (ctx, a, b) => glu(`${name}_split`, ctx, a, b, { variant }),
  ];
}

export const [ggml_reglu, ggml_reglu_swapped, ggml_reglu_split] = gluBuilders("ggml_reglu", C.GGML_GLU_OP_REGLU);
export const [ggml_geglu, ggml_geglu_swapped, ggml_geglu_split] = gluBuilders("ggml_geglu", C.GGML_GLU_OP_GEGLU);
export const [ggml_swiglu, ggml_swiglu_swapped, ggml_swiglu_split] = gluBuilders("ggml_swiglu", C.GGML_GLU_OP_SWIGLU);
export const [ggml_geglu_erf, ggml_geglu_erf_swapped, ggml_geglu_erf_split] = gluBuilders(
  "ggml_geglu_erf",
  C.GGML_GLU_OP_GEGLU_ERF,
);
export const [ggml_geglu_quick, ggml_geglu_quick_swapped, ggml_geglu_quick_split] = gluBuilders(
  "ggml_geglu_quick",
  C.GGML_GLU_OP_GEGLU_QUICK,
);

export function ggml_swiglu_oai(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor | null,
  alpha: number,
  limit: number,
): GgmlTensor {
  return glu("ggml_swiglu_oai", ctx, a, b, { variant: C.GGML_GLU_OP_SWIGLU_OAI, alpha, limit });
}

export function ggml_get_glu_op(tensor: GgmlTensor): number {
  return operationOf<{ variant: number }>("ggml_get_glu_op", tensor, [C.GGML_OP_GLU]).params.variant;
}
