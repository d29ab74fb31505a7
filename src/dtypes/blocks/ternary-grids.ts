/** Blocks of 256 values in 32 octets. An octet is a nudged entry of the ternary grid, times a shared scale. */
import { fromF16Bits, isFiniteF16, toF16Bits } from "../half.js";
import { iq1sGrid } from "./codebooks.js";
import { type BlockFormat, fields, readScale, readU16, writeScale, writeU16 } from "./format.js";
import { nudge, nudgedRounding } from "./grid-rounding.js";
import { GridSearch, gridEncoder } from "./grid-search.js";
import { item, setItem } from "./packing.js";

/** Writes an entry of the ternary grid, with its nudge. */
function putTernary(entry: number, down: number, scale: number, values: Float32Array, first: number): void {
  const grid = iq1sGrid();
  const shift = nudge(down);
  for (let i = 0; i < 8; i++) values[first + i] = (grid[8 * entry + i] + shift) * scale;
}

/** Item `index` of the four 3-bit numbers at the bottom of a 16-bit word. */
function triple(word: number, index: number): number {
  return (word >> (3 * (index & 3))) & 7;
}

/** The entries' low bytes, then 16 bits for each four octets: the entries' top bits, a scale, and the nudge. */
export const iq1_s: BlockFormat = {
  wideFields: [...fields(0, 2), ...fields(34, 2, 8)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const unit = readScale(bytes, at);
    for (let octet = 0; octet < 32; octet++) {
      const word = readU16(bytes, at + 34 + 2 * (octet >> 2));
      const entry = bytes[at + 2 + octet] | (triple(word, octet) << 8);
      putTernary(entry, word >> 15, unit * (2 * ((word >> 12) & 7) + 1), values, first + 8 * octet);
    }
  },
  encode: gridEncoder(
    () => new GridSearch(nudgedRounding(iq1sGrid(), 32), 32, 7),
    ({ codes, scaleCodes, unit }, bytes, at) => {
      for (let group = 0; group < 8; group++) {
        let word = (codes.signs[4 * group] << 15) | (scaleCodes[group] << 12);
        for (let i = 0, octet = 4 * group; i < 4; i++, octet++) {
          bytes[at + 2 + octet] = codes.entries[octet];
          word |= (codes.entries[octet] >> 8) << (3 * i);
        }
        writeU16(word, bytes, at + 34 + 2 * group);
      }
      return writeScale(unit, bytes, at);
    },
  ),
};

/**
 * The entries' low bytes, then a nibble an octet for the top bits and the nudge, then four 16-bit words. Each has the
 * scales of four pairs of octets, under a quarter of the block's f16 scale.
 */
export const iq1_m: BlockFormat = {
  wideFields: fields(48, 2, 4),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    let unitBits = 0;
    for (let i = 0; i < 4; i++) unitBits |= (bytes[at + 49 + 2 * i] >> 4) << (4 * i);
    const unit = fromF16Bits(unitBits);
    for (let octet = 0; octet < 32; octet++) {
      const top = item(bytes, at + 32, 4, octet);
      const scale = unit * (2 * triple(readU16(bytes, at + 48 + 2 * (octet >> 3)), octet >> 1) + 1);
      putTernary(bytes[at + octet] | ((top & 7) << 8), top >> 3, scale, values, first + 8 * octet);
    }
  },
  encode: gridEncoder(
    () => new GridSearch(nudgedRounding(iq1sGrid(), 8), 16, 7),
    ({ codes, scaleCodes, unit }, bytes, at) => {
      for (let octet = 0; octet < 32; octet++) {
        bytes[at + octet] = codes.entries[octet];
        setItem(bytes, at + 32, 4, octet, (codes.entries[octet] >> 8) | (codes.signs[octet] << 3));
      }
      const unitBits = toF16Bits(unit);
      for (let quarter = 0; quarter < 4; quarter++) {
        let word = (unitBits >> (4 * quarter)) << 12;
        for (let i = 0; i < 4; i++) word |= scaleCodes[4 * quarter + i] << (3 * i);
        writeU16(word, bytes, at + 48 + 2 * quarter);
      }
      return isFiniteF16(unitBits);
    },
  ),
};
