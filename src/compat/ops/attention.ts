// ggml.h: softmax and flash attention, with masks, ALiBi and attention sinks.

import { checkNumber } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import { roundUp } from "../../base/math.js";
import type { Node } from "../../graph/node.js";
import { alibiSlopes, attention } from "../../ops/attention.js";
import { gradientThrough } from "../../ops/autograd.js";
import { cast, withUpcast } from "../../ops/cast.js";
import { checkReal } from "../../ops/checks.js";
import { add, mul } from "../../ops/elementwise.js";
import { concat, padConstant } from "../../ops/rearrange.js";
import { softmax, softmaxGradient } from "../../ops/softmax.js";
import { slice } from "../../ops/strided.js";
import { reshape, transpose } from "../../ops/views.js";
import {
  GGML_OP_FLASH_ATTN_BACK,
  GGML_OP_FLASH_ATTN_EXT,
  GGML_OP_SOFT_MAX,
  GGML_OP_SOFT_MAX_BACK,
  GGML_PREC_DEFAULT,
} from "../constants.js";
import { amendOp, buildOp, type GgmlContext, operationOf } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { asVector, checkSameShape, repeatAxis, withInplace } from "./operands.js";

interface SoftmaxParams {
  readonly scale: number;
  readonly max_bias: number;
}

interface AttentionParams {
  readonly scale: number;
  readonly max_bias: number;
  readonly logit_softcap: number;
  /** Only stored for `ggml_flash_attn_ext_get_prec`: accumulation is always in f32. */
  readonly prec: number;
}

const UNSCALED: SoftmaxParams = { scale: 1, max_bias: 0 };

export const [ggml_soft_max, ggml_soft_max_inplace] = withInplace("ggml_soft_max", (a) => ({
  op: GGML_OP_SOFT_MAX,
  src: [a],
  params: UNSCALED,
  lower: lowerSoftmax,
}));

export const [ggml_soft_max_ext, ggml_soft_max_ext_inplace] = withInplace(
  "ggml_soft_max_ext",
  (a, mask: GgmlTensor | null, scale: number, max_bias: number) => ({
    op: GGML_OP_SOFT_MAX,
    src: [a],
    optional: [mask],
    params: { scale, max_bias },
    lower: lowerSoftmax,
  }),
);

export function ggml_soft_max_add_sinks(a: GgmlTensor, sinks: GgmlTensor | null): void {
  amendOp("ggml_soft_max_add_sinks", a, [GGML_OP_SOFT_MAX], { src: { 2: sinks } });
}

export const [ggml_soft_max_ext_back, ggml_soft_max_ext_back_inplace] = withInplace(
  "ggml_soft_max_ext_back",
  (a, b: GgmlTensor, scale: number, max_bias: number) => ({
    op: GGML_OP_SOFT_MAX_BACK,
    src: [a, b],
    params: { scale, max_bias },
    lower: lowerSoftmaxBack,
  }),
);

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
  return buildOp(ctx, {
    name: "ggml_flash_attn_ext",
    op: GGML_OP_FLASH_ATTN_EXT,
    src: [q, k, v],
    optional: [mask],
    params: { scale, max_bias, logit_softcap, prec: GGML_PREC_DEFAULT },
    lower: lowerAttention,
  });
}

export function ggml_flash_attn_ext_add_sinks(a: GgmlTensor, sinks: GgmlTensor | null): void {
  amendOp("ggml_flash_attn_ext_add_sinks", a, [GGML_OP_FLASH_ATTN_EXT], { src: { 4: sinks } });
}

export function ggml_flash_attn_ext_set_prec(a: GgmlTensor, prec: number): void {
  amendOp("ggml_flash_attn_ext_set_prec", a, [GGML_OP_FLASH_ATTN_EXT], { params: { prec } });
}

export function ggml_flash_attn_ext_get_prec(a: GgmlTensor): number {
  return operationOf<AttentionParams>("ggml_flash_attn_ext_get_prec", a, [GGML_OP_FLASH_ATTN_EXT]).params.prec;
}

/** Each gradient starts at a multiple of 16 bytes. */
const ALIGNED_FLOATS = 4;

/**
 * The gradients of q, k and v, concatenated, given `d`, the gradient of the result. Here `v` is transposed, `d` has the
 * shape of `q`, and the scale is `1 / sqrt(head size)`.
 */
export function ggml_flash_attn_back(
  ctx: GgmlContext,
  q: GgmlTensor,
  k: GgmlTensor,
  v: GgmlTensor,
  d: GgmlTensor,
  masked: boolean,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_flash_attn_back",
    op: GGML_OP_FLASH_ATTN_BACK,
    src: [q, k, v, d],
    params: Boolean(masked),
    lower([q, k, v, d], causal) {
      const gradients = gradientThrough(cast(d, "f32"), [q, k, v], ([queries, keys, values]) => {
        const output = attention(queries, keys, transpose(values), { causal });
        checkSameShape({ "the result": output, d });
        return output;
      }) as Node[];
      const padded = (x: Node): Node =>
        padConstant(reshape(x, [x.size]), [[0, roundUp(x.size, ALIGNED_FLOATS) - x.size]]);
      return cast(concat(gradients.map(padded), 0), "f32");
    },
  });
}

function lowerSoftmax([input, mask, sinks]: Node[], { scale, max_bias }: SoftmaxParams): Node {
  const heads = input.shape[1];
  const slopes = alibiSlopesFor(heads, max_bias, mask);
  const byHead = (name: string, x: Node): Node => reshape(asVector(name, x, heads), [heads, 1, 1]);
  const bias = mask && broadcastMask(mask, input.shape);
  return withUpcast(input, (x) => {
    const scaled = checkNumber("scale", scale) === 1 ? x : mul(x, scale);
    const scores = bias ? add(scaled, slopes ? mul(bias, byHead("the slopes", slopes)) : bias) : scaled;
    return softmax(scores, -1, sinks && byHead("sinks", sinks));
  });
}

/** ALiBi only adds a term to the input, so `max_bias` plays no part. */
function lowerSoftmaxBack([g, y]: Node[], { scale }: SoftmaxParams): Node {
  checkSameShape({ a: g, b: y });
  return withUpcast(g, (seed) => mul(softmaxGradient(seed, y, -1), checkNumber("scale", scale)));
}

function lowerAttention([q, k, v, mask, sinks]: Node[], { scale, max_bias, logit_softcap }: AttentionParams): Node {
  const [batch, heads, queries] = q.shape;
  const groups = k.shape[1] === v.shape[1] ? k.shape[1] : heads;
  const repeatKv = (name: string, x: Node): Node =>
    repeatAxis(name, repeatAxis(name, x, 1, groups, "interleave"), 0, batch, "interleave");
  const output = attention(q, repeatKv("k", k), repeatKv("v", v), {
    scale,
    softcap: logit_softcap,
    mask: mask && broadcastMask(mask, [batch, heads, queries, k.shape[2]]),
    maskScales: alibiSlopesFor(heads, max_bias, mask),
    sinks: sinks && asVector("sinks", sinks, heads),
  });
  return cast(transpose(output, 1, 2), "f32");
}

/** Fits a mask to scores of this shape: drops padding rows and columns, and tiles over heads and batches. */
function broadcastMask(mask: Node, [batch, heads, rows, columns]: readonly number[]): Node {
  checkReal("the mask", mask);
  if (mask.shape[2] < rows || mask.shape[3] < columns) {
    refuse("SHAPE", `the mask must cover the scores, of ne[${columns}, ${rows}]`);
  }
  const used = slice(slice(mask, 2, 0, rows), 3, 0, columns);
  return repeatAxis("the mask", repeatAxis("the mask", used, 1, heads, "tile"), 0, batch, "tile");
}

/** ALiBi's slope for each head, if `max_bias` asks for them. */
function alibiSlopesFor(heads: number, maxBias: number, mask: Node | undefined): Node | undefined {
  if (checkNumber("max_bias", maxBias) <= 0) return undefined;
  if (mask === undefined) refuse("ARGUMENT", `a max_bias of ${maxBias} needs a mask, which ALiBi's slopes multiply`);
  return alibiSlopes(heads, maxBias);
}
