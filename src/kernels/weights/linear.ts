/** Types with evenly spaced levels and no sub-blocks. */
import type { Arithmetic, Ints } from "../language/emitter.js";
import { inOrder, join, nibbles, spreadBits, spreadPairs } from "./bits.js";
import { type Blocks, type Format, HALF, halfAt, type Quad, words } from "./format.js";
import { fiveBitCodes, PAIR_BITS, swapDigits, swapFifthBit } from "./swaps.js";

/** A word of top bits, and then the nibbles. */
function* fiveBits(k: Arithmetic, blocks: Blocks, offset: number): Iterable<Quad> {
  for (const { position, codes } of nibbles(k, blocks, offset + 4)) {
    yield { position, codes: k.i32.or(codes, spreadBits(k, blocks.word(offset), position / 4, 16)) };
  }
}

function fiveBitCodesAt(tops: number): Pick<Format, "range" | "quads" | "packed"> {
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

function signedBytes(offset: number, groupLength: number): Pick<Format, "groupLength" | "range" | "offset" | "quads"> {
  const quads: Format["quads"] = (_k, blocks) => inOrder(groupLength, (quad) => blocks.word(offset + 4 * quad));
  return { groupLength, range: [-128, 127], offset: 0, quads };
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
    const codes = i32.or(k.packed.shiftHalvesRightSigned(halves[0], 8), i32.and(halves[1], ~LOW_BYTES));
    yield { position: position + digit * apart, codes };
  }
}

const SHORT = { groupLength: 32, scale: halfAt(0) };
const WITH_MINIMUM = { ...SHORT, offset: 0, minimum: halfAt(2) };

export const LINEAR_FORMATS = {
  q1_0: {
    ...SHORT,
    fields: [HALF, words(4)],
    range: [0, 2],
    offset: 1,
    quads: (k, blocks, group) => inOrder(32, (quad) => spreadBits(k, blocks.word(2 + 4 * group), quad, 2)),
  },
  q2_0: {
    ...SHORT,
    fields: [HALF, words(4)],
    range: [0, 3],
    offset: 1,
    quads: (k, blocks, group) =>
      inOrder(32, (quad) => spreadPairs(k, blocks.word(2 + 8 * group + quad - (quad % 4)), quad % 4)),
  },
  q4_0: { ...SHORT, fields: [HALF, words(4)], range: [0, 15], offset: 8, quads: (k, blocks) => nibbles(k, blocks, 2) },
  q4_1: {
    ...WITH_MINIMUM,
    fields: [HALF, HALF, words(4)],
    range: [0, 15],
    quads: (k, blocks) => nibbles(k, blocks, 4),
  },
  q5_0: { ...SHORT, ...fiveBitCodesAt(2), fields: [HALF, words(5)], offset: 16 },
  q5_1: { ...WITH_MINIMUM, ...fiveBitCodesAt(4), fields: [HALF, HALF, words(5)] },
  q8_0: { ...signedBytes(2, 32), fields: [HALF, words(8)], scale: halfAt(0) },
  q8_1: { ...signedBytes(4, 32), fields: [HALF, HALF, words(8)], scale: halfAt(0) },
  q8_k: { ...signedBytes(4, 256), fields: [words(73)], scale: (k, blocks) => k.f32.fromBits(blocks.word(0)) },
  tq1_0: {
    fields: [words(13), HALF],
    groupLength: 256,
    range: [0, 2],
    offset: 1,
    scale: halfAt(52),
    *quads(k, blocks) {
      for (let byte = 0; byte < 32; byte += 4) yield* ternaryDigits(k, blocks.word(byte), 5, byte, 32);
      for (let byte = 0; byte < 16; byte += 4) yield* ternaryDigits(k, blocks.word(32 + byte), 5, 160 + byte, 16);
      yield* ternaryDigits(k, blocks.word(48), 4, 240, 4);
    },
  },
  tq2_0: {
    fields: [words(16), HALF],
    groupLength: 256,
    range: [0, 3],
    offset: 1,
    scale: halfAt(64),
    quads: (k, blocks) =>
      inOrder(256, (quad) => join(k, blocks, [[32 * (quad >> 5), 2 * ((quad >> 3) % 4), 2]], 4 * (quad % 8))),
  },
} satisfies Record<string, Format>;
