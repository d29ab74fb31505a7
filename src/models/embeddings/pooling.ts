import { arange, type Tensor, where } from "../../index.js";

export const POOLINGS = ["mean", "cls", "max", "last"] as const;

/** How a text's tokens become one vector: their mean, the first, each dimension's largest, or the last. */
export type Pooling = (typeof POOLINGS)[number];

/** `[texts, tokens, width]` gives `[texts, width]`. Padding takes no part, and nor do the first `skipped` tokens. */
export function pool(hidden: Tensor, lengths: Tensor, pooling: Pooling, skipped: number): Tensor {
  const places = arange(hidden.shape[1]).reshape([-1, 1]);
  const ends = lengths.reshape([-1, 1, 1]);
  if (pooling === "last") return where(places.eq(ends.sub(1)), hidden, 0).sum(1);
  if (pooling === "cls" && skipped === 0) return hidden.select(1, 0);
  // A text that merges with its prefix into fewer tokens still has its last one.
  const starts = ends.sub(1).minimum(skipped);
  if (pooling === "cls") return where(places.eq(starts), hidden, 0).sum(1);
  const kept = (other: number): Tensor =>
    where(places.lt(ends), skipped === 0 ? hidden : where(places.lt(starts), other, hidden), other);
  if (pooling === "max") return kept(Number.NEGATIVE_INFINITY).max(1);
  return kept(0).sum(1).div(ends.sub(starts).squeeze(1));
}
