// Resizing and adaptive average pooling, by separable resampling. The host computes each axis's taps (an index and a
// weight), and the graph gathers those rows and sums them. Whole-number ratios become a broadcast or a mean.
import { checkChoice } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount, isQuantized } from "../dtypes/layout.js";
import { formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { cast, withUpcast } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import { eq, mul, where } from "./elementwise.js";
import { takeRows } from "./indexing.js";
import { table } from "./leaves.js";
import { mean, sum } from "./reduce.js";
import { broadcastPerAxis, checkSpatialRank, type PerAxis, perAxis } from "./sliding.js";
import { expand, moveAxis, reshape, unsqueeze } from "./views.js";

const MODES = ["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"] as const;
type InterpolationMode = (typeof MODES)[number];

/** The modes that apply a filter, and how many spatial axes each is for. */
const FILTERED_AXES: Partial<Record<InterpolationMode, number>> = { linear: 1, bilinear: 2, trilinear: 3, bicubic: 2 };

export interface InterpolateSettings {
  readonly size?: PerAxis;
  readonly scaleFactor?: PerAxis;
  readonly mode?: InterpolationMode;
  readonly alignCorners?: boolean;
  readonly antialias?: boolean;
}

export function interpolate(x: Node, settings: InterpolateSettings): Node {
  const { size, scaleFactor, mode = "nearest" } = settings;
  checkRank("the input", x, 3);
  const axes = x.rank - 2;
  const wanted = FILTERED_AXES[checkChoice("mode", mode, MODES)];
  if (wanted !== undefined && wanted !== axes)
    refuse("SHAPE", `mode "${mode}" needs an input of ${wanted + 2} axes, not shape ${formatShape(x.shape)}`);
  if (wanted === undefined && (settings.alignCorners || settings.antialias))
    refuse("ARGUMENT", `alignCorners and antialias apply to the linear and cubic modes, not to "${mode}"`);
  if ((size === undefined) === (scaleFactor === undefined)) refuse("ARGUMENT", "needs either size or scaleFactor");

  const extents = spatialExtents(x, axes);
  const factors = scaleFactor === undefined ? [] : broadcastPerAxis("scaleFactor", scaleFactor, axes);
  const sizes =
    size === undefined
      ? perAxis(
          "the size that scaleFactor gives",
          extents.map((extent, axis) => Math.floor(extent * factors[axis])),
          axes,
          1,
        )
      : perAxis("size", size, axes, 1);
  const taps = extents.map((extent, axis) => tapsFor(extent, sizes[axis], factors.at(axis), settings));
  if (mode === "nearest" || mode === "nearest-exact") return resample(x, taps);
  checkReal("the input", x);
  return withUpcast(x, (wide) => resample(wide, taps));
}

export function adaptiveAveragePool(axes: number, x: Node, size: PerAxis): Node {
  checkReal("the input", x);
  checkSpatialRank(x, axes);
  const sizes = perAxis("the output size", size, axes, 1);
  const taps = spatialExtents(x, axes).map((extent, axis) => areaTaps(extent, sizes[axis]));
  const spatial = sizes.map((_, axis) => axis - axes);
  const isGlobal = sizes.every((size) => size === 1);
  return withUpcast(x, (wide) => (isGlobal ? mean(wide, spatial, true) : resample(wide, taps)));
}

function spatialExtents(x: Node, axes: number): number[] {
  const extents = x.shape.slice(-axes);
  if (extents.includes(0)) refuse("SHAPE", `cannot resize an empty axis of shape ${formatShape(x.shape)}`);
  return extents;
}

function tapsFor(extent: number, size: number, factor: number | undefined, settings: InterpolateSettings): Taps {
  const { mode = "nearest", alignCorners = false, antialias = false } = settings;
  if (mode === "area" || (size === extent && mode !== "nearest-exact")) return areaTaps(extent, size);
  const scale = factor === undefined ? extent / size : 1 / factor;
  if (mode === "nearest" || mode === "nearest-exact") {
    // Which element is nearest depends on PyTorch's rounding to f32.
    return nearestTaps(extent, size, (i) => Math.fround((mode === "nearest" ? i : i + 0.5) * Math.fround(scale)));
  }
  const step = !alignCorners ? scale : size > 1 ? (extent - 1) / (size - 1) : 0;
  const filter = mode === "bicubic" ? cubic(antialias ? -0.5 : -0.75) : TRIANGLE;
  return antialias
    ? antialiasedTaps(extent, sourceCoordinates(size, step, false), filter, step)
    : filterTaps(extent, sourceCoordinates(size, step, alignCorners), filter);
}

type Tap = readonly [index: number, weight: number];

/** The taps of each output element of an axis. The weights of each add up to 1. */
export type Taps = readonly (readonly Tap[])[];

/** A weight for each distance from the centre, which is zero from `radius` on. */
export interface ResamplingFilter {
  readonly radius: number;
  weight(distance: number): number;
}

export const TRIANGLE: ResamplingFilter = { radius: 1, weight: (distance) => 1 - distance };

/** Keys' cubic convolution kernel. `slope` is its derivative at a distance of 1, usually called `a`. */
export function cubic(slope: number): ResamplingFilter {
  return {
    radius: 2,
    weight: (d) => (d < 1 ? (d - 1) * ((slope + 2) * d * d - d - 1) : slope * (d - 1) * (d - 2) ** 2),
  };
}

function sampleFilter(centre: number, { radius, weight }: ResamplingFilter, width = 1): Tap[] {
  const taps: Tap[] = [];
  for (let index = Math.floor(centre - radius * width) + 1; index < centre + radius * width; index++)
    taps.push([index, weight(Math.abs(index - centre) / width)]);
  return taps;
}

/** The input coordinate of each output element, where outputs are `step` apart. */
export function sourceCoordinates(size: number, step: number, alignCorners: boolean): number[] {
  return Array.from({ length: size }, (_, i) => (alignCorners ? i * step : (i + 0.5) * step - 0.5));
}

export function nearestTaps(extent: number, size: number, position: (index: number) => number): Taps {
  return Array.from({ length: size }, (_, i) => [[Math.min(Math.floor(position(i)), extent - 1), 1]]);
}

/** Indices beyond the ends are clamped to the edge. */
export function filterTaps(extent: number, at: readonly number[], filter: ResamplingFilter): Taps {
  return at.map((centre) =>
    sampleFilter(centre, filter).map(([index, weight]) => [Math.min(Math.max(index, 0), extent - 1), weight]),
  );
}

/** When shrinking, the filter widens with the step. It is cut off at the edges and renormalised. */
export function antialiasedTaps(extent: number, at: readonly number[], filter: ResamplingFilter, step: number): Taps {
  return at.map((centre) => {
    const inside = sampleFilter(centre, filter, Math.max(1, step)).filter(([index]) => index >= 0 && index < extent);
    const total = inside.reduce((partial, [, weight]) => partial + weight, 0);
    return inside.map(([index, weight]) => [index, weight / total]);
  });
}

/** Adaptive average pooling: each output is the mean of the inputs that its interval touches. */
function areaTaps(extent: number, size: number): Taps {
  return Array.from({ length: size }, (_, i) => {
    const start = Math.floor((i * extent) / size);
    const length = Math.ceil(((i + 1) * extent) / size) - start;
    return Array.from({ length }, (_, tap): Tap => [start + tap, 1 / length]);
  });
}

/** Resizes the last axes, one for each list of taps. The result has the dtype of `x`, or f32 for a quantised one. */
export function resample(x: Node, taps: readonly Taps[]): Node {
  const first = x.rank - taps.length;
  const dtype = isQuantized(x.dtype) ? "f32" : x.dtype;
  // The innermost axis costs two transposes, so it is resized when the tensor is smallest.
  const shrinks = (axis: number): boolean => taps[axis].length < x.shape[first + axis];
  const outer = [...taps.keys()].slice(0, -1);
  const order = [...outer.filter(shrinks), taps.length - 1, ...outer.filter((axis) => !shrinks(axis))];
  const resized = order.reduce((part: Node, axis) => resampleAxis(part, first + axis, taps[axis]), cast(x, dtype));
  return cast(resized, dtype);
}

function resampleAxis(x: Node, axis: number, taps: Taps): Node {
  const [extent, size] = [x.shape[axis], taps.length];
  const [repeats, merged] = [size / extent, extent / size];
  if (Number.isInteger(repeats) && taps.every((each, i) => each.length === 1 && each[0][0] === Math.floor(i / repeats)))
    return reshape(expand(unsqueeze(x, axis + 1), x.shape.toSpliced(axis + 1, 0, repeats)), x.shape.with(axis, size));
  const isBoxFilter = (each: Taps[number], i: number): boolean =>
    each.length === merged && each.every(([index, weight], tap) => index === i * merged + tap && weight === 1 / merged);
  if (taps.every(isBoxFilter)) return mean(reshape(x, x.shape.toSpliced(axis, 1, size, merged)), axis + 1);
  if (axis < x.rank - 1) return blendRows(x, axis, taps);
  return moveAxis(blendRows(moveAxis(x, -1, -2), axis - 1, taps), -2, -1);
}

/** Gathers whole rows, so the axis must not be the innermost. */
function blendRows(x: Node, axis: number, taps: Taps): Node {
  const [outer, inner] = [x.shape.slice(0, axis), x.shape.slice(axis + 1)].map(elementCount);
  const [size, count] = [taps.length, taps.reduce((longest, each) => Math.max(longest, each.length), 0)];
  const padded = taps.flatMap((each) => Array.from({ length: count }, (_, tap): Tap => each[tap] ?? [each[0][0], 0]));
  const column = (part: 0 | 1, dtype: Node["dtype"], shape: number[]): Node => {
    const values = padded.map((tap) => tap[part]);
    return table(`taps ${values}`, dtype, shape, (index) => values[index]);
  };
  const rows = takeRows(reshape(x, [outer, x.shape[axis], inner]), column(0, "i32", [size * count]));
  if (count === 1) return reshape(rows, x.shape.with(axis, size));
  const weights = column(1, rows.dtype, [size, count, 1]);
  const gathered = reshape(rows, [outer, size, count, inner]);
  // A tap of zero weight must pass nothing, forwards or backwards, but zero times an infinity is NaN.
  const masked = padded.some(([, weight]) => weight === 0) ? where(eq(weights, 0), 0, gathered) : gathered;
  return reshape(sum(mul(masked, weights), 2), x.shape.with(axis, size));
}
