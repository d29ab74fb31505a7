/**
 * Cache blocking and the macrokernel. A task's columns of B are cut into blocks that fit in L2. Each block is packed to
 * scratch memory if the strategy says so, and one call then loops over the tiles of C that the block contributes to.
 *
 * Loop order, outermost first: batch, blocks along N, blocks along K; then, in generated code, batch items, tiles along
 * M, tiles along N. So a tile's rows of A stay in L1 while the block streams past from L2. A is never packed.
 *
 * Expanding a block of quantised weights would wait on memory for as long as several rows take to multiply. So the
 * microkernel prefetches the next block meanwhile, a little in each iteration: the lookahead.
 */

import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { evenTiles, type MemoryRef, nestCall, offsetRef, type TileRun, tilesAndTail, times } from "../loops.js";
import { precisionOf } from "../precision.js";
import { type Call, offsetBy, type Pointer, type Range, splitRange } from "../task.js";
import { expandedBytes, expandToScratch } from "./expand.js";
import { type Microkernel, prefetchTile, storeTile } from "./microkernel.js";
import { type Panels, panelsFor } from "./pack.js";
import type { Gemm, MatmulProblem } from "./strategy.js";

export interface CacheBlock {
  readonly batch: readonly Range[];
  readonly columns: Range;
  /** Whether it is the last block along K, which finishes its part of C. */
  readonly isLast: boolean;
  /** The calls that write the block to scratch memory. There are none if B is read in place. */
  readonly packCalls: readonly Call[];
  readonly scratchBytes: number;
  /** The block as it is stored, if the microkernel has a lookahead and the bytes are consecutive. */
  readonly stored?: { readonly pointer: Pointer; readonly bytes: number };
  /** The calls that multiply these rows of A by the block, into their part of C or else into `out`. */
  multiply(rows: Range, out?: StridedRows, ahead?: Lookahead): Call[];
}

/** What to prefetch while some rows are multiplied: so many bytes for each row. */
export interface Lookahead {
  readonly pointer: Pointer;
  readonly rowBytes: number;
}

/** Rows of A or C. Steps are in bytes. */
export interface StridedRows {
  readonly pointer: MemoryRef;
  readonly batchStep: number;
  readonly rowStep: number;
}

interface MacrokernelArgs {
  readonly batches: number;
  readonly rows: number;
  readonly columns: number;
  readonly depth: number;
  readonly a: StridedRows;
  readonly b: Panels;
  readonly out: StridedRows;
  /** Whether `out` holds the sums over earlier blocks along K, to be added to. */
  readonly accumulates: boolean;
  readonly ahead: Lookahead | undefined;
}

/** With a smaller K, a tile is finished before a prefetch of its part of C could arrive. */
const MIN_DEPTH_TO_PREFETCH_RESULT = 32;

/**
 * Cuts these batch items and columns of B into blocks. Small items of the last batch axis go many to a block. With
 * groups of columns, `columns` is a range of the first group, and each block is followed by its like in the others.
 */
export function cacheBlocks(gemm: Gemm, batch: readonly Range[], columns: Range): CacheBlock[] {
  const { target, problem, strategy } = gemm;
  const dtype = strategy.packAs ?? problem.b.dtype;
  const { blockDepth, blockColumns } = strategy;
  const columnBytes = strategy.expands ? expandedBytes(target, dtype, blockDepth) : bytesFor(dtype, blockDepth);
  const { lanes } = precisionOf(target, dtype);
  const itemBytes = lanes * Math.ceil(columns.length / lanes) * columnBytes;
  const itemsPerBlock = Math.max(1, Math.floor(target.tuning.l2BlockBytes / 4 / itemBytes));

  let boxes: Range[][] = [[]];
  for (const [axis, range] of batch.entries()) {
    const parts = chunks(range, axis === batch.length - 1 ? itemsPerBlock : 1);
    boxes = boxes.flatMap((box) => parts.map((part) => [...box, part]));
  }
  const alongN = splitColumns(gemm, columns, Math.max(1, Math.ceil(columns.length / blockColumns)));
  const alongK = chunks({ start: 0, length: problem.depth }, blockDepth);
  const width = groupWidth(problem);
  const inEachGroup = ({ start, length }: Range): Range[] =>
    times(problem.columns / width, (group) => ({ start: start + group * width, length }));
  const ranges = alongN.flatMap(inEachGroup);
  return boxes.flatMap((box) => ranges.flatMap((n) => alongK.map((k) => cacheBlock(gemm, box, n, k))));
}

/** How many columns each of C's groups has. There is one group, unless the epilogue joins several. */
export function groupWidth({ columns, epilogue }: MatmulProblem): number {
  return epilogue?.shape[1] ?? columns;
}

/** At most `count` near-equal ranges, aligned as the strategy requires. */
export function splitColumns({ strategy }: Gemm, { start, length }: Range, count: number): Range[] {
  return splitRange(length, count, strategy.columnAlignment).map((part) => ({ ...part, start: start + part.start }));
}

export function chunks({ start, length }: Range, size: number): Range[] {
  const ranges: Range[] = [];
  for (let done = 0; done < length; done += size)
    ranges.push({ start: start + done, length: Math.min(size, length - done) });
  return ranges;
}

function cacheBlock(gemm: Gemm, batch: readonly Range[], columns: Range, depth: Range): CacheBlock {
  const { target, problem, strategy } = gemm;
  const { a, b, out } = problem;
  const last = batch.length - 1;
  const batches = batch[last].length;
  const offsetOf = (strides: readonly number[], row: number): number =>
    batch.reduce((sum, { start }, axis) => sum + start * strides[axis], row * strides[last + 1]);
  const rowsOf = (
    base: Pointer,
    strides: readonly number[],
    unit: number,
    row: number,
    column: number,
  ): StridedRows => ({
    pointer: offsetBy(base, (offsetOf(strides, row) + column) * unit),
    batchStep: strides[last] * unit,
    rowStep: strides[last + 1] * unit,
  });
  const outShape = [...problem.batch, problem.rows, problem.columns];
  const outStrides = outShape.map((_, axis) => elementCount(outShape.slice(axis + 1)));

  const pointer = offsetBy(b.pointer, bytesFor(b.dtype, offsetOf(b.strides, 0)));
  const items = { ...b, pointer, strides: b.strides.slice(last) };
  const packed = panelsFor(target, items, { batches, columns, depth }, strategy.packAs);
  const extents = { batches, rows: columns.length, depth: depth.length };
  const { calls, panels, scratchBytes } = strategy.expands ? expandToScratch(target, b.dtype, packed, extents) : packed;

  const multiply = (rows: Range, given?: StridedRows, ahead?: Lookahead): Call[] =>
    macrokernel(gemm, {
      batches,
      rows: rows.length,
      columns: columns.length,
      depth: depth.length,
      a: rowsOf(a.pointer, a.strides, strategy.activationBytes, rows.start, depth.start),
      b: panels,
      out: given ?? rowsOf(out, outStrides, precisionOf(target, b.dtype).bytes, rows.start, columns.start),
      accumulates: depth.start > 0,
      ahead,
    });
  const isLast = depth.start + depth.length === problem.depth;
  const columnBytes = bytesFor(b.dtype, problem.depth);
  const stored =
    strategy.microkernel.lookahead && b.packed
      ? { pointer: offsetBy(pointer, columns.start * columnBytes), bytes: columns.length * columnBytes }
      : undefined;
  return { batch, columns, isLast, packCalls: calls, scratchBytes, stored, multiply };
}

/** Covers a block with tiles: one call for the full tiles, and one for each shape of edge tile. */
function macrokernel({ target, problem, strategy }: Gemm, block: MacrokernelArgs): Call[] {
  const precision = precisionOf(target, problem.b.dtype);
  const { lanes, bytes } = precision;
  const { microkernel, tile: fullTile } = strategy;
  const { a, b, out } = block;
  const columnStep = b.panelStep / lanes;
  // A few long streams get much more memory bandwidth than many short ones. So in a GEMV, a tile takes one panel from
  // each of a few distant parts of the block, and the next tile takes the panels that follow those.
  const spreadsPanels = microkernel.streamsPanels && block.rows <= fullTile.rows;
  const columnRuns = (count: number): TileRun[] =>
    microkernel.isLatencyBound ? evenTiles(count, fullTile.columns, lanes) : tilesAndTail(count, fullTile.columns);
  return tilesAndTail(block.rows, fullTile.rows).flatMap((rows) =>
    columnRuns(block.columns).map((columns) => {
      const tile = { rows: rows.size, columns: columns.size };
      // In columns.
      const [toNextPanel, toNextTile] = spreadsPanels ? [columns.count * lanes, lanes] : [lanes, columns.size];
      const ahead = lookaheadOf(microkernel, block, rows, columns);
      const values = {
        depth: block.depth,
        rowStep: a.rowStep,
        panelStep: toNextPanel * columnStep,
        tileStep: toNextTile * columnStep,
        laneStep: b.laneStep,
        depthStep: b.depthStep,
        outStep: out.rowStep,
        outPanelStep: toNextPanel * bytes,
        accumulates: Number(block.accumulates),
        aheadStep: ahead?.step ?? 0,
      };
      return nestCall({
        key: `matmul ${microkernel.key} ${tile.rows}x${tile.columns}`,
        pointers: [
          offsetRef(a.pointer, rows.start * a.rowStep),
          offsetRef(b.start, columns.start * columnStep),
          offsetRef(out.pointer, rows.start * out.rowStep + columns.start * bytes),
          ...(ahead ? [ahead.pointer] : []),
        ],
        loops: [
          { count: block.batches, steps: [a.batchStep, b.batchStep, out.batchStep] },
          { count: rows.count, steps: [tile.rows * a.rowStep, 0, tile.rows * out.rowStep] },
          { count: columns.count, steps: [0, values.tileStep, toNextTile * bytes] },
        ].map(({ count, steps }, level) => ({ count, steps: ahead ? [...steps, ahead.steps[level]] : steps })),
        values,
        body(k, [a, b, c, ahead], value) {
          if (microkernel.prefetchesResult) {
            k.when([value("depth"), "ge", MIN_DEPTH_TO_PREFETCH_RESULT], () =>
              prefetchTile(k, tile, precision, c, value("outStep")),
            );
          }
          const sums = microkernel.emit(k, tile, { a, b, ahead, value });
          const panelStep = microkernel.streamsPanels ? value("outPanelStep") : undefined;
          storeTile(k, tile, sums, c, value("outStep"), value("accumulates"), panelStep);
        },
      });
    }),
  );
}

/** The lookahead's cursor for a run of tiles: its step for each iteration, and for each loop of the macrokernel. */
function lookaheadOf(
  { lookahead }: Microkernel,
  { ahead, depth, columns: width }: MacrokernelArgs,
  rows: TileRun,
  columns: TileRun,
): { pointer: Pointer; step: number; steps: number[] } | undefined {
  if (!lookahead || !ahead) return undefined;
  const iterations = depth / lookahead.depth;
  const rowTileBytes = rows.size * ahead.rowBytes;
  const tileBytes = Math.ceil((rowTileBytes * columns.size) / width);
  return {
    pointer: offsetBy(ahead.pointer, rows.start * ahead.rowBytes + Math.floor((rowTileBytes * columns.start) / width)),
    step: Math.min(lookahead.bytes, Math.ceil(tileBytes / iterations)),
    steps: [0, rowTileBytes, tileBytes],
  };
}
