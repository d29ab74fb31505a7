// Every input under a tile adds its rounding error to all of the tile's places, and a NaN spoils them all. So a place
// whose own window holds nothing near the tile's peak is computed again, as a direct sum.
import { elementAt, tapCount } from "../conv/problem.js";
import { at, type Emitter, type Word } from "../language/emitter.js";
import { type Induction, nestCall, pointerLoop, stridedPointers, times, treeReduce } from "../loops.js";
import type { Range } from "../task.js";
import { type Call, floatBits, offsetBy } from "../task.js";
import { type Design, inputUnder, type Layout, placesOf } from "./layout.js";

/** The bits of two floats differ by this where one is 128 times the other. */
const SAFE_RATIO_BITS = floatBits(128) - floatBits(1);
/** From here on the transforms may overflow, so no place of the tile is kept. */
const HUGE_BITS = floatBits(2 ** 100);
const ALL_BITS = 2 ** 31 - 1;

type AxisValue = "tiles" | "places" | "first" | "extent" | "inputStep" | "outputStep";
type Name =
  | `${AxisValue} ${0 | 1}`
  | ("peakRowStep" | "window" | "channels" | "slabs" | "channelStep" | "vectors" | "outputChannelStep");
type Values = (name: Name) => Word;

/** Down and across. */
const AXES = [0, 1] as const;

export function fallbackCall(design: Design, layout: Layout, outputs: Range): Call {
  const { target, axes, schemes, channels, x, y, bias } = design;
  const { box } = layout;
  const places = placesOf(design, box);
  const under = schemes.map((scheme, i) => inputUnder(axes[i + 1], scheme, box[i + 1]));
  const values = {
    peakRowStep: 4 * under[1].length,
    // The input's points are no longer needed, and take more room than a window.
    window: layout.inputs,
    channels,
    slabs: channels / target.lanes,
    channelStep: 4 * x.channelStride,
    vectors: outputs.length / target.lanes,
    outputChannelStep: 4 * y.channelStride,
  } as Record<Name, number>;
  for (const axis of AXES) {
    values[`tiles ${axis}`] = box[axis + 1].length;
    values[`places ${axis}`] = places[axis].length;
    values[`first ${axis}`] = under[axis].start;
    values[`extent ${axis}`] = axes[axis + 1].extent;
    values[`inputStep ${axis}`] = 4 * x.strides[axis + 1];
    values[`outputStep ${axis}`] = 4 * y.strides[axis + 1];
  }
  const itemSteps = [layout.peakStep, 4 * x.strides[0], 4 * y.strides[0], 0, ...(bias ? [0] : [])];
  return nestCall({
    key: `winograd fallback ${schemes.map(({ key }) => key)}${bias ? " onto bias" : ""}`,
    pointers: [
      layout.peaks,
      elementAt(x, 0, [box[0].start, 0, 0]),
      elementAt(y, outputs.start, [box[0].start, ...places.map(({ start }) => start)]),
      offsetBy(design.weights, 4 * outputs.start * channels * tapCount(design)),
      ...(bias ? [offsetBy(bias, 4 * outputs.start)] : []),
    ],
    loops: [{ count: box[0].length, steps: itemSteps }],
    values,
    body(k, [peaks, image, result, weights, biases], value) {
      forEachUnsafePlace(k, design, peaks, value, (place) => {
        const window = k.word.add(value("window"), k.scratch);
        copyWindow(k, design, place, [image, window], value);
        const offsets = AXES.map((axis) => k.word.mul(place[axis], value(`outputStep ${axis}`)));
        sumWindow(k, design, [window, weights, offsets.reduce(k.word.add, result), biases], value);
      });
    },
  });
}

/** The body gets the place's row and column within the box. */
function forEachUnsafePlace(k: Emitter, design: Design, peaks: Word, value: Values, body: (at: Word[]) => void): void {
  const { word } = k;
  const [down, across] = design.schemes;
  const [rows, columns] = design.axes.slice(1);
  const peaksUnder = (row: Word, column: Word): Word => {
    const rowStart = word.add(word.mul(word.mul(row, rows.stride), value("peakRowStep")), peaks);
    return word.add(word.mul(column, 4 * columns.stride), rowStart);
  };
  const largest = (corner: Word, height: number, width: number): Word => {
    const inRow = (row: Word): Word =>
      times(width - 1, (i) => i + 1).reduce((most, i) => word.max(most, word.load(at(row, 4 * i))), word.load(at(row)));
    return stridedPointers(k, corner, value("peakRowStep"), height).map(inRow).reduce(word.max);
  };
  const count = (length: Word, first: Word, step: number, each: (index: Word) => void): void => {
    pointerLoop(k, length, [[first, step]], ([index]) => each(index));
  };

  count(value("tiles 0"), word.of(0), down.places, (top) =>
    count(value("tiles 1"), word.of(0), across.places, (left) => {
      const peak = largest(peaksUnder(top, left), down.reach, across.reach);
      const floor = word.sub(peak, SAFE_RATIO_BITS);
      k.when([peak, "ge", HUGE_BITS], () => k.set(floor, ALL_BITS));
      count(word.min(word.sub(value("places 0"), top), down.places), top, 1, (row) =>
        count(word.min(word.sub(value("places 1"), left), across.places), left, 1, (column) => {
          const corner = peaksUnder(row, column);
          // The window's centre nearly always settles it.
          const centre = at(rows.taps === 1 ? corner : word.add(value("peakRowStep"), corner), 4);
          k.when([word.load(centre), "le", floor], () =>
            k.when([largest(corner, rows.taps, columns.taps), "le", floor], () => body([row, column])),
          );
        }),
      );
    }),
  );
}

/** Writes `[channels, taps]`, with zeros for the padding. */
function copyWindow(k: Emitter, design: Design, place: Word[], [image, window]: Word[], value: Values): void {
  const { word, f32 } = k;
  const stride = 4 * tapCount(design);
  const tap = word.of(window);
  const overTaps = (axis: 0 | 1, body: (index: Word) => void): void => {
    const { taps, stride } = design.axes[axis + 1];
    pointerLoop(k, taps, [[word.add(word.mul(place[axis], stride), value(`first ${axis}`)), 1]], ([index]) =>
      body(index),
    );
  };
  overTaps(0, (row) =>
    overTaps(1, (column) => {
      const indices = [row, column];
      const margins = AXES.map((axis) =>
        word.min(word.add(indices[axis], 1), word.sub(value(`extent ${axis}`), indices[axis])),
      );
      const margin = word.min(margins[0], margins[1]);
      const offsets = AXES.map((axis) => word.mul(indices[axis], value(`inputStep ${axis}`)));
      const walks: Induction[] = [
        [offsets.reduce(word.add, image), () => word.mul(value("channelStep"), k.target.lanes)],
        [tap, stride * k.target.lanes],
      ];
      pointerLoop(k, value("slabs"), walks, ([from, to]) => {
        const channels = f32.of(0);
        k.when([margin, "gt", 0], () => k.set(channels, f32.load("f32", at(from), { stride: value("channelStep") })));
        f32.store("f32", at(to), channels, { stride });
      });
      word.advance(tap, 4);
    }),
  );
}

/** A GEMV with the packed weights, `[outputs / lanes, channels, taps, lanes]`. Each tap has its own running total. */
function sumWindow(k: Emitter, design: Design, [window, weights, result, biases]: Word[], value: Values): void {
  const { word, f32 } = k;
  const [taps, vectorBytes] = [tapCount(design), 4 * k.target.lanes];
  const panel = word.of(weights);
  const walks: Induction[] = [[result, () => word.mul(value("outputChannelStep"), k.target.lanes)]];
  if (biases) walks.push([biases, vectorBytes]);
  pointerLoop(k, value("vectors"), walks, ([out, bias]) => {
    const sums = times(taps, () => f32.of(0));
    pointerLoop(k, value("channels"), [[window, 4 * taps]], ([channel]) => {
      for (const [tap, sum] of sums.entries()) {
        const input = f32.broadcast("f32", at(channel, 4 * tap));
        k.set(sum, f32.mulAdd(input, f32.load("f32", at(panel, tap * vectorBytes)), sum));
      }
      word.advance(panel, taps * vectorBytes);
    });
    const total = treeReduce(bias ? [...sums, f32.load("f32", at(bias))] : sums, f32.add);
    f32.store("f32", at(out), total, { stride: value("outputChannelStep") });
  });
}
