/**
 * GEMM and GEMV microkernels for float weights. B is widened as it is loaded, and A and the sums are f32, or all are f64.
 *
 * - Outer products have lanes along N. For each k, they load the tile's vectors of B, and then broadcast each row's
 *   element of A into one multiply-add per vector. No horizontal sum is needed.
 * - Dot products have lanes along K, for an unpacked B that is contiguous that way. Each element of the tile has a
 *   vector accumulator, which is reduced at the end.
 */

import { bytesFor } from "../../dtypes/layout.js";
import type { Emitter, Floats, Target, Word } from "../language/emitter.js";
import { at, CACHE_LINE } from "../language/emitter.js";
import { ceilDiv, pointerLoop, stridedPointers, times } from "../loops.js";
import { precisionOf, type RealElement, type Reals, realOps, sumLanes, withLane } from "../precision.js";
import type { Microkernel, MicrokernelArgs, Tile } from "./microkernel.js";
import { activeLanes, candidateTiles, L1_PREFETCH_DISTANCE, prefetchDistance, prefetchStreams } from "./microkernel.js";

/** How B is read: in panels, from memory or mostly from cache; or in place, in rows that are contiguous along N. */
export type FloatLayout = "streamed panels" | "cached panels" | "rows";

/** Tile widths, in vectors. A width of one would need a broadcast for every multiply-add. */
const TILE_VECTORS = [4, 3, 2];

/** How many terms an accumulator takes before it restarts, so that rounding error does not grow with K. */
const MAX_SUM_LENGTH = 256;

const MAX_DOT_COLUMNS = 4;
/** Enough to hide the latency of a multiply-add. */
const MAX_DOT_ACCUMULATORS = 8;

export function outerProductKernel(target: Target, element: RealElement, layout: FloatLayout): Microkernel {
  const { lanes } = precisionOf(target, element);
  const widths = TILE_VECTORS.map((vectors) => vectors * lanes);
  // The accumulators, and one k of B.
  const registers = (tile: Tile): number => ((tile.rows + 1) * tile.columns) / lanes;
  return {
    key: `${element} ${layout}`,
    tiles: (rows) => candidateTiles(target, rows, widths, registers),
    emit: (k, tile, args) => emitOuterProducts(k, element, layout, tile, args),
    prefetchesResult: layout === "cached panels",
    isLatencyBound: layout === "cached panels",
    cost: target.hasFusedMulAdd ? 0.2 : 0.3,
  };
}

/** With B in cache, loads are the bottleneck, and the squarest tile has the fewest per multiply-add. */
export function preferSquareTiles(lanes: number, microkernel: Microkernel): Microkernel {
  const loads = ({ rows, columns }: Tile): number => 1 / rows + lanes / columns;
  return { ...microkernel, tiles: (rows) => microkernel.tiles(rows).toSorted((a, b) => loads(a) - loads(b)) };
}

function emitOuterProducts(
  k: Emitter,
  element: RealElement,
  layout: FloatLayout,
  tile: Tile,
  args: MicrokernelArgs,
): Reals[][] {
  const precision = precisionOf(k.target, element);
  const [{ dtype, lanes }, ops] = [precision, realOps(k, element)];
  const vectors = Math.ceil(tile.columns / lanes);
  const vectorBytes = bytesFor(element, lanes);
  const rows = stridedPointers(k, args.a, args.value("rowStep"), tile.rows);
  const streams = stridedPointers(k, args.b, args.value("panelStep"), layout === "rows" ? 1 : vectors);
  const depthStep = layout === "rows" ? args.value("depthStep") : undefined;
  const sums = rows.map(() => times(vectors, () => ops.of(0)));

  const loadWeights = (step: number): Reals[] => {
    if (!depthStep) return streams.map((panel) => ops.load(element, at(panel, step * vectorBytes)));
    const weights = times(vectors, (vector) =>
      ops.load(element, at(streams[0], vector * vectorBytes), { lanes: activeLanes(precision, tile, vector) }),
    );
    k.word.advance(streams[0], depthStep);
    return weights;
  };

  const prefetchToL1 = (step: number, steps: number): void => {
    if (layout !== "cached panels" || !k.target.tuning.aggressivePrefetch) return;
    const offset = step * vectorBytes;
    if (offset % CACHE_LINE === 0) for (const panel of streams) k.prefetch(at(panel, offset + L1_PREFETCH_DISTANCE.b));
    for (let row = step; row < rows.length; row += steps) k.prefetch(at(rows[row], L1_PREFETCH_DISTANCE.a));
  };

  const addSteps = (steps: number): void => {
    for (let step = 0; step < steps; step++) {
      if (step > 0) k.schedulingBarrier(sums.flat());
      const weights = loadWeights(step);
      if (steps > 1) prefetchToL1(step, steps);
      for (const [row, rowSums] of sums.entries()) {
        const value = ops.broadcast(dtype, at(rows[row], step * precision.bytes));
        for (const [vector, sum] of rowSums.entries()) k.set(sum, ops.mulAdd(value, weights[vector], sum));
      }
    }
    for (const row of rows) k.word.advance(row, steps * precision.bytes);
    if (!depthStep) for (const panel of streams) k.word.advance(panel, steps * vectorBytes);
  };

  // Deeper unrolling pays only where neither memory nor V8's own scheduling is the limit.
  const unroll = layout === "cached panels" && !k.target.hoistsLoads ? 8 : 4;
  const iterations = (): Word => k.word.shiftRight(args.value("depth"), Math.log2(unroll));
  const bytes = unroll * vectorBytes;
  const nextDistance =
    layout === "streamed panels" ? prefetchDistance(k, streams.length, args, iterations(), bytes) : undefined;
  const addIteration = (): void => {
    const distance = nextDistance?.();
    if (distance)
      prefetchStreams(
        k,
        streams.map((panel) => k.word.add(panel, distance)),
        bytes,
      );
    addSteps(unroll);
  };
  if (layout === "streamed panels")
    blockedSum(k, sums.flat() as Floats[], iterations(), MAX_SUM_LENGTH / unroll, addIteration);
  else k.repeat(iterations(), addIteration, { hot: true });
  k.repeat(k.word.sub(args.value("depth"), k.word.mul(iterations(), unroll)), () => addSteps(1));
  return sums;
}

/** A GEMV has no cache blocks along K, so it restarts its accumulators every `size` iterations, a power of two. */
function blockedSum(
  k: Emitter,
  sums: readonly Floats[],
  iterations: Word,
  size: number,
  addIteration: () => void,
): void {
  const totals = sums.map(() => k.f32.of(0));
  pointerLoop(k, ceilDiv(k, iterations, size), [[iterations, -size]], ([left]) => {
    k.repeat(k.word.min(left, size), addIteration, { hot: true });
    for (const [i, sum] of sums.entries()) {
      k.set(totals[i], k.f32.add(totals[i], sum));
      k.set(sum, 0);
    }
  });
  for (const [i, sum] of sums.entries()) k.set(sum, totals[i]);
}

/** With a small M or N, a horizontal sum for each result costs less than transposing B or leaving lanes idle. */
export function dotKernel(target: Target, element: RealElement, columns: number, depth: number): Microkernel {
  const tail = depth % precisionOf(target, element).lanes;
  const width = Math.min(columns, MAX_DOT_COLUMNS);
  const registers = (tile: Tile): number => (tile.rows + 1) * width;
  return {
    key: `${element} dots tail=${tail}`,
    tiles: (rows) =>
      candidateTiles(target, Math.min(rows, Math.floor(MAX_DOT_ACCUMULATORS / width)), [width], registers),
    emit: (k, tile, args) => emitDots(k, element, tail, tile, args),
    cost: 0.3,
  };
}

function emitDots(k: Emitter, element: RealElement, tail: number, tile: Tile, args: MicrokernelArgs): Reals[][] {
  const [{ dtype, bytes, lanes }, ops] = [precisionOf(k.target, element), realOps(k, element)];
  const rows = stridedPointers(k, args.a, args.value("rowStep"), tile.rows);
  const columns = stridedPointers(k, args.b, args.value("laneStep"), tile.columns);
  const sums = rows.map(() => columns.map(() => ops.of(0)));

  const addVector = (length: number): void => {
    const weights = columns.map((column) => ops.load(element, at(column), { lanes: length }));
    for (const [row, rowSums] of sums.entries()) {
      const values = ops.load(dtype, at(rows[row]), { lanes: length });
      for (const [column, sum] of rowSums.entries()) k.set(sum, ops.mulAdd(values, weights[column], sum));
    }
    for (const row of rows) k.word.advance(row, length * bytes);
    for (const column of columns) k.word.advance(column, bytesFor(element, length));
  };
  k.repeat(k.word.shiftRight(args.value("depth"), Math.log2(lanes)), () => addVector(lanes), { hot: true });
  if (tail > 0) addVector(tail);

  return sums.map((rowSums) =>
    times(Math.ceil(tile.columns / lanes), (vector) =>
      rowSums
        .slice(vector * lanes, (vector + 1) * lanes)
        .map((sum) => sumLanes(k, sum))
        .reduce((row, total, lane) => withLane(k, row, lane, total)),
    ),
  );
}
