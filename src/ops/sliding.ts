// The geometry of a window that slides over the last axes of a tensor, shared by convolution and pooling. Also im2col
// (`patches`, `unfold`), which is a strided view here, and col2im (`overlapAdd`, `fold`).
import { checkChoice, checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { denseStrides, formatShape, type Layout, type Shape, sameShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { withUpcast } from "./cast.js";
import { type Padding, padConstant } from "./rearrange.js";
import { asStrided, asStridedGradient } from "./strided.js";
import { reshape } from "./views.js";

/** One number for all spatial axes, or one for each. */
export type PerAxis = number | readonly number[];

/** As `PerAxis`, but an axis may have its own amounts before and after. */
type Margins = number | readonly (number | readonly [before: number, after: number])[];

export interface SlidingSettings {
  readonly stride?: PerAxis;
  readonly padding?: Margins | "same" | "valid";
  readonly dilation?: PerAxis;
}

export interface SlidingWindow {
  readonly kernel: Shape;
  readonly stride: readonly number[];
  readonly dilation: readonly number[];
  readonly padding: Padding;
}

export function broadcastPerAxis<T>(name: string, value: number | readonly T[], axes: number): readonly (T | number)[] {
  const list: readonly (T | number)[] = Array.isArray(value) ? value : new Array(axes).fill(value);
  if (list.length !== axes) refuse("ARGUMENT", `${name} needs one number or ${axes}, not [${list.join(", ")}]`);
  return list;
}

export function perAxis(name: string, value: PerAxis, axes: number, min: number): number[] {
  return broadcastPerAxis(name, value, axes).map((each) => checkInteger(name, each, min));
}

export function slidingWindow(kernel: Shape, settings: SlidingSettings): SlidingWindow {
  const stride = perAxis("stride", settings.stride ?? 1, kernel.length, 1);
  const dilation = perAxis("dilation", settings.dilation ?? 1, kernel.length, 1);
  const padding = settings.padding ?? 0;
  if (typeof padding !== "string") return { kernel, stride, dilation, padding: sidesOf(padding, kernel.length) };
  if (checkChoice("padding", padding, ["same", "valid"]) === "valid")
    return { kernel, stride, dilation, padding: sidesOf(0, kernel.length) };
  if (stride.some((step) => step !== 1)) refuse("ARGUMENT", 'padding "same" needs a stride of 1');
  const totals = kernel.map((extent, axis) => (extent - 1) * dilation[axis]);
  return { kernel, stride, dilation, padding: totals.map((total) => [Math.floor(total / 2), Math.ceil(total / 2)]) };
}

function sidesOf(margins: Margins, axes: number): Padding {
  return broadcastPerAxis("padding", margins, axes).map((margin) => {
    const sides: readonly number[] = Array.isArray(margin) ? margin : new Array(2).fill(margin);
    if (sides.length !== 2)
      refuse("ARGUMENT", `an axis's padding is a number or [before, after], not ${formatShape(sides)}`);
    return [checkInteger("padding", sides[0], 0), checkInteger("padding", sides[1], 0)];
  });
}

/** How many input elements of an axis lie under this many consecutive outputs. */
export function receptiveField({ kernel, stride, dilation }: SlidingWindow, axis: number, outputs = 1): number {
  return (outputs - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1;
}

function paddedShape(shape: Shape, { padding }: SlidingWindow): Shape {
  const leading = shape.length - padding.length;
  return [
    ...shape.slice(0, leading),
    ...padding.map(([before, after], axis) => before + shape[leading + axis] + after),
  ];
}

/** On each axis, the padded size minus the dilated kernel's size. It is negative where the kernel does not fit. */
export function slack(shape: Shape, window: SlidingWindow): number[] {
  return paddedShape(shape, window)
    .slice(-window.kernel.length)
    .map((extent, axis) => extent - receptiveField(window, axis));
}

/** The output size on each spatial axis. It is below 1 where the kernel does not fit. */
export function outputSize(shape: Shape, window: SlidingWindow): number[] {
  return slack(shape, window).map((distance, axis) => Math.floor(distance / window.stride[axis]) + 1);
}

/** Adds as much padding at the far ends as this output size needs. */
export function padForOutputSize(outputs: readonly number[], shape: Shape, window: SlidingWindow): SlidingWindow {
  const missing = slack(shape, window).map((distance, axis) => (outputs[axis] - 1) * window.stride[axis] - distance);
  const padding: Padding = window.padding.map(([before, after], axis) => [before, after + Math.max(0, missing[axis])]);
  return { ...window, padding };
}

/** The reason why the kernel does not fit this shape, or undefined if it fits. */
export function fitError(shape: Shape, window: SlidingWindow): string | undefined {
  if (slack(shape, window).every((distance) => distance >= 0)) return undefined;
  return `a kernel of ${window.kernel.join(" x ")} does not fit into ${shape.slice(-window.kernel.length).join(" x ")}`;
}

export function checkFit(shape: Shape, window: SlidingWindow): SlidingWindow {
  const reason = fitError(shape, window);
  return reason === undefined ? window : refuse("SHAPE", `${reason}, the last axes of shape ${formatShape(shape)}`);
}

/** An input has channels and spatial axes, and may have a batch axis. */
export function checkSpatialRank(x: Node, axes: number): void {
  if (x.rank !== axes + 1 && x.rank !== axes + 2)
    refuse("SHAPE", `the input needs ${axes + 1} or ${axes + 2} axes, but has shape ${formatShape(x.shape)}`);
}

/**
 * The im2col view of the padded tensor. Where possible, each kernel axis is split into runs of taps as long as the
 * stride. One run does not overlap itself from output to output, so col2im takes a pass for each run, not each tap.
 */
function patchLayout(shape: Shape, window: SlidingWindow): Layout {
  const { kernel, stride, dilation } = window;
  const leading = shape.length - kernel.length;
  const strides = denseStrides(paddedShape(shape, window));
  const spatial = strides.slice(leading);
  const taps = kernel.flatMap((extent, axis) => {
    const [run, step] = [stride[axis], spatial[axis] * dilation[axis]];
    const hasRuns = dilation[axis] === 1 && run > 1 && run < extent && extent % run === 0;
    const withinRun = { extent: run, step };
    return hasRuns ? [{ extent: extent / run, step: run * step }, withinRun] : [{ extent, step }];
  });
  return {
    shape: [...shape.slice(0, leading), ...taps.map(({ extent }) => extent), ...outputSize(shape, window)],
    strides: [
      ...strides.slice(0, leading),
      ...taps.map(({ step }) => step),
      ...spatial.map((step, axis) => step * stride[axis]),
    ],
    offset: 0,
  };
}

/** im2col: a view of `[...leading, ...spatial]` as `[...leading, ...kernel, ...outputSize]`. */
export function patches(x: Node, window: SlidingWindow, fill = 0): Node {
  const view = asStrided(padConstant(x, window.padding, fill), patchLayout(x.shape, window));
  return reshape(view, [...x.shape.slice(0, -window.kernel.length), ...window.kernel, ...outputSize(x.shape, window)]);
}

/** The kernel's axes in the result of `patches`, counted from the end. */
export function kernelAxes({ kernel }: SlidingWindow): number[] {
  return kernel.map((_, axis) => axis - 2 * kernel.length);
}

/** col2im, the transpose of `patches`: sums the values that lie over each element of a tensor of `shape`. */
export function overlapAdd(values: Node, shape: Shape, window: SlidingWindow): Node {
  const layout = patchLayout(shape, window);
  return cropPadding(shape, window, (padded) => asStridedGradient(reshape(values, layout.shape), padded, layout));
}

/** Makes a tensor of the padded shape, and crops it to `shape`. */
export function cropPadding(shape: Shape, window: SlidingWindow, make: (padded: Shape) => Node): Node {
  const padded = make(paddedShape(shape, window));
  const strides = denseStrides(padded.shape);
  const spatial = strides.slice(-window.kernel.length);
  const offset = window.padding.reduce((total, [before], axis) => total + before * spatial[axis], 0);
  return sameShape(padded.shape, shape) ? padded : asStrided(padded, { shape, strides, offset });
}

/** `[...batch, channels, height, width]` as `[...batch, channels * taps, output positions]`. */
export function unfold(x: Node, kernel: PerAxis, settings: SlidingSettings): Node {
  checkSpatialRank(x, 2);
  const window = checkFit(x.shape, slidingWindow(perAxis("the kernel size", kernel, 2, 1), settings));
  const depth = x.shape[x.rank - 3] * elementCount(window.kernel);
  return reshape(patches(x, window), [...x.shape.slice(0, -3), depth, elementCount(outputSize(x.shape, window))]);
}

/** The transpose of `unfold`. */
export function fold(columns: Node, size: PerAxis, kernel: PerAxis, settings: SlidingSettings): Node {
  checkSpatialRank(columns, 1);
  const spatial = perAxis("the output size", size, 2, 1);
  const window = checkFit(spatial, slidingWindow(perAxis("the kernel size", kernel, 2, 1), settings));
  const [taps, outputs] = [elementCount(window.kernel), elementCount(outputSize(spatial, window))];
  const [depth, count] = columns.shape.slice(-2);
  if (depth % taps !== 0 || count !== outputs) {
    const wanted = `[batch, channels * ${taps}, ${outputs}]`;
    refuse("SHAPE", `an output of ${spatial.join(" x ")} needs columns ${wanted}, not ${formatShape(columns.shape)}`);
  }
  return withUpcast(columns, (wide) =>
    overlapAdd(wide, [...wide.shape.slice(0, -2), depth / taps, ...spatial], window),
  );
}
