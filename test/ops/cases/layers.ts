import { type AttentionOptions, attention, crossEntropy, layerNorm, type RopeOptions, rmsNorm, rope } from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

const rotating =
  (options: RopeOptions): Case =>
  (x, positions, frequencyFactors) =>
    rope(x, positions, { ...options, frequencyFactors });
const attending =
  (options: AttentionOptions): Case =>
  (q, k, v, mask) =>
    attention(q, k, v, { ...options, mask });

export const CASES: Record<string, Case> = {
  rmsNorm: (x, weight) => rmsNorm(x, { weight }),
  layerNorm: (x, weight, bias) => layerNorm(x, { weight, bias }),
  "rmsNorm eps": (x) => rmsNorm(x, { eps: 0.5 }),
  "layerNorm eps": (x) => layerNorm(x, { eps: 0.5 }),
  rope: rotating({}),
  "rope interleaved": rotating({ base: 500, interleaved: true }),
  "rope partial": rotating({ dimensions: 4 }),
  "rope partial, interleaved": rotating({ dimensions: 4, interleaved: true }),
  attention: attending({}),
  "attention scaled": attending({ scale: 2 }),
  "attention causal": attending({ causal: true }),
  "attention of 3 keys": attending({ length: 3 }),
  "attention with lengths": (q, k, v, length) => attention(q, k, v, { length }),
  "attention with lengths, causal": (q, k, v, length) => attention(q, k, v, { length, causal: true }),
  crossEntropy: (logits, target) => crossEntropy(logits, target),
  "crossEntropy sum": (logits, target) => crossEntropy(logits, target, { reduction: "sum" }),
  "crossEntropy none": (logits, target) => crossEntropy(logits, target, { reduction: "none" }),

  "grad of layerNorm": gradientOf((x, weight) => layerNorm(x, { weight })),
  "grad of rmsNorm": gradientOf((x, weight) => rmsNorm(x, { weight })),
  "grad of rope": gradientOf((x, positions) => rope(x, positions).square()),
  "grad of crossEntropy": gradientOf((logits, target) => crossEntropy(logits, target)),
};
