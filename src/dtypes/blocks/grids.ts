/** Blocks of 256 values in 32 octets. An octet is one or two entries of a grid, times a scale that neighbours share. */
import { iq2sGrid, iq2xsGrid, iq2xxsGrid, iq3sGrid, iq3xxsGrid, withParity } from "./codebooks.js";
import { type BlockFormat, fields, readI32, readScale, readU16, writeScale, writeU16 } from "./format.js";
import { signedRounding } from "./grid-rounding.js";
import { GridSearch, gridEncoder } from "./grid-search.js";
import { item, setItem } from "./packing.js";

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
