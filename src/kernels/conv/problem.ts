// The geometry of a convolution, which the direct and Winograd kernels share. A position is an output coordinate (batch
// item and spatial indices), and a tap is one element of the filter.
import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import { CACHE_LINE } from "../language/emitter.js";
import type { Epilogue } from "../map/plan.js";
import { offsetBy, type Pointer, type Range, type Strided, splitRange } from "../task.js";

/** At position `p`, tap `t` reads input element `p * stride + t * dilation - padding`, or zero if out of range. */
export interface ConvAxis {
  readonly inputSize: number;
  readonly outputSize: number;
  readonly taps: number;
  readonly stride: number;
  readonly dilation: number;
  readonly padding: number;
}

export interface ConvGeometry {
  /** The batch is the first axis, with one tap. */
  readonly axes: readonly ConvAxis[];
  readonly groups: number;
  /** Both are per group. */
  readonly inChannels: number;
  readonly outChannels: number;
}

/** An f32 input or output. `strides` has one stride for each of the geometry's axes. */
export interface ImageTensor extends Strided {
  readonly channelStride: number;
}

/** The weights and the output are dense. */
export interface ConvProblem extends ConvGeometry {
  readonly x: ImageTensor;
  readonly weights: Pointer;
  readonly bias?: Pointer;
  readonly y: ImageTensor;
  /** Its axes are the batch, all groups' channels, and the spatial ones. */
  readonly epilogue?: Epilogue;
}

/** A range of output positions on each axis. */
export type Box = readonly Range[];

/** A range of groups, and of the channels within each. A block of several groups has all of their channels. */
export interface ChannelBlock {
  readonly groups: Range;
  readonly inChannels: Range;
  readonly outChannels: Range;
}

/** Converts a block's per-group range of channels to a range over all groups. */
export function acrossGroups(groups: Range, within: Range, perGroup: number): Range {
  return { start: groups.start * perGroup + within.start, length: groups.length * within.length };
}

/** Nanoseconds for one vector of multiply-adds. */
export const FMA_COST = 0.2;
/** Roughly how many elements a plane or an output row takes in scratch, beyond one for each position. */
export const PLANE_OVERHEAD = 48;

export const tapCount = ({ axes }: ConvGeometry): number => elementCount(axes.map(({ taps }) => taps));
export const positionCount = ({ axes }: ConvGeometry): number => elementCount(axes.map(({ outputSize }) => outputSize));
export const lengthsOf = (box: Box): number[] => box.map(({ length }) => length);

/** Rounds up to an odd number of cache lines. As a stride, that spreads accesses over all of the cache's sets. */
export const oddCacheLines = (bytes: number): number => roundUp(bytes + CACHE_LINE, 2 * CACHE_LINE) - CACHE_LINE;

export function offsetOf(indices: readonly number[], strides: readonly number[]): number {
  return indices.reduce((total, index, axis) => total + index * strides[axis], 0);
}

export function elementAt(images: ImageTensor, channel: number, indices: readonly number[]): Pointer {
  return offsetBy(images.pointer, 4 * (channel * images.channelStride + offsetOf(indices, images.strides)));
}

/** The Cartesian product, with the last list varying fastest. */
export function combinations<T>(lists: readonly (readonly T[])[]): T[][] {
  return lists.reduce<T[][]>((heads, list) => heads.flatMap((head) => list.map((item) => [...head, item])), [[]]);
}

/** Splits `0..extent` into near-equal ranges of at most about `maxLength`. */
export function rangesUpTo(extent: number, maxLength: number, grain = 1): Range[] {
  return splitRange(extent, Math.ceil(extent / Math.max(1, Math.floor(maxLength))), grain);
}

/** Splits the positions into boxes of at most about `max`, keeping the last axes whole where it can. */
export function boxesUpTo(axes: readonly ConvAxis[], max: number, grain: number): Box[] {
  const sizes = axes.map((axis) => axis.outputSize);
  const ranges = sizes.map((size, axis) =>
    rangesUpTo(size, max / elementCount(sizes.slice(axis + 1)), axis === sizes.length - 1 ? grain : 1),
  );
  return combinations(ranges);
}
