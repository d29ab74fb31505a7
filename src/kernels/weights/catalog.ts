/** Types with evenly spaced levels and no sub-blocks. */

import { FP4_LEVELS, IQ4_LEVELS } from "../../dtypes/blocks/codebooks.js";
import type { DType, QuantizedDType } from "../../dtypes/layout.js";
import type { Arithmetic, Floats, Ints } from "../language/emitter.js";
import { times } from "../loops.js";
import {
  centred,
  type FiveBitPair,
  fiveBitCodes,
  inOrder,
  join,
  lookedUp,
  moveBits,
  nibbles,
  PAIR_BITS,
  type Plane,
  planar,
  spreadBits,
  spreadHalf,
  spreadPairs,
  swapDigits,
  swapFifthBit,
  swapPlanes,
} from "./bits.js";
import {
  type BlockReader,
  BYTE,
  F16,
  f16At,
  type Quad,
  type QuantFormat,
  type SubBlockScales,
  words,
} from "./format.js";
import { GRID_FORMATS } from "./grids.js";

/** A word of top bits, and then the nibbles. */
function* fiveBits(k: Arithmetic, blocks: BlockReader, offset: number): Iterable<Quad> {
  for (const { position, quants: codes } of nibbles(k, blocks, offset + 4)) {
    yield { position, quants: k.i32.or(codes, spreadBits(k, blocks.word(offset), position / 4, 16)) };
  }
}

function fiveBitCodesAt(tops: number): Pick<QuantFormat, "range" | "quads" | "packed"> {
  const pairs = PAIR_BITS.map((bit, index) => ({ nibbles: tops + 4 + 4 * index, tops, bit }));
  // Each byte of the top bits is made to serve the same byte of every quad.
  const transposition = [swapDigits(tops, 4, 1), swapDigits(tops, 3, 0), swapDigits(tops, 2, 1)];
  return {
    range: [0, 31],
    quads: (k, blocks) => fiveBits(k, blocks, tops),
    packed: {
      swaps: [...transposition, ...pairs.map(swapFifthBit)],
      quads: (k, blocks) => inOrder(32, (quad) => fiveBitCodes(k, blocks, pairs[quad % 4], quad >= 4)),
    },
  };
}

function signedBytes(
  offset: number,
  groupLength: number,
): Pick<QuantFormat, "groupLength" | "range" | "zeroPoint" | "quads"> {
  const quads: QuantFormat["quads"] = (_k, blocks) => inOrder(groupLength, (quad) => blocks.word(offset + 4 * quad));
  return { groupLength, range: [-128, 127], zeroPoint: 0, quads };
}

const LOW_BYTES = 0x00ff00ff;

/** Each byte is a fraction of 256. Tripling it carries out its next digit in base three, which lies `apart` further on. */
function* ternaryDigits(k: Arithmetic, word: Ints, digits: number, position: number, apart: number): Iterable<Quad> {
  const { i32 } = k;
  let halves = [word, i32.shiftRight(word, 8)];
  for (let digit = 0; digit < digits; digit++) {
    halves = halves.map((half) => {
      const fraction = i32.and(half, LOW_BYTES);
      return i32.add(i32.add(fraction, fraction), fraction);
    });
    const codes = i32.or(k.packed.shiftRightSignedInt16(halves[0], 8), i32.and(halves[1], ~LOW_BYTES));
    yield { position: position + digit * apart, quants: codes };
  }
}

const SHORT = { groupLength: 32, scale: f16At(0) };
const WITH_MINIMUM = { ...SHORT, zeroPoint: 0, min: f16At(2) };

export const LINEAR_FORMATS = {
  q1_0: {
    ...SHORT,
    fields: [F16, words(4)],
    range: [0, 2],
    zeroPoint: 1,
    quads: (k, blocks, group) => inOrder(32, (quad) => spreadBits(k, blocks.word(2 + 4 * group), quad, 2)),
  },
  q2_0: {
    ...SHORT,
    fields: [F16, words(4)],
    range: [0, 3],
    zeroPoint: 1,
    quads: (k, blocks, group) =>
      inOrder(32, (quad) => spreadPairs(k, blocks.word(2 + 8 * group + quad - (quad % 4)), quad % 4)),
  },
  q4_0: {
    ...SHORT,
    fields: [F16, words(4)],
    range: [0, 15],
    zeroPoint: 8,
    quads: (k, blocks) => nibbles(k, blocks, 2),
  },
  q4_1: {
    ...WITH_MINIMUM,
    fields: [F16, F16, words(4)],
    range: [0, 15],
    quads: (k, blocks) => nibbles(k, blocks, 4),
  },
  q5_0: { ...SHORT, ...fiveBitCodesAt(2), fields: [F16, words(5)], zeroPoint: 16 },
  q5_1: { ...WITH_MINIMUM, ...fiveBitCodesAt(4), fields: [F16, F16, words(5)] },
  q8_0: { ...signedBytes(2, 32), fields: [F16, words(8)], scale: f16At(0) },
  q8_1: { ...signedBytes(4, 32), fields: [F16, F16, words(8)], scale: f16At(0) },
  q8_k: { ...signedBytes(4, 256), fields: [words(73)], scale: (k, blocks) => k.f32.fromBits(blocks.word(0)) },
  tq1_0: {
    fields: [words(13), F16],
    groupLength: 256,
    range: [0, 2],
    zeroPoint: 1,
    scale: f16At(52),
    *quads(k, blocks) {
      for (let byte = 0; byte < 32; byte += 4) yield* ternaryDigits(k, blocks.word(byte), 5, byte, 32);
      for (let byte = 0; byte < 16; byte += 4) yield* ternaryDigits(k, blocks.word(32 + byte), 5, 160 + byte, 16);
      yield* ternaryDigits(k, blocks.word(48), 4, 240, 4);
    },
  },
  tq2_0: {
    fields: [words(16), F16],
    groupLength: 256,
    range: [0, 3],
    zeroPoint: 1,
    scale: f16At(64),
    quads: (k, blocks) =>
      inOrder(256, (quad) => join(k, blocks, [[32 * (quad >> 5), 2 * ((quad >> 3) % 4), 2]], 4 * (quad % 8))),
  },
} satisfies Record<string, QuantFormat>;

/** Blocks of 256 with evenly spaced levels, whose sub-blocks scale them by small integers. */

/** Each 32 bytes hold 128 pairs of bits: the lowest pair of every byte first. For a sub-block of 16. */
const pairs = (offset: number, index: number): Plane => [offset + 32 * (index >> 3) + 16 * (index % 2), index & 6, 2];

/** Each 32 bytes hold two sub-blocks of 32. */
const nibblePlane = (offset: number, index: number): Plane => [offset + 32 * (index >> 1), 4 * (index % 2), 4];

/** The first four are the low bits of a word. The others have its top bits, above a nibble of the word at 12. */
function sixBits(offset: number, nibbleShift: number): SubBlockScales {
  const low: Plane = [12, nibbleShift, 4];
  return (k, blocks, four) => join(k, blocks, four === 0 ? [[offset, 0, 6]] : [low, [offset, 6, 2]]);
}

const WITH_SIX_BIT_MINIMUMS = {
  groupLength: 256,
  zeroPoint: 0,
  scale: f16At(0),
  min: f16At(2, -1),
  subBlocks: { length: 32, scales: sixBits(4, 0), mins: sixBits(8, 4) },
};

const fiveBitPair = (pair: number, quad: number): FiveBitPair => ({
  nibbles: 48 + 32 * pair + 4 * quad,
  tops: 16 + 4 * quad,
  bit: PAIR_BITS[pair],
});

const PACKED_Q5: QuantFormat["packed"] = {
  swaps: times(8, (quad) => [
    swapDigits(16 + 4 * quad, 2, 0),
    ...times(4, (pair) => swapFifthBit(fiveBitPair(pair, quad))),
  ]).flat(),
  quads: (k, blocks, index) =>
    inOrder(32, (quad) => fiveBitCodes(k, blocks, fiveBitPair(index >> 1, quad), index % 2 === 1)),
};

/** Two bytes of nibbles and one of pairs, which hold four codes between them. There are 64 such trios. */
function trio(index: number): number[] {
  const [half, byte] = [index >> 5, index % 32];
  return [64 * half + byte, 64 * half + 32 + byte, 128 + 32 * half + byte];
}

/** Each byte of a trio gets one whole code, beneath a third of the last. */
const PACKED_Q6: QuantFormat["packed"] = {
  swaps: times(16, (word) => {
    const [first, second, third] = trio(4 * word);
    return [
      swapPlanes([first, 4, 2], [third, 0, 2]),
      swapPlanes([second, 4, 2], [third, 2, 2]),
      swapPlanes([first, 6, 2], [third, 2, 2]),
    ];
  }).flat(),
  quads(k, blocks, index) {
    const offsets = trio(32 * (index >> 3) + 16 * (index % 2));
    const code = (index >> 1) % 4;
    if (code < 3) return planar(k, blocks, 16, [offsets[code], 0, 6]);
    return planar(k, blocks, 16, ...offsets.map((offset): Plane => [offset, 6, 2]));
  },
};

export const K_FORMATS = {
  q2_k: {
    fields: [words(20), F16, F16],
    groupLength: 256,
    range: [0, 3],
    zeroPoint: 0,
    scale: f16At(80),
    min: f16At(82, -1),
    subBlocks: {
      length: 16,
      scales: (k, blocks, four) => join(k, blocks, [[4 * four, 0, 4]]),
      mins: (k, blocks, four) => join(k, blocks, [[4 * four, 4, 4]]),
    },
    quads: (k, blocks, index) => planar(k, blocks, 16, pairs(16, index)),
  },
  q3_k: {
    fields: [words(27), F16],
    groupLength: 256,
    range: [0, 7],
    zeroPoint: 4,
    scale: f16At(108),
    subBlocks: {
      length: 16,
      scales(k, blocks, four) {
        const low: Plane = [96 + 4 * (four % 2), 4 * (four >> 1), 4];
        return centred(k, join(k, blocks, [low, [104, 2 * four, 2]]));
      },
    },
    quads: (k, blocks, index) => planar(k, blocks, 16, pairs(32, index), [16 * (index % 2), index >> 1, 1]),
  },
  q4_k: {
    ...WITH_SIX_BIT_MINIMUMS,
    fields: [F16, F16, words(35)],
    range: [0, 15],
    quads: (k, blocks, index) => planar(k, blocks, 32, nibblePlane(16, index)),
  },
  q5_k: {
    ...WITH_SIX_BIT_MINIMUMS,
    fields: [F16, F16, words(43)],
    range: [0, 31],
    quads: (k, blocks, index) => planar(k, blocks, 32, nibblePlane(48, index), [16, index, 1]),
    packed: PACKED_Q5,
  },
  q6_k: {
    fields: [words(52), F16],
    groupLength: 256,
    range: [0, 63],
    zeroPoint: 32,
    scale: f16At(208),
    subBlocks: { length: 16, scales: (_k, blocks, four) => blocks.word(192 + 4 * four) },
    quads: (k, blocks, index) =>
      planar(k, blocks, 16, [64 * (index >> 3) + 16 * (index % 4), index & 4, 4], pairs(128, index)),
    packed: PACKED_Q6,
  },
} satisfies Record<string, QuantFormat>;

/** Types whose nibbles choose among sixteen unevenly spaced levels. */

/** The nibbles of consecutive runs of this length, from `start`. Adding `offset` to the levels gives the codes. */
function levels(
  values: ArrayLike<number>,
  offset: number,
  start: number,
  length: number,
): Pick<QuantFormat, "range" | "zeroPoint" | "quads"> {
  const codes = Array.from(values, (value) => value + offset);
  return {
    range: [Math.min(...codes), Math.max(...codes)],
    zeroPoint: offset,
    quads: (k, blocks, index) => lookedUp(k, codes, nibbles(k, blocks, start + (index * length) / 2, length)),
  };
}

/** Makes the levels unsigned. Those of IQ4 are too far apart to gain by that. */
const FP4_OFFSET = 12;

/** Two to the power of `exponent - 128`, since the levels are doubled. The two smallest are subnormal. */
function halvedPower({ f32, i32 }: Arithmetic, exponent: Ints): Floats {
  return f32.fromBits(i32.max(i32.shiftLeft(i32.sub(exponent, 1), 23), i32.shiftLeft(i32.add(exponent, 1), 21)));
}

/** Half of a float with four bits of exponent and three of fraction. Its NaN counts as zero. */
function halvedE4M3(k: Arithmetic, byte: Ints): Floats {
  const { f32, i32 } = k;
  const normal = f32.fromBits(i32.add(moveBits(k, byte, 0, 20, 0x7f << 20), (127 - 8) << 23));
  // This undoes the leading one that a subnormal lacks, and it is the smaller of the two only for those.
  const value = f32.min(f32.sub(f32.add(normal, normal), 2 ** -7), normal);
  return f32.select(i32.compare(byte, "eq", 0x7f), 0, value);
}

export const LEVEL_FORMATS = {
  iq4_nl: { ...levels(IQ4_LEVELS, 0, 2, 32), fields: [F16, words(4)], groupLength: 32, scale: f16At(0) },
  iq4_xs: {
    ...levels(IQ4_LEVELS, 0, 8, 32),
    fields: [F16, F16, words(33)],
    groupLength: 256,
    scale: f16At(0),
    subBlocks: {
      length: 32,
      scales: (k, blocks, four) =>
        centred(k, k.i32.or(spreadHalf(k, blocks.word(4), four), spreadPairs(k, blocks.unsigned("u16", 2), four, 16))),
    },
  },
  mxfp4: {
    ...levels(FP4_LEVELS, FP4_OFFSET, 1, 32),
    fields: [BYTE, words(4)],
    groupLength: 32,
    scale: (k, blocks) => halvedPower(k, blocks.unsigned("u8", 0)),
  },
  nvfp4: {
    ...levels(FP4_LEVELS, FP4_OFFSET, 4, 16),
    fields: [words(9)],
    groupLength: 16,
    scale: (k, blocks, group) => halvedE4M3(k, moveBits(k, blocks.word(0), 8 * group, 0, 0xff)),
  },
} satisfies Record<string, QuantFormat>;

const FORMATS: Readonly<Record<QuantizedDType, QuantFormat>> = {
  ...LINEAR_FORMATS,
  ...K_FORMATS,
  ...LEVEL_FORMATS,
  ...GRID_FORMATS,
};

/** For a quantised type. */
export function formatOf(dtype: DType): QuantFormat {
  return FORMATS[dtype as QuantizedDType];
}

/** The same, for blocks that have been packed. */
export function packedFormatOf(dtype: DType): QuantFormat {
  const format = formatOf(dtype);
  return format.packed ? { ...format, quads: format.packed.quads } : format;
}
