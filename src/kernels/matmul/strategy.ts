import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import type { FloatElement, Target } from "../language/emitter.js";
import { isFloatElement } from "../language/emitter.js";
import { formatOf } from "../weights/catalog.js";
import { activationFormat } from "./activations.js";
import { dotProduct, type FloatLayout, floatProduct, withFewestLoads } from "./float-kernels.js";
import { chooseTile, type Product, type Tile } from "./microkernel.js";
import type { MatmulProblem } from "./problem.js";
import { expandedBytes, expandedProduct, hasLongGroups, integerProduct } from "./quantized-kernels.js";

/** How a problem is computed. It depends on the problem alone, so that the thread count never changes the result. */
export interface Method {
  readonly product: Product;
  readonly tile: Tile;
  /** The type that each block of `b` is packed as in scratch memory; none if `b` is read where it lies. */
  readonly staging: DType | undefined;
  /** Whether each block of a quantised `b` is then expanded there. */
  readonly expands?: boolean;
  /** The bytes in one unit of `a`'s strides. */
  readonly activationBytes: number;
  readonly blockDepth: number;
  /** Shares and blocks start at multiples of so many columns. */
  readonly columnGrain: number;
  readonly blockColumns: number;
}

/** A tile's rows of `a` must stay in the first-level cache. */
const TILE_ROWS_BYTES = 24 * 1024;
/** Deeper blocks are narrower, and so read `a` more often. */
const BLOCK_DEPTH = 1024;
/** Rows of an unpacked `b` that are read side by side: few enough for the processor to prefetch them all. */
const STREAMED_ROWS = 16;
/** Up to this many rows, packing `b` costs more than it saves. */
const FEW_ROWS = 16;
/** Up to this many, so does widening it beforehand, if loading widens it in one step. */
const WIDENING_ROWS = 64;
const SLOW_WIDENING_ROWS = 3;
/** With more rows, most tiles find their weights in cache, and prefetching only slows them. */
const PREFETCHING_ROWS = 24;
/** In a narrower result, the columns that wide tiles leave over cost more than those tiles save. */
const SQUARE_TILE_VECTORS = 8;
/** Dot products win up to this many rows or columns, given this much depth for each to pay for its sum across lanes. */
const DOTS = { rows: 8, columns: 4, depthEach: 16 };

export function chooseMethod(target: Target, problem: MatmulProblem): Method {
  const { dtype, transposeB: turned } = problem.b;
  if (turned) return turnedMethod(target, problem);
  if (!isFloatElement(dtype)) return integerMethod(target, problem);
  return suitsDots(problem) ? dotMethod(target, problem, dtype) : floatMethod(target, problem, dtype);
}

function integerMethod(target: Target, { rows, depth, b }: MatmulProblem): Method {
  const { product, tile, expands } = integerTiling(target, b.dtype, rows);
  const staging = b.packed ? undefined : b.dtype;
  const activationBytes = activationFormat(target, b.dtype, depth).rowBytes;
  const columnBytes = bytesFor(b.dtype, depth) + (expands ? expandedBytes(target, b.dtype, depth) : 0);
  const blockColumns = staging || expands || rows > tile.rows ? cachedColumns(target, tile, columnBytes) : Infinity;
  const columnGrain = tile.columns;
  return { product, tile, staging, expands, activationBytes, blockDepth: depth, columnGrain, blockColumns };
}

function suitsDots({ rows, columns, depth, b }: MatmulProblem): boolean {
  const narrow = rows <= DOTS.rows || columns <= DOTS.columns;
  return narrow && !b.packed && b.strides.at(-1) === 1 && depth >= DOTS.depthEach * Math.min(rows, columns);
}

function dotMethod(target: Target, { rows, columns, depth }: MatmulProblem, element: FloatElement): Method {
  const product = dotProduct(target, element, columns, depth);
  const tile = chooseTile(target, product, rows);
  const blockColumns = rows > tile.rows ? cachedColumns(target, tile, bytesFor(element, depth)) : Infinity;
  return {
    product,
    tile,
    staging: undefined,
    activationBytes: 4,
    blockDepth: depth,
    columnGrain: tile.columns,
    blockColumns,
  };
}

function needsStaging(target: Target, { rows, b }: MatmulProblem): boolean {
  if (b.dtype === "f16" && !target.hasF16Loads && rows > SLOW_WIDENING_ROWS) return true;
  if (b.packed) return b.dtype !== "f32" && rows > WIDENING_ROWS;
  return rows > FEW_ROWS || b.strides.at(-2) !== 1;
}

function layoutInPlace({ rows, b }: MatmulProblem): FloatLayout {
  if (!b.packed) return "rows";
  return rows <= PREFETCHING_ROWS ? "panels" : "cached panels";
}

function floatMethod(target: Target, problem: MatmulProblem, element: FloatElement): Method {
  const { rows, columns, depth } = problem;
  const staging = needsStaging(target, problem) ? ("f32" as const) : undefined;
  const layout = staging ? "cached panels" : layoutInPlace(problem);
  const product = floatProduct(target, staging ?? element, layout);
  const isSquare = layout === "cached panels" && columns >= SQUARE_TILE_VECTORS * target.lanes;
  const tile = chooseTile(target, isSquare ? withFewestLoads(target, product) : product, rows);
  const common = { product, tile, staging, activationBytes: 4, columnGrain: tile.columns };
  if (layout === "panels" && rows <= tile.rows) return { ...common, blockDepth: depth, blockColumns: Infinity };

  const deepest =
    layout === "rows" ? Math.max(STREAMED_ROWS, target.tuning.l2BlockBytes / 4 / columns) : cachedDepth(tile);
  const blockDepth = evenDepth(target, depth, deepest);
  return { ...common, blockDepth, blockColumns: cachedColumns(target, tile, bytesFor(staging ?? element, blockDepth)) };
}

function turnedMethod(target: Target, { rows, depth, b }: MatmulProblem): Method {
  const product = floatProduct(target, "f32", "cached panels");
  const tile = chooseTile(target, product, rows);
  const columnGrain = isFloatElement(b.dtype) ? tile.columns : LAYOUTS[b.dtype].blockLength;
  const blockDepth = evenDepth(
    target,
    depth,
    Math.min(cachedDepth(tile), target.tuning.l2BlockBytes / 4 / columnGrain),
  );
  const blockColumns = cachedColumns(target, { columns: columnGrain }, 4 * blockDepth);
  return { product, tile, staging: "f32", activationBytes: 4, blockDepth, columnGrain, blockColumns };
}

/** The depth of near-equal blocks that start at whole vectors. */
function evenDepth({ lanes }: Target, depth: number, deepest: number): number {
  return Math.min(depth, lanes * Math.ceil(depth / Math.ceil(depth / deepest) / lanes));
}

function cachedDepth({ rows }: Tile): number {
  return Math.min(BLOCK_DEPTH, TILE_ROWS_BYTES / 4 / rows);
}

/** A block of `b` is used once for each few rows, so it must stay in the second-level cache. */
function cachedColumns(target: Target, { columns }: Pick<Tile, "columns">, columnBytes: number): number {
  return columns * Math.max(1, Math.floor(target.tuning.l2BlockBytes / columnBytes / columns));
}

/** Whether weights of this type can be multiplied, packed and decoded. */
export function hasMatmul(dtype: DType): boolean {
  return isFloatElement(dtype) || isQuantized(dtype);
}

/** How to multiply this many rows by quantised weights. */
export function integerTiling(
  target: Target,
  dtype: DType,
  rows: number,
): { product: Product; tile: Tile; expands: boolean } {
  const expands = rows > target.tuning.maxGemvRows;
  const product = expands ? expandedProduct(target, dtype) : integerProduct(target, dtype);
  // A trial assembly takes time, and a loop that is allowed to spill would always pass it.
  const maySpill = expands || hasLongGroups(formatOf(dtype));
  return { product, tile: maySpill ? product.tiles(rows)[0] : chooseTile(target, product, rows), expands };
}
