// A kernel that slides over the last axes of a tensor: what convolution, pooling, unfold and fold have in common.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { denseStrides, formatShape, type Layout, type Shape, sameShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { type Padding, padConstant } from "./assemble.js";
import { widely } from "./cast.js";
import { reshape } from "./views.js";
import { readWindow, scatterWindow } from "./windows.js";

/** One number for all spatial axes, or one for each. */
export type PerAxis = number | readonly number[];

export interface SlidingSettings {
  readonly stride?: PerAxis;
  readonly padding?: PerAxis | "same";
  readonly dilation?: PerAxis;
}

export interface Sliding {
  readonly kernel: Shape;
  readonly stride: readonly number[];
  readonly dilation: readonly number[];
  readonly padding: Padding;
}

export function forEachAxis(name: string, value: PerAxis, axes: number): readonly number[] {
  const list: readonly number[] = Array.isArray(value) ? value : new Array(axes).fill(value);
  if (list.length !== axes) refuse("ARGUMENT", `${name} needs one number or ${axes}, not ${formatShape(list)}`);
  return list;
}

export function perAxis(name: string, value: PerAxis, axes: number, least: number): number[] {
  return forEachAxis(name, value, axes).map((each) => checkInteger(name, each, least));
}

export function sliding(kernel: Shape, settings: SlidingSettings): Sliding {
  const stride = perAxis("stride", settings.stride ?? 1, kernel.length, 1);
  const dilation = perAxis("dilation", settings.dilation ?? 1, kernel.length, 1);
  if (settings.padding !== "same") {
    const sides = perAxis("padding", settings.padding ?? 0, kernel.length, 0);
    return { kernel, stride, dilation, padding: sides.map((side) => [side, side]) };
  }
  if (stride.some((step) => step !== 1)) refuse("ARGUMENT", 'padding "same" needs a stride of 1');
  const totals = kernel.map((extent, axis) => (extent - 1) * dilation[axis]);
  return { kernel, stride, dilation, padding: totals.map((total) => [Math.floor(total / 2), Math.ceil(total / 2)]) };
}

/** How many elements of an axis the kernel covers, from its first place to its last. */
export function reach({ kernel, stride, dilation }: Sliding, axis: number, places = 1): number {
  return (places - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1;
}

function paddedShape(shape: Shape, { padding }: Sliding): Shape {
  const leading = shape.length - padding.length;
  return [
    ...shape.slice(0, leading),
    ...padding.map(([before, after], axis) => before + shape[leading + axis] + after),
  ];
}

/** How far the kernel can move on each axis; negative where it does not fit. */
export function travel(shape: Shape, slide: Sliding): number[] {
  return paddedShape(shape, slide)
    .slice(-slide.kernel.length)
    .map((extent, axis) => extent - reach(slide, axis));
}

/** How many places the kernel takes on each axis; below 1 where it does not fit. */
export function placements(shape: Shape, slide: Sliding): number[] {
  return travel(shape, slide).map((distance, axis) => Math.floor(distance / slide.stride[axis]) + 1);
}

/** With as much more padding at the far ends as the kernel needs to take this many places. */
export function extendedTo(places: readonly number[], shape: Shape, slide: Sliding): Sliding {
  const missing = travel(shape, slide).map((distance, axis) => (places[axis] - 1) * slide.stride[axis] - distance);
  const padding: Padding = slide.padding.map(([before, after], axis) => [before, after + Math.max(0, missing[axis])]);
  return { ...slide, padding };
}

/** Why the kernel has no place on this shape, if it has none. */
export function misfit(shape: Shape, slide: Sliding): string | undefined {
  if (travel(shape, slide).every((distance) => distance >= 0)) return undefined;
  return `a kernel of ${slide.kernel.join(" x ")} does not fit into ${shape.slice(-slide.kernel.length).join(" x ")}`;
}

export function checkFit(shape: Shape, slide: Sliding): Sliding {
  const reason = misfit(shape, slide);
  return reason === undefined ? slide : refuse("SHAPE", `${reason}, the last axes of shape ${formatShape(shape)}`);
}

/** An input has channels and spatial axes, and may have a batch axis. */
export function checkSpatialRank(x: Node, axes: number): void {
  if (x.rank !== axes + 1 && x.rank !== axes + 2)
    refuse("SHAPE", `the input needs ${axes + 1} or ${axes + 2} axes, but has shape ${formatShape(x.shape)}`);
}

/**
 * Where the patches lie in the padded tensor. Each kernel axis is cut into runs as long as the stride, if it can be.
 * Runs do not overlap from place to place, so adding patches back takes a pass for each run, and not for each element.
 */
function patchWindow(shape: Shape, slide: Sliding): Layout {
  const { kernel, stride, dilation } = slide;
  const leading = shape.length - kernel.length;
  const strides = denseStrides(paddedShape(shape, slide));
  const spatial = strides.slice(leading);
  const taps = kernel.flatMap((extent, axis) => {
    const [run, step] = [stride[axis], spatial[axis] * dilation[axis]];
    const hasRuns = dilation[axis] === 1 && run > 1 && run < extent && extent % run === 0;
    return hasRuns
      ? [
          { extent: extent / run, step: run * step },
          { extent: run, step },
        ]
      : [{ extent, step }];
  });
  return {
    shape: [...shape.slice(0, leading), ...taps.map(({ extent }) => extent), ...placements(shape, slide)],
    strides: [
      ...strides.slice(0, leading),
      ...taps.map(({ step }) => step),
      ...spatial.map((step, axis) => step * stride[axis]),
    ],
    offset: 0,
  };
}

/** A view of `[...leading, ...spatial]` as `[...leading, ...kernel, ...placements]`. */
export function patches(x: Node, slide: Sliding, fill = 0): Node {
  const window = readWindow(padConstant(x, slide.padding, fill), patchWindow(x.shape, slide));
  return reshape(window, [...x.shape.slice(0, -slide.kernel.length), ...slide.kernel, ...placements(x.shape, slide)]);
}

/** The kernel's axes among those of the patches. */
export function kernelAxes({ kernel }: Sliding): number[] {
  return kernel.map((_, axis) => axis - 2 * kernel.length);
}

/** The transpose of `patches`: a tensor of `shape`, with the sum of the values that lie over each element. */
export function overlapAdd(values: Node, shape: Shape, slide: Sliding): Node {
  const window = patchWindow(shape, slide);
  return withinPadding(shape, slide, (padded) => scatterWindow(reshape(values, window.shape), padded, window));
}

/** A tensor of `shape`, cut from one that is made with the padding around it. */
export function withinPadding(shape: Shape, slide: Sliding, make: (padded: Shape) => Node): Node {
  const padded = make(paddedShape(shape, slide));
  const strides = denseStrides(padded.shape);
  const spatial = strides.slice(-slide.kernel.length);
  const offset = slide.padding.reduce((total, [before], axis) => total + before * spatial[axis], 0);
  return sameShape(padded.shape, shape) ? padded : readWindow(padded, { shape, strides, offset });
}

/** `[...batch, channels, height, width]` as `[...batch, channels * kernel, placements]`. */
export function unfold(x: Node, kernel: PerAxis, settings: SlidingSettings): Node {
  checkSpatialRank(x, 2);
  const slide = checkFit(x.shape, sliding(perAxis("the kernel size", kernel, 2, 1), settings));
  const depth = x.shape[x.rank - 3] * elementCount(slide.kernel);
  return reshape(patches(x, slide), [...x.shape.slice(0, -3), depth, elementCount(placements(x.shape, slide))]);
}

/** The transpose of `unfold`. */
export function fold(columns: Node, size: PerAxis, kernel: PerAxis, settings: SlidingSettings): Node {
  checkSpatialRank(columns, 1);
  const spatial = perAxis("the output size", size, 2, 1);
  const slide = checkFit(spatial, sliding(perAxis("the kernel size", kernel, 2, 1), settings));
  const [taps, places] = [elementCount(slide.kernel), elementCount(placements(spatial, slide))];
  const [depth, count] = columns.shape.slice(-2);
  if (depth % taps !== 0 || count !== places) {
    const wanted = `[batch, channels * ${taps}, ${places}]`;
    refuse("SHAPE", `an output of ${spatial.join(" x ")} needs columns ${wanted}, not ${formatShape(columns.shape)}`);
  }
  return widely(columns, (wide) => overlapAdd(wide, [...wide.shape.slice(0, -2), depth / taps, ...spatial], slide));
}
