/** The ways in which formats pack small integers, undone for the four bytes of a lane at once. */
import type { Address, Arithmetic, Emitter, Ints } from "../language/emitter.js";
import { times } from "../loops.js";
import type { BitSwap, BlockReader, Quad } from "./format.js";

export const inEachByte = (value: number): number => value * 0x01010101;

/** Moves bit `from` to bit `to`, and keeps what the mask then covers. */
export function moveBits(k: Arithmetic, word: Ints, from: number, to: number, mask: number): Ints {
  if (from === to) return k.i32.and(word, mask);
  return k.i32.and(from > to ? k.i32.shiftRight(word, from - to) : k.i32.shiftLeft(word, to - from), mask);
}

/** So many bits of every byte of the word at an offset, from bit `shift` up. */
export type Plane = readonly [offset: number, shift: number, bits: number];

/** Joins planes into bytes, the first lowest. They are read `advance` bytes past their offsets. */
export function join(k: Arithmetic, blocks: BlockReader, planes: readonly Plane[], advance = 0): Ints {
  let joined: Ints | undefined;
  let filled = 0;
  for (const [offset, shift, bits] of planes) {
    const part = moveBits(k, blocks.word(offset + advance), shift, filled, inEachByte((2 ** bits - 1) << filled));
    joined = joined ? k.i32.or(joined, part) : part;
    filled += bits;
  }
  return joined as Ints;
}

export function* inOrder(length: number, codesOf: (quad: number) => Ints): Iterable<Quad> {
  for (let position = 0; position < length; position += 4) yield { position, quants: codesOf(position / 4) };
}

/** Codes whose bits lie in consecutive bytes of each plane. */
export function planar(k: Arithmetic, blocks: BlockReader, length: number, ...planes: Plane[]): Iterable<Quad> {
  return inOrder(length, (quad) => join(k, blocks, planes, 4 * quad));
}

/** The low nibbles of a word, and then the high ones, which lie `apart` weights further on. */
export function* nibblesOf(k: Arithmetic, word: Ints, position: number, apart: number): Iterable<Quad> {
  yield { position, quants: moveBits(k, word, 0, 0, inEachByte(15)) };
  yield { position: position + apart, quants: moveBits(k, word, 4, 0, inEachByte(15)) };
}

/** Bytes whose low nibbles are the first half of the codes, and whose high nibbles are the second. */
export function* nibbles(k: Arithmetic, blocks: BlockReader, offset: number, length = 32): Iterable<Quad> {
  for (let position = 0; position < length / 2; position += 4) {
    yield* nibblesOf(k, blocks.word(offset + position), position, length / 2);
  }
}

export function* lookedUp(k: Arithmetic, table: ArrayLike<number>, quads: Iterable<Quad>): Iterable<Quad> {
  for (const { position, quants: codes } of quads) yield { position, quants: k.packed.lookUp(table, codes) };
}

export function repeatByte(k: Arithmetic, word: Ints, byte: number): Ints {
  return k.packed.shuffleBytes(word, [byte, byte, byte, byte]);
}

/** Gives each bit of one of a word's eight nibbles a byte, which is `value` where the bit is set. */
export function spreadBits(k: Arithmetic, word: Ints, nibble: number, value: number): Ints {
  const copies = repeatByte(k, nibble % 2 ? k.i32.shiftRight(word, 4) : word, Math.floor(nibble / 2));
  return k.packed.lookUp(
    times(16, (bit) => (bit ? value : 0)),
    k.i32.and(copies, 0x08040201),
  );
}

/** Gives each pair of bits in one of a word's bytes a byte of its own, times `unit`. */
export function spreadPairs(k: Arithmetic, word: Ints, byte: number, unit = 1): Ints {
  const halves = spreadNibbles(k, word, [byte, byte, -1, -1], [-1, -1, byte, byte]);
  return k.packed.lookUp(
    times(16, (pair) => unit * (pair < 4 ? pair : pair >> 2)),
    k.i32.and(halves, 0x0c030c03),
  );
}

/** Gives each nibble in the first or second half of a word a byte. */
export function spreadHalf(k: Arithmetic, word: Ints, half: number): Ints {
  const [first, second] = [2 * half, 2 * half + 1];
  return k.i32.and(spreadNibbles(k, word, [first, -1, second, -1], [-1, first, -1, second]), inEachByte(15));
}

/** Puts the low or the high nibble of the bytes named at the bottom of each byte. What lies above is left over. */
function spreadNibbles(k: Arithmetic, word: Ints, low: readonly number[], high: readonly number[]): Ints {
  return k.i32.or(k.packed.shuffleBytes(word, low), k.packed.shuffleBytes(k.i32.shiftRight(word, 4), high));
}

/** Subtracts 32 from each byte of six bits, with no borrow from its neighbour. */
export function centred(k: Arithmetic, bytes: Ints): Ints {
  return k.i32.xor(k.i32.add(bytes, inEachByte(128 - 32)), inEachByte(128));
}

/** Packing may move bits about within a block, so that its codes take fewer instructions to read. */

/** Exchanges two planes of one width. The first must not lie lower in its bytes than the second. */
export function swapPlanes([upper, shift, bits]: Plane, [lower, lowerShift]: Plane): BitSwap {
  return { upper, lower, distance: shift - lowerShift, mask: inEachByte((2 ** bits - 1) << lowerShift) };
}

/** Moves each bit of a word to the position whose binary digits `high` and `low` are exchanged. */
export function swapDigits(offset: number, high: number, low: number): BitSwap {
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

export function swapFifthBit({ nibbles, tops, bit }: FiveBitPair): BitSwap {
  return swapPlanes([nibbles, 4, 1], [tops, bit, 1]);
}

export function fiveBitCodes(
  k: Arithmetic,
  blocks: BlockReader,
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
export function emitSwaps(k: Emitter, swaps: readonly BitSwap[], wordAt: (offset: number) => Address): void {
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
