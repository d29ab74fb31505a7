/**
 * Fits a group of values with `scale * level - offset`, for the least weighted squared error. Rounding to the nearest
 * levels and solving for the best scale are each easy given the other, so a search rounds at a few trial scales, solves
 * after each, and keeps the best.
 */
import { peakIndex } from "./format.js";

/** Whole levels meet at multiples of a half, so a table with a slot for each half finds the nearest with no search. */
const SLOTS = 640;
const ZERO_SLOT = SLOTS / 2;

function slotOf(position: number): number {
  if (position < 0) return 0;
  return position < SLOTS ? position | 0 : SLOTS - 1;
}

export function wholeLevels(least: number, greatest: number): Int8Array {
  return Int8Array.from({ length: greatest - least + 1 }, (_, code) => least + code);
}

/** The weights under which every value of a block matters equally. */
export const EQUAL_WEIGHTS = new Float32Array(256).fill(1);

/** Works on one group at a time: `load` it, fit it or compare choices by `errorAt`, then `writeCodes`. */
export class GroupSearch {
  /** The result of the last fit. */
  scale = 0;
  offset = 0;

  private readonly values: Float32Array;
  private readonly weights: Float32Array;
  private readonly topLevel: number;
  private readonly codeBySlot = new Uint8Array(SLOTS);
  private readonly levelBySlot = new Float64Array(SLOTS);

  // Weighted sums over the group, of 1, of values (x) and of the levels (q) that the last rounding chose.
  private sum1 = 0;
  private sumX = 0;
  private sumQ = 0;
  private sumQQ = 0;
  private sumXQ = 0;

  /** @param levels What each code is worth, in rising order. */
  constructor(levels: Int8Array, length: number) {
    this.values = new Float32Array(length);
    this.weights = new Float32Array(length);
    this.topLevel = levels[levels.length - 1];
    for (let slot = 0, code = 0; slot < SLOTS; slot++) {
      if (code + 1 < levels.length && slot - ZERO_SLOT >= levels[code] + levels[code + 1]) code++;
      this.codeBySlot[slot] = code;
      this.levelBySlot[slot] = levels[code];
    }
  }

  load(values: Float32Array, first: number, weights: Float32Array, firstWeight: number): void {
    let sum1 = 0;
    let sumX = 0;
    for (let i = 0; i < this.values.length; i++) {
      const value = values[first + i];
      const weight = weights[firstWeight + i];
      this.values[i] = value;
      this.weights[i] = weight;
      sum1 += weight;
      sumX += weight * value;
    }
    this.sum1 = sum1;
    this.sumX = sumX;
  }

  /** Fits a scale of either sign, with no offset. Each trial puts the group's peak on one of `landings`. */
  fitScale(landings: Float64Array): void {
    const peak = this.values[peakIndex(this.values, 0, this.values.length)];
    this.scale = peak / landings[0];
    this.offset = 0;
    let leastError = 0;
    for (let trial = 0; trial < landings.length; trial++) {
      this.round(peak / landings[trial], 0);
      const scale = this.sumXQ / this.sumQQ;
      // A group without weight makes this NaN, and so keeps the first guess.
      const error = -scale * this.sumXQ;
      if (error < leastError) {
        leastError = error;
        this.scale = scale;
      }
    }
  }

  /**
   * Fits a scale and an offset, neither negative, to levels that start at zero. Each trial lets the group's range
   * overhang the levels at the bottom and at the top, by a pair of `overhangs`, in steps.
   */
  fitScaleAndOffset(overhangs: Float64Array): void {
    let least = 0;
    let greatest = this.values[0];
    for (let i = 0; i < this.values.length; i++) {
      if (this.values[i] < least) least = this.values[i];
      if (this.values[i] > greatest) greatest = this.values[i];
    }
    this.scale = (greatest - least) / this.topLevel;
    this.offset = -least;
    let leastError = Number.POSITIVE_INFINITY;
    for (let trial = 0; trial < overhangs.length; trial += 2) {
      const step = (greatest - least) / (this.topLevel + overhangs[trial] + overhangs[trial + 1]);
      this.round(step, -least - overhangs[trial] * step);
      const { sum1, sumX, sumQ, sumQQ, sumXQ } = this;
      const spread = sum1 * sumQQ - sumQ * sumQ;
      // With every value on one level, no line is the best.
      if (spread <= 1e-9 * sum1 * sumQQ) continue;
      const offset = Math.max(0, (sumQ * sumXQ - sumQQ * sumX) / spread);
      const scale = (sumXQ + offset * sumQ) / sumQQ;
      const error = this.errorOfRounded(scale, offset);
      if (error < leastError) {
        leastError = error;
        this.scale = scale;
        this.offset = offset;
      }
    }
  }

  /** The error of encoding with this scale and offset, less a constant of the group. */
  errorAt(scale: number, offset: number): number {
    this.round(scale, offset);
    return this.errorOfRounded(scale, offset);
  }

  writeCodes(scale: number, offset: number, codes: Uint8Array, first: number): void {
    const { values, codeBySlot } = this;
    const slope = scale === 0 ? 0 : 2 / scale;
    const origin = ZERO_SLOT + offset * slope;
    for (let i = 0; i < values.length; i++) codes[first + i] = codeBySlot[slotOf(values[i] * slope + origin)];
  }

  private round(scale: number, offset: number): void {
    const { values, weights, levelBySlot } = this;
    const slope = scale === 0 ? 0 : 2 / scale;
    const origin = ZERO_SLOT + offset * slope;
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

  private errorOfRounded(scale: number, offset: number): number {
    const fromScale = scale * (scale * this.sumQQ - 2 * (this.sumXQ + offset * this.sumQ));
    return fromScale + offset * (offset * this.sum1 + 2 * this.sumX);
  }
}

/** The stored multiple of `unit` at or just under `wanted`, leaving room within the limits for the one above it. */
export function multipleBelow(wanted: number, unit: number, least: number, greatest: number): number {
  return unit === 0 ? 0 : Math.min(Math.max(Math.floor(wanted / unit), least), greatest - 1);
}
