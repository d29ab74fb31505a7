import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { formatShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { withGradient } from "./aliases.js";
import { div, maximum } from "./arithmetic.js";
import { type Padding, padConstant } from "./assemble.js";
import { widely } from "./cast.js";
import { checkReal } from "./checks.js";
import { eq, lt, where } from "./compare.js";
import { table } from "./leaves.js";
import { max, sum } from "./reduce.js";
import {
  checkFit,
  checkSpatialRank,
  extendedTo,
  kernelAxes,
  overlapAdd,
  type PerAxis,
  patches,
  perAxis,
  type Sliding,
  sliding,
  travel,
} from "./sliding.js";
import { full, reshape, slice, squeeze } from "./views.js";

/** So many are compared elementwise, which is faster than a short reduction. */
const FEW_TAPS = 4;

/** One axis at a time, so that most comparisons are between whole rows, and overlapping patches share them. */
function separableMaxima(x: Node, slide: Sliding, fill: number): Node {
  const axes = kernelAxes(slide);
  const alongAxis = (partial: Node, axis: number): Node => {
    const only = (values: readonly number[]): number[] => values.map((value, i) => (i === axis ? value : 1));
    const line = sliding(only(slide.kernel), { stride: only(slide.stride), dilation: only(slide.dilation) });
    const taps = patches(partial, line);
    const count = slide.kernel[axis];
    if (count > FEW_TAPS) return max(taps, axes);
    const each = Array.from({ length: count }, (_, tap) => squeeze(slice(taps, axes[axis], tap, tap + 1), axes));
    return each.reduce((a, b) => maximum(a, b));
  };
  return [...axes.keys()].reduce(alongAxis, padConstant(x, slide.padding, fill));
}

/** The largest element of each patch. Of equal ones, the first takes the whole gradient. */
export function patchMaxima(x: Node, slide: Sliding, fill = Number.NEGATIVE_INFINITY): Node {
  const result = separableMaxima(x, slide, fill);
  return withGradient(result, [x], (g) => {
    const [columns, axes] = [patches(x, slide, fill), kernelAxes(slide)];
    const maxima = reshape(result, result.shape.toSpliced(-axes.length, 0, ...axes.map(() => 1)));
    const priority = table("priority", "f32", [...slide.kernel, ...axes.map(() => 1)], (tap) => -tap);
    const winner = max(where(lt(columns, maxima), Number.NEGATIVE_INFINITY, priority), axes, true);
    return [overlapAdd(where(eq(priority, winner), reshape(g, maxima.shape), 0), x.shape, slide)];
  });
}

/** The mean of each patch. It counts the input's elements, and the `counted` part of the padding. */
export function patchMeans(x: Node, slide: Sliding, counted: Padding): Node {
  const totals = (values: Node, by: Sliding): Node => sum(patches(values, by), kernelAxes(by));
  const uncounted: Padding = counted.map(([before, after], axis) => [
    slide.padding[axis][0] - before,
    slide.padding[axis][1] - after,
  ]);
  const present = padConstant(full(x.shape.slice(-counted.length), 1), counted, 1);
  const counts = uncounted.flat().every((side) => side === 0)
    ? elementCount(slide.kernel)
    : maximum(totals(present, { ...slide, padding: uncounted }), 1);
  return widely(x, (wide) => div(totals(wide, slide), counts));
}

export interface PoolSettings {
  readonly stride?: PerAxis;
  readonly padding?: PerAxis;
  readonly dilation?: PerAxis;
  readonly ceilMode?: boolean;
  readonly countIncludePad?: boolean;
}

/** With a last, partial place on each axis, unless that would start beyond the input. */
function roundedUp(shape: Shape, slide: Sliding): Sliding {
  const extents = shape.slice(-slide.kernel.length);
  const places = travel(shape, slide).map((distance, axis) => {
    const step = slide.stride[axis];
    const moves = Math.ceil(distance / step);
    return moves * step < extents[axis] + slide.padding[axis][0] ? moves + 1 : moves;
  });
  return places.some((count) => count < 1) ? slide : extendedTo(places, shape, slide);
}

function poolSliding(axes: number, x: Node, size: PerAxis, settings: PoolSettings): Sliding {
  checkReal("the input", x);
  checkSpatialRank(x, axes);
  const kernel = perAxis("the kernel size", size, axes, 1);
  const padding = perAxis("padding", settings.padding ?? 0, axes, 0);
  if (padding.some((side, axis) => 2 * side > kernel[axis]))
    refuse("ARGUMENT", `padding ${formatShape(padding)} may be at most half of the kernel ${formatShape(kernel)}`);
  const slide = sliding(kernel, { stride: settings.stride ?? kernel, padding, dilation: settings.dilation });
  return checkFit(x.shape, settings.ceilMode ? roundedUp(x.shape, slide) : slide);
}

export function maxPool(axes: number, x: Node, size: PerAxis, settings: PoolSettings): Node {
  return patchMaxima(x, poolSliding(axes, x, size, settings));
}

export function averagePool(axes: number, x: Node, size: PerAxis, settings: PoolSettings): Node {
  const slide = poolSliding(axes, x, size, settings);
  const counted: Padding = slide.padding.map(([side]) => (settings.countIncludePad === false ? [0, 0] : [side, side]));
  return patchMeans(x, slide, counted);
}
