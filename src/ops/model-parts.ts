// Pieces of particular models that ggml has ops for. Their callers have checked the shapes.
import type { Node } from "../graph/node.js";
import { relu } from "./activations.js";
import { add, div, mul } from "./arithmetic.js";
import { cast } from "./cast.js";
import { dot } from "./matmul.js";
import { sum } from "./reduce.js";
import { softmax } from "./softmax.js";
import { full, slice, unsqueeze } from "./views.js";

/** The sum of `count` terms. With few of them, it fuses into one pass where a reduction or a product would not. */
function sumOfTerms(count: number, zero: Node, term: (index: number) => Node): Node {
  return Array.from({ length: count }, (_, index) => term(index)).reduce(add, zero);
}

/** Mamba's convolution: each channel of `[..., channels, length]` under its own few taps, of `[channels, taps]`. */
export function shortConvolution(x: Node, weight: Node): Node {
  const taps = weight.shape[weight.rank - 1];
  const length = x.shape[x.rank - 1] - taps + 1;
  return sumOfTerms(taps, full(x.shape.with(-1, length), 0), (tap) =>
    mul(cast(slice(x, -1, tap, tap + length), "f32"), slice(weight, -1, tap, tap + 1)),
  );
}

/** Queries `[..., tokens, heads, size]`, keys `[..., 1, keys, size]` and weights `[..., tokens, heads]` give a score for each token and key. */
export function indexerScores(queries: Node, keys: Node, weights: Node): Node {
  // Decoding the keys keeps the queries from being quantised, which would reorder close scores.
  return sum(mul(relu(dot(queries, cast(keys, "f32"))), unsqueeze(weights, -1)), -2);
}

/** Matrices whose rows and columns each sum to about 1, by Sinkhorn's iteration from a softmax of each row. */
export function sinkhorn(logits: Node, eps: number, iterations: number): Node {
  const normalized = (x: Node, axis: number): Node => div(x, add(sum(x, axis, true), eps));
  let matrices = normalized(add(softmax(logits, -1), eps), -2);
  for (let done = 1; done < iterations; done++) matrices = normalized(normalized(matrices, -1), -2);
  return matrices;
}

/** `start` `[..., to, size]`, plus streams `[..., from, size]` in the shares `[..., to, from]`. */
export function mixStreams(streams: Node, shares: Node, start: Node): Node {
  return sumOfTerms(streams.shape[streams.rank - 2], start, (from) =>
    mul(cast(slice(streams, -2, from, from + 1), "f32"), slice(shares, -1, from, from + 1)),
  );
}
