/** Fused attention: each block of keys and values is used by all of a call's rows, a tile at a time, and then let go. */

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
import { ceilDiv, type Induction, pointerLoop, times, treeReduce, unrolledLoop, vectorLoop } from "../loops.js";
import { abreast, memberOf, rankOf } from "../map/interleave.js";
import { reduceLanes, tanh } from "../math.js";
import type { Kernel } from "../task.js";
import {
  argument,
  BLOCK,
  type Block,
  type Context,
  type Design,
  floatArgument,
  layOut,
  prefetch,
  SCORE_ROW_BYTES,
  vectorBytes,
} from "./layout.js";
import { decoded, directProducts, stagedProducts } from "./matmuls.js";

export function attentionKernel(design: Design): Kernel {
  return {
    key: `attention ${Object.values(design).join()}`,
    emit(k) {
      const context = { k, design, layout: layOut(k.target, design) };
      const end = startRows(context, liveLength(k));
      pointerLoop(k, ceilDiv(k, end, BLOCK), [[k.word.of(0), BLOCK]], ([firstKey]) =>
        attendToBlock(context, firstKey, end),
      );
      finishRows(context);
    },
  };
}

function liveLength(k: Emitter): Word {
  const length = k.word.load(at(argument(k, "length")));
  k.when([length, "lt", 0], () => k.fail(length));
  k.when([length, "gt", argument(k, "capacity")], () => k.fail(length));
  return length;
}

function attendToBlock(context: Context, firstKey: Word, end: Word): void {
  const { k, design, layout } = context;
  const keysBefore = (limit: Word): Word => k.word.min(k.word.sub(limit, firstKey), BLOCK);
  const live = keysBefore(end);
  const nextLive = keysBefore(k.word.sub(end, live));
  const locate = (operand: "k" | "v", type: DType, size: number, room: number): Block => {
    const step = argument(k, `${operand}Step`);
    const start = k.word.add(argument(k, operand), k.word.mul(firstKey, step));
    const rows = { size, start, step, ahead: k.word.mul(nextLive, step) };
    return isFloatElement(type) ? { ...rows, element: type } : decoded(k, type, rows, live, room);
  };
  const keys = locate("k", design.keyType, design.depth, layout.scratch.decodedKeys);
  const values = locate("v", design.valueType, design.width, layout.scratch.decodedValues);
  const products = design.staged ? stagedProducts(context, keys, values, live) : directProducts(context, keys, values);

  pointerLoop(k, argument(k, "tiles"), [[firstRow(context), design.tileRows * layout.row.bytes]], ([tile]) => {
    const lastRow = (design.tileRows - 1) * layout.row.bytes;
    const count = keysBefore(k.word.load(at(tile, lastRow + layout.row.limit)));
    k.when([count, "gt", 0], () => {
      products.score(tile, count);
      weighScores(context, tile, firstKey);
      products.mix(tile, count);
    });
  });
}

/** The start and the end of each row's time in scratch. */

/** Being finite, this keeps a row whose scores are all -Infinity from subtracting one infinity from another. */
const LOWEST_FLOAT = -(2 - 2 ** -23) * 2 ** 127;
const PIECE_VECTORS = 8;
/** One head's queries lie too far apart for the processor to foresee. */
const QUERIES_AHEAD = 4;

export function firstRow({ k, layout }: Context): Word {
  return k.word.add(k.scratch, layout.scratch.bytes);
}

/** Where this row's part of an operand starts. */
function rowPointer({ k, layout }: Context, row: Word, operand: "q" | "mask" | "out"): Word {
  const byQuery = k.word.mul(k.word.load(at(row, layout.row.query)), argument(k, `${operand}QueryStep`));
  const byHead = k.word.mul(k.word.load(at(row, layout.row.head)), argument(k, `${operand}HeadStep`));
  return k.word.add(k.word.add(byQuery, byHead), argument(k, operand));
}

/** One head's value of an operand, in every lane. */
function ofHead(k: Emitter, operand: "maskScales" | "sinks", head: Word): Floats {
  return k.f32.broadcast("f32", at(k.word.add(argument(k, operand), k.word.mul(head, argument(k, `${operand}Step`)))));
}

/** Copies of the last row fill up the last tile. Gives the most keys that any row sees, which may be negative. */
function startRows(context: Context, length: Word): Word {
  const { k, design, layout } = context;
  const [query, head, left] = [argument(k, "firstQuery"), argument(k, "firstHead"), argument(k, "rows")];
  const limit = (): Word =>
    k.word.add(k.word.add(k.word.mul(query, argument(k, "limitStep")), argument(k, "firstLimit")), length);

  pointerLoop(
    k,
    k.word.mul(argument(k, "tiles"), design.tileRows),
    [[firstRow(context), layout.row.bytes]],
    ([row]) => {
      k.word.store(at(row, layout.row.query), query);
      k.word.store(at(row, layout.row.head), head);
      k.word.store(at(row, layout.row.limit), limit());
      scaleQuery(context, row);
      startSums(context, row, head);
      k.when([left, "gt", 1], () => {
        k.word.advance(left, -1);
        k.word.advance(head, 1);
        k.when([head, "eq", argument(k, "groupHeads")], () => {
          k.set(head, 0);
          k.word.advance(query, 1);
        });
      });
    },
  );
  return limit();
}

/** Covers a row's query or its mixture, in scratch and in the operand. */
function alongRow(
  context: Context,
  row: Word,
  operand: "q" | "out",
  body: (inRow: Address, inOperand: Address, access: Access) => void,
): void {
  const { k, design, layout } = context;
  const [size, offset] = operand === "q" ? [design.depth, layout.row.q] : [design.width, layout.row.mixed];
  const bytes = vectorBytes(k);
  const walks = [row, rowPointer(context, row, operand)].map((start): Induction => [start, PIECE_VECTORS * bytes]);
  const ahead = k.word.mul(argument(k, `${operand}QueryStep`), design.staged ? QUERIES_AHEAD : 0);
  vectorLoop(k, size, PIECE_VECTORS, walks, ([inRow, inOperand], vectors) => {
    prefetch(k, { element: "f32", ahead }, inOperand, vectors.length);
    for (const [i, access] of vectors.entries()) body(at(inRow, offset + i * bytes), at(inOperand, i * bytes), access);
  });
}

function scaleQuery(context: Context, row: Word): void {
  const { f32 } = context.k;
  const scale = floatArgument(context.k, "scale");
  alongRow(context, row, "q", (scaled, given, access) =>
    f32.store("f32", scaled, f32.mul(scale, f32.load("f32", given, access))),
  );
}

function startSums(context: Context, row: Word, head: Word): void {
  const { k, design, layout } = context;
  const { f32 } = k;
  const zero = f32.of(0);
  alongRow(context, row, "out", (mixed) => f32.store("f32", mixed, zero));

  const sink = design.hasSinks ? ofHead(k, "sinks", head) : undefined;
  const largest = sink ? f32.max(LOWEST_FLOAT, sink) : f32.of(LOWEST_FLOAT);
  f32.store("f32", at(row, layout.row.largest), largest);
  f32.store("f32", at(row, layout.row.total), zero);
  if (sink) f32.store("f32", at(row, layout.row.total), weightOf(k, f32.sub(sink, largest)), { lanes: 1 });
}

function finishRows(context: Context): void {
  const { k, layout } = context;
  const { f32 } = k;
  pointerLoop(k, argument(k, "rows"), [[firstRow(context), layout.row.bytes]], ([row]) => {
    const total = reduceLanes(k, f32.load("f32", at(row, layout.row.total)), f32.add);
    const isEmpty = f32.compare(total, "eq", 0);
    const inverse = f32.div(1, total);
    alongRow(context, row, "out", (mixed, out, access) =>
      f32.store("f32", out, f32.select(isEmpty, 0, f32.mul(inverse, f32.load("f32", mixed))), access),
    );
  });
}

/**
 * The softmax, a block at a time. A row's weights are relative to the largest score that it has met so far, and
 * `decay` is the factor that brings its earlier sums into line when that grows.
 */

const REGISTERS_PER_WEIGHT = 5;

/** Turns a tile's scores for the block from `firstKey` into weights. */
function weighScores(context: Context, tile: Word, firstKey: Word): void {
  const { k, design, layout } = context;
  const eachRow = (body: (row: Word, scores: Word) => void): void => {
    const walks: Induction[] = [
      [tile, layout.row.bytes],
      [k.word.add(k.scratch, layout.scratch.scores), SCORE_ROW_BYTES],
    ];
    pointerLoop(k, design.tileRows, walks, ([row, scores]) => body(row, scores));
  };
  // Finding the largest score is a long chain of steps, which overlap between rows only in a loop of their own.
  eachRow((row, scores) => {
    const visible = k.word.max(k.word.min(k.word.sub(k.word.load(at(row, layout.row.limit)), firstKey), BLOCK), 0);
    if (design.hasSoftcap) cap(k, scores, visible);
    if (design.maskType) {
      const skipped = k.word.mul(firstKey, ELEMENT_BYTES[design.maskType]);
      const scale = design.hasMaskScales ? ofHead(k, "maskScales", k.word.load(at(row, layout.row.head))) : undefined;
      addMask(k, scores, visible, design.maskType, k.word.add(rowPointer(context, row, "mask"), skipped), scale);
    }
    k.when([visible, "lt", BLOCK], () => hide(k, scores, visible));
    raiseLargest(context, row, scores);
  });
  eachRow((row, scores) => exponentiate(context, row, scores));
}

function vectorsOf(k: Emitter, scores: Word): Address[] {
  return times(BLOCK / k.target.lanes, (vector) => at(scores, vector * vectorBytes(k)));
}

function cap(k: Emitter, scores: Word, visible: Word): void {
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

function hide(k: Emitter, scores: Word, visible: Word): void {
  const { lanes } = k.target;
  const limit = k.i32.fromWord(visible);
  for (const [vector, address] of vectorsOf(k, scores).entries()) {
    const isVisible = k.i32.compare(limit, "gt", k.i32.ofLanes(times(lanes, (lane) => vector * lanes + lane)));
    k.f32.store("f32", address, k.f32.select(isVisible, k.f32.load("f32", address), Number.NEGATIVE_INFINITY));
  }
}

/**
 * Leaves an exponent in `row.decay`, which `exponentiate` replaces. This may pass over a NaN, whose own weight spoils
 * the row all the same.
 */
function raiseLargest({ k, layout }: Context, row: Word, scores: Word): void {
  const { f32 } = k;
  const vectors = vectorsOf(k, scores).map((address): Floats => f32.load("f32", address));
  const before = f32.load("f32", at(row, layout.row.largest));
  const largest = f32.max(reduceLanes(k, treeReduce(vectors, f32.max), f32.max), before);
  f32.store("f32", at(row, layout.row.largest), largest);
  f32.store("f32", at(row, layout.row.decay), f32.sub(before, largest));
}

function exponentiate({ k, layout }: Context, row: Word, scores: Word): void {
  const { f32, target } = k;
  const largest = f32.load("f32", at(row, layout.row.largest));
  const total = f32.load("f32", at(row, layout.row.total));
  const decay = at(row, layout.row.decay);
  const addresses = [decay, ...vectorsOf(k, scores)];
  // Interleaved, to hide the latency of each exponential.
  const together = target.hoistsLoads ? 1 : Math.floor(target.vectorRegisters / REGISTERS_PER_WEIGHT);
  for (let first = 0; first < addresses.length; first += together) {
    const some = addresses.slice(first, first + together);
    const exponents = some.map((address) =>
      address === decay ? f32.load("f32", address) : f32.sub(f32.load("f32", address), largest),
    );
    const weights = weightOf(abreast(k), rankOf(exponents) as Floats);
    for (const [index, address] of some.entries()) {
      const weight = memberOf(weights, index);
      f32.store("f32", address, weight);
      k.set(total, address === decay ? f32.mul(total, weight) : f32.add(total, weight));
    }
  }
  f32.store("f32", at(row, layout.row.total), total);
}

/** Adding this to a number from -127 to 0 rounds it to an integer, and leaves its biased exponent in the low bits. */
const ROUNDER = 1.5 * 2 ** 23 + 127;
/** The series of e^r, highest power first. */
const SERIES = [1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1];

/**
 * e^x for `x` up to 0, which takes a quarter less work than `exp`. It is exactly 1 at 0, keeps a NaN, and gives zero
 * in place of nearly all the subnormal results, which would be very slow to multiply.
 */
export function weightOf({ f32, i32 }: Emitter, x: Floats): Floats {
  const clamped = f32.max(-127 * Math.LN2, x);
  const biased = f32.mulAdd(clamped, Math.LOG2E, ROUNDER);
  const rest = f32.mulAdd(f32.sub(biased, ROUNDER), -Math.LN2, clamped);
  const series = SERIES.slice(1).reduce((sum, term) => f32.mulAdd(sum, rest, term), f32.of(SERIES[0]));
  return f32.mul(series, f32.fromBits(i32.shiftLeft(i32.bitsOf(biased), 23)));
}
