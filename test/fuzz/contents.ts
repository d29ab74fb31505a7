import type { DType, HostBytes } from "ggml-ts";
import { encode } from "../../src/dtypes/codec.js";
import { bytesFor, elementCount, isFloat, isQuantized, LAYOUTS } from "../../src/dtypes/layout.js";
import { dataFor } from "../../src/testing/case.js";
import { Dice } from "../support/dice.js";
import type { Fill, Leaf } from "./case.js";

const SPECIAL = [Number.NaN, Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY, -0, 1e-40, -1e30, 65_520, 2 ** 31, 90];
const OFFSETS = [10.1, -300, 2345.678, 30_000, -1e6, 1.7e9];
const OUTLIERS = [1e4, -1e6, 1e12, -3.4e38, Number.POSITIVE_INFINITY, Number.NaN];

const FLOATS: Record<Extract<Fill, string>, (dice: Dice, index: number, leaf: Leaf) => number> = {
  // Sums of their products are exact in any order.
  quarters: (dice) => dice.int(-8, 8) / 4,
  reals: (dice) => 4 * dice.next() - 2,
  positive: (dice) => dice.int(1, 8) / 8,
  // Rounding these to 8 bits loses nothing, since every group has the same peak.
  codes: (dice, index) => (index % 16 === 5 ? dice.pick([-127, 127]) : dice.int(-127, 127)) / 64,
  special: (dice) => (dice.oneIn(12) ? dice.pick(SPECIAL) : dice.int(-8, 8) / 2),
  mask: (dice) => (dice.oneIn(4) ? Number.NEGATIVE_INFINITY : dice.int(-4, 4) / 4),
  offset: (dice, _, { seed }) => OFFSETS[seed % OFFSETS.length] + dice.int(-8, 8) / 4,
  // Each row has one value.
  constant: (_, index, { seed, shape }) => OFFSETS[(seed + Math.floor(index / (shape.at(-1) ?? 1))) % OFFSETS.length],
  outliers: (dice, _, { shape }) =>
    dice.oneIn(Math.ceil(elementCount(shape) / 2) + 1) ? dice.pick(OUTLIERS) : dice.int(-8, 8) / 4,
};

const POOL_BLOCKS = 128;
const pools = new Map<DType, Uint8Array>();

/** Finding blocks of a modest size is slow, so each type's are found once. */
function fillWithBlocks(bytes: Uint8Array, dtype: DType, dice: Dice): void {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const pool =
    pools.get(dtype) ?? (dataFor({ dtype, shape: [POOL_BLOCKS * blockLength] }, new Dice(0).next) as HostBytes).bytes;
  pools.set(dtype, pool);
  for (let at = 0; at < bytes.length; at += blockBytes) {
    const from = dice.int(0, POOL_BLOCKS - 1) * blockBytes;
    bytes.set(pool.subarray(from, from + blockBytes), at);
  }
}

function numberFor(leaf: Leaf, dice: Dice, index: number): number {
  const { dtype, fill } = leaf;
  if (dtype === "bool") return dice.int(0, 1);
  if (typeof fill !== "string") return dice.int(...fill);
  if (isFloat(dtype)) return FLOATS[fill](dice, index, leaf);
  if (fill === "special" && dice.oneIn(12)) return dice.pick([-(2 ** 31), 2 ** 31 - 1, 2 ** 24 + 1, -32_768, 127]);
  return dice.int(fill === "positive" ? 1 : -8, 8);
}

/** A leaf's data, which is new for each version. */
export function contentsOf(leaf: Leaf, version = 0): HostBytes {
  const { dtype, shape } = leaf;
  const dice = new Dice(leaf.seed + version);
  const count = elementCount(shape);
  const bytes = new Uint8Array(bytesFor(dtype, count));
  if (isQuantized(dtype)) fillWithBlocks(bytes, dtype, dice);
  else {
    const values = new Float64Array(count).map((_, index) => numberFor(leaf, dice, index));
    encode(dtype, values, bytes);
  }
  return { dtype, shape, bytes };
}
