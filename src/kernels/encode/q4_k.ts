/**
 * Eight groups of 32 values, each `scale * code - offset`, where a group's scale and offset are 6-bit multiples of two
 * f16 units. No multiply is fused with an add, so every target gives the same bytes.
 */
import type { Emitter, Floats, FloatsLike, Ints, Word } from "../language/emitter.js";
import { type BlockEncoder, type LaneBlocks, magnitudeBits, packBytes, reciprocal } from "./blocks.js";

const GROUPS = 8;
const GROUP_LENGTH = 32;
const TOP_CODE = 15;
const TOP_MULTIPLE = 63;
/** How far a trial lets a group's range pass the lowest code or the highest, in steps. Every pair is tried. */
const OVERHANGS = [0, 0.45, -0.4];
const UNROLL = 4;

// Slots in the scratch memory, after the values.
const SCALES = GROUPS * GROUP_LENGTH;
const OFFSETS = SCALES + GROUPS;
const SLOTS = OFFSETS + GROUPS;

interface Line {
  readonly scale: Floats;
  readonly offset: Floats;
}

/** Emits a loop over the groups. `values` points at the group's own; `fits` moves on by one slot a group. */
function forEachGroup(k: Emitter, blocks: LaneBlocks, body: (values: Word, fits: Word) => void): void {
  const [values, fits] = [k.word.of(k.scratch), k.word.of(k.scratch)];
  k.repeat(GROUPS, () => {
    body(values, fits);
    blocks.skip(values, GROUP_LENGTH);
    blocks.skip(fits, 1);
  });
}

/** Emits a loop over a group's values. Where `visit` gives a vector, that takes the value's place. */
function forEachValue(k: Emitter, blocks: LaneBlocks, values: Word, visit: (x: Floats) => Floats | undefined): void {
  const cursor = k.word.of(values);
  k.repeat(GROUP_LENGTH / UNROLL, () => {
    for (let i = 0; i < UNROLL; i++) {
      const replacement = visit(blocks.value(i, cursor));
      if (replacement) k.f32.store("f32", blocks.slot(i, cursor), replacement);
    }
    blocks.skip(cursor, UNROLL);
  });
}

function nearestCode({ f32 }: Emitter, position: Floats): Floats {
  return f32.round(f32.min(f32.max(position, 0), TOP_CODE), "even");
}

/** The line with the least error among those offered. An error of NaN never wins. */
function contest(k: Emitter, fallback: Line): Line & { offer(line: Line, error: Floats): void } {
  const { f32 } = k;
  const [scale, offset, least] = [f32.of(fallback.scale), f32.of(fallback.offset), f32.of(Number.POSITIVE_INFINITY)];
  return {
    scale,
    offset,
    offer(line: Line, error: Floats): void {
      const wins = f32.compare(error, "lt", least);
      k.set(scale, f32.select(wins, line.scale, scale));
      k.set(offset, f32.select(wins, line.offset, offset));
      k.set(least, f32.select(wins, error, least));
    },
  };
}

/**
 * Rounds a group at each trial's spacing, and solves for the line through those codes by least squares. Sums are of
 * each value's height above the group's floor, which keeps f32 from cancelling where all lie far below zero.
 */
function fitGroup(k: Emitter, blocks: LaneBlocks, values: Word): Line {
  const { f32 } = k;
  const { add, sub, mul, div } = f32;
  const accumulate = (sum: Floats, term: FloatsLike): undefined => void k.set(sum, add(sum, term));
  const [floor, ceiling, sumX] = [f32.of(0), f32.of(blocks.value(0, values)), f32.of(0)];
  forEachValue(k, blocks, values, (x) => {
    k.set(floor, f32.select(f32.compare(x, "lt", floor), x, floor));
    k.set(ceiling, f32.select(f32.compare(x, "gt", ceiling), x, ceiling));
    return undefined;
  });
  forEachValue(k, blocks, values, (x) => accumulate(sumX, sub(x, floor)));
  blocks.requireBelow(sumX, Number.POSITIVE_INFINITY);

  const range = sub(ceiling, floor);
  const best = contest(k, { scale: div(range, TOP_CODE), offset: f32.of(0) });
  for (const below of OVERHANGS) {
    for (const above of OVERHANGS) {
      const slope = reciprocal(k, div(range, TOP_CODE + below + above));
      const [sumQ, sumQQ, sumXQ] = [f32.of(0), f32.of(0), f32.of(0)];
      forEachValue(k, blocks, values, (x) => {
        const height = sub(x, floor);
        const code = nearestCode(k, sub(mul(height, slope), below));
        accumulate(sumQ, code);
        accumulate(sumQQ, mul(code, code));
        return accumulate(sumXQ, mul(height, code));
      });
      // With every value on one code this is zero, and no line is the best.
      const spread = sub(mul(sumQQ, GROUP_LENGTH), mul(sumQ, sumQ));
      const free = div(sub(mul(sumQ, sumXQ), mul(sumQQ, sumX)), spread);
      const offset = f32.select(f32.compare(free, "lt", floor), floor, free);
      const shiftedXQ = add(sumXQ, mul(offset, sumQ));
      const scale = div(shiftedXQ, sumQQ);
      const error = sub(mul(offset, add(mul(offset, GROUP_LENGTH), add(sumX, sumX))), mul(scale, shiftedXQ));
      best.offer({ scale, offset }, f32.select(f32.compare(spread, "gt", 0), error, Number.POSITIVE_INFINITY));
    }
  }
  return { scale: best.scale, offset: sub(best.offset, floor) };
}

/** Stores the unit of which the greatest of eight slots is the top multiple, and gives it as it was stored. */
function storeUnit(k: Emitter, blocks: LaneBlocks, firstSlot: number, byteOffset: number): Floats {
  const { f32, i32 } = k;
  let peak = magnitudeBits(k, blocks.value(firstSlot));
  for (let group = 1; group < GROUPS; group++) peak = i32.max(peak, magnitudeBits(k, blocks.value(firstSlot + group)));
  const unit = f32.div(f32.fromBits(peak), TOP_MULTIPLE);
  blocks.storeScale(byteOffset, unit);
  return f32.narrow(unit, "f16");
}

/** Rounds a group's line to multiples, each up or down as gives the least error, and turns its values into codes. */
function encodeGroup(k: Emitter, blocks: LaneBlocks, units: Line, values: Word, fits: Word): void {
  const { f32, i32 } = k;
  const { add, sub, mul } = f32;
  const multipleBelow = (slot: number, unit: Floats): Floats =>
    f32.min(f32.round(mul(f32.abs(blocks.value(slot, fits)), reciprocal(k, unit)), "down"), TOP_MULTIPLE - 1);
  const forEachCode = (multiples: Line, visit: (code: Floats, miss: () => Floats) => Floats | undefined): void => {
    const [scale, offset] = [mul(multiples.scale, units.scale), mul(multiples.offset, units.offset)];
    const slope = reciprocal(k, scale);
    forEachValue(k, blocks, values, (x) => {
      const height = add(x, offset);
      const code = nearestCode(k, mul(height, slope));
      return visit(code, () => sub(height, mul(code, scale)));
    });
  };

  const low = { scale: multipleBelow(SCALES, units.scale), offset: multipleBelow(OFFSETS, units.offset) };
  const best = contest(k, low);
  for (const scaleStep of [0, 1]) {
    for (const offsetStep of [0, 1]) {
      const multiples = { scale: add(low.scale, scaleStep), offset: add(low.offset, offsetStep) };
      const error = f32.of(0);
      forEachCode(multiples, (_, miss) => {
        const difference = miss();
        return void k.set(error, add(error, mul(difference, difference)));
      });
      best.offer(multiples, error);
    }
  }
  forEachCode(best, (code) => f32.fromBits(i32.fromFloats(code)));
  i32.store("i32", blocks.slot(SCALES, fits), i32.fromFloats(best.scale));
  i32.store("i32", blocks.slot(OFFSETS, fits), i32.fromFloats(best.offset));
}

/** Packs the integers that have taken the place of the values and the fits. */
function storeCodes(k: Emitter, blocks: LaneBlocks): void {
  const { i32 } = k;
  const four = (first: number): Ints => packBytes(k, (byte) => i32.load("i32", blocks.slot(first + byte)));
  // The first four groups' multiples have a byte each, and the other four's top bits lie above them.
  const withTopBits = (first: number): Ints =>
    i32.or(four(first), i32.shiftLeft(i32.and(four(first + 4), 0x30303030), 2));
  const nibbles = (low: Ints, high: Ints): Ints => i32.or(low, i32.shiftLeft(high, 4));
  const lowBits = (first: number): Ints => i32.and(four(first + 4), 0x0f0f0f0f);
  const multiples = [withTopBits(SCALES), withTopBits(OFFSETS), nibbles(lowBits(SCALES), lowBits(OFFSETS))];
  blocks.storeWords(4, 3, (word) => multiples[word]);
  // Two groups share each run of 32 bytes.
  blocks.storeWords(16, 32, (word) => {
    const first = 2 * GROUP_LENGTH * Math.floor(word / 8) + 4 * (word % 8);
    return nibbles(four(first), four(first + GROUP_LENGTH));
  });
}

export const q4_k: BlockEncoder = {
  cost: 3,
  spareVectors: SLOTS - SCALES,
  emit(k, blocks) {
    forEachGroup(k, blocks, (values, fits) => {
      const { scale, offset } = fitGroup(k, blocks, values);
      k.f32.store("f32", blocks.slot(SCALES, fits), scale);
      k.f32.store("f32", blocks.slot(OFFSETS, fits), offset);
    });
    const units = { scale: storeUnit(k, blocks, SCALES, 0), offset: storeUnit(k, blocks, OFFSETS, 2) };
    forEachGroup(k, blocks, (values, fits) => encodeGroup(k, blocks, units, values, fits));
    storeCodes(k, blocks);
  },
};
