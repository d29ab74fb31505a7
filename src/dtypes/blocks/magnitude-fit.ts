// How q6_k chooses scales without importance. It holds output layers, whose large weights tend to meet large
// activations, so each value's error counts by its square. The trials and the f32 rounding are those of ggml.
import { peakIndex } from "./format.js";

const { fround } = Math;
const GROUP = 16;
/** The peak lands on the lowest level first, and then on each tenth to either side of that. */
const LANDINGS = [0, ...Array.from({ length: 19 }, (_, i) => i - 9).filter(Boolean)].map(
  (tenths) => -fround(32 + fround(fround(0.1) * tenths)),
);
const NEGLIGIBLE = 1e-15;
const ROUNDER = 1.5 * 2 ** 23;

/** Ties go to even. */
export function nearest(value: number, least: number, most: number): number {
  return Math.max(least, Math.min(most, fround(fround(value) + ROUNDER) - ROUNDER));
}

export function fitByMagnitude(values: Float32Array, first: number): number {
  const peak = values[peakIndex(values, first, GROUP)];
  if (Math.abs(peak) < NEGLIGIBLE) return 0;
  let [scale, gain] = [0, 0];
  for (const landing of LANDINGS) {
    const inverse = fround(landing / peak);
    let cross = 0;
    let square = 0;
    for (let i = first; i < first + GROUP; i++) {
      const value = values[i];
      const weight = fround(value * value);
      const level = nearest(inverse * value, -32, 31);
      cross = fround(cross + fround(fround(weight * value) * level));
      square = fround(square + fround(fround(weight * level) * level));
    }
    if (square > 0 && (scale === 0 || fround(cross * cross) > fround(gain * square))) {
      scale = fround(cross / square);
      gain = fround(scale * cross);
    }
  }
  // Sums that overflow f32 leave the plain scale, which the block then refuses as too large.
  return Number.isFinite(scale) && scale !== 0 ? scale : peak / -32;
}
