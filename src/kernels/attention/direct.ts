/** For few rows, as in decoding: keys and values are read where they lie, with their own elements across the lanes. */
import { at, type Emitter, type Floats, type Word } from "../language/emitter.js";
import {
  ceilDiv,
  type Induction,
  pointerLoop,
  stridedPointers,
  times,
  treeReduce,
  unrolledLoop,
  vectorLoop,
} from "../loops.js";
import { type Block, type Context, prefetch, vectorBytes } from "./context.js";
import { BLOCK, SCORE_ROW_BYTES, tileFits } from "./design.js";
import { addOuterProduct, type BlockProducts, mixColumns, type Stream } from "./products.js";

const UNROLLED_VECTORS = 16;

export function directProducts(context: Context, keys: Block, values: Block): BlockProducts {
  const { k } = context;
  return {
    score(tile, count) {
      multiplyKeys(context, keys, tile, count);
      sumLanes(context, count);
    },
    mix(tile, count) {
      const piece = widest(context, [8, 4, 2]);
      const walks: Induction[] = [
        [values.start, piece * vectorBytes(k, values.element)],
        [tile, piece * vectorBytes(k)],
      ];
      vectorLoop(k, values.size, piece, walks, ([start, columns], vectors) =>
        mixColumns(context, tile, columns, count, valueStream(k, { ...values, start }, vectors)),
      );
    },
  };
}

function widest({ k, design }: Context, choices: readonly number[]): number {
  return choices.find((vectors) => tileFits(k.target, design.tileRows, vectors)) ?? 1;
}

function valueStream(k: Emitter, values: Block, vectors: readonly { lanes: number }[]): Stream {
  const cursor = k.word.of(values.start);
  return {
    vectors: vectors.length,
    load(step, vector) {
      if (vector === 0) {
        if (step > 0) k.word.advance(cursor, values.step);
        prefetch(k, values, cursor, vectors.length);
      }
      return k.f32.load(values.element, at(cursor, vector * vectorBytes(k, values.element)), vectors[vector]);
    },
    advance: () => k.word.advance(cursor, values.step),
  };
}

/** Leaves a vector for each row and key, whose lanes add up to the score. */
function multiplyKeys(context: Context, keys: Block, tile: Word, count: Word): void {
  const { k, design, layout } = context;
  const [bytes, keyBytes] = [vectorBytes(k), vectorBytes(k, keys.element)];
  const next = k.word.of(keys.start);
  const partial = k.word.add(k.scratch, layout.scratch.partialScores);
  unrolledLoop(k, count, widest(context, [4, 2]), (together) => {
    const rows = stridedPointers(k, next, keys.step, together);
    k.set(next, k.word.add(rows[together - 1], keys.step));
    const sums = times(design.tileRows, () => rows.map(() => k.f32.of(0)));
    const walks = rows.map((row): Induction => [row, UNROLLED_VECTORS * keyBytes]);
    vectorLoop(
      k,
      keys.size,
      UNROLLED_VECTORS,
      [[tile, UNROLLED_VECTORS * bytes], ...walks],
      ([q, ...cursors], vectors) => {
        for (const cursor of cursors) prefetch(k, keys, cursor, vectors.length);
        for (const [vector, access] of vectors.entries()) {
          if (vector > 0) k.schedulingBarrier(sums.flat());
          addOuterProduct(
            k,
            sums,
            (row): Floats => k.f32.load("f32", at(q, row * layout.row.bytes + layout.row.q + vector * bytes)),
            (key): Floats => k.f32.load(keys.element, at(cursors[key], vector * keyBytes), access),
          );
        }
      },
    );
    for (const [row, rowSums] of sums.entries()) {
      for (const [key, sum] of rowSums.entries()) k.f32.store("f32", at(partial, (row * BLOCK + key) * bytes), sum);
    }
    k.word.advance(partial, together * bytes);
  });
}

function sumLanes({ k, design, layout }: Context, count: Word): void {
  const { lanes } = k.target;
  const bytes = vectorBytes(k);
  const walks: Induction[] = [
    [k.word.add(k.scratch, layout.scratch.partialScores), lanes * bytes],
    [k.word.add(k.scratch, layout.scratch.scores), bytes],
  ];
  pointerLoop(k, ceilDiv(k, count, lanes), walks, ([partial, scores]) => {
    for (let row = 0; row < design.tileRows; row++) {
      const square = times(lanes, (key) => k.f32.load("f32", at(partial, (row * BLOCK + key) * bytes)));
      k.f32.store("f32", at(scores, row * SCORE_ROW_BYTES), treeReduce(k.f32.transpose(square), k.f32.add));
    }
  });
}
