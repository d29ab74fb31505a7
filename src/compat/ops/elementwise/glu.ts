// Gated linear units: an activation of one half, times the other half.
import { refuse } from "../../../base/errors.js";
import { sameShape } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { gelu, geluQuick, geluTanh, relu, silu, swish } from "../../../ops/activations.js";
import { add, clamp, mul } from "../../../ops/arithmetic.js";
import { cast } from "../../../ops/cast.js";
import { slice } from "../../../ops/views.js";
import { record } from "../../builder.js";
import * as C from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { type Builder, float, lookUp, variantOf, widened } from "./conventions.js";

interface Params {
  readonly variant: number;
  readonly swapped?: boolean;
  readonly alpha?: number;
  readonly limit?: number;
}

const VARIANTS: Readonly<Record<number, (x: Node, gate: Node, params: Params) => Node>> = {
  [C.GGML_GLU_OP_REGLU]: (x, gate) => mul(relu(x), gate),
  [C.GGML_GLU_OP_GEGLU]: (x, gate) => mul(geluTanh(x), gate),
  [C.GGML_GLU_OP_SWIGLU]: (x, gate) => mul(silu(x), gate),
  [C.GGML_GLU_OP_GEGLU_ERF]: (x, gate) => mul(gelu(x), gate),
  [C.GGML_GLU_OP_GEGLU_QUICK]: (x, gate) => mul(geluQuick(x), gate),
  [C.GGML_GLU_OP_SWIGLU_OAI]: (x, gate, { alpha = 0, limit = 0 }) => {
    const bound = float("limit", limit);
    return mul(swish(clamp(x, undefined, bound), float("alpha", alpha)), add(clamp(gate, -bound, bound), 1));
  },
};

/** An odd element at the end of a row is left out, as in C. */
function halves(x: Node, swapped: boolean | undefined): Node[] {
  const length = Math.floor(x.shape[3] / 2);
  const parts = [slice(x, -1, 0, length), slice(x, -1, length, 2 * length)];
  return swapped ? parts.reverse() : parts;
}

function glu(name: string, ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor | null, params: Params): GgmlTensor {
  return record(ctx, {
    name,
    op: C.GGML_OP_GLU,
    src: [a],
    optional: [b],
    params,
    lower([first, second], params) {
      const [x, gate] = (second ? [first, second] : halves(first, params.swapped)).map(widened);
      if (!sameShape(x.shape, gate.shape)) refuse("SHAPE", "the two tensors must have the same shape");
      return cast(lookUp(VARIANTS, params.variant, "GGML_GLU_OP")(x, gate, params), first.dtype);
    },
  });
}

export function ggml_glu(ctx: GgmlContext, a: GgmlTensor, op: number, swapped: boolean): GgmlTensor {
  return glu("ggml_glu", ctx, a, null, { variant: op, swapped });
}

export function ggml_glu_split(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor | null, op: number): GgmlTensor {
  return glu("ggml_glu_split", ctx, a, b, { variant: op });
}

function forms(name: string, variant: number): [Builder, Builder, Builder<[b: GgmlTensor | null]>] {
  return [
    (ctx, a) => glu(name, ctx, a, null, { variant }),
    (ctx, a) => glu(`${name}_swapped`, ctx, a, null, { variant, swapped: true }),
    (ctx, a, b) => glu(`${name}_split`, ctx, a, b, { variant }),
  ];
}

export const [ggml_reglu, ggml_reglu_swapped, ggml_reglu_split] = forms("ggml_reglu", C.GGML_GLU_OP_REGLU);
export const [ggml_geglu, ggml_geglu_swapped, ggml_geglu_split] = forms("ggml_geglu", C.GGML_GLU_OP_GEGLU);
export const [ggml_swiglu, ggml_swiglu_swapped, ggml_swiglu_split] = forms("ggml_swiglu", C.GGML_GLU_OP_SWIGLU);
export const [ggml_geglu_erf, ggml_geglu_erf_swapped, ggml_geglu_erf_split] = forms(
  "ggml_geglu_erf",
  C.GGML_GLU_OP_GEGLU_ERF,
);
export const [ggml_geglu_quick, ggml_geglu_quick_swapped, ggml_geglu_quick_split] = forms(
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
  return variantOf("ggml_get_glu_op", tensor, C.GGML_OP_GLU);
}
