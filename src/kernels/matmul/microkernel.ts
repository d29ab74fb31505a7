import {
  at,
  CACHE_LINE,
  type Emitter,
  type Floats,
  RegisterPressure,
  type Target,
  type Word,
  type WordLike,
} from "../language/emitter.js";
import { type MemoryRef, nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import type { Call, Pointer } from "../task.js";

/** The part of the result that is summed in registers. */
export interface Tile {
  readonly rows: number;
  readonly columns: number;
}

/** Rows of `b` as vectors, each across one panel. Distances are in bytes. */
export interface Panels {
  readonly place: MemoryRef;
  readonly batchStep: number;
  readonly panelStep: number;
  /** From one row of a panel to the next. */
  readonly laneStep: number;
  /** From one `k` to the next, for floats. */
  readonly depthStep: number;
}

/** A part of the problem that stays in cache. Distances are in bytes. */
export interface Block {
  readonly batches: number;
  readonly rows: number;
  readonly columns: number;
  readonly depth: number;
  readonly a: Rows;
  readonly b: Panels;
  readonly out: Rows;
  /** Whether `out` already holds the sums over earlier `k`. */
  readonly resumes: boolean;
}

export interface Rows {
  readonly pointer: Pointer;
  readonly batchStep: number;
  readonly rowStep: number;
}

/** Where a tile's operands start, and the block's run-time values. */
export interface Operands {
  readonly a: Word;
  readonly b: Word;
  value(name: "depth" | "rowStep" | "panelStep" | "tileStep" | "laneStep" | "depthStep"): Word;
}

/** The inner loop for one kind of weight. */
export interface Product {
  readonly key: string;
  /** The tiles to try for a problem with this many rows, best first. */
  tiles(rows: number): Tile[];
  /** Sums over the block's depth, and gives the vectors of each row. */
  sum(k: Emitter, tile: Tile, operands: Operands): Floats[][];
  /** Nanoseconds for one vector of multiply-adds. */
  readonly cost: number;
  /** Whether it reads each panel from start to end, wherever the tile's other panels lie. */
  readonly streamsPanels?: boolean;
  /** Whether a tile's part of the result is fetched while it is summed. */
  readonly prefetchesResult?: boolean;
}

/** How many lanes of this vector of a tile are columns of the result. */
export function liveLanes(target: Target, tile: Tile, vector: number): number {
  return Math.min(target.lanes, tile.columns - vector * target.lanes);
}

/**
 * Tiles of these widths whose registers, with those that rows of `a` are loaded to, the target has. Height comes first,
 * since all of a tile's rows share one reading of `b`.
 */
export function tilesThatFit(
  target: Target,
  rows: number,
  widths: readonly number[],
  registers: (tile: Tile) => number,
): Tile[] {
  const tallest = Math.min(rows, target.vectorRegisters);
  return times(tallest, (less) => widths.map((columns) => ({ rows: tallest - less, columns })))
    .flat()
    .filter((tile) => registers(tile) + (target.hoistsLoads ? tile.rows : 1) <= target.vectorRegisters);
}

/** A shallower tile is done before its result could arrive. */
const PREFETCHING_DEPTH = 32;

/** Covers a block with tiles. A few rows of `a` stay in the first cache while `b` streams past from the second. */
export function tileCalls(target: Target, product: Product, largest: Tile, block: Block): Call[] {
  const { a, b, out } = block;
  const columnStep = b.panelStep / target.lanes;
  // Memory gives much more to a few long streams than to many short ones. So where `b` is read only once, a tile takes
  // one panel from each of a few parts of the block, and the next tile takes the panels that follow those.
  const spreads = product.streamsPanels && block.rows <= largest.rows;
  return tilesAndTail(block.rows, largest.rows).flatMap((rows) =>
    tilesAndTail(block.columns, largest.columns).map((columns) => {
      const tile = { rows: rows.size, columns: columns.size };
      const [between, onward] = spreads
        ? [columns.count * target.lanes, target.lanes]
        : [target.lanes, largest.columns];
      const values = {
        depth: block.depth,
        rowStep: a.rowStep,
        panelStep: between * columnStep,
        tileStep: onward * columnStep,
        laneStep: b.laneStep,
        depthStep: b.depthStep,
        outStep: out.rowStep,
        outPanelStep: between * 4,
        resumes: Number(block.resumes),
      };
      return nestCall({
        key: `matmul ${product.key} ${tile.rows}x${tile.columns}`,
        pointers: [
          offsetRef(a.pointer, rows.start * a.rowStep),
          offsetRef(b.place, columns.start * columnStep),
          offsetRef(out.pointer, rows.start * out.rowStep + columns.start * 4),
        ],
        loops: [
          { count: block.batches, steps: [a.batchStep, b.batchStep, out.batchStep] },
          { count: rows.count, steps: [tile.rows * a.rowStep, 0, tile.rows * out.rowStep] },
          { count: columns.count, steps: [0, values.tileStep, onward * 4] },
        ],
        values,
        body(k, cursors, value) {
          if (product.prefetchesResult) {
            k.when([value("depth"), "ge", PREFETCHING_DEPTH], () =>
              prefetchTile(k, tile, cursors[2], value("outStep")),
            );
          }
          const sums = product.sum(k, tile, { a: cursors[0], b: cursors[1], value });
          const panelStep = product.streamsPanels ? value("outPanelStep") : undefined;
          storeTile(k, tile, sums, cursors[2], value("outStep"), value("resumes"), panelStep);
        },
      });
    }),
  );
}

function prefetchTile(k: Emitter, tile: Tile, out: Word, rowStep: Word): void {
  const row = k.word.of(out);
  for (let done = 0; done < tile.rows; done++) {
    for (const column of [0, tile.columns - 1]) k.prefetch(at(row, column * 4));
    k.word.advance(row, rowStep);
  }
}

/** Without `panelStep`, a row's vectors are neighbours. */
function storeTile(
  k: Emitter,
  tile: Tile,
  sums: Floats[][],
  out: Word,
  rowStep: Word,
  resumes: Word,
  panelStep?: Word,
): void {
  const store = (adding: boolean) => (): void => {
    const row = k.word.of(out);
    for (const vectors of sums) {
      const starts = panelStep && vectors.length > 1 ? stridedPointers(k, row, panelStep, vectors.length) : undefined;
      for (const [vector, sum] of vectors.entries()) {
        const address = starts ? at(starts[vector]) : at(row, vector * k.target.lanes * 4);
        const access = { lanes: liveLanes(k.target, tile, vector) };
        k.f32.store("f32", address, adding ? k.f32.add(sum, k.f32.load("f32", address, access)) : sum, access);
      }
      k.word.advance(row, rowStep);
    }
  };
  k.when([resumes, "ne", 0], store(true), store(false));
}

const knownFits = new Map<string, boolean>();

/** The first of the product's tiles whose hot loop spills nothing on this target. */
export function chooseTile(target: Target, product: Product, rows: number): Tile {
  const fits = (tile: Tile): boolean => {
    const key = `${target.name} ${product.key} ${tile.rows}x${tile.columns}`;
    const known = knownFits.get(key) ?? assembles(target, product, tile);
    knownFits.set(key, known);
    return known;
  };
  return product.tiles(rows).find(fits) ?? { rows: 1, columns: target.lanes };
}

function assembles(target: Target, product: Product, tile: Tile): boolean {
  try {
    target.assemble((k) => {
      const word = k.argument(0);
      storeTile(k, tile, product.sum(k, tile, { a: word, b: word, value: () => k.argument(0) }), word, word, word);
    });
    return true;
  } catch (error) {
    if (error instanceof RegisterPressure) return false;
    throw error;
  }
}

/** Shared among the panels. */
const BYTES_AHEAD = 4096;

/** How far ahead a microkernel prefetches B from L2, and each row of A, where its target `aggressivePrefetch`. */
export const L1_AHEAD = { b: 384, a: 128 };

/**
 * Gives the code for each of a loop's iterations that prefetches the panels which it walks. Near their end it moves on
 * to the next tile's panels: short rows would otherwise spend much of their time waiting for their first bytes.
 * A long iteration should emit it in parts, in order: a burst of prefetches fills the queue of misses, and stalls it.
 */
export function readAhead(
  k: Emitter,
  panels: readonly Word[],
  operands: Operands,
  iterations: WordLike,
  bytesEach: number,
): (part?: number, parts?: number) => void {
  const total = k.word.of(iterations);
  const lead = k.word.min(total, Math.ceil(BYTES_AHEAD / panels.length / bytesEach));
  const cursors = panels.map((panel) => k.word.add(panel, k.word.mul(lead, bytesEach)));
  const toNextTile = k.word.sub(operands.value("tileStep"), k.word.mul(total, bytesEach));
  const untilEnd = k.word.sub(total, lead);
  const lines = Math.ceil(bytesEach / CACHE_LINE);
  return (part = 0, parts = 1) => {
    if (part === 0) {
      k.when([untilEnd, "eq", 0], () => {
        for (const cursor of cursors) k.word.advance(cursor, toNextTile);
      });
      k.word.advance(untilEnd, -1);
    }
    const [from, to] = [part, part + 1].map((each) => Math.ceil((each * lines * cursors.length) / parts));
    for (let i = from; i < to; i++)
      k.prefetch(at(cursors[i % cursors.length], Math.floor(i / cursors.length) * CACHE_LINE));
    if (part === parts - 1) for (const cursor of cursors) k.word.advance(cursor, bytesEach);
  };
}
