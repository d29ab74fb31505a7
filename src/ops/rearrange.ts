// Ops that copy elements to new positions: concatenating, splitting, tiling, rolling and padding, and taking triangles
// and diagonals. All are compositions of views and strided writes.
import { checkChoice, checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { show } from "../base/values.js";
import { type DType, isQuantized } from "../dtypes/layout.js";
import { denseLayout, formatShape, type Layout, padShape, type Shape, sameShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { cast, plainDType, promote } from "./cast.js";
import { type Axes, checkAxis, checkRank } from "./checks.js";
import { add, ge, le, mul, where } from "./elementwise.js";
import { empty, iota } from "./leaves.js";
import { asStrided, asStridedScatter, select, slice, sliceRange } from "./strided.js";
import { expand, flatten, flip, full, reshape, sliceLayout, unsqueeze, withGradient } from "./views.js";

/** The result has the promoted dtype of the parts, unless one is given. */
export function concat(parts: readonly Node[], along: number, dtype?: DType): Node {
  if (parts.length === 0) refuse("ARGUMENT", "needs at least one tensor");
  const [first] = parts;
  const axis = checkAxis(along, first.shape);
  const mismatched = parts.find(
    (part) => part.rank !== first.rank || !sameShape(part.shape.with(axis, 0), first.shape.with(axis, 0)),
  );
  if (mismatched !== undefined) {
    refuse(
      "SHAPE",
      `shapes ${formatShape(first.shape)} and ${formatShape(mismatched.shape)} may differ only on axis ${along}`,
    );
  }
  const extent = parts.reduce((total, part) => total + part.shape[axis], 0);
  const shape = first.shape.with(axis, extent);
  const sameDType = !isQuantized(first.dtype) && parts.every((part) => part.dtype === first.dtype);
  let result = empty(dtype ?? (sameDType ? first.dtype : promote(parts)), shape);
  const starts = [0];
  for (const [i, part] of parts.entries()) {
    const [start, length] = [starts[i], part.shape[axis]];
    result = asStridedScatter(result, part, sliceLayout(denseLayout(shape), { axis, start, length, step: 1 }));
    starts.push(start + length);
  }
  // The writes' own VJPs would clear each part of the gradient, for a base that needs none.
  return withGradient(result, parts, (g) => parts.map((_, i) => slice(g, axis, starts[i], starts[i + 1])));
}

export function stack(parts: readonly Node[], axis: number): Node {
  const mismatched = parts.find((part) => !sameShape(part.shape, parts[0].shape));
  if (mismatched !== undefined)
    refuse("SHAPE", `shapes ${formatShape(parts[0].shape)} and ${formatShape(mismatched.shape)} must be equal`);
  const unsqueezed = parts.map((part) => unsqueeze(part, axis));
  return concat(unsqueezed, axis);
}

/** Views of the given sizes. Given one size, all have it but the last, which may be shorter. */
export function split(x: Node, sizes: number | readonly number[], along: number): Node[] {
  const axis = checkAxis(along, x.shape);
  const extent = x.shape[axis];
  if (typeof sizes === "number") {
    const count = Math.max(1, Math.ceil(extent / checkInteger("the size", sizes, 1)));
    return Array.from({ length: count }, (_, i) => slice(x, axis, i * sizes, (i + 1) * sizes));
  }
  if (!Array.isArray(sizes) || sizes.reduce((total, size) => total + checkInteger("a size", size, 0), 0) !== extent) {
    refuse("SHAPE", `sizes ${show(sizes)} do not add up to axis ${along} of shape ${formatShape(x.shape)}`);
  }
  let end = 0;
  return sizes.map((size) => {
    end += size;
    return slice(x, axis, end - size, end);
  });
}

/** A view of each index of an axis, with that axis removed. */
export function unbind(x: Node, axis: number): Node[] {
  return Array.from({ length: x.shape[checkAxis(axis, x.shape)] }, (_, index) => select(x, axis, index));
}

/** `x` with one slice replaced by `values`. */
export function sliceScatter(x: Node, values: Node, axis: number, start?: number, end?: number, step?: number): Node {
  const range = sliceRange(x.shape, axis, start, end, step);
  return asStridedScatter(x, values, sliceLayout(denseLayout(x.shape), range));
}

export type Padding = readonly (readonly [before: number, after: number])[];

/** Pads the last `padding.length` axes with a constant. */
export function padConstant(x: Node, padding: Padding, value = 0): Node {
  if (padding.every(([before, after]) => before === 0 && after === 0)) return x;
  const sides = x.shape.map((_, axis) => padding[axis - x.rank + padding.length] ?? [0, 0]);
  const { shape, strides } = denseLayout(sides.map(([before, after], axis) => before + x.shape[axis] + after));
  const offset = sides.reduce((total, [before], axis) => total + before * strides[axis], 0);
  return asStridedScatter(full(shape, value, plainDType(x)), x, { shape: x.shape, strides, offset });
}

/** Splits each axis of a tiled tensor in two: `[counts[0], tile[0], counts[1], tile[1], ...]`. */
export function interleaveAxes(counts: Shape, tile: Shape): Shape {
  return tile.flatMap((extent, axis) => [counts[axis], extent]);
}

/** Tiles `x`. Extra counts add leading axes. */
export function repeat(x: Node, counts: readonly number[]): Node {
  if (!Array.isArray(counts) || counts.length < x.rank) {
    refuse("SHAPE", `needs a count for each axis of shape ${formatShape(x.shape)}, not ${show(counts)}`);
  }
  const tile = padShape(x.shape, counts.length);
  const shape = tile.map((extent, axis) => extent * checkInteger("a count", counts[axis], 0));
  const single = reshape(x, interleaveAxes(padShape([], tile.length), tile));
  return reshape(expand(single, interleaveAxes(counts, tile)), shape);
}

function repeatAlong(x: Node, axis: number, count: number): Node {
  return repeat(x, padShape([], x.rank).with(axis, count));
}

/** `length` elements of an axis from `start`, where indices wrap around. */
function circularSlice(x: Node, axis: number, start: number, length: number): Node {
  const extent = x.shape[axis];
  if (length === 0) return slice(x, axis, 0, 0);
  if (extent === 0) refuse("SHAPE", `cannot wrap around axis ${axis} of shape ${formatShape(x.shape)}, which is empty`);
  const first = ((start % extent) + extent) % extent;
  const head = slice(x, axis, first, first + length);
  const rest = length - head.shape[axis];
  if (rest === 0) return head;
  return concat([head, repeatAlong(x, axis, Math.floor(rest / extent)), slice(x, axis, 0, rest % extent)], axis);
}

/** Without axes, the flattened tensor is rolled. */
export function roll(x: Node, shifts: number | readonly number[], axes: Axes | undefined): Node {
  if (axes === undefined) return reshape(roll(flatten(x), shifts, 0), x.shape);
  const [amounts, list] = [[shifts].flat(), [axes].flat()];
  if (amounts.length !== list.length) {
    refuse("ARGUMENT", `needs one axis for each shift, but has ${amounts.length} shifts for ${list.length} axes`);
  }
  return list.reduce((rolled: Node, along, i) => {
    const axis = checkAxis(along, x.shape);
    return circularSlice(rolled, axis, -checkInteger("a shift", amounts[i]), x.shape[axis]);
  }, x);
}

/** Pads one axis, for each mode but `constant`. */
const PAD_AXIS = {
  circular: (x, axis, before, after) => circularSlice(x, axis, -before, before + x.shape[axis] + after),
  reflect(x, axis, before, after) {
    if (Math.max(before, after) >= x.shape[axis]) {
      const sizes = `${before} and ${after} on axis ${axis} of shape ${formatShape(x.shape)}`;
      refuse("SHAPE", `reflected padding must be shorter than its axis, but is ${sizes}`);
    }
    return concat([flip(slice(x, axis, 1, before + 1), axis), x, slice(flip(x, axis), axis, 1, after + 1)], axis);
  },
  replicate(x, axis, before, after) {
    if (x.shape[axis] === 0) refuse("SHAPE", `axis ${axis} of shape ${formatShape(x.shape)} has no edge to replicate`);
    const [first, last] = [slice(x, axis, 0, 1), slice(x, axis, -1)];
    return concat([repeatAlong(first, axis, before), x, repeatAlong(last, axis, after)], axis);
  },
} satisfies Record<string, (x: Node, axis: number, before: number, after: number) => Node>;

export const PAD_MODES = ["constant", "reflect", "replicate", "circular"] as const;
export type PadMode = (typeof PAD_MODES)[number];

function crop(x: Node, [before, after]: readonly number[], axis: number): Node {
  const [start, end] = [Math.max(0, -before), x.shape[axis] + Math.min(0, after)];
  if (start > end)
    refuse("SHAPE", `padding of ${before} and ${after} crops more than the ${x.shape[axis]} elements there are`);
  return slice(x, axis, start, end);
}

/** The amounts are in PyTorch's order: before and after the last axis, then the one before. Negative ones crop. */
export function pad(x: Node, amounts: readonly number[], mode: PadMode, value?: number): Node {
  checkChoice("mode", mode, PAD_MODES);
  if (value !== undefined && (typeof value !== "number" || mode !== "constant")) {
    refuse(
      "ARGUMENT",
      `the value must be a number, and is only for constant padding, but is ${String(value)} for ${mode}`,
    );
  }
  if (!Array.isArray(amounts) || amounts.length % 2 !== 0 || amounts.length > 2 * x.rank) {
    const wanted = `two amounts for each padded axis of shape ${formatShape(x.shape)}, the last axis first`;
    refuse("ARGUMENT", `needs ${wanted}, not ${show(amounts)}`);
  }
  for (const amount of amounts) checkInteger(`${mode} padding`, amount, mode === "constant" ? undefined : 0);
  const sides = x.shape.map((_, axis) => 2 * (x.rank - 1 - axis)).map((at) => [amounts[at] ?? 0, amounts[at + 1] ?? 0]);
  if (mode === "constant") {
    const grown = sides.map(([before, after]) => [Math.max(0, before), Math.max(0, after)] as const);
    return padConstant(sides.reduce(crop, x), grown, value);
  }
  return sides.reduce(
    (padded, [before, after], axis) =>
      before === 0 && after === 0 ? padded : PAD_AXIS[mode](padded, axis, before, after),
    x,
  );
}

/** A table is filled at each trace and uploaded at each run, so a longer range is the outer sum of two short ones. */
const MAX_TABLE_LENGTH = 1024;

function range(length: number): Node {
  if (length <= MAX_TABLE_LENGTH) return iota(length);
  const starts = mul(range(Math.ceil(length / MAX_TABLE_LENGTH)), MAX_TABLE_LENGTH);
  return slice(flatten(add(unsqueeze(starts, -1), iota(MAX_TABLE_LENGTH))), 0, 0, length);
}

/** Each element's index along a normalised axis, in a shape that broadcasts to `shape`. */
export function indicesAlong(shape: Shape, axis: number): Node {
  if (shape[axis] > 2 ** 31) refuse("SHAPE", `axis ${axis} of shape ${formatShape(shape)} is too long for i32 indices`);
  return reshape(range(shape[axis]), shape.slice(axis).fill(1, 1));
}

function triangleMask(keeps: typeof le): (x: Node, diagonal: number, fill?: number) => Node {
  return (x, diagonal, fill = 0) => {
    checkRank("the input", x, 2);
    const [rows, columns] = x.shape.slice(-2);
    const shift = Math.min(Math.max(checkInteger("the diagonal", diagonal), -rows), columns);
    const kept = keeps(indicesAlong(x.shape, x.rank - 1), add(indicesAlong(x.shape, x.rank - 2), shift));
    return cast(where(kept, x, fill), plainDType(x));
  };
}

/** Keeps the lower triangle of each matrix, up to a diagonal. Diagonal 0 is the main one, and 1 is just above it. */
export const tril = triangleMask(le);
export const triu = triangleMask(ge);

function diagonalLayout(shape: Shape, diagonal: number): Layout {
  const [rows, columns] = shape.slice(-2);
  const [row, column] = [Math.max(0, -diagonal), Math.max(0, diagonal)];
  return {
    shape: [...shape.slice(0, -2), Math.max(0, Math.min(rows - row, columns - column))],
    strides: [...denseLayout(shape).strides.slice(0, -2), columns + 1],
    offset: row * columns + column,
  };
}

/** PyTorch's `diag_embed`: a square matrix for each row of `x`, with that row on a diagonal and zeros elsewhere. */
export function diagonalMatrices(x: Node, diagonal = 0): Node {
  const size = x.shape[x.rank - 1] + Math.abs(diagonal);
  const shape = [...x.shape.slice(0, -1), size, size];
  return asStridedScatter(full(shape, 0, plainDType(x)), x, diagonalLayout(shape, diagonal));
}

/** A matrix from a vector, or a vector from a matrix. */
export function diag(x: Node, diagonal: number): Node {
  checkInteger("the diagonal", diagonal);
  if (x.rank === 1) return diagonalMatrices(x, diagonal);
  if (x.rank !== 2) refuse("SHAPE", `needs a vector or a matrix, not shape ${formatShape(x.shape)}`);
  return asStrided(x, diagonalLayout(x.shape, diagonal));
}
