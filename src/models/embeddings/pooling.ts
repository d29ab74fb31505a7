import { arange, type Tensor, where } from "../../index.js";

export const POOLINGS = ["mean", "cls", "max", "last"] as const;

/** How a text's tokens become one vector: their mean, the first, each dimension's largest, or the last. */
export type Pooling = (typeof POOLINGS)[number];

/** `[texts, tokens, width]` gives `[texts, width]`. Padding takes no part. */
export function pool(hidden: Tensor, lengths: Tensor, pooling: Pooling): Tensor {
  if (pooling === "cls") return hidden.select(1, 0);
  const places = arange(hidden.shape[1]).reshape([-1, 1]);
  const ends = lengths.reshape([-1, 1, 1]);
  if (pooling === "last") return where(places.eq(ends.sub(1)), hidden, 0).sum(1);
  if (pooling === "max") return where(places.lt(ends), hidden, Number.NEGATIVE_INFINITY).max(1);
  return where(places.lt(ends), hidden, 0).sum(1).div(lengths.unsqueeze(1));
}
