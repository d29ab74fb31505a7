// The quantiser's q4_k encoder: the two passes of `affineKQuant` in dtypes/blocks/k-quants.ts, in f32, with one
// super-block in each lane. It can afford nine trial scales where that has five, so its bytes differ from those of
// search.ts. No multiply is fused with an add, so every target gives the same bytes.
import type { Address, Emitter, Floats, Ints, Word } from "../language/emitter.js";
import { type BlockEncoder, type LaneBlocks, packBytes, reciprocal } from "./blocks.js";

const SUB_BLOCKS = 8;
const SUB_BLOCK_LENGTH = 32;
const MAX_QUANT = 15;
const MAX_SCALE = 63;
/** See `GroupSearch.fitScaleAndMin`. Every pair of these is tried. */
const CLIP_MARGINS = [0, 0.45, -0.4];
const UNROLL = 4;

// Scratch slots after the values, for each sub-block's scale and min: first as fitted, then as stored.
const SCALES = SUB_BLOCKS * SUB_BLOCK_LENGTH;
const MINS = SCALES + SUB_BLOCKS;

interface ScaleAndMin {
  readonly scale: Floats;
  readonly min: Floats;
}

/** Emits a loop over one sub-block's values. */
type ValueLoop = (body: (x: Floats, slot: Address) => void) => void;

export const q4_k: BlockEncoder = {
  cost: 3,
  extraSlots: 2 * SUB_BLOCKS,
  emit(k, blocks) {
    forEachSubBlock(k, blocks, (forEachValue, fits, values) => {
      const { scale, min } = fitScaleAndMin(k, blocks, forEachValue, values);
      k.f32.store("f32", blocks.slot(SCALES, fits), scale);
      k.f32.store("f32", blocks.slot(MINS, fits), min);
    });
    const [d, dmin] = [storeSuperScale(k, blocks, SCALES, 0), storeSuperScale(k, blocks, MINS, 2)];
    forEachSubBlock(k, blocks, (forEachValue, fits) => quantizeSubBlock(k, blocks, forEachValue, fits, d, dmin));
    pack(k, blocks);
  },
};

/** `values` points at the sub-block's values, and `fits` is the base for its SCALES and MINS slots. */
function forEachSubBlock(
  k: Emitter,
  blocks: LaneBlocks,
  body: (loop: ValueLoop, fits: Word, values: Word) => void,
): void {
  const [values, fits] = [k.word.of(k.scratch), k.word.of(k.scratch)];
  const forEachValue: ValueLoop = (visit) => {
    const cursor = k.word.of(values);
    k.repeat(SUB_BLOCK_LENGTH / UNROLL, () => {
      for (let i = 0; i < UNROLL; i++) visit(blocks.value(i, cursor), blocks.slot(i, cursor));
      blocks.skip(cursor, UNROLL);
    });
  };
  k.repeat(SUB_BLOCKS, () => {
    body(forEachValue, fits, values);
    blocks.skip(values, SUB_BLOCK_LENGTH);
    blocks.skip(fits, 1);
  });
}

function nearestQuant({ f32 }: Emitter, position: Floats): Floats {
  return f32.round(f32.min(f32.max(position, 0), MAX_QUANT), "even");
}

/** A running argmin by error, in each lane. An error of NaN never wins. */
function argMin(k: Emitter, initial: ScaleAndMin): ScaleAndMin & { update(trial: ScaleAndMin, error: Floats): void } {
  const { f32 } = k;
  const [scale, min, bestError] = [f32.of(initial.scale), f32.of(initial.min), f32.of(Number.POSITIVE_INFINITY)];
  function update(trial: ScaleAndMin, error: Floats): void {
    const wins = f32.compare(error, "lt", bestError);
    k.set(scale, f32.select(wins, trial.scale, scale));
    k.set(min, f32.select(wins, trial.min, min));
    k.set(bestError, f32.select(wins, error, bestError));
  }
  return { scale, min, update };
}

/** Sums are of `x - low`, which avoids cancellation in f32 when every value is far below zero. */
function fitScaleAndMin(k: Emitter, blocks: LaneBlocks, forEachValue: ValueLoop, values: Word): ScaleAndMin {
  const { f32 } = k;
  const { add, sub, mul, div } = f32;
  const [low, high, sumX] = [f32.of(0), f32.of(blocks.value(0, values)), f32.of(0)];
  forEachValue((x) => {
    k.set(low, f32.select(f32.compare(x, "lt", low), x, low));
    k.set(high, f32.select(f32.compare(x, "gt", high), x, high));
  });
  forEachValue((x) => k.set(sumX, add(sumX, sub(x, low))));
  blocks.requireBelow(sumX, Number.POSITIVE_INFINITY);

  const range = sub(high, low);
  const best = argMin(k, { scale: div(range, MAX_QUANT), min: f32.of(0) });
  for (const below of CLIP_MARGINS) {
    for (const above of CLIP_MARGINS) {
      const inverse = reciprocal(k, div(range, MAX_QUANT + below + above));
      const [sumQ, sumQQ, sumXQ] = [f32.of(0), f32.of(0), f32.of(0)];
      forEachValue((x) => {
        const shifted = sub(x, low);
        const quant = nearestQuant(k, sub(mul(shifted, inverse), below));
        k.set(sumQ, add(sumQ, quant));
        k.set(sumQQ, add(sumQQ, mul(quant, quant)));
        k.set(sumXQ, add(sumXQ, mul(shifted, quant)));
      });
      // The normal equations are singular if every value rounds to the same quant.
      const determinant = sub(mul(sumQQ, SUB_BLOCK_LENGTH), mul(sumQ, sumQ));
      const unclamped = div(sub(mul(sumQ, sumXQ), mul(sumQQ, sumX)), determinant);
      const min = f32.select(f32.compare(unclamped, "lt", low), low, unclamped);
      const shiftedXQ = add(sumXQ, mul(min, sumQ));
      const scale = div(shiftedXQ, sumQQ);
      const error = sub(mul(min, add(mul(min, SUB_BLOCK_LENGTH), add(sumX, sumX))), mul(scale, shiftedXQ));
      best.update({ scale, min }, f32.select(f32.compare(determinant, "gt", 0), error, Number.POSITIVE_INFINITY));
    }
  }
  return { scale: best.scale, min: sub(best.min, low) };
}

/** Stores `d` or `dmin`, from the largest of eight fits, and returns it as rounded to f16. */
function storeSuperScale(k: Emitter, blocks: LaneBlocks, firstSlot: number, byteOffset: number): Floats {
  const d = k.f32.div(blocks.absMax(firstSlot, SUB_BLOCKS), MAX_SCALE);
  blocks.storeScale(byteOffset, d);
  return k.f32.narrow(d, "f16");
}

/** Tries the four roundings of a sub-block's scale and min. Overwrites the fit and the values with the best integers. */
function quantizeSubBlock(k: Emitter, blocks: LaneBlocks, loop: ValueLoop, fits: Word, d: Floats, dmin: Floats): void {
  const { f32, i32 } = k;
  const { add, sub, mul } = f32;
  const floorScale = (slot: number, unit: Floats): Floats =>
    f32.min(f32.round(mul(f32.abs(blocks.value(slot, fits)), reciprocal(k, unit)), "down"), MAX_SCALE - 1);
  function forEachQuant(
    trial: ScaleAndMin,
    visit: (quant: Floats, slot: Address, residual: () => Floats) => void,
  ): void {
    const [scale, min] = [mul(trial.scale, d), mul(trial.min, dmin)];
    const inverse = reciprocal(k, scale);
    loop((x, slot) => {
      const shifted = add(x, min);
      const quant = nearestQuant(k, mul(shifted, inverse));
      visit(quant, slot, () => sub(shifted, mul(quant, scale)));
    });
  }

  const low = { scale: floorScale(SCALES, d), min: floorScale(MINS, dmin) };
  const best = argMin(k, low);
  for (let corner = 0; corner < 4; corner++) {
    const trial = { scale: add(low.scale, corner >> 1), min: add(low.min, corner & 1) };
    const error = f32.of(0);
    forEachQuant(trial, (_quant, _slot, residual) => {
      const difference = residual();
      k.set(error, add(error, mul(difference, difference)));
    });
    best.update(trial, error);
  }
  forEachQuant(best, (quant, slot) => i32.store("i32", slot, i32.fromFloats(quant)));
  i32.store("i32", blocks.slot(SCALES, fits), i32.fromFloats(best.scale));
  i32.store("i32", blocks.slot(MINS, fits), i32.fromFloats(best.min));
}

/** Packs the integers in the scratch slots. `sixBitScales` in k-quants.ts describes the layout of the scales. */
function pack(k: Emitter, blocks: LaneBlocks): void {
  const { i32 } = k;
  const four = (first: number): Ints => packBytes(k, (byte) => i32.load("i32", blocks.slot(first + byte)));
  const withTopBits = (first: number): Ints =>
    i32.or(four(first), i32.shiftLeft(i32.and(four(first + 4), 0x30303030), 2));
  const nibbles = (low: Ints, high: Ints): Ints => i32.or(low, i32.shiftLeft(high, 4));
  const lowBits = (first: number): Ints => i32.and(four(first + 4), 0x0f0f0f0f);
  const scales = [withTopBits(SCALES), withTopBits(MINS), nibbles(lowBits(SCALES), lowBits(MINS))];
  blocks.storeWords(4, 3, (word) => scales[word]);
  // Two sub-blocks share each run of 32 bytes.
  blocks.storeWords(16, 32, (word) => {
    const first = 2 * SUB_BLOCK_LENGTH * Math.floor(word / 8) + 4 * (word % 8);
    return nibbles(four(first), four(first + SUB_BLOCK_LENGTH));
  });
}
