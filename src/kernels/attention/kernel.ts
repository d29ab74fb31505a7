// Flash attention: softmax(Q K^T) V with an online softmax, so that the score matrix is never stored.
//
// Layout: each row (one query of one head) keeps its state in scratch memory: the scaled query, a running max, a
// running sum and an unnormalised output. Scores exist for only one tile of rows and one block of 64 keys at a time.
//
// Loop order: KV blocks up to the live length, then tiles of rows, so each KV block is read from memory once per call.
// A tile computes S = Q K^T, updates the max and the sum while turning S into P = exp(S - max), and accumulates
// acc = acc * rescale + P V. At the end, each output is divided by its sum. matmuls.ts has the two matmuls.
//
// A sliding window skips whole blocks. Blocks start at multiples of 64 whatever the window, so that a row's bits do not
// depend on which rows share its call, or on whether the cache is a ring.
import type { DType } from "../../dtypes/layout.js";
import {
  type Access,
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type Floats,
  isFloatElement,
  type Word,
} from "../language/emitter.js";
import {
  ceilDiv,
  type Induction,
  induction,
  pointerLoop,
  times,
  treeReduce,
  unrolledLoop,
  vectorLoop,
} from "../loops.js";
import { bundleOf, interleaved, memberOf } from "../map/interleave.js";
import { reduceLanes, tanh } from "../math.js";
import type { Kernel } from "../task.js";
import {
  argument,
  floatArgument,
  inScratch,
  type KernelConfig,
  type KernelContext,
  KV_BLOCK,
  type KvBlock,
  keyRange,
  prefetch,
  SCORE_ROW_BYTES,
  scratchLayout,
  vectorBytes,
} from "./layout.js";
import { dequantizeRows, directMatmuls, packedMatmuls } from "./matmuls.js";

/** The initial max. It is finite, so that a row whose scores are all -Infinity never computes Infinity - Infinity. */
export const LOWEST_FLOAT = -(2 - 2 ** -23) * 2 ** 127;
const ROW_UNROLL = 8;
/** One head's queries are too far apart for the hardware prefetcher. */
const QUERIES_AHEAD = 4;
const REGISTERS_PER_EXP = 5;
/** Adding this to a number in [-127, 0] rounds it to an integer, and leaves its biased exponent in the low bits. */
const ROUNDING_BIAS = 1.5 * 2 ** 23 + 127;
/** The Taylor series of e^r, highest power first. */
const EXP_TAYLOR = [1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1];

export function attentionKernel(config: KernelConfig): Kernel {
  return {
    key: `attention ${Object.values(config).join()}`,
    emit(k) {
      const context = { k, config, layout: scratchLayout(k.target, config) };
      const end = initRows(context, liveLength(k));
      const start = config.hasWindow ? firstBlockStart(context) : k.word.of(0);
      pointerLoop(k, ceilDiv(k, k.word.sub(end, start), KV_BLOCK), [[start, KV_BLOCK]], ([firstKey]) =>
        attendToBlock(context, firstKey, end),
      );
      normalizeRows(context);
    },
  };
}

function liveLength(k: Emitter): Word {
  const length = k.word.load(at(argument(k, "length")));
  k.when([length, "lt", 0], () => k.fail(length));
  k.when([length, "gt", argument(k, "maxLength")], () => k.fail(length));
  return length;
}

function firstBlockStart(context: KernelContext): Word {
  const { k, layout } = context;
  const start = k.word.max(k.word.load(at(firstRow(context), layout.row.start)), 0);
  return k.word.mul(k.word.shiftRight(start, Math.log2(KV_BLOCK)), KV_BLOCK);
}

/** The row of K and V that holds a key. */
function cacheRow({ k, config }: KernelContext, key: Word): Word {
  if (!config.hasWindow) return key;
  const [row, capacity] = [k.word.of(key), argument(k, "capacity")];
  k.when([row, "ge", capacity], () => k.set(row, k.word.sub(row, capacity)));
  return row;
}

function attendToBlock(context: KernelContext, firstKey: Word, end: Word): void {
  const { k, config, layout } = context;
  const keysBefore = (limit: Word): Word => k.word.min(k.word.sub(limit, firstKey), KV_BLOCK);
  const live = keysBefore(end);
  const nextLive = keysBefore(k.word.sub(end, live));
  const locate = (operand: "k" | "v", type: DType, size: number, scratchOffset: number): KvBlock => {
    const step = argument(k, `${operand}Step`);
    const start = k.word.add(argument(k, operand), k.word.mul(cacheRow(context, firstKey), step));
    const rows = { size, start, step, ahead: k.word.mul(nextLive, step) };
    return isFloatElement(type) ? { ...rows, element: type } : dequantizeRows(k, type, rows, live, scratchOffset);
  };
  const keys = locate("k", config.keyType, config.headDim, layout.scratch.dequantizedKeys);
  const values = locate("v", config.valueType, config.valueDim, layout.scratch.dequantizedValues);
  const matmuls = config.packed ? packedMatmuls(context, keys, values, live) : directMatmuls(context, keys, values);

  pointerLoop(k, argument(k, "tiles"), [[firstRow(context), config.tileRows * layout.row.bytes]], ([tile]) => {
    const lastRow = (config.tileRows - 1) * layout.row.bytes;
    const count = keysBefore(k.word.load(at(tile, lastRow + layout.row.limit)));
    if (config.hasWindow) {
      const hidden = k.word.sub(k.word.load(at(tile, layout.row.start)), firstKey);
      k.when([hidden, "ge", KV_BLOCK], () => k.set(count, 0));
    }
    k.when([count, "gt", 0], () => {
      matmuls.score(tile, count);
      onlineSoftmax(context, tile, firstKey);
      matmuls.accumulate(tile, count);
    });
  });
}

export function firstRow({ k, layout }: KernelContext): Word {
  return inScratch(k, layout.scratch.bytes);
}

/** The address of this row in an operand. */
function rowPointer({ k, layout }: KernelContext, row: Word, operand: "q" | "mask" | "out"): Word {
  const byQuery = k.word.mul(k.word.load(at(row, layout.row.query)), argument(k, `${operand}QueryStep`));
  const byHead = k.word.mul(k.word.load(at(row, layout.row.head)), argument(k, `${operand}HeadStep`));
  return k.word.add(k.word.add(byQuery, byHead), argument(k, operand));
}

/** Broadcasts one head's value. */
function loadPerHead(k: Emitter, operand: "maskScales" | "sinks", head: Word): Floats {
  return k.f32.broadcast("f32", at(k.word.add(argument(k, operand), k.word.mul(head, argument(k, `${operand}Step`)))));
}

/** Pads the last tile with copies of the last row. Returns the last row's key limit, which may be negative. */
function initRows(context: KernelContext, length: Word): Word {
  const { k, config, layout } = context;
  const [query, head, remaining] = [argument(k, "firstQuery"), argument(k, "firstHead"), argument(k, "rows")];
  const range = () => keyRange(k, (name) => argument(k, name), { query, length, hasWindow: config.hasWindow });

  const paddedRows = k.word.mul(argument(k, "tiles"), config.tileRows);
  pointerLoop(k, paddedRows, [[firstRow(context), layout.row.bytes]], ([row]) => {
    k.word.store(at(row, layout.row.query), query);
    k.word.store(at(row, layout.row.head), head);
    const { start, limit } = range();
    if (start) k.word.store(at(row, layout.row.start), start);
    k.word.store(at(row, layout.row.limit), limit);
    scaleQuery(context, row);
    initAccumulators(context, row, head);
    k.when([remaining, "gt", 1], () => {
      k.word.advance(remaining, -1);
      k.word.advance(head, 1);
      k.when([head, "eq", argument(k, "groupSize")], () => {
        k.set(head, 0);
        k.word.advance(query, 1);
      });
    });
  });
  return range().limit;
}

/** Loops over a row's query or output, giving each vector's address in scratch and in the operand. */
function forEachRowVector(
  context: KernelContext,
  row: Word,
  operand: "q" | "out",
  body: (inRow: Address, inOperand: Address, access: Access) => void,
): void {
  const { k, config, layout } = context;
  const [size, offset] = operand === "q" ? [config.headDim, layout.row.q] : [config.valueDim, layout.row.acc];
  const bytes = vectorBytes(k);
  const pointers = [row, rowPointer(context, row, operand)].map((start) => induction(start, ROW_UNROLL * bytes));
  const ahead = k.word.mul(argument(k, `${operand}QueryStep`), config.packed ? QUERIES_AHEAD : 0);
  vectorLoop(k, size, ROW_UNROLL, pointers, ([inRow, inOperand], vectors) => {
    prefetch(k, { element: "f32", ahead }, inOperand, vectors.length);
    for (const [i, access] of vectors.entries()) body(at(inRow, offset + i * bytes), at(inOperand, i * bytes), access);
  });
}

function scaleQuery(context: KernelContext, row: Word): void {
  const { f32 } = context.k;
  const scale = floatArgument(context.k, "scale");
  forEachRowVector(context, row, "q", (scaled, source, access) =>
    f32.store("f32", scaled, f32.mul(scale, f32.load("f32", source, access))),
  );
}

function initAccumulators(context: KernelContext, row: Word, head: Word): void {
  const { k, config, layout } = context;
  const { f32 } = k;
  const zero = f32.of(0);
  forEachRowVector(context, row, "out", (acc) => f32.store("f32", acc, zero));

  const sink = config.hasSinks ? loadPerHead(k, "sinks", head) : undefined;
  const max = sink ? f32.max(LOWEST_FLOAT, sink) : f32.of(LOWEST_FLOAT);
  f32.store("f32", at(row, layout.row.max), max);
  f32.store("f32", at(row, layout.row.sum), zero);
  if (sink) f32.store("f32", at(row, layout.row.sum), softmaxExp(k, f32.sub(sink, max)), { lanes: 1 });
}

function normalizeRows(context: KernelContext): void {
  const { k, layout } = context;
  const { f32 } = k;
  pointerLoop(k, argument(k, "rows"), [[firstRow(context), layout.row.bytes]], ([row]) => {
    const sum = reduceLanes(k, f32.load("f32", at(row, layout.row.sum)), f32.add);
    const isEmpty = f32.compare(sum, "eq", 0);
    const inverse = f32.div(1, sum);
    forEachRowVector(context, row, "out", (acc, out, access) =>
      f32.store("f32", out, f32.select(isEmpty, 0, f32.mul(inverse, f32.load("f32", acc))), access),
    );
  });
}

/**
 * Turns a tile's scores into unnormalised probabilities, exp(score - max), against each row's running max. When the max
 * grows, `rescale` is the factor that corrects the row's earlier sum and output.
 */
function onlineSoftmax(context: KernelContext, tile: Word, firstKey: Word): void {
  const { k, config, layout } = context;
  const eachRow = (body: (row: Word, scores: Word) => void): void => {
    const pointers: Induction[] = [
      [tile, layout.row.bytes],
      [inScratch(k, layout.scratch.scores), SCORE_ROW_BYTES],
    ];
    pointerLoop(k, config.tileRows, pointers, ([row, scores]) => body(row, scores));
  };
  // The max is a long dependency chain. In a loop of its own, the chains of successive rows overlap.
  eachRow((row, scores) => {
    const visible = k.word.max(k.word.min(k.word.sub(k.word.load(at(row, layout.row.limit)), firstKey), KV_BLOCK), 0);
    if (config.hasSoftcap) applySoftcap(k, scores, visible);
    if (config.maskType) {
      const skipped = k.word.mul(firstKey, ELEMENT_BYTES[config.maskType]);
      const scale = config.hasMaskScales
        ? loadPerHead(k, "maskScales", k.word.load(at(row, layout.row.head)))
        : undefined;
      addMask(k, scores, visible, config.maskType, k.word.add(rowPointer(context, row, "mask"), skipped), scale);
    }
    k.when([visible, "lt", KV_BLOCK], () => maskScores(k, scores, "from", visible));
    if (config.hasWindow) {
      const hidden = k.word.sub(k.word.load(at(row, layout.row.start)), firstKey);
      k.when([hidden, "gt", 0], () => maskScores(k, scores, "below", hidden));
    }
    updateMax(context, row, scores);
  });
  eachRow((row, scores) => exponentiate(context, row, scores));
}

function vectorsOf(k: Emitter, scores: Word): Address[] {
  return times(KV_BLOCK / k.target.lanes, (vector) => at(scores, vector * vectorBytes(k)));
}

function applySoftcap(k: Emitter, scores: Word, visible: Word): void {
  pointerLoop(k, ceilDiv(k, visible, k.target.lanes), [[scores, vectorBytes(k)]], ([cursor]) => {
    const capped = k.f32.mul(tanh(k, k.f32.load("f32", at(cursor))), floatArgument(k, "softcap"));
    k.f32.store("f32", at(cursor), capped);
  });
}

function addMask(k: Emitter, scores: Word, visible: Word, element: FloatElement, mask: Word, scale?: Floats): void {
  const cursor = k.word.of(scores);
  unrolledLoop(k, visible, k.target.lanes, (lanes) => {
    const [added, score] = [k.f32.load(element, at(mask), { lanes }), k.f32.load("f32", at(cursor), { lanes })];
    const sum = scale ? k.f32.mulAdd(added, scale, score) : k.f32.add(added, score);
    k.f32.store("f32", at(cursor), sum, { lanes });
    k.word.advance(cursor, lanes * 4);
    k.word.advance(mask, lanes * ELEMENT_BYTES[element]);
  });
}

function maskScores(k: Emitter, scores: Word, side: "from" | "below", key: Word): void {
  const { lanes } = k.target;
  const bound = k.i32.fromWord(key);
  for (const [vector, address] of vectorsOf(k, scores).entries()) {
    const isBelow = k.i32.compare(bound, "gt", k.i32.ofLanes(times(lanes, (lane) => vector * lanes + lane)));
    const score = k.f32.load("f32", address);
    const [below, from] = side === "below" ? [Number.NEGATIVE_INFINITY, score] : [score, Number.NEGATIVE_INFINITY];
    k.f32.store("f32", address, k.f32.select(isBelow, below, from));
  }
}

/**
 * Leaves the log of the rescale factor in `row.rescale`, for `exponentiate`. The max may miss a NaN score, but that
 * score's probability still makes the row NaN.
 */
function updateMax({ k, layout }: KernelContext, row: Word, scores: Word): void {
  const { f32 } = k;
  const vectors = vectorsOf(k, scores).map((address): Floats => f32.load("f32", address));
  const before = f32.load("f32", at(row, layout.row.max));
  const max = f32.max(reduceLanes(k, treeReduce(vectors, f32.max), f32.max), before);
  f32.store("f32", at(row, layout.row.max), max);
  f32.store("f32", at(row, layout.row.rescale), f32.sub(before, max));
}

function exponentiate({ k, layout }: KernelContext, row: Word, scores: Word): void {
  const { f32, target } = k;
  const max = f32.load("f32", at(row, layout.row.max));
  const sum = f32.load("f32", at(row, layout.row.sum));
  const rescale = at(row, layout.row.rescale);
  const addresses = [rescale, ...vectorsOf(k, scores)];
  // Interleaved, to hide the latency of each exponential.
  const interleave = target.hoistsLoads ? 1 : Math.floor(target.vectorRegisters / REGISTERS_PER_EXP);
  for (let first = 0; first < addresses.length; first += interleave) {
    const batch = addresses.slice(first, first + interleave);
    const exponents = batch.map((address) =>
      address === rescale ? f32.load("f32", address) : f32.sub(f32.load("f32", address), max),
    );
    const exps = softmaxExp(interleaved(k), bundleOf(exponents) as Floats);
    for (const [index, address] of batch.entries()) {
      const exp = memberOf(exps, index);
      f32.store("f32", address, exp);
      k.set(sum, address === rescale ? f32.mul(sum, exp) : f32.add(sum, exp));
    }
  }
  f32.store("f32", at(row, layout.row.sum), sum);
}

/**
 * e^x for x <= 0, with a quarter less work than `exp`. It is exactly 1 at 0 and propagates NaN. Nearly all subnormal
 * results are flushed to zero, since they would be very slow to multiply.
 */
export function softmaxExp({ f32, i32 }: Emitter, x: Floats): Floats {
  const clamped = f32.max(-127 * Math.LN2, x);
  const biased = f32.mulAdd(clamped, Math.LOG2E, ROUNDING_BIAS);
  const rest = f32.mulAdd(f32.sub(biased, ROUNDING_BIAS), -Math.LN2, clamped);
  const series = EXP_TAYLOR.slice(1).reduce((sum, term) => f32.mulAdd(sum, rest, term), f32.of(EXP_TAYLOR[0]));
  return f32.mul(series, f32.fromBits(i32.shiftLeft(i32.bitsOf(biased), 23)));
}
