/**
 * The `QuantFormat` of each of ggml's quantised types, but for those in grids.ts. There are three families: linear
 * types with one scale per block or group, the K-quants, and types whose nibbles index a codebook. Numbers are byte
 * offsets in ggml's block layouts.
 */
import { FP4_LEVELS, IQ4_LEVELS } from "../../dtypes/blocks/codebooks.js";
import type { DType, QuantizedDType } from "../../dtypes/layout.js";
import type { Arithmetic, Floats, Ints } from "../language/emitter.js";
import { times } from "../loops.js";
import type { BitPlane, FiveBitPair } from "./bits.js";
import {
  centred,
  fiveBitQuants,
  inOrder,
  joinPlanes,
  lookedUp,
  moveBits,
  nibbles,
  PAIR_BITS,
  planar,
  spreadBits,
  spreadHalf,
  spreadPairs,
  swapFifthBit,
  swapIndexBits,
  swapPlanes,
} from "./bits.js";
import type { BlockReader, Quad, QuantFormat, SubBlockScales } from "./format.js";
import { BYTE, F16, f16At, words } from "./format.js";
import { GRID_FORMATS } from "./grids.js";

/** A word of fifth bits, and then the nibbles. */
function* fiveBits(k: Arithmetic, blocks: BlockReader, offset: number): Iterable<Quad> {
  for (const { position, quants } of nibbles(k, blocks, offset + 4)) {
    yield { position, quants: k.i32.or(quants, spreadBits(k, blocks.word(offset), position / 4, 16)) };
  }
}

function fiveBitQuantsAt(high: number): Pick<QuantFormat, "range" | "quads" | "packed"> {
  const pairs = PAIR_BITS.map((bit, index) => ({ nibbles: high + 4 + 4 * index, high, bit }));
  // Transposes the fifth bits, so that each of their bytes serves the same byte of every quad.
  const transposition = [swapIndexBits(high, 4, 1), swapIndexBits(high, 3, 0), swapIndexBits(high, 2, 1)];
  return {
    range: [0, 31],
    quads: (k, blocks) => fiveBits(k, blocks, high),
    packed: {
      swaps: [...transposition, ...pairs.map(swapFifthBit)],
      quads: (k, blocks) => inOrder(32, (quad) => fiveBitQuants(k, blocks, pairs[quad % 4], quad >= 4)),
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

/** Each byte is a fraction of 256, and tripling it carries out its next base-3 digit. Digits lie `apart` in K. */
function* ternaryDigits(k: Arithmetic, word: Ints, digits: number, position: number, apart: number): Iterable<Quad> {
  const { i32 } = k;
  let halves = [word, i32.shiftRight(word, 8)];
  for (let digit = 0; digit < digits; digit++) {
    halves = halves.map((half) => {
      const fraction = i32.and(half, LOW_BYTES);
      return i32.add(i32.add(fraction, fraction), fraction);
    });
    const quants = i32.or(k.packed.shiftRightSignedInt16(halves[0], 8), i32.and(halves[1], ~LOW_BYTES));
    yield { position: position + digit * apart, quants };
  }
}

const GROUPS_OF_32 = { groupLength: 32, scale: f16At(0) };
const WITH_MIN = { ...GROUPS_OF_32, zeroPoint: 0, min: f16At(2) };

const LINEAR_FORMATS = {
  q1_0: {
    ...GROUPS_OF_32,
    fields: [F16, words(4)],
    range: [0, 2],
    zeroPoint: 1,
    quads: (k, blocks, group) => inOrder(32, (quad) => spreadBits(k, blocks.word(2 + 4 * group), quad, 2)),
  },
  q2_0: {
    ...GROUPS_OF_32,
    fields: [F16, words(4)],
    range: [0, 3],
    zeroPoint: 1,
    quads: (k, blocks, group) =>
      inOrder(32, (quad) => spreadPairs(k, blocks.word(2 + 8 * group + quad - (quad % 4)), quad % 4)),
  },
  q4_0: {
    ...GROUPS_OF_32,
    fields: [F16, words(4)],
    range: [0, 15],
    zeroPoint: 8,
    quads: (k, blocks) => nibbles(k, blocks, 2),
  },
  q4_1: {
    ...WITH_MIN,
    fields: [F16, F16, words(4)],
    range: [0, 15],
    quads: (k, blocks) => nibbles(k, blocks, 4),
  },
  q5_0: { ...GROUPS_OF_32, ...fiveBitQuantsAt(2), fields: [F16, words(5)], zeroPoint: 16 },
  q5_1: { ...WITH_MIN, ...fiveBitQuantsAt(4), fields: [F16, F16, words(5)] },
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
      inOrder(256, (quad) => joinPlanes(k, blocks, [[32 * (quad >> 5), 2 * ((quad >> 3) % 4), 2]], 4 * (quad % 8))),
  },
} satisfies Record<string, QuantFormat>;

// K-quants: super-blocks of 256, whose sub-blocks have small integer scales.

/** For a sub-block of 16. Each 32 bytes hold 128 2-bit fields, the lowest field of every byte first. */
const twoBitPlane = (offset: number, index: number): BitPlane => [
  offset + 32 * (index >> 3) + 16 * (index % 2),
  index & 6,
  2,
];

/** Each 32 bytes hold two sub-blocks of 32. */
const nibblePlane = (offset: number, index: number): BitPlane => [offset + 32 * (index >> 1), 4 * (index % 2), 4];

/** Scales 0 to 3 are the low six bits of a word's bytes. The rest take the top two, above nibbles at offset 12. */
function sixBitScales(offset: number, nibbleShift: number): SubBlockScales {
  const low: BitPlane = [12, nibbleShift, 4];
  return (k, blocks, word) => joinPlanes(k, blocks, word === 0 ? [[offset, 0, 6]] : [low, [offset, 6, 2]]);
}

const WITH_SIX_BIT_MINS = {
  groupLength: 256,
  zeroPoint: 0,
  scale: f16At(0),
  min: f16At(2, -1),
  subBlocks: { length: 32, scales: sixBitScales(4, 0), mins: sixBitScales(8, 4) },
};

const fiveBitPair = (pair: number, quad: number): FiveBitPair => ({
  nibbles: 48 + 32 * pair + 4 * quad,
  high: 16 + 4 * quad,
  bit: PAIR_BITS[pair],
});

const PACKED_Q5: QuantFormat["packed"] = {
  swaps: times(8, (quad) => [
    swapIndexBits(16 + 4 * quad, 2, 0),
    ...times(4, (pair) => swapFifthBit(fiveBitPair(pair, quad))),
  ]).flat(),
  quads: (k, blocks, index) =>
    inOrder(32, (quad) => fiveBitQuants(k, blocks, fiveBitPair(index >> 1, quad), index % 2 === 1)),
};

/** The offsets of two bytes of nibbles and one of 2-bit fields, which hold four quants. A block has 64 such triples. */
function byteTriple(index: number): number[] {
  const [half, byte] = [index >> 5, index % 32];
  return [64 * half + byte, 64 * half + 32 + byte, 128 + 32 * half + byte];
}

/** Each byte of a triple gets one whole quant, beneath two bits of the fourth. */
const PACKED_Q6: QuantFormat["packed"] = {
  swaps: times(16, (word) => {
    const [first, second, third] = byteTriple(4 * word);
    return [
      swapPlanes([first, 4, 2], [third, 0, 2]),
      swapPlanes([second, 4, 2], [third, 2, 2]),
      swapPlanes([first, 6, 2], [third, 2, 2]),
    ];
  }).flat(),
  quads(k, blocks, index) {
    const offsets = byteTriple(32 * (index >> 3) + 16 * (index % 2));
    const quant = (index >> 1) % 4;
    if (quant < 3) return planar(k, blocks, 16, [offsets[quant], 0, 6]);
    return planar(k, blocks, 16, ...offsets.map((offset): BitPlane => [offset, 6, 2]));
  },
};

const K_FORMATS = {
  q2_k: {
    fields: [words(20), F16, F16],
    groupLength: 256,
    range: [0, 3],
    zeroPoint: 0,
    scale: f16At(80),
    min: f16At(82, -1),
    subBlocks: {
      length: 16,
      scales: (k, blocks, word) => joinPlanes(k, blocks, [[4 * word, 0, 4]]),
      mins: (k, blocks, word) => joinPlanes(k, blocks, [[4 * word, 4, 4]]),
    },
    quads: (k, blocks, index) => planar(k, blocks, 16, twoBitPlane(16, index)),
  },
  q3_k: {
    fields: [words(27), F16],
    groupLength: 256,
    range: [0, 7],
    zeroPoint: 4,
    scale: f16At(108),
    subBlocks: {
      length: 16,
      scales(k, blocks, word) {
        const low: BitPlane = [96 + 4 * (word % 2), 4 * (word >> 1), 4];
        return centred(k, joinPlanes(k, blocks, [low, [104, 2 * word, 2]]));
      },
    },
    quads: (k, blocks, index) => planar(k, blocks, 16, twoBitPlane(32, index), [16 * (index % 2), index >> 1, 1]),
  },
  q4_k: {
    ...WITH_SIX_BIT_MINS,
    fields: [F16, F16, words(35)],
    range: [0, 15],
    quads: (k, blocks, index) => planar(k, blocks, 32, nibblePlane(16, index)),
  },
  q5_k: {
    ...WITH_SIX_BIT_MINS,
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
    subBlocks: { length: 16, scales: (_k, blocks, word) => blocks.word(192 + 4 * word) },
    quads: (k, blocks, index) =>
      planar(k, blocks, 16, [64 * (index >> 3) + 16 * (index % 4), index & 4, 4], twoBitPlane(128, index)),
    packed: PACKED_Q6,
  },
} satisfies Record<string, QuantFormat>;

// Codebook types: each nibble selects one of sixteen unevenly spaced levels.

/** Nibbles that index sixteen levels, in runs of `length` from `start`. A quant is its level plus the zero point. */
function codebook(
  values: ArrayLike<number>,
  zeroPoint: number,
  start: number,
  length: number,
): Pick<QuantFormat, "range" | "zeroPoint" | "quads"> {
  const quants = Array.from(values, (value) => value + zeroPoint);
  return {
    range: [Math.min(...quants), Math.max(...quants)],
    zeroPoint,
    quads: (k, blocks, index) => lookedUp(k, quants, nibbles(k, blocks, start + (index * length) / 2, length)),
  };
}

/** Makes FP4's quants unsigned, for `maddubs`. IQ4's levels are too far apart to gain by that. */
const FP4_ZERO_POINT = 12;

/** `2 ** (exponent - 128)`: halved, since FP4's levels are doubled. The two smallest are subnormal. */
function halvedE8M0({ f32, i32 }: Arithmetic, exponent: Ints): Floats {
  return f32.fromBits(i32.max(i32.shiftLeft(i32.sub(exponent, 1), 23), i32.shiftLeft(i32.add(exponent, 1), 21)));
}

/** Half of an unsigned FP8 E4M3 value. Its NaN counts as zero. */
function halvedE4M3(k: Arithmetic, byte: Ints): Floats {
  const { f32, i32 } = k;
  const normal = f32.fromBits(i32.add(moveBits(k, byte, 0, 20, 0x7f << 20), (127 - 8) << 23));
  // The first operand removes the implicit one that a subnormal lacks, and is the smaller only for subnormals.
  const value = f32.min(f32.sub(f32.add(normal, normal), 2 ** -7), normal);
  return f32.select(i32.compare(byte, "eq", 0x7f), 0, value);
}

const CODEBOOK_FORMATS = {
  iq4_nl: { ...codebook(IQ4_LEVELS, 0, 2, 32), fields: [F16, words(4)], groupLength: 32, scale: f16At(0) },
  iq4_xs: {
    ...codebook(IQ4_LEVELS, 0, 8, 32),
    fields: [F16, F16, words(33)],
    groupLength: 256,
    scale: f16At(0),
    subBlocks: {
      length: 32,
      scales: (k, blocks, word) =>
        centred(k, k.i32.or(spreadHalf(k, blocks.word(4), word), spreadPairs(k, blocks.unsigned("u16", 2), word, 16))),
    },
  },
  mxfp4: {
    ...codebook(FP4_LEVELS, FP4_ZERO_POINT, 1, 32),
    fields: [BYTE, words(4)],
    groupLength: 32,
    scale: (k, blocks) => halvedE8M0(k, blocks.unsigned("u8", 0)),
  },
  nvfp4: {
    ...codebook(FP4_LEVELS, FP4_ZERO_POINT, 4, 16),
    fields: [words(9)],
    groupLength: 16,
    scale: (k, blocks, group) => halvedE4M3(k, moveBits(k, blocks.word(0), 8 * group, 0, 0xff)),
  },
} satisfies Record<string, QuantFormat>;

const FORMATS: Readonly<Record<QuantizedDType, QuantFormat>> = {
  ...LINEAR_FORMATS,
  ...K_FORMATS,
  ...CODEBOOK_FORMATS,
  ...GRID_FORMATS,
};

/** `dtype` must be quantised. */
export function formatOf(dtype: DType): QuantFormat {
  return FORMATS[dtype as QuantizedDType];
}

/** The format of blocks that have been packed. */
export function packedFormatOf(dtype: DType): QuantFormat {
  const format = formatOf(dtype);
  return format.packed ? { ...format, quads: format.packed.quads } : format;
}
