/** The matrix products that both ways of reading a block share. */

import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  CACHE_LINE,
  type Emitter,
  type Floats,
  type Word,
  type WordLike,
} from "../language/emitter.js";
import {
  ceilDiv,
  type Induction,
  pointerLoop,
  stridedPointers,
  tilesAndTail,
  times,
  treeReduce,
  unrolledLoop,
  vectorLoop,
} from "../loops.js";
import { decodeBlocks } from "../matmul/decode.js";
import {
  BLOCK,
  type Block,
  type Context,
  PANEL_VECTORS,
  prefetch,
  SCORE_ROW_BYTES,
  tileFits,
  vectorBytes,
} from "./layout.js";

const UNROLL = 4;

/** The right-hand factor of a product: some vectors at each step. */
export interface Stream {
  readonly vectors: number;
  /** `step` counts from the last `advance`. Steps are loaded in order. */
  load(step: number, vector: number): Floats;
  advance(steps: number): void;
}

/** For each of the tile's rows, which lie `rowBytes` apart, the sum of its scalars times the stream's vectors. */
function outerProducts(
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
function addOuterProduct(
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
function mixColumns(context: Context, tile: Word, columns: Word, count: Word, values: Stream): void {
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

/** For few rows, as in decoding: keys and values are read where they lie, with their own elements across the lanes. */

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

/** For many rows: each block becomes f32 panels in scratch, and both products run as a matrix multiplication does. */

export function stagedProducts(context: Context, keys: Block, values: Block, live: Word): BlockProducts {
  const { k, design, layout } = context;
  const { panel, scratch } = layout;
  const line = panel * 4;
  const inScratch = (offset: number): Word => k.word.add(k.scratch, offset);

  convert(context, keys, live, scratch.convertedKeys);
  transposeKeys(context, live);
  convert(context, values, live, scratch.valuePanels);

  return {
    score(tile, count) {
      const walks: Induction[] = [
        [inScratch(scratch.keyPanels), keyPanelBytes(context)],
        [inScratch(scratch.scores), line],
      ];
      pointerLoop(k, ceilDiv(k, count, panel), walks, ([keyPanel, scores]) => {
        const stream = panelStream(context, keyPanel, PANEL_VECTORS);
        const sums = outerProducts(context, design.depth, at(tile, layout.row.q), layout.row.bytes, stream);
        for (const [row, vectors] of sums.entries()) {
          for (const [vector, sum] of vectors.entries()) {
            k.f32.store("f32", at(scores, row * SCORE_ROW_BYTES + vector * vectorBytes(k)), sum);
          }
        }
      });
    },
    mix(tile, count) {
      const walks: Induction[] = [
        [inScratch(scratch.valuePanels), BLOCK * line],
        [tile, line],
      ];
      vectorLoop(k, design.width, PANEL_VECTORS, walks, ([valuePanel, columns], vectors) =>
        mixColumns(context, tile, columns, count, panelStream(context, valuePanel, vectors.length)),
      );
    },
  };
}

function keyPanelBytes({ design, layout: { panel } }: Context): number {
  return Math.ceil(design.depth / panel) * panel * panel * 4;
}

function panelStream({ k, layout }: Context, start: Word, vectors: number): Stream {
  const cursor = k.word.of(start);
  return {
    vectors,
    load: (step, vector) => k.f32.load("f32", at(cursor, step * layout.panel * 4 + vector * vectorBytes(k))),
    advance: (steps) => k.word.advance(cursor, steps * layout.panel * 4),
  };
}

/**
 * Writes `[size / panel, BLOCK, panel]`. Copies of the last live row fill up a panel's worth of rows, because what
 * scratch held before might be subnormal, and so very slow to multiply.
 */
function convert({ k, layout: { panel } }: Context, block: Block, live: Word, offset: number): void {
  const sourceBytes = vectorBytes(k, block.element);
  const last = k.word.sub(live, 1);
  const rows: Induction[] = [
    [k.word.of(0), 1],
    [k.word.add(k.scratch, offset), panel * 4],
  ];
  pointerLoop(k, k.word.mul(ceilDiv(k, live, panel), panel), rows, ([index, row]) => {
    const walks: Induction[] = [
      [k.word.add(block.start, k.word.mul(k.word.min(index, last), block.step)), PANEL_VECTORS * sourceBytes],
      [row, BLOCK * panel * 4],
    ];
    vectorLoop(k, block.size, PANEL_VECTORS, walks, ([from, to], vectors) => {
      prefetch(k, block, from, vectors.length);
      for (const [vector, access] of vectors.entries()) {
        const value = k.f32.load(block.element, at(from, vector * sourceBytes), access);
        k.f32.store("f32", at(to, vector * vectorBytes(k)), value);
      }
    });
  });
}

/** Turns the converted keys into `[BLOCK / panel, depth, panel]`, a square of `panel` by `panel` at a time. */
function transposeKeys(context: Context, live: Word): void {
  const { k, design, layout } = context;
  const { lanes } = k.target;
  const { panel, scratch } = layout;
  const line = panel * 4;
  const place = (square: Word, down: number, across: number, lane: number): Address =>
    at(square, (down * lanes + lane) * line + across * vectorBytes(k));

  const alongKeys: Induction[] = [
    [k.word.add(k.scratch, scratch.convertedKeys), panel * line],
    [k.word.add(k.scratch, scratch.keyPanels), keyPanelBytes(context)],
  ];
  pointerLoop(k, ceilDiv(k, live, panel), alongKeys, ([source, destination]) => {
    const alongDepth: Induction[] = [
      [source, BLOCK * line],
      [destination, panel * line],
    ];
    vectorLoop(k, design.depth, PANEL_VECTORS, alongDepth, ([from, to], vectors) => {
      for (let down = 0; down < PANEL_VECTORS; down++) {
        for (const across of vectors.keys()) {
          const columns = k.f32.transpose(times(lanes, (lane) => k.f32.load("f32", place(from, down, across, lane))));
          for (const [lane, column] of columns.entries()) k.f32.store("f32", place(to, across, down, lane), column);
        }
      }
    });
  });
}

/** Quantised keys and values, decoded into scratch a block of rows at a time. */

/** Gives each vector of a quantised block to `put`, with the position of its first element. */
type Decoder = (k: Emitter, byte: (offset: number) => Address, put: (position: number, values: Floats) => void) => void;

/** The usual types of a cache. Their lanes take neighbouring elements, since a row has too few blocks to give each one. */
const DECODERS: Partial<Record<DType, Decoder>> = {
  q8_0({ f32, i32, target }, byte, put) {
    const scale = f32.broadcast("f16", byte(0));
    for (let i = 0; i < 32; i += target.lanes) put(i, f32.mul(f32.fromInts(i32.load("i8", byte(2 + i))), scale));
  },
  q4_0({ f32, i32, target }, byte, put) {
    const scale = f32.broadcast("f16", byte(0));
    const least = f32.mul(scale, -8);
    for (let i = 0; i < 16; i += target.lanes) {
      const pairs = i32.load("u8", byte(2 + i));
      put(i, f32.mulAdd(f32.fromInts(i32.and(pairs, 15)), scale, least));
      put(i + 16, f32.mulAdd(f32.fromInts(i32.shiftRight(pairs, 4)), scale, least));
    }
  },
};

function decodeRow(k: Emitter, type: DType, blocks: number, source: Word, row: Word): void {
  const { blockLength, blockBytes } = LAYOUTS[type];
  const decoder = DECODERS[type];
  let cursors = [source, row];
  for (const { count, size } of tilesAndTail(blocks, decoder ? 1 : k.target.lanes)) {
    const walks: Induction[] = [
      [cursors[0], size * blockBytes],
      [cursors[1], size * blockLength * 4],
    ];
    cursors = pointerLoop(k, count, walks, ([from, to]) => {
      const byte = (offset: number): Address => at(from, offset);
      if (decoder) decoder(k, byte, (position, values) => k.f32.store("f32", at(to, position * 4), values));
      else decodeBlocks(k, type, byte, { lanes: size, stride: blockBytes }, to);
    });
  }
}

/** Writes the live rows as dense f32 at this offset of scratch, and describes them. */
export function decoded(k: Emitter, type: DType, rows: Omit<Block, "element">, live: Word, offset: number): Block {
  const { blockLength, blockBytes } = LAYOUTS[type];
  const { size } = rows;
  const blocks = size / blockLength;
  const start = k.word.add(k.scratch, offset);
  const eachRow: Induction[] = [
    [rows.start, rows.step],
    [start, size * 4],
  ];
  pointerLoop(k, live, eachRow, ([source, row]) => {
    const ahead = k.word.add(source, rows.ahead);
    for (let line = 0; line < blocks * blockBytes; line += CACHE_LINE) k.prefetch(at(ahead, line));
    decodeRow(k, type, blocks, source, row);
  });
  return { element: "f32", size, start, step: k.word.of(size * 4), ahead: k.word.of(0) };
}
