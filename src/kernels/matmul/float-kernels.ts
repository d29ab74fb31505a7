import {
  at,
  CACHE_LINE,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type Floats,
  type Target,
  type Word,
} from "../language/emitter.js";
import { ceilDiv, pointerLoop, stridedPointers, times } from "../loops.js";
import { reduceLanes } from "../math.js";
import { L1_AHEAD, liveLanes, type Operands, type Product, readAhead, type Tile, tilesThatFit } from "./microkernel.js";

/**
 * Where the vectors of `b` lie: one after another in panels, which come from memory or are mostly in cache; or
 * side by side in rows that run along `n`.
 */
export type FloatLayout = "panels" | "cached panels" | "rows";

/** A single vector would take a broadcast for every multiply-add. */
const TILE_VECTORS = [4, 3, 2];

/** How many products a running total takes, so that its rounding error does not grow with the depth. */
const SUM_DEPTH = 256;

/** Outer products: each value of `a` is broadcast, and multiplies vectors of output channels. */
export function floatProduct(target: Target, element: FloatElement, layout: FloatLayout): Product {
  const widths = TILE_VECTORS.map((vectors) => vectors * target.lanes);
  // The sums, and one row of `b`.
  const registers = (tile: Tile): number => ((tile.rows + 1) * tile.columns) / target.lanes;
  return {
    key: `${element} ${layout}`,
    tiles: (rows) => tilesThatFit(target, rows, widths, registers),
    sum: (k, tile, operands) => sumFloats(k, element, layout, tile, operands),
    prefetchesResult: layout === "cached panels",
    cost: target.hasFusedMulAdd ? 0.2 : 0.3,
  };
}

/** With weights in cache, loads set the pace, and the squarest tile has the fewest for each multiply-add. */
export function withFewestLoads({ lanes }: Target, product: Product): Product {
  const loads = ({ rows, columns }: Tile): number => 1 / rows + lanes / columns;
  return { ...product, tiles: (rows) => product.tiles(rows).toSorted((a, b) => loads(a) - loads(b)) };
}

function sumFloats(k: Emitter, element: FloatElement, layout: FloatLayout, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const vectors = Math.ceil(tile.columns / lanes);
  const vectorBytes = lanes * ELEMENT_BYTES[element];
  const rows = stridedPointers(k, operands.a, operands.value("rowStep"), tile.rows);
  const streams = stridedPointers(k, operands.b, operands.value("panelStep"), layout === "rows" ? 1 : vectors);
  const depthStep = layout === "rows" ? operands.value("depthStep") : undefined;
  const sums = rows.map(() => times(vectors, () => k.f32.of(0)));

  const loadWeights = (step: number): Floats[] => {
    if (!depthStep) return streams.map((panel) => k.f32.load(element, at(panel, step * vectorBytes)));
    const weights = times(vectors, (vector) =>
      k.f32.load(element, at(streams[0], vector * vectorBytes), { lanes: liveLanes(k.target, tile, vector) }),
    );
    k.word.advance(streams[0], depthStep);
    return weights;
  };

  const prefetchToL1 = (step: number, steps: number): void => {
    if (layout !== "cached panels" || !k.target.tuning.aggressivePrefetch) return;
    const offset = step * vectorBytes;
    if (offset % CACHE_LINE === 0) for (const panel of streams) k.prefetch(at(panel, offset + L1_AHEAD.b));
    for (let row = step; row < rows.length; row += steps) k.prefetch(at(rows[row], L1_AHEAD.a));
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

  // Longer rounds pay only where neither memory nor a compiler that follows sets the pace.
  const unroll = layout === "cached panels" && !k.target.hoistsLoads ? 8 : 4;
  const rounds = (): Word => k.word.shiftRight(operands.value("depth"), Math.log2(unroll));
  const prefetch = layout === "panels" ? readAhead(k, streams, operands, rounds(), unroll * vectorBytes) : undefined;
  const addRound = (): void => {
    prefetch?.();
    addSteps(unroll);
  };
  if (layout === "panels") inBlocks(k, sums.flat(), rounds(), SUM_DEPTH / unroll, addRound);
  else k.repeat(rounds(), addRound, { hot: true });
  k.repeat(k.word.sub(operands.value("depth"), k.word.mul(rounds(), unroll)), () => addSteps(1));
  return sums;
}

/** Streamed panels are not cut along the depth, so their sums restart every `size` rounds, a power of two. */
function inBlocks(k: Emitter, sums: readonly Floats[], rounds: Word, size: number, addRound: () => void): void {
  const carried = sums.map(() => k.f32.of(0));
  pointerLoop(k, ceilDiv(k, rounds, size), [[rounds, -size]], ([left]) => {
    k.repeat(k.word.min(left, size), addRound, { hot: true });
    for (const [i, sum] of sums.entries()) {
      k.set(carried[i], k.f32.add(carried[i], sum));
      k.set(sum, 0);
    }
  });
  for (const [i, sum] of sums.entries()) k.set(sum, carried[i]);
}

/** No target has fewer lanes, so a row of the tile is one vector. */
const WIDEST_TILE = 4;
/** Enough sums to hide the latency of a multiply-add. */
const MOST_SUMS = 8;

/**
 * Dot products, with lanes along `k`, for an unpacked `b` that is contiguous that way. Each result costs a sum across
 * lanes, but with few rows or columns that is less than transposing `b` or leaving lanes idle.
 */
export function dotProduct(target: Target, element: FloatElement, columns: number, depth: number): Product {
  const spare = depth % target.lanes;
  const width = Math.min(columns, WIDEST_TILE);
  const registers = (tile: Tile): number => (tile.rows + 1) * width;
  return {
    key: `${element} dots spare=${spare}`,
    tiles: (rows) => tilesThatFit(target, Math.min(rows, Math.floor(MOST_SUMS / width)), [width], registers),
    sum: (k, tile, operands) => sumDots(k, element, spare, tile, operands),
    cost: 0.3,
  };
}

function sumDots(k: Emitter, element: FloatElement, spare: number, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const rows = stridedPointers(k, operands.a, operands.value("rowStep"), tile.rows);
  const columns = stridedPointers(k, operands.b, operands.value("laneStep"), tile.columns);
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
  k.repeat(k.word.shiftRight(operands.value("depth"), Math.log2(lanes)), () => addVector(lanes), { hot: true });
  if (spare > 0) addVector(spare);

  const onlyLane = (lane: number): number[] => times(lanes, (other) => (other === lane ? -1 : 0));
  return sums.map((rowSums) => [
    rowSums
      .map((sum) => reduceLanes(k, sum, (x, y) => k.f32.add(x, y)))
      .reduce((row, total, column) => k.f32.select(k.i32.ofLanes(onlyLane(column)), total, row)),
  ]);
}
