// Types with evenly spaced levels and one scale a block: the legacy q4, q5 and q8 types, q8_k, and the binary and
// ternary types. They are round-to-nearest quantisers. Each step rounds to f32, so that the bytes equal ggml's.
import { fromF16Bits, toF16Bits } from "../half.js";
import {
  absMax,
  argAbsMax,
  type BlockFormat,
  bitPlanes,
  fields,
  quantBuffer,
  readI32,
  readScale,
  reciprocal,
  roundHalfAway,
  writeScale,
  writeU16,
} from "./format.js";
import type { BitLayout, TritRun } from "./methods.js";
import { GroupSearch, integerLevels } from "./search.js";

/** See `GroupSearch.fitScaleAndMin`. */
const CLIP_MARGINS = [-0.8, -0.4, 0, 0.4, 0.8];

const roundToF16 = (value: number): number => fromF16Bits(toF16Bits(value));

/**
 * Adds support for an importance matrix to a format of 32 values: the round-to-nearest block is replaced if a search
 * finds less weighted error. The block starts with an f16 scale, and then an f16 min if `minLevel` is zero.
 */
function withImportance(minLevel: number, maxLevel: number, layout: BitLayout, format: BlockFormat): BlockFormat {
  const search = new GroupSearch(integerLevels(minLevel, maxLevel), 32);
  const hasMin = minLevel === 0;
  const trials = Float64Array.from(
    hasMin
      ? CLIP_MARGINS.flatMap((bottom) => CLIP_MARGINS.flatMap((top) => [bottom, top]))
      : CLIP_MARGINS.flatMap((margin) => [minLevel - margin, maxLevel + margin]),
  );
  return {
    ...format,
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean {
      const fits = format.encode(values, first, bytes, at);
      if (!fits || weights === undefined) return fits;
      search.load(values, first, weights, 0);
      if (hasMin) search.fitScaleAndMin(trials);
      else search.fitScale(trials);
      const scale = roundToF16(search.scale);
      const min = roundToF16(search.min);
      const baselineError = search.errorAt(readScale(bytes, at), hasMin ? -readScale(bytes, at + 2) : 0);
      if (Number.isFinite(scale + min) && search.errorAt(scale, min) < baselineError) {
        writeScale(scale, bytes, at);
        if (hasMin) writeScale(-min, bytes, at + 2);
        search.writeQuants(scale, min, quantBuffer, 0);
        layout.pack(quantBuffer, bytes, at);
      }
      return true;
    },
  };
}

/** The nearest level in [-8, 7], plus 8. Only +8 needs clamping. */
function nibble(scaled: number): number {
  const level = Math.fround(Math.fround(scaled) + 8.5) | 0;
  return level - (level >> 4);
}

const q4Quants = bitPlanes(32, { offset: 2, bits: 4, run: 16 });

/** An f16 scale, then 16 bytes: byte i holds value i in its low half, and value i + 16 in its high half. */
export const q4_0: BlockFormat = withImportance(-8, 7, q4Quants, {
  method: { kind: "peak", zeroPoint: 8, quants: q4Quants },
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    for (let i = 0; i < 16; i++) {
      const pair = bytes[at + 2 + i];
      values[first + i] = ((pair & 15) - 8) * scale;
      values[first + i + 16] = ((pair >> 4) - 8) * scale;
    }
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    // The scale's sign maps the value of largest magnitude to -8, which has no positive counterpart.
    const scale = Math.fround(values[argAbsMax(values, first, 32)] / -8);
    const inverse = reciprocal(scale);
    for (let i = 0; i < 16; i++) {
      bytes[at + 2 + i] = nibble(values[first + i] * inverse) | (nibble(values[first + i + 16] * inverse) << 4);
    }
    return writeScale(scale, bytes, at);
  },
});

/** Decodes `(quant - zeroPoint) * scale`. */
function zeroPointDecoder(
  length: number,
  zeroPoint: number,
  scaleAt: number,
  layout: BitLayout,
): BlockFormat["decode"] {
  return (bytes: Uint8Array, at: number, values: Float32Array, first: number): void => {
    const scale = readScale(bytes, at + scaleAt);
    layout.unpack(bytes, at, quantBuffer);
    for (let i = 0; i < length; i++) values[first + i] = (quantBuffer[i] - zeroPoint) * scale;
  };
}

const q5Quants = bitPlanes(32, { offset: 6, bits: 4, run: 16 }, { offset: 2, bits: 1, run: 1 });

/** As q4_0, with a word of fifth bits before the nibbles. */
export const q5_0: BlockFormat = withImportance(-16, 15, q5Quants, {
  method: { kind: "peak", zeroPoint: 16, quants: q5Quants },
  wideFields: [...fields(0, 2), ...fields(2, 4)],
  decode: zeroPointDecoder(32, 16, 0, q5Quants),
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const scale = Math.fround(values[argAbsMax(values, first, 32)] / -16);
    const inverse = reciprocal(scale);
    for (let i = 0; i < 32; i++) {
      quantBuffer[i] = Math.min(31, Math.fround(Math.fround(values[first + i] * inverse) + 16.5) | 0);
    }
    q5Quants.pack(quantBuffer, bytes, at);
    return writeScale(scale, bytes, at);
  },
});

/** 32 values of `quant * scale + min`. The f16 scale and min come first. */
function affine(maxQuant: number, layout: BitLayout, wideFields: BlockFormat["wideFields"]): BlockFormat {
  return withImportance(0, maxQuant, layout, {
    method: { kind: "range", maxQuant, quants: layout },
    wideFields,
    decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
      const scale = readScale(bytes, at);
      const min = readScale(bytes, at + 2);
      layout.unpack(bytes, at, quantBuffer);
      for (let i = 0; i < 32; i++) values[first + i] = quantBuffer[i] * scale + min;
    },
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
      let min = values[first];
      let max = min;
      for (let i = first + 1; i < first + 32; i++) {
        if (values[i] < min) min = values[i];
        if (values[i] > max) max = values[i];
      }
      const scale = Math.fround(Math.fround(max - min) / maxQuant);
      const inverse = reciprocal(scale);
      for (let i = 0; i < 32; i++) {
        quantBuffer[i] = Math.fround(Math.fround(Math.fround(values[first + i] - min) * inverse) + 0.5);
      }
      layout.pack(quantBuffer, bytes, at);
      return writeScale(scale, bytes, at) && writeScale(min, bytes, at + 2);
    },
  });
}

export const q4_1 = affine(15, bitPlanes(32, { offset: 4, bits: 4, run: 16 }), fields(0, 2, 2));

export const q5_1 = affine(31, bitPlanes(32, { offset: 8, bits: 4, run: 16 }, { offset: 4, bits: 1, run: 1 }), [
  ...fields(0, 2, 2),
  ...fields(4, 4),
]);

const signBits = bitPlanes(128, { offset: 2, bits: 1, run: 1 });

/** An f16 scale, which is the mean magnitude, then a bit a value: set for plus, clear for minus. */
export const q1_0: BlockFormat = {
  method: { kind: "sign", quants: signBits },
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    signBits.unpack(bytes, at, quantBuffer);
    for (let i = 0; i < 128; i++) values[first + i] = (2 * quantBuffer[i] - 1) * scale;
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    let total = 0;
    for (let i = 0; i < 128; i++) {
      total = Math.fround(total + Math.abs(values[first + i]));
      quantBuffer[i] = Number(values[first + i] >= 0);
    }
    signBits.pack(quantBuffer, bytes, at);
    return writeScale(total / 128, bytes, at);
  },
};

/** Quants 0, 1 and 2 stand for -1, 0 and 1 times the absmax. Quant 3 decodes as 2, but is never written. */
function ternary(length: number, scaleAt: number, quants: BitLayout | readonly TritRun[]): BlockFormat {
  const layout = "pack" in quants ? quants : base3(quants);
  return {
    method: { kind: "ternary", scaleAt, quants },
    wideFields: fields(scaleAt, 2),
    decode: zeroPointDecoder(length, 1, scaleAt, layout),
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
      const scale = absMax(values, first, length);
      const inverse = reciprocal(scale);
      for (let i = 0; i < length; i++) quantBuffer[i] = roundHalfAway(Math.fround(values[first + i] * inverse)) + 1;
      layout.pack(quantBuffer, bytes, at);
      return writeScale(scale, bytes, at + scaleAt);
    },
  };
}

const TRIT_RUNS: readonly TritRun[] = [
  { offset: 0, first: 0, run: 32, digits: 5 },
  { offset: 32, first: 160, run: 16, digits: 5 },
  { offset: 48, first: 240, run: 4, digits: 4 },
];

/** Each byte is a base-3 fraction in 256ths, rounded up, so that multiplying by 3 carries out the next trit. */
const base3 = (runs: readonly TritRun[]): BitLayout => ({
  unpack(bytes: Uint8Array, at: number, quants: Uint8Array): void {
    for (const { offset, first, run, digits } of runs) {
      for (let i = 0; i < run; i++) {
        for (let digit = 0, rest = bytes[at + offset + i]; digit < digits; digit++) {
          rest = 3 * (rest & 255);
          quants[first + digit * run + i] = rest >> 8;
        }
      }
    }
  },
  pack(quants: Uint8Array, bytes: Uint8Array, at: number): void {
    for (const { offset, first, run, digits } of runs) {
      const denominator = 3 ** digits;
      for (let i = 0; i < run; i++) {
        let numerator = 0;
        for (let digit = 0; digit < digits; digit++) numerator = 3 * numerator + quants[first + digit * run + i];
        bytes[at + offset + i] = Math.ceil((256 * numerator) / denominator);
      }
    }
  },
});

export const q2_0 = ternary(64, 0, bitPlanes(64, { offset: 2, bits: 2, run: 1 }));
export const tq1_0 = ternary(256, 52, TRIT_RUNS);
export const tq2_0 = ternary(256, 64, bitPlanes(256, { offset: 0, bits: 2, run: 32 }));

function readI8(bytes: Uint8Array, at: number): number {
  return (bytes[at] << 24) >> 24;
}

function sumI8(bytes: Uint8Array, at: number, count: number): number {
  let sum = 0;
  for (let i = 0; i < count; i++) sum += readI8(bytes, at + i);
  return sum;
}

function decode32(scale: number, bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
  for (let i = 0; i < 32; i++) values[first + i] = readI8(bytes, at + i) * scale;
}

/** Writes 32 int8 quants, and returns their scale. */
function encode32(values: Float32Array, first: number, bytes: Uint8Array, at: number): number {
  const scale = Math.fround(absMax(values, first, 32) / 127);
  const inverse = reciprocal(scale);
  for (let i = 0; i < 32; i++) bytes[at + i] = roundHalfAway(Math.fround(values[first + i] * inverse));
  return scale;
}

/** An f16 scale, then 32 int8 quants. */
export const q8_0: BlockFormat = {
  method: { kind: "int8", storesSum: false },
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
  method: { kind: "int8", storesSum: true },
  wideFields: fields(0, 2, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    decode32(readScale(bytes, at), bytes, at + 4, values, first);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const scale = encode32(values, first, bytes, at + 4);
    const sum = Math.fround(sumI8(bytes, at + 4, 32) * scale);
    return writeScale(scale, bytes, at) && writeScale(sum, bytes, at + 2);
  },
};

const f32Scale = new Float32Array(1);
const f32ScaleBits = new Int32Array(f32Scale.buffer);

/** An f32 this large has no fraction, so adding it rounds halves to even. */
const ROUNDING_MAGIC = 3 * 2 ** 22;

/** An f32 scale, 256 int8 quants, then the sum of each 16 as an i16. */
export const q8_k: BlockFormat = {
  method: { kind: "q8_k" },
  wideFields: [...fields(0, 4), ...fields(260, 2, 16)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    f32ScaleBits[0] = readI32(bytes, at);
    for (let i = 0; i < 256; i += 32) decode32(f32Scale[0], bytes, at + 4 + i, values, first + i);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const inverse = reciprocal(values[argAbsMax(values, first, 256)] / -127);
    for (let i = 0; i < 256; i++) {
      bytes[at + 4 + i] = Math.fround(Math.fround(values[first + i] * inverse) + ROUNDING_MAGIC) - ROUNDING_MAGIC;
    }
    for (let i = 0; i < 16; i++) writeU16(sumI8(bytes, at + 4 + 16 * i, 16), bytes, at + 260 + 2 * i);
    f32Scale[0] = reciprocal(inverse);
    writeU16(f32ScaleBits[0], bytes, at);
    writeU16(f32ScaleBits[0] >> 16, bytes, at + 2);
    return Number.isFinite(Math.fround(127 * f32Scale[0]));
  },
};
