/** Blocks of one signed byte a value. Each step rounds to f32, which makes the bytes the same as ggml's. */
import {
  type BlockFormat,
  fields,
  peakIndex,
  peakMagnitude,
  readI32,
  readScale,
  reciprocal,
  roundAway,
  writeScale,
  writeU16,
} from "./format.js";

function signedByte(bytes: Uint8Array, at: number): number {
  return (bytes[at] << 24) >> 24;
}

function sumOfBytes(bytes: Uint8Array, at: number, count: number): number {
  let sum = 0;
  for (let i = 0; i < count; i++) sum += signedByte(bytes, at + i);
  return sum;
}

function decode32(scale: number, bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
  for (let i = 0; i < 32; i++) values[first + i] = signedByte(bytes, at + i) * scale;
}

/** Writes the bytes of 32 values, and returns their scale. */
function encode32(values: Float32Array, first: number, bytes: Uint8Array, at: number): number {
  const scale = Math.fround(peakMagnitude(values, first, 32) / 127);
  const inverse = reciprocal(scale);
  for (let i = 0; i < 32; i++) bytes[at + i] = roundAway(Math.fround(values[first + i] * inverse));
  return scale;
}

/** An f16 scale, then 32 bytes. */
export const q8_0: BlockFormat = {
  wideFields: fields(0, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    decode32(readScale(bytes, at), bytes, at + 2, values, first);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    return writeScale(encode32(values, first, bytes, at + 2), bytes, at);
  },
};

/** As q8_0, with the sum of the values in f16 after the scale. */
export const q8_1: BlockFormat = {
  wideFields: fields(0, 2, 2),
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    decode32(readScale(bytes, at), bytes, at + 4, values, first);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const scale = encode32(values, first, bytes, at + 4);
    const sum = Math.fround(sumOfBytes(bytes, at + 4, 32) * scale);
    return writeScale(scale, bytes, at) && writeScale(sum, bytes, at + 2);
  },
};

const wideScale = new Float32Array(1);
const wideScaleBits = new Int32Array(wideScale.buffer);

/** An f32 this large has no fraction, so adding it rounds halves to even. */
const ROUNDER = 3 * 2 ** 22;

/** An f32 scale, 256 bytes, then the sum of each 16 of them as an i16. */
export const q8_k: BlockFormat = {
  wideFields: [...fields(0, 4), ...fields(260, 2, 16)],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    wideScaleBits[0] = readI32(bytes, at);
    for (let i = 0; i < 256; i += 32) decode32(wideScale[0], bytes, at + 4 + i, values, first + i);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const inverse = reciprocal(values[peakIndex(values, first, 256)] / -127);
    for (let i = 0; i < 256; i++) {
      bytes[at + 4 + i] = Math.fround(Math.fround(values[first + i] * inverse) + ROUNDER) - ROUNDER;
    }
    for (let i = 0; i < 16; i++) writeU16(sumOfBytes(bytes, at + 4 + 16 * i, 16), bytes, at + 260 + 2 * i);
    wideScale[0] = reciprocal(inverse);
    writeU16(wideScaleBits[0], bytes, at);
    writeU16(wideScaleBits[0] >> 16, bytes, at + 2);
    return Number.isFinite(Math.fround(127 * wideScale[0]));
  },
};
