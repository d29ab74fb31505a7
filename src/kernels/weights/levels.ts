/** Types whose nibbles choose among sixteen unevenly spaced levels. */
import { FP4_LEVELS, IQ4_LEVELS } from "../../dtypes/blocks/codebooks.js";
import type { Arithmetic, Floats, Ints } from "../language/emitter.js";
import { centred, lookedUp, moveBits, nibbles, spreadHalf, spreadPairs } from "./bits.js";
import { BYTE, type Format, HALF, halfAt, words } from "./format.js";

/** The nibbles of consecutive runs of this length, from `start`. Adding `offset` to the levels gives the codes. */
function levels(
  values: ArrayLike<number>,
  offset: number,
  start: number,
  length: number,
): Pick<Format, "range" | "offset" | "quads"> {
  const codes = Array.from(values, (value) => value + offset);
  return {
    range: [Math.min(...codes), Math.max(...codes)],
    offset,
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
  iq4_nl: { ...levels(IQ4_LEVELS, 0, 2, 32), fields: [HALF, words(4)], groupLength: 32, scale: halfAt(0) },
  iq4_xs: {
    ...levels(IQ4_LEVELS, 0, 8, 32),
    fields: [HALF, HALF, words(33)],
    groupLength: 256,
    scale: halfAt(0),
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
} satisfies Record<string, Format>;
