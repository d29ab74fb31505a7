// The inner loop of an f32 GEMM microkernel, for kernels that multiply operands in layouts of their own: a register tile
// that accumulates one outer product for each step along K.
import { at, type Emitter, type Floats, type Target, type Word, type WordLike } from "./language/emitter.js";
import { times, unrolledLoop } from "./loops.js";

/** One operand of the microkernel: `count` vectors at each step along K. */
export interface Stream {
  readonly count: number;
  /** `step` counts from the last `advance`. Steps are loaded in order. */
  load(step: number, index: number): Floats;
  advance(steps: number): void;
}

const UNROLL = 4;

/** Whether a tile's accumulators fit in registers, along with one step's operands. */
export function tileFits(target: Target, rows: number, vectors: number): boolean {
  const factors = target.hoistsLoads ? rows + vectors : Math.min(rows, vectors) + 1;
  return rows * vectors + factors <= target.vectorRegisters;
}

/** A register tile that keeps the FMA units busy, with few enough rows to give each a pointer. Its rows divide 12. */
export function gemmTile(target: Target): { rows: number; vectors: number } {
  const vectors = tileFits(target, 6, 4) ? 4 : 2;
  return { rows: [6, 4].find((rows) => tileFits(target, rows, vectors)) ?? 3, vectors };
}

/** A tile's rows of A: scalars that are `rowBytes` apart, and `stepBytes` from one step to the next. */
export function scalarStream(k: Emitter, start: Word, count: number, rowBytes: number, stepBytes: number): Stream {
  const cursor = k.word.of(start);
  return {
    count,
    load: (step, row) => k.f32.broadcast("f32", at(cursor, row * rowBytes + step * stepBytes)),
    advance: (steps) => k.word.advance(cursor, steps * stepBytes),
  };
}

/** A panel of B: adjacent vectors, which are `stepBytes` from one step to the next. */
export function panelStream(k: Emitter, start: Word, count: number, stepBytes: number): Stream {
  const cursor = k.word.of(start);
  return {
    count,
    load: (step, vector) => k.f32.load("f32", at(cursor, step * stepBytes + 4 * vector * k.target.lanes)),
    advance: (steps) => k.word.advance(cursor, steps * stepBytes),
  };
}

export function zeroTile(k: Emitter, rows: number, vectors: number): Floats[][] {
  return times(rows, () => times(vectors, () => k.f32.of(0)));
}

/** Adds `depth` outer products of the streams to `sums`, and returns it. */
export function outerProducts(
  k: Emitter,
  depth: WordLike,
  left: Stream,
  right: Stream,
  sums = zeroTile(k, left.count, right.count),
): Floats[][] {
  unrolledLoop(k, depth, UNROLL, (steps) => {
    for (let step = 0; step < steps; step++) {
      if (step > 0) k.schedulingBarrier(sums.flat());
      const [a, b] = [left, right].map((stream) => (index: number) => stream.load(step, index));
      addOuterProduct(k, sums, a, b);
    }
    left.advance(steps);
    right.advance(steps);
  });
  return sums;
}

/** Adds `left(i) * right(j)` to each `sums[i][j]`. The shorter side is held in registers while the other streams. */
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
    const streamed = left(index);
    for (const [column, sum] of row.entries()) k.set(sum, k.f32.mulAdd(held[column], streamed, sum));
  }
}
