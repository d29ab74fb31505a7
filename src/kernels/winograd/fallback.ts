// The accuracy guard of a Winograd convolution. Every input of a tile adds its rounding error to all of the tile's
// outputs, and one NaN spoils them all. So an output whose own receptive field is far smaller in magnitude than the
// tile's largest input is recomputed by direct convolution.
import { elementAt, tapCount } from "../conv/problem.js";
import { at, type Emitter, type Word } from "../language/emitter.js";
import { type Induction, nestCall, pointerLoop, stridedPointers, times, treeReduce } from "../loops.js";
import { type Call, floatBits, offsetBy, type Range } from "../task.js";
import { inputRanges, outputRanges, type WinogradConfig, type WinogradLayout } from "./layout.js";

/** The bits of two floats differ by this where one is 128 times the other. */
const SAFE_RATIO_BITS = floatBits(128) - floatBits(1);
/** From this magnitude on the transforms may overflow, so the whole tile is recomputed. */
const HUGE_BITS = floatBits(2 ** 100);
const ALL_BITS = 2 ** 31 - 1;

type AxisValue = "tiles" | "positions" | "first" | "extent" | "inputStep" | "outputStep";
type FallbackValue =
  | `${AxisValue} ${0 | 1}`
  | ("absMaxRowStep" | "window" | "inChannels" | "channelVectors" | "channelStep" | "vectors" | "outputChannelStep");
type Args = (name: FallbackValue) => Word;
type PositionBody = (position: Word[]) => void;

/** Rows and columns. */
const AXES = [0, 1] as const;

export function fallbackCall(config: WinogradConfig, layout: WinogradLayout, outChannels: Range): Call {
  const { target, axes, inChannels, x, y, bias } = config;
  const { box } = layout;
  const positions = outputRanges(config, box);
  const inputs = inputRanges(config, box);
  const values = {
    absMaxRowStep: 4 * inputs[1].length,
    // Reuses the transformed input, which is dead by now and larger than one window.
    window: layout.inputs,
    inChannels,
    channelVectors: inChannels / target.lanes,
    channelStep: 4 * x.channelStride,
    vectors: outChannels.length / target.lanes,
    outputChannelStep: 4 * y.channelStride,
  } as Record<FallbackValue, number>;
  for (const axis of AXES) {
    values[`tiles ${axis}`] = box[axis + 1].length;
    values[`positions ${axis}`] = positions[axis].length;
    values[`first ${axis}`] = inputs[axis].start;
    values[`extent ${axis}`] = axes[axis + 1].inputSize;
    values[`inputStep ${axis}`] = 4 * x.strides[axis + 1];
    values[`outputStep ${axis}`] = 4 * y.strides[axis + 1];
  }
  const itemSteps = [layout.absMaxStep, 4 * x.strides[0], 4 * y.strides[0], 0, ...(bias ? [0] : [])];
  return nestCall({
    key: `winograd fallback ${config.key}${bias ? " onto bias" : ""}`,
    pointers: [
      layout.absMax,
      elementAt(x, 0, [box[0].start, 0, 0]),
      elementAt(y, outChannels.start, [box[0].start, ...positions.map(({ start }) => start)]),
      offsetBy(config.weights, 4 * outChannels.start * inChannels * tapCount(config)),
      ...(bias ? [offsetBy(bias, 4 * outChannels.start)] : []),
    ],
    loops: [{ count: box[0].length, steps: itemSteps }],
    values,
    body(k, [absMax, image, result, weights, biases], value) {
      forEachUnsafe(k, config, absMax, value, (position) => {
        const window = k.word.add(value("window"), k.scratch);
        copyWindow(k, config, position, [image, window], value);
        const offsets = AXES.map((axis) => k.word.mul(position[axis], value(`outputStep ${axis}`)));
        sumWindow(k, config, [window, weights, offsets.reduce(k.word.add, result), biases], value);
      });
    },
  });
}

/** Finds the positions that may be inaccurate. The body gets each one's row and column within the box. */
function forEachUnsafe(k: Emitter, config: WinogradConfig, absMax: Word, value: Args, body: PositionBody): void {
  const { word } = k;
  const [down, across] = config.transforms;
  const [rows, columns] = config.axes.slice(1);
  const absMaxAt = (row: Word, column: Word): Word => {
    const rowStart = word.add(word.mul(word.mul(row, rows.stride), value("absMaxRowStep")), absMax);
    return word.add(word.mul(column, 4 * columns.stride), rowStart);
  };
  const largest = (corner: Word, height: number, width: number): Word => {
    const inRow = (row: Word): Word =>
      times(width - 1, (i) => i + 1).reduce((max, i) => word.max(max, word.load(at(row, 4 * i))), word.load(at(row)));
    return stridedPointers(k, corner, value("absMaxRowStep"), height).map(inRow).reduce(word.max);
  };
  const loop = (length: Word, first: Word, step: number, each: (index: Word) => void): void => {
    pointerLoop(k, length, [[first, step]], ([index]) => each(index));
  };

  loop(value("tiles 0"), word.of(0), down.outputTile, (top) =>
    loop(value("tiles 1"), word.of(0), across.outputTile, (left) => {
      const tileMax = largest(absMaxAt(top, left), down.inputTile, across.inputTile);
      const threshold = word.sub(tileMax, SAFE_RATIO_BITS);
      k.when([tileMax, "ge", HUGE_BITS], () => k.set(threshold, ALL_BITS));
      loop(word.min(word.sub(value("positions 0"), top), down.outputTile), top, 1, (row) =>
        loop(word.min(word.sub(value("positions 1"), left), across.outputTile), left, 1, (column) => {
          const corner = absMaxAt(row, column);
          // The window's centre nearly always shows that the position is safe.
          const centre = at(rows.taps === 1 ? corner : word.add(value("absMaxRowStep"), corner), 4);
          k.when([word.load(centre), "le", threshold], () =>
            k.when([largest(corner, rows.taps, columns.taps), "le", threshold], () => body([row, column])),
          );
        }),
      );
    }),
  );
}

/** Gathers one position's receptive field as `[inChannels, taps]`, with zeros for the padding. */
function copyWindow(k: Emitter, config: WinogradConfig, position: Word[], [image, window]: Word[], value: Args): void {
  const { word, f32 } = k;
  const stride = 4 * tapCount(config);
  const tap = word.of(window);
  const overTaps = (axis: 0 | 1, body: (index: Word) => void): void => {
    const { taps, stride } = config.axes[axis + 1];
    const first = word.add(word.mul(position[axis], stride), value(`first ${axis}`));
    pointerLoop(k, taps, [[first, 1]], ([index]) => body(index));
  };
  overTaps(0, (row) =>
    overTaps(1, (column) => {
      const indices = [row, column];
      const margins = AXES.map((axis) =>
        word.min(word.add(indices[axis], 1), word.sub(value(`extent ${axis}`), indices[axis])),
      );
      const margin = word.min(margins[0], margins[1]);
      const offsets = AXES.map((axis) => word.mul(indices[axis], value(`inputStep ${axis}`)));
      const pointers: Induction[] = [
        [offsets.reduce(word.add, image), () => word.mul(value("channelStep"), k.target.lanes)],
        [tap, stride * k.target.lanes],
      ];
      pointerLoop(k, value("channelVectors"), pointers, ([from, to]) => {
        const channels = f32.of(0);
        k.when([margin, "gt", 0], () => k.set(channels, f32.load("f32", at(from), { stride: value("channelStep") })));
        f32.store("f32", at(to), channels, { stride });
      });
      word.advance(tap, 4);
    }),
  );
}

/** A GEMV with the packed weights, `[outChannels / lanes, inChannels, taps, lanes]`, and an accumulator per tap. */
function sumWindow(k: Emitter, config: WinogradConfig, [window, weights, result, biases]: Word[], value: Args): void {
  const { word, f32 } = k;
  const [taps, vectorBytes] = [tapCount(config), 4 * k.target.lanes];
  const panel = word.of(weights);
  const pointers: Induction[] = [[result, () => word.mul(value("outputChannelStep"), k.target.lanes)]];
  if (biases) pointers.push([biases, vectorBytes]);
  pointerLoop(k, value("vectors"), pointers, ([out, bias]) => {
    const sums = times(taps, () => f32.of(0));
    pointerLoop(k, value("inChannels"), [[window, 4 * taps]], ([channel]) => {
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
