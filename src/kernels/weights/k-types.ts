/** Blocks of 256 with evenly spaced levels, whose sub-blocks scale them by small integers. */
import { times } from "../loops.js";
import { centred, inOrder, join, type Plane, planar } from "./bits.js";
import { type Factors, type Format, HALF, halfAt, words } from "./format.js";
import { type FiveBitPair, fiveBitCodes, PAIR_BITS, swapDigits, swapFifthBit, swapPlanes } from "./swaps.js";

/** Each 32 bytes hold 128 pairs of bits: the lowest pair of every byte first. For a sub-block of 16. */
const pairs = (offset: number, index: number): Plane => [offset + 32 * (index >> 3) + 16 * (index % 2), index & 6, 2];

/** Each 32 bytes hold two sub-blocks of 32. */
const nibbles = (offset: number, index: number): Plane => [offset + 32 * (index >> 1), 4 * (index % 2), 4];

/** The first four are the low bits of a word. The others have its top bits, above a nibble of the word at 12. */
function sixBits(offset: number, nibbleShift: number): Factors {
  const low: Plane = [12, nibbleShift, 4];
  return (k, blocks, four) => join(k, blocks, four === 0 ? [[offset, 0, 6]] : [low, [offset, 6, 2]]);
}

const WITH_SIX_BIT_MINIMUMS = {
  groupLength: 256,
  offset: 0,
  scale: halfAt(0),
  minimum: halfAt(2, -1),
  subBlocks: { length: 32, scales: sixBits(4, 0), minimums: sixBits(8, 4) },
};

const fiveBitPair = (pair: number, quad: number): FiveBitPair => ({
  nibbles: 48 + 32 * pair + 4 * quad,
  tops: 16 + 4 * quad,
  bit: PAIR_BITS[pair],
});

const PACKED_Q5: Format["packed"] = {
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
const PACKED_Q6: Format["packed"] = {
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
    fields: [words(20), HALF, HALF],
    groupLength: 256,
    range: [0, 3],
    offset: 0,
    scale: halfAt(80),
    minimum: halfAt(82, -1),
    subBlocks: {
      length: 16,
      scales: (k, blocks, four) => join(k, blocks, [[4 * four, 0, 4]]),
      minimums: (k, blocks, four) => join(k, blocks, [[4 * four, 4, 4]]),
    },
    quads: (k, blocks, index) => planar(k, blocks, 16, pairs(16, index)),
  },
  q3_k: {
    fields: [words(27), HALF],
    groupLength: 256,
    range: [0, 7],
    offset: 4,
    scale: halfAt(108),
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
    fields: [HALF, HALF, words(35)],
    range: [0, 15],
    quads: (k, blocks, index) => planar(k, blocks, 32, nibbles(16, index)),
  },
  q5_k: {
    ...WITH_SIX_BIT_MINIMUMS,
    fields: [HALF, HALF, words(43)],
    range: [0, 31],
    quads: (k, blocks, index) => planar(k, blocks, 32, nibbles(48, index), [16, index, 1]),
    packed: PACKED_Q5,
  },
  q6_k: {
    fields: [words(52), HALF],
    groupLength: 256,
    range: [0, 63],
    offset: 32,
    scale: halfAt(208),
    subBlocks: { length: 16, scales: (_k, blocks, four) => blocks.word(192 + 4 * four) },
    quads: (k, blocks, index) =>
      planar(k, blocks, 16, [64 * (index >> 3) + 16 * (index % 4), index & 4, 4], pairs(128, index)),
    packed: PACKED_Q6,
  },
} satisfies Record<string, Format>;
