// Strided reads and writes: `asStrided` is the general form of every view, and `asStridedScatter` of every partial
// write. Their layouts index the elements of a tensor in row-major order, whatever its own strides. Slices are here
// because their VJP is such a write.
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

const sliceOp = viewOp<SliceRange>("slice", sliceLayout, (g, x, range) =>
  asStridedScatter(full(x.shape, 0, g.dtype), g, sliceLayout(denseLayout(x.shape), range)),
);

export function slice(x: Node, axis: number, start?: number, end?: number, step?: number): Node {
  const range = sliceRange(x.shape, axis, start, end, step);
  return range.length === x.shape[range.axis] ? x : apply(sliceOp, [x], range);
}

/** The elements at one index of an axis, with that axis removed. */
export function select(x: Node, along: number, index: number): Node {
  const axis = checkAxis(along, x.shape);
  const extent = x.shape[axis];
  if (checkInteger("the index", index) < -extent || index >= extent) {
    refuse("INDEX", `index ${index} is out of range for axis ${along} of shape ${formatShape(x.shape)}`);
  }
  const start = index < 0 ? index + extent : index;
  return squeeze(slice(x, axis, start, start + 1), axis);
}

/** Python's `x[start:end:step]` on one axis: negative bounds count from the end, and bounds are clamped. */
export function sliceRange(shape: Shape, along: number, start = 0, end?: number, step = 1): SliceRange {
  const axis = checkAxis(along, shape);
  const extent = shape[axis];
  const clampBound = (bound: number): number => Math.min(extent, Math.max(0, bound < 0 ? bound + extent : bound));
  const first = clampBound(checkInteger("start", start));
  const last = clampBound(checkInteger("end", end ?? extent));
  const length = Math.max(0, Math.ceil((last - first) / checkInteger("step", step, 1)));
  return { axis, start: first, length, step };
}

export const asStridedOp: Op<Layout> = {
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

/** `base` with the elements of `view` replaced by `value`. The planner makes the write happen in place. */
export function asStridedScatter(base: Node, value: Node, view: Layout): Node {
  const checked = checkStridedView(base, view);
  const expanded = expand(value, checked.shape);
  return expanded.size === 0 ? base : apply(asStridedScatterOp, [updatable(base), expanded], checked);
}

/**
 * The VJP of `asStrided`: a scatter-add of `values` into zeros of `shape`. A view with overlapping elements is split
 * into disjoint sub-views, and each takes one read-add-write pass.
 */
export function asStridedGradient(values: Node, shape: Shape, view: Layout): Node {
  if (isDense(view) && values.size === elementCount(shape)) return reshape(values, shape);
  let total = full(shape, 0, values.dtype);
  if (values.size === 0) return total;
  const broadcastAxes = [...view.shape.keys()].filter((axis) => view.strides[axis] === 0);
  const source = sum(values, broadcastAxes, true);
  const part = largestDisjointShape({ ...view, shape: source.shape });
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
    const addend = asStrided(dense, { shape: part, strides, offset: sourceOffsets[index] });
    total = asStridedScatter(total, index === 0 ? addend : add(asStrided(total, target), addend), target);
  });
  return total;
}

function checkStridedView(x: Node, { shape, strides, offset }: Layout): Layout {
  checkShape(shape);
  if (!Array.isArray(strides) || strides.length !== shape.length || ![...strides, offset].every(Number.isSafeInteger)) {
    refuse("SHAPE", `a view of shape ${formatShape(shape)} needs ${shape.length} whole strides and a whole offset`);
  }
  const view = { shape: [...shape], strides: [...strides], offset };
  const { start, end } = span(view);
  if (start < 0 || end > x.size) {
    const given = `shape ${formatShape(shape)}, strides ${formatShape(strides)} and offset ${offset}`;
    refuse("SHAPE", `a view with ${given} reaches elements ${start} to ${end - 1}, but its storage has only ${x.size}`);
  }
  return view;
}

/** The shape of the largest sub-view whose elements do not overlap. Each axis is either whole or cut to 1. */
function largestDisjointShape(view: Layout): Shape {
  let best: Shape = view.shape.map(() => 1);
  for (let kept = 0; kept < 2 ** view.shape.length; kept++) {
    const shape = view.shape.map((extent, axis) => ((kept >> axis) & 1 ? extent : 1));
    if (elementCount(shape) > elementCount(best) && !mayOverlap({ ...view, shape })) best = shape;
  }
  return best;
}
