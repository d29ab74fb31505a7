// Max and average pooling, as reductions over the im2col view of sliding.ts.
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { formatShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { withUpcast } from "./cast.js";
import { checkReal } from "./checks.js";
import { div, eq, lt, maximum, where } from "./elementwise.js";
import { table } from "./leaves.js";
import { type Padding, padConstant } from "./rearrange.js";
import { max, sum } from "./reduce.js";
import {
  checkFit,
  checkSpatialRank,
  kernelAxes,
  overlapAdd,
  type PerAxis,
  padForOutputSize,
  patches,
  perAxis,
  type SlidingWindow,
  slack,
  slidingWindow,
} from "./sliding.js";
import { slice } from "./strided.js";
import { full, reshape, squeeze, withGradient } from "./views.js";

export interface PoolSettings {
  readonly stride?: PerAxis;
  readonly padding?: PerAxis;
  readonly dilation?: PerAxis;
  readonly ceilMode?: boolean;
  readonly countIncludePad?: boolean;
}

export function maxPool(axes: number, x: Node, size: PerAxis, settings: PoolSettings): Node {
  return maxOverWindows(x, poolWindow(axes, x, size, settings));
}

export function averagePool(axes: number, x: Node, size: PerAxis, settings: PoolSettings): Node {
  const window = poolWindow(axes, x, size, settings);
  const counted: Padding = window.padding.map(([side]) => (settings.countIncludePad === false ? [0, 0] : [side, side]));
  return meanOverWindows(x, window, counted);
}

function poolWindow(axes: number, x: Node, size: PerAxis, settings: PoolSettings): SlidingWindow {
  checkReal("the input", x);
  checkSpatialRank(x, axes);
  const kernel = perAxis("the kernel size", size, axes, 1);
  const padding = perAxis("padding", settings.padding ?? 0, axes, 0);
  if (padding.some((side, axis) => 2 * side > kernel[axis]))
    refuse("ARGUMENT", `padding ${formatShape(padding)} may be at most half of the kernel ${formatShape(kernel)}`);
  const window = slidingWindow(kernel, { stride: settings.stride ?? kernel, padding, dilation: settings.dilation });
  return checkFit(x.shape, settings.ceilMode ? withCeilMode(x.shape, window) : window);
}

/** Pads for a last, partial window on each axis, unless that window would start beyond the input. */
function withCeilMode(shape: Shape, window: SlidingWindow): SlidingWindow {
  const extents = shape.slice(-window.kernel.length);
  const outputs = slack(shape, window).map((distance, axis) => {
    const step = window.stride[axis];
    const moves = Math.ceil(distance / step);
    return moves * step < extents[axis] + window.padding[axis][0] ? moves + 1 : moves;
  });
  return outputs.some((count) => count < 1) ? window : padForOutputSize(outputs, shape, window);
}

/** The maximum of each window. In a tie, the first element takes the whole gradient, as in PyTorch. */
export function maxOverWindows(x: Node, window: SlidingWindow, fill = Number.NEGATIVE_INFINITY): Node {
  const result = separableMax(x, window, fill);
  return withGradient(result, [x], (g) => {
    const [columns, axes] = [patches(x, window, fill), kernelAxes(window)];
    const maxima = reshape(result, result.shape.toSpliced(-axes.length, 0, ...axes.map(() => 1)));
    const priority = table("priority", "f32", [...window.kernel, ...axes.map(() => 1)], (tap) => -tap);
    const winner = max(where(lt(columns, maxima), Number.NEGATIVE_INFINITY, priority), axes, true);
    return [overlapAdd(where(eq(priority, winner), reshape(g, maxima.shape), 0), x.shape, window)];
  });
}

/** Up to this many taps are compared elementwise, which is faster than a short reduction. */
const MAX_UNROLLED_TAPS = 4;

/** Pools one axis at a time, so that most comparisons are between whole rows, and overlapping windows share them. */
function separableMax(x: Node, window: SlidingWindow, fill: number): Node {
  const axes = kernelAxes(window);
  const alongAxis = (partial: Node, axis: number): Node => {
    const only = (values: readonly number[]): number[] => values.map((value, i) => (i === axis ? value : 1));
    const line = slidingWindow(only(window.kernel), { stride: only(window.stride), dilation: only(window.dilation) });
    const taps = patches(partial, line);
    const count = window.kernel[axis];
    if (count > MAX_UNROLLED_TAPS) return max(taps, axes);
    const each = Array.from({ length: count }, (_, tap) => squeeze(slice(taps, axes[axis], tap, tap + 1), axes));
    return each.reduce((a, b) => maximum(a, b));
  };
  return [...axes.keys()].reduce(alongAxis, padConstant(x, window.padding, fill));
}

/** The mean of each window. The divisor counts the input's elements and the `counted` part of the padding. */
export function meanOverWindows(x: Node, window: SlidingWindow, counted: Padding): Node {
  const totals = (values: Node, by: SlidingWindow): Node => sum(patches(values, by), kernelAxes(by));
  const uncounted: Padding = counted.map(([before, after], axis) => [
    window.padding[axis][0] - before,
    window.padding[axis][1] - after,
  ]);
  const present = padConstant(full(x.shape.slice(-counted.length), 1), counted, 1);
  const counts = uncounted.flat().every((side) => side === 0)
    ? elementCount(window.kernel)
    : maximum(totals(present, { ...window, padding: uncounted }), 1);
  return withUpcast(x, (wide) => div(totals(wide, window), counts));
}
