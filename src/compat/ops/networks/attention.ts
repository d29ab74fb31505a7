import { roundUp } from "../../../base/math.js";
import type { Node } from "../../../graph/node.js";
import { concat, padConstant } from "../../../ops/assemble.js";
import { attention } from "../../../ops/attention.js";
import { gradientThrough } from "../../../ops/backward.js";
import { cast } from "../../../ops/cast.js";
import { reshape, transpose } from "../../../ops/views.js";
import type { Operation } from "../../builder.js";
import { amend, record } from "../../builder.js";
import { GGML_OP_FLASH_ATTN_BACK, GGML_OP_FLASH_ATTN_EXT, GGML_PREC_DEFAULT } from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { checkAlike, maskFor, slopesFor, stretched, vectorOf } from "./operands.js";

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
    stretched(name, stretched(name, x, 1, groups, "runs"), 0, batch, "runs");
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
