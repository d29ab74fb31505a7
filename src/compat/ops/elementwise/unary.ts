// The variants of GGML_OP_UNARY.
import type { Node } from "../../../graph/node.js";
import { asOp } from "../../../graph/node.js";
import * as activations from "../../../ops/activations.js";
import { abs, add, neg, sign, sub } from "../../../ops/arithmetic.js";
import { ge, gt, where } from "../../../ops/compare.js";
import { ceil, exp, expm1, floor, tanh, trunc } from "../../../ops/math.js";
import { record } from "../../builder.js";
import * as C from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { type Builder, float, inOwnType, lookUp, twins, type Unnamed, variantOf } from "./conventions.js";

function roundHalfAway(x: Node): Node {
  const whole = trunc(x);
  return where(ge(abs(sub(x, whole)), 0.5), add(whole, sign(x)), whole);
}

const VARIANTS: Readonly<Record<number, (x: Node, settings: readonly number[]) => Node>> = {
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

interface Params {
  readonly variant: number;
  /** Only xIELU has any. */
  readonly settings: readonly number[];
}

function define(a: GgmlTensor, variant: number, settings: readonly number[] = [0, 0, 0, 0]): Unnamed<Params> {
  return {
    op: C.GGML_OP_UNARY,
    src: [a],
    params: { variant, settings },
    lower: ([x], { variant, settings }) =>
      inOwnType(x, (wide) => lookUp(VARIANTS, variant, "GGML_UNARY_OP")(wide, settings)),
  };
}

const named = (name: string, variant: number): Builder[] => twins(name, (a) => define(a, variant));

export const [ggml_unary, ggml_unary_inplace] = twins("ggml_unary", (a, op: number) => define(a, op));
export const [ggml_abs, ggml_abs_inplace] = named("ggml_abs", C.GGML_UNARY_OP_ABS);
export const [ggml_sgn, ggml_sgn_inplace] = named("ggml_sgn", C.GGML_UNARY_OP_SGN);
export const [ggml_neg, ggml_neg_inplace] = named("ggml_neg", C.GGML_UNARY_OP_NEG);
export const [ggml_step, ggml_step_inplace] = named("ggml_step", C.GGML_UNARY_OP_STEP);
export const [ggml_tanh, ggml_tanh_inplace] = named("ggml_tanh", C.GGML_UNARY_OP_TANH);
export const [ggml_elu, ggml_elu_inplace] = named("ggml_elu", C.GGML_UNARY_OP_ELU);
export const [ggml_relu, ggml_relu_inplace] = named("ggml_relu", C.GGML_UNARY_OP_RELU);
export const [ggml_sigmoid, ggml_sigmoid_inplace] = named("ggml_sigmoid", C.GGML_UNARY_OP_SIGMOID);
export const [ggml_gelu, ggml_gelu_inplace] = named("ggml_gelu", C.GGML_UNARY_OP_GELU);
export const [ggml_gelu_quick, ggml_gelu_quick_inplace] = named("ggml_gelu_quick", C.GGML_UNARY_OP_GELU_QUICK);
export const [ggml_silu, ggml_silu_inplace] = named("ggml_silu", C.GGML_UNARY_OP_SILU);
export const [ggml_hardswish] = named("ggml_hardswish", C.GGML_UNARY_OP_HARDSWISH);
export const [ggml_hardsigmoid] = named("ggml_hardsigmoid", C.GGML_UNARY_OP_HARDSIGMOID);
export const [ggml_exp, ggml_exp_inplace] = named("ggml_exp", C.GGML_UNARY_OP_EXP);
export const [ggml_expm1, ggml_expm1_inplace] = named("ggml_expm1", C.GGML_UNARY_OP_EXPM1);
export const [ggml_softplus, ggml_softplus_inplace] = named("ggml_softplus", C.GGML_UNARY_OP_SOFTPLUS);
export const [ggml_gelu_erf, ggml_gelu_erf_inplace] = named("ggml_gelu_erf", C.GGML_UNARY_OP_GELU_ERF);
export const [ggml_floor, ggml_floor_inplace] = named("ggml_floor", C.GGML_UNARY_OP_FLOOR);
export const [ggml_ceil, ggml_ceil_inplace] = named("ggml_ceil", C.GGML_UNARY_OP_CEIL);
export const [ggml_round, ggml_round_inplace] = named("ggml_round", C.GGML_UNARY_OP_ROUND);
export const [ggml_trunc, ggml_trunc_inplace] = named("ggml_trunc", C.GGML_UNARY_OP_TRUNC);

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
  const settings = asOp(name, () => [
    beta + softplus(float("alpha_n", alpha_n)),
    softplus(float("alpha_p", alpha_p)),
    float("beta", beta),
    float("eps", eps),
  ]);
  return record(ctx, { ...define(a, C.GGML_UNARY_OP_XIELU, settings), name });
}

export function ggml_get_unary_op(tensor: GgmlTensor): number {
  return variantOf("ggml_get_unary_op", tensor, C.GGML_OP_UNARY);
}
