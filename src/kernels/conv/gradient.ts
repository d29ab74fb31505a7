// The gradient of a convolution's weights.
import type { Target } from "../language/emitter.js";
import { at, type Emitter, type Floats, type Word } from "../language/emitter.js";
import { nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import type { Call } from "../task.js";
import { offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import {
  acrossGroups,
  type Box,
  combinations,
  type Geometry,
  type Images,
  PRODUCT_COST,
  placeCount,
  rangesUpTo,
  type Share,
  SLACK,
  tapCount,
} from "./problem.js";
import type { Layout, Rows, Tile } from "./staging.js";
import { cutPlaces, planesPerChannel, Stage } from "./staging.js";

export interface WeightGradient extends Geometry {
  readonly x: Images;
  /** The gradient of the convolution's result. */
  readonly y: Images;
  /** Dense, with a whole gradient for each part of the places. */
  readonly out: Pointer;
}

/** A tile's rows stay in the first cache, and the planes and all of the rows in the second. */
const BOX_PLACES = 1024;
const PLANE_BYTES = 160 * 1024;
const BLOCK_OUTPUTS = 48;
/** Summing a tile across its lanes costs as much as this many vectors of places. */
const FOLD_VECTORS = 6;
/** Small weights are summed in parts, so that there is work for many threads. */
const MOST_PARTS = 16;
const MOST_PARTIAL_SUMS = 2 ** 20;

/** The boxes of each part. They depend on the problem alone, so that the thread count never changes the result. */
export function gradientParts({ lanes }: Target, geometry: Geometry): Box[][] {
  const { axes, groups, outputs, channels } = geometry;
  const boxes = cutPlaces(axes, BOX_PLACES, lanes, FOLD_VECTORS * lanes);
  const affordable = Math.ceil(MOST_PARTIAL_SUMS / (groups * outputs * channels * tapCount(geometry)));
  const parts = splitRange(boxes.length, Math.min(MOST_PARTS, affordable));
  return parts.map(({ start, length }) => boxes.slice(start, start + length));
}

/** Shares of the weights whose planes and rows stay in cache: at least this many, where the shapes allow. */
function splitWeights(problem: Geometry, boxPlaces: number, pieces: number, tileRows: number): Share[] {
  const { axes, groups, channels, outputs } = problem;
  const outputRanges = rangesUpTo(outputs, BLOCK_OUTPUTS, tileRows);
  const cached = PLANE_BYTES / (4 * (boxPlaces + SLACK) * planesPerChannel(axes));
  const most = Math.min(cached, (groups * channels * outputRanges.length) / pieces);
  const groupRanges = rangesUpTo(groups, outputRanges.length === 1 ? most / Math.max(channels, outputs) : 1);
  const choices = combinations([groupRanges, outputRanges, rangesUpTo(channels, most)]);
  return choices.map(([groups, outputs, channels]) => ({ groups, outputs, channels }));
}

export function weightGradient(target: Target, problem: WeightGradient, threads: number): Work {
  const { groups, outputs, channels } = problem;
  const [taps, places, tile] = [tapCount(problem), placeCount(problem), gradientTile(target)];
  const parts = gradientParts(target, problem);
  const pairCost = (taps * places * PRODUCT_COST) / target.lanes;
  const pieces = taskCount(groups * outputs * channels * pairCost, threads);
  const shares = splitWeights(problem, places / parts.flat().length, pieces / parts.length, tile.rows);
  const rowStep = 4 * channels * taps;

  let scratchBytes = 0;
  const tasks = parts.flatMap((boxes, part) =>
    shares.map((share) => {
      const stage = new Stage(target.lanes, problem);
      const rows = acrossGroups(share.groups, share.outputs, outputs);
      const first = (part * groups * outputs + rows.start) * rowStep + 4 * share.channels.start * taps;
      const block = {
        groups: share.groups.length,
        outputs: share.outputs.length,
        taps: share.channels.length * taps,
        out: { place: offsetBy(problem.out, first), rowStep },
      };
      for (const [index, box] of boxes.entries()) {
        const layout = stage.begin(box, share, true);
        stage.load(layout, problem.x, share);
        stage.loadRows(layout, problem.y, rows);
        stage.calls.push(...gradientCalls(target, tile, layout, { ...block, resumes: index > 0 }));
      }
      scratchBytes = Math.max(scratchBytes, stage.scratchBytes);
      return { calls: stage.calls, cost: (rows.length * share.channels.length * pairCost) / parts.length };
    }),
  );
  return { tasks, scratchBytes };
}

// The inner loop of the weights' gradient. As in the forward one, lanes run along the places.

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
