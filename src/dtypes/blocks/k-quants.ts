// K-quants: super-blocks of 256 values, in sub-blocks of 16 or 32. A sub-block's scale is a small integer times the f16
// super-block scale `d`, and its min, if the type has mins, is likewise a multiple of `dmin`. The IQ4 types, which
// have non-linear levels but no grid, are here too.
//
// Encoding takes two passes. The first fits each sub-block with a `GroupSearch`, and the largest fit sets `d`. The
// second rounds each fit up or down to an integer, whichever gives less error, and then rounds the values.
// kernels/encode/search.ts takes the same steps in SIMD, so a change here needs its like there.
import { IQ4_LEVELS } from "./codebooks.js";
import {
  absMax,
  argAbsMax,
  type BlockFormat,
  bitPlanes,
  fields,
  quantBuffer,
  readScale,
  writeScale,
} from "./format.js";
import type { AffineLayout, BitLayout, SymmetricLayout } from "./methods.js";
import { floorScale, GroupSearch, integerLevels, UNIFORM_WEIGHTS } from "./search.js";

/** One block's sub-block scales and then its mins: as fitted, and as stored. */
const fitted = new Float32Array(32);
const subScales = new Uint8Array(32);

function affineKQuant(layout: AffineLayout): BlockFormat {
  const { subBlockLength, maxQuant, quants, dAt, scales, maxScale, clipMargins } = layout;
  const subBlocks = 256 / subBlockLength;
  const search = new GroupSearch(integerLevels(0, maxQuant), subBlockLength);

  /** Tries the four roundings of the loaded sub-block's scale and min, and keeps the best. */
  function quantizeScaleAndMin(sub: number, d: number, dmin: number): void {
    const lowScale = floorScale(fitted[sub], d, 0, maxScale);
    const lowMin = floorScale(fitted[subBlocks + sub], dmin, 0, maxScale);
    let bestError = Number.POSITIVE_INFINITY;
    for (let scale = lowScale; scale <= lowScale + 1; scale++) {
      for (let min = lowMin; min <= lowMin + 1; min++) {
        const error = search.errorAt(scale * d, min * dmin);
        if (error >= bestError) continue;
        bestError = error;
        subScales[sub] = scale;
        subScales[subBlocks + sub] = min;
      }
    }
  }

  return {
    method: { kind: "affineKQuant", ...layout },
    wideFields: fields(dAt, 2, 2),

    decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
      const d = readScale(bytes, at + dAt);
      const dmin = readScale(bytes, at + dAt + 2);
      scales.unpack(bytes, at, subScales);
      quants.unpack(bytes, at, quantBuffer);
      for (let sub = 0, i = 0; sub < subBlocks; sub++) {
        const scale = d * subScales[sub];
        const min = dmin * subScales[subBlocks + sub];
        for (const end = i + subBlockLength; i < end; i++) values[first + i] = scale * quantBuffer[i] - min;
      }
    },

    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights = UNIFORM_WEIGHTS): boolean {
      for (let sub = 0, start = 0; sub < subBlocks; sub++, start += subBlockLength) {
        search.load(values, first + start, weights, start);
        search.fitScaleAndMin(clipMargins);
        fitted[sub] = search.scale;
        fitted[subBlocks + sub] = search.min;
      }
      if (!writeScale(absMax(fitted, 0, subBlocks) / maxScale, bytes, at + dAt)) return false;
      if (!writeScale(absMax(fitted, subBlocks, subBlocks) / maxScale, bytes, at + dAt + 2)) return false;
      const d = readScale(bytes, at + dAt);
      const dmin = readScale(bytes, at + dAt + 2);

      for (let sub = 0, start = 0; sub < subBlocks; sub++, start += subBlockLength) {
        search.load(values, first + start, weights, start);
        quantizeScaleAndMin(sub, d, dmin);
        search.writeQuants(d * subScales[sub], dmin * subScales[subBlocks + sub], quantBuffer, start);
      }
      scales.pack(subScales, bytes, at);
      quants.pack(quantBuffer, bytes, at);
      return true;
    },
  };
}

export const q2_k = affineKQuant({
  subBlockLength: 16,
  maxQuant: 3,
  quants: bitPlanes(256, { offset: 16, bits: 2, run: 32 }),
  dAt: 80,
  scales: bitPlanes(32, { offset: 0, bits: 4, run: 16 }),
  maxScale: 15,
  clipMargins: Float64Array.of(0, 0, 0.4, 0, 0, 0.4, 0.4, 0.4),
});

/**
 * Eight scales and eight mins of 6 bits, in bytes 4 to 15. Sub-blocks 0 to 3 have a byte for each. Sub-blocks 4 to 7
 * keep their low nibbles in the last four bytes, and their top two bits in the spare bits of the first eight.
 */
const sixBitScales: BitLayout = {
  unpack(bytes: Uint8Array, at: number, scales: Uint8Array): void {
    for (let i = 0; i < 4; i++) {
      const scale = bytes[at + 4 + i];
      const min = bytes[at + 8 + i];
      const nibbles = bytes[at + 12 + i];
      scales[i] = scale & 63;
      scales[4 + i] = (nibbles & 15) | ((scale >> 6) << 4);
      scales[8 + i] = min & 63;
      scales[12 + i] = (nibbles >> 4) | ((min >> 6) << 4);
    }
  },
  pack(scales: Uint8Array, bytes: Uint8Array, at: number): void {
    for (let i = 0; i < 4; i++) {
      bytes[at + 4 + i] = scales[i] | ((scales[4 + i] >> 4) << 6);
      bytes[at + 8 + i] = scales[8 + i] | ((scales[12 + i] >> 4) << 6);
      bytes[at + 12 + i] = (scales[4 + i] & 15) | ((scales[12 + i] & 15) << 4);
    }
  },
};

function eightSubBlocks(maxQuant: number, quants: BitLayout): BlockFormat {
  const clipMargins = Float64Array.of(0, 0, 0.4, 0.4, 0.4, -0.3, -0.3, 0.4, -0.4, -0.4);
  return affineKQuant({
    subBlockLength: 32,
    maxQuant,
    quants,
    dAt: 0,
    scales: sixBitScales,
    maxScale: 63,
    clipMargins,
  });
}

export const q4_k = eightSubBlocks(15, bitPlanes(256, { offset: 16, bits: 4, run: 32 }));
export const q5_k = eightSubBlocks(
  31,
  bitPlanes(256, { offset: 48, bits: 4, run: 32 }, { offset: 16, bits: 1, run: 32 }),
);

function symmetricKQuant({ wideFields, ...layout }: SymmetricLayout & Pick<BlockFormat, "wideFields">): BlockFormat {
  const { subBlockLength, levels, quants, dAt, scales, scaleBias, peakLevels, weighsOutliers } = layout;
  const subBlocks = 256 / subBlockLength;
  const search = new GroupSearch(levels, subBlockLength);
  return {
    method: { kind: "symmetricKQuant", ...layout },
    wideFields,

    decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
      const d = readScale(bytes, at + dAt);
      scales.unpack(bytes, at, subScales);
      quants.unpack(bytes, at, quantBuffer);
      for (let sub = 0, i = 0; sub < subBlocks; sub++) {
        const scale = d * (subScales[sub] - scaleBias);
        for (const end = i + subBlockLength; i < end; i++) values[first + i] = scale * levels[quantBuffer[i]];
      }
    },

    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean {
      weights ??= weighsOutliers ? outlierWeights(values, first) : UNIFORM_WEIGHTS;
      for (let sub = 0, start = 0; sub < subBlocks; sub++, start += subBlockLength) {
        search.load(values, first + start, weights, start);
        search.fitScale(peakLevels);
        fitted[sub] = search.scale;
      }
      // The sign of `d` maps the largest scale to the most negative integer, which has no positive counterpart.
      if (!writeScale(fitted[argAbsMax(fitted, 0, subBlocks)] / -scaleBias, bytes, at + dAt)) return false;
      const d = readScale(bytes, at + dAt);

      for (let sub = 0, start = 0; sub < subBlocks; sub++, start += subBlockLength) {
        search.load(values, first + start, weights, start);
        let scale = floorScale(fitted[sub], d, -scaleBias, scaleBias - 1);
        if (search.errorAt(d * (scale + 1), 0) < search.errorAt(d * scale, 0)) scale++;
        subScales[sub] = scale + scaleBias;
        search.writeQuants(d * scale, 0, quantBuffer, start);
      }
      scales.pack(subScales, bytes, at);
      quants.pack(quantBuffer, bytes, at);
      return true;
    },
  };
}

export const q3_k = symmetricKQuant({
  wideFields: fields(108, 2),
  subBlockLength: 16,
  levels: integerLevels(-4, 3),
  quants: bitPlanes(256, { offset: 32, bits: 2, run: 32 }, { offset: 0, bits: 1, run: 32 }),
  dAt: 108,
  scales: bitPlanes(16, { offset: 96, bits: 4, run: 8 }, { offset: 104, bits: 2, run: 4 }),
  scaleBias: 32,
  peakLevels: Float64Array.of(-4, -4.4, -3.6, 3.2),
});

/** q6_k's scales are int8. Flipping the top bit converts between two's complement and a bias of 128. */
const int8Scales: BitLayout = {
  unpack(bytes: Uint8Array, at: number, scales: Uint8Array): void {
    for (let i = 0; i < 16; i++) scales[i] = bytes[at + 192 + i] ^ 128;
  },
  pack(scales: Uint8Array, bytes: Uint8Array, at: number): void {
    for (let i = 0; i < 16; i++) bytes[at + 192 + i] = scales[i] ^ 128;
  },
};

const weightBuffer = new Float32Array(256);

/**
 * Weights each error by `1 + (x / rms)^4`, where the RMS is the block's. q6_k holds output layers, whose outliers tend
 * to meet the largest activations, so that their errors dominate the logits. Ordinary values stay nearly uniform, which
 * suits the other layers. A weaker weighting raises GPT-2's KL divergence, and a stronger one takes the RMS error past
 * ggml's.
 */
function outlierWeights(values: Float32Array, first: number): Float32Array {
  let sumXX = 0;
  for (let i = first; i < first + 256; i++) sumXX += values[i] * values[i];
  if (sumXX === 0) return UNIFORM_WEIGHTS;
  const inverseMeanSquare = 256 / sumXX;
  for (let i = 0; i < 256; i++) {
    const square = values[first + i] * values[first + i] * inverseMeanSquare;
    weightBuffer[i] = 1 + square * square;
  }
  return weightBuffer;
}

export const q6_k = symmetricKQuant({
  wideFields: fields(208, 2),
  subBlockLength: 16,
  levels: integerLevels(-32, 31),
  quants: bitPlanes(256, { offset: 0, bits: 4, run: 64 }, { offset: 128, bits: 2, run: 32 }),
  dAt: 208,
  scales: int8Scales,
  scaleBias: 128,
  peakLevels: Float64Array.of(-32, -31, -30, -29, -28),
  weighsOutliers: true,
});

/** The IQ4 levels are asymmetric, so the peak is tried at both ends. */
const IQ4_PEAK_LEVELS = Float64Array.of(-127, -137, -117, -104, 113, 123, 103);

export const iq4_xs = symmetricKQuant({
  wideFields: fields(0, 2, 2),
  subBlockLength: 32,
  levels: IQ4_LEVELS,
  quants: bitPlanes(256, { offset: 8, bits: 4, run: 16 }),
  dAt: 0,
  scales: bitPlanes(8, { offset: 4, bits: 4, run: 1 }, { offset: 2, bits: 2, run: 1 }),
  scaleBias: 32,
  peakLevels: IQ4_PEAK_LEVELS,
});

const iq4Quants = bitPlanes(32, { offset: 2, bits: 4, run: 16 });
const iq4Search = new GroupSearch(IQ4_LEVELS, 32);

/** A single sub-block of iq4_xs, with an f16 scale. */
export const iq4_nl: BlockFormat = {
  method: { kind: "scaleSearch", levels: IQ4_LEVELS, peakLevels: IQ4_PEAK_LEVELS, quants: iq4Quants },
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    iq4Quants.unpack(bytes, at, quantBuffer);
    for (let i = 0; i < 32; i++) values[first + i] = scale * IQ4_LEVELS[quantBuffer[i]];
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights = UNIFORM_WEIGHTS): boolean {
    iq4Search.load(values, first, weights, 0);
    iq4Search.fitScale(IQ4_PEAK_LEVELS);
    if (!writeScale(iq4Search.scale, bytes, at)) return false;
    iq4Search.writeQuants(readScale(bytes, at), 0, quantBuffer, 0);
    iq4Quants.pack(quantBuffer, bytes, at);
    return true;
  },
};
