/** Blocks of 32 values with one scale. Each step rounds as the plain encoders do, so the bytes are the same. */
import type { Ints } from "../language/emitter.js";
import { type BlockEncoder, magnitudeBits, packBytes, reciprocal } from "./blocks.js";

export const q8_0: BlockEncoder = {
  cost: 0.4,
  spareVectors: 0,
  emit(k, blocks) {
    const { f32, i32 } = k;
    let peak = magnitudeBits(k, blocks.value(0));
    for (let i = 1; i < 32; i++) peak = i32.max(peak, magnitudeBits(k, blocks.value(i)));
    const scale = f32.div(f32.fromBits(peak), 127);
    blocks.storeScale(0, scale);
    const inverse = reciprocal(k, scale);
    const code = (i: number): Ints => {
      const scaled = f32.mul(blocks.value(i), inverse);
      // With the sign of the value, the float just below a half carries halves away from zero, and nothing less.
      const nudge = f32.fromBits(i32.or(i32.and(i32.bitsOf(scaled), 0x80000000), 0x3effffff));
      return i32.and(i32.fromFloats(f32.round(f32.add(scaled, nudge), "zero")), 255);
    };
    blocks.storeWords(2, 8, (word) => packBytes(k, (byte) => code(4 * word + byte)));
  },
};

export const q4_0: BlockEncoder = {
  cost: 0.4,
  spareVectors: 0,
  emit(k, blocks) {
    const { f32, i32 } = k;
    let peak = blocks.value(0);
    let greatest = magnitudeBits(k, peak);
    for (let i = 1; i < 32; i++) {
      const value = blocks.value(i);
      const magnitude = magnitudeBits(k, value);
      peak = f32.select(i32.compare(magnitude, "gt", greatest), value, peak);
      greatest = i32.max(greatest, magnitude);
    }
    const scale = f32.mul(peak, -1 / 8);
    blocks.storeScale(0, scale);
    const inverse = reciprocal(k, scale);
    const code = (i: number): Ints =>
      i32.min(i32.fromFloats(f32.round(f32.add(f32.mul(blocks.value(i), inverse), 8.5), "zero")), 15);
    const pair = (i: number): Ints => i32.or(code(i), i32.shiftLeft(code(i + 16), 4));
    blocks.storeWords(2, 4, (word) => packBytes(k, (byte) => pair(4 * word + byte)));
  },
};
