// The I-quants of 1 to 3 bits, which are vector quantisers. A super-block of 256 values is 32 vectors of 8. Each vector
// is one or two entries of the type's grid (its codebook), times a sub-block scale, which is an odd multiple of the
// super-block scale. IQ2 and IQ3 grids hold magnitudes, with the signs stored apart. The IQ1 grid is ternary, and is
// shifted by a delta. This file has the bit layouts; grid-search.ts chooses the entries and scales.
import { fromF16Bits } from "../half.js";
import { iq1sGrid, iq2sGrid, iq2xsGrid, iq2xxsGrid, iq3sGrid, iq3xxsGrid, withParity } from "./codebooks.js";
import { type BlockFormat, fields, readBits, readI32, readScale, readU16, writeBits, writeU16 } from "./format.js";
import { gridEncoding, iq1Delta } from "./grid-search.js";

/** Decodes a grid entry of `width` magnitudes. Bit i of `signs` negates value i. */
function decodeSigned(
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

/** The xxs types give each sub-block a 32-bit word: 7 sign bits for each of its four vectors, then a 4-bit scale. */
function signsInWord(word: number, vec: number): number {
  return withParity((word >> (7 * (vec & 3))) & 127);
}

function writeWord(signs: Uint8Array, sub: number, subScale: number, bytes: Uint8Array, at: number): void {
  let word = subScale << 28;
  for (let i = 0; i < 4; i++) word |= (signs[4 * sub + i] & 127) << (7 * i);
  writeU16(word, bytes, at);
  writeU16(word >> 16, bytes, at + 2);
}

/** Each sub-block has four bytes of entries, then its word. */
export const iq2_xxs: BlockFormat = {
  wideFields: [...fields(0, 2), ...fields(6, 4, 8, 8)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const baseScale = readScale(bytes, at) / 8;
    for (let vec = 0; vec < 32; vec++) {
      const subAt = at + 2 + 8 * (vec >> 2);
      const word = readI32(bytes, subAt + 4);
      const scale = baseScale * (2 * (word >>> 28) + 1);
      const entry = bytes[subAt + (vec & 3)];
      decodeSigned(iq2xxsGrid(), 8, entry, signsInWord(word, vec), scale, values, first + 8 * vec);
    }
  },
  ...gridEncoding({
    grid: iq2xxsGrid,
    width: 8,
    evenSigns: true,
    subBlockLength: 32,
    maxSubScale: 15,
    divisor: 8,
    pack({ entries, signs, subScales, dBits }, bytes, at): void {
      for (let vec = 0; vec < 32; vec++) bytes[at + 2 + 8 * (vec >> 2) + (vec & 3)] = entries[vec];
      for (let sub = 0; sub < 8; sub++) writeWord(signs, sub, subScales[sub], bytes, at + 6 + 8 * sub);
      writeU16(dBits, bytes, at);
    },
  }),
};

/** Each vector has a 9-bit entry and 7 sign bits. A 4-bit scale for each two vectors follows. */
export const iq2_xs: BlockFormat = {
  wideFields: fields(0, 2, 33),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const baseScale = readScale(bytes, at) / 8;
    for (let vec = 0; vec < 32; vec++) {
      const code = readU16(bytes, at + 2 + 2 * vec);
      const scale = baseScale * (2 * readBits(bytes, at + 66, 4, vec >> 1) + 1);
      decodeSigned(iq2xsGrid(), 8, code & 511, withParity(code >> 9), scale, values, first + 8 * vec);
    }
  },
  ...gridEncoding({
    grid: iq2xsGrid,
    width: 8,
    evenSigns: true,
    subBlockLength: 16,
    maxSubScale: 15,
    divisor: 8,
    pack({ entries, signs, subScales, dBits }, bytes, at): void {
      for (let vec = 0; vec < 32; vec++) writeU16(entries[vec] | (signs[vec] << 9), bytes, at + 2 + 2 * vec);
      for (let sub = 0; sub < 16; sub++) writeBits(bytes, at + 66, 4, sub, subScales[sub]);
      writeU16(dBits, bytes, at);
    },
  }),
};

/** The entries' low bytes, the signs, the entries' top two bits, then a 4-bit scale for each two vectors. */
export const iq2_s: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const baseScale = readScale(bytes, at) / 8;
    for (let vec = 0; vec < 32; vec++) {
      const entry = bytes[at + 2 + vec] | (readBits(bytes, at + 66, 2, vec) << 8);
      const scale = baseScale * (2 * readBits(bytes, at + 74, 4, vec >> 1) + 1);
      decodeSigned(iq2sGrid(), 8, entry, bytes[at + 34 + vec], scale, values, first + 8 * vec);
    }
  },
  ...gridEncoding({
    grid: iq2sGrid,
    width: 8,
    subBlockLength: 16,
    maxSubScale: 15,
    divisor: 8,
    pack({ entries, signs, subScales, dBits }, bytes, at): void {
      for (let vec = 0; vec < 32; vec++) {
        bytes[at + 2 + vec] = entries[vec];
        writeBits(bytes, at + 66, 2, vec, entries[vec] >> 8);
      }
      bytes.set(signs, at + 34);
      for (let sub = 0; sub < 16; sub++) writeBits(bytes, at + 74, 4, sub, subScales[sub]);
      writeU16(dBits, bytes, at);
    },
  }),
};

/** An 8-bit entry for each four values, then the sub-blocks' words. */
export const iq3_xxs: BlockFormat = {
  wideFields: [...fields(0, 2), ...fields(66, 4, 8)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const baseScale = readScale(bytes, at) / 4;
    for (let quad = 0; quad < 64; quad++) {
      const word = readI32(bytes, at + 66 + 4 * (quad >> 3));
      const signs = signsInWord(word, quad >> 1) >> (4 * (quad & 1));
      decodeSigned(
        iq3xxsGrid(),
        4,
        bytes[at + 2 + quad],
        signs,
        baseScale * (2 * (word >>> 28) + 1),
        values,
        first + 4 * quad,
      );
    }
  },
  ...gridEncoding({
    grid: iq3xxsGrid,
    width: 4,
    evenSigns: true,
    subBlockLength: 32,
    maxSubScale: 15,
    divisor: 4,
    pack({ entries, signs, subScales, dBits }, bytes, at): void {
      bytes.set(entries, at + 2);
      for (let sub = 0; sub < 8; sub++) writeWord(signs, sub, subScales[sub], bytes, at + 66 + 4 * sub);
      writeU16(dBits, bytes, at);
    },
  }),
};

/** The entries' low bytes, their ninth bits, the signs, then a 4-bit scale for each four vectors. */
export const iq3_s: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const baseScale = readScale(bytes, at);
    for (let quad = 0; quad < 64; quad++) {
      const entry = bytes[at + 2 + quad] | (readBits(bytes, at + 66, 1, quad) << 8);
      const scale = baseScale * (2 * readBits(bytes, at + 106, 4, quad >> 3) + 1);
      decodeSigned(iq3sGrid(), 4, entry, readBits(bytes, at + 74, 4, quad), scale, values, first + 4 * quad);
    }
  },
  ...gridEncoding({
    grid: iq3sGrid,
    width: 4,
    subBlockLength: 32,
    maxSubScale: 15,
    divisor: 1,
    pack({ entries, signs, subScales, dBits }, bytes, at): void {
      bytes.set(entries, at + 2);
      for (let quad = 0; quad < 64; quad++) writeBits(bytes, at + 66, 1, quad, entries[quad] >> 8);
      bytes.set(signs, at + 74);
      for (let sub = 0; sub < 8; sub++) writeBits(bytes, at + 106, 4, sub, subScales[sub]);
      writeU16(dBits, bytes, at);
    },
  }),
};

/** Decodes an entry of the ternary grid, plus its delta. */
function decodeTernary(entry: number, negative: number, scale: number, values: Float32Array, first: number): void {
  const grid = iq1sGrid();
  const delta = iq1Delta(negative);
  for (let i = 0; i < 8; i++) values[first + i] = (grid[8 * entry + i] + delta) * scale;
}

/** Element `index % 4` of the 3-bit integers at the bottom of a 16-bit word. */
function threeBits(word: number, index: number): number {
  return (word >> (3 * (index & 3))) & 7;
}

/** The entries' low bytes, then 16 bits for each four vectors: the entries' top bits, a scale, and the delta's sign. */
export const iq1_s: BlockFormat = {
  wideFields: [...fields(0, 2), ...fields(34, 2, 8)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const baseScale = readScale(bytes, at);
    for (let vec = 0; vec < 32; vec++) {
      const word = readU16(bytes, at + 34 + 2 * (vec >> 2));
      const entry = bytes[at + 2 + vec] | (threeBits(word, vec) << 8);
      decodeTernary(entry, word >> 15, baseScale * (2 * ((word >> 12) & 7) + 1), values, first + 8 * vec);
    }
  },
  ...gridEncoding({
    grid: iq1sGrid,
    width: 8,
    deltaSpan: 32,
    subBlockLength: 32,
    maxSubScale: 7,
    divisor: 1,
    pack({ entries, signs, subScales, dBits }, bytes, at): void {
      for (let sub = 0; sub < 8; sub++) {
        let word = (signs[4 * sub] << 15) | (subScales[sub] << 12);
        for (let i = 0, vec = 4 * sub; i < 4; i++, vec++) {
          bytes[at + 2 + vec] = entries[vec];
          word |= (entries[vec] >> 8) << (3 * i);
        }
        writeU16(word, bytes, at + 34 + 2 * sub);
      }
      writeU16(dBits, bytes, at);
    },
  }),
};

/**
 * The entries' low bytes, a nibble for each vector (the entry's top bits and the delta's sign), then four 16-bit words.
 * Each word has four 3-bit sub-block scales, and above them a nibble of the f16 super-block scale.
 */
export const iq1_m: BlockFormat = {
  wideFields: fields(48, 2, 4),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    let dBits = 0;
    for (let i = 0; i < 4; i++) dBits |= (bytes[at + 49 + 2 * i] >> 4) << (4 * i);
    const baseScale = fromF16Bits(dBits);
    for (let vec = 0; vec < 32; vec++) {
      const highBits = readBits(bytes, at + 32, 4, vec);
      const scale = baseScale * (2 * threeBits(readU16(bytes, at + 48 + 2 * (vec >> 3)), vec >> 1) + 1);
      decodeTernary(bytes[at + vec] | ((highBits & 7) << 8), highBits >> 3, scale, values, first + 8 * vec);
    }
  },
  ...gridEncoding({
    grid: iq1sGrid,
    width: 8,
    deltaSpan: 8,
    subBlockLength: 16,
    maxSubScale: 7,
    divisor: 1,
    pack({ entries, signs, subScales, dBits }, bytes, at): void {
      for (let vec = 0; vec < 32; vec++) {
        bytes[at + vec] = entries[vec];
        writeBits(bytes, at + 32, 4, vec, (entries[vec] >> 8) | (signs[vec] << 3));
      }
      for (let quarter = 0; quarter < 4; quarter++) {
        let word = (dBits >> (4 * quarter)) << 12;
        for (let i = 0; i < 4; i++) word |= subScales[4 * quarter + i] << (3 * i);
        writeU16(word, bytes, at + 48 + 2 * quarter);
      }
    },
  }),
};
