// Gather and scatter, at indices that are known only at run time and are bounds-checked then. The primitives move whole
// rows: a table is [...batch, rows, width], its indices [...batch, count], and the values [...batch, count, width].
import { checkInteger } from "../base/checks.js";
import { GgmlError, refuse } from "../base/errors.js";
import { isQuantized } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { broadcastsTo, formatShape, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { accumulator, cast, updatable } from "./cast.js";
import { checkAxis, checkIndices, checkRank, isReal } from "./checks.js";
import { add, eq, where } from "./elementwise.js";
import { constant, empty, iota } from "./leaves.js";
import { select, slice } from "./strided.js";
import { expand, full, moveAxis, reshape, squeeze, unsqueeze } from "./views.js";

export const getRowsOp: Op<undefined> = {
  name: "getRows",
  kind: "opaque",
  infer([table, indices]) {
    const dtype = isReal(table.dtype) ? accumulator(table.dtype) : table.dtype;
    return { dtype, shape: [...indices.shape, table.shape[table.rank - 1]] };
  },
  cost: ({ size, inputs: [table] }) => ({ partialReads: [[table, size / table.size]] }),
  gradient: (g, { inputs: [table, indices] }) => [addRows(full(table.shape, 0, g.dtype), indices, g)],
  reference: (out, [table, indices]) => forEachRow(table, indices, out, (row, value) => value.assign(row)),
};

export const setRowsOp: Op<undefined> = {
  name: "setRows",
  kind: "opaque",
  updates: true,
  infer([table]) {
    return { dtype: table.dtype, shape: table.shape };
  },
  gradient(g, { inputs: [table, indices] }) {
    // Where an index repeats, only its last value reaches the result, and so gets a gradient.
    const order = unsqueeze(iota(indices.shape[indices.rank - 1]), -1);
    const winners = setRows(empty("i32", table.shape.with(-1, 1)), indices, order);
    const survives = eq(takeRows(winners, indices), order);
    // The rows are read first, so that they can then be cleared in place.
    const ofValues = where(survives, takeRows(g, indices), 0);
    return [setRows(g, indices, constant(0, g.dtype)), undefined, ofValues];
  },
  reference: (out, [, indices, values]) => forEachRow(out, indices, values, (row, value) => row.assign(value)),
};

export const addRowsOp: Op<undefined> = {
  name: "addRows",
  kind: "opaque",
  updates: true,
  infer: ([table]) => ({ dtype: table.dtype, shape: table.shape }),
  gradient: (g, { inputs: [, indices] }) => [g, undefined, takeRows(g, indices)],
  reference: (out, [, indices, values]) =>
    forEachRow(out, indices, values, (row, value) => {
      if (row.dtype === "i64") {
        const added = value.readLongs();
        row.writeLongs(row.readLongs().map((old, i) => old + added[i]));
      } else {
        const added = value.read();
        row.write(row.read().map((old, i) => old + added[i]));
      }
    }),
};

function forEachRow(
  table: HostView,
  indices: HostView,
  values: HostView,
  visit: (row: HostView, value: HostView) => void,
): void {
  const [lists, valueLists] = [indices.slices(1), values.slices(2)];
  for (const [item, rows] of table.slices(2).entries()) {
    for (const [i, index] of lists[item].read().entries()) {
      if (index < 0 || index >= rows.shape[0]) throw new IndexOutOfRange(index);
      visit(rows.at(index), valueLists[item].at(i));
    }
  }
}

/** Converts i64 to i32 with saturation, so that an index out of range cannot wrap into range. */
export const narrowIndicesOp: Op<undefined> = {
  name: "narrowIndices",
  kind: "opaque",
  infer: ([{ shape }]) => ({ dtype: "i32", shape }),
  reference: (out, [x]) => out.write(x.read().map((index) => Math.min(Math.max(index, -(2 ** 31)), 2 ** 31 - 1))),
};

export function asIndices(name: string, indices: Node): Node {
  checkIndices(name, indices);
  return indices.dtype === "i64" ? apply(narrowIndicesOp, [indices]) : cast(indices, "i32");
}

/** Broadcasts the indices over the table's batch axes. */
function indicesFor(table: Node, indices: Node): Node {
  checkRank("the table", table, 2);
  checkRank("the indices", indices, 1);
  const shape = [...table.shape.slice(0, -2), indices.shape[indices.rank - 1]];
  if (indices.rank > shape.length || !broadcastsTo(indices.shape, shape)) {
    const fit = `indices of shape ${formatShape(indices.shape)} do not fit a table of shape ${formatShape(table.shape)}`;
    refuse("SHAPE", `${fit}: they must broadcast to ${formatShape(shape)}`);
  }
  return expand(asIndices("the indices", indices), shape);
}

/** Gathers rows from each batch item of the table. Floats and quantised rows come out as f32, and f64 as f64. */
export function takeRows(table: Node, indices: Node): Node {
  return apply(getRowsOp, [table, indicesFor(table, indices)]);
}

/** As `takeRows`, but a table without batch axes takes indices of any shape. */
export function getRows(table: Node, indices: Node): Node {
  if (table.rank !== 2) return takeRows(table, indices);
  const list = reshape(asIndices("the indices", indices), [indices.size]);
  return reshape(takeRows(table, list), [...indices.shape, table.shape[1]]);
}

function updateRows(op: Op<undefined>, table: Node, rows: Node, values: Node): Node {
  const indices = indicesFor(table, rows);
  const shape: Shape = [...indices.shape, table.shape[table.rank - 1]];
  if (values.rank > shape.length || !broadcastsTo(values.shape, shape)) {
    const given = `a table of shape ${formatShape(table.shape)} with indices of shape ${formatShape(rows.shape)}`;
    refuse("SHAPE", `${given} needs values that broadcast to ${formatShape(shape)}, not ${formatShape(values.shape)}`);
  }
  const source = expand(isQuantized(values.dtype) ? cast(values, "f32") : values, shape);
  return source.size === 0 ? table : apply(op, [updatable(table), indices, source]);
}

/** Scatters rows into the table. Where an index repeats, its last value wins. */
export function setRows(table: Node, indices: Node, values: Node): Node {
  return updateRows(setRowsOp, table, indices, values);
}

/** Scatter-adds rows into the table. */
export function addRows(table: Node, indices: Node, values: Node): Node {
  const dtype = isReal(table.dtype) ? accumulator(table.dtype) : table.dtype;
  const sums = updateRows(addRowsOp, cast(table, dtype), indices, cast(values, dtype));
  return isQuantized(table.dtype) ? sums : cast(sums, table.dtype);
}

/** The corner of `x` that has this shape. */
export function cropped(x: Node, shape: Shape): Node {
  return shape.reduce((part: Node, end, axis) => slice(part, axis, 0, end), x);
}

/** Indices of single elements along one axis, as indices of rows. */
interface RowIndexing {
  readonly list: Node;
  /** Takes a tensor with the indices' shape, except on the axis, to `[...batch, rows, width]`. */
  asRows(x: Node): Node;
  fromRows(rows: Node): Node;
}

/** Where the indices are broadcast over the last axis, as in a graph network's aggregation, whole rows move at once. */
export function rowsAlong(axis: number, indices: Node): RowIndexing {
  const isBroadcast = axis < indices.rank - 1 && indices.strides.at(-1) === 0 && indices.size > 0;
  if (isBroadcast) {
    const list = moveAxis(select(indices, -1, 0), axis, -1);
    return { list, asRows: (x) => moveAxis(x, axis, -2), fromRows: (rows) => moveAxis(rows, -2, axis) };
  }
  return {
    list: moveAxis(indices, axis, -1),
    asRows: (x) => unsqueeze(moveAxis(x, axis, -1), -1),
    fromRows: (rows) => moveAxis(squeeze(rows, -1), -1, axis),
  };
}

/** PyTorch's gather: `out[i][j] = x[i][indices[i][j]]` for axis 1, and likewise for the others. */
export function gather(x: Node, along: number, indices: Node): Node {
  const axis = checkAxis(along, x.shape);
  if (indices.rank !== x.rank || indices.shape.some((extent, i) => i !== axis && extent > x.shape[i])) {
    const shapes = `indices of shape ${formatShape(indices.shape)} do not fit an input of shape ${formatShape(x.shape)}`;
    refuse("SHAPE", `${shapes}: they need as many axes, and may be larger only on axis ${along}`);
  }
  const { list, asRows, fromRows } = rowsAlong(axis, indices);
  const result = fromRows(takeRows(asRows(cropped(x, indices.shape.with(axis, x.shape[axis]))), list));
  return isQuantized(x.dtype) ? result : cast(result, x.dtype);
}

/** The same i32 indices, but one that is not below `count` fails the run. The check is a gather of zeros. */
export function boundsChecked(indices: Node, count: number): Node {
  return add(indices, squeeze(getRows(full([count, 1], 0, "i32"), indices), -1));
}

/** A scatter, and not a comparison, so that a class out of range fails the run. */
export function oneHot(indices: Node, classes: number): Node {
  const zeros = full([...indices.shape, checkInteger("the number of classes", classes, 1), 1], 0, "i32");
  return squeeze(setRows(zeros, unsqueeze(indices, -1), constant(1, "i32")), -1);
}

/** Thrown during a run by an op that meets a bad index. The backend turns it into `indexError` for that node. */
export class IndexOutOfRange extends Error {
  readonly index: number;

  constructor(index: number) {
    super();
    this.index = index;
  }
}

/** The error for a bad run-time index. Such indices always address axis -2: of attention's keys, or of a table. */
export function indexError(node: Node, index: number): GgmlError {
  const isLength = node.op.name === "attention";
  const { shape } = node.inputs[isLength ? 1 : 0];
  const limit = shape[shape.length - 2];
  // An index that is in range comes from a kernel that could not quantise the row at that index.
  if (index >= 0 && index < limit) {
    const cause = `a value for row ${index} is not finite, or is too large for a block's scale`;
    return new GgmlError("ARGUMENT", `${node.userOp}: cannot quantise to ${node.dtype}: ${cause}`);
  }
  // Attention's gradient, and its composition for f64, check a length by gathering from 0..keys.
  if (!isLength && node.userOp.endsWith("attention"))
    return new GgmlError("INDEX", `${node.userOp}: length ${index} is out of range; it must be from 0 to ${limit - 1}`);
  const reason = isLength
    ? `length ${index} is out of range for keys of shape ${formatShape(shape)}; it must be from 0 to ${limit}`
    : `index ${index} is out of range for an axis of size ${limit}`;
  return new GgmlError("INDEX", `${node.userOp}: ${reason}`);
}
