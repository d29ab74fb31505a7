// The inner loop of the weights' gradient. As in the forward one, lanes run along the places.
import { at, type Emitter, type Floats, type Target, type Word } from "../language/emitter.js";
import { nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import type { Call } from "../task.js";
import type { Layout } from "./stage.js";
import type { Rows, Tile } from "./tiles.js";

const TALLEST = 4;
/** Every target's vectors have at least this many lanes, to fold a sum into each. */
const TAPS_AT_ONCE = 4;

export function gradientTile({ vectorRegisters, hoistsLoads }: Target): Tile {
  const width = hoistsLoads ? TAPS_AT_ONCE - 1 : TAPS_AT_ONCE;
  return { rows: Math.min(TALLEST, Math.floor((vectorRegisters - (hoistsLoads ? 2 : 1)) / (width + 1))), width };
}

export interface GradientBlock {
  readonly groups: number;
  /** In each group. */
  readonly outputs: number;
  readonly taps: number;
  readonly out: Rows;
  /** Whether `out` already holds the sums over earlier boxes. */
  readonly resumes: boolean;
}

/** Dot products of the staged rows, which are zero between the places, with what each tap meets. */
export function gradientCalls({ lanes }: Target, tile: Tile, layout: Layout, block: GradientBlock): Call[] {
  const { out, outputs, resumes } = block;
  const { inputs, groupStep, rowStep, mask, spare } = layout;
  return tilesAndTail(outputs, tile.rows).flatMap((rows) =>
    tilesAndTail(block.taps, tile.width).map((taps) =>
      nestCall({
        key: `conv gradient ${rows.size}x${taps.size}${resumes ? " resumed" : ""}`,
        pointers: [
          layout.rows + rows.start * rowStep,
          4 * taps.start,
          offsetRef(out.place, rows.start * out.rowStep + 4 * taps.start),
          inputs,
        ],
        loops: [
          { count: block.groups, steps: [outputs * rowStep, 0, outputs * out.rowStep, groupStep] },
          { count: rows.count, steps: [rows.size * rowStep, 0, rows.size * out.rowStep, 0] },
          { count: taps.count, steps: [0, 4 * taps.size, 4 * taps.size, 0] },
        ],
        values: { rowStep, outStep: out.rowStep, vectors: Math.ceil(layout.planes.span / lanes), mask, spare },
        body(k, [first, entry, result, planes], value) {
          const sumTile = (maskRow?: Word): Floats[] => {
            const starts = times(taps.size, (tap) => k.word.add(k.word.load(at(entry, 4 * tap)), planes));
            const factors = stridedPointers(k, first, value("rowStep"), rows.size);
            return sumOverPlaces(k, factors, starts, value("vectors"), maskRow).map((row) => foldEach(k, row));
          };
          const sums = sumTile();
          // A zero between the places makes a NaN of an input that is not finite, and does so in every row.
          k.when([hasNaN(k, sums[0], k.word.add(k.scratch, value("spare"))), "ne", 0], () => {
            for (const [row, totals] of sumTile(k.word.add(k.scratch, value("mask"))).entries())
              k.set(sums[row], totals);
          });
          const [cursor, access] = [k.word.of(result), { lanes: taps.size }];
          for (const totals of sums) {
            const all = resumes ? k.f32.add(totals, k.f32.load("f32", at(cursor), access)) : totals;
            k.f32.store("f32", at(cursor), all, access);
            k.word.advance(cursor, value("outStep"));
          }
        },
      }),
    ),
  );
}

/** With a mask, the inputs between the places count as zeros. That is slower. */
function sumOverPlaces(
  k: Emitter,
  rows: readonly Word[],
  taps: readonly Word[],
  vectors: Word,
  mask?: Word,
): Floats[][] {
  const sums = rows.map(() => taps.map(() => k.f32.of(0)));
  const addVector = (): void => {
    const factors = rows.map((row) => k.f32.load("f32", at(row)));
    for (const [tap, start] of taps.entries()) {
      const loaded = k.f32.load("f32", at(start));
      const inputs = mask ? k.f32.select(k.i32.load("i32", at(mask)), loaded, 0) : loaded;
      for (const [row, factor] of factors.entries())
        k.set(sums[row][tap], k.f32.mulAdd(factor, inputs, sums[row][tap]));
    }
    for (const cursor of [...rows, ...taps, ...(mask ? [mask] : [])]) k.word.advance(cursor, 4 * k.target.lanes);
  };
  k.repeat(vectors, addVector, { hot: !mask });
  return sums;
}

/** Not zero if any tap's sum is a NaN. A lane reaches a word only through memory. */
function hasNaN(k: Emitter, totals: Floats, spare: Word): Word {
  let found = k.f32.compare(totals, "ne", totals);
  for (let distance = 1; distance < TAPS_AT_ONCE; distance *= 2)
    found = k.i32.or(found, k.i32.swapLanes(found, distance));
  k.i32.store("i32", at(spare), found, { lanes: 1 });
  return k.word.load(at(spare));
}

/** Lane `i` of the result is the sum of the lanes of vector `i`. Each round halves the number of vectors. */
function foldEach(k: Emitter, vectors: readonly Floats[], distance = 1): Floats {
  const { f32, i32, target } = k;
  if (distance === target.lanes) return vectors[0];
  const folded = times(Math.ceil(vectors.length / 2), (pair) => {
    const [low, high] = vectors.slice(2 * pair);
    if (high === undefined) return f32.add(low, f32.swapLanes(low, distance));
    const isHigh = i32.ofLanes(times(target.lanes, (lane) => (lane & distance ? -1 : 0)));
    return f32.add(f32.select(isHigh, high, low), f32.swapLanes(f32.select(isHigh, low, high), distance));
  });
  return foldEach(k, folded, 2 * distance);
}
