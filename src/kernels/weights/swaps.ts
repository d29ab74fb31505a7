/** Packing may move bits about within a block, so that its codes take fewer instructions to read. */
import type { Address, Arithmetic, Emitter, Ints } from "../language/emitter.js";
import { inEachByte, moveBits, type Plane } from "./bits.js";
import type { Blocks, Swap } from "./format.js";

/** Exchanges two planes of one width. The first must not lie lower in its bytes than the second. */
export function swapPlanes([upper, shift, bits]: Plane, [lower, lowerShift]: Plane): Swap {
  return { upper, lower, distance: shift - lowerShift, mask: inEachByte((2 ** bits - 1) << lowerShift) };
}

/** Moves each bit of a word to the position whose binary digits `high` and `low` are exchanged. */
export function swapDigits(offset: number, high: number, low: number): Swap {
  let mask = 0;
  for (let bit = 0; bit < 32; bit++) if (!((bit >> high) & 1) && (bit >> low) & 1) mask |= 1 << bit;
  return { upper: offset, lower: offset, distance: 2 ** high - 2 ** low, mask };
}

/**
 * Two quads of five-bit codes: the nibbles of a word, and bits `bit` and `bit + 4` of each byte in a word of top bits.
 * After one swap, the first quad needs only a mask.
 */
export interface FiveBitPair {
  readonly nibbles: number;
  readonly tops: number;
  readonly bit: number;
}

export function swapFifthBit({ nibbles, tops, bit }: FiveBitPair): Swap {
  return swapPlanes([nibbles, 4, 1], [tops, bit, 1]);
}

export function fiveBitCodes(
  k: Arithmetic,
  blocks: Blocks,
  { nibbles, tops, bit }: FiveBitPair,
  second: boolean,
): Ints {
  if (!second) return moveBits(k, blocks.word(nibbles), 0, 0, inEachByte(0b11111));
  const middle = moveBits(k, blocks.word(nibbles), 4, 0, inEachByte(0b01110));
  return k.i32.or(middle, moveBits(k, blocks.word(tops), bit, 0, inEachByte(0b10001)));
}

/** Exchanging digits leaves four pairs of top bits in this order. */
export const PAIR_BITS = [0, 2, 1, 3];

/** Makes the swaps in a panel's block. */
export function emitSwaps(k: Emitter, swaps: readonly Swap[], wordAt: (offset: number) => Address): void {
  const { i32 } = k;
  const held = new Map<number, Ints>();
  const word = (offset: number): Ints => {
    if (!held.has(offset)) held.set(offset, i32.load("i32", wordAt(offset)));
    return held.get(offset) as Ints;
  };
  for (const [index, { upper, lower, distance, mask }] of swaps.entries()) {
    const difference = i32.and(i32.xor(i32.shiftRight(word(upper), distance), word(lower)), mask);
    held.set(lower, i32.xor(word(lower), difference));
    held.set(upper, i32.xor(word(upper), i32.shiftLeft(difference, distance)));
    for (const offset of new Set([upper, lower])) {
      const isDone = !swaps.slice(index + 1).some((later) => later.upper === offset || later.lower === offset);
      if (isDone) i32.store("i32", wordAt(offset), word(offset));
    }
  }
}

/** Undoes them in consecutive blocks. */
export function undoSwaps(swaps: readonly Swap[], blockBytes: number, bytes: Uint8Array): void {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const flip = (at: number, bits: number): void => view.setInt32(at, view.getInt32(at, true) ^ bits, true);
  const reversed = swaps.toReversed();
  for (let block = 0; block < bytes.length; block += blockBytes) {
    for (const { upper, lower, distance, mask } of reversed) {
      const difference =
        ((view.getInt32(block + upper, true) >>> distance) ^ view.getInt32(block + lower, true)) & mask;
      flip(block + lower, difference);
      flip(block + upper, difference << distance);
    }
  }
}
