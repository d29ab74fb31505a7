// The gradient of a convolution's weights. For each output channel and tap, it is a dot product over all positions of
// the output's gradient with the input under that tap.
//
// Layout: the input is staged as planes, as in the forward pass (staging.ts), and the output's gradient as rows with
// the same spacing and zeros in the gaps. The lanes run along the positions, so each tile ends in horizontal sums.
//
// Loop order: the positions are divided into parts (split-K), each of which gives a partial gradient for the caller to
// sum. A task takes one part and one block of channels, and loops over boxes, groups, tiles of output channels by taps,
// and vectors of positions.
import { at, type Emitter, type Floats, type Target, type Word } from "../language/emitter.js";
import { nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import { type Call, offsetBy, splitRange, taskCount, type Work } from "../task.js";
import {
  acrossGroups,
  type Box,
  type ChannelBlock,
  type ConvGeometry,
  type ConvProblem,
  combinations,
  FMA_COST,
  PLANE_OVERHEAD,
  positionCount,
  rangesUpTo,
  tapCount,
} from "./problem.js";
import { planesPerChannel, type RowMatrix, Stager, type StagingLayout, splitPositions, type Tile } from "./staging.js";

/** Sized so that a tile's rows stay in L1, and the planes and all of the rows in L2. */
const BOX_POSITIONS = 1024;
const PLANE_BYTES = 160 * 1024;
const BLOCK_OUT_CHANNELS = 48;
/** A tile's horizontal sums cost as much as this many vectors of positions. */
const HORIZONTAL_SUM_COST = 6;
/** Split-K gives a small weight enough tasks for many threads. */
const MAX_PARTS = 16;
const MAX_PARTIAL_SUMS = 2 ** 20;
const MAX_TILE_ROWS = 4;
/** A tile's row is reduced into one vector, a lane per tap, and every target has at least this many lanes. */
const MAX_TILE_TAPS = 4;

/** The boxes of each part. They depend on the problem alone, so that the thread count never changes the result. */
export function gradientParts({ lanes }: Target, geometry: ConvGeometry): Box[][] {
  const { axes, groups, outChannels, inChannels } = geometry;
  const boxes = splitPositions(axes, BOX_POSITIONS, lanes, HORIZONTAL_SUM_COST * lanes);
  const affordable = Math.ceil(MAX_PARTIAL_SUMS / (groups * outChannels * inChannels * tapCount(geometry)));
  const parts = splitRange(boxes.length, Math.min(MAX_PARTS, affordable));
  return parts.map(({ start, length }) => boxes.slice(start, start + length));
}

/** `y` is the gradient of the output, and `weights` gets one partial gradient for each part. */
export function weightGradient(target: Target, problem: ConvProblem, threads: number): Work {
  const { groups, outChannels, inChannels } = problem;
  const [taps, positions, tile] = [tapCount(problem), positionCount(problem), gradientTile(target)];
  const parts = gradientParts(target, problem);
  const pairCost = (taps * positions * FMA_COST) / target.lanes;
  const wanted = taskCount(groups * outChannels * inChannels * pairCost, threads);
  const channelBlocks = splitWeights(problem, positions / parts.flat().length, wanted / parts.length, tile.rows);
  const rowStep = 4 * inChannels * taps;

  let scratchBytes = 0;
  const tasks = parts.flatMap((boxes, part) =>
    channelBlocks.map((channels) => {
      const stager = new Stager(target.lanes, problem);
      const rows = acrossGroups(channels.groups, channels.outChannels, outChannels);
      const first = (part * groups * outChannels + rows.start) * rowStep + 4 * channels.inChannels.start * taps;
      const block = {
        groups: channels.groups.length,
        outChannels: channels.outChannels.length,
        taps: channels.inChannels.length * taps,
        out: { pointer: offsetBy(problem.weights, first), rowStep },
      };
      for (const [index, box] of boxes.entries()) {
        const layout = stager.begin(box, channels, true);
        stager.load(layout, problem.x, channels);
        stager.loadRows(layout, problem.y, rows);
        stager.calls.push(...gradientCalls(target, tile, layout, { ...block, accumulates: index > 0 }));
      }
      scratchBytes = Math.max(scratchBytes, stager.scratchBytes);
      return { calls: stager.calls, cost: (rows.length * channels.inChannels.length * pairCost) / parts.length };
    }),
  );
  return { tasks, scratchBytes };
}

/** Blocks of the weights whose planes and rows stay in cache: at least `minBlocks`, where the shapes allow. */
function splitWeights(problem: ConvGeometry, positions: number, minBlocks: number, tileRows: number): ChannelBlock[] {
  const { axes, groups, inChannels, outChannels } = problem;
  const outputRanges = rangesUpTo(outChannels, BLOCK_OUT_CHANNELS, tileRows);
  const cached = PLANE_BYTES / (4 * (positions + PLANE_OVERHEAD) * planesPerChannel(axes));
  const limit = Math.min(cached, (groups * inChannels * outputRanges.length) / minBlocks);
  const groupRanges = rangesUpTo(groups, outputRanges.length === 1 ? limit / Math.max(inChannels, outChannels) : 1);
  const choices = combinations([groupRanges, outputRanges, rangesUpTo(inChannels, limit)]);
  return choices.map(([groups, outChannels, inChannels]) => ({ groups, outChannels, inChannels }));
}

function gradientTile({ vectorRegisters, hoistsLoads }: Target): Tile {
  const width = hoistsLoads ? MAX_TILE_TAPS - 1 : MAX_TILE_TAPS;
  return { rows: Math.min(MAX_TILE_ROWS, Math.floor((vectorRegisters - (hoistsLoads ? 2 : 1)) / (width + 1))), width };
}

interface GradientBlock {
  readonly groups: number;
  /** Per group. */
  readonly outChannels: number;
  readonly taps: number;
  readonly out: RowMatrix;
  /** Whether `out` already holds the sums over earlier boxes. */
  readonly accumulates: boolean;
}

/** Dot products of the staged rows, which are zero in the gaps, with each tap's inputs. */
function gradientCalls({ lanes }: Target, tile: Tile, layout: StagingLayout, block: GradientBlock): Call[] {
  const { out, outChannels, accumulates } = block;
  const { inputs, groupStep, rowStep, mask, spare } = layout;
  return tilesAndTail(outChannels, tile.rows).flatMap((rows) =>
    tilesAndTail(block.taps, tile.width).map((taps) =>
      nestCall({
        key: `conv gradient ${rows.size}x${taps.size}${accumulates ? " accumulating" : ""}`,
        pointers: [
          layout.rows + rows.start * rowStep,
          4 * taps.start,
          offsetRef(out.pointer, rows.start * out.rowStep + 4 * taps.start),
          inputs,
        ],
        loops: [
          { count: block.groups, steps: [outChannels * rowStep, 0, outChannels * out.rowStep, groupStep] },
          { count: rows.count, steps: [rows.size * rowStep, 0, rows.size * out.rowStep, 0] },
          { count: taps.count, steps: [0, 4 * taps.size, 4 * taps.size, 0] },
        ],
        values: { rowStep, outStep: out.rowStep, vectors: Math.ceil(layout.planes.span / lanes), mask, spare },
        body(k, [first, entry, result, planes], value) {
          const sumTile = (maskRow?: Word): Floats[] => {
            const starts = times(taps.size, (tap) => k.word.add(k.word.load(at(entry, 4 * tap)), planes));
            const factors = stridedPointers(k, first, value("rowStep"), rows.size);
            return microkernel(k, factors, starts, value("vectors"), maskRow).map((row) => horizontalSums(k, row));
          };
          const sums = sumTile();
          // A zero in a gap times a non-finite input is a NaN, in every row. If so, redo the tile with the mask.
          k.when([hasNaN(k, sums[0], k.word.add(k.scratch, value("spare"))), "ne", 0], () => {
            for (const [row, totals] of sumTile(k.word.add(k.scratch, value("mask"))).entries())
              k.set(sums[row], totals);
          });
          const [cursor, access] = [k.word.of(result), { lanes: taps.size }];
          for (const totals of sums) {
            const all = accumulates ? k.f32.add(totals, k.f32.load("f32", at(cursor), access)) : totals;
            k.f32.store("f32", at(cursor), all, access);
            k.word.advance(cursor, value("outStep"));
          }
        },
      }),
    ),
  );
}

/** With a mask, the inputs in the gaps count as zeros, which is slower. */
function microkernel(k: Emitter, rows: readonly Word[], taps: readonly Word[], vectors: Word, mask?: Word): Floats[][] {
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

/** Non-zero if any tap's sum is a NaN. The language moves a lane to a word only through memory. */
function hasNaN(k: Emitter, totals: Floats, spare: Word): Word {
  let found = k.f32.compare(totals, "ne", totals);
  for (let distance = 1; distance < MAX_TILE_TAPS; distance *= 2)
    found = k.i32.or(found, k.i32.swapLanes(found, distance));
  k.i32.store("i32", at(spare), found, { lanes: 1 });
  return k.word.load(at(spare));
}

/** Lane `i` of the result is the sum of the lanes of vector `i`. Each round halves the number of vectors. */
function horizontalSums(k: Emitter, vectors: readonly Floats[], distance = 1): Floats {
  const { f32, i32, target } = k;
  if (distance === target.lanes) return vectors[0];
  const halved = times(Math.ceil(vectors.length / 2), (pair) => {
    const [low, high] = vectors.slice(2 * pair);
    if (high === undefined) return f32.add(low, f32.swapLanes(low, distance));
    const isHigh = i32.ofLanes(times(target.lanes, (lane) => (lane & distance ? -1 : 0)));
    return f32.add(f32.select(isHigh, high, low), f32.swapLanes(f32.select(isHigh, low, high), distance));
  });
  return horizontalSums(k, halved, 2 * distance);
}
