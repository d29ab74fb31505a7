/**
 * The `QuantFormat`s of the IQ1, IQ2 and IQ3 types, which look up four or eight weights at once in a grid (a vector
 * codebook). One gather gives an octet of weights as the nibbles of a word, the first four in the low nibbles. Three
 * bits of a nibble select a level and the top bit is its sign, so a byte shuffle then gives the quants.
 */
import { IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS } from "../../dtypes/blocks/codebook-data.js";
import type { Grid } from "../../dtypes/blocks/codebooks.js";
import { iq1sGrid, iq2sGrid, iq2xsGrid, iq2xxsGrid, iq3sGrid, iq3xxsGrid } from "../../dtypes/blocks/codebooks.js";
import type { Arithmetic, Ints } from "../language/emitter.js";
import { f16 } from "../language/float16.js";
import { times } from "../loops.js";
import { inEachByte, lookedUp, moveBits, nibblesOf, repeatByte, spreadHalf } from "./bits.js";
import { type BlockReader, F16, f16At, type QuantFormat, type SubBlockScales, words } from "./format.js";

interface Codebook {
  readonly grid: Grid;
  readonly levels: readonly number[];
  /** Weights in an entry. */
  readonly width: 4 | 8;
  /** The integer that a level stands for. */
  value(level: number, hasSign: boolean): number;
}

function signed(grid: Grid, levels: readonly number[], width: 4 | 8): Codebook {
  return { grid, levels, width, value: (level, hasSign) => (hasSign ? -level : level) };
}

/** In eighths. The sign bit does not negate an IQ1 weight: it chooses the sign of a delta of one eighth. */
const TERNARY: Codebook = {
  grid: iq1sGrid,
  levels: IQ1_S.levels,
  width: 8,
  value: (level, hasSign) => 8 * level + (hasSign ? -1 : 1),
};

function nibbleTable({ grid, levels, width }: Codebook): Int32Array {
  const weights = grid();
  const table = new Int32Array(weights.length / width);
  for (const [index, weight] of weights.entries()) {
    const position = index % width;
    table[Math.floor(index / width)] |= levels.indexOf(weight) << (8 * (position % 4) + 4 * Math.floor(position / 4));
  }
  return table;
}

interface GridDescription {
  readonly codebook: Codebook;
  /** The length of a sub-block. */
  readonly length: 16 | 32;
  /** A sub-block scale is twice its code, plus one. */
  readonly scaleCodes: SubBlockScales;
  /** The grid index of the block's nth entry. */
  index(k: Arithmetic, blocks: BlockReader, entry: number): Ints;
  /** Returns a function that emits the sign bits of each octet in a sub-block, at the top of each nibble. */
  signs(k: Arithmetic, blocks: BlockReader, subBlock: number): (octet: number) => Ints;
}

function gridFormat({
  codebook,
  length,
  scaleCodes,
  index,
  signs,
}: GridDescription): Omit<QuantFormat, "fields" | "scale"> {
  const values = times(16, (nibble) => codebook.value(codebook.levels[nibble % 8] ?? 0, nibble >= 8));
  const zeroPoint = Math.max(...values);
  const quants = values.map((value) => value + zeroPoint);
  let table: Int32Array | undefined;
  const levelsOf = (k: Arithmetic, blocks: BlockReader, octet: number): Ints => {
    table ??= nibbleTable(codebook);
    if (codebook.width === 8) return k.i32.gather(table, index(k, blocks, octet));
    const low = k.i32.gather(table, index(k, blocks, 2 * octet));
    return k.i32.or(low, k.i32.shiftLeft(k.i32.gather(table, index(k, blocks, 2 * octet + 1)), 4));
  };
  return {
    groupLength: 256,
    range: [0, 2 * zeroPoint],
    zeroPoint,
    subBlocks: {
      length,
      scales: (k, blocks, word) => k.i32.or(k.i32.shiftLeft(scaleCodes(k, blocks, word), 1), inEachByte(1)),
    },
    *quads(k, blocks, subBlock) {
      const signsOf = signs(k, blocks, subBlock);
      for (let octet = 0; octet < length / 8; octet++) {
        const word = k.i32.or(levelsOf(k, blocks, (subBlock * length) / 8 + octet), signsOf(octet));
        yield* lookedUp(k, quants, nibblesOf(k, word, 8 * octet, 4));
      }
    },
  };
}

/** Extracts `count` bits that start `bit` bits past an offset and lie within one word, shifted to bit `to`. */
function bitsAt(k: Arithmetic, blocks: BlockReader, offset: number, bit: number, count: number, to = 0): Ints {
  return moveBits(k, blocks.word(offset + 4 * Math.floor(bit / 32)), bit % 32, to, (2 ** count - 1) << to);
}

/** An index whose low byte is in the array at `start`, and whose `count` high bits lie `bit` bits past `offset`. */
function longIndex(
  start: number,
  offset: number,
  count: number,
  bit: (entry: number) => number,
): GridDescription["index"] {
  return (k, blocks, entry) =>
    k.i32.or(bitsAt(k, blocks, start, 8 * entry, 8), bitsAt(k, blocks, offset, bit(entry), count, 8));
}

function fourBytes(k: Arithmetic, shifted: (byte: number) => Ints): Ints {
  return times(4, shifted).reduce((x, y) => k.i32.or(x, y));
}

/** Scale codes of `count` bits, each `bit(subBlock)` bits past the offset. */
function scatteredScales(offset: number, count: number, bit: (subBlock: number) => number): SubBlockScales {
  return (k, blocks, word) => fourBytes(k, (byte) => bitsAt(k, blocks, offset, bit(4 * word + byte), count, 8 * byte));
}

function adjacentNibbles(offset: number): SubBlockScales {
  return (k, blocks, word) => spreadHalf(k, blocks.word(offset + 4 * (word >> 1)), word % 2);
}

const TOP_BITS = 0x88888888;

/** Each octet has one byte of `signs`: byte `first`, and then every `step`. */
function signBytes(k: Arithmetic, signs: Ints, first = 0, step = 1): (octet: number) => Ints {
  return (octet) => {
    const ownBits = k.i32.and(repeatByte(k, signs, first + step * octet), 0x88442211);
    // Adding seven carries any bit of a nibble to its top.
    return k.i32.and(k.i32.add(ownBits, ~TOP_BITS), TOP_BITS);
  };
}

/** Completes each byte of seven signs with an even-parity bit. */
function withParity({ i32 }: Arithmetic, signs: Ints): Ints {
  const parity = [4, 2, 1].reduce((bits, shift) => i32.xor(bits, i32.shiftLeft(bits, shift)), signs);
  return i32.or(signs, i32.and(parity, inEachByte(0x80)));
}

/** Each sub-block has a word of four times seven signs, and then its scale code. */
function signWords(start: number, stride: number): Pick<GridDescription, "length" | "scaleCodes" | "signs"> {
  return {
    length: 32,
    scaleCodes: scatteredScales(start, 4, (subBlock) => 8 * stride * subBlock + 28),
    signs(k, blocks, subBlock) {
      const signs = fourBytes(k, (byte) => bitsAt(k, blocks, start + stride * subBlock, 7 * byte, 7, 8 * byte));
      return signBytes(k, withParity(k, signs));
    },
  };
}

/** One sign bit, `bit` bits past an offset, for a whole octet. */
function sharedSign(k: Arithmetic, blocks: BlockReader, offset: number, bit: number): Ints {
  return k.i32.and(k.i32.shiftRightSigned(bitsAt(k, blocks, offset, bit, 1, 31), 31), TOP_BITS);
}

export const GRID_FORMATS = {
  iq1_s: {
    fields: [F16, words(12)],
    scale: f16At(0, 1 / 8),
    ...gridFormat({
      codebook: TERNARY,
      length: 32,
      scaleCodes: scatteredScales(34, 3, (subBlock) => 16 * subBlock + 12),
      index: longIndex(2, 34, 3, (entry) => 16 * (entry >> 2) + 3 * (entry % 4)),
      signs(k, blocks, subBlock) {
        const sign = sharedSign(k, blocks, 34, 16 * subBlock + 15);
        return () => sign;
      },
    }),
  },
  iq1_m: {
    fields: [words(14)],
    /** The f16 scale is spread over the top nibbles of the four 16-bit words that hold the scale codes. */
    scale(k, blocks) {
      const bits = fourBytes(k, (half) => bitsAt(k, blocks, 48, 16 * half + 12, 4, 16 + 4 * half));
      return k.f32.mul(f16.decode(k, k.i32.shiftRightSigned(bits, 16)), 1 / 8);
    },
    ...gridFormat({
      codebook: TERNARY,
      length: 16,
      scaleCodes: scatteredScales(48, 3, (subBlock) => 16 * (subBlock >> 2) + 3 * (subBlock % 4)),
      index: longIndex(0, 32, 3, (entry) => 4 * entry),
      signs: (k, blocks, subBlock) => (octet) => sharedSign(k, blocks, 32, 8 * subBlock + 4 * octet + 3),
    }),
  },
  iq2_xxs: {
    fields: [F16, words(16)],
    scale: f16At(0, 1 / 8),
    ...gridFormat({
      ...signWords(6, 8),
      codebook: signed(iq2xxsGrid, IQ2_XXS.levels, 8),
      index: (k, blocks, entry) => bitsAt(k, blocks, 2 + 8 * (entry >> 2), 8 * (entry % 4), 8),
    }),
  },
  iq2_xs: {
    fields: [F16, words(18)],
    scale: f16At(0, 1 / 8),
    ...gridFormat({
      codebook: signed(iq2xsGrid, IQ2_XS.levels, 8),
      length: 16,
      scaleCodes: adjacentNibbles(66),
      index: (k, blocks, entry) => bitsAt(k, blocks, 2, 16 * entry, 9),
      signs: (k, blocks, subBlock) =>
        signBytes(k, withParity(k, moveBits(k, blocks.word(2 + 4 * subBlock), 9, 0, 0x007f007f)), 0, 2),
    }),
  },
  iq2_s: {
    fields: [F16, words(20)],
    scale: f16At(0, 1 / 8),
    ...gridFormat({
      codebook: signed(iq2sGrid, IQ2_S.levels, 8),
      length: 16,
      scaleCodes: adjacentNibbles(74),
      index: longIndex(2, 66, 2, (entry) => 2 * entry),
      signs: (k, blocks, subBlock) => signBytes(k, blocks.word(34 + 4 * (subBlock >> 1)), 2 * (subBlock % 2)),
    }),
  },
  iq3_xxs: {
    fields: [F16, words(24)],
    scale: f16At(0, 1 / 4),
    ...gridFormat({
      ...signWords(66, 4),
      codebook: signed(iq3xxsGrid, IQ3_XXS.levels, 4),
      index: (k, blocks, entry) => bitsAt(k, blocks, 2, 8 * entry, 8),
    }),
  },
  iq3_s: {
    fields: [F16, words(27)],
    scale: f16At(0),
    ...gridFormat({
      codebook: signed(iq3sGrid, IQ3_S.levels, 4),
      length: 32,
      scaleCodes: adjacentNibbles(106),
      index: longIndex(2, 66, 1, (entry) => entry),
      signs: (k, blocks, subBlock) => signBytes(k, blocks.word(74 + 4 * subBlock)),
    }),
  },
} satisfies Record<string, QuantFormat>;
