// ggml.h: DeepSeek's sparse-attention indexer and hyper-connections.
import { checkInteger, checkNumber } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import { add, mul } from "../../ops/elementwise.js";
import { indexerScores, mixStreams, sinkhorn } from "../../ops/ggml-extras.js";
import { select, slice } from "../../ops/strided.js";
import { full, reshape, squeeze, transpose, unsqueeze } from "../../ops/views.js";
import {
  GGML_OP_DSV4_HC_COMB,
  GGML_OP_DSV4_HC_POST,
  GGML_OP_DSV4_HC_PRE,
  GGML_OP_LIGHTNING_INDEXER,
} from "../constants.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { expectShape, repeatAxis } from "./operands.js";

export function ggml_lightning_indexer(
  ctx: GgmlContext,
  q: GgmlTensor,
  k: GgmlTensor,
  weights: GgmlTensor,
  mask: GgmlTensor,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_lightning_indexer",
    op: GGML_OP_LIGHTNING_INDEXER,
    src: [q, k, weights, mask],
    lower([q, k, weights, mask]) {
      const [streams, tokens, heads, size] = q.shape;
      const keys = k.shape[1];
      const scores = indexerScores(
        q,
        transpose(expectShape("k", k, [streams, keys, 1, size]), 1, 2),
        squeeze(expectShape("weights", weights, [streams, 1, tokens, heads]), 1),
      );
      const masks = expectShape("mask", mask, [mask.shape[0], 1, tokens, keys]);
      return add(unsqueeze(scores, 1), repeatAxis("mask", masks, 0, streams, "tile"));
    },
  });
}

export function ggml_dsv4_hc_comb(
  ctx: GgmlContext,
  mixes: GgmlTensor,
  scale: GgmlTensor,
  base: GgmlTensor,
  eps: number,
  n_iter: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_dsv4_hc_comb",
    op: GGML_OP_DSV4_HC_COMB,
    src: [mixes, scale, base],
    params: { eps, n_iter },
    lower([mixes, scale, base], { eps, n_iter }) {
      const [tokens, width] = mixes.shape.slice(2);
      const streams = Math.sqrt(width + 1) - 1;
      if (!Number.isInteger(streams)) refuse("SHAPE", `rows of mixes must have (2 + hc) * hc elements, not ${width}`);
      const factor = select(expectShape("scale", scale, [Math.max(3, scale.shape[3])]), 0, 2);
      const logits = add(mul(expectShape("mixes", mixes, [tokens, width]), factor), expectShape("base", base, [width]));
      const matrices = reshape(slice(logits, 1, 2 * streams), [tokens, streams, streams]);
      return sinkhorn(matrices, checkNumber("eps", eps), checkInteger("n_iter", n_iter, 1));
    },
  });
}

export function ggml_dsv4_hc_pre(ctx: GgmlContext, x: GgmlTensor, weights: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_dsv4_hc_pre",
    op: GGML_OP_DSV4_HC_PRE,
    src: [x, weights],
    lower([x, weights]) {
      const [, tokens, streams, size] = x.shape;
      const mixWeights = unsqueeze(expectShape("weights", weights, [tokens, streams]), 1);
      return squeeze(
        mixStreams(expectShape("x", x, [tokens, streams, size]), mixWeights, full([tokens, 1, size], 0)),
        1,
      );
    },
  });
}

export function ggml_dsv4_hc_post(
  ctx: GgmlContext,
  x: GgmlTensor,
  residual: GgmlTensor,
  post: GgmlTensor,
  comb: GgmlTensor,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_dsv4_hc_post",
    op: GGML_OP_DSV4_HC_POST,
    src: [x, residual, post, comb],
    lower([x, residual, post, comb]) {
      const [, tokens, streams, size] = residual.shape;
      return mixStreams(
        expectShape("residual", residual, [tokens, streams, size]),
        transpose(expectShape("comb", comb, [tokens, streams, streams])),
        mul(
          unsqueeze(expectShape("x", x, [tokens, size]), 1),
          unsqueeze(expectShape("post", post, [tokens, streams]), 2),
        ),
      );
    },
  });
}
