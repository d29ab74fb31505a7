/** Blocks of 256 values in 32 octets. An octet is one or two entries of a grid, times a scale that neighbours share. */

import { fromF16Bits, isFiniteF16, toF16Bits } from "../half.js";
import { iq1sGrid, iq2sGrid, iq2xsGrid, iq2xxsGrid, iq3sGrid, iq3xxsGrid, withParity } from "./codebooks.js";
import {
  type BlockFormat,
  fields,
  item,
  readI32,
  readScale,
  readU16,
  setItem,
  writeScale,
  writeU16,
} from "./format.js";
import { GridSearch, gridEncoder, nudge, nudgedRounding, signedRounding } from "./grid-search.js";

/** Writes a grid entry of `width` magnitudes. Bit i of `signs` negates value i. */
function putSigned(
  grid: Int8Array,
  width: 4 | 8,
  entry: number,
  signs: number,
  scale: number,
  values: Float32Array,
  first: number,
): void {
  for (let i = 0; i < width; i++) values[first + i] = grid[entry * width + i] * (1 - 2 * ((signs >> i) & 1)) * scale;
}

/** The two xxs types give four octets one word: four times 7 sign bits, then a 4-bit scale. */
function signsInWord(word: number, octet: number): number {
  return withParity((word >> (7 * (octet & 3))) & 127);
}

function writeWord(signs: Uint8Array, group: number, scaleCode: number, bytes: Uint8Array, at: number): void {
  let word = scaleCode << 28;
  for (let i = 0; i < 4; i++) word |= (signs[4 * group + i] & 127) << (7 * i);
  writeU16(word, bytes, at);
  writeU16(word >> 16, bytes, at + 2);
}

/** Each four octets have four bytes of entries, then their word. */
export const iq2_xxs: BlockFormat = {
  wideFields: [...fields(0, 2), ...fields(6, 4, 8, 8)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const unit = readScale(bytes, at) / 8;
    for (let octet = 0; octet < 32; octet++) {
      const group = at + 2 + 8 * (octet >> 2);
      const word = readI32(bytes, group + 4);
      const scale = unit * (2 * (word >>> 28) + 1);
      putSigned(
        iq2xxsGrid(),
        8,
        bytes[group + (octet & 3)],
        signsInWord(word, octet),
        scale,
        values,
        first + 8 * octet,
      );
    }
  },
  encode: gridEncoder(
    () => new GridSearch(signedRounding(iq2xxsGrid(), 8, true), 32, 15),
    ({ codes, scaleCodes, unit }, bytes, at) => {
      for (let octet = 0; octet < 32; octet++) bytes[at + 2 + 8 * (octet >> 2) + (octet & 3)] = codes.entries[octet];
      for (let group = 0; group < 8; group++)
        writeWord(codes.signs, group, scaleCodes[group], bytes, at + 6 + 8 * group);
      return writeScale(8 * unit, bytes, at);
    },
  ),
};

/** Each octet has 9 bits of entry and 7 of signs. A nibble of scale for each pair follows. */
export const iq2_xs: BlockFormat = {
  wideFields: fields(0, 2, 33),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const unit = readScale(bytes, at) / 8;
    for (let octet = 0; octet < 32; octet++) {
      const code = readU16(bytes, at + 2 + 2 * octet);
      const scale = unit * (2 * item(bytes, at + 66, 4, octet >> 1) + 1);
      putSigned(iq2xsGrid(), 8, code & 511, withParity(code >> 9), scale, values, first + 8 * octet);
    }
  },
  encode: gridEncoder(
    () => new GridSearch(signedRounding(iq2xsGrid(), 8, true), 16, 15),
    ({ codes, scaleCodes, unit }, bytes, at) => {
      for (let octet = 0; octet < 32; octet++)
        writeU16(codes.entries[octet] | (codes.signs[octet] << 9), bytes, at + 2 + 2 * octet);
      for (let group = 0; group < 16; group++) setItem(bytes, at + 66, 4, group, scaleCodes[group]);
      return writeScale(8 * unit, bytes, at);
    },
  ),
};

/** The entries' low bytes, the signs, the entries' top two bits, then a nibble of scale for each pair of octets. */
export const iq2_s: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const unit = readScale(bytes, at) / 8;
    for (let octet = 0; octet < 32; octet++) {
      const entry = bytes[at + 2 + octet] | (item(bytes, at + 66, 2, octet) << 8);
      const scale = unit * (2 * item(bytes, at + 74, 4, octet >> 1) + 1);
      putSigned(iq2sGrid(), 8, entry, bytes[at + 34 + octet], scale, values, first + 8 * octet);
    }
  },
  encode: gridEncoder(
    () => new GridSearch(signedRounding(iq2sGrid(), 8, false), 16, 15),
    ({ codes, scaleCodes, unit }, bytes, at) => {
      for (let octet = 0; octet < 32; octet++) {
        bytes[at + 2 + octet] = codes.entries[octet];
        setItem(bytes, at + 66, 2, octet, codes.entries[octet] >> 8);
      }
      bytes.set(codes.signs, at + 34);
      for (let group = 0; group < 16; group++) setItem(bytes, at + 74, 4, group, scaleCodes[group]);
      return writeScale(8 * unit, bytes, at);
    },
  ),
};

/** A byte of entry for each four values, then the words. */
export const iq3_xxs: BlockFormat = {
  wideFields: [...fields(0, 2), ...fields(66, 4, 8)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const unit = readScale(bytes, at) / 4;
    for (let quad = 0; quad < 64; quad++) {
      const word = readI32(bytes, at + 66 + 4 * (quad >> 3));
      const signs = signsInWord(word, quad >> 1) >> (4 * (quad & 1));
      putSigned(iq3xxsGrid(), 4, bytes[at + 2 + quad], signs, unit * (2 * (word >>> 28) + 1), values, first + 4 * quad);
    }
  },
  encode: gridEncoder(
    () => new GridSearch(signedRounding(iq3xxsGrid(), 4, true), 32, 15),
    ({ codes, scaleCodes, unit }, bytes, at) => {
      bytes.set(codes.entries, at + 2);
      for (let group = 0; group < 8; group++)
        writeWord(codes.signs, group, scaleCodes[group], bytes, at + 66 + 4 * group);
      return writeScale(4 * unit, bytes, at);
    },
  ),
};

/** The entries' low bytes, their ninth bits, the signs, then a nibble of scale for each four octets. */
export const iq3_s: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const unit = readScale(bytes, at);
    for (let quad = 0; quad < 64; quad++) {
      const entry = bytes[at + 2 + quad] | (item(bytes, at + 66, 1, quad) << 8);
      const scale = unit * (2 * item(bytes, at + 106, 4, quad >> 3) + 1);
      putSigned(iq3sGrid(), 4, entry, item(bytes, at + 74, 4, quad), scale, values, first + 4 * quad);
    }
  },
  encode: gridEncoder(
    () => new GridSearch(signedRounding(iq3sGrid(), 4, false), 32, 15),
    ({ codes, scaleCodes, unit }, bytes, at) => {
      bytes.set(codes.entries, at + 2);
      for (let quad = 0; quad < 64; quad++) setItem(bytes, at + 66, 1, quad, codes.entries[quad] >> 8);
      bytes.set(codes.signs, at + 74);
      for (let group = 0; group < 8; group++) setItem(bytes, at + 106, 4, group, scaleCodes[group]);
      return writeScale(unit, bytes, at);
    },
  ),
};

/** Blocks of 256 values in 32 octets. An octet is a nudged entry of the ternary grid, times a shared scale. */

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
