/**
 * Blocks whose levels are evenly spaced, under one f16 scale. Their encoders round to f32 at each step, which makes
 * the bytes the same as ggml's.
 */
import {
  type BlockFormat,
  fields,
  peakIndex,
  peakMagnitude,
  readScale,
  reciprocal,
  roundAway,
  writeScale,
} from "./format.js";
import { blockCodes, type Packing, planes } from "./packing.js";
import { refinedByWeights } from "./refine.js";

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
