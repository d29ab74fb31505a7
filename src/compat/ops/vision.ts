// ggml.h: SAM's windows and relative positions, and the timestep embedding of diffusion models.

import { checkInteger } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import { sameShape } from "../../graph/layout.js";
import { cast } from "../../ops/cast.js";
import {
  addRelativePositions,
  mergeWindows,
  partitionWindows,
  relativePositions,
  timestepEmbedding,
} from "../../ops/ggml-extras.js";
import {
  GGML_OP_ADD_REL_POS,
  GGML_OP_GET_REL_POS,
  GGML_OP_TIMESTEP_EMBEDDING,
  GGML_OP_WIN_PART,
  GGML_OP_WIN_UNPART,
} from "../constants.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { formatNe, withRank } from "./conv-geometry.js";
import { withInplace } from "./operands.js";

/** Cuts ne[channels, width, height] into windows ne[channels, w, w, count], with zeros past the edges. */
export function ggml_win_part(ctx: GgmlContext, a: GgmlTensor, w: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_win_part",
    op: GGML_OP_WIN_PART,
    src: [a],
    params: w,
    lower: ([x], side) => partitionWindows(cast(x, "f32"), checkInteger("w", side, 1)),
  });
}

export function ggml_win_unpart(ctx: GgmlContext, a: GgmlTensor, w0: number, h0: number, w: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_win_unpart",
    op: GGML_OP_WIN_UNPART,
    src: [a],
    params: { w0, h0, w },
    lower: ([x], { w0, h0, w }) => {
      const count =
        Math.ceil(checkInteger("w0", w0, 1) / checkInteger("w", w, 1)) * Math.ceil(checkInteger("h0", h0, 1) / w);
      if (x.shape[0] % count !== 0 || x.shape[1] !== w || x.shape[2] !== w)
        refuse(
          "SHAPE",
          `an image of ${w0} x ${h0} needs windows ${formatNe([count, w, w, x.shape[3]])}, not ${formatNe(x.shape)}`,
        );
      return mergeWindows(cast(x, "f32"), h0, w0);
    },
  });
}

export function ggml_get_rel_pos(ctx: GgmlContext, a: GgmlTensor, qh: number, kh: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_get_rel_pos",
    op: GGML_OP_GET_REL_POS,
    src: [a],
    params: { qh, kh },
    lower: ([x], { qh, kh }) => {
      const rows = withRank("the table", x, 2);
      if (checkInteger("qh", qh, 1) !== kh || rows.shape[0] !== 2 * qh - 1)
        refuse("SHAPE", `needs qh = kh and 2 * qh - 1 rows, but has qh ${qh}, kh ${kh} and ${rows.shape[0]} rows`);
      return cast(relativePositions(rows, qh), "f16");
    },
  });
}

export const [ggml_add_rel_pos, ggml_add_rel_pos_inplace] = withInplace(
  "ggml_add_rel_pos",
  (a, pw: GgmlTensor, ph: GgmlTensor) => ({
    op: GGML_OP_ADD_REL_POS,
    src: [a, pw, ph],
    lower([scores, pw, ph]) {
      const [batch, height, width, side] = pw.shape;
      const wanted = [1, batch, height * width, side * side];
      if (!sameShape(pw.shape, ph.shape) || !sameShape(scores.shape, wanted))
        refuse("SHAPE", `pw of ${formatNe(pw.shape)} needs ph of the same shape, and scores of ${formatNe(wanted)}`);
      return cast(addRelativePositions(scores, ph, pw), scores.dtype);
    },
  }),
);

export function ggml_timestep_embedding(
  ctx: GgmlContext,
  timesteps: GgmlTensor,
  dim: number,
  max_period: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_timestep_embedding",
    op: GGML_OP_TIMESTEP_EMBEDDING,
    src: [timesteps],
    params: { dim, max_period },
    lower: ([x], { dim, max_period }) =>
      timestepEmbedding(
        cast(withRank("the timesteps", x, 1), "f32"),
        checkInteger("dim", dim, 0),
        checkInteger("max_period", max_period, 1),
      ),
  });
}
