import { bytesFor, type DType } from "../../dtypes/layout.js";
import { isFloatElement } from "../formats/panels.js";
import type { FloatElement, Target } from "../language/emitter.js";
import { activationFormat } from "./activations.js";
import { floatProduct } from "./floats.js";
import { integerProduct } from "./integers.js";
import type { MatmulProblem } from "./problem.js";
import { chooseTile, type Product, type Tile } from "./tiles.js";

/** How a problem is computed. It depends on the problem alone, so that the thread count never changes the result. */
export interface Method {
  readonly product: Product;
  readonly tile: Tile;
  /** The type that each block of `b` is packed as in scratch memory; none if `b` is read where it lies. */
  readonly staging: DType | undefined;
  /** The bytes in one unit of `a`'s strides. */
  readonly activationBytes: number;
  readonly blockDepth: number;
  /** Whole tiles. */
  readonly blockColumns: number;
}

/** A block of `b` is used once for each few rows, so it must stay in the second-level cache. */
export const BLOCK_BYTES = 256 * 1024;
/** A tile's rows of `a` must stay in the first-level cache. */
const BLOCK_DEPTH = 512;
/** Rows of an unpacked `b` that are read side by side: few enough for the processor to prefetch them all. */
const STREAMED_ROWS = 16;
/** Up to this many rows, packing or widening `b` costs more than it saves. */
const FEW_ROWS = 16;

export function chooseMethod(target: Target, problem: MatmulProblem): Method {
  const { dtype } = problem.b;
  return isFloatElement(dtype) ? floatMethod(target, problem, dtype) : integerMethod(target, problem);
}

function integerMethod(target: Target, { rows, depth, b }: MatmulProblem): Method {
  const { rowBytes } = activationFormat(target, b.dtype, depth);
  const product = integerProduct(target, b.dtype, depth);
  const tile = chooseTile(target, product, rows);
  const staging = b.packed ? undefined : b.dtype;
  const blockColumns = staging || rows > tile.rows ? cachedColumns(tile, bytesFor(b.dtype, depth)) : Infinity;
  return { product, tile, staging, activationBytes: rowBytes, blockDepth: depth, blockColumns };
}

function floatMethod(target: Target, { rows, columns, depth, b }: MatmulProblem, element: FloatElement): Method {
  const loadsCheaply = element !== "f16" || target.hasHalfLoads;
  const fewRows = rows <= (loadsCheaply ? FEW_ROWS : 2);
  const inPlace = b.packed ? fewRows || element === "f32" : fewRows && b.strides.at(-2) === 1;
  const layout = inPlace && !b.packed ? "rows" : "panels";
  const stored = inPlace ? element : "f32";
  const product = floatProduct(target, stored, layout);
  const tile = chooseTile(target, product, rows);
  const common = { product, tile, staging: inPlace ? undefined : stored, activationBytes: 4 };

  const readOnce = inPlace && rows <= tile.rows;
  if (readOnce && b.packed) return { ...common, blockDepth: depth, blockColumns: Infinity };
  const deepest = layout === "rows" ? Math.max(STREAMED_ROWS, Math.floor(BLOCK_BYTES / 16 / columns)) : BLOCK_DEPTH;
  const blockDepth = Math.min(depth, target.lanes * Math.ceil(depth / Math.ceil(depth / deepest) / target.lanes));
  return { ...common, blockDepth, blockColumns: cachedColumns(tile, bytesFor(stored, blockDepth)) };
}

function cachedColumns(tile: Tile, columnBytes: number): number {
  return tile.columns * Math.max(1, Math.floor(BLOCK_BYTES / columnBytes / tile.columns));
}
