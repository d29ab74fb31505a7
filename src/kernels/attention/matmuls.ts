// Flash attention's two matmuls for one KV block, S = Q K^T and acc += P V, in two variants:
// - Direct, for few rows, as in decode. K and V are read in place, with the lanes along the head dimension.
// - Packed, for many rows, as in prefill. The block is packed into f32 panels in scratch, and both matmuls run as GEMM
//   microkernels.
//
// Quantised K and V are first dequantised into scratch, one block at a time.
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import { type Address, at, type Emitter, type Floats, type Word } from "../language/emitter.js";
import {
  ceilDiv,
  type Induction,
  induction,
  pointerLoop,
  stridedPointers,
  tilesAndTail,
  times,
  treeReduce,
  unrolledLoop,
  vectorLoop,
} from "../loops.js";
import { decodeBlocks } from "../matmul/decode.js";
import { addOuterProduct, outerProducts, panelStream, type Stream, scalarStream, tileFits } from "../outer-products.js";
import {
  inScratch,
  type KernelContext,
  KV_BLOCK,
  type KvBlock,
  PANEL_VECTORS,
  prefetch,
  SCORE_ROW_BYTES,
  vectorBytes,
} from "./layout.js";

const UNROLLED_VECTORS = 16;

/** Each matmul takes a tile's first row, and the number of the block's keys that the tile attends to. */
interface BlockMatmuls {
  /** S = Q K^T. Scores past `count` are undefined. */
  score(tile: Word, count: Word): void;
  /** acc = acc * rescale + P V, once the scores have become probabilities. */
  accumulate(tile: Word, count: Word): void;
}

export function directMatmuls(context: KernelContext, keys: KvBlock, values: KvBlock): BlockMatmuls {
  const { k } = context;
  return {
    score(tile, count) {
      multiplyKeys(context, keys, tile, count);
      sumLanes(context, count);
    },
    accumulate(tile, count) {
      const tileVectors = widestTile(context, [8, 4, 2]);
      const pointers: Induction[] = [
        [values.start, tileVectors * vectorBytes(k, values.element)],
        [tile, tileVectors * vectorBytes(k)],
      ];
      vectorLoop(k, values.size, tileVectors, pointers, ([start, columns], vectors) =>
        accumulateColumns(context, tile, columns, count, valueStream(k, { ...values, start }, vectors)),
      );
    },
  };
}

function widestTile({ k, config }: KernelContext, choices: readonly number[]): number {
  return choices.find((vectors) => tileFits(k.target, config.tileRows, vectors)) ?? 1;
}

function valueStream(k: Emitter, values: KvBlock, vectors: readonly { lanes: number }[]): Stream {
  const cursor = k.word.of(values.start);
  return {
    count: vectors.length,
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

/** Stores a vector for each row and key, whose horizontal sum is the score. */
function multiplyKeys(context: KernelContext, keys: KvBlock, tile: Word, count: Word): void {
  const { k, config, layout } = context;
  const [bytes, keyBytes] = [vectorBytes(k), vectorBytes(k, keys.element)];
  const next = k.word.of(keys.start);
  const partial = inScratch(k, layout.scratch.partialScores);
  unrolledLoop(k, count, widestTile(context, [4, 2]), (tileKeys) => {
    const rows = stridedPointers(k, next, keys.step, tileKeys);
    k.set(next, k.word.add(rows[tileKeys - 1], keys.step));
    const sums = times(config.tileRows, () => rows.map(() => k.f32.of(0)));
    const pointers = rows.map((row) => induction(row, UNROLLED_VECTORS * keyBytes));
    pointers.unshift([tile, UNROLLED_VECTORS * bytes]);
    vectorLoop(k, keys.size, UNROLLED_VECTORS, pointers, ([q, ...cursors], vectors) => {
      for (const cursor of cursors) prefetch(k, keys, cursor, vectors.length);
      for (const [vector, access] of vectors.entries()) {
        if (vector > 0) k.schedulingBarrier(sums.flat());
        const offset = layout.row.q + vector * bytes;
        const query = (row: number): Floats => k.f32.load("f32", at(q, row * layout.row.bytes + offset));
        addOuterProduct(k, sums, query, (key) => k.f32.load(keys.element, at(cursors[key], vector * keyBytes), access));
      }
    });
    for (const [row, rowSums] of sums.entries()) {
      for (const [key, sum] of rowSums.entries()) k.f32.store("f32", at(partial, (row * KV_BLOCK + key) * bytes), sum);
    }
    k.word.advance(partial, tileKeys * bytes);
  });
}

function sumLanes({ k, config, layout }: KernelContext, count: Word): void {
  const { lanes } = k.target;
  const bytes = vectorBytes(k);
  const pointers: Induction[] = [
    [inScratch(k, layout.scratch.partialScores), lanes * bytes],
    [inScratch(k, layout.scratch.scores), bytes],
  ];
  pointerLoop(k, ceilDiv(k, count, lanes), pointers, ([partial, scores]) => {
    for (let row = 0; row < config.tileRows; row++) {
      const square = times(lanes, (key) => k.f32.load("f32", at(partial, (row * KV_BLOCK + key) * bytes)));
      k.f32.store("f32", at(scores, row * SCORE_ROW_BYTES), treeReduce(k.f32.transpose(square), k.f32.add));
    }
  });
}

export function packedMatmuls(context: KernelContext, keys: KvBlock, values: KvBlock, live: Word): BlockMatmuls {
  const { k, config, layout } = context;
  const { panel, scratch } = layout;
  const line = panel * 4;

  packPanels(context, keys, live, scratch.untransposedKeys);
  transposeKeys(context, live);
  packPanels(context, values, live, scratch.valuePanels);

  return {
    score(tile, count) {
      const pointers: Induction[] = [
        [inScratch(k, scratch.keyPanels), keyPanelBytes(context)],
        [inScratch(k, scratch.scores), line],
      ];
      pointerLoop(k, ceilDiv(k, count, panel), pointers, ([keyPanel, scores]) => {
        const stream = panelStream(k, keyPanel, PANEL_VECTORS, line);
        const queries = scalarStream(k, k.word.add(tile, layout.row.q), config.tileRows, layout.row.bytes, 4);
        const sums = outerProducts(k, config.headDim, queries, stream);
        for (const [row, vectors] of sums.entries()) {
          for (const [vector, sum] of vectors.entries()) {
            k.f32.store("f32", at(scores, row * SCORE_ROW_BYTES + vector * vectorBytes(k)), sum);
          }
        }
      });
    },
    accumulate(tile, count) {
      const pointers = [induction(inScratch(k, scratch.valuePanels), KV_BLOCK * line), induction(tile, line)];
      vectorLoop(k, config.valueDim, PANEL_VECTORS, pointers, ([valuePanel, columns], vectors) =>
        accumulateColumns(context, tile, columns, count, panelStream(k, valuePanel, vectors.length, line)),
      );
    },
  };
}

function keyPanelBytes({ config, layout: { panel } }: KernelContext): number {
  return Math.ceil(config.headDim / panel) * panel * panel * 4;
}

/**
 * Packs a block as `[size / panel, KV_BLOCK, panel]`. The rows are padded to a multiple of `panel` with copies of the
 * last, because stale scratch might hold subnormals, which are very slow to multiply.
 */
function packPanels({ k, layout: { panel } }: KernelContext, block: KvBlock, live: Word, offset: number): void {
  const sourceBytes = vectorBytes(k, block.element);
  const last = k.word.sub(live, 1);
  const rows = [induction(k.word.of(0), 1), induction(inScratch(k, offset), panel * 4)];
  pointerLoop(k, k.word.mul(ceilDiv(k, live, panel), panel), rows, ([index, row]) => {
    const pointers: Induction[] = [
      [k.word.add(block.start, k.word.mul(k.word.min(index, last), block.step)), PANEL_VECTORS * sourceBytes],
      [row, KV_BLOCK * panel * 4],
    ];
    vectorLoop(k, block.size, PANEL_VECTORS, pointers, ([from, to], vectors) => {
      prefetch(k, block, from, vectors.length);
      for (const [vector, access] of vectors.entries()) {
        const value = k.f32.load(block.element, at(from, vector * sourceBytes), access);
        k.f32.store("f32", at(to, vector * vectorBytes(k)), value);
      }
    });
  });
}

/** Transposes the packed keys to `[KV_BLOCK / panel, headDim, panel]`, one `panel` by `panel` square at a time. */
function transposeKeys(context: KernelContext, live: Word): void {
  const { k, config, layout } = context;
  const { lanes } = k.target;
  const { panel, scratch } = layout;
  const line = panel * 4;
  const addressIn = (square: Word, down: number, across: number, lane: number): Address =>
    at(square, (down * lanes + lane) * line + across * vectorBytes(k));

  const alongKeys: Induction[] = [
    [inScratch(k, scratch.untransposedKeys), panel * line],
    [inScratch(k, scratch.keyPanels), keyPanelBytes(context)],
  ];
  pointerLoop(k, ceilDiv(k, live, panel), alongKeys, ([source, destination]) => {
    const alongHeadDim = [induction(source, KV_BLOCK * line), induction(destination, panel * line)];
    vectorLoop(k, config.headDim, PANEL_VECTORS, alongHeadDim, ([from, to], vectors) => {
      for (let down = 0; down < PANEL_VECTORS; down++) {
        for (const across of vectors.keys()) {
          const rows = times(lanes, (lane) => k.f32.load("f32", addressIn(from, down, across, lane)));
          const columns = k.f32.transpose(rows);
          for (const [lane, column] of columns.entries()) k.f32.store("f32", addressIn(to, across, down, lane), column);
        }
      }
    });
  });
}

/** acc = acc * rescale + P V, for some columns of a tile. `columns` is `tile`, advanced to the first of them. */
function accumulateColumns(context: KernelContext, tile: Word, columns: Word, count: Word, values: Stream): void {
  const { k, config, layout } = context;
  const weights = scalarStream(k, inScratch(k, layout.scratch.scores), config.tileRows, SCORE_ROW_BYTES, 4);
  const sums = outerProducts(k, count, weights, values);
  for (const [row, vectors] of sums.entries()) {
    const rescale = k.f32.load("f32", at(tile, row * layout.row.bytes + layout.row.rescale));
    for (const [vector, sum] of vectors.entries()) {
      const address = at(columns, row * layout.row.bytes + layout.row.acc + vector * vectorBytes(k));
      k.f32.store("f32", address, k.f32.mulAdd(rescale, k.f32.load("f32", address), sum));
    }
  }
}

/** Passes each vector of a quantised block to `put`, with the index of its first element. */
type Dequantizer = (k: Emitter, byte: (offset: number) => Address, put: (index: number, x: Floats) => void) => void;

/** The usual types of a KV cache. Lanes take adjacent elements, since a row has too few blocks for one per lane. */
const DEQUANTIZERS: Partial<Record<DType, Dequantizer>> = {
  q8_0({ f32, i32, target }, byte, put) {
    const scale = f32.broadcast("f16", byte(0));
    for (let i = 0; i < 32; i += target.lanes) put(i, f32.mul(f32.fromInts(i32.load("i8", byte(2 + i))), scale));
  },
  q4_0({ f32, i32, target }, byte, put) {
    const scale = f32.broadcast("f16", byte(0));
    const min = f32.mul(scale, -8);
    for (let i = 0; i < 16; i += target.lanes) {
      const pairs = i32.load("u8", byte(2 + i));
      put(i, f32.mulAdd(f32.fromInts(i32.and(pairs, 15)), scale, min));
      put(i + 16, f32.mulAdd(f32.fromInts(i32.shiftRight(pairs, 4)), scale, min));
    }
  },
};

function dequantizeRow(k: Emitter, type: DType, blocks: number, source: Word, row: Word): void {
  const { blockLength, blockBytes } = LAYOUTS[type];
  const dequantizer = DEQUANTIZERS[type];
  let cursors = [source, row];
  for (const { count, size } of tilesAndTail(blocks, dequantizer ? 1 : k.target.lanes)) {
    const pointers = [induction(cursors[0], size * blockBytes), induction(cursors[1], size * blockLength * 4)];
    cursors = pointerLoop(k, count, pointers, ([from, to]) => {
      const byte = (offset: number): Address => at(from, offset);
      if (dequantizer) dequantizer(k, byte, (position, values) => k.f32.store("f32", at(to, position * 4), values));
      else decodeBlocks(k, type, byte, { lanes: size, stride: blockBytes }, to);
    });
  }
}

type UntypedBlock = Omit<KvBlock, "element">;

/** Dequantises the live rows to dense f32 at this offset in scratch. */
export function dequantizeRows(k: Emitter, type: DType, rows: UntypedBlock, live: Word, offset: number): KvBlock {
  const { blockLength, blockBytes } = LAYOUTS[type];
  const { size } = rows;
  const blocks = size / blockLength;
  const start = inScratch(k, offset);
  const eachRow = [induction(rows.start, rows.step), induction(start, size * 4)];
  pointerLoop(k, live, eachRow, ([source, row]) => {
    k.prefetch(at(k.word.add(source, rows.ahead)), blocks * blockBytes);
    dequantizeRow(k, type, blocks, source, row);
  });
  return { element: "f32", size, start, step: k.word.of(size * 4), ahead: k.word.of(0) };
}
