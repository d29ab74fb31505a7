import type { Emitter, Floats, Ints } from "../language/emitter.js";

/** A run of equal units in a block. Packing interleaves each unit across the rows of a panel. */
export interface Field {
  readonly unit: 1 | 2 | 4;
  readonly count: number;
}

/** One block in each lane. Offsets are those of the plain block, and name the start of a unit of that size. */
export interface Blocks {
  word(offset: number): Ints;
  half(offset: number): Floats;
}

/** Four consecutive weights in each lane, one to a byte. */
export interface Quad {
  /** Where the first of them lies in the sub-block. */
  readonly position: number;
  readonly codes: Ints;
}

export const SUB_BLOCK_LENGTH = 32;

/** Weights that share a scale. Code is emitted as each part is asked for, so that little waits in registers. */
export interface SubBlock {
  scale(): Floats;
  /** In whatever order is cheapest. */
  quads(): Iterable<Quad>;
}

/** All that kernels know of a quantised type. A weight is `scale * (code - offset)`. */
export interface Format {
  /** The whole block, in order. */
  readonly fields: readonly Field[];
  /** The least and greatest code, within the range of a signed byte. */
  readonly range: readonly [number, number];
  readonly offset: number;
  subBlocks(k: Emitter, blocks: Blocks): SubBlock[];
}
