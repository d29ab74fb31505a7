import { forEachOffset, type Layout } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { table } from "../../ops/leaves.js";
import { setRows, setRowsOp, takeRows } from "../../ops/rows.js";
import { reshape } from "../../ops/views.js";

/**
 * The root's value after rows were set in a window on it, without a copy of the window, which may be most of a KV
 * cache. Undefined unless the window's rows are whole rows of the root, when that is cut to the same width.
 */
export function setRowsInRoot(root: Node, window: Layout, update: Node): Node | undefined {
  const { shape, strides, offset } = window;
  const width = shape[shape.length - 1];
  const isAligned = strides.at(-1) === 1 && [root.size, offset, ...strides.slice(0, -1)].every((n) => n % width === 0);
  if (!update.is(setRowsOp) || update.inputs[0].isWhole || !isAligned) return undefined;

  const starts = { shape: shape.with(-1, 1), strides, offset };
  const rows: number[] = [];
  forEachOffset(starts, (start) => rows.push(start / width));
  const rootRows = table(`rows of ${width} at ${offset} by ${strides}`, "i32", starts.shape, (index) => rows[index]);
  // Looking the indices up also checks them against the window.
  const [, indices, values] = update.inputs;
  const targets = reshape(takeRows(rootRows, indices), [indices.size]);
  const updated = setRows(reshape(root, [root.size / width, width]), targets, reshape(values, [indices.size, width]));
  return reshape(updated, root.shape);
}
