// A view is a layout over the elements of a tensor, numbered in index order. Reading and writing through one
// are the general forms of every view and every partial write.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import {
  denseLayout,
  forEachOffset,
  formatShape,
  isBlockAligned,
  isDense,
  type Layout,
  mayOverlap,
  type Shape,
  span,
} from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { contiguous, updatable } from "./cast.js";
import { checkAxis, checkShape } from "./checks.js";
import { add } from "./elementwise.js";
import { constant, empty } from "./leaves.js";
import { sum } from "./reduce.js";
import { expand, full, reshape, type SliceRange, sliceLayout, squeeze, viewOp } from "./views.js";

function checkStridedView(x: Node, { shape, strides, offset }: Layout): Layout {
  checkShape(shape);
  if (!Array.isArray(strides) || strides.length !== shape.length || ![...strides, offset].every(Number.isSafeInteger)) {
    refuse("SHAPE", `a view of shape ${formatShape(shape)} needs ${shape.length} whole strides and a whole offset`);
  }
  const view = { shape: [...shape], strides: [...strides], offset };
  const { start, end } = span(view);
  if (start < 0 || end > x.size) {
    const view = `shape ${formatShape(shape)}, strides ${formatShape(strides)} and offset ${offset}`;
    refuse("SHAPE", `a view with ${view} reaches elements ${start} to ${end - 1}, but its storage has only ${x.size}`);
  }
  return view;
}

const asStridedOp: Op<Layout> = {
  name: "asStrided",
  kind: "view",
  infer: ([x], { shape, strides, offset }) => ({ dtype: x.dtype, shape, strides, offset: x.offset + offset }),
  gradient: (g, node) => [asStridedGradient(g, node.inputs[0].shape, node.attrs)],
};

/** Any view of `x`. Its elements may overlap. */
export function asStrided(x: Node, view: Layout): Node {
  return apply(asStridedOp, [contiguous(x)], checkStridedView(x, view));
}

export const asStridedScatterOp: Op<Layout> = {
  name: "asStridedScatter",
  kind: "map",
  updates: true,
  infer([base], view) {
    if (mayOverlap(view)) refuse("SHAPE", "cannot write through a view whose elements overlap");
    if (!isBlockAligned(view, base.dtype)) refuse("SHAPE", `a write to ${base.dtype} must cover whole blocks`);
    return { dtype: base.dtype, shape: base.shape };
  },
  gradient: (g, { attrs }) => [asStridedScatter(g, constant(0, g.dtype), attrs), asStrided(g, attrs)],
  reference: (out, [, value], view) => out.view(view).assign(value),
};

/** `base` with `value` in place of the view's elements. */
export function asStridedScatter(base: Node, value: Node, view: Layout): Node {
  const checked = checkStridedView(base, view);
  const expanded = expand(value, checked.shape);
  return expanded.size === 0 ? base : apply(asStridedScatterOp, [updatable(base), expanded], checked);
}

/** The shape of the largest part of a view in which no elements overlap: some axes whole, the others cut to 1. */
function disjointPart(view: Layout): Shape {
  let best: Shape = view.shape.map(() => 1);
  for (let kept = 0; kept < 2 ** view.shape.length; kept++) {
    const shape = view.shape.map((extent, axis) => ((kept >> axis) & 1 ? extent : 1));
    if (elementCount(shape) > elementCount(best) && !mayOverlap({ ...view, shape })) best = shape;
  }
  return best;
}

/** Zeros of `shape`, with each value added at its place in the view. */
export function asStridedGradient(values: Node, shape: Shape, view: Layout): Node {
  if (isDense(view) && values.size === elementCount(shape)) return reshape(values, shape);
  let total = full(shape, 0, values.dtype);
  if (values.size === 0) return total;
  const repeated = [...view.shape.keys()].filter((axis) => view.strides[axis] === 0);
  const source = sum(values, repeated, true);
  const part = disjointPart({ ...view, shape: source.shape });
  if (elementCount(part) === source.size) {
    const base = source.size === total.size ? empty(values.dtype, shape) : total;
    return asStridedScatter(base, source, { ...view, shape: part });
  }

  const parts = source.shape.map((extent, axis) => extent / part[axis]);
  const { strides } = denseLayout(source.shape);
  const sourceOffsets: number[] = [];
  forEachOffset({ shape: parts, strides, offset: 0 }, (offset) => sourceOffsets.push(offset));
  const dense = contiguous(source);
  forEachOffset({ ...view, shape: parts }, (offset, index) => {
    const target = { shape: part, strides: view.strides, offset };
    const piece = asStrided(dense, { shape: part, strides, offset: sourceOffsets[index] });
    total = asStridedScatter(total, index === 0 ? piece : add(asStrided(total, target), piece), target);
  });
  return total;
}

const sliceOp = viewOp<SliceRange>("slice", sliceLayout, (g, x, run) =>
  asStridedScatter(full(x.shape, 0, g.dtype), g, sliceLayout(denseLayout(x.shape), run)),
);

/** Python's `x[start:end:step]` on one axis: negative bounds count from the end, and bounds are clamped. */
export function sliceRange(shape: Shape, along: number, start = 0, end?: number, step = 1): SliceRange {
  const axis = checkAxis(along, shape);
  const extent = shape[axis];
  const place = (bound: number): number => Math.min(extent, Math.max(0, bound < 0 ? bound + extent : bound));
  const first = place(checkInteger("start", start));
  const last = place(checkInteger("end", end ?? extent));
  const length = Math.max(0, Math.ceil((last - first) / checkInteger("step", step, 1)));
  return { axis, start: first, length, step };
}

export function slice(x: Node, axis: number, start?: number, end?: number, step?: number): Node {
  const run = sliceRange(x.shape, axis, start, end, step);
  return run.length === x.shape[run.axis] ? x : apply(sliceOp, [x], run);
}

/** The elements at one index of an axis, without that axis. */
export function select(x: Node, along: number, index: number): Node {
  const axis = checkAxis(along, x.shape);
  const extent = x.shape[axis];
  if (checkInteger("the index", index) < -extent || index >= extent) {
    refuse("INDEX", `index ${index} is out of range for axis ${along} of shape ${formatShape(x.shape)}`);
  }
  const start = index < 0 ? index + extent : index;
  return squeeze(slice(x, axis, start, start + 1), axis);
}
