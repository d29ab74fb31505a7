// The loss of one sequence under an adapter. There is no KV cache: the sequence attends to itself.
import { crossEntropy, type Feed, type Tensor } from "../../index.js";
import { chunkFor } from "../forward.js";
import type { LanguageModel } from "../model.js";
import type { LowRanks } from "../weights/linear.js";
import type { Sequence } from "./sequences.js";

/** Each is `[tokens]`. */
export interface Batch {
  readonly tokens: Tensor;
  readonly positions: Tensor;
  readonly targets: Tensor;
  /** What each target's loss counts for: nothing for a prompt or padding. */
  readonly weights: Tensor;
}

export function lossOf({ parts }: LanguageModel, adapter: LowRanks, batch: Batch): Tensor {
  const { tokens, positions, targets, weights } = batch;
  const chunk = chunkFor(parts.network, { tokens, positions, needed: (_, x) => x }, (_, keys, values) => ({
    keys,
    values,
  }));
  const logits = parts.linearLayers.adapted(adapter, () => parts.network.logits(chunk));
  return crossEntropy(logits, targets, { reduction: "none" }).mul(weights).sum();
}

/** The weight for a learnt token that makes the mean of these sequences' losses the mean over their learnt tokens. */
export function tokenWeight(sequences: readonly Sequence[]): number {
  return sequences.length / sequences.reduce((count, { isLearnt }) => count + isLearnt.filter(Boolean).length, 0);
}

export function batchOf({ tokens, isLearnt }: Sequence, weight: number, contextLength: number): Feed<Batch> {
  const length = Math.min(paddedLength(tokens.length - 1), contextLength);
  return {
    tokens: Int32Array.from({ length }, (_, i) => tokens[i] ?? 0),
    positions: Int32Array.from({ length }, (_, i) => i),
    targets: Int32Array.from({ length }, (_, i) => tokens[i + 1] ?? 0),
    weights: Float32Array.from({ length }, (_, i) => (isLearnt[i + 1] ? weight : 0)),
  };
}

/** Each length is planned once, so there are few: 16, 32, 48, 64, 96, 128, 192 and so on. */
function paddedLength(length: number): number {
  const step = Math.max(16, 2 ** (Math.ceil(Math.log2(length)) - 2));
  return Math.ceil(length / step) * step;
}
