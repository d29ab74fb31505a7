import { elementCount } from "../../dtypes/layout.js";
import { elementAt, lengthsOf, tapCount } from "../conv/problem.js";
import { clear } from "../conv/staging.js";
import { type Address, at, CACHE_LINE, type Emitter, type Floats, type Ints, type Word } from "../language/emitter.js";
import { type Induction, nestCall, pointerLoop, stridedPointers, times } from "../loops.js";
import { reduceLanes } from "../math.js";
import type { Call, Range } from "../task.js";
import { offsetBy } from "../task.js";
import { type Design, inputUnder, type Layout, placesOf } from "./layout.js";
import { type Scheme, transform } from "./transform.js";

/** Writes the points of every tile of a box, through a slab for each item and each few channels. */
export function inputCalls(design: Design, layout: Layout): Call[] {
  const { box, inputs, inputStep, peaks, peakStep } = layout;
  const { target, axes, schemes, points, channels, x } = design;
  const { lanes } = target;
  const vectorBytes = 4 * lanes;
  const [items, tileRows, tileColumns] = box;
  const under = schemes.map((scheme, i) => inputUnder(axes[i + 1], scheme, box[i + 1]));
  const present = under.map(({ start, length }, i) => ({
    start: Math.max(0, start),
    length: Math.min(axes[i + 1].extent, start + length) - Math.max(0, start),
  }));
  const move = moveOf(lanes, lengthsOf(present), [x.channelStride, ...x.strides.slice(1)], under[1].length);
  const [top, left] = present.map(({ start }, i) => start - under[i].start);
  const [rowsApart, columnsApart] = schemes.map(({ places }, i) => places * axes[i + 1].stride);
  const { slabRowStep } = move.values;

  const call = nestCall({
    key: `winograd inputs ${schemes.map(({ key }) => key)} by ${move.width}`,
    pointers: [
      elementAt(x, 0, [items.start, present[0].start, present[1].start]),
      top * slabRowStep + left * vectorBytes,
      inputs,
      peaks,
    ],
    loops: [
      { count: channels / lanes, steps: [vectorBytes * x.channelStride, 0, points * inputStep, 0] },
      {
        count: items.length,
        steps: [4 * x.strides[0], 0, tileRows.length * tileColumns.length * vectorBytes, peakStep],
      },
    ],
    values: {
      tileRows: tileRows.length,
      tileColumns: tileColumns.length,
      tileRowStep: rowsApart * slabRowStep,
      inputStep,
      ...move.values,
    },
    body(k, [image, inside, first, itemPeaks], value) {
      fillSlab(k, move, [image, inside], itemPeaks, value);
      const tile = k.word.of(first);
      pointerLoop(k, value("tileRows"), [[k.scratch, () => value("tileRowStep")]], ([tileRow]) =>
        pointerLoop(k, value("tileColumns"), [[tileRow, columnsApart * vectorBytes]], ([corner]) => {
          const rows = stridedPointers(k, corner, value("slabRowStep"), schemes[0].reach);
          const point = k.word.of(tile);
          const load = (row: number, column: number): Floats => k.f32.load("f32", at(rows[row], column * vectorBytes));
          transform(k, [schemes[0].input, schemes[1].input], load, (vector) => {
            k.f32.store("f32", at(point), vector);
            k.word.advance(point, value("inputStep"));
          });
          k.word.advance(tile, vectorBytes);
        }),
      );
    },
  });
  return [clear(0, inputs), clear(peaks, layout.end - peaks), call, clearSpareTiles(design, layout)];
}

/** Nobody reads their products, but what scratch held before might be subnormal, and so very slow to multiply. */
function clearSpareTiles({ target, channels, points }: Design, layout: Layout): Call {
  const vectorBytes = 4 * target.lanes;
  const tiles = elementCount(lengthsOf(layout.box));
  return nestCall({
    key: "winograd spare tiles",
    pointers: [layout.inputs + tiles * vectorBytes],
    loops: [
      { count: layout.groups * layout.height - tiles, steps: [vectorBytes] },
      { count: (channels / target.lanes) * points, steps: [layout.inputStep] },
    ],
    values: {},
    body: (k, [point]) => k.f32.store("f32", at(point), k.f32.of(0)),
  });
}

// For each few outputs in turn: the weights' points, their products with the input's, and the places that those give.

type Name =
  | ("blocks" | "depth" | "slabs" | "groups" | "items" | "tileRows" | "tileColumns")
  | ("inputs" | "weights" | "sums")
  | ("panelStep" | "blockStep" | "slabStep" | "inputStep" | "weightStep" | "sumStep" | "itemStep" | "vectorStep");
type Values = (name: Name | MoveValue) => Word;

/** How many bytes ahead these are prefetched. */
const WEIGHTS_AHEAD = 1024;
const INPUTS_AHEAD = 256;

export function productCall(design: Design, layout: Layout, outputs: Range): Call {
  const { target, schemes, points, channels, depth, width, bias, y } = design;
  const { box, height, groups, inputs, inputStep, weights, weightStep, sums, sumStep } = layout;
  const { lanes } = target;
  const [items, tileRows, tileColumns] = lengthsOf(box);
  const places = placesOf(design, box);
  const move = moveOf(lanes, lengthsOf(places), [y.channelStride, y.strides[1], 1], tileColumns * schemes[1].places);
  const rowBytes = 4 * channels * tapCount(design);
  const together = width * lanes;
  const values: Record<Name | MoveValue, number> = {
    blocks: channels / depth,
    depth,
    slabs: depth / lanes,
    groups,
    items,
    tileRows,
    tileColumns,
    inputs,
    inputStep,
    weights,
    weightStep,
    sums,
    sumStep,
    panelStep: lanes * rowBytes,
    blockStep: (depth / lanes) * points * inputStep,
    slabStep: points * inputStep,
    itemStep: 4 * y.strides[0],
    vectorStep: 4 * lanes * y.channelStride,
    ...move.values,
  };
  const steps = [together * rowBytes, 4 * together * y.channelStride, ...(bias ? [4 * together] : [])];
  return nestCall({
    key: `winograd products ${schemes.map(({ key }) => key)} ${height}x${width} by ${move.width}${bias ? " onto bias" : ""}`,
    pointers: [
      offsetBy(design.weights, outputs.start * rowBytes),
      elementAt(y, outputs.start, [box[0].start, ...places.map(({ start }) => start)]),
      ...(bias ? [offsetBy(bias, 4 * outputs.start)] : []),
    ],
    loops: [{ count: outputs.length / together, steps }],
    values,
    body(k, [panels, ...results], value) {
      const taps = k.word.of(panels);
      const done = k.word.of(0);
      pointerLoop(k, value("blocks"), [[inScratch(k, value("inputs")), () => value("blockStep")]], ([block]) => {
        transformWeights(k, design, taps, value);
        multiply(k, design, height, block, done, value);
        k.word.advance(done, 1);
      });
      storePlaces(k, design, move, results, value);
    },
  });
}

const inScratch = (k: Emitter, offset: Word): Word => k.word.add(offset, k.scratch);

/** Does one block of channels, and moves `taps` past it. */
function transformWeights(k: Emitter, design: Design, taps: Word, value: Values): void {
  const { schemes, width } = design;
  const vectorBytes = 4 * k.target.lanes;
  const channelBytes = tapCount(design) * vectorBytes;
  pointerLoop(k, value("depth"), [[inScratch(k, value("weights")), width * vectorBytes]], ([channel]) => {
    const step = value("weightStep");
    const walks: Induction[] = [
      [taps, () => value("panelStep")],
      [channel, vectorBytes],
    ];
    pointerLoop(k, width, walks, ([panel, first]) => {
      for (let line = 0; line < channelBytes; line += CACHE_LINE) k.prefetch(at(panel, WEIGHTS_AHEAD + line));
      const point = k.word.of(first);
      const across = schemes[1].taps[0].length;
      const vectors = times(tapCount(design), (tap) => k.f32.load("f32", at(panel, tap * vectorBytes)));
      const load = (row: number, column: number): Floats => vectors[row * across + column];
      transform(k, [schemes[0].taps, schemes[1].taps], load, (vector) => {
        k.f32.store("f32", at(point), vector);
        k.word.advance(point, step);
      });
    });
    k.word.advance(taps, channelBytes);
  });
}

/** A matrix product for each point, over one block of channels. It adds to the sums, unless no block is `done`. */
function multiply(k: Emitter, design: Design, height: number, block: Word, done: Word, value: Values): void {
  const [down, across] = design.schemes;
  const tileBytes = height * 4 * k.target.lanes;
  const [inputs, sums] = [k.word.of(block), inScratch(k, value("sums"))];
  const shared = (point: Word, { taps }: Scheme): Word => k.word.min(point, taps.length - 1);
  pointerLoop(k, down.points, [[k.word.of(0), 1]], ([row]) =>
    pointerLoop(k, across.points, [[k.word.of(0), 1]], ([column]) => {
      const point = k.word.add(k.word.mul(shared(row, down), across.taps.length), shared(column, across));
      const weights = k.word.add(k.word.mul(point, value("weightStep")), inScratch(k, value("weights")));
      const walks: Induction[] = [
        [inputs, tileBytes],
        [sums, tileBytes * design.width],
      ];
      pointerLoop(k, value("groups"), walks, ([tiles, out]) => {
        const products = sumOverChannels(k, height, design.width, [tiles, weights], value);
        const store = (adding: boolean) => (): void => {
          for (const [i, sum] of products.entries()) {
            const address = at(out, 4 * k.target.lanes * i);
            k.f32.store("f32", address, adding ? k.f32.add(sum, k.f32.load("f32", address)) : sum);
          }
        };
        k.when([done, "ne", 0], store(true), store(false));
      });
      k.word.advance(inputs, value("inputStep"));
      k.word.advance(sums, value("sumStep"));
    }),
  );
}

/** Outer products: each tile's point is broadcast, and multiplies vectors of outputs. */
function sumOverChannels(k: Emitter, height: number, width: number, starts: Word[], value: Values): Floats[] {
  const { lanes } = k.target;
  const vectorBytes = 4 * lanes;
  const sums = times(height, () => times(width, () => k.f32.of(0)));
  const addSlab = ([tiles, weights]: Word[]): void => {
    const nextSlab = k.target.tuning.aggressivePrefetch && k.word.add(tiles, value("slabStep"));
    for (let line = 0; !nextSlab && line < height * vectorBytes; line += CACHE_LINE)
      k.prefetch(at(tiles, INPUTS_AHEAD + line));
    for (let channel = 0; channel < lanes; channel++) {
      if (channel > 0) k.schedulingBarrier(sums.flat());
      for (let tile = channel; nextSlab && tile < height; tile += lanes) k.prefetch(at(nextSlab, tile * vectorBytes));
      const factors = times(width, (i) => k.f32.load("f32", at(weights, (channel * width + i) * vectorBytes)));
      for (const [tile, tileSums] of sums.entries()) {
        const point = k.f32.broadcast("f32", at(tiles, tile * vectorBytes + 4 * channel));
        for (const [i, sum] of tileSums.entries()) k.set(sum, k.f32.mulAdd(point, factors[i], sum));
      }
    }
  };
  const walks: Induction[] = [
    [starts[0], () => value("slabStep")],
    [starts[1], lanes * width * vectorBytes],
  ];
  pointerLoop(k, value("slabs"), walks, addSlab, { hot: true });
  return sums.flat();
}

/** Turns the sums into places, through a slab for each item and each vector of outputs. */
function storePlaces(k: Emitter, { schemes, width }: Design, move: Move, results: Word[], value: Values): void {
  const vectorBytes = 4 * k.target.lanes;
  const [down, across] = schemes;
  const [y, biases] = results;
  const walks: Induction[] = [
    [inScratch(k, value("sums")), vectorBytes],
    [y, () => value("vectorStep")],
  ];
  if (biases) walks.push([biases, vectorBytes]);
  pointerLoop(k, width, walks, ([first, images, bias]) => {
    const tile = k.word.of(first);
    const storeTile = ([corner]: Word[]): void => {
      const step = value("sumStep");
      // Each row of places reads the sums anew, from the first cache: there are too many for the registers.
      const rows = stridedPointers(k, tile, k.word.mul(step, across.points), down.points);
      const load = (row: number, column: number): Floats =>
        k.f32.load("f32", at(column === 0 ? rows[row] : k.word.add(k.word.mul(step, column), rows[row])));
      const line = k.word.of(corner);
      transform(k, [down.output, across.output], load, (sum, _, column) => {
        k.f32.store("f32", at(line, column * vectorBytes), bias ? k.f32.add(sum, k.f32.load("f32", at(bias))) : sum);
        if (column === across.places - 1) k.word.advance(line, value("slabRowStep"));
      });
      k.word.advance(tile, width * vectorBytes);
    };
    pointerLoop(k, value("items"), [[images, () => value("itemStep")]], ([image]) => {
      pointerLoop(
        k,
        value("tileRows"),
        [[k.scratch, () => k.word.mul(value("slabRowStep"), down.places)]],
        ([tileRow]) => pointerLoop(k, value("tileColumns"), [[tileRow, across.places * vectorBytes]], storeTile),
      );
      emptySlab(k, move, [image, k.scratch], value);
    });
  });
}

// A slab is a rectangle of an image in scratch memory, with a vector of adjacent channels at each element.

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

type MoveValues = (name: MoveValue) => Word;

function overRows(k: Emitter, [image, slab]: Word[], value: MoveValues, body: (row: Word[]) => void): void {
  const walks: Induction[] = [
    [image, () => value("rowStep")],
    [slab, () => value("slabRowStep")],
  ];
  pointerLoop(k, value("rows"), walks, body);
}

/** The last square of a row overlaps the one before it, so that only short rows need partial vectors. */
function overSquares(k: Emitter, width: number, starts: Word[], value: MoveValues, body: (at: Word[]) => void): void {
  const { lanes } = k.target;
  overRows(k, starts, value, ([image, slab]) =>
    pointerLoop(k, value("squares"), [[k.word.of(0), lanes]], ([next]) => {
      const column = k.word.min(next, k.word.sub(value("columns"), width));
      body([k.word.add(k.word.mul(column, 4), image), k.word.add(k.word.mul(column, 4 * lanes), slab)]);
    }),
  );
}

/** Also raises `peaks`, which has an integer for each of the slab's elements. As integers, NaNs are the largest. */
export function fillSlab(k: Emitter, { width }: Move, starts: Word[], peaks: Word, value: MoveValues): void {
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
export function emptySlab(k: Emitter, { width }: Move, starts: [image: Word, slab: Word], value: MoveValues): void {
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
