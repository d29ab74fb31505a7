import type { DType } from "../../dtypes/layout.js";
import type { Target } from "../language/emitter.js";
import { formatOf } from "../weights/catalog.js";
import { expandedProduct } from "./expanded.js";
import { hasLongGroups, integerProduct } from "./integers.js";
import { chooseTile, type Product, type Tile } from "./tiles.js";

/** How to multiply this many rows by quantised weights. */
export function integerTiling(
  target: Target,
  dtype: DType,
  rows: number,
): { product: Product; tile: Tile; expands: boolean } {
  const expands = rows > target.tuning.unpackingRows;
  const product = expands ? expandedProduct(target, dtype) : integerProduct(target, dtype);
  // A trial assembly takes time, and a loop that is allowed to spill would always pass it.
  const maySpill = expands || hasLongGroups(formatOf(dtype));
  return { product, tile: maySpill ? product.tiles(rows)[0] : chooseTile(target, product, rows), expands };
}
