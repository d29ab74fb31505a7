// For each few outputs in turn: the weights' points, their products with the input's, and the places that those give.
import { elementAt, lengthsOf, tapCount } from "../conv/problem.js";
import { at, CACHE_LINE, type Emitter, type Floats, type Word } from "../language/emitter.js";
import { type Induction, nestCall, pointerLoop, stridedPointers, times } from "../loops.js";
import type { Range } from "../task.js";
import { type Call, offsetBy } from "../task.js";
import { type Design, type Layout, placesOf } from "./design.js";
import { type Scheme, transform } from "./scheme.js";
import { emptySlab, type Move, type MoveValue, moveOf } from "./slabs.js";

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
