import { type BlockFormat, peakIndex, readScale, reciprocal, writeScale } from "./format.js";
import { planes } from "./packing.js";
import { refinedByWeights } from "./refine.js";

/** The nearest of the levels -8 to 7, plus 8. Only +8 can fall outside them. */
function nibble(scaled: number): number {
  const level = Math.fround(Math.fround(scaled) + 8.5) | 0;
  return level - (level >> 4);
}

/** An f16 scale, then 16 bytes: byte i holds value i in its low half, and value i + 16 in its high half. */
export const q4_0: BlockFormat = refinedByWeights(-8, 7, planes(32, { offset: 2, bits: 4, run: 16 }), {
  wideFields: [[0, 2]],

  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    const scale = readScale(bytes, at);
    for (let i = 0; i < 16; i++) {
      const pair = bytes[at + 2 + i];
      values[first + i] = ((pair & 15) - 8) * scale;
      values[first + i + 16] = ((pair >> 4) - 8) * scale;
    }
  },

  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    // The scale's sign puts the peak on -8, the level that has no positive twin.
    const scale = Math.fround(values[peakIndex(values, first, 32)] / -8);
    const inverse = reciprocal(scale);
    for (let i = 0; i < 16; i++) {
      bytes[at + 2 + i] = nibble(values[first + i] * inverse) | (nibble(values[first + i + 16] * inverse) << 4);
    }
    return writeScale(scale, bytes, at);
  },
});
