import { checkNumber } from "../../base/checks.js";
import { roundUp } from "../../base/math.js";
import type { Node } from "../../graph/node.js";
import { attention } from "../../ops/attention.js";
import { gradientThrough } from "../../ops/autograd.js";
import { cast, withUpcast } from "../../ops/cast.js";
import { add, mul } from "../../ops/elementwise.js";
import { concat, padConstant } from "../../ops/rearrange.js";
import { softmax, softmaxGradient } from "../../ops/softmax.js";
import { reshape, transpose } from "../../ops/views.js";
import {
  GGML_OP_FLASH_ATTN_BACK,
  GGML_OP_FLASH_ATTN_EXT,
  GGML_OP_SOFT_MAX,
  GGML_OP_SOFT_MAX_BACK,
  GGML_PREC_DEFAULT,
} from "../constants.js";
import type { GgmlContext } from "../core/builder.js";
import { amend, record } from "../core/builder.js";
import type { GgmlTensor, Operation } from "../core/tensor.js";
import { checkAlike, maskFor, repeatAxis, slopesFor, vectorOf } from "./operands.js";

interface Scaling {
  readonly scale: number;
  readonly max_bias: number;
}

function weighed([input, mask, sinks]: Node[], { scale, max_bias }: Scaling): Node {
  const heads = input.shape[1];
  const slopes = slopesFor(heads, max_bias, mask);
  const byHead = (name: string, x: Node): Node => reshape(vectorOf(name, x, heads), [heads, 1, 1]);
  const bias = mask && maskFor(mask, input.shape);
  return withUpcast(input, (x) => {
    const scaled = checkNumber("scale", scale) === 1 ? x : mul(x, scale);
    const scores = bias ? add(scaled, slopes ? mul(bias, byHead("the slopes", slopes)) : bias) : scaled;
    return softmax(scores, -1, sinks && byHead("sinks", sinks));
  });
}

/** ALiBi only adds a term to the input, so `max_bias` plays no part. */
function weighedBack([g, y]: Node[], { scale }: Scaling): Node {
  checkAlike({ a: g, b: y });
  return withUpcast(g, (seed) => mul(softmaxGradient(seed, y, -1), checkNumber("scale", scale)));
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

interface Settings {
  readonly scale: number;
  readonly max_bias: number;
  readonly logit_softcap: number;
  /** Only remembered: sums are always f32. */
  readonly prec: number;
}

function attended([q, k, v, mask, sinks]: Node[], { scale, max_bias, logit_softcap }: Settings): Node {
  const [batch, heads, queries] = q.shape;
  const groups = k.shape[1] === v.shape[1] ? k.shape[1] : heads;
  const shared = (name: string, x: Node): Node =>
    repeatAxis(name, repeatAxis(name, x, 1, groups, "interleave"), 0, batch, "interleave");
  const mixed = attention(q, shared("k", k), shared("v", v), {
    scale,
    softcap: logit_softcap,
    mask: mask && maskFor(mask, [batch, heads, queries, k.shape[2]]),
    maskScales: slopesFor(heads, max_bias, mask),
    sinks: sinks && vectorOf("sinks", sinks, heads),
  });
  return cast(transpose(mixed, 1, 2), "f32");
}

export function ggml_flash_attn_ext(
  ctx: GgmlContext,
  q: GgmlTensor,
  k: GgmlTensor,
  v: GgmlTensor,
  mask: GgmlTensor | null,
  scale: number,
  max_bias: number,
  logit_softcap: number,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_flash_attn_ext",
    op: GGML_OP_FLASH_ATTN_EXT,
    src: [q, k, v],
    optional: [mask],
    params: { scale, max_bias, logit_softcap, prec: GGML_PREC_DEFAULT },
    lower: attended,
  });
}

export function ggml_flash_attn_ext_add_sinks(a: GgmlTensor, sinks: GgmlTensor | null): void {
  amend("ggml_flash_attn_ext_add_sinks", a, [GGML_OP_FLASH_ATTN_EXT], { src: { 4: sinks } });
}

export function ggml_flash_attn_ext_set_prec(a: GgmlTensor, prec: number): void {
  amend("ggml_flash_attn_ext_set_prec", a, [GGML_OP_FLASH_ATTN_EXT], { params: { prec } });
}

export function ggml_flash_attn_ext_get_prec(a: GgmlTensor): number {
  // An empty change checks that this is attention's result.
  amend("ggml_flash_attn_ext_get_prec", a, [GGML_OP_FLASH_ATTN_EXT], {});
  return (a.operation as Operation<Settings>).params.prec;
}

/** Each gradient starts at a multiple of 16 bytes. */
const ALIGNED_FLOATS = 4;

/**
 * The gradients of q, k and v, one after another, given `d`, the gradient of the result. Here `v` is transposed, `d`
 * has the shape of `q`, and the scale is one over the root of the head size.
 */
export function ggml_flash_attn_back(
  ctx: GgmlContext,
  q: GgmlTensor,
  k: GgmlTensor,
  v: GgmlTensor,
  d: GgmlTensor,
  masked: boolean,
): GgmlTensor {
  return record(ctx, {
    name: "ggml_flash_attn_back",
    op: GGML_OP_FLASH_ATTN_BACK,
    src: [q, k, v, d],
    params: Boolean(masked),
    lower([q, k, v, d], causal) {
      const gradients = gradientThrough(cast(d, "f32"), [q, k, v], ([queries, keys, values]) => {
        const mixed = attention(queries, keys, transpose(values), { causal });
        checkAlike({ "the result": mixed, d });
        return mixed;
      }) as Node[];
      const padded = (x: Node): Node =>
        padConstant(reshape(x, [x.size]), [[0, roundUp(x.size, ALIGNED_FLOATS) - x.size]]);
      return cast(concat(gradients.map(padded), 0), "f32");
    },
  });
}
