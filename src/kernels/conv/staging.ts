import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import { at, CACHE_LINE } from "../language/emitter.js";
import { type MemoryRef, nestCall, times } from "../loops.js";
import type { Call, Range } from "../task.js";
import {
  type Axis,
  acrossGroups,
  type Box,
  boxesUpTo,
  combinations,
  elementAt,
  type Geometry,
  type Images,
  lengthsOf,
  offsetOf,
  type Share,
  tapCount,
} from "./problem.js";

/** Sums for `rows` output channels, each with `width` vectors of places, or `width` taps. */
export interface Tile {
  readonly rows: number;
  readonly width: number;
}

/** A matrix with a row for each output channel. */
export interface Rows {
  readonly place: MemoryRef;
  readonly rowStep: number;
}

/** Where things lie in scratch memory for one box, in bytes. The table of taps comes first. */
export interface Layout {
  readonly box: Box;
  /** Equal for boxes that lie alike in scratch memory, with their zeros in the same places. */
  readonly pattern: string;
  readonly planes: Planes;
  readonly inputs: number;
  /** From one group's planes to the next's. */
  readonly groupStep: number;
  /** A row for each output channel, with its places spaced as in a plane. */
  readonly rows: number;
  readonly rowStep: number;
  /** For a gradient: one more such row, a mask of the places. */
  readonly mask: number;
  /** For a gradient: a word that a kernel may use as it likes. */
  readonly spare: number;
}

export const startsOf = (box: Box): number[] => box.map(({ start }) => start);

/** The calls of one task, which moves box after box through its scratch memory. */
export class Stage {
  readonly calls: Call[] = [];
  scratchBytes = 0;
  readonly #lanes: number;
  readonly #geometry: Geometry;
  /** Describes where the zeros are. Boxes that are alike overwrite the same elements, and leave the rest. */
  #pattern = "";

  constructor(lanes: number, geometry: Geometry) {
    this.#lanes = lanes;
    this.#geometry = geometry;
  }

  /** Makes room for the share. Only what `load` writes will not be zero; for a gradient, the same for `loadRows`. */
  begin(box: Box, { groups, channels, outputs }: Share, forGradient: boolean): Layout {
    const planes = layPlanes(this.#geometry.axes, box);
    const channelStep = 4 * planes.phases.length * planes.planeStride;
    const groupStep = channels.length * channelStep;
    const inputs = roundUp(4 * channels.length * tapCount(this.#geometry), CACHE_LINE);
    // The last vector of places may reach past the last plane.
    const rows = inputs + groups.length * groupStep + CACHE_LINE;
    const rowStep = roundUp(4 * planes.span, 2 * CACHE_LINE) + CACHE_LINE;
    const mask = rows + groups.length * outputs.length * rowStep;
    const spare = mask + rowStep;
    const end = forGradient ? spare + CACHE_LINE : mask;
    this.scratchBytes = Math.max(this.scratchBytes, end);

    const filled = planes.phases.map((plane) => plane.map(({ start, length }) => `${start}+${length}`));
    const pattern = `${channels.length} ${rows} ${end} ${lengthsOf(box)} ${filled}`;
    if (pattern !== this.#pattern) {
      const taps = planes.taps().map((tap) => 4 * tap);
      this.calls.push(
        writeTapTable(taps, channels.length, channelStep),
        clear(inputs, (forGradient ? end : rows) - inputs),
      );
      if (forGradient) this.calls.push(markBox(this.#lanes, lengthsOf(box), { place: mask, strides: planes.strides }));
      this.#pattern = pattern;
    }
    return { box, pattern, planes, inputs, groupStep, rows, rowStep, mask, spare };
  }

  load({ planes, inputs }: Layout, x: Images, share: Share): void {
    const channels = acrossGroups(share.groups, share.channels, this.#geometry.channels);
    const { phases, strides, planeStride } = planes;
    const steps = this.#geometry.axes.map(({ stride }, axis) => stride * x.strides[axis]);
    for (const [index, plane] of phases.entries()) {
      if (lengthsOf(plane).includes(0)) continue;
      const sources = plane.map(({ source }) => source);
      const from = { place: elementAt(x, channels.start, sources), strides: [x.channelStride, ...steps] };
      const to = {
        place: inputs + 4 * (index * planeStride + offsetOf(startsOf(plane), strides)),
        strides: [phases.length * planeStride, ...strides],
      };
      this.calls.push(copyBox(this.#lanes, [channels.length, ...lengthsOf(plane)], from, to));
    }
  }

  loadRows(layout: Layout, y: Images, outputs: Range): void {
    const extents = [outputs.length, ...lengthsOf(layout.box)];
    this.calls.push(copyBox(this.#lanes, extents, inImages(layout, y, outputs), inRows(layout)));
  }

  storeRows(layout: Layout, y: Images, outputs: Range): void {
    const extents = [outputs.length, ...lengthsOf(layout.box)];
    this.calls.push(copyBox(this.#lanes, extents, inRows(layout), inImages(layout, y, outputs)));
  }
}

export function inImages({ box }: Layout, y: Images, outputs: Range): Placed {
  return { place: elementAt(y, outputs.start, startsOf(box)), strides: [y.channelStride, ...y.strides] };
}

export function inRows({ rows, rowStep, planes }: Layout): Placed {
  return { place: rows, strides: [rowStep / 4, ...planes.strides] };
}

// How the input under a box of places lies in scratch memory. Each channel becomes one plane for each phase of the
// strides, with its padding written out. A place is then one index into a plane, a tap is an offset from that index,
// and what a tap meets at adjacent places is adjacent: so no patch is ever gathered.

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

// The small kernels that fill and empty scratch memory.

/** Strides count elements. */
export interface Placed {
  readonly place: MemoryRef;
  readonly strides: readonly number[];
}

const CHANNELS_AHEAD = 2;

/** Copies channels of f32 between an image and scratch memory. Elements must be adjacent along the last axis of `to`. */
export function copyBox(lanes: number, extents: readonly number[], from: Placed, to: Placed): Call {
  const last = extents.length - 1;
  const width = Math.min(lanes, extents[last]);
  const step = 4 * from.strides[last];
  const builtInStep = step === 4 || step === 8 ? step : undefined;
  // The last vector of a row overlaps the one before it, so that only short rows need partial ones.
  const final = extents[last] - width;
  // Each channel of an image gives only a short run of bytes, which the processor does not fetch ahead by itself.
  const stages = typeof to.place === "number";
  const ahead = CHANNELS_AHEAD * 4 * (stages ? from : to).strides[0];
  return nestCall({
    key: `conv copy ${width} by ${builtInStep ?? "any"}`,
    pointers: [from.place, to.place],
    loops: extents
      .slice(0, last)
      .map((count, axis) => ({ count, steps: [4 * from.strides[axis], 4 * to.strides[axis]] }))
      .filter(({ count }) => count > 1),
    values: { vectors: Math.ceil(final / lanes), step, finalFrom: final * step, finalTo: final * 4, ahead },
    body(k, [source, target], value) {
      const stride = builtInStep ?? value("step");
      const move = (reading = source, writing = target): void => {
        if (k.target.tuning.aggressivePrefetch) k.prefetch(at(k.word.add(stages ? reading : writing, value("ahead"))));
        k.f32.store("f32", at(writing), k.f32.load("f32", at(reading), { lanes: width, stride }), { lanes: width });
      };
      if (width < lanes) return move();
      const [reading, writing] = [k.word.of(source), k.word.of(target)];
      const vectorStep = typeof stride === "number" ? stride * lanes : k.word.mul(stride, lanes);
      k.repeat(value("vectors"), () => {
        move(reading, writing);
        k.word.advance(reading, vectorStep);
        k.word.advance(writing, 4 * lanes);
      });
      move(k.word.add(source, value("finalFrom")), k.word.add(target, value("finalTo")));
    },
  });
}

/** Sets every bit of some 32-bit elements, which must be adjacent along the last axis. */
export function markBox(lanes: number, extents: readonly number[], { place, strides }: Placed): Call {
  const last = extents.length - 1;
  const width = Math.min(lanes, extents[last]);
  const final = extents[last] - width;
  return nestCall({
    key: `conv mark ${width}`,
    pointers: [place],
    loops: extents.slice(0, last).map((count, axis) => ({ count, steps: [4 * strides[axis]] })),
    values: { vectors: Math.ceil(final / lanes), final: 4 * final },
    body(k, [row], value) {
      const [marks, cursor] = [k.i32.of(-1), k.word.of(row)];
      k.repeat(value("vectors"), () => {
        k.i32.store("i32", at(cursor), marks);
        k.word.advance(cursor, 4 * lanes);
      });
      k.i32.store("i32", at(k.word.add(row, value("final"))), marks, { lanes: width });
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

/** Starts scratch memory with the 32-bit offset of every tap of every channel, given those of the first channel. */
export function writeTapTable(taps: readonly number[], channels: number, channelStep: number): Call {
  return {
    args: [channels, channelStep, taps.length, ...taps],
    kernel: {
      key: "conv taps",
      emit(k) {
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
      },
    },
  };
}
