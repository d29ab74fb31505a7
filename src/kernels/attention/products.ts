/** The matrix products that both ways of reading a block share. */
import { type Address, at, type Emitter, type Floats, type Word, type WordLike } from "../language/emitter.js";
import { times, unrolledLoop } from "../loops.js";
import { type Context, vectorBytes } from "./context.js";
import { SCORE_ROW_BYTES } from "./design.js";

const UNROLL = 4;

/** The right-hand factor of a product: some vectors at each step. */
export interface Stream {
  readonly vectors: number;
  /** `step` counts from the last `advance`. Steps are loaded in order. */
  load(step: number, vector: number): Floats;
  advance(steps: number): void;
}

/** For each of the tile's rows, which lie `rowBytes` apart, the sum of its scalars times the stream's vectors. */
export function outerProducts(
  { k, design }: Context,
  count: WordLike,
  scalars: Address,
  rowBytes: number,
  stream: Stream,
): Floats[][] {
  const cursor = k.word.add(scalars.base, scalars.offset);
  const sums = times(design.tileRows, () => times(stream.vectors, () => k.f32.of(0)));
  unrolledLoop(k, count, UNROLL, (steps) => {
    for (let step = 0; step < steps; step++) {
      if (step > 0) k.schedulingBarrier(sums.flat());
      const scalar = (row: number): Floats => k.f32.broadcast("f32", at(cursor, row * rowBytes + step * 4));
      addOuterProduct(k, sums, scalar, (vector) => stream.load(step, vector));
    }
    k.word.advance(cursor, steps * 4);
    stream.advance(steps);
  });
  return sums;
}

/** Adds `left(i) * right(j)` to each `sums[i][j]`. The shorter side waits in registers while the other passes. */
export function addOuterProduct(
  k: Emitter,
  sums: readonly Floats[][],
  left: (index: number) => Floats,
  right: (index: number) => Floats,
): void {
  if (sums.length < sums[0].length) {
    const columns = sums[0].map((_, column) => sums.map((row) => row[column]));
    addOuterProduct(k, columns, right, left);
    return;
  }
  const held = times(sums[0].length, right);
  for (const [index, row] of sums.entries()) {
    const passing = left(index);
    for (const [column, sum] of row.entries()) k.set(sum, k.f32.mulAdd(held[column], passing, sum));
  }
}

/** Adds the weighted values to some columns of the tile's mixtures. `columns` is `tile`, moved on to the first. */
export function mixColumns(context: Context, tile: Word, columns: Word, count: Word, values: Stream): void {
  const { k, layout } = context;
  const sums = outerProducts(context, count, at(k.scratch, layout.scratch.scores), SCORE_ROW_BYTES, values);
  for (const [row, vectors] of sums.entries()) {
    const decay = k.f32.load("f32", at(tile, row * layout.row.bytes + layout.row.decay));
    for (const [vector, sum] of vectors.entries()) {
      const address = at(columns, row * layout.row.bytes + layout.row.mixed + vector * vectorBytes(k));
      k.f32.store("f32", address, k.f32.mulAdd(decay, k.f32.load("f32", address), sum));
    }
  }
}

/** One way to multiply by a block. Each takes a tile's first row, and how many of the block's keys the tile sees. */
export interface BlockProducts {
  /** Fills the scores. Those past `count` may be anything. */
  score(tile: Word, count: Word): void;
  /** Takes the scores as weights. */
  mix(tile: Word, count: Word): void;
}
