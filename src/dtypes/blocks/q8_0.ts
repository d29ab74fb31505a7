import { type BlockFormat, peakIndex, readScale, reciprocal, writeScale } from "./format.js";

/** Rounds halves away from zero, as C's roundf does, with no branch on the sign. */
function roundAway(value: number): number {
  const halves = (2 * value) | 0;
  return (halves + 1 + (halves >> 31)) >> 1;
}

/** An f16 scale, then 32 signed bytes. Each step rounds to f32, which makes the bytes the same as ggml's. */
export const q8_0: BlockFormat = {
  wideFields: [[0, 2]],

  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    for (let i = 0; i < 32; i++) values[first + i] = ((bytes[at + 2 + i] << 24) >> 24) * scale;
  },

  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    const scale = Math.fround(Math.abs(values[peakIndex(values, first, 32)]) / 127);
    const inverse = reciprocal(scale);
    for (let i = 0; i < 32; i++) bytes[at + 2 + i] = roundAway(Math.fround(values[first + i] * inverse));
    return writeScale(scale, bytes, at);
  },
};
