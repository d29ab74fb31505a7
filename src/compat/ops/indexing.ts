// ggml.h: gathering and scattering rows, writing into a strided window, and filling.

import { refuse } from "../../base/errors.js";
import { denseStrides, type Layout, mayOverlap, sameShape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { cast, plainDType } from "../../ops/cast.js";
import { add } from "../../ops/elementwise.js";
import { addRows, asIndices, getRows, setRows, takeRows } from "../../ops/indexing.js";
import { table } from "../../ops/leaves.js";
import { repeat } from "../../ops/rearrange.js";
import { asStrided, asStridedGradient, asStridedScatter, select, slice } from "../../ops/strided.js";
import { full } from "../../ops/views.js";
import {
  GGML_OP_ACC,
  GGML_OP_ADD_ID,
  GGML_OP_ARANGE,
  GGML_OP_FILL,
  GGML_OP_GET_ROWS,
  GGML_OP_GET_ROWS_BACK,
  GGML_OP_SET,
  GGML_OP_SET_ROWS,
} from "../constants.js";
import { bytesToElements } from "../core/arguments.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { float, inOperandType, type OpSpec, tileCounts, upcast, withInplace } from "./operands.js";

/** One list of indices for each matrix of a table, so rank 3. */
function rowIndices(indices: Node): Node {
  if (indices.shape[0] !== 1) refuse("SHAPE", "the indices must have ne[3] = 1");
  return asIndices("the indices", select(indices, 0, 0));
}

export function ggml_get_rows(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_get_rows",
    op: GGML_OP_GET_ROWS,
    src: [a, b],
    lower: ([table, indices]) => cast(takeRows(table, rowIndices(indices)), table.dtype === "i32" ? "i32" : "f32"),
  });
}

/** Adds the rows of `a`, at the indices `b`, to zeros of the shape of `c`. Rows beyond the last index are left out. */
export function ggml_get_rows_back(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, c: GgmlTensor): GgmlTensor {
  const name = "ggml_get_rows_back";
  return buildOp(ctx, {
    name,
    op: GGML_OP_GET_ROWS_BACK,
    src: [a, b],
    params: checkTensor(name, c).shape,
    lower: ([rows, indices], shape) =>
      addRows(full(shape, 0), rowIndices(indices), slice(rows, 2, 0, indices.shape[3])),
  });
}

/** Writes the rows of `b` into `a` at the indices `c`, whose lists repeat over the matrices. */
export function ggml_set_rows(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, c: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_set_rows",
    op: GGML_OP_SET_ROWS,
    src: [b, c, a],
    into: a,
    lower([rows, indices, table]) {
      const ids = rowIndices(indices);
      if (!sameShape(rows.shape, table.shape.with(2, ids.shape[2]))) {
        refuse("SHAPE", "the values must have one row for each index, and otherwise the destination's shape");
      }
      return setRows(table, repeat(ids, tileCounts(ids.shape, rows.shape.slice(0, 3))), rows);
    },
  });
}

/** Adds to each row of `a` the row of `b` that `ids` names for it. */
export function ggml_add_id(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, ids: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_add_id",
    op: GGML_OP_ADD_ID,
    src: [a, b, ids],
    lower([x, table, indices]) {
      const rows = getRows(select(select(table, 0, 0), 0, 0), select(rowIndices(indices), 0, 0));
      if (!sameShape(rows.shape, x.shape.slice(1))) {
        refuse("SHAPE", "a and b need rows of one length, and ids needs ne[0] and ne[1] to be ne[1] and ne[2] of a");
      }
      return inOperandType(x, (wide) => add(wide, rows));
    },
  });
}

/** In bytes. `nb` starts at axis 1, and any further axes take the destination's strides. */
interface ByteWindow {
  readonly nb: readonly number[];
  readonly offset: number;
}

function windowFor(base: Node, { shape }: Node, { nb, offset }: ByteWindow): Layout {
  const elements = (bytes: number): number => bytesToElements(base.dtype, bytes);
  const strides = denseStrides(base.shape).map((own, axis) =>
    2 - axis in nb && shape[axis] > 1 ? elements(nb[2 - axis]) : own,
  );
  return { shape, strides, offset: elements(offset) };
}

function defineSet(a: GgmlTensor, b: GgmlTensor, params: ByteWindow): OpSpec<ByteWindow> {
  return {
    op: GGML_OP_SET,
    src: [a, b],
    params,
    lower: ([base, values], byteWindow) => asStridedScatter(base, values, windowFor(base, values, byteWindow)),
  };
}

export const [ggml_set, ggml_set_inplace] = withInplace(
  "ggml_set",
  (a, b: GgmlTensor, nb1: number, nb2: number, nb3: number, offset: number) =>
    defineSet(a, b, { nb: [nb1, nb2, nb3], offset }),
);
export const [ggml_set_1d, ggml_set_1d_inplace] = withInplace("ggml_set_1d", (a, b: GgmlTensor, offset: number) =>
  defineSet(a, b, { nb: [], offset }),
);
export const [ggml_set_2d, ggml_set_2d_inplace] = withInplace(
  "ggml_set_2d",
  (a, b: GgmlTensor, nb1: number, offset: number) => defineSet(a, b, { nb: [nb1], offset }),
);

function accumulate([base, values]: Node[], byteWindow: ByteWindow): Node {
  const window = windowFor(base, values, byteWindow);
  if (mayOverlap(window))
    return inOperandType(base, (wide) => add(wide, asStridedGradient(upcast(values), base.shape, window)));
  return asStridedScatter(base, add(asStrided(base, window), values), window);
}

export const [ggml_acc, ggml_acc_inplace] = withInplace(
  "ggml_acc",
  (a, b: GgmlTensor, nb1: number, nb2: number, nb3: number, offset: number): OpSpec<ByteWindow> => ({
    op: GGML_OP_ACC,
    src: [a, b],
    params: { nb: [nb1, nb2, nb3], offset },
    lower: accumulate,
  }),
);

export const [ggml_fill, ggml_fill_inplace] = withInplace(
  "ggml_fill",
  (a, c: number): OpSpec<number> => ({
    op: GGML_OP_FILL,
    src: [a],
    params: c,
    lower: ([x], value) => cast(full(x.shape, float("the value", value), plainDType(x)), x.dtype),
  }),
);

export function ggml_arange(ctx: GgmlContext, start: number, stop: number, step: number): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_arange",
    op: GGML_OP_ARANGE,
    src: [],
    params: [start, stop, step],
    lower(_, params) {
      const [first, end, stride] = params.map((value) => float("each argument", value));
      // Counted in f32 as C does: in f64, a step such as 0.7 could give one element more.
      const count = Math.ceil(Math.fround(Math.fround(end - first) / stride));
      if (!(count >= 0 && count < 2 ** 31))
        refuse("ARGUMENT", `cannot count from ${first} to ${end} in steps of ${stride}`);
      return table(`arange ${first} ${stride}`, "f32", [count], (i) => first + i * stride);
    },
  });
}
