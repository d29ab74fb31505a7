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
import type { GgmlContext } from "../core/builder.js";
import { record } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { checkAlike } from "./operands.js";

const layerNormed = ([x]: readonly Node[], eps: number): Node => normalize(x, eps, true, {});
const rmsNormed = ([x]: readonly Node[], eps: number): Node => normalize(x, eps, false, {});
const l2Normed = ([x]: readonly Node[], eps: number): Node => l2Normalize(x, -1, eps);

/** Where the channels do not divide evenly, the size of a group is rounded up, and the last takes what is left. */
function groupNormed([x]: Node[], { n_groups, eps }: { n_groups: number; eps: number }): Node {
  const channels = x.shape[1];
  const size = Math.ceil(channels / checkInteger("n_groups", n_groups, 1));
  if (size * n_groups === channels) return groupNorm(x, n_groups, eps, {});
  const whole = Math.floor(channels / size);
  const [even, rest] = [slice(x, 1, 0, whole * size), slice(x, 1, whole * size)];
  return concat([groupNorm(even, whole, eps, {}), groupNorm(rest, 1, eps, {})], 1);
}

export function ggml_norm(ctx: GgmlContext, a: GgmlTensor, eps: number): GgmlTensor {
  return record(ctx, { name: "ggml_norm", op: GGML_OP_NORM, src: [a], params: eps, lower: layerNormed });
}

export function ggml_norm_inplace(ctx: GgmlContext, a: GgmlTensor, eps: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_norm_inplace",
    op: GGML_OP_NORM,
    src: [a],
    into: a,
    params: eps,
    lower: layerNormed,
  });
}

export function ggml_rms_norm(ctx: GgmlContext, a: GgmlTensor, eps: number): GgmlTensor {
  return record(ctx, { name: "ggml_rms_norm", op: GGML_OP_RMS_NORM, src: [a], params: eps, lower: rmsNormed });
}

export function ggml_rms_norm_inplace(ctx: GgmlContext, a: GgmlTensor, eps: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_rms_norm_inplace",
    op: GGML_OP_RMS_NORM,
    src: [a],
    into: a,
    params: eps,
    lower: rmsNormed,
  });
}

export function ggml_l2_norm(ctx: GgmlContext, a: GgmlTensor, eps: number): GgmlTensor {
  return record(ctx, { name: "ggml_l2_norm", op: GGML_OP_L2_NORM, src: [a], params: eps, lower: l2Normed });
}

export function ggml_l2_norm_inplace(ctx: GgmlContext, a: GgmlTensor, eps: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_l2_norm_inplace",
    op: GGML_OP_L2_NORM,
    src: [a],
    into: a,
    params: eps,
    lower: l2Normed,
  });
}

export function ggml_group_norm(ctx: GgmlContext, a: GgmlTensor, n_groups: number, eps: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_group_norm",
    op: GGML_OP_GROUP_NORM,
    src: [a],
    params: { n_groups, eps },
    lower: groupNormed,
  });
}

export function ggml_group_norm_inplace(ctx: GgmlContext, a: GgmlTensor, n_groups: number, eps: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_group_norm_inplace",
    op: GGML_OP_GROUP_NORM,
    src: [a],
    into: a,
    params: { n_groups, eps },
    lower: groupNormed,
  });
}

/** `a` is the gradient of the result, and `b` the input. */
export function ggml_rms_norm_back(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, eps: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_rms_norm_back",
    op: GGML_OP_RMS_NORM_BACK,
    src: [a, b],
    params: eps,
    lower([g, x], eps) {
      checkAlike({ a: g, b: x });
      return withUpcast(g, (seed) => gradientThrough(seed, [x], (inputs) => rmsNormed(inputs, eps))[0] as Node);
    },
  });
}
