/**
 * The softmax, a block at a time. A row's weights are relative to the largest score that it has met so far, and
 * `decay` is the factor that brings its earlier sums into line when that grows.
 */
import {
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type Floats,
  type Word,
} from "../language/emitter.js";
import { ceilDiv, type Induction, pointerLoop, times, treeReduce, unrolledLoop } from "../loops.js";
import { abreast, memberOf, rankOf } from "../map/abreast.js";
import { reduceLanes, tanh } from "../math.js";
import { type Context, floatArgument, vectorBytes } from "./context.js";
import { BLOCK, SCORE_ROW_BYTES } from "./design.js";
import { ofHead, rowPointer } from "./rows.js";
import { weightOf } from "./weight.js";

const REGISTERS_PER_WEIGHT = 5;

/** Turns a tile's scores for the block from `firstKey` into weights. */
export function weighScores(context: Context, tile: Word, firstKey: Word): void {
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
