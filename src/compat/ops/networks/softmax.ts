import { checkNumber } from "../../../base/checks.js";
import type { Node } from "../../../graph/node.js";
import { add, mul } from "../../../ops/arithmetic.js";
import { widely } from "../../../ops/cast.js";
import { softmax, softmaxGradient } from "../../../ops/softmax.js";
import { reshape } from "../../../ops/views.js";
import { amend, record } from "../../builder.js";
import { GGML_OP_SOFT_MAX, GGML_OP_SOFT_MAX_BACK } from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { checkAlike, maskFor, slopesFor, vectorOf } from "./operands.js";

interface Scaling {
  readonly scale: number;
  readonly max_bias: number;
}

function weighed([input, mask, sinks]: Node[], { scale, max_bias }: Scaling): Node {
  const heads = input.shape[1];
  const slopes = slopesFor(heads, max_bias, mask);
  const byHead = (name: string, x: Node): Node => reshape(vectorOf(name, x, heads), [heads, 1, 1]);
  const bias = mask && maskFor(mask, input.shape);
  return widely(input, (x) => {
    const scaled = checkNumber("scale", scale) === 1 ? x : mul(x, scale);
    const scores = bias ? add(scaled, slopes ? mul(bias, byHead("the slopes", slopes)) : bias) : scaled;
    return softmax(scores, -1, sinks && byHead("sinks", sinks));
  });
}

/** ALiBi only adds a term to the input, so `max_bias` plays no part. */
function weighedBack([g, y]: Node[], { scale }: Scaling): Node {
  checkAlike({ a: g, b: y });
  return widely(g, (seed) => mul(softmaxGradient(seed, y, -1), checkNumber("scale", scale)));
}

const PLAIN: Scaling = { scale: 1, max_bias: 0 };

export function ggml_soft_max(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return record(ctx, { name: "ggml_soft_max", op: GGML_OP_SOFT_MAX, src: [a], params: PLAIN, lower: weighed });
}

export function ggml_soft_max_inplace(ctx: GgmlContext, a: GgmlTensor): GgmlTensor {
  return record(ctx, {
    name: "ggml_soft_max_inplace",
    op: GGML_OP_SOFT_MAX,
    src: [a],
    into: a,
    params: PLAIN,
    lower: weighed,
  });
}

export function ggml_soft_max_ext(
  ctx: GgmlContext,
  a: GgmlTensor,
  mask: GgmlTensor | null,
  scale: number,
  max_bias: number,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_soft_max_ext",
    op: GGML_OP_SOFT_MAX,
    src: [a],
    optional: [mask],
    params: { scale, max_bias },
    lower: weighed,
  });
}

export function ggml_soft_max_ext_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  mask: GgmlTensor | null,
  scale: number,
  max_bias: number,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_soft_max_ext_inplace",
    op: GGML_OP_SOFT_MAX,
    src: [a],
    optional: [mask],
    into: a,
    params: { scale, max_bias },
    lower: weighed,
  });
}

export function ggml_soft_max_add_sinks(a: GgmlTensor, sinks: GgmlTensor | null): void {
  amend("ggml_soft_max_add_sinks", a, [GGML_OP_SOFT_MAX], { src: { 2: sinks } });
}

export function ggml_soft_max_ext_back(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  scale: number,
  max_bias: number,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_soft_max_ext_back",
    op: GGML_OP_SOFT_MAX_BACK,
    src: [a, b],
    params: { scale, max_bias },
    lower: weighedBack,
  });
}

export function ggml_soft_max_ext_back_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  scale: number,
  max_bias: number,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_soft_max_ext_back_inplace",
    op: GGML_OP_SOFT_MAX_BACK,
    src: [a, b],
    into: a,
    params: { scale, max_bias },
    lower: weighedBack,
  });
}
