/**
 * Bit manipulation for quantised formats, on the four bytes of a lane at once: unpacking bit planes and nibbles to
 * quads, and the delta swaps by which packing rearranges five- and six-bit quants to unpack in fewer instructions.
 */
import type { Address, Arithmetic, Emitter, Ints } from "../language/emitter.js";
import { times } from "../loops.js";
import type { BitSwap, BlockReader, Quad } from "./format.js";

export const inEachByte = (value: number): number => value * 0x01010101;

/** Shifts bit `from` to bit `to`, and applies the mask. */
export function moveBits(k: Arithmetic, word: Ints, from: number, to: number, mask: number): Ints {
  if (from === to) return k.i32.and(word, mask);
  return k.i32.and(from > to ? k.i32.shiftRight(word, from - to) : k.i32.shiftLeft(word, to - from), mask);
}

/** A bit field in every byte of the word at `offset`. */
export type BitPlane = readonly [offset: number, shift: number, bits: number];

/** Concatenates planes within each byte, the first lowest. Each is read `advance` bytes past its offset. */
export function joinPlanes(k: Arithmetic, blocks: BlockReader, planes: readonly BitPlane[], advance = 0): Ints {
  let joined: Ints | undefined;
  let filled = 0;
  for (const [offset, shift, bits] of planes) {
    const part = moveBits(k, blocks.word(offset + advance), shift, filled, inEachByte((2 ** bits - 1) << filled));
    joined = joined ? k.i32.or(joined, part) : part;
    filled += bits;
  }
  return joined as Ints;
}

export function* inOrder(length: number, quantsOf: (quad: number) => Ints): Iterable<Quad> {
  for (let position = 0; position < length; position += 4) yield { position, quants: quantsOf(position / 4) };
}

/** Consecutive quants whose bits lie in consecutive bytes of each plane. */
export function planar(k: Arithmetic, blocks: BlockReader, length: number, ...planes: BitPlane[]): Iterable<Quad> {
  return inOrder(length, (quad) => joinPlanes(k, blocks, planes, 4 * quad));
}

/** The low nibbles of a word, and then the high ones, which lie `apart` weights further on. */
export function* nibblesOf(k: Arithmetic, word: Ints, position: number, apart: number): Iterable<Quad> {
  yield { position, quants: moveBits(k, word, 0, 0, inEachByte(15)) };
  yield { position: position + apart, quants: moveBits(k, word, 4, 0, inEachByte(15)) };
}

/** Bytes whose low nibbles are the first half of the quants, and whose high nibbles are the second. */
export function* nibbles(k: Arithmetic, blocks: BlockReader, offset: number, length = 32): Iterable<Quad> {
  for (let position = 0; position < length / 2; position += 4) {
    yield* nibblesOf(k, blocks.word(offset + position), position, length / 2);
  }
}

export function* lookedUp(k: Arithmetic, table: ArrayLike<number>, quads: Iterable<Quad>): Iterable<Quad> {
  for (const { position, quants } of quads) yield { position, quants: k.packed.lookUp(table, quants) };
}

export function repeatByte(k: Arithmetic, word: Ints, byte: number): Ints {
  return k.packed.shuffleBytes(word, [byte, byte, byte, byte]);
}

/** Spreads the bits of one of a word's eight nibbles to four bytes, each `value` or zero. */
export function spreadBits(k: Arithmetic, word: Ints, nibble: number, value: number): Ints {
  const copies = repeatByte(k, nibble % 2 ? k.i32.shiftRight(word, 4) : word, Math.floor(nibble / 2));
  return k.packed.lookUp(
    times(16, (bit) => (bit ? value : 0)),
    k.i32.and(copies, 0x08040201),
  );
}

/** Spreads the 2-bit fields of one of a word's bytes to four bytes, each times `unit`. */
export function spreadPairs(k: Arithmetic, word: Ints, byte: number, unit = 1): Ints {
  const halves = spreadNibbles(k, word, [byte, byte, -1, -1], [-1, -1, byte, byte]);
  return k.packed.lookUp(
    times(16, (pair) => unit * (pair < 4 ? pair : pair >> 2)),
    k.i32.and(halves, 0x0c030c03),
  );
}

/** Spreads the nibbles of the low or high half of a word to four bytes. */
export function spreadHalf(k: Arithmetic, word: Ints, half: number): Ints {
  const [first, second] = [2 * half, 2 * half + 1];
  return k.i32.and(spreadNibbles(k, word, [first, -1, second, -1], [-1, first, -1, second]), inEachByte(15));
}

/** Shuffles the named bytes' low or high nibbles to the bottom of each byte. The caller must mask the bits above. */
function spreadNibbles(k: Arithmetic, word: Ints, low: readonly number[], high: readonly number[]): Ints {
  return k.i32.or(k.packed.shuffleBytes(word, low), k.packed.shuffleBytes(k.i32.shiftRight(word, 4), high));
}

/** Subtracts 32 from each byte of six bits, with no borrow from its neighbour. */
export function centred(k: Arithmetic, bytes: Ints): Ints {
  return k.i32.xor(k.i32.add(bytes, inEachByte(128 - 32)), inEachByte(128));
}

/** Swaps two planes of equal width. The first's shift must be at least the second's. */
export function swapPlanes([upper, shift, bits]: BitPlane, [lower, lowerShift]: BitPlane): BitSwap {
  return { upper, lower, distance: shift - lowerShift, mask: inEachByte((2 ** bits - 1) << lowerShift) };
}

/** Permutes a word's bits by exchanging bits `high` and `low` of each one's index: a step of a bit-matrix transpose. */
export function swapIndexBits(offset: number, high: number, low: number): BitSwap {
  let mask = 0;
  for (let bit = 0; bit < 32; bit++) if (!((bit >> high) & 1) && (bit >> low) & 1) mask |= 1 << bit;
  return { upper: offset, lower: offset, distance: 2 ** high - 2 ** low, mask };
}

/**
 * Two quads of five-bit quants: the nibbles of a word, and bits `bit` and `bit + 4` of each byte in a word of fifth
 * bits. After `swapFifthBit`, the first quad needs only a mask.
 */
export interface FiveBitPair {
  readonly nibbles: number;
  readonly high: number;
  readonly bit: number;
}

export function swapFifthBit({ nibbles, high, bit }: FiveBitPair): BitSwap {
  return swapPlanes([nibbles, 4, 1], [high, bit, 1]);
}

export function fiveBitQuants(
  k: Arithmetic,
  blocks: BlockReader,
  { nibbles, high, bit }: FiveBitPair,
  second: boolean,
): Ints {
  if (!second) return moveBits(k, blocks.word(nibbles), 0, 0, inEachByte(0b11111));
  const middle = moveBits(k, blocks.word(nibbles), 4, 0, inEachByte(0b01110));
  return k.i32.or(middle, moveBits(k, blocks.word(high), bit, 0, inEachByte(0b10001)));
}

/** The order in which `swapIndexBits` leaves the four pairs of fifth bits. */
export const PAIR_BITS = [0, 2, 1, 3];

/** Emits the swaps for one block of a panel, in place. */
export function emitSwaps(k: Emitter, swaps: readonly BitSwap[], wordAt: (offset: number) => Address): void {
  const { i32 } = k;
  const words = new Map<number, Ints>();
  const word = (offset: number): Ints => {
    if (!words.has(offset)) words.set(offset, i32.load("i32", wordAt(offset)));
    return words.get(offset) as Ints;
  };
  for (const [index, { upper, lower, distance, mask }] of swaps.entries()) {
    const difference = i32.and(i32.xor(i32.shiftRight(word(upper), distance), word(lower)), mask);
    words.set(lower, i32.xor(word(lower), difference));
    words.set(upper, i32.xor(word(upper), i32.shiftLeft(difference, distance)));
    for (const offset of new Set([upper, lower])) {
      const isDone = !swaps.slice(index + 1).some((later) => later.upper === offset || later.lower === offset);
      if (isDone) i32.store("i32", wordAt(offset), word(offset));
    }
  }
}

/** Undoes the swaps in consecutive plain blocks. */
export function undoSwaps(swaps: readonly BitSwap[], blockBytes: number, bytes: Uint8Array): void {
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
