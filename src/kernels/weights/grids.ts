/**
 * Types that look up several weights at once in a grid. Eight weights travel as the nibbles of one word, the first
 * four in the low nibbles: three bits name a level, and the top bit says whether to flip it.
 */
import { IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS } from "../../dtypes/blocks/codebook-data.js";
import {
  type Grid,
  iq1sGrid,
  iq2sGrid,
  iq2xsGrid,
  iq2xxsGrid,
  iq3sGrid,
  iq3xxsGrid,
} from "../../dtypes/blocks/codebooks.js";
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
  /** The whole number that a level stands for. */
  value(level: number, flipped: boolean): number;
}

function signed(grid: Grid, levels: readonly number[], width: 4 | 8): Codebook {
  return { grid, levels, width, value: (level, flipped) => (flipped ? -level : level) };
}

/** In eighths: each weight is moved up or down by one. */
const TERNARY: Codebook = {
  grid: iq1sGrid,
  levels: IQ1_S.levels,
  width: 8,
  value: (level, flipped) => 8 * level + (flipped ? -1 : 1),
};

function nibbleTable({ grid, levels, width }: Codebook): Int32Array {
  const weights = grid();
  const table = new Int32Array(weights.length / width);
  for (const [index, weight] of weights.entries()) {
    const place = index % width;
    table[Math.floor(index / width)] |= levels.indexOf(weight) << (8 * (place % 4) + 4 * Math.floor(place / 4));
  }
  return table;
}

interface Description {
  readonly codebook: Codebook;
  /** Of a sub-block. */
  readonly length: 16 | 32;
  /** A sub-block's factor is twice this, plus one. */
  readonly steps: SubBlockScales;
  /** The grid index of the block's entry with this number. */
  index(k: Arithmetic, blocks: BlockReader, entry: number): Ints;
  /** For a sub-block, gives the code for the top bits of the nibbles of each eight weights in it. */
  flips(k: Arithmetic, blocks: BlockReader, subBlock: number): (eight: number) => Ints;
}

function gridded({ codebook, length, steps, index, flips }: Description): Omit<QuantFormat, "fields" | "scale"> {
  const values = times(16, (nibble) => codebook.value(codebook.levels[nibble % 8] ?? 0, nibble >= 8));
  const offset = Math.max(...values);
  const codes = values.map((value) => value + offset);
  let table: Int32Array | undefined;
  const levelsOf = (k: Arithmetic, blocks: BlockReader, eight: number): Ints => {
    table ??= nibbleTable(codebook);
    if (codebook.width === 8) return k.i32.gather(table, index(k, blocks, eight));
    const low = k.i32.gather(table, index(k, blocks, 2 * eight));
    return k.i32.or(low, k.i32.shiftLeft(k.i32.gather(table, index(k, blocks, 2 * eight + 1)), 4));
  };
  return {
    groupLength: 256,
    range: [0, 2 * offset],
    zeroPoint: offset,
    subBlocks: {
      length,
      scales: (k, blocks, four) => k.i32.or(k.i32.shiftLeft(steps(k, blocks, four), 1), inEachByte(1)),
    },
    *quads(k, blocks, subBlock) {
      const flipsOf = flips(k, blocks, subBlock);
      for (let eight = 0; eight < length / 8; eight++) {
        const word = k.i32.or(levelsOf(k, blocks, (subBlock * length) / 8 + eight), flipsOf(eight));
        yield* lookedUp(k, codes, nibblesOf(k, word, 8 * eight, 4));
      }
    },
  };
}

/** So many bits, `bit` bits past an offset and within one word, moved to bit `to`. */
function bitsAt(k: Arithmetic, blocks: BlockReader, offset: number, bit: number, count: number, to = 0): Ints {
  return moveBits(k, blocks.word(offset + 4 * Math.floor(bit / 32)), bit % 32, to, (2 ** count - 1) << to);
}

/** An entry's byte of those from `start`, beneath the `count` further bits that lie `bit` bits past `offset`. */
function longIndex(start: number, offset: number, count: number, bit: (entry: number) => number): Description["index"] {
  return (k, blocks, entry) =>
    k.i32.or(bitsAt(k, blocks, start, 8 * entry, 8), bitsAt(k, blocks, offset, bit(entry), count, 8));
}

function fourBytes(k: Arithmetic, inPlace: (byte: number) => Ints): Ints {
  return times(4, inPlace).reduce((x, y) => k.i32.or(x, y));
}

/** Steps of `count` bits, where `bit` says how far past the offset each sub-block's lie. */
function scattered(offset: number, count: number, bit: (subBlock: number) => number): SubBlockScales {
  return (k, blocks, four) => fourBytes(k, (byte) => bitsAt(k, blocks, offset, bit(4 * four + byte), count, 8 * byte));
}

function adjacentNibbles(offset: number): SubBlockScales {
  return (k, blocks, four) => spreadHalf(k, blocks.word(offset + 4 * (four >> 1)), four % 2);
}

const TOP_BITS = 0x88888888;

/** Each byte of `signs` serves eight weights. These are at byte `first`, and then every `step`. */
function signBytes(k: Arithmetic, signs: Ints, first = 0, step = 1): (eight: number) => Ints {
  return (eight) => {
    const ownBits = k.i32.and(repeatByte(k, signs, first + step * eight), 0x88442211);
    // Adding seven carries any bit of a nibble to its top.
    return k.i32.and(k.i32.add(ownBits, ~TOP_BITS), TOP_BITS);
  };
}

/** Completes each byte of seven signs with the one that makes their number even. */
function withParity({ i32 }: Arithmetic, signs: Ints): Ints {
  const parity = [4, 2, 1].reduce((bits, shift) => i32.xor(bits, i32.shiftLeft(bits, shift)), signs);
  return i32.or(signs, i32.and(parity, inEachByte(0x80)));
}

/** Each sub-block has a word of four times seven signs, and then its step. */
function signWords(start: number, stride: number): Pick<Description, "length" | "steps" | "flips"> {
  return {
    length: 32,
    steps: scattered(start, 4, (subBlock) => 8 * stride * subBlock + 28),
    flips(k, blocks, subBlock) {
      const signs = fourBytes(k, (byte) => bitsAt(k, blocks, start + stride * subBlock, 7 * byte, 7, 8 * byte));
      return signBytes(k, withParity(k, signs));
    },
  };
}

/** One bit, `bit` bits past an offset, that flips all eight weights. */
function commonFlip(k: Arithmetic, blocks: BlockReader, offset: number, bit: number): Ints {
  return k.i32.and(k.i32.shiftRightSigned(bitsAt(k, blocks, offset, bit, 1, 31), 31), TOP_BITS);
}

export const GRID_FORMATS = {
  iq1_s: {
    fields: [F16, words(12)],
    scale: f16At(0, 1 / 8),
    ...gridded({
      codebook: TERNARY,
      length: 32,
      steps: scattered(34, 3, (subBlock) => 16 * subBlock + 12),
      index: longIndex(2, 34, 3, (entry) => 16 * (entry >> 2) + 3 * (entry % 4)),
      flips(k, blocks, subBlock) {
        const flip = commonFlip(k, blocks, 34, 16 * subBlock + 15);
        return () => flip;
      },
    }),
  },
  iq1_m: {
    fields: [words(14)],
    /** Its bits are the top nibbles of the four halves that hold the steps. */
    scale(k, blocks) {
      const bits = fourBytes(k, (half) => bitsAt(k, blocks, 48, 16 * half + 12, 4, 16 + 4 * half));
      return k.f32.mul(f16.decode(k, k.i32.shiftRightSigned(bits, 16)), 1 / 8);
    },
    ...gridded({
      codebook: TERNARY,
      length: 16,
      steps: scattered(48, 3, (subBlock) => 16 * (subBlock >> 2) + 3 * (subBlock % 4)),
      index: longIndex(0, 32, 3, (entry) => 4 * entry),
      flips: (k, blocks, subBlock) => (eight) => commonFlip(k, blocks, 32, 8 * subBlock + 4 * eight + 3),
    }),
  },
  iq2_xxs: {
    fields: [F16, words(16)],
    scale: f16At(0, 1 / 8),
    ...gridded({
      ...signWords(6, 8),
      codebook: signed(iq2xxsGrid, IQ2_XXS.levels, 8),
      index: (k, blocks, entry) => bitsAt(k, blocks, 2 + 8 * (entry >> 2), 8 * (entry % 4), 8),
    }),
  },
  iq2_xs: {
    fields: [F16, words(18)],
    scale: f16At(0, 1 / 8),
    ...gridded({
      codebook: signed(iq2xsGrid, IQ2_XS.levels, 8),
      length: 16,
      steps: adjacentNibbles(66),
      index: (k, blocks, entry) => bitsAt(k, blocks, 2, 16 * entry, 9),
      flips: (k, blocks, subBlock) =>
        signBytes(k, withParity(k, moveBits(k, blocks.word(2 + 4 * subBlock), 9, 0, 0x007f007f)), 0, 2),
    }),
  },
  iq2_s: {
    fields: [F16, words(20)],
    scale: f16At(0, 1 / 8),
    ...gridded({
      codebook: signed(iq2sGrid, IQ2_S.levels, 8),
      length: 16,
      steps: adjacentNibbles(74),
      index: longIndex(2, 66, 2, (entry) => 2 * entry),
      flips: (k, blocks, subBlock) => signBytes(k, blocks.word(34 + 4 * (subBlock >> 1)), 2 * (subBlock % 2)),
    }),
  },
  iq3_xxs: {
    fields: [F16, words(24)],
    scale: f16At(0, 1 / 4),
    ...gridded({
      ...signWords(66, 4),
      codebook: signed(iq3xxsGrid, IQ3_XXS.levels, 4),
      index: (k, blocks, entry) => bitsAt(k, blocks, 2, 8 * entry, 8),
    }),
  },
  iq3_s: {
    fields: [F16, words(27)],
    scale: f16At(0),
    ...gridded({
      codebook: signed(iq3sGrid, IQ3_S.levels, 4),
      length: 32,
      steps: adjacentNibbles(106),
      index: longIndex(2, 66, 1, (entry) => entry),
      flips: (k, blocks, subBlock) => signBytes(k, blocks.word(74 + 4 * subBlock)),
    }),
  },
} satisfies Record<string, QuantFormat>;
