import { fromF16Bits, isFiniteF16, toF16Bits } from "../half.js";

type Field = readonly [offset: number, width: number];

/** One quantised format. Its functions handle the block at byte `at`, whose values start at index `first`. */
export interface BlockFormat {
  /** The offset and width of each number in a block that is wider than a byte. Big-endian files reverse these. */
  readonly wideFields: readonly Field[];
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void;
  /**
   * The values are finite. Returns false if they are too large for the block's scale.
   * @param weights How much each of the block's values matters: above 0, and at most 1.
   */
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean;
}

/** `count` fields of one width, `stride` bytes apart. */
export function fields(offset: number, width: number, count = 1, stride = width): Field[] {
  return Array.from({ length: count }, (_, i) => [offset + i * stride, width]);
}

export function readU16(bytes: Uint8Array, at: number): number {
  return bytes[at] | (bytes[at + 1] << 8);
}

export function readI32(bytes: Uint8Array, at: number): number {
  return readU16(bytes, at) | (readU16(bytes, at + 2) << 16);
}

export function writeU16(bits: number, bytes: Uint8Array, at: number): void {
  bytes[at] = bits;
  bytes[at + 1] = bits >> 8;
}

export function readScale(bytes: Uint8Array, at: number): number {
  return fromF16Bits(readU16(bytes, at));
}

/** Stores an f16 scale, and says whether it fitted. */
export function writeScale(scale: number, bytes: Uint8Array, at: number): boolean {
  const bits = toF16Bits(scale);
  writeU16(bits, bytes, at);
  return isFiniteF16(bits);
}

/** 1 / scale in f32, or 0 where that overflows, so that a block of zeros or subnormals encodes as zeros. */
export function reciprocal(scale: number): number {
  const inverse = Math.fround(1 / scale);
  return Number.isFinite(inverse) ? inverse : 0;
}

/** The index of the first value of greatest magnitude. */
export function peakIndex(values: Float32Array, first: number, count: number): number {
  let peak = first;
  let greatest = 0;
  for (let i = first; i < first + count; i++) {
    const magnitude = Math.abs(values[i]);
    if (magnitude > greatest) {
      greatest = magnitude;
      peak = i;
    }
  }
  return peak;
}

export function peakMagnitude(values: Float32Array, first: number, count: number): number {
  return Math.abs(values[peakIndex(values, first, count)]);
}

/** Rounds halves away from zero, as C's roundf does, with no branch on the sign. */
export function roundAway(value: number): number {
  const halves = (2 * value) | 0;
  return (halves + 1 + (halves >> 31)) >> 1;
}

/** How a list of small unsigned codes lies in the block at byte `at`. */
export interface Packing {
  unpack(bytes: Uint8Array, at: number, codes: Uint8Array): void;
  pack(codes: Uint8Array, bytes: Uint8Array, at: number): void;
}

/**
 * Some bits of every code. From `offset` on, each `run` bytes hold `run` codes in their lowest `bits` bits, the next
 * `run` codes in the bits above those, and so on until the bytes are full.
 */
export interface Plane {
  readonly offset: number;
  readonly bits: 1 | 2 | 4;
  readonly run: number;
}

/** One block's codes, on their way between its bytes and its values. */
export const blockCodes = new Uint8Array(256);

/** `count` codes, with their low bits in one plane, and any others in a second. */
export function planes(count: number, low: Plane, high?: Plane): Packing {
  return {
    unpack(bytes: Uint8Array, at: number, codes: Uint8Array): void {
      codes.fill(0, 0, count);
      readPlane(low, 0, count, bytes, at, codes);
      if (high) readPlane(high, low.bits, count, bytes, at, codes);
    },
    pack(codes: Uint8Array, bytes: Uint8Array, at: number): void {
      writePlane(low, 0, count, codes, bytes, at);
      if (high) writePlane(high, low.bits, count, codes, bytes, at);
    },
  };
}

function readPlane(plane: Plane, place: number, count: number, bytes: Uint8Array, at: number, codes: Uint8Array): void {
  const { offset, bits, run } = plane;
  const mask = (1 << bits) - 1;
  for (let code = 0, start = at + offset; code < count; start += run) {
    for (let shift = 0; shift < 8; shift += bits) {
      for (let i = 0; i < run; i++) codes[code++] |= ((bytes[start + i] >> shift) & mask) << place;
    }
  }
}

function writePlane(
  plane: Plane,
  place: number,
  count: number,
  codes: Uint8Array,
  bytes: Uint8Array,
  at: number,
): void {
  const { offset, bits, run } = plane;
  const mask = (1 << bits) - 1;
  for (let first = 0, next = at + offset; first < count; first += (8 * run) / bits) {
    for (let i = 0; i < run; i++) {
      let byte = 0;
      for (let shift = 0, code = first + i; shift < 8; shift += bits, code += run) {
        byte |= ((codes[code] >> place) & mask) << shift;
      }
      bytes[next++] = byte;
    }
  }
}

/** Item `index` of the list of `bits`-bit numbers that starts at byte `at`. */
export function item(bytes: Uint8Array, at: number, bits: 1 | 2 | 4, index: number): number {
  const bit = index * bits;
  return (bytes[at + (bit >> 3)] >> (bit & 7)) & ((1 << bits) - 1);
}

export function setItem(bytes: Uint8Array, at: number, bits: 1 | 2 | 4, index: number, value: number): void {
  const byte = at + ((index * bits) >> 3);
  const shift = (index * bits) & 7;
  bytes[byte] = (bytes[byte] & ~(((1 << bits) - 1) << shift)) | (value << shift);
}
