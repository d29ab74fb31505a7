/**
 * GEMM and GEMV microkernels for f32, f16 and bf16 weights. B is widened as it is loaded, and sums are in f32.
 *
 * - Outer products have lanes along N. For each k, they load the tile's vectors of B, and then broadcast each row's
 *   element of A into one multiply-add per vector. No horizontal sum is needed.
 * - Dot products have lanes along K, for an unpacked B that is contiguous that way. Each element of the tile has a
 *   vector accumulator, which is reduced at the end.
 */
import type { Emitter, FloatElement, Floats, Target, Word } from "../language/emitter.js";
import { at, CACHE_LINE, ELEMENT_BYTES } from "../language/emitter.js";
import { ceilDiv, pointerLoop, stridedPointers, times } from "../loops.js";
import { reduceLanes } from "../math.js";
import type { Microkernel, MicrokernelArgs, Tile } from "./microkernel.js";
import { activeLanes, candidateTiles, L1_PREFETCH_DISTANCE, prefetchDistance, prefetchStreams } from "./microkernel.js";

/** How B is read: in panels, from memory or mostly from cache; or in place, in rows that are contiguous along N. */
export type FloatLayout = "streamed panels" | "cached panels" | "rows";

/** Tile widths, in vectors. A width of one would need a broadcast for every multiply-add. */
const TILE_VECTORS = [4, 3, 2];

/** How many terms an accumulator takes before it restarts, so that rounding error does not grow with K. */
const MAX_SUM_LENGTH = 256;

/** No target has fewer lanes, so a row of the tile's results fits one vector. */
const MAX_DOT_COLUMNS = 4;
/** Enough to hide the latency of a multiply-add. */
const MAX_DOT_ACCUMULATORS = 8;

export function outerProductKernel(target: Target, element: FloatElement, layout: FloatLayout): Microkernel {
  const widths = TILE_VECTORS.map((vectors) => vectors * target.lanes);
  // The accumulators, and one k of B.
  const registers = (tile: Tile): number => ((tile.rows + 1) * tile.columns) / target.lanes;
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
export function preferSquareTiles({ lanes }: Target, microkernel: Microkernel): Microkernel {
  const loads = ({ rows, columns }: Tile): number => 1 / rows + lanes / columns;
  return { ...microkernel, tiles: (rows) => microkernel.tiles(rows).toSorted((a, b) => loads(a) - loads(b)) };
}

function emitOuterProducts(
  k: Emitter,
  element: FloatElement,
  layout: FloatLayout,
  tile: Tile,
  args: MicrokernelArgs,
): Floats[][] {
  const { lanes } = k.target;
  const vectors = Math.ceil(tile.columns / lanes);
  const vectorBytes = lanes * ELEMENT_BYTES[element];
  const rows = stridedPointers(k, args.a, args.value("rowStep"), tile.rows);
  const streams = stridedPointers(k, args.b, args.value("panelStep"), layout === "rows" ? 1 : vectors);
  const depthStep = layout === "rows" ? args.value("depthStep") : undefined;
  const sums = rows.map(() => times(vectors, () => k.f32.of(0)));

  const loadWeights = (step: number): Floats[] => {
    if (!depthStep) return streams.map((panel) => k.f32.load(element, at(panel, step * vectorBytes)));
    const weights = times(vectors, (vector) =>
      k.f32.load(element, at(streams[0], vector * vectorBytes), { lanes: activeLanes(k.target, tile, vector) }),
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
        const value = k.f32.broadcast("f32", at(rows[row], step * 4));
        for (const [vector, sum] of rowSums.entries()) k.set(sum, k.f32.mulAdd(value, weights[vector], sum));
      }
    }
    for (const row of rows) k.word.advance(row, steps * 4);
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
  if (layout === "streamed panels") blockedSum(k, sums.flat(), iterations(), MAX_SUM_LENGTH / unroll, addIteration);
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
export function dotKernel(target: Target, element: FloatElement, columns: number, depth: number): Microkernel {
  const tail = depth % target.lanes;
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

function emitDots(k: Emitter, element: FloatElement, tail: number, tile: Tile, args: MicrokernelArgs): Floats[][] {
  const { lanes } = k.target;
  const rows = stridedPointers(k, args.a, args.value("rowStep"), tile.rows);
  const columns = stridedPointers(k, args.b, args.value("laneStep"), tile.columns);
  const sums = rows.map(() => columns.map(() => k.f32.of(0)));

  const addVector = (length: number): void => {
    const weights = columns.map((column) => k.f32.load(element, at(column), { lanes: length }));
    for (const [row, rowSums] of sums.entries()) {
      const values = k.f32.load("f32", at(rows[row]), { lanes: length });
      for (const [column, sum] of rowSums.entries()) k.set(sum, k.f32.mulAdd(values, weights[column], sum));
    }
    for (const row of rows) k.word.advance(row, length * 4);
    for (const column of columns) k.word.advance(column, length * ELEMENT_BYTES[element]);
  };
  k.repeat(k.word.shiftRight(args.value("depth"), Math.log2(lanes)), () => addVector(lanes), { hot: true });
  if (tail > 0) addVector(tail);

  const onlyLane = (lane: number): number[] => times(lanes, (other) => (other === lane ? -1 : 0));
  return sums.map((rowSums) => [
    rowSums
      .map((sum) => reduceLanes(k, sum, (x, y) => k.f32.add(x, y)))
      .reduce((row, total, column) => k.f32.select(k.i32.ofLanes(onlyLane(column)), total, row)),
  ]);
}
