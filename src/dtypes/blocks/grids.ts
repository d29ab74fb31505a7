/** Blocks of 256 values in 32 octets. An octet is one or two entries of a grid, times a scale that neighbours share. */
import { fromF16Bits } from "../half.js";
import { iq1sGrid, iq2sGrid, iq2xsGrid, iq2xxsGrid, iq3sGrid, iq3xxsGrid, withParity } from "./codebooks.js";
import { type BlockFormat, fields, readI32, readScale, readU16 } from "./format.js";

/** Item `index` of the list of `bits`-bit numbers that starts at byte `at`. */
function item(bytes: Uint8Array, at: number, bits: 1 | 2 | 4, index: number): number {
  const bit = index * bits;
  return (bytes[at + (bit >> 3)] >> (bit & 7)) & ((1 << bits) - 1);
}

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
};

/** Writes an entry of the ternary grid, moved up by an eighth, or down if `down` is 1. */
function putTernary(entry: number, down: number, scale: number, values: Float32Array, first: number): void {
  const grid = iq1sGrid();
  const nudge = (1 - 2 * down) / 8;
  for (let i = 0; i < 8; i++) values[first + i] = (grid[8 * entry + i] + nudge) * scale;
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
};
