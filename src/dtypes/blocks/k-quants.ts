/** Blocks in which each group of values has a scale and an offset, found by search. */

import { IQ4_LEVELS } from "./codebooks.js";
import {
  type BlockFormat,
  blockCodes,
  fields,
  type Packing,
  peakIndex,
  peakMagnitude,
  planes,
  readScale,
  writeScale,
} from "./format.js";
import { fitByMagnitude, nearest } from "./magnitude-fit.js";
import { EQUAL_WEIGHTS, GroupSearch, multipleBelow, wholeLevels } from "./search.js";

/** 256 values of `scale * code - offset`. A group's scale and offset are multiples of the block's two f16 units. */
interface OffsetGroups {
  readonly groupLength: number;
  readonly topCode: number;
  readonly codes: Packing;
  readonly unitsAt: number;
  /** Every group's scale, then every group's offset. */
  readonly multiples: Packing;
  readonly topMultiple: number;
  /** See `GroupSearch.fitScaleAndOffset`. */
  readonly overhangs: Float64Array;
}

const groupMultiples = new Uint8Array(32);
const wanted = new Float32Array(32);

function offsetGroups(format: OffsetGroups): BlockFormat {
  const { groupLength, topCode, codes, unitsAt, multiples, topMultiple, overhangs } = format;
  const groups = 256 / groupLength;
  const search = new GroupSearch(wholeLevels(0, topCode), groupLength);

  /** Rounds the loaded group's scale and offset, each up or down, as gives the least error. */
  function chooseMultiples(group: number, scaleUnit: number, offsetUnit: number): void {
    const lowScale = multipleBelow(wanted[group], scaleUnit, 0, topMultiple);
    const lowOffset = multipleBelow(wanted[groups + group], offsetUnit, 0, topMultiple);
    let leastError = Number.POSITIVE_INFINITY;
    for (let scale = lowScale; scale <= lowScale + 1; scale++) {
      for (let offset = lowOffset; offset <= lowOffset + 1; offset++) {
        const error = search.errorAt(scale * scaleUnit, offset * offsetUnit);
        if (error >= leastError) continue;
        leastError = error;
        groupMultiples[group] = scale;
        groupMultiples[groups + group] = offset;
      }
    }
  }

  return {
    wideFields: fields(unitsAt, 2, 2),

    decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
      const scaleUnit = readScale(bytes, at + unitsAt);
      const offsetUnit = readScale(bytes, at + unitsAt + 2);
      multiples.unpack(bytes, at, groupMultiples);
      codes.unpack(bytes, at, blockCodes);
      for (let group = 0, i = 0; group < groups; group++) {
        const scale = scaleUnit * groupMultiples[group];
        const offset = offsetUnit * groupMultiples[groups + group];
        for (const end = i + groupLength; i < end; i++) values[first + i] = scale * blockCodes[i] - offset;
      }
    },

    encode(
      values: Float32Array,
      first: number,
      bytes: Uint8Array,
      at: number,
      weights: Float32Array = EQUAL_WEIGHTS,
    ): boolean {
      for (let group = 0, start = 0; group < groups; group++, start += groupLength) {
        search.load(values, first + start, weights, start);
        search.fitScaleAndOffset(overhangs);
        wanted[group] = search.scale;
        wanted[groups + group] = search.offset;
      }
      if (!writeScale(peakMagnitude(wanted, 0, groups) / topMultiple, bytes, at + unitsAt)) return false;
      if (!writeScale(peakMagnitude(wanted, groups, groups) / topMultiple, bytes, at + unitsAt + 2)) return false;
      const scaleUnit = readScale(bytes, at + unitsAt);
      const offsetUnit = readScale(bytes, at + unitsAt + 2);

      for (let group = 0, start = 0; group < groups; group++, start += groupLength) {
        search.load(values, first + start, weights, start);
        chooseMultiples(group, scaleUnit, offsetUnit);
        const scale = scaleUnit * groupMultiples[group];
        search.writeCodes(scale, offsetUnit * groupMultiples[groups + group], blockCodes, start);
      }
      multiples.pack(groupMultiples, bytes, at);
      codes.pack(blockCodes, bytes, at);
      return true;
    },
  };
}

export const q2_k = offsetGroups({
  groupLength: 16,
  topCode: 3,
  codes: planes(256, { offset: 16, bits: 2, run: 32 }),
  unitsAt: 80,
  multiples: planes(32, { offset: 0, bits: 4, run: 16 }),
  topMultiple: 15,
  overhangs: Float64Array.of(0, 0, 0.4, 0, 0, 0.4, 0.4, 0.4),
});

/**
 * Eight scales and eight offsets of 6 bits, in bytes 4 to 15. The first four of each have a byte apiece. The others
 * keep their low nibbles in the last four bytes, and their top bits above the first four.
 */
const sixBitMultiples: Packing = {
  unpack(bytes: Uint8Array, at: number, codes: Uint8Array): void {
    for (let i = 0; i < 4; i++) {
      const scale = bytes[at + 4 + i];
      const offset = bytes[at + 8 + i];
      const nibbles = bytes[at + 12 + i];
      codes[i] = scale & 63;
      codes[4 + i] = (nibbles & 15) | ((scale >> 6) << 4);
      codes[8 + i] = offset & 63;
      codes[12 + i] = (nibbles >> 4) | ((offset >> 6) << 4);
    }
  },
  pack(codes: Uint8Array, bytes: Uint8Array, at: number): void {
    for (let i = 0; i < 4; i++) {
      bytes[at + 4 + i] = codes[i] | ((codes[4 + i] >> 4) << 6);
      bytes[at + 8 + i] = codes[8 + i] | ((codes[12 + i] >> 4) << 6);
      bytes[at + 12 + i] = (codes[4 + i] & 15) | ((codes[12 + i] & 15) << 4);
    }
  },
};

const EIGHT_GROUPS = {
  groupLength: 32,
  unitsAt: 0,
  multiples: sixBitMultiples,
  topMultiple: 63,
  overhangs: Float64Array.of(0, 0, 0.4, 0.4, 0.4, -0.3, -0.3, 0.4, -0.4, -0.4),
};

export const q4_k = offsetGroups({
  ...EIGHT_GROUPS,
  topCode: 15,
  codes: planes(256, { offset: 16, bits: 4, run: 32 }),
});

export const q5_k = offsetGroups({
  ...EIGHT_GROUPS,
  topCode: 31,
  codes: planes(256, { offset: 48, bits: 4, run: 32 }, { offset: 16, bits: 1, run: 32 }),
});

/** Blocks in which each group of values has a scale of either sign, found by search, and no offset. */

/** 256 values of `unit * (scale code - zeroScale) * level`, where the unit is an f16. */
interface SignedGroups {
  readonly wideFields: BlockFormat["wideFields"];
  readonly groupLength: number;
  readonly levels: Int8Array;
  readonly codes: Packing;
  readonly unitAt: number;
  readonly scales: Packing;
  readonly zeroScale: number;
  /** See `GroupSearch.fitScale`. */
  readonly landings: Float64Array;
}

const scaleCodes = new Uint8Array(16);
const wantedScales = new Float32Array(16);

function signedGroups(format: SignedGroups): BlockFormat {
  const { wideFields, groupLength, levels, codes, unitAt, scales, zeroScale, landings } = format;
  const groups = 256 / groupLength;
  const search = new GroupSearch(levels, groupLength);
  return {
    wideFields,

    decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
      const unit = readScale(bytes, at + unitAt);
      scales.unpack(bytes, at, scaleCodes);
      codes.unpack(bytes, at, blockCodes);
      for (let group = 0, i = 0; group < groups; group++) {
        const scale = unit * (scaleCodes[group] - zeroScale);
        for (const end = i + groupLength; i < end; i++) values[first + i] = scale * levels[blockCodes[i]];
      }
    },

    encode(
      values: Float32Array,
      first: number,
      bytes: Uint8Array,
      at: number,
      weights: Float32Array = EQUAL_WEIGHTS,
    ): boolean {
      for (let group = 0, start = 0; group < groups; group++, start += groupLength) {
        search.load(values, first + start, weights, start);
        search.fitScale(landings);
        wantedScales[group] = search.scale;
      }
      // The unit's sign puts the largest scale on the code that has no positive twin.
      if (!writeScale(wantedScales[peakIndex(wantedScales, 0, groups)] / -zeroScale, bytes, at + unitAt)) return false;
      const unit = readScale(bytes, at + unitAt);

      for (let group = 0, start = 0; group < groups; group++, start += groupLength) {
        search.load(values, first + start, weights, start);
        let multiple = multipleBelow(wantedScales[group], unit, -zeroScale, zeroScale - 1);
        if (search.errorAt(unit * (multiple + 1), 0) < search.errorAt(unit * multiple, 0)) multiple++;
        scaleCodes[group] = multiple + zeroScale;
        search.writeCodes(unit * multiple, 0, blockCodes, start);
      }
      scales.pack(scaleCodes, bytes, at);
      codes.pack(blockCodes, bytes, at);
      return true;
    },
  };
}

export const q3_k = signedGroups({
  wideFields: fields(108, 2),
  groupLength: 16,
  levels: wholeLevels(-4, 3),
  codes: planes(256, { offset: 32, bits: 2, run: 32 }, { offset: 0, bits: 1, run: 32 }),
  unitAt: 108,
  scales: planes(16, { offset: 96, bits: 4, run: 8 }, { offset: 104, bits: 2, run: 4 }),
  zeroScale: 32,
  landings: Float64Array.of(-4, -4.4, -3.6, 3.2),
});

/** q6_k's scales are in two's complement, which is a code less 128 with its top bit flipped. */
const signedByteScales: Packing = {
  unpack(bytes: Uint8Array, at: number, codes: Uint8Array): void {
    for (let i = 0; i < 16; i++) codes[i] = bytes[at + 192 + i] ^ 128;
  },
  pack(codes: Uint8Array, bytes: Uint8Array, at: number): void {
    for (let i = 0; i < 16; i++) bytes[at + 192 + i] = codes[i] ^ 128;
  },
};

const q6Codes = planes(256, { offset: 0, bits: 4, run: 64 }, { offset: 128, bits: 2, run: 32 });

const weightedQ6 = signedGroups({
  wideFields: fields(208, 2),
  groupLength: 16,
  levels: wholeLevels(-32, 31),
  codes: q6Codes,
  unitAt: 208,
  scales: signedByteScales,
  zeroScale: 128,
  landings: Float64Array.of(-32, -31, -30, -29, -28),
});

export const q6_k: BlockFormat = {
  ...weightedQ6,
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean {
    if (weights) return weightedQ6.encode(values, first, bytes, at, weights);
    for (let group = 0; group < 16; group++) wantedScales[group] = fitByMagnitude(values, first + 16 * group);
    const inverse = Math.fround(-128 / wantedScales[peakIndex(wantedScales, 0, 16)]);
    if (!writeScale(Math.fround(1 / inverse), bytes, at + 208)) return false;
    const unit = readScale(bytes, at + 208);
    for (let group = 0, i = 0; group < 16; group++) {
      const multiple = unit === 0 ? 0 : nearest(inverse * wantedScales[group], -128, 127);
      const scale = Math.fround(unit * multiple);
      scaleCodes[group] = multiple + 128;
      for (const end = i + 16; i < end; i++)
        blockCodes[i] = 32 + (scale && nearest(values[first + i] / scale, -32, 31));
    }
    signedByteScales.pack(scaleCodes, bytes, at);
    q6Codes.pack(blockCodes, bytes, at);
    return true;
  },
};

/** The IQ4 levels are not symmetric, so either end may suit the peak. */
const IQ4_LANDINGS = Float64Array.of(-127, -137, -117, -104, 113, 123, 103);

export const iq4_xs = signedGroups({
  wideFields: fields(0, 2, 2),
  groupLength: 32,
  levels: IQ4_LEVELS,
  codes: planes(256, { offset: 8, bits: 4, run: 16 }),
  unitAt: 0,
  scales: planes(8, { offset: 4, bits: 4, run: 1 }, { offset: 2, bits: 2, run: 1 }),
  zeroScale: 32,
  landings: IQ4_LANDINGS,
});

const iq4Codes = planes(32, { offset: 2, bits: 4, run: 16 });
const iq4Search = new GroupSearch(IQ4_LEVELS, 32);

/** One group, whose scale is an f16. */
export const iq4_nl: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    iq4Codes.unpack(bytes, at, blockCodes);
    for (let i = 0; i < 32; i++) values[first + i] = scale * IQ4_LEVELS[blockCodes[i]];
  },
  encode(
    values: Float32Array,
    first: number,
    bytes: Uint8Array,
    at: number,
    weights: Float32Array = EQUAL_WEIGHTS,
  ): boolean {
    iq4Search.load(values, first, weights, 0);
    iq4Search.fitScale(IQ4_LANDINGS);
    if (!writeScale(iq4Search.scale, bytes, at)) return false;
    iq4Search.writeCodes(readScale(bytes, at), 0, blockCodes, 0);
    iq4Codes.pack(blockCodes, bytes, at);
    return true;
  },
};
