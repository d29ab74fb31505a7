// ggml.h: rotary position embeddings (RoPE), with YaRN scaling and the multi-section modes of M-RoPE.
import { checkInteger } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import type { Node } from "../../graph/node.js";
import { neg } from "../../ops/elementwise.js";
import { rope, yarnRange } from "../../ops/rope.js";
import { slice } from "../../ops/strided.js";
import { reshape, transpose, unsqueeze } from "../../ops/views.js";
import {
  GGML_MROPE_SECTIONS,
  GGML_OP_ROPE,
  GGML_OP_ROPE_BACK,
  GGML_ROPE_TYPE_IMROPE,
  GGML_ROPE_TYPE_MROPE,
  GGML_ROPE_TYPE_NEOX,
  GGML_ROPE_TYPE_NORMAL,
  GGML_ROPE_TYPE_VISION,
} from "../constants.js";
import { amendOp, buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";

/** The arguments that end each of C's longer builders. */
type Scaling = [
  n_ctx_orig: number,
  freq_base: number,
  freq_scale: number,
  ext_factor: number,
  attn_factor: number,
  beta_fast: number,
  beta_slow: number,
];

interface RopeParams {
  readonly n_dims: number;
  readonly mode: number;
  readonly scaling: Scaling;
  readonly sections: readonly number[];
  readonly n_offs: number;
}

type Sections = readonly number[] | Int32Array | null;

const SINGLE_MODES = [GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_NEOX];
const MULTI_MODES = [GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_VISION, GGML_ROPE_TYPE_IMROPE];

const UNSCALED: Scaling = [0, 10_000, 1, 0, 1, 0, 0];

export function ggml_rope(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, n_dims: number, mode: number): GgmlTensor {
  return buildRope(ctx, "ggml_rope", [a, b], n_dims, mode, UNSCALED);
}

export function ggml_rope_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  n_dims: number,
  mode: number,
): GgmlTensor {
  return buildRope(ctx, "ggml_rope_inplace", [a, b], n_dims, mode, UNSCALED);
}

export function ggml_rope_custom(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  n_dims: number,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return buildRope(ctx, "ggml_rope_custom", [a, b], n_dims, mode, scaling);
}

export function ggml_rope_custom_inplace(
  ctx: GgmlContext,
  a: GgmlTensor,
  b: GgmlTensor,
  n_dims: number,
  mode: number,
  ...scaling: Scaling
): GgmlTensor {
  return buildRope(ctx, "ggml_rope_custom_inplace", [a, b], n_dims, mode, scaling);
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
  return buildRope(ctx, "ggml_rope_ext", [a, b, c], n_dims, mode, scaling);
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
  return buildRope(ctx, "ggml_rope_ext_inplace", [a, b, c], n_dims, mode, scaling);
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
  return buildRope(ctx, "ggml_rope_ext_back", [a, b, c], n_dims, mode, scaling);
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
  return buildRope(ctx, "ggml_rope_multi", [a, b, c], n_dims, mode, scaling, sections);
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
  return buildRope(ctx, "ggml_rope_multi_inplace", [a, b, c], n_dims, mode, scaling, sections);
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
  return buildRope(ctx, "ggml_rope_multi_back", [a, b, c], n_dims, mode, scaling, sections);
}

export function ggml_rope_set_offset(a: GgmlTensor, n_offs: number): GgmlTensor {
  amendOp("ggml_rope_set_offset", a, [GGML_OP_ROPE, GGML_OP_ROPE_BACK], { params: { n_offs } });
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

/** A builder whose name ends in `_inplace` overwrites `a`, and one whose name ends in `_back` rotates the other way. */
function buildRope(
  ctx: GgmlContext,
  name: string,
  [a, b, c = null]: [GgmlTensor, GgmlTensor, (GgmlTensor | null)?],
  n_dims: number,
  mode: number,
  scaling: Scaling,
  sections: Sections = null,
): GgmlTensor {
  const isBack = name.endsWith("_back");
  return buildOp(ctx, {
    name,
    op: isBack ? GGML_OP_ROPE_BACK : GGML_OP_ROPE,
    src: [a, b],
    optional: [c],
    into: name.endsWith("_inplace") ? a : undefined,
    params: { n_dims, mode, scaling, sections: Array.from(sections ?? []), n_offs: 0 },
    lower: isBack ? lowerRopeBack : lowerRope,
  });
}

/** `x` is `[batch, tokens, heads, size]`. In the multi-section modes, `positions` is `[4, tokens]`. */
function lowerRope([x, positions, factors]: Node[], params: RopeParams): Node {
  const { n_dims, mode, n_offs, scaling } = params;
  const [originalLength, base, positionScale, strength, magnitude, betaFast, betaSlow] = scaling;
  const isMulti = MULTI_MODES.includes(mode);
  if (!isMulti && !SINGLE_MODES.includes(mode))
    refuse("ARGUMENT", `mode must be a GGML_ROPE_TYPE_* value, not ${mode}`);
  const isVision = mode === GGML_ROPE_TYPE_VISION;
  // In vision mode, n_dims counts pairs.
  const dimensions = checkInteger("n_dims", n_dims, 0) * (isVision ? 2 : 1);
  if (dimensions > x.shape[3])
    refuse("SHAPE", `n_dims ${n_dims} rotates ${dimensions} elements, which is more than a row`);
  const pairs = Math.floor(dimensions / 2);
  const assigned = isMulti ? assignSections(pairs, params) : undefined;

  const [coordinateCount, tokens] = [isMulti ? GGML_MROPE_SECTIONS : 1, x.shape[1]];
  if (positions.size !== coordinateCount * tokens) {
    refuse(
      "SHAPE",
      `needs ${coordinateCount * tokens} positions, ${coordinateCount} for each index of a's axis 2, not ${positions.size}`,
    );
  }
  const byToken = transpose(reshape(positions, [coordinateCount, tokens]));
  return rope(x, isMulti ? unsqueeze(byToken, 1) : byToken, {
    base,
    dimensions,
    offset: n_offs,
    interleaved: mode === GGML_ROPE_TYPE_NORMAL,
    frequencyFactors: factors && slice(reshape(factors, [factors.size]), 0, 0, pairs),
    positionScale,
    yarn: strength === 0 ? undefined : { originalLength, betaFast, betaSlow, strength },
    magnitude,
    coordinates: assigned?.map(({ section }) => section),
    frequencyMap: assigned && isVision ? { dimensions: n_dims, indices: assigned.map(({ rank }) => rank) } : undefined,
  });
}

/** The gradient of a rotation is the rotation by the opposite angles. */
function lowerRopeBack([g, positions, factors]: Node[], params: RopeParams): Node {
  return lowerRope([g, neg(positions), factors], params);
}

/** For each pair of elements: its section, and its rank in that section. The sections repeat to cover all pairs. */
function assignSections(pairs: number, { sections, mode }: RopeParams): { section: number; rank: number }[] {
  const sequential = sections.flatMap((size, section) =>
    Array.from({ length: checkInteger("each section", size, 0) }, (_, rank) => ({ section, rank })),
  );
  if (sections.length !== GGML_MROPE_SECTIONS || sequential.length === 0) {
    refuse("ARGUMENT", `mode ${mode} needs ggml_rope_multi with 4 sections that are not all 0, not [${sections}]`);
  }
  // Interleaved M-RoPE cycles through the first three sections, and uses the fourth where one has run out.
  const interleaved = sequential.map((_, index) => {
    const [section, rank] = [index % 3, Math.floor(index / 3)];
    return { section: rank < sections[section] ? section : 3, rank };
  });
  const order = mode === GGML_ROPE_TYPE_IMROPE ? interleaved : sequential;
  return Array.from({ length: pairs }, (_, pair) => order[pair % order.length]);
}
