// How the input under a box of places lies in scratch memory. Each channel becomes one plane for each phase of the
// strides, with its padding written out. A place is then one index into a plane, a tap is an offset from that index,
// and what a tap meets at adjacent places is adjacent: so no patch is ever gathered.
import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import { times } from "../loops.js";
import type { Range } from "../task.js";
import { type Axis, type Box, boxesUpTo, combinations, lengthsOf } from "./problem.js";

/** The part of a plane's axis that is not padding, and the input element at its start. */
export interface Phase extends Range {
  readonly source: number;
}

/** Distances are in elements. */
export interface Planes {
  /** The planes of one channel, each with its phase on every axis. */
  readonly phases: readonly (readonly Phase[])[];
  readonly strides: readonly number[];
  readonly planeStride: number;
  /** From the box's first place to its last, with the gaps between its rows. */
  readonly span: number;
  /** Each tap's offset within a channel's planes. */
  taps(): number[];
}

interface AxisLayout {
  readonly phases: readonly Phase[];
  readonly length: number;
  readonly pitch: number;
  locate(tap: number): { phase: number; shift: number };
}

const LINE_ELEMENTS = 16;

function layAxis({ extent, taps, stride, dilation, before }: Axis, places: Range): AxisLayout {
  // Taps that are a period apart share a phase, unless they are so far apart that a plane for each is smaller.
  let period = 1;
  while (period < taps && (period * dilation) % stride !== 0) period++;
  const shiftOf = (tap: number): number => (Math.floor(tap / period) * period * dilation) / stride;
  if (period * (places.length + shiftOf(taps - 1)) > taps * places.length) period = taps;
  const length = places.length + shiftOf(taps - 1);

  const phases = times(period, (tap): Phase => {
    const first = places.start * stride + tap * dilation - before;
    const indexOf = (element: number): number => Math.min(length, Math.max(0, Math.ceil((element - first) / stride)));
    return { start: indexOf(0), length: indexOf(extent) - indexOf(0), source: first + indexOf(0) * stride };
  });
  // The zeros that end one row also begin the next.
  const shared = phases.reduce(
    (least, phase) => Math.min(least, phase.start, length - phase.start - phase.length),
    length - places.length,
  );
  return { phases, length, pitch: length - shared, locate: (tap) => ({ phase: tap % period, shift: shiftOf(tap) }) };
}

export function layPlanes(axes: readonly Axis[], box: Box): Planes {
  const layouts = axes.map((axis, index) => layAxis(axis, box[index]));
  const stridesOver = (extents: number[]): number[] => extents.map((_, axis) => elementCount(extents.slice(axis + 1)));
  const strides = stridesOver(layouts.map(({ pitch }) => pitch));
  const spanOf = (lengths: number[]): number =>
    lengths.reduce((sum, each, axis) => sum + (each - 1) * strides[axis], 1);
  // An odd number of cache lines spreads the planes over all of the cache's sets.
  const planeStride =
    roundUp(spanOf(layouts.map(({ length }) => length)) + LINE_ELEMENTS, 2 * LINE_ELEMENTS) - LINE_ELEMENTS;
  const phaseStrides = stridesOver(layouts.map(({ phases }) => phases.length));
  const offsetsOn = (axis: number): number[] =>
    times(axes[axis].taps, (tap) => {
      const { phase, shift } = layouts[axis].locate(tap);
      return phase * phaseStrides[axis] * planeStride + shift * strides[axis];
    });
  return {
    phases: combinations(layouts.map(({ phases }) => phases)),
    strides,
    planeStride,
    span: spanOf(lengthsOf(box)),
    taps: () => combinations(times(axes.length, offsetsOn)).map((parts) => parts.reduce((a, b) => a + b)),
  };
}

function oneItem(axes: readonly Axis[]): Planes {
  return layPlanes(
    axes,
    axes.map(({ places }, axis) => ({ start: 0, length: axis === 0 ? 1 : places })),
  );
}

export function planesPerChannel(axes: readonly Axis[]): number {
  return oneItem(axes).phases.length;
}

/** Batch items share a box only if the gap between two costs less than a box does, which is `overhead` places. */
export function cutPlaces(axes: readonly Axis[], most: number, grain: number, overhead: number): Box[] {
  const { strides, span } = oneItem(axes);
  const item = elementCount(axes.slice(1).map(({ places }) => places));
  return boxesUpTo(axes, strides[0] <= span + overhead ? most : Math.min(most, item), grain);
}
