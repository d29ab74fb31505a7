// The encoders that round each value to its nearest level, at a scale that has a closed form. Each takes the same steps
// in f32 as its scalar form in dtypes/blocks/linear.ts or fp4.ts, and so gives the same bytes.
import { FP4_LEVELS } from "../../dtypes/blocks/codebooks.js";
import type { BitLayout, EncodingMethod, TritRun } from "../../dtypes/blocks/methods.js";
import type { Emitter, Floats, Ints } from "../language/emitter.js";
import { times } from "../loops.js";
import { floatBits } from "../task.js";
import { type BlockEncoder, finiteOrZero, type LaneBlocks, magnitudeBits, packBytes, reciprocal } from "./blocks.js";

export type Method<Kind> = Extract<EncodingMethod, { kind: Kind }>;

const FRACTION_BITS = 23;

/** The slots after the values hold quads. */
const direct = (emit: BlockEncoder["emit"]): BlockEncoder => ({ cost: 0.4, extraSlots: 64, emit });

/** Quantises every value, and returns a reader of the quads. */
function quadsOf(blocks: LaneBlocks, quantOf: (value: Floats) => Ints): (index: number) => Ints {
  blocks.quantize(blocks.length, undefined, blocks.pointer(blocks.length), quantOf);
  return (index) => blocks.integer(blocks.length + index);
}

function storeQuants(blocks: LaneBlocks, layout: BitLayout, max: number, quantOf: (value: Floats) => Ints): void {
  blocks.storePacked(layout, blocks.length, max, quadsOf(blocks, quantOf));
}

const truncated = ({ f32, i32 }: Emitter, x: Floats): Ints => i32.fromFloats(f32.round(x, "zero"));

/** Adds the float just below 0.5, with the value's sign, and truncates. */
function roundHalfAway(k: Emitter, x: Floats): Ints {
  const { f32, i32 } = k;
  return truncated(k, f32.add(x, f32.fromBits(i32.or(i32.and(i32.bitsOf(x), 0x80000000), 0x3effffff))));
}

export function peakEncoder({ zeroPoint, quants }: Method<"peak">): BlockEncoder {
  return direct((k, blocks) => {
    const { f32, i32 } = k;
    const scale = f32.mul(blocks.peak(blocks.length), -1 / zeroPoint);
    blocks.storeScale(0, scale);
    const [inverse, max] = [reciprocal(k, scale), 2 * zeroPoint - 1];
    storeQuants(blocks, quants, max, (x) => i32.min(truncated(k, f32.add(f32.mul(x, inverse), zeroPoint + 0.5)), max));
  });
}

export function rangeEncoder({ maxQuant, quants }: Method<"range">): BlockEncoder {
  return direct((k, blocks) => {
    const { f32 } = k;
    blocks.requireFinite();
    const [min, max] = [blocks.value(0), blocks.value(0)];
    blocks.forEachValue(blocks.length, undefined, (x) => {
      k.set(min, f32.select(f32.compare(x, "lt", min), x, min));
      k.set(max, f32.select(f32.compare(x, "gt", max), x, max));
    });
    const scale = f32.div(f32.sub(max, min), maxQuant);
    blocks.storeScale(0, scale);
    blocks.storeScale(2, min);
    const inverse = reciprocal(k, scale);
    storeQuants(blocks, quants, maxQuant, (x) => truncated(k, f32.add(f32.mul(f32.sub(x, min), inverse), 0.5)));
  });
}

export function signEncoder({ quants }: Method<"sign">): BlockEncoder {
  return direct((k, blocks) => {
    const { f32, i32 } = k;
    const total = f32.of(0);
    blocks.forEachValue(blocks.length, undefined, (x) => k.set(total, f32.add(total, f32.abs(x))));
    blocks.storeScale(0, f32.div(total, blocks.length));
    storeQuants(blocks, quants, 1, (x) => i32.and(f32.compare(x, "ge", 0), 1));
  });
}

export function ternaryEncoder({ scaleAt, quants }: Method<"ternary">): BlockEncoder {
  return direct((k, blocks) => {
    const scale = blocks.absMax(0, blocks.length);
    blocks.storeScale(scaleAt, scale);
    const inverse = reciprocal(k, scale);
    const quadAt = quadsOf(blocks, (x) => k.i32.add(roundHalfAway(k, k.f32.mul(x, inverse)), 1));
    if ("pack" in quants) blocks.storePacked(quants, blocks.length, 2, quadAt);
    else for (const run of quants) storeTrits(k, blocks, run, quadAt);
  });
}

/** A byte's numerator is below 256, so those of four bytes add up in one word. */
function storeTrits(k: Emitter, blocks: LaneBlocks, trits: TritRun, quadAt: (index: number) => Ints): void {
  const { f32, i32 } = k;
  const { offset, first, run, digits } = trits;
  blocks.storeWords(offset, run / 4, (word) => {
    const quads = times(digits, (digit) => quadAt((first + digit * run) / 4 + word));
    const numerators = quads.reduce((sum, quad) => i32.add(i32.add(sum, quad), i32.shiftLeft(sum, 1)));
    return packBytes(k, (byte) => {
      const numerator = f32.fromInts(i32.and(i32.shiftRight(numerators, 8 * byte), 255));
      return i32.fromFloats(f32.round(f32.div(numerator, 3 ** digits / 256), "up"));
    });
  });
}

export function int8Encoder({ storesSum }: Method<"int8">): BlockEncoder {
  return direct((k, blocks) => {
    const { f32, i32 } = k;
    const scale = f32.div(blocks.absMax(0, blocks.length), 127);
    blocks.storeScale(0, scale);
    const [inverse, sum] = [reciprocal(k, scale), storesSum ? i32.of(0) : undefined];
    const quant = (i: number): Ints => {
      const rounded = roundHalfAway(k, f32.mul(blocks.value(i), inverse));
      if (sum) k.set(sum, i32.add(sum, rounded));
      return i32.and(rounded, 255);
    };
    blocks.storeWords(sum ? 4 : 2, blocks.length / 4, (word) => packBytes(k, (byte) => quant(4 * word + byte)));
    if (sum) blocks.storeScale(2, f32.mul(f32.fromInts(sum), scale));
  });
}

export const q8_kEncoder: BlockEncoder = direct((k, blocks) => {
  const { f32, f64, i32, packed } = k;
  const peak = blocks.peak(blocks.length);
  blocks.requireBelow(peak, Number.POSITIVE_INFINITY);
  const [low, high] = times(2, (half) => f64.div(1, f64.div(f64.fromFloats(peak, half), -127)));
  const inverse = finiteOrZero(k, f64.toFloats(low, high));
  const scale = reciprocal(k, inverse);
  blocks.requireBelow(f32.mul(scale, 127), Number.POSITIVE_INFINITY);
  blocks.storeField("i32", 0, i32.bitsOf(scale));
  const quadAt = quadsOf(blocks, (x) => i32.and(i32.fromFloats(f32.mul(x, inverse)), 255));
  blocks.storeWords(4, blocks.length / 4, quadAt);

  const pairSums = (quad: Ints): Ints =>
    packed.addInt16(
      packed.shiftRightSignedInt16(quad, 8),
      packed.shiftRightSignedInt16(packed.shiftLeftInt16(quad, 8), 8),
    );
  const sumOf16 = (group: number): Ints =>
    packed.dotInt16(
      times(4, (i) => pairSums(quadAt(4 * group + i))).reduce((a, b) => packed.addInt16(a, b)),
      0x10001,
    );
  blocks.storeWords(4 + blocks.length, blocks.length / 32, (word) =>
    i32.or(i32.and(sumOf16(2 * word), 0xffff), i32.shiftLeft(sumOf16(2 * word + 1), 16)),
  );
});

/**
 * Rounds a group to E2M1 codes, and stores value i with value i + length / 2. A magnitude's code is the number of
 * midpoints below it. Those are exact in f32, so no division is needed.
 */
function storeFp4(k: Emitter, blocks: LaneBlocks, first: number, length: number, scale: Floats, offset: number): void {
  const { f32, i32 } = k;
  const unit = f32.select(f32.compare(scale, "eq", 0), Number.POSITIVE_INFINITY, scale);
  const midpoints = times(7, (code) => i32.bitsOf(f32.mul(unit, (FP4_LEVELS[code] + FP4_LEVELS[code + 1]) / 2)));
  blocks.quantize(length, blocks.pointer(first), blocks.pointer(blocks.length), (x) => {
    const magnitude = magnitudeBits(k, x);
    const isNonZero = i32.compare(magnitude, "gt", midpoints[0]);
    const sign = i32.and(i32.shiftRight(i32.bitsOf(x), 28), 8);
    const signedOne = i32.and(i32.or(sign, 1), isNonZero);
    return midpoints
      .slice(1)
      .reduce((code, midpoint) => i32.sub(code, i32.compare(magnitude, "gt", midpoint)), signedOne);
  });
  const quadAt = (index: number): Ints => blocks.integer(blocks.length + index);
  blocks.storeWords(offset, length / 8, (word) => i32.or(quadAt(word), i32.shiftLeft(quadAt(word + length / 8), 4)));
}

const scaleOf = ({ f32, i32 }: Emitter, scales: Float64Array, code: Ints): Floats =>
  f32.fromBits(i32.gather(Int32Array.from(scales, floatBits), code));

export function mxfp4Encoder({ scales, scaleCode }: Method<"mxfp4">): BlockEncoder {
  return direct((k, blocks) => {
    const { i32 } = k;
    // A rounded logarithm gives the last few floats of a binade the next one's code.
    const codeOf = (bits: number): number => scaleCode(new Float32Array(Int32Array.of(bits).buffer)[0]);
    const codes = Int32Array.from(times(256, (binade) => codeOf(binade << FRACTION_BITS)));
    const lastWithCode = codes.map((code, binade) => {
      let bits = ((binade + 1) << FRACTION_BITS) - 1;
      while (codeOf(bits) > code) bits--;
      return bits;
    });
    const max = blocks.absMax(0, blocks.length);
    blocks.requireBelow(max, Number.POSITIVE_INFINITY);
    const binade = i32.shiftRight(i32.bitsOf(max), FRACTION_BITS);
    const code = i32.sub(
      i32.gather(codes, binade),
      i32.compare(i32.bitsOf(max), "gt", i32.gather(lastWithCode, binade)),
    );
    blocks.storeField("u8", 0, code);
    storeFp4(k, blocks, 0, blocks.length, scaleOf(k, scales, code), 1);
  });
}

const NVFP4_GROUP = 16;

/** See `toE4M3` in dtypes/blocks/fp4.ts. */
export function nvfp4Encoder({ scales, maxCode, overflow }: Method<"nvfp4">): BlockEncoder {
  return direct((k, blocks) => {
    const { f32, i32 } = k;
    const groups = blocks.length / NVFP4_GROUP;
    for (let group = 0; group < groups; group++) {
      const scale = f32.div(blocks.absMax(group * NVFP4_GROUP, NVFP4_GROUP), 6);
      // The limit is the next f32 after `overflow`.
      blocks.requireBelow(scale, overflow * (1 + 2 ** -24));
      const subnormal = i32.min(truncated(k, f32.add(f32.mul(scale, 512), 0.5)), 7);
      const rounded = i32.shiftRight(i32.add(i32.bitsOf(scale), 1 << (FRACTION_BITS - 4)), FRACTION_BITS - 3);
      const normal = i32.sub(rounded, 8 * (127 - 7));
      const saturated = i32.select(i32.compare(normal, "lt", 120), normal, maxCode);
      const code = i32.select(f32.compare(scale, "lt", 2 ** -6), subnormal, saturated);
      blocks.storeField("u8", group, code);
      storeFp4(
        k,
        blocks,
        group * NVFP4_GROUP,
        NVFP4_GROUP,
        scaleOf(k, scales, code),
        groups + (group * NVFP4_GROUP) / 2,
      );
    }
  });
}
