// Stages a convolution's input in scratch memory, so that the microkernels need no im2col and no bounds checks.
//
// The input under a box of output positions is copied once, as a polyphase decomposition: each channel becomes one
// plane for each phase of the strides, with its zero padding written out. An output position is then an index into a
// plane, and a tap is a constant offset from that index, which the tap table holds. One tap's inputs for adjacent
// positions are adjacent, so vectors run along the positions and across the ends of rows. The gaps between rows give
// values that are computed and discarded.
import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import { at, CACHE_LINE, type Emitter } from "../language/emitter.js";
import { type MemoryRef, nestCall, times } from "../loops.js";
import type { Call, Range } from "../task.js";
import {
  acrossGroups,
  type Box,
  boxesUpTo,
  type ChannelBlock,
  type ConvAxis,
  type ConvGeometry,
  combinations,
  elementAt,
  type ImageTensor,
  lengthsOf,
  oddCacheLines,
  offsetOf,
  tapCount,
} from "./problem.js";

const CHANNELS_AHEAD = 2;

/** Strides count elements. */
interface StridedRef {
  readonly pointer: MemoryRef;
  readonly strides: readonly number[];
}

/** A register tile: `rows` output channels by `width` vectors of positions, or by `width` taps for the gradient. */
export interface Tile {
  readonly rows: number;
  readonly width: number;
}

/** A matrix with a row for each output channel. */
export interface RowMatrix {
  readonly pointer: MemoryRef;
  readonly rowStep: number;
}

/** Byte offsets in scratch memory for one box. The tap table is at offset 0. */
export interface StagingLayout {
  readonly box: Box;
  /** Equal for boxes with the same layout and the same zero padding. */
  readonly pattern: string;
  readonly planes: PlaneLayout;
  readonly inputs: number;
  /** The distance between the planes of successive groups. */
  readonly groupStep: number;
  /** One row for each output channel, with its positions spaced as in a plane. */
  readonly rows: number;
  readonly rowStep: number;
  /** For the weight gradient: one more row, a mask that is set at the positions and clear in the gaps. */
  readonly mask: number;
  /** For the weight gradient: one word of temporary storage. */
  readonly spare: number;
}

/** The range of a plane's axis that is not padding. `source` is the input index at its start. */
interface Phase extends Range {
  readonly source: number;
}

/** Distances are in elements. */
interface PlaneLayout {
  /** The planes of one channel, each with its phase on every axis. */
  readonly phases: readonly (readonly Phase[])[];
  readonly strides: readonly number[];
  readonly planeStride: number;
  /** The distance from the box's first position to its last, including the gaps between rows. */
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

export const startsOf = (box: Box): number[] => box.map(({ start }) => start);

/** Collects the calls of one task, which stages box after box in its scratch memory. */
export class Stager {
  readonly calls: Call[] = [];
  scratchBytes = 0;
  readonly #lanes: number;
  readonly #geometry: ConvGeometry;
  /** The last box's pattern. A box with the same one overwrites the same elements, so the zeros need no clearing. */
  #pattern = "";

  constructor(lanes: number, geometry: ConvGeometry) {
    this.#lanes = lanes;
    this.#geometry = geometry;
  }

  /**
   * Lays out scratch for a box. The planes are zero except where `load` writes; for the weight gradient, so are the
   * rows except where `loadRows` writes.
   */
  begin(box: Box, { groups, inChannels, outChannels }: ChannelBlock, forGradient: boolean): StagingLayout {
    const planes = planeLayout(this.#geometry.axes, box);
    const channelStep = 4 * planes.phases.length * planes.planeStride;
    const groupStep = inChannels.length * channelStep;
    const inputs = roundUp(4 * inChannels.length * tapCount(this.#geometry), CACHE_LINE);
    // The last vector of positions may read past the last plane.
    const rows = inputs + groups.length * groupStep + CACHE_LINE;
    const rowStep = roundUp(4 * planes.span, 2 * CACHE_LINE) + CACHE_LINE;
    const mask = rows + groups.length * outChannels.length * rowStep;
    const spare = mask + rowStep;
    const end = forGradient ? spare + CACHE_LINE : mask;
    this.scratchBytes = Math.max(this.scratchBytes, end);

    const filled = planes.phases.map((plane) => plane.map(({ start, length }) => `${start}+${length}`));
    const pattern = `${inChannels.length} ${rows} ${end} ${lengthsOf(box)} ${filled}`;
    if (pattern !== this.#pattern) {
      const taps = planes.taps().map((tap) => 4 * tap);
      this.calls.push(writeTapTable(taps, inChannels.length, channelStep));
      this.calls.push(clear(inputs, (forGradient ? end : rows) - inputs));
      if (forGradient)
        this.calls.push(fillMask(this.#lanes, lengthsOf(box), { pointer: mask, strides: planes.strides }));
      this.#pattern = pattern;
    }
    return { box, pattern, planes, inputs, groupStep, rows, rowStep, mask, spare };
  }

  load({ planes, inputs }: StagingLayout, x: ImageTensor, channels: ChannelBlock): void {
    const inChannels = acrossGroups(channels.groups, channels.inChannels, this.#geometry.inChannels);
    const { phases, strides, planeStride } = planes;
    const steps = this.#geometry.axes.map(({ stride }, axis) => stride * x.strides[axis]);
    for (const [index, plane] of phases.entries()) {
      if (lengthsOf(plane).includes(0)) continue;
      const sources = plane.map(({ source }) => source);
      const from = { pointer: elementAt(x, inChannels.start, sources), strides: [x.channelStride, ...steps] };
      const to = {
        pointer: inputs + 4 * (index * planeStride + offsetOf(startsOf(plane), strides)),
        strides: [phases.length * planeStride, ...strides],
      };
      this.calls.push(copyBox(this.#lanes, [inChannels.length, ...lengthsOf(plane)], from, to));
    }
  }

  loadRows(layout: StagingLayout, y: ImageTensor, outChannels: Range): void {
    const extents = [outChannels.length, ...lengthsOf(layout.box)];
    this.calls.push(copyBox(this.#lanes, extents, imageRef(layout, y, outChannels), rowsRef(layout)));
  }

  storeRows(layout: StagingLayout, y: ImageTensor, outChannels: Range): void {
    const extents = [outChannels.length, ...lengthsOf(layout.box)];
    this.calls.push(copyBox(this.#lanes, extents, rowsRef(layout), imageRef(layout, y, outChannels)));
  }
}

export function imageRef({ box }: StagingLayout, y: ImageTensor, outChannels: Range): StridedRef {
  return { pointer: elementAt(y, outChannels.start, startsOf(box)), strides: [y.channelStride, ...y.strides] };
}

export function rowsRef({ rows, rowStep, planes }: StagingLayout): StridedRef {
  return { pointer: rows, strides: [rowStep / 4, ...planes.strides] };
}

function axisLayout({ inputSize, taps, stride, dilation, padding }: ConvAxis, positions: Range): AxisLayout {
  // Taps one period apart share a phase, unless they are so far apart that one plane per tap is smaller.
  let period = 1;
  while (period < taps && (period * dilation) % stride !== 0) period++;
  const shiftOf = (tap: number): number => (Math.floor(tap / period) * period * dilation) / stride;
  if (period * (positions.length + shiftOf(taps - 1)) > taps * positions.length) period = taps;
  const length = positions.length + shiftOf(taps - 1);

  const phases = times(period, (tap): Phase => {
    const first = positions.start * stride + tap * dilation - padding;
    const indexOf = (element: number): number => Math.min(length, Math.max(0, Math.ceil((element - first) / stride)));
    return { start: indexOf(0), length: indexOf(inputSize) - indexOf(0), source: first + indexOf(0) * stride };
  });
  // The zeros that end one row also begin the next.
  const margins = phases.map((phase) => Math.min(phase.start, length - phase.start - phase.length));
  const shared = margins.reduce((a, b) => Math.min(a, b), length - positions.length);
  return { phases, length, pitch: length - shared, locate: (tap) => ({ phase: tap % period, shift: shiftOf(tap) }) };
}

function planeLayout(axes: readonly ConvAxis[], box: Box): PlaneLayout {
  const layouts = axes.map((axis, index) => axisLayout(axis, box[index]));
  const stridesOver = (extents: number[]): number[] => extents.map((_, axis) => elementCount(extents.slice(axis + 1)));
  const strides = stridesOver(layouts.map(({ pitch }) => pitch));
  const spanOf = (lengths: number[]): number =>
    lengths.reduce((sum, each, axis) => sum + (each - 1) * strides[axis], 1);
  const planeStride = oddCacheLines(4 * spanOf(layouts.map(({ length }) => length))) / 4;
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

function singleItemLayout(axes: readonly ConvAxis[]): PlaneLayout {
  const box = axes.map(({ outputSize }, axis) => ({ start: 0, length: axis === 0 ? 1 : outputSize }));
  return planeLayout(axes, box);
}

export function planesPerChannel(axes: readonly ConvAxis[]): number {
  return singleItemLayout(axes).phases.length;
}

/** Batch items share a box only if the gap between two costs less than a new box, which costs `overhead` positions. */
export function splitPositions(axes: readonly ConvAxis[], max: number, grain: number, overhead: number): Box[] {
  const { strides, span } = singleItemLayout(axes);
  const item = elementCount(axes.slice(1).map(({ outputSize }) => outputSize));
  return boxesUpTo(axes, strides[0] <= span + overhead ? max : Math.min(max, item), grain);
}

/** Copies f32 channels between an image and scratch memory. `to` must be contiguous along its last axis. */
function copyBox(lanes: number, extents: readonly number[], from: StridedRef, to: StridedRef): Call {
  const last = extents.length - 1;
  const width = Math.min(lanes, extents[last]);
  const step = 4 * from.strides[last];
  const constantStep = step === 4 || step === 8 ? step : undefined;
  // The last vector of a row overlaps the one before it, so that only short rows need partial ones.
  const final = extents[last] - width;
  // Each channel of an image is only a short run of bytes, which the hardware prefetcher misses.
  const toScratch = typeof to.pointer === "number";
  const ahead = CHANNELS_AHEAD * 4 * (toScratch ? from : to).strides[0];
  return nestCall({
    key: `conv copy ${toScratch ? "in" : "out"} ${width} by ${constantStep ?? "any"}`,
    pointers: [from.pointer, to.pointer],
    loops: extents
      .slice(0, last)
      .map((count, axis) => ({ count, steps: [4 * from.strides[axis], 4 * to.strides[axis]] }))
      .filter(({ count }) => count > 1),
    values: { vectors: Math.ceil(final / lanes), step, finalFrom: final * step, finalTo: final * 4, ahead },
    body(k, [source, target], value) {
      const stride = constantStep ?? value("step");
      const move = (src = source, dst = target): void => {
        if (k.target.tuning.aggressivePrefetch) k.prefetch(at(k.word.add(toScratch ? src : dst, value("ahead"))));
        k.f32.store("f32", at(dst), k.f32.load("f32", at(src), { lanes: width, stride }), { lanes: width });
      };
      if (width < lanes) return move();
      const [src, dst] = [k.word.of(source), k.word.of(target)];
      const vectorStep = typeof stride === "number" ? stride * lanes : k.word.mul(stride, lanes);
      k.repeat(value("vectors"), () => {
        move(src, dst);
        k.word.advance(src, vectorStep);
        k.word.advance(dst, 4 * lanes);
      });
      move(k.word.add(source, value("finalFrom")), k.word.add(target, value("finalTo")));
    },
  });
}

/** Sets every bit of a box of 32-bit elements, which must be contiguous along its last axis. */
function fillMask(lanes: number, extents: readonly number[], { pointer, strides }: StridedRef): Call {
  const last = extents.length - 1;
  const width = Math.min(lanes, extents[last]);
  const final = extents[last] - width;
  return nestCall({
    key: `conv mask ${width}`,
    pointers: [pointer],
    loops: extents.slice(0, last).map((count, axis) => ({ count, steps: [4 * strides[axis]] })),
    values: { vectors: Math.ceil(final / lanes), final: 4 * final },
    body(k, [row], value) {
      const [ones, cursor] = [k.i32.of(-1), k.word.of(row)];
      k.repeat(value("vectors"), () => {
        k.i32.store("i32", at(cursor), ones);
        k.word.advance(cursor, 4 * lanes);
      });
      k.i32.store("i32", at(k.word.add(row, value("final"))), ones, { lanes: width });
    },
  });
}

/** Zeroes whole cache lines of scratch memory. */
export function clear(start: number, bytes: number): Call {
  return nestCall({
    key: "conv clear",
    pointers: [start],
    loops: [{ count: bytes / CACHE_LINE, steps: [CACHE_LINE] }],
    values: {},
    body(k, [line]) {
      const zeros = k.f32.of(0);
      for (let offset = 0; offset < CACHE_LINE; offset += 4 * k.target.lanes)
        k.f32.store("f32", at(line, offset), zeros);
    },
  });
}

/** Writes the tap table: the 32-bit offset of every tap of every channel, given those of the first channel. */
function writeTapTable(taps: readonly number[], inChannels: number, channelStep: number): Call {
  const emit = (k: Emitter): void => {
    const [entry, channel] = [k.word.of(k.scratch), k.word.of(0)];
    const [first, second] = [k.argumentAddress(3), k.argumentAddress(4)];
    k.repeat(k.argument(0), () => {
      const tap = k.word.add(first.base, first.offset);
      k.repeat(k.argument(2), () => {
        k.word.store(at(entry), k.word.add(k.word.load(at(tap)), channel));
        k.word.advance(entry, 4);
        k.word.advance(tap, second.offset - first.offset);
      });
      k.word.advance(channel, k.argument(1));
    });
  };
  return { kernel: { key: "conv taps", emit }, args: [inChannels, channelStep, taps.length, ...taps] };
}
