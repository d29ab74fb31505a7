import { yarnRange } from "../../../ops/rope-frequencies.js";
import { amend, record } from "../../builder.js";
import { GGML_OP_ROPE, GGML_OP_ROPE_BACK } from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { rotated, rotatedBack, type Scaling } from "./rotation.js";

type Sections = readonly number[] | Int32Array | null;

const UNSCALED: Scaling = [0, 10_000, 1, 0, 1, 0, 0];

/** A builder whose name ends in `_inplace` writes over `a`, and one whose name ends in `_back` turns the other way. */
function turn(
  ctx: GgmlContext,
  name: string,
  [a, b, c = null]: [GgmlTensor, GgmlTensor, (GgmlTensor | null)?],
  n_dims: number,
  mode: number,
  scaling: Scaling,
  sections: Sections = null,
): GgmlTensor {
  const isBack = name.endsWith("_back");
  return record(ctx, {
    name,
    op: isBack ? GGML_OP_ROPE_BACK : GGML_OP_ROPE,
    src: [a, b],
    optional: [c],
    into: name.endsWith("_inplace") ? a : undefined,
    params: { n_dims, mode, scaling, sections: Array.from(sections ?? []), n_offs: 0 },
    lower: isBack ? rotatedBack : rotated,
  });
}

export function ggml_rope(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, n_dims: number, mode: number): GgmlTensor {
  return turn(ctx, "ggml_rope", [a, b], n_dims, mode, UNSCALED);
}

export function ggml_rope_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  n_dims: number,
  mode: number,
): GgmlTensor {
  return turn(ctx, "ggml_rope_inplace", [a, b], n_dims, mode, UNSCALED);
}

export function ggml_rope_custom(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  n_dims: number,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_custom", [a, b], n_dims, mode, scaling);
}

export function ggml_rope_custom_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  n_dims: number,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_custom_inplace", [a, b], n_dims, mode, scaling);
}

export function ggml_rope_ext(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  c: GgmlTensor | null,
  n_dims: number,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_ext", [a, b, c], n_dims, mode, scaling);
}

export function ggml_rope_ext_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  c: GgmlTensor | null,
  n_dims: number,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_ext_inplace", [a, b, c], n_dims, mode, scaling);
}

export function ggml_rope_ext_back(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  c: GgmlTensor | null,
  n_dims: number,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_ext_back", [a, b, c], n_dims, mode, scaling);
}

export function ggml_rope_multi(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  c: GgmlTensor | null,
  n_dims: number,
  sections: Sections,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_multi", [a, b, c], n_dims, mode, scaling, sections);
}

export function ggml_rope_multi_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  c: GgmlTensor | null,
  n_dims: number,
  sections: Sections,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_multi_inplace", [a, b, c], n_dims, mode, scaling, sections);
}

export function ggml_rope_multi_back(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  c: GgmlTensor | null,
  n_dims: number,
  sections: Sections,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return turn(ctx, "ggml_rope_multi_back", [a, b, c], n_dims, mode, scaling, sections);
}

export function ggml_rope_set_offset(a: GgmlTensor, n_offs: number): GgmlTensor {
  amend("ggml_rope_set_offset", a, [GGML_OP_ROPE, GGML_OP_ROPE_BACK], { params: { n_offs } });
  return a;
}

/** Writes the two ends of YaRN's ramp into `dims`. */
export function ggml_rope_yarn_corr_dims(
  n_dims: number,
  n_ctx_orig: number,
  freq_base: number,
  beta_fast: number,
  beta_slow: number,
  dims: number[] | Float32Array,
): void {
  [dims[0], dims[1]] = yarnRange(n_dims, freq_base, {
    originalLength: n_ctx_orig,
    betaFast: beta_fast,
    betaSlow: beta_slow,
  });
}
