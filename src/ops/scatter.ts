// PyTorch's indexing along any axis: `index_select`, `scatter`, and slices at a run-time offset. Each views its operand
// as a table of rows for the primitives in indexing.ts, which check the indices.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount, isQuantized } from "../dtypes/layout.js";
import { denseLayout, denseStrides, formatShape, isDense, reshapeStrides, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { cast, type Operand, plainDType } from "./cast.js";
import { checkAxis, checkIndices } from "./checks.js";
import { add, ge, logicalAnd, lt, mul, where } from "./elementwise.js";
import { addRows, asIndices, boundsChecked, cropped, rowsAlong, setRows, takeRows } from "./indexing.js";
import { constant, iota } from "./leaves.js";
import { indicesAlong, sliceScatter } from "./rearrange.js";
import { asStrided, asStridedScatter, slice } from "./strided.js";
import { expand, full, moveAxis, reshape, withGradient } from "./views.js";

/** `[...batch, rows, width]`: the axes after `axis` are merged into the width. */
function tableShape(shape: Shape, axis: number): Shape {
  return [...shape.slice(0, axis + 1), elementCount(shape.slice(axis + 1))];
}

/** The slices at these indices of one axis. Its cost is that of the result, whatever the strides of `x`. */
export function indexSelect(x: Node, along: number, indices: Node): Node {
  const axis = checkAxis(along, x.shape);
  if (indices.rank > 1) refuse("SHAPE", `the indices must be a vector, not shape ${formatShape(indices.shape)}`);
  const list = reshape(indices, [indices.size]);
  const shape = tableShape(x.shape, axis);
  const picked =
    reshapeStrides(x, shape) === undefined
      ? moveAxis(takeRows(moveAxis(x, axis, -2), list), -2, axis)
      : reshape(takeRows(reshape(x, shape), list), x.shape.with(axis, list.size));
  return cast(picked, plainDType(x));
}

// Slices at a run-time offset

/** Copying this many rows, each shorter than this, one by one takes longer than the extra steps of `consecutiveRows`. */
const [MANY_ROWS, SHORT_ROW] = [64, 32];

/** A start that is known while building, counted from the beginning of the axis. */
function checkStart(start: number, length: number, shape: Shape, axis: number): number {
  const first = checkInteger("start", start) < 0 ? start + shape[axis] : start;
  if (first >= 0 && first + length <= shape[axis]) return first;
  const range = `a slice of length ${length} from ${start} is out of range`;
  refuse("INDEX", `${range} for axis ${axis} of shape ${formatShape(shape)}`);
}

/** A start that is data, counted from the beginning of the axis. */
function firstIndex(start: Node, extent: number): Node {
  if (start.size !== 1) refuse("SHAPE", `start must have one element, not shape ${formatShape(start.shape)}`);
  const given = reshape(asIndices("start", start), [1]);
  // A start before the beginning stays as it is, for the error to show.
  return where(logicalAnd(lt(given, 0), ge(given, -extent)), add(given, extent), given);
}

const indicesFrom = (first: Node, length: number): Node => add(first, indicesAlong([length], 0));

/** `length` elements of an axis. A negative start counts from the end. */
export function narrow(x: Node, along: number, start: Operand, length: number): Node {
  const axis = checkAxis(along, x.shape);
  checkInteger("length", length, 0, x.shape[axis]);
  if (typeof start === "number") {
    const first = checkStart(start, length, x.shape, axis);
    return slice(x, axis, first, first + length);
  }
  const first = firstIndex(start, x.shape[axis]);
  const shape = tableShape(x.shape, axis);
  const hasManyShortRows = length >= MANY_ROWS && shape[axis + 1] < SHORT_ROW && isDense(x) && !isQuantized(x.dtype);
  if (!hasManyShortRows || x.size === 0) return indexSelect(x, axis, indicesFrom(first, length));
  return cast(reshape(consecutiveRows(reshape(x, shape), first, length), x.shape.with(axis, length)), x.dtype);
}

/** Gathers `count` consecutive rows of a dense table as one long row, from a view that has every such window. */
function consecutiveRows(table: Node, first: Node, count: number): Node {
  const [rows, width] = table.shape.slice(-2);
  const shape = [...table.shape.slice(0, -2), rows - count + 1, count * width];
  const windows = asStrided(table, { shape, strides: denseStrides(table.shape), offset: 0 });
  // Both ends are checked against the table, so that an error gives the size of the axis and not of the view.
  const ends = boundsChecked(add(first, mul(iota(2), count - 1)), rows);
  const picked = reshape(takeRows(windows, slice(ends, 0, 0, 1)), table.shape.with(-2, count));
  return withGradient(picked, [table], (g) => [addRows(full(table.shape, 0, g.dtype), indicesFrom(first, count), g)]);
}

/** `x` with what `narrow` gives replaced by `values`. */
export function narrowScatter(x: Node, values: Node, along: number, start: Operand, given?: number): Node {
  const axis = checkAxis(along, x.shape);
  const length = checkInteger("length", given ?? values.shape.at(axis - x.rank) ?? 1, 0, x.shape[axis]);
  if (typeof start === "number") {
    const first = checkStart(start, length, x.shape, axis);
    return sliceScatter(x, values, axis, first, first + length);
  }
  const source = expand(values, x.shape.with(axis, length));
  // A row of a quantised table must be whole blocks.
  const base = axis === x.rank - 1 ? cast(x, plainDType(x)) : x;
  const [table, rows] = [base, source].map((each) => reshape(each, tableShape(each.shape, axis)));
  const written = reshape(setRows(table, indicesFrom(firstIndex(start, x.shape[axis]), length), rows), x.shape);
  // No index repeats, so the VJP need not find which write won. It reads `g` first, and can then clear it in place.
  return withGradient(written, [source, x], (g) => [
    narrow(g, axis, start, length),
    narrowScatter(g, constant(0, g.dtype), axis, start, length),
  ]);
}

// Scattering elements

function checkScatterShapes(x: Node, axis: number, indices: Node, values: Operand): void {
  const given = `indices of shape ${formatShape(indices.shape)} do not fit`;
  if (indices.rank !== x.rank || indices.shape.some((extent, i) => i !== axis && extent > x.shape[i])) {
    const rule = `they need as many axes, and may be larger only on axis ${axis}`;
    refuse("SHAPE", `${given} an input of shape ${formatShape(x.shape)}: ${rule}`);
  }
  if (typeof values === "number") return;
  if (values.rank !== x.rank || indices.shape.some((extent, i) => extent > values.shape[i])) {
    refuse("SHAPE", `${given} values of shape ${formatShape(values.shape)}: they need as many axes, and none larger`);
  }
}

function scatterWith(update: typeof setRows, input: Node, along: number, indices: Node, values: Operand): Node {
  const axis = checkAxis(along, input.shape);
  const x = cast(input, plainDType(input));
  checkIndices("the indices", indices);
  checkScatterShapes(x, axis, indices, values);
  if (indices.size === 0) return x;
  // The result is empty, so no step would run to check the indices.
  if (x.size === 0) refuse("INDEX", `every index is out of range for axis ${axis} of shape ${formatShape(x.shape)}`);
  const source =
    typeof values === "number" ? expand(constant(values, x.dtype), indices.shape) : cropped(values, indices.shape);
  const part = cropped(x, indices.shape.with(axis, x.shape[axis]));
  const { list, asRows, fromRows } = rowsAlong(axis, indices);
  const updated = fromRows(update(asRows(part), list, asRows(source)));
  return part === x ? updated : asStridedScatter(x, updated, { ...denseLayout(x.shape), shape: part.shape });
}

/** The inverse of `gather`. Where an index repeats, its last value wins. */
export function scatter(x: Node, axis: number, indices: Node, values: Operand): Node {
  return scatterWith(setRows, x, axis, indices, values);
}

/** As `scatter`, but adds the values. For bools, that is a logical or. */
export function scatterAdd(x: Node, axis: number, indices: Node, values: Operand): Node {
  if (x.dtype !== "bool") return scatterWith(addRows, x, axis, indices, values);
  const flags = typeof values === "number" ? Number(values !== 0) : cast(values, "bool");
  return cast(scatterWith(addRows, cast(x, "i32"), axis, indices, flags), "bool");
}
