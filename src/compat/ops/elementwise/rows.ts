import { refuse } from "../../../base/errors.js";
import { sameShape } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { add } from "../../../ops/arithmetic.js";
import { cast } from "../../../ops/cast.js";
import { repeat } from "../../../ops/extend.js";
import { addRows, asIndices, getRows, setRows, takeRows } from "../../../ops/rows.js";
import { full, select, slice } from "../../../ops/views.js";
import { record } from "../../builder.js";
import { GGML_OP_ADD_ID, GGML_OP_GET_ROWS, GGML_OP_GET_ROWS_BACK, GGML_OP_SET_ROWS } from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import { checkTensor, type GgmlTensor } from "../../tensor.js";
import { inOwnType, tileCounts } from "./conventions.js";

/** A list of indices for each matrix of a table, so with one axis fewer than the table has. */
function lists(indices: Node): Node {
  if (indices.shape[0] !== 1) refuse("SHAPE", "the indices must have ne[3] = 1");
  return asIndices("the indices", select(indices, 0, 0));
}

export function ggml_get_rows(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor): GgmlTensor {
  return record(ctx, {
    name: "ggml_get_rows",
    op: GGML_OP_GET_ROWS,
    src: [a, b],
    lower: ([table, indices]) => cast(takeRows(table, lists(indices)), table.dtype === "i32" ? "i32" : "f32"),
  });
}

/** Adds the rows of `a`, at the indices `b`, to zeros of the shape of `c`. Rows beyond the last index are left out. */
export function ggml_get_rows_back(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, c: GgmlTensor): GgmlTensor {
  const name = "ggml_get_rows_back";
  return record(ctx, {
    name,
    op: GGML_OP_GET_ROWS_BACK,
    src: [a, b],
    params: checkTensor(name, c).shape,
    lower: ([rows, indices], shape) => addRows(full(shape, 0), lists(indices), slice(rows, 2, 0, indices.shape[3])),
  });
}

/** Writes the rows of `b` into `a` at the indices `c`, whose lists repeat over the matrices. */
export function ggml_set_rows(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, c: GgmlTensor): GgmlTensor {
  return record(ctx, {
    name: "ggml_set_rows",
    op: GGML_OP_SET_ROWS,
    src: [b, c, a],
    into: a,
    lower([rows, indices, table]) {
      const given = lists(indices);
      if (!sameShape(rows.shape, table.shape.with(2, given.shape[2]))) {
        refuse("SHAPE", "the values must have one row for each index, and otherwise the destination's shape");
      }
      return setRows(table, repeat(given, tileCounts(given.shape, rows.shape.slice(0, 3))), rows);
    },
  });
}

/** Adds to each row of `a` the row of `b` that `ids` names for it. */
export function ggml_add_id(ctx: GgmlContext, a: GgmlTensor, b: GgmlTensor, ids: GgmlTensor): GgmlTensor {
  return record(ctx, {
    name: "ggml_add_id",
    op: GGML_OP_ADD_ID,
    src: [a, b, ids],
    lower([x, table, indices]) {
      const rows = getRows(select(select(table, 0, 0), 0, 0), select(lists(indices), 0, 0));
      if (!sameShape(rows.shape, x.shape.slice(1))) {
        refuse("SHAPE", "a and b need rows of one length, and ids needs ne[0] and ne[1] to be ne[1] and ne[2] of a");
      }
      return inOwnType(x, (wide) => add(wide, rows));
    },
  });
}
