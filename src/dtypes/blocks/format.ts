// The interface of a block format, and what the formats share: f16 scales, absmax, and bit packing.
import { fromF16Bits, isFiniteF16, toF16Bits } from "../half.js";
import type { BitLayout, EncodingMethod } from "./methods.js";

type WideField = readonly [offset: number, width: number];

/** The scalar codec of one quantised type. Each call handles the block at byte `at`, and the values from `first`. */
export interface BlockFormat {
  /** What `encode` does without weights. A format that says so is also quantised by kernels. */
  readonly method?: EncodingMethod;
  /** The multi-byte fields of a block, which are byte-swapped in a big-endian file. */
  readonly wideFields: readonly WideField[];
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void;
  /**
   * The values must be finite. Returns false if the block's scale overflows.
   * @param weights The weight of each value's squared error, above zero.
   */
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean;
}

/** `count` fields of one width, `stride` bytes apart. */
export function fields(offset: number, width: number, count = 1, stride = width): WideField[] {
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

/** Stores an f16 scale. Returns false if it overflows. */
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

/** The index of the first value of largest magnitude. */
export function argAbsMax(values: Float32Array, first: number, count: number): number {
  let peak = first;
  let max = 0;
  for (let i = first; i < first + count; i++) {
    const magnitude = Math.abs(values[i]);
    if (magnitude > max) {
      max = magnitude;
      peak = i;
    }
  }
  return peak;
}

export function absMax(values: Float32Array, first: number, count: number): number {
  return Math.abs(values[argAbsMax(values, first, count)]);
}

/** Rounds halves away from zero, as C's roundf does, with no branch on the sign. */
export function roundHalfAway(value: number): number {
  const halves = (2 * value) | 0;
  return (halves + 1 + (halves >> 31)) >> 1;
}

/**
 * A `bits`-wide slice of every quant. From byte `offset`, each `run` bytes hold `run` quants in their lowest bits, the
 * next `run` quants in the bits above, and so on until the bytes are full.
 */
interface BitPlane {
  readonly offset: number;
  readonly bits: 1 | 2 | 4;
  readonly run: number;
}

/** Scratch space for one block's unpacked quants. */
export const quantBuffer = new Uint8Array(256);

/** Packs `count` quants, with their low bits in one plane and any high bits in a second. */
export function bitPlanes(count: number, low: BitPlane, high?: BitPlane): BitLayout {
  return {
    unpack(bytes: Uint8Array, at: number, quants: Uint8Array): void {
      quants.fill(0, 0, count);
      readPlane(low, 0, count, bytes, at, quants);
      if (high) readPlane(high, low.bits, count, bytes, at, quants);
    },
    pack(quants: Uint8Array, bytes: Uint8Array, at: number): void {
      writePlane(low, 0, count, quants, bytes, at);
      if (high) writePlane(high, low.bits, count, quants, bytes, at);
    },
  };
}

function readPlane(
  plane: BitPlane,
  lowBit: number,
  count: number,
  bytes: Uint8Array,
  at: number,
  quants: Uint8Array,
): void {
  const { offset, bits, run } = plane;
  const mask = (1 << bits) - 1;
  for (let quant = 0, start = at + offset; quant < count; start += run) {
    for (let shift = 0; shift < 8; shift += bits) {
      for (let i = 0; i < run; i++) quants[quant++] |= ((bytes[start + i] >> shift) & mask) << lowBit;
    }
  }
}

function writePlane(
  plane: BitPlane,
  lowBit: number,
  count: number,
  quants: Uint8Array,
  bytes: Uint8Array,
  at: number,
): void {
  const { offset, bits, run } = plane;
  const mask = (1 << bits) - 1;
  for (let first = 0, next = at + offset; first < count; first += (8 * run) / bits) {
    for (let i = 0; i < run; i++) {
      let byte = 0;
      for (let shift = 0, quant = first + i; shift < 8; shift += bits, quant += run) {
        byte |= ((quants[quant] >> lowBit) & mask) << shift;
      }
      bytes[next++] = byte;
    }
  }
}

/** Reads element `index` of the packed array of `bits`-bit integers at byte `at`. */
export function readBits(bytes: Uint8Array, at: number, bits: 1 | 2 | 4, index: number): number {
  const bit = index * bits;
  return (bytes[at + (bit >> 3)] >> (bit & 7)) & ((1 << bits) - 1);
}

export function writeBits(bytes: Uint8Array, at: number, bits: 1 | 2 | 4, index: number, value: number): void {
  const byte = at + ((index * bits) >> 3);
  const shift = (index * bits) & 7;
  bytes[byte] = (bytes[byte] & ~(((1 << bits) - 1) << shift)) | (value << shift);
}
