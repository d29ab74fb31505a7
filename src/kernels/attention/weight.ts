import type { Emitter, Floats } from "../language/emitter.js";

/** Adding this to a number from -127 to 0 rounds it to an integer, and leaves its biased exponent in the low bits. */
const ROUNDER = 1.5 * 2 ** 23 + 127;
/** The series of e^r, highest power first. */
const SERIES = [1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1];

/**
 * e^x for `x` up to 0, which takes a quarter less work than `exp`. It is exactly 1 at 0, keeps a NaN, and gives zero
 * in place of nearly all the subnormal results, which would be very slow to multiply.
 */
export function weightOf({ f32, i32 }: Emitter, x: Floats): Floats {
  const clamped = f32.max(-127 * Math.LN2, x);
  const biased = f32.mulAdd(clamped, Math.LOG2E, ROUNDER);
  const rest = f32.mulAdd(f32.sub(biased, ROUNDER), -Math.LN2, clamped);
  const series = SERIES.slice(1).reduce((sum, term) => f32.mulAdd(sum, rest, term), f32.of(SERIES[0]));
  return f32.mul(series, f32.fromBits(i32.shiftLeft(i32.bitsOf(biased), 23)));
}
