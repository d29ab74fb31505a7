/**
 * Chooses how a matmul is computed: its microkernel, register tile, packing and cache block sizes.
 *
 * - Packed floats take outer products: streaming B in a GEMV (small M), and on cache blocks in a GEMM.
 * - Plain floats take dot products if M or N is small, and otherwise outer products, mostly after packing each block.
 * - Quantised weights take int8 dot products. A GEMV unpacks them in registers, and a GEMM expands each block first.
 * - With `transposeB`, each block is decoded and transposed to f32 panels, for outer products.
 */

import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { isFloatElement, type Target } from "../language/emitter.js";
import type { Epilogue } from "../map/plan.js";
import { precisionOf, type RealElement } from "../precision.js";
import { MEMORY_COST, type Pointer } from "../task.js";
import { activationRowBytes } from "./activations.js";
import { expandedBytes } from "./expand.js";
import { dotKernel, type FloatLayout, outerProductKernel, preferSquareTiles } from "./float-kernels.js";
import { chooseTile, type Microkernel, type Tile } from "./microkernel.js";
import { type Matrix, PACK_COST } from "./pack.js";
import { quantizedGemm, quantizedGemv } from "./quantized-kernels.js";

/** `out[..., m, n]` is the sum over `k` of `a[..., m, k] * b[..., n, k]`. No extent is zero. */
export interface MatmulProblem {
  readonly batch: readonly number[];
  /** M */
  readonly rows: number;
  /** N */
  readonly columns: number;
  /** K */
  readonly depth: number;
  /** f32 (f64 if B is) that is contiguous along K; or, where B is quantised, the output of `quantizeActivations`. */
  readonly a: Matrix;
  readonly b: Matrix;
  /** Dense `[...batch, rows, columns]`: f64 if B is, and otherwise f32, which with an epilogue may be `NOT_STORED`. */
  readonly out: Pointer;
  /**
   * Its axes are the rows of all batch items, and the columns. If it has fewer columns than C, C consists of groups of
   * that many, and it reads the same column of each.
   */
  readonly epilogue?: Epilogue;
}

/** A function of the problem and the target alone, so that the thread count never changes a result. */
export interface Strategy {
  readonly microkernel: Microkernel;
  readonly tile: Tile;
  /** The type that each block of B is packed as in scratch memory. Without one, B is read in place. */
  readonly packAs?: DType;
  /** Whether each block of a quantised B is also expanded there, for `quantizedGemm`. */
  readonly expands?: boolean;
  /** The bytes in one unit of A's strides. */
  readonly activationBytes: number;
  /** The depth and the width of a cache block: KC and NC in BLIS. */
  readonly blockDepth: number;
  readonly blockColumns: number;
  /** Partitions and cache blocks start at multiples of this many columns. */
  readonly columnAlignment: number;
}

/** A problem with at least one batch axis, and how it is to be computed. */
export interface Gemm {
  readonly target: Target;
  readonly problem: MatmulProblem;
  readonly strategy: Strategy;
}

/** How much of L1 a tile's rows of A may take. */
const L1_BYTES_FOR_A = 24 * 1024;
/** Deeper blocks are narrower, and so read A more often. */
const MAX_BLOCK_ROW_BYTES = 4096;
/** Rows of an unpacked B that are streamed at once: few enough for the hardware to prefetch them all. */
const STREAMED_ROWS = 16;
/** Up to this M, packing B costs more than it saves. */
const MAX_ROWS_UNPACKED = 16;
/** Up to this M, so does widening a 16-bit B beforehand: where a load widens it in one step, and where it cannot. */
const MAX_ROWS_NARROW = { fastLoads: 64, slowLoads: 3 };
/** Beyond this M, most tiles find their weights in cache, and prefetching only slows them. */
const MAX_ROWS_PREFETCHED = 24;
/** N in vectors. Below it, the tail columns that wide tiles leave cost more than those tiles save. */
const MIN_VECTORS_FOR_SQUARE_TILES = 8;
/** Dot products win up to this M or this N, if K is `depthRatio` times the smaller, to pay for the horizontal sums. */
const DOT_LIMITS = { rows: 8, columns: 4, depthRatio: 16 };

/** Whether weights of this type can be multiplied into f32, packed in place and decoded. */
export function hasMatmul(dtype: DType): boolean {
  return isFloatElement(dtype) || isQuantized(dtype);
}

export function chooseStrategy(target: Target, problem: MatmulProblem): Strategy {
  const { dtype, transposeB } = problem.b;
  if (transposeB) return transposedStrategy(target, problem);
  if (!isFloatElement(dtype) && dtype !== "f64") return quantizedStrategy(target, problem);
  return suitsDots(problem) ? dotStrategy(target, problem, dtype) : outerProductStrategy(target, problem, dtype);
}

/** Nanoseconds for this much of one batch item's result, by a roofline model. */
export function estimateCost({ target, problem, strategy }: Gemm, rows: number, columns: number): number {
  const { b, depth } = problem;
  const { lanes, bytes } = precisionOf(target, b.dtype);
  const arithmetic = rows * Math.ceil(columns / lanes) * depth * strategy.microkernel.cost;
  const traffic = (columns * bytesFor(b.dtype, depth) + rows * columns * bytes) * MEMORY_COST;
  const packing = strategy.packAs ? columns * bytesFor(strategy.packAs, depth) * PACK_COST : 0;
  return Math.max(arithmetic, traffic) + packing;
}

function quantizedStrategy(target: Target, { rows, depth, b: { dtype, packed } }: MatmulProblem): Strategy {
  const expands = rows > target.tuning.maxGemvRows;
  const microkernel = expands ? quantizedGemm(target, dtype) : quantizedGemv(target, dtype);
  // These loops may spill, so their tiles need no trial assembly.
  const [tile] = microkernel.tiles(rows);
  const columnBytes = bytesFor(dtype, depth) + (expands ? expandedBytes(target, dtype, depth) : 0);
  const readsOnce = packed && !expands && rows <= tile.rows;
  return {
    microkernel,
    tile,
    packAs: packed ? undefined : dtype,
    expands,
    activationBytes: activationRowBytes(target, dtype, depth),
    blockDepth: depth,
    blockColumns: readsOnce ? Infinity : columnsInL2(target, tile.columns, columnBytes),
    columnAlignment: tile.columns,
  };
}

function suitsDots({ rows, columns, depth, b }: MatmulProblem): boolean {
  const narrow = rows <= DOT_LIMITS.rows || columns <= DOT_LIMITS.columns;
  return narrow && !b.packed && b.strides.at(-1) === 1 && depth >= DOT_LIMITS.depthRatio * Math.min(rows, columns);
}

function dotStrategy(target: Target, { rows, columns, depth }: MatmulProblem, element: RealElement): Strategy {
  const microkernel = dotKernel(target, element, columns, depth);
  const tile = chooseTile(target, microkernel, rows);
  const blockColumns = rows > tile.rows ? columnsInL2(target, tile.columns, bytesFor(element, depth)) : Infinity;
  const activationBytes = precisionOf(target, element).bytes;
  return { microkernel, tile, activationBytes, blockDepth: depth, blockColumns, columnAlignment: tile.columns };
}

function outerProductStrategy(target: Target, problem: MatmulProblem, element: RealElement): Strategy {
  const { rows, columns, depth } = problem;
  const { dtype, bytes, lanes } = precisionOf(target, element);
  const packAs = packsBlocks(target, problem) ? dtype : undefined;
  const layout = packAs ? "cached panels" : layoutInPlace(problem);
  const microkernel = outerProductKernel(target, packAs ?? element, layout);
  const isSquare = layout === "cached panels" && columns >= MIN_VECTORS_FOR_SQUARE_TILES * lanes;
  const tile = chooseTile(target, isSquare ? preferSquareTiles(lanes, microkernel) : microkernel, rows);
  const common = { microkernel, tile, packAs, activationBytes: bytes, columnAlignment: tile.columns };
  // A GEMV reads B once, so it gains nothing from cache blocks.
  if (layout === "streamed panels" && rows <= tile.rows)
    return { ...common, blockDepth: depth, blockColumns: Infinity };

  const maxDepth =
    layout === "rows" ? Math.max(STREAMED_ROWS, target.tuning.l2BlockBytes / bytes / columns) : depthInL1(tile, bytes);
  const blockDepth = evenDepth(target, depth, maxDepth);
  const blockColumns = columnsInL2(target, tile.columns, bytesFor(packAs ?? element, blockDepth));
  return { ...common, blockDepth, blockColumns };
}

/** Whether a float B is worth copying to f32 or f64 panels, a block at a time. */
function packsBlocks(target: Target, { rows, b }: MatmulProblem): boolean {
  if (b.dtype === "f16" && !target.hasF16Loads && rows > MAX_ROWS_NARROW.slowLoads) return true;
  if (b.packed) return b.dtype !== "f32" && rows > MAX_ROWS_NARROW.fastLoads;
  return rows > MAX_ROWS_UNPACKED || b.strides.at(-2) !== 1;
}

function layoutInPlace({ rows, b }: MatmulProblem): FloatLayout {
  if (!b.packed) return "rows";
  return rows <= MAX_ROWS_PREFETCHED ? "streamed panels" : "cached panels";
}

function transposedStrategy(target: Target, { rows, depth, b }: MatmulProblem): Strategy {
  const microkernel = outerProductKernel(target, "f32", "cached panels");
  const tile = chooseTile(target, microkernel, rows);
  const columnAlignment = isFloatElement(b.dtype) ? tile.columns : LAYOUTS[b.dtype].blockLength;
  const maxDepth = Math.min(depthInL1(tile, 4), target.tuning.l2BlockBytes / 4 / columnAlignment);
  const blockDepth = evenDepth(target, depth, maxDepth);
  const blockColumns = columnsInL2(target, columnAlignment, 4 * blockDepth);
  return { microkernel, tile, packAs: "f32", activationBytes: 4, blockDepth, blockColumns, columnAlignment };
}

/** The depth of near-equal blocks, rounded up to whole vectors. */
function evenDepth({ lanes }: Target, depth: number, maxDepth: number): number {
  return Math.min(depth, lanes * Math.ceil(depth / Math.ceil(depth / maxDepth) / lanes));
}

function depthInL1({ rows }: Tile, elementBytes: number): number {
  return Math.min(MAX_BLOCK_ROW_BYTES, L1_BYTES_FOR_A / rows) / elementBytes;
}

/** Every row of tiles rereads a block of B, so the block must stay in L2. */
function columnsInL2({ tuning }: Target, alignment: number, columnBytes: number): number {
  return alignment * Math.max(1, Math.floor(tuning.l2BlockBytes / columnBytes / alignment));
}
