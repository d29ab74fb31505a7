// Fits a group of values (a sub-block, or a whole block of 32) with `scale * level - min`, by weighted least squares.
// Given a scale, the best levels are the nearest; given the levels, the best scale has a closed form. So the search
// rounds at a few trial scales, solves after each, and keeps the best.
import { argAbsMax } from "./format.js";

/** Midpoints of integer levels are multiples of 0.5, so a lookup table with a slot for each half gives the nearest. */
export const SLOTS = 640;
export const ZERO_SLOT = SLOTS / 2;

function slotOf(position: number): number {
  if (position < 0) return 0;
  return position < SLOTS ? position | 0 : SLOTS - 1;
}

/** The nearest of these ascending levels to each slot. */
export function slotQuants(levels: Int8Array): Uint8Array {
  let quant = 0;
  return new Uint8Array(SLOTS).map((_, slot) => {
    if (quant + 1 < levels.length && slot - ZERO_SLOT >= levels[quant] + levels[quant + 1]) quant++;
    return quant;
  });
}

export function integerLevels(low: number, high: number): Int8Array {
  return Int8Array.from({ length: high - low + 1 }, (_, quant) => low + quant);
}

export const UNIFORM_WEIGHTS: Float32Array = new Float32Array(256).fill(1);

/** Handles one group at a time: `load` it, fit it or compare candidates with `errorAt`, then `writeQuants`. */
export class GroupSearch {
  /** The result of the last fit. */
  scale = 0;
  min = 0;

  private readonly values: Float32Array;
  private readonly weights: Float32Array;
  private readonly maxLevel: number;
  private readonly quantBySlot: Uint8Array;
  private readonly levelBySlot: Float64Array;

  // Sums over the group, weighted by w, of the values (x) and of the levels (q) from the last rounding.
  private sumW = 0;
  private sumX = 0;
  private sumQ = 0;
  private sumQQ = 0;
  private sumXQ = 0;

  /** @param levels The value of each quant, in ascending order. */
  constructor(levels: Int8Array, length: number) {
    this.values = new Float32Array(length);
    this.weights = new Float32Array(length);
    this.maxLevel = levels[levels.length - 1];
    this.quantBySlot = slotQuants(levels);
    this.levelBySlot = new Float64Array(SLOTS).map((_, slot) => levels[this.quantBySlot[slot]]);
  }

  load(values: Float32Array, first: number, weights: Float32Array, firstWeight: number): void {
    let sumW = 0;
    let sumX = 0;
    for (let i = 0; i < this.values.length; i++) {
      const value = values[first + i];
      const weight = weights[firstWeight + i];
      this.values[i] = value;
      this.weights[i] = weight;
      sumW += weight;
      sumX += weight * value;
    }
    this.sumW = sumW;
    this.sumX = sumX;
  }

  /** Fits a scale of either sign, with no min. Each trial maps the peak (by magnitude) to one of `peakLevels`. */
  fitScale(peakLevels: Float64Array): void {
    const peak = this.values[argAbsMax(this.values, 0, this.values.length)];
    this.scale = peak / peakLevels[0];
    this.min = 0;
    let bestError = 0;
    for (let trial = 0; trial < peakLevels.length; trial++) {
      this.round(peak / peakLevels[trial], 0);
      const scale = this.sumXQ / this.sumQQ;
      // With all weights zero the error is NaN, so the initial scale stays.
      const error = -scale * this.sumXQ;
      if (error < bestError) {
        bestError = error;
        this.scale = scale;
      }
    }
  }

  /**
   * Fits a scale and a min, neither negative, to levels that start at zero. Each trial is a pair of `clipMargins`: how
   * many quantisation steps of the group's range are clipped at the bottom and at the top.
   */
  fitScaleAndMin(clipMargins: Float64Array): void {
    let low = 0;
    let high = this.values[0];
    for (let i = 0; i < this.values.length; i++) {
      if (this.values[i] < low) low = this.values[i];
      if (this.values[i] > high) high = this.values[i];
    }
    this.scale = (high - low) / this.maxLevel;
    this.min = -low;
    let bestError = Number.POSITIVE_INFINITY;
    for (let trial = 0; trial < clipMargins.length; trial += 2) {
      const step = (high - low) / (this.maxLevel + clipMargins[trial] + clipMargins[trial + 1]);
      this.round(step, -low - clipMargins[trial] * step);
      const { sumW, sumX, sumQ, sumQQ, sumXQ } = this;
      const determinant = sumW * sumQQ - sumQ * sumQ;
      // The normal equations are singular if every value rounds to the same level.
      if (determinant <= 1e-9 * sumW * sumQQ) continue;
      const min = Math.max(0, (sumQ * sumXQ - sumQQ * sumX) / determinant);
      const scale = (sumXQ + min * sumQ) / sumQQ;
      const error = this.errorOfRounded(scale, min);
      if (error < bestError) {
        bestError = error;
        this.scale = scale;
        this.min = min;
      }
    }
  }

  /** The weighted squared error with this scale and min, less the constant sum of w * x^2. */
  errorAt(scale: number, min: number): number {
    this.round(scale, min);
    return this.errorOfRounded(scale, min);
  }

  writeQuants(scale: number, min: number, quants: Uint8Array, first: number): void {
    const { values, quantBySlot } = this;
    const slope = scale === 0 ? 0 : 2 / scale;
    const origin = ZERO_SLOT + min * slope;
    for (let i = 0; i < values.length; i++) quants[first + i] = quantBySlot[slotOf(values[i] * slope + origin)];
  }

  private round(scale: number, min: number): void {
    const { values, weights, levelBySlot } = this;
    const slope = scale === 0 ? 0 : 2 / scale;
    const origin = ZERO_SLOT + min * slope;
    let sumQ = 0;
    let sumQQ = 0;
    let sumXQ = 0;
    for (let i = 0; i < values.length; i++) {
      const level = levelBySlot[slotOf(values[i] * slope + origin)];
      const weighted = weights[i] * level;
      sumQ += weighted;
      sumQQ += weighted * level;
      sumXQ += weighted * values[i];
    }
    this.sumQ = sumQ;
    this.sumQQ = sumQQ;
    this.sumXQ = sumXQ;
  }

  private errorOfRounded(scale: number, min: number): number {
    const scaleTerms = scale * (scale * this.sumQQ - 2 * (this.sumXQ + min * this.sumQ));
    return scaleTerms + min * (min * this.sumW + 2 * this.sumX);
  }
}

/** Rounds `scale / d` down to an integer in [low, high - 1], so that the caller can also try the next one. */
export function floorScale(scale: number, d: number, low: number, high: number): number {
  return d === 0 ? 0 : Math.min(Math.max(Math.floor(scale / d), low), high - 1);
}
