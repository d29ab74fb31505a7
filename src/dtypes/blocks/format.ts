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
