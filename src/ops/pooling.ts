// Max and average pooling. Windows that do not overlap are a reduction over the im2col view of sliding.ts. Those that do
// are pooled one axis at a time, and a long axis in several passes, so that the cost hardly grows with their size.
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { formatShape, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { gradientThrough } from "./autograd.js";
import { withUpcast } from "./cast.js";
import { checkReal } from "./checks.js";
import { add, div, eq, isNotANumber, lt, maximum, sub, where } from "./elementwise.js";
import { table } from "./leaves.js";
import { type Padding, padConstant } from "./rearrange.js";
import { max, sum } from "./reduce.js";
import {
  checkFit,
  checkSpatialRank,
  kernelAxes,
  outputSize,
  overlapAdd,
  type PerAxis,
  padForOutputSize,
  patches,
  perAxis,
  receptiveField,
  type SlidingWindow,
  slack,
  slidingWindow,
} from "./sliding.js";
import { slice } from "./strided.js";
import { expand, full, reshape, squeeze, unsqueeze, withGradient } from "./views.js";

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

function overlaps(window: SlidingWindow): boolean {
  return window.stride.some((step, axis) => receptiveField(window, axis) > step);
}

/** The maximum of each window. As in PyTorch, the first of a tie takes the whole gradient, or else the last NaN. */
export function maxOverWindows(x: Node, window: SlidingWindow, fill = Number.NEGATIVE_INFINITY): Node {
  if (fill !== Number.NEGATIVE_INFINITY)
    return maxOverWindows(padConstant(x, window.padding, fill), {
      ...window,
      padding: window.kernel.map(() => [0, 0]),
    });
  if (overlaps(window)) return withUpcast(x, (wide) => overlappingPool("max", wide, window));
  const result = separableMax(x, window);
  return withGradient(result, [x], (g) => [maxGradient(g, x, result, tapIndices(window.kernel), window)]);
}

const tapIndices = (kernel: Shape): Node => table("taps", "f32", kernel, (tap) => tap);

function maxGradient(g: Node, x: Node, result: Node, indices: Node, window: SlidingWindow): Node {
  const [columns, axes] = [patches(x, window, Number.NEGATIVE_INFINITY), kernelAxes(window)];
  const maxima = reshape(result, result.shape.toSpliced(-axes.length, 0, ...axes.map(() => 1)));
  const taps = reshape(indices, [...window.kernel, ...axes.map(() => 1)]);
  // A NaN ranks above 0 by its tap, and a maximum below 0 by its tap.
  const ranks = where(isNotANumber(columns), taps, where(lt(columns, maxima), Number.NEGATIVE_INFINITY, sub(-1, taps)));
  const best = max(ranks, axes, true);
  const winner = where(lt(best, 0), sub(-1, best), best);
  return overlapAdd(where(eq(taps, winner), reshape(g, maxima.shape), 0), x.shape, window);
}

/** Up to this many taps are compared elementwise, which is faster than a short reduction. */
const MAX_UNROLLED_TAPS = 4;

/** Pools one axis at a time, so that most comparisons are between whole rows, and overlapping windows share them. */
function separableMax(x: Node, window: SlidingWindow): Node {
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
  return [...axes.keys()].reduce(alongAxis, padConstant(x, window.padding, Number.NEGATIVE_INFINITY));
}

const sumOverPatches = (x: Node, window: SlidingWindow): Node => sum(patches(x, window), kernelAxes(window));

const OVER_PATCHES = { max: separableMax, sum: sumOverPatches };

/** The mean of each window. The divisor counts the input's elements and the `counted` part of the padding. */
export function meanOverWindows(x: Node, window: SlidingWindow, counted: Padding): Node {
  const totals = (values: Node, by: SlidingWindow): Node =>
    overlaps(by) ? overlappingPool("sum", values, by) : sumOverPatches(values, by);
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

/** A window along the middle axis of `[outer, length, inner]`. */
export interface PoolAttrs {
  readonly reduction: "max" | "sum";
  readonly taps: number;
  readonly stride: number;
  readonly dilation: number;
  readonly padding: Padding[number];
}

/** Over rows this long, a short window's taps stream faster than a kernel can transpose the rows. */
const LONG_ROW = 256;

function overlappingPool(reduction: PoolAttrs["reduction"], x: Node, window: SlidingWindow): Node {
  const byAxis = ([input]: readonly Node[]): Node => poolEachAxis(reduction, input, window);
  if (x.shape[x.rank - 1] < LONG_ROW || window.kernel.some((taps) => taps > MAX_UNROLLED_TAPS)) return byAxis([x]);
  return withGradient(OVER_PATCHES[reduction](x, window), [x], (g) => gradientThrough(g, [x], byAxis));
}

/** The last axis goes first, so that a tie is won by the first element in row-major order. */
function poolEachAxis(reduction: PoolAttrs["reduction"], x: Node, window: SlidingWindow): Node {
  return window.kernel.reduceRight((partial: Node, taps, index) => {
    const [stride, dilation, padding] = [window.stride[index], window.dilation[index], window.padding[index]];
    if (taps === 1 && stride === 1 && padding.every((side) => side === 0)) return partial;
    const [{ shape }, axis] = [partial, x.rank - window.kernel.length + index];
    const lines = reshape(partial, [
      elementCount(shape.slice(0, axis)),
      shape[axis],
      elementCount(shape.slice(axis + 1)),
    ]);
    const pooled = poolLines(lines, { reduction, taps, stride, dilation, padding });
    return reshape(pooled, shape.with(axis, pooled.shape[1]));
  }, x);
}

/** Where more windows than this cover each element, another pass costs less than the taps that it saves. */
const MAX_OVERLAP = 16;
const BLOCKS_PER_PASS = 8;

/** A long window is a few blocks, which a first pass pools, and which the windows then share. */
function poolLines(x: Node, attrs: PoolAttrs): Node {
  const { reduction, taps, stride, dilation } = attrs;
  if (taps <= MAX_OVERLAP * stride) return apply(poolOp, [x], attrs);
  const blockTaps = stride * Math.floor(taps / stride / BLOCKS_PER_PASS);
  const [blocks, rest, spacing] = [Math.floor(taps / blockTaps), taps % blockTaps, (blockTaps * dilation) / stride];
  const joined = (firstTaps: number): Node =>
    apply(poolOp, [poolLines(x, { ...attrs, taps: firstTaps })], {
      reduction,
      taps: blocks,
      stride: 1,
      dilation: spacing,
      padding: [0, 0],
    });
  // A maximum's blocks may overlap, and so cover the rest.
  if (reduction === "max" || rest === 0) return joined(blockTaps + rest);
  const [, outputs] = poolOp.infer([x], attrs).shape;
  const ofRest = slice(poolLines(x, { ...attrs, taps: rest }), 1, blocks * spacing, blocks * spacing + outputs);
  return add(slice(joined(blockTaps), 1, 0, outputs), ofRest);
}

function windowOf({ taps, stride, dilation, padding }: PoolAttrs): SlidingWindow {
  return { kernel: [taps, 1], stride: [stride, 1], dilation: [dilation, 1], padding: [padding, [0, 0]] };
}

export const poolOp: Op<PoolAttrs> = {
  name: "pool",
  kind: "opaque",
  infallible: true,
  infer: ([{ dtype, shape }], attrs) => ({ dtype, shape: [shape[0], ...outputSize(shape, windowOf(attrs))] }),
  cost: ({ size, attrs }) => ({ flops: size * attrs.taps }),
  gradient(g, { inputs: [x], attrs }) {
    const inputs = attrs.reduction === "max" ? [g, x, tapIndices([attrs.taps])] : [g];
    return [apply(poolGradientOp, inputs, { ...attrs, length: x.shape[1] })];
  },
  decompose: ([x], attrs) => OVER_PATCHES[attrs.reduction](x, windowOf(attrs)),
};

interface PoolGradientAttrs extends PoolAttrs {
  /** Of the pool's input. */
  readonly length: number;
}

/** Takes the gradient of the pool's result, and for a maximum also its input and the taps' indices. */
export const poolGradientOp: Op<PoolGradientAttrs> = {
  name: "poolGradient",
  kind: "opaque",
  infallible: true,
  infer: ([{ dtype, shape }], { length }) => ({ dtype, shape: shape.with(1, length) }),
  cost: ({ inputs: [g], attrs }) => ({ flops: g.size * attrs.taps }),
  gradient: (g, { inputs, attrs }) => gradientThrough(g, inputs, (aliases) => composedGradient(aliases, attrs)),
  decompose: composedGradient,
};

function composedGradient([g, x, indices]: readonly Node[], attrs: PoolGradientAttrs): Node {
  const window = windowOf(attrs);
  if (attrs.reduction === "max") return maxGradient(g, x, separableMax(x, window), indices, window);
  const spread = expand(unsqueeze(g, 1), g.shape.toSpliced(1, 0, attrs.taps));
  return overlapAdd(spread, g.shape.with(1, attrs.length), window);
}
