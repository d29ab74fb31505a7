import { elementCount } from "../../dtypes/layout.js";
import { offsetBy, type Pointer, type Range, type Strided, splitRange } from "../task.js";

/** At place `p`, tap `t` lies over input element `p * stride + t * dilation - before`, or over a zero. */
export interface Axis {
  readonly extent: number;
  readonly places: number;
  readonly taps: number;
  readonly stride: number;
  readonly dilation: number;
  readonly before: number;
}

export interface Geometry {
  /** The batch is the first, with one tap. */
  readonly axes: readonly Axis[];
  readonly groups: number;
  /** In each group. */
  readonly channels: number;
  readonly outputs: number;
}

/** An input or a result in f32. Its strides follow the axes. */
export interface Images extends Strided {
  readonly channelStride: number;
}

/** The weights are dense, and so is the result. */
export interface Convolution extends Geometry {
  readonly x: Images;
  readonly weights: Pointer;
  readonly bias: Pointer | undefined;
  readonly y: Images;
}

/** A range of places on each axis. */
export type Box = readonly Range[];

/** Part of the work: some input and output channels of each of some groups. Of several groups, it has all channels. */
export interface Share {
  readonly groups: Range;
  readonly channels: Range;
  readonly outputs: Range;
}

/** A share's input or output channels, counted among those of all groups. */
export function acrossGroups(groups: Range, within: Range, perGroup: number): Range {
  return { start: groups.start * perGroup + within.start, length: groups.length * within.length };
}

/** Nanoseconds for one vector of multiply-adds. */
export const PRODUCT_COST = 0.2;
/** A plane, or a row of sums, takes room for about this many elements more than it has places. */
export const SLACK = 48;

export const tapCount = ({ axes }: Geometry): number => elementCount(axes.map(({ taps }) => taps));
export const placeCount = ({ axes }: Geometry): number => elementCount(axes.map(({ places }) => places));
export const lengthsOf = (box: Box): number[] => box.map(({ length }) => length);

export function offsetOf(indices: readonly number[], strides: readonly number[]): number {
  return indices.reduce((total, index, axis) => total + index * strides[axis], 0);
}

export function elementAt(images: Images, channel: number, indices: readonly number[]): Pointer {
  return offsetBy(images.pointer, 4 * (channel * images.channelStride + offsetOf(indices, images.strides)));
}

/** Every way to take one item from each list, the last list changing fastest. */
export function combinations<T>(lists: readonly (readonly T[])[]): T[][] {
  return lists.reduce<T[][]>((heads, list) => heads.flatMap((head) => list.map((item) => [...head, item])), [[]]);
}

/** Cuts `0..extent` into near-equal ranges of about this length at most. */
export function rangesUpTo(extent: number, longest: number, grain = 1): Range[] {
  return splitRange(extent, Math.ceil(extent / Math.max(1, Math.floor(longest))), grain);
}

/** Cuts the places into boxes of about this many at most, keeping the last axes whole where it can. */
export function boxesUpTo(axes: readonly Axis[], most: number, grain: number): Box[] {
  const places = axes.map((axis) => axis.places);
  return combinations(
    places.map((count, axis) =>
      rangesUpTo(count, most / elementCount(places.slice(axis + 1)), axis === places.length - 1 ? grain : 1),
    ),
  );
}
