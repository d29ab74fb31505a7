/** Blocks in which each group of values has a scale and an offset, found by search. */
import { type BlockFormat, fields, peakMagnitude, readScale, writeScale } from "./format.js";
import { blockCodes, type Packing, planes } from "./packing.js";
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
