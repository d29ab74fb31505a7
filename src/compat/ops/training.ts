// ggml.h: the cross-entropy loss, and the optimiser steps that ggml-opt builds on.
import type { Node } from "../../graph/node.js";
import { gradientThrough } from "../../ops/autograd.js";
import { cast, withUpcast } from "../../ops/cast.js";
import { adamUpdate, sgdUpdate } from "../../ops/ggml-extras.js";
import { crossEntropy } from "../../ops/losses.js";
import { select } from "../../ops/strided.js";
import {
  GGML_OP_CROSS_ENTROPY_LOSS,
  GGML_OP_CROSS_ENTROPY_LOSS_BACK,
  GGML_OP_OPT_STEP_ADAMW,
  GGML_OP_OPT_STEP_SGD,
} from "../constants.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { asVector, checkSameShape } from "./operands.js";

export function ggml_cross_entropy_loss(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_cross_entropy_loss",
    op: GGML_OP_CROSS_ENTROPY_LOSS,
    src: [a, b],
    lower: lowerCrossEntropy,
  });
}

/** `a` is the gradient of the loss, `b` the logits and `c` the labels. */
export function ggml_cross_entropy_loss_back(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  c: GgmlTensor,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_cross_entropy_loss_back",
    op: GGML_OP_CROSS_ENTROPY_LOSS_BACK,
    src: [a, b, c],
    lower([g, logits, labels]) {
      const [seed] = unpackScalars("the gradient of the loss", cast(g, "f32"), 1);
      return withUpcast(
        logits,
        (x) => gradientThrough(seed, [x], ([input]) => lowerCrossEntropy([input, labels]))[0] as Node,
      );
    },
  });
}

/** `adamw_params` holds alpha, beta1, beta2, eps, the weight decay, and `1 / (1 - beta ** step)` for each beta. */
export function ggml_opt_step_adamw(
  ctx: GgmlContext,
  a: GgmlTensor,
  grad: GgmlTensor,
  m: GgmlTensor,
  v: GgmlTensor,
  adamw_params: GgmlTensor,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_opt_step_adamw",
    op: GGML_OP_OPT_STEP_ADAMW,
    src: [a, grad, m, v, adamw_params],
    into: a,
    lower([a, grad, m, v, hyperparameters], _, write) {
      checkSameShape({ a, grad, m, v });
      const [rate, beta1, beta2, eps, decay, correction1, correction2] = unpackScalars(
        "adamw_params",
        hyperparameters,
        7,
      );
      const { mean, meanSquare, direction } = adamUpdate(
        cast(grad, "f32"),
        { value: m, beta: beta1, correction: correction1 },
        { value: v, beta: beta2, correction: correction2 },
        eps,
      );
      write(2, mean);
      write(3, meanSquare);
      return sgdUpdate(a, direction, rate, decay);
    },
  });
}

/** `sgd_params` holds alpha and the weight decay. */
export function ggml_opt_step_sgd(
  ctx: GgmlContext,
  a: GgmlTensor,
  grad: GgmlTensor,
  sgd_params: GgmlTensor,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_opt_step_sgd",
    op: GGML_OP_OPT_STEP_SGD,
    src: [a, grad, sgd_params],
    into: a,
    lower([a, grad, hyperparameters]) {
      checkSameShape({ a, grad });
      const [rate, decay] = unpackScalars("sgd_params", hyperparameters, 2);
      return sgdUpdate(a, grad, rate, decay);
    },
  });
}

function lowerCrossEntropy([logits, labels]: readonly Node[]): Node {
  checkSameShape({ logits, labels });
  return withUpcast(logits, (x) => crossEntropy(x, labels, "mean"));
}

function unpackScalars(name: string, x: Node, count: number): Node[] {
  const vector = asVector(name, x, count);
  return Array.from({ length: count }, (_, index) => select(vector, 0, index));
}
