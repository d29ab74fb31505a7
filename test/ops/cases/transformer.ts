import { alibiSlopes, arange, attention, batchNorm, groupNorm, l2Normalize, rope } from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

export const CASES: Record<string, Case> = {
  batchNorm: (x, weight, bias) => batchNorm(x, x.mean([0, 2]), x.var([0, 2], { correction: 0 }), { weight, bias }),
  "batchNorm, running": (x, weight, bias) => batchNorm(x, arange(3).to("f32"), arange(3).add(0.5), { weight, bias }),
  groupNorm: (x, weight, bias) => groupNorm(x, 2, { weight, bias }),
  l2Normalize: (x) => l2Normalize(x),
  "l2Normalize axis, eps": (x) => l2Normalize(x, { axis: 0, eps: 0.5 }),
  "rope yarn": (x, positions) => rope(x, positions, { positionScale: 0.25, yarn: { originalLength: 512 } }),
  "rope scaled, offset": (x, positions) =>
    rope(x, positions, { positionScale: 0.25, magnitude: 1.5, offset: 3, dimensions: 6 }),
  "rope coordinates": (x, positions) => rope(x, positions, { coordinates: [0, 0, 2, 1] }),
  "attention softcap": (q, k, v, mask) => attention(q, k, v, { mask, softcap: 1.5 }),
  "attention sinks": (q, k, v, sinks) => attention(q, k, v, { sinks }),
  "attention maskScales": (q, k, v, mask, maskScales) => attention(q, k, v, { mask, maskScales }),
  "attention with ALiBi": (q, k, v) =>
    attention(q, k, v, { causal: true, mask: arange(k.shape[2]).to("f32"), maskScales: alibiSlopes(q.shape[1]) }),
  "attention window, causal": (q, k, v) => attention(q, k, v, { causal: true, window: 3 }),
  "attention window": (q, k, v) => attention(q, k, v, { window: 3 }),
  "attention window, length": (q, k, v) => attention(q, k, v, { window: 3, length: k.shape[2] - 2 }),
  alibiSlopes: (x) => x.mul(alibiSlopes(x.shape[1])),
  "attention of a quantised cache": (q, k, v) => attention(q, k, v),

  "grad of groupNorm": gradientOf((x, weight) => groupNorm(x, 2, { weight })),
  "grad of l2Normalize": gradientOf((x) => l2Normalize(x)),
  "grad of attention with sinks": gradientOf((q, k, v, sinks) => attention(q, k, v, { softcap: 2, sinks })),
};
