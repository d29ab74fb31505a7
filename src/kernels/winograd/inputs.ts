import { elementCount } from "../../dtypes/layout.js";
import { clear } from "../conv/moves.js";
import { elementAt, lengthsOf } from "../conv/problem.js";
import { at, type Floats } from "../language/emitter.js";
import { nestCall, pointerLoop, stridedPointers } from "../loops.js";
import type { Call } from "../task.js";
import { type Design, inputUnder, type Layout } from "./design.js";
import { transform } from "./scheme.js";
import { fillSlab, moveOf } from "./slabs.js";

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
