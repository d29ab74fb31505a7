// Pieces of vision transformers and diffusion models. Callers have checked the shapes.
import type { Node } from "../graph/node.js";
import { add, mul } from "./arithmetic.js";
import { concat, padConstant } from "./assemble.js";
import { table } from "./leaves.js";
import { cos, sin } from "./math.js";
import { reshape, slice, transpose, unsqueeze } from "./views.js";
import { readWindow } from "./windows.js";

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

/** From a row for each distance, `[2 * size - 1, width]`, the row for each query and key: `[size, size, width]`. */
export function relativePositions(rows: Node, size: number): Node {
  const width = rows.shape[rows.rank - 1];
  return readWindow(rows, { shape: [size, size, width], strides: [width, -width, 1], offset: (size - 1) * width });
}

/** Adds to `[...queries, side * side]` scores one term for each key's row, and one for its column. */
export function addRelativePositions(scores: Node, byRow: Node, byColumn: Node): Node {
  const grid = reshape(scores, [...byRow.shape, byColumn.shape[byColumn.rank - 1]]);
  return reshape(add(add(grid, unsqueeze(byRow, -1)), unsqueeze(byColumn, -2)), scores.shape);
}

/** Cosines and then sines of each timestep, at falling frequencies. An odd width ends with a zero. */
export function timestepEmbedding(timesteps: Node, width: number, maxPeriod: number): Node {
  const half = Math.floor(width / 2);
  const frequencies = table(`timestep ${maxPeriod}`, "f32", [half], (index) => maxPeriod ** (-index / half));
  const angles = mul(unsqueeze(timesteps, -1), frequencies);
  return padConstant(concat([cos(angles), sin(angles)], -1), [[0, width % 2]]);
}
