// Compositions for the ggml ops that have no counterpart in the public API: parts of Mamba, DeepSeek, SAM and diffusion
// models, and optimiser steps. Only compat uses them, and it has checked the shapes.
import type { Node } from "../graph/node.js";
import { relu } from "./activations.js";
import { cast } from "./cast.js";
import { add, cos, div, mul, sin, sqrt, square, sub } from "./elementwise.js";
import { table } from "./leaves.js";
import { dot } from "./matmul.js";
import { concat, padConstant } from "./rearrange.js";
import { sum } from "./reduce.js";
import { softmax } from "./softmax.js";
import { asStrided, slice } from "./strided.js";
import { full, reshape, transpose, unsqueeze } from "./views.js";

/** An unrolled sum. With few terms it fuses into one kernel, where a reduction or a matmul would not. */
function sumOfTerms(count: number, zero: Node, term: (index: number) => Node): Node {
  return Array.from({ length: count }, (_, index) => term(index)).reduce(add, zero);
}

/** Mamba's depthwise convolution of `[..., channels, length]` by a weight `[channels, taps]`. */
export function shortConvolution(x: Node, weight: Node): Node {
  const taps = weight.shape[weight.rank - 1];
  const length = x.shape[x.rank - 1] - taps + 1;
  return sumOfTerms(taps, full(x.shape.with(-1, length), 0), (tap) =>
    mul(cast(slice(x, -1, tap, tap + length), "f32"), slice(weight, -1, tap, tap + 1)),
  );
}

/**
 * DeepSeek's lightning indexer. Queries `[..., tokens, heads, size]`, keys `[..., 1, keys, size]` and weights `[...,
 * tokens, heads]` give a score for each token and key.
 */
export function indexerScores(queries: Node, keys: Node, weights: Node): Node {
  // Dequantising the keys keeps the queries from being quantised, which would reorder close scores.
  return sum(mul(relu(dot(queries, cast(keys, "f32"))), unsqueeze(weights, -1)), -2);
}

/** Nearly doubly stochastic matrices, by Sinkhorn-Knopp iteration from a softmax of each row. */
export function sinkhorn(logits: Node, eps: number, iterations: number): Node {
  const normalized = (x: Node, axis: number): Node => div(x, add(sum(x, axis, true), eps));
  let matrices = normalized(add(softmax(logits, -1), eps), -2);
  for (let done = 1; done < iterations; done++) matrices = normalized(normalized(matrices, -1), -2);
  return matrices;
}

/** Hyper-connections: `start + weights @ streams`, for weights `[..., to, from]` and streams `[..., from, size]`. */
export function mixStreams(streams: Node, weights: Node, start: Node): Node {
  return sumOfTerms(streams.shape[streams.rank - 2], start, (from) =>
    mul(cast(slice(streams, -2, from, from + 1), "f32"), slice(weights, -1, from, from + 1)),
  );
}

/** `[batch, height, width, channels]` as `[batch * windows, side, side, channels]`, with zeros past the edges. */
export function partitionWindows(x: Node, side: number): Node {
  const [batch, height, width, channels] = x.shape;
  const [rows, columns] = [Math.ceil(height / side), Math.ceil(width / side)];
  const padded = padConstant(x, [
    [0, rows * side - height],
    [0, columns * side - width],
    [0, 0],
  ]);
  const grid = transpose(reshape(padded, [batch, rows, side, columns, side, channels]), 2, 3);
  return reshape(grid, [batch * rows * columns, side, side, channels]);
}

/** Undoes `partitionWindows`. */
export function mergeWindows(windows: Node, height: number, width: number): Node {
  const [count, side, , channels] = windows.shape;
  const [rows, columns] = [Math.ceil(height / side), Math.ceil(width / side)];
  const batch = count / (rows * columns);
  const grid = transpose(reshape(windows, [batch, rows, columns, side, side, channels]), 2, 3);
  return slice(slice(reshape(grid, [batch, rows * side, columns * side, channels]), 1, 0, height), 2, 0, width);
}

/** Expands a row for each distance, `[2 * size - 1, width]`, to one for each query and key: `[size, size, width]`. */
export function relativePositions(rows: Node, size: number): Node {
  const width = rows.shape[rows.rank - 1];
  return asStrided(rows, { shape: [size, size, width], strides: [width, -width, 1], offset: (size - 1) * width });
}

/** Decomposed relative positions: adds a bias for each key's row and column to scores `[...queries, side * side]`. */
export function addRelativePositions(scores: Node, byRow: Node, byColumn: Node): Node {
  const grid = reshape(scores, [...byRow.shape, byColumn.shape[byColumn.rank - 1]]);
  return reshape(add(add(grid, unsqueeze(byRow, -1)), unsqueeze(byColumn, -2)), scores.shape);
}

/** The sinusoidal embedding of each timestep: cosines, then sines. An odd width ends with a zero. */
export function timestepEmbedding(timesteps: Node, width: number, maxPeriod: number): Node {
  const half = Math.floor(width / 2);
  const frequencies = table(`timestep ${maxPeriod}`, "f32", [half], (index) => maxPeriod ** (-index / half));
  const angles = mul(unsqueeze(timesteps, -1), frequencies);
  return padConstant(concat([cos(angles), sin(angles)], -1), [[0, width % 2]]);
}

/** A descent step with decoupled weight decay. Hyperparameters are data, so one graph serves every step. */
export function sgdUpdate(parameter: Node, direction: Node, rate: Node, decay: Node): Node {
  return sub(mul(parameter, sub(1, mul(rate, decay))), mul(rate, direction));
}

export interface AdamMoment {
  readonly value: Node;
  readonly beta: Node;
  /** The bias correction, as a factor. */
  readonly correction: Node;
}

/** Adam's new moments, and the update direction that they give. */
export function adamUpdate(
  gradient: Node,
  first: AdamMoment,
  second: AdamMoment,
  eps: Node,
): Record<"mean" | "meanSquare" | "direction", Node> {
  const movingAverage = ({ value, beta }: AdamMoment, latest: Node): Node =>
    add(mul(value, beta), mul(latest, sub(1, beta)));
  const [mean, meanSquare] = [movingAverage(first, gradient), movingAverage(second, square(gradient))];
  const direction = div(mul(mean, first.correction), add(sqrt(mul(meanSquare, second.correction)), eps));
  return { mean, meanSquare, direction };
}
