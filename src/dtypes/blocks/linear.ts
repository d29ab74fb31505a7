/** Importance for blocks of 32 evenly spaced levels, whose encoders otherwise take their scale from the extremes. */
import { fromF16Bits, toF16Bits } from "../half.js";
import {
  type BlockFormat,
  blockCodes,
  fields,
  type Packing,
  peakIndex,
  peakMagnitude,
  planes,
  readI32,
  readScale,
  reciprocal,
  roundAway,
  writeScale,
  writeU16,
} from "./format.js";
import { GroupSearch, wholeLevels } from "./search.js";

/** How far a trial lets an extreme value pass the last level, in steps. */
const OVERHANGS = [-0.8, -0.4, 0, 0.4, 0.8];

const asF16 = (value: number): number => fromF16Bits(toF16Bits(value));

/**
 * Given weights, encodes as `format` does, then searches, and keeps whichever has the less weighted error. The block
 * starts with an f16 scale. Levels that start at zero have the f16 least value after it.
 */
function refinedByWeights(least: number, greatest: number, packing: Packing, format: BlockFormat): BlockFormat {
  const search = new GroupSearch(wholeLevels(least, greatest), 32);
  const hasOffset = least === 0;
  const trials = Float64Array.from(
    hasOffset
      ? OVERHANGS.flatMap((bottom) => OVERHANGS.flatMap((top) => [bottom, top]))
      : OVERHANGS.flatMap((overhang) => [least - overhang, greatest + overhang]),
  );
  return {
    ...format,
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean {
      const fits = format.encode(values, first, bytes, at);
      if (!fits || weights === undefined) return fits;
      search.load(values, first, weights, 0);
      if (hasOffset) search.fitScaleAndOffset(trials);
      else search.fitScale(trials);
      const scale = asF16(search.scale);
      const offset = asF16(search.offset);
      const plainError = search.errorAt(readScale(bytes, at), hasOffset ? -readScale(bytes, at + 2) : 0);
      if (Number.isFinite(scale + offset) && search.errorAt(scale, offset) < plainError) {
        writeScale(scale, bytes, at);
        if (hasOffset) writeScale(-offset, bytes, at + 2);
        search.writeCodes(scale, offset, blockCodes, 0);
        packing.pack(blockCodes, bytes, at);
      }
      return true;
    },
  };
}

/** The nearest of the levels -8 to 7, plus 8. Only +8 can fall outside them. */
function nibble(scaled: number): number {
  const level = Math.fround(Math.fround(scaled) + 8.5) | 0;
  return level - (level >> 4);
}

/** An f16 scale, then 16 bytes: byte i holds value i in its low half, and value i + 16 in its high half. */
export const q4_0: BlockFormat = refinedByWeights(-8, 7, planes(32, { offset: 2, bits: 4, run: 16 }), {
  wideFields: [[0, 2]],

  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    for (let i = 0; i < 16; i++) {
      const pair = bytes[at + 2 + i];
      values[first + i] = ((pair & 15) - 8) * scale;
      values[first + i + 16] = ((pair >> 4) - 8) * scale;
    }
  },

  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    // The scale's sign puts the peak on -8, the level that has no positive twin.
    const scale = Math.fround(values[peakIndex(values, first, 32)] / -8);
    const inverse = reciprocal(scale);
    for (let i = 0; i < 16; i++) {
      bytes[at + 2 + i] = nibble(values[first + i] * inverse) | (nibble(values[first + i + 16] * inverse) << 4);
    }
    return writeScale(scale, bytes, at);
  },
});

/**
 * Blocks whose levels are evenly spaced, under one f16 scale. Their encoders round to f32 at each step, which makes
 * the bytes the same as ggml's.
 */

/** The decoder of `(code - zero) * scale`. */
function centred(length: number, zero: number, scaleAt: number, packing: Packing): BlockFormat["decode"] {
  return (bytes: Uint8Array, at: number, values: Float32Array, first: number): void => {
    const scale = readScale(bytes, at + scaleAt);
    packing.unpack(bytes, at, blockCodes);
    for (let i = 0; i < length; i++) values[first + i] = (blockCodes[i] - zero) * scale;
  };
}

const q5Codes = planes(32, { offset: 6, bits: 4, run: 16 }, { offset: 2, bits: 1, run: 1 });

/** As q4_0, with a word of fifth bits before the nibbles. */
export const q5_0: BlockFormat = refinedByWeights(-16, 15, q5Codes, {
  wideFields: [...fields(0, 2), ...fields(2, 4)],
  decode: centred(32, 16, 0, q5Codes),
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const scale = Math.fround(values[peakIndex(values, first, 32)] / -16);
    const inverse = reciprocal(scale);
    for (let i = 0; i < 32; i++) {
      blockCodes[i] = Math.min(31, Math.fround(Math.fround(values[first + i] * inverse) + 16.5) | 0);
    }
    q5Codes.pack(blockCodes, bytes, at);
    return writeScale(scale, bytes, at);
  },
});

/** 32 values of `code * scale + least`. The scale and the least value come first. */
function fromLeast(topCode: number, packing: Packing, wideFields: BlockFormat["wideFields"]): BlockFormat {
  return refinedByWeights(0, topCode, packing, {
    wideFields,
    decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
      const scale = readScale(bytes, at);
      const least = readScale(bytes, at + 2);
      packing.unpack(bytes, at, blockCodes);
      for (let i = 0; i < 32; i++) values[first + i] = blockCodes[i] * scale + least;
    },
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
      let least = values[first];
      let greatest = least;
      for (let i = first + 1; i < first + 32; i++) {
        if (values[i] < least) least = values[i];
        if (values[i] > greatest) greatest = values[i];
      }
      const scale = Math.fround(Math.fround(greatest - least) / topCode);
      const inverse = reciprocal(scale);
      for (let i = 0; i < 32; i++) {
        blockCodes[i] = Math.fround(Math.fround(Math.fround(values[first + i] - least) * inverse) + 0.5);
      }
      packing.pack(blockCodes, bytes, at);
      return writeScale(scale, bytes, at) && writeScale(least, bytes, at + 2);
    },
  });
}

export const q4_1 = fromLeast(15, planes(32, { offset: 4, bits: 4, run: 16 }), fields(0, 2, 2));

export const q5_1 = fromLeast(31, planes(32, { offset: 8, bits: 4, run: 16 }, { offset: 4, bits: 1, run: 1 }), [
  ...fields(0, 2, 2),
  ...fields(4, 4),
]);

const signBits = planes(128, { offset: 2, bits: 1, run: 1 });

/** The mean magnitude, then a bit a value: set for plus, clear for minus. */
export const q1_0: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    signBits.unpack(bytes, at, blockCodes);
    for (let i = 0; i < 128; i++) values[first + i] = (2 * blockCodes[i] - 1) * scale;
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    let total = 0;
    for (let i = 0; i < 128; i++) {
      total = Math.fround(total + Math.abs(values[first + i]));
      blockCodes[i] = Number(values[first + i] >= 0);
    }
    signBits.pack(blockCodes, bytes, at);
    return writeScale(total / 128, bytes, at);
  },
};

/** Codes 0, 1 and 2 stand for -1, 0 and 1 times the peak. Code 3 decodes as 2, but is never written. */
function ternary(length: number, scaleAt: number, packing: Packing): BlockFormat {
  return {
    wideFields: fields(scaleAt, 2),
    decode: centred(length, 1, scaleAt, packing),
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
      const scale = peakMagnitude(values, first, length);
      const inverse = reciprocal(scale);
      for (let i = 0; i < length; i++) blockCodes[i] = roundAway(Math.fround(values[first + i] * inverse)) + 1;
      packing.pack(blockCodes, bytes, at);
      return writeScale(scale, bytes, at + scaleAt);
    },
  };
}

/** A stretch of `run` bytes holds `run` codes in each of its digits. */
const TRIT_STRETCHES = [
  { offset: 0, first: 0, run: 32, digits: 5 },
  { offset: 32, first: 160, run: 16, digits: 5 },
  { offset: 48, first: 240, run: 4, digits: 4 },
];

/** Each byte is a base-3 fraction in 256ths, rounded up, so that tripling it carries out the next digit. */
const tritFractions: Packing = {
  unpack(bytes: Uint8Array, at: number, codes: Uint8Array): void {
    for (const { offset, first, run, digits } of TRIT_STRETCHES) {
      for (let i = 0; i < run; i++) {
        for (let digit = 0, rest = bytes[at + offset + i]; digit < digits; digit++) {
          rest = 3 * (rest & 255);
          codes[first + digit * run + i] = rest >> 8;
        }
      }
    }
  },
  pack(codes: Uint8Array, bytes: Uint8Array, at: number): void {
    for (const { offset, first, run, digits } of TRIT_STRETCHES) {
      const denominator = 3 ** digits;
      for (let i = 0; i < run; i++) {
        let numerator = 0;
        for (let digit = 0; digit < digits; digit++) numerator = 3 * numerator + codes[first + digit * run + i];
        bytes[at + offset + i] = Math.ceil((256 * numerator) / denominator);
      }
    }
  },
};

export const q2_0 = ternary(64, 0, planes(64, { offset: 2, bits: 2, run: 1 }));
export const tq1_0 = ternary(256, 52, tritFractions);
export const tq2_0 = ternary(256, 64, planes(256, { offset: 0, bits: 2, run: 32 }));

/** Blocks of one signed byte a value. Each step rounds to f32, which makes the bytes the same as ggml's. */

function signedByte(bytes: Uint8Array, at: number): number {
  return (bytes[at] << 24) >> 24;
}

function sumOfBytes(bytes: Uint8Array, at: number, count: number): number {
  let sum = 0;
  for (let i = 0; i < count; i++) sum += signedByte(bytes, at + i);
  return sum;
}

function decode32(scale: number, bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
  for (let i = 0; i < 32; i++) values[first + i] = signedByte(bytes, at + i) * scale;
}

/** Writes the bytes of 32 values, and returns their scale. */
function encode32(values: Float32Array, first: number, bytes: Uint8Array, at: number): number {
  const scale = Math.fround(peakMagnitude(values, first, 32) / 127);
  const inverse = reciprocal(scale);
  for (let i = 0; i < 32; i++) bytes[at + i] = roundAway(Math.fround(values[first + i] * inverse));
  return scale;
}

/** An f16 scale, then 32 bytes. */
export const q8_0: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    decode32(readScale(bytes, at), bytes, at + 2, values, first);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    return writeScale(encode32(values, first, bytes, at + 2), bytes, at);
  },
};

/** As q8_0, with the sum of the values in f16 after the scale. */
export const q8_1: BlockFormat = {
  wideFields: fields(0, 2, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    decode32(readScale(bytes, at), bytes, at + 4, values, first);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const scale = encode32(values, first, bytes, at + 4);
    const sum = Math.fround(sumOfBytes(bytes, at + 4, 32) * scale);
    return writeScale(scale, bytes, at) && writeScale(sum, bytes, at + 2);
  },
};

const wideScale = new Float32Array(1);
const wideScaleBits = new Int32Array(wideScale.buffer);

/** An f32 this large has no fraction, so adding it rounds halves to even. */
const ROUNDER = 3 * 2 ** 22;

/** An f32 scale, 256 bytes, then the sum of each 16 of them as an i16. */
export const q8_k: BlockFormat = {
  wideFields: [...fields(0, 4), ...fields(260, 2, 16)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    wideScaleBits[0] = readI32(bytes, at);
    for (let i = 0; i < 256; i += 32) decode32(wideScale[0], bytes, at + 4 + i, values, first + i);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const inverse = reciprocal(values[peakIndex(values, first, 256)] / -127);
    for (let i = 0; i < 256; i++) {
      bytes[at + 4 + i] = Math.fround(Math.fround(values[first + i] * inverse) + ROUNDER) - ROUNDER;
    }
    for (let i = 0; i < 16; i++) writeU16(sumOfBytes(bytes, at + 4 + 16 * i, 16), bytes, at + 260 + 2 * i);
    wideScale[0] = reciprocal(inverse);
    writeU16(wideScaleBits[0], bytes, at);
    writeU16(wideScaleBits[0] >> 16, bytes, at + 2);
    return Number.isFinite(Math.fround(127 * wideScale[0]));
  },
};
