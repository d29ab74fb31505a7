// ggml.h: layer, RMS, L2 and group normalisation, without affine parameters.

import { checkInteger } from "../../base/checks.js";
import type { Node } from "../../graph/node.js";
import { gradientThrough } from "../../ops/autograd.js";
import { withUpcast } from "../../ops/cast.js";
import { groupNorm, l2Normalize, normalize } from "../../ops/norms.js";
import { concat } from "../../ops/rearrange.js";
import { slice } from "../../ops/strided.js";
import {
  GGML_OP_GROUP_NORM,
  GGML_OP_L2_NORM,
  GGML_OP_NORM,
  GGML_OP_RMS_NORM,
  GGML_OP_RMS_NORM_BACK,
} from "../constants.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor, Lowering } from "../core/tensor.js";
import { type Builder, checkSameShape, withInplace } from "./operands.js";

const lowerNorm = ([x]: readonly Node[], eps: number): Node => normalize(x, eps, true, {});
const lowerRmsNorm = ([x]: readonly Node[], eps: number): Node => normalize(x, eps, false, {});
const lowerL2Norm = ([x]: readonly Node[], eps: number): Node => l2Normalize(x, -1, eps);

/** If the groups do not divide the channels, the group size is rounded up and the last group is smaller. */
function lowerGroupNorm([x]: Node[], { n_groups, eps }: { n_groups: number; eps: number }): Node {
  const channels = x.shape[1];
  const size = Math.ceil(channels / checkInteger("n_groups", n_groups, 1));
  if (size * n_groups === channels) return groupNorm(x, n_groups, eps, {});
  const whole = Math.floor(channels / size);
  const [even, rest] = [slice(x, 1, 0, whole * size), slice(x, 1, whole * size)];
  return concat([groupNorm(even, whole, eps, {}), groupNorm(rest, 1, eps, {})], 1);
}

function rowNorm(name: string, op: number, lower: Lowering<number>): Builder<[eps: number]>[] {
  return withInplace(name, (a, eps: number) => ({ op, src: [a], params: eps, lower }));
}

export const [ggml_norm, ggml_norm_inplace] = rowNorm("ggml_norm", GGML_OP_NORM, lowerNorm);
export const [ggml_rms_norm, ggml_rms_norm_inplace] = rowNorm("ggml_rms_norm", GGML_OP_RMS_NORM, lowerRmsNorm);
export const [ggml_l2_norm, ggml_l2_norm_inplace] = rowNorm("ggml_l2_norm", GGML_OP_L2_NORM, lowerL2Norm);

export const [ggml_group_norm, ggml_group_norm_inplace] = withInplace(
  "ggml_group_norm",
  (a, n_groups: number, eps: number) => ({
    op: GGML_OP_GROUP_NORM,
    src: [a],
    params: { n_groups, eps },
    lower: lowerGroupNorm,
  }),
);

/** `a` is the gradient of the result, and `b` the input. */
export function ggml_rms_norm_back(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, eps: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_rms_norm_back",
    op: GGML_OP_RMS_NORM_BACK,
    src: [a, b],
    params: eps,
    lower([g, x], eps) {
      checkSameShape({ a: g, b: x });
      return withUpcast(g, (seed) => gradientThrough(seed, [x], (inputs) => lowerRmsNorm(inputs, eps))[0] as Node);
    },
  });
}
