/**
 * What all matmul microkernels share: their interface, the choice of a register tile, software prefetching, and
 * storing a tile. A microkernel keeps one tile of C in vector registers, and loops over a cache block's K.
 */

import type { Emitter, Target, Word, WordLike } from "../language/emitter.js";
import { at, CACHE_LINE, RegisterPressure } from "../language/emitter.js";
import { stridedPointers, times } from "../loops.js";
import { type Precision, precisionOf, type Reals, realOps } from "../precision.js";

/** The part of C that is accumulated in registers: MR by NR in BLIS. */
export interface Tile {
  readonly rows: number;
  readonly columns: number;
}

export interface MicrokernelArgs {
  /** The tile's first row of A, and its first panel of B. */
  readonly a: Word;
  readonly b: Word;
  /** With `lookahead`: where this tile starts to prefetch the next block of B. Each iteration goes `aheadStep` further. */
  readonly ahead?: Word;
  /** Loads a run-time argument. `rowStep` is A's, `tileStep` leads to the next tile's B, and `Panels` has the rest. */
  value(name: "depth" | "rowStep" | "panelStep" | "tileStep" | "laneStep" | "depthStep" | "aheadStep"): Word;
}

export interface Microkernel {
  readonly key: string;
  /** The tiles to try for this M, best first. */
  tiles(rows: number): Tile[];
  /** Emits the loop over K, and returns the accumulators of each row. */
  emit(k: Emitter, tile: Tile, args: MicrokernelArgs): Reals[][];
  /** Nanoseconds for one vector of multiply-adds. */
  readonly cost: number;
  /** Whether a tile's panels may lie far apart, each a memory stream of its own. */
  readonly streamsPanels?: boolean;
  /** Whether the tile of C is prefetched before the loop over K. */
  readonly prefetchesResult?: boolean;
  /** If it can prefetch the next block of B as it works: each iteration takes this much of K, and up to so many bytes. */
  readonly lookahead?: { readonly depth: number; readonly bytes: number };
  /** Whether a narrow tile would wait on its few accumulators. */
  readonly isLatencyBound?: boolean;
}

/** With `aggressivePrefetch`, the distances in bytes at which a GEMM prefetches B, and each row of A, into L1. */
export const L1_PREFETCH_DISTANCE = { b: 384, a: 128 };
/** The distance in bytes at which a GEMV prefetches from memory. A tile's panels divide it among them. */
const STREAM_PREFETCH_DISTANCE = 4096;

/**
 * The tiles of these widths that fit the register file, given what each needs besides its loads of A. Taller tiles come
 * first, since all rows of a tile share one load of B.
 */
export function candidateTiles(
  target: Target,
  rows: number,
  widths: readonly number[],
  registers: (tile: Tile) => number,
): Tile[] {
  const maxRows = Math.min(rows, target.vectorRegisters);
  return times(maxRows, (less) => widths.map((columns) => ({ rows: maxRows - less, columns })))
    .flat()
    .filter((tile) => registers(tile) + (target.hoistsLoads ? tile.rows : 1) <= target.vectorRegisters);
}

const trialResults = new Map<string, boolean>();

/** The first of the microkernel's tiles whose hot loop spills nothing, found by trial assembly. */
export function chooseTile(target: Target, microkernel: Microkernel, rows: number): Tile {
  const fits = (tile: Tile): boolean => {
    const key = `${target.name} ${microkernel.key} ${tile.rows}x${tile.columns}`;
    const result = trialResults.get(key) ?? assembles(target, microkernel, tile);
    trialResults.set(key, result);
    return result;
  };
  return microkernel.tiles(rows).find(fits) ?? { rows: 1, columns: target.lanes };
}

function assembles(target: Target, microkernel: Microkernel, tile: Tile): boolean {
  try {
    target.assemble((k) => {
      const word = k.argument(0);
      storeTile(k, tile, microkernel.emit(k, tile, { a: word, b: word, value: () => k.argument(0) }), word, word, word);
    });
    return true;
  } catch (error) {
    if (error instanceof RegisterPressure) return false;
    throw error;
  }
}

/** How many lanes of this vector of a tile are columns of C. */
export function activeLanes({ lanes }: Target | Precision, tile: Tile, vector: number): number {
  return Math.min(lanes, tile.columns - vector * lanes);
}

/**
 * Sets up prefetching for a loop that streams some panels. Call the result once in each iteration, for how far past a
 * panel's cursor to prefetch. Near the panels' end that is in the next tile's, since with a small K much time would go
 * in waiting for their first bytes.
 */
export function prefetchDistance(
  k: Emitter,
  streams: number,
  args: MicrokernelArgs,
  iterations: WordLike,
  bytesEach: number,
): () => Word {
  const total = k.word.of(iterations);
  const lead = k.word.min(total, Math.ceil(STREAM_PREFETCH_DISTANCE / streams / bytesEach));
  const distance = k.word.mul(lead, bytesEach);
  const toNextTile = k.word.sub(args.value("tileStep"), k.word.mul(total, bytesEach));
  const untilEnd = k.word.sub(total, lead);
  return () => {
    k.when([untilEnd, "eq", 0], () => k.word.advance(distance, toNextTile));
    k.word.advance(untilEnd, -1);
    return distance;
  };
}

/** A long iteration should prefetch in parts, in order: a burst of prefetches fills the miss queue and stalls the core. */
export function prefetchStreams(k: Emitter, starts: readonly Word[], bytes: number, part = 0, parts = 1): void {
  const lines = Math.ceil(bytes / CACHE_LINE) * starts.length;
  const [from, to] = [part, part + 1].map((each) => Math.ceil((each * lines) / parts));
  for (let i = from; i < to; i++) k.prefetch(at(starts[i % starts.length], Math.floor(i / starts.length) * CACHE_LINE));
}

export function prefetchTile(k: Emitter, tile: Tile, { bytes }: Precision, out: Word, rowStep: Word): void {
  const row = k.word.of(out);
  for (let done = 0; done < tile.rows; done++) {
    for (const column of [0, tile.columns - 1]) k.prefetchForWrite(at(row, column * bytes));
    k.word.advance(row, rowStep);
  }
}

/** Stores the sums, or adds them to C. Without `panelStep`, a row's vectors are adjacent. */
export function storeTile(
  k: Emitter,
  tile: Tile,
  sums: Reals[][],
  out: Word,
  rowStep: Word,
  accumulates: Word,
  panelStep?: Word,
): void {
  const precision = precisionOf(k.target, sums[0][0].kind === "doubles" ? "f64" : "f32");
  const { dtype } = precision;
  const ops = realOps(k, dtype);
  const store = (adding: boolean) => (): void => {
    const row = k.word.of(out);
    for (const vectors of sums) {
      const starts = panelStep && vectors.length > 1 ? stridedPointers(k, row, panelStep, vectors.length) : undefined;
      for (const [vector, sum] of vectors.entries()) {
        const address = starts ? at(starts[vector]) : at(row, vector * k.target.lanes * 4);
        const access = { lanes: activeLanes(precision, tile, vector) };
        ops.store(dtype, address, adding ? ops.add(sum, ops.load(dtype, address, access)) : sum, access);
      }
      k.word.advance(row, rowStep);
    }
  };
  k.when([accumulates, "ne", 0], store(true), store(false));
}
