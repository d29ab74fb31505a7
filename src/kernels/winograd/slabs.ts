// A slab is a rectangle of an image in scratch memory, with a vector of adjacent channels at each element.
import { type Address, at, type Emitter, type Floats, type Ints, type Word } from "../language/emitter.js";
import { type Induction, pointerLoop, times } from "../loops.js";
import { reduceLanes } from "../math.js";

/** The run-time values of a move between an image and a slab. Steps are in bytes. */
export type MoveValue = "rows" | "columns" | "squares" | "channelStep" | "rowStep" | "columnStep" | "slabRowStep";

export interface Move {
  /** How many adjacent elements of a row are turned at once; 0 where they are not adjacent. */
  readonly width: number;
  readonly values: Readonly<Record<MoveValue, number>>;
}

/** Strides count elements, and are those of the image's channels, rows and columns. */
export function moveOf(
  lanes: number,
  [rows, columns]: readonly number[],
  strides: readonly number[],
  slabColumns: number,
): Move {
  const [channelStep, rowStep, columnStep] = strides.map((stride) => 4 * stride);
  const width = columnStep === 4 ? Math.min(lanes, columns) : 0;
  const [squares, slabRowStep] = [Math.ceil(columns / lanes), 4 * lanes * slabColumns];
  return { width, values: { rows, columns, squares, channelStep, rowStep, columnStep, slabRowStep } };
}

const BYTES_AHEAD = 256;

type Values = (name: MoveValue) => Word;

function overRows(k: Emitter, [image, slab]: Word[], value: Values, body: (row: Word[]) => void): void {
  const walks: Induction[] = [
    [image, () => value("rowStep")],
    [slab, () => value("slabRowStep")],
  ];
  pointerLoop(k, value("rows"), walks, body);
}

/** The last square of a row overlaps the one before it, so that only short rows need partial vectors. */
function overSquares(k: Emitter, width: number, starts: Word[], value: Values, body: (at: Word[]) => void): void {
  const { lanes } = k.target;
  overRows(k, starts, value, ([image, slab]) =>
    pointerLoop(k, value("squares"), [[k.word.of(0), lanes]], ([next]) => {
      const column = k.word.min(next, k.word.sub(value("columns"), width));
      body([k.word.add(k.word.mul(column, 4), image), k.word.add(k.word.mul(column, 4 * lanes), slab)]);
    }),
  );
}

/** Also raises `peaks`, which has an integer for each of the slab's elements. As integers, NaNs are the largest. */
export function fillSlab(k: Emitter, { width }: Move, starts: Word[], peaks: Word, value: Values): void {
  const { lanes } = k.target;
  const magnitude = (vector: Floats): Ints => k.i32.bitsOf(k.f32.abs(vector));
  const peakAt = (slab: Word): Address =>
    at(k.word.add(k.word.shiftRight(k.word.sub(slab, k.scratch), Math.log2(lanes)), peaks));
  if (width === 0) {
    overRows(k, starts, value, ([imageRow, slabRow]) => {
      const walks: Induction[] = [
        [imageRow, value("columnStep")],
        [slabRow, 4 * lanes],
      ];
      pointerLoop(k, value("columns"), walks, ([image, slab]) => {
        const channels = k.f32.load("f32", at(image), { stride: value("channelStep") });
        k.f32.store("f32", at(slab), channels);
        const peak = peakAt(slab);
        const largest = reduceLanes(k, magnitude(channels), k.i32.max);
        k.i32.store("i32", peak, k.i32.max(largest, k.i32.broadcast("i32", peak)), { lanes: 1 });
      });
    });
    return;
  }
  overSquares(k, width, starts, value, ([image, slab]) => {
    const channelStep = value("channelStep");
    const channels = times(lanes, () => {
      if (k.target.tuning.aggressivePrefetch) k.prefetch(at(image, BYTES_AHEAD));
      const elements = k.f32.load("f32", at(image), { lanes: width });
      k.word.advance(image, channelStep);
      return elements;
    });
    const peak = peakAt(slab);
    const largest = channels.reduce((most, channel) => k.i32.max(most, magnitude(channel)), k.i32.of(0));
    k.i32.store("i32", peak, k.i32.max(largest, k.i32.load("i32", peak)));
    for (const [i, vector] of k.f32.transpose(channels).slice(0, width).entries())
      k.f32.store("f32", at(slab, 4 * lanes * i), vector);
  });
}

/** The image's rows must be dense. */
export function emptySlab(k: Emitter, { width }: Move, starts: [image: Word, slab: Word], value: Values): void {
  const { lanes } = k.target;
  overSquares(k, width, starts, value, ([image, slab]) => {
    const channelStep = value("channelStep");
    const elements = times(lanes, (i) => (i < width ? k.f32.load("f32", at(slab, 4 * lanes * i)) : k.f32.of(0)));
    for (const channel of k.f32.transpose(elements)) {
      if (k.target.tuning.aggressivePrefetch) k.prefetch(at(image, BYTES_AHEAD));
      k.f32.store("f32", at(image), channel, { lanes: width });
      k.word.advance(image, channelStep);
    }
  });
}
