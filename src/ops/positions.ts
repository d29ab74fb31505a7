// Ops that treat each element according to where it lies.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { denseLayout, formatShape, type Layout, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { add, mul } from "./arithmetic.js";
import { cast, plainDType } from "./cast.js";
import { checkRank } from "./checks.js";
import { ge, le, where } from "./compare.js";
import { iota } from "./leaves.js";
import { flatten, full, reshape, slice, unsqueeze } from "./views.js";
import { readWindow, writeWindow } from "./windows.js";

/** A table is filled whenever a graph is built, and uploaded at each run, so longer counts are computed from two. */
const LONGEST_TABLE = 1024;

function count(length: number): Node {
  if (length <= LONGEST_TABLE) return iota(length);
  const starts = mul(count(Math.ceil(length / LONGEST_TABLE)), LONGEST_TABLE);
  return slice(flatten(add(unsqueeze(starts, -1), iota(LONGEST_TABLE))), 0, 0, length);
}

/** Each element's index along an axis counted from the front, in a form that broadcasts to `shape`. */
export function positions(shape: Shape, axis: number): Node {
  if (shape[axis] > 2 ** 31) refuse("SHAPE", `axis ${axis} of shape ${formatShape(shape)} is too long for i32 indices`);
  return reshape(count(shape[axis]), shape.slice(axis).fill(1, 1));
}

function triangle(keeps: typeof le): (x: Node, diagonal: number, fill?: number) => Node {
  return (x, diagonal, fill = 0) => {
    checkRank("the input", x, 2);
    const [rows, columns] = x.shape.slice(-2);
    const shift = Math.min(Math.max(checkInteger("the diagonal", diagonal), -rows), columns);
    const kept = keeps(positions(x.shape, x.rank - 1), add(positions(x.shape, x.rank - 2), shift));
    return cast(where(kept, x, fill), plainDType(x));
  };
}

/** Keeps a diagonal of each matrix and what lies below it. Diagonal 0 is the main one, and 1 is just above that. */
export const tril = triangle(le);
export const triu = triangle(ge);

function diagonalWindow(shape: Shape, diagonal: number): Layout {
  const [rows, columns] = shape.slice(-2);
  const [row, column] = [Math.max(0, -diagonal), Math.max(0, diagonal)];
  return {
    shape: [...shape.slice(0, -2), Math.max(0, Math.min(rows - row, columns - column))],
    strides: [...denseLayout(shape).strides.slice(0, -2), columns + 1],
    offset: row * columns + column,
  };
}

/** A square matrix for each row of `x`, with that row on a diagonal and zeros elsewhere. */
export function diagonalMatrices(x: Node, diagonal = 0): Node {
  const size = x.shape[x.rank - 1] + Math.abs(diagonal);
  const shape = [...x.shape.slice(0, -1), size, size];
  return writeWindow(full(shape, 0, plainDType(x)), x, diagonalWindow(shape, diagonal));
}

/** A matrix from a vector, or a vector from a matrix. */
export function diag(x: Node, diagonal: number): Node {
  checkInteger("the diagonal", diagonal);
  if (x.rank === 1) return diagonalMatrices(x, diagonal);
  if (x.rank !== 2) refuse("SHAPE", `needs a vector or a matrix, not shape ${formatShape(x.shape)}`);
  return readWindow(x, diagonalWindow(x.shape, diagonal));
}
