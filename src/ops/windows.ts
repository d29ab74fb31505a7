// A window is a layout over the elements of a tensor, numbered in index order. Reading and writing through one
// are the general forms of every view and every partial write.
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
import { add } from "./arithmetic.js";
import { contiguous, updatable } from "./cast.js";
import { checkShape } from "./checks.js";
import { blank, constant } from "./leaves.js";
import { sum } from "./reduce.js";
import { expand, full, reshape } from "./views.js";

function checkWindow(x: Node, { shape, strides, offset }: Layout): Layout {
  checkShape(shape);
  if (!Array.isArray(strides) || strides.length !== shape.length || ![...strides, offset].every(Number.isSafeInteger)) {
    refuse("SHAPE", `a view of shape ${formatShape(shape)} needs ${shape.length} whole strides and a whole offset`);
  }
  const window = { shape: [...shape], strides: [...strides], offset };
  const { start, end } = span(window);
  if (start < 0 || end > x.size) {
    const view = `shape ${formatShape(shape)}, strides ${formatShape(strides)} and offset ${offset}`;
    refuse("SHAPE", `a view with ${view} reaches elements ${start} to ${end - 1}, but its storage has only ${x.size}`);
  }
  return window;
}

const readWindowOp: Op<Layout> = {
  name: "readWindow",
  kind: "view",
  infer: ([x], { shape, strides, offset }) => ({ dtype: x.dtype, shape, strides, offset: x.offset + offset }),
  gradient: (g, node) => [scatterWindow(g, node.inputs[0].shape, node.attrs)],
};

/** Any view of `x`. Its elements may overlap. */
export function readWindow(x: Node, window: Layout): Node {
  return apply(readWindowOp, [contiguous(x)], checkWindow(x, window));
}

export const writeWindowOp: Op<Layout> = {
  name: "writeWindow",
  kind: "map",
  updates: true,
  infer([base], window) {
    if (mayOverlap(window)) refuse("SHAPE", "cannot write through a view whose elements overlap");
    if (!isBlockAligned(window, base.dtype)) refuse("SHAPE", `a write to ${base.dtype} must cover whole blocks`);
    return { dtype: base.dtype, shape: base.shape };
  },
  gradient: (g, { attrs }) => [writeWindow(g, constant(0, g.dtype), attrs), readWindow(g, attrs)],
  reference: (out, [, value], window) => out.view(window).assign(value),
};

/** `base` with `value` in place of the window's elements. */
export function writeWindow(base: Node, value: Node, window: Layout): Node {
  const checked = checkWindow(base, window);
  const expanded = expand(value, checked.shape);
  return expanded.size === 0 ? base : apply(writeWindowOp, [updatable(base), expanded], checked);
}

/** The shape of the largest part of a window in which no elements overlap: some axes whole, the others cut to 1. */
function disjointPart(window: Layout): Shape {
  let best: Shape = window.shape.map(() => 1);
  for (let kept = 0; kept < 2 ** window.shape.length; kept++) {
    const shape = window.shape.map((extent, axis) => ((kept >> axis) & 1 ? extent : 1));
    if (elementCount(shape) > elementCount(best) && !mayOverlap({ ...window, shape })) best = shape;
  }
  return best;
}

/** Zeros of `shape`, with each value added at its place in the window. */
export function scatterWindow(values: Node, shape: Shape, window: Layout): Node {
  if (isDense(window) && values.size === elementCount(shape)) return reshape(values, shape);
  let total = full(shape, 0, values.dtype);
  if (values.size === 0) return total;
  const repeated = [...window.shape.keys()].filter((axis) => window.strides[axis] === 0);
  const source = sum(values, repeated, true);
  const part = disjointPart({ ...window, shape: source.shape });
  if (elementCount(part) === source.size) {
    const base = source.size === total.size ? blank(values.dtype, shape) : total;
    return writeWindow(base, source, { ...window, shape: part });
  }

  const parts = source.shape.map((extent, axis) => extent / part[axis]);
  const { strides } = denseLayout(source.shape);
  const sourceOffsets: number[] = [];
  forEachOffset({ shape: parts, strides, offset: 0 }, (offset) => sourceOffsets.push(offset));
  const dense = contiguous(source);
  forEachOffset({ ...window, shape: parts }, (offset, index) => {
    const target = { shape: part, strides: window.strides, offset };
    const piece = readWindow(dense, { shape: part, strides, offset: sourceOffsets[index] });
    total = writeWindow(total, index === 0 ? piece : add(readWindow(total, target), piece), target);
  });
  return total;
}
