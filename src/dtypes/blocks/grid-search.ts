/**
 * Fits a block of a grid type, for the least weighted squared error. Each group finds the scale that it would like, by
 * rounding and then solving. The largest sets the block's unit, each group takes the better of the two odd multiples
 * of the unit around its wish, and last the unit is solved for again.
 */
import { type BlockFormat, peakMagnitude } from "./format.js";
import { GridCodes, type GridRounding } from "./grid-rounding.js";
import { EQUAL_WEIGHTS, multipleBelow } from "./search.js";

/** A wish this near to a scale code takes it untried, which saves time and adds under 1% to the error. */
const NEAR = 0.3;

export class GridSearch {
  /** The result of the last fit. A value is `unit * (2 * scale code + 1) * level`. */
  readonly codes = new GridCodes();
  readonly scaleCodes = new Uint8Array(16);
  unit = 0;

  private readonly rounding: GridRounding;
  private readonly groupLength: number;
  private readonly topScaleCode: number;
  private readonly topLevel: number;
  private readonly typicalLevel: number;
  private readonly values = new Float32Array(256);
  private weights: Float32Array = EQUAL_WEIGHTS;
  private readonly trial = new GridCodes();
  private readonly wanted = new Float64Array(16);

  // Weighted sums over a group, of values (x) and of the levels (q) that the last rounding chose.
  private sumQQ = 0;
  private sumXQ = 0;

  constructor(rounding: GridRounding, groupLength: number, topScaleCode: number) {
    const { grid } = rounding;
    this.rounding = rounding;
    this.groupLength = groupLength;
    this.topScaleCode = topScaleCode;
    this.topLevel = grid.reduce((top, level) => Math.max(top, level));
    this.typicalLevel = Math.sqrt(grid.reduce((sum, level) => sum + level * level, 0) / grid.length);
  }

  fit(values: Float32Array, first: number, weights: Float32Array = EQUAL_WEIGHTS): void {
    const { groupLength, topScaleCode, wanted } = this;
    const groups = 256 / groupLength;
    this.values.set(values.subarray(first, first + 256));
    this.weights = weights;
    let greatest = 0;
    for (let group = 0; group < groups; group++) {
      wanted[group] = this.bestScale(group * groupLength);
      greatest = Math.max(greatest, wanted[group]);
    }

    const unit = greatest / (2 * topScaleCode + 1);
    let blockXQ = 0;
    let blockQQ = 0;
    for (let group = 0, start = 0; group < groups; group++, start += groupLength) {
      const below = multipleBelow(wanted[group] - unit, 2 * unit, 0, topScaleCode);
      const position = unit === 0 ? 0 : (wanted[group] / unit - 1) / 2;
      const last = position < below + NEAR ? below : below + 1;
      let leastError = Number.POSITIVE_INFINITY;
      let keptXQ = 0;
      let keptQQ = 0;
      for (let code = position > below + 1 - NEAR ? last : below; code <= last; code++) {
        const multiple = 2 * code + 1;
        this.round(start, unit * multiple);
        const error = multiple * (unit * multiple * this.sumQQ - 2 * this.sumXQ);
        if (error >= leastError) continue;
        leastError = error;
        keptXQ = multiple * this.sumXQ;
        keptQQ = multiple * multiple * this.sumQQ;
        this.scaleCodes[group] = code;
        this.keepTrial(start);
      }
      blockXQ += keptXQ;
      blockQQ += keptQQ;
    }
    this.unit = Math.max(0, blockXQ / blockQQ);
  }

  /** Starts once from the group's peak and once from its spread, and keeps the better. */
  private bestScale(start: number): number {
    const { values, weights, groupLength } = this;
    let sum1 = 0;
    let sumXX = 0;
    for (let i = start; i < start + groupLength; i++) {
      sum1 += weights[i];
      sumXX += weights[i] * values[i] * values[i];
    }
    const byPeak = peakMagnitude(values, start, groupLength) / this.topLevel;
    const bySpread = Math.sqrt(sumXX / sum1) / this.typicalLevel;
    let best = byPeak;
    let greatestGain = 0;
    for (let trial = 0; trial < 2; trial++) {
      this.round(start, trial === 0 ? byPeak : bySpread);
      const scale = this.sumXQ / this.sumQQ;
      if (scale > 0 && scale * this.sumXQ > greatestGain) {
        greatestGain = scale * this.sumXQ;
        best = scale;
      }
    }
    return best;
  }

  private round(start: number, scale: number): void {
    const { values, weights, trial } = this;
    const end = start + this.groupLength;
    this.rounding.round(values, weights, start, end, scale === 0 ? 0 : 1 / scale, trial);
    let sumQQ = 0;
    let sumXQ = 0;
    for (let i = start; i < end; i++) {
      const weighted = weights[i] * trial.levels[i];
      sumQQ += weighted * trial.levels[i];
      sumXQ += weighted * values[i];
    }
    this.sumQQ = sumQQ;
    this.sumXQ = sumXQ;
  }

  private keepTrial(start: number): void {
    const { codes, trial } = this;
    const { width } = this.rounding;
    const end = start + this.groupLength;
    for (let i = start / width; i < end / width; i++) codes.entries[i] = trial.entries[i];
    for (let i = start >> 3; i < end >> 3; i++) codes.signs[i] = trial.signs[i];
  }
}

/** An encoder that makes its search on first use, and stores each fit with `pack`, which says whether the unit fitted. */
export function gridEncoder(
  makeSearch: () => GridSearch,
  pack: (fit: GridSearch, bytes: Uint8Array, at: number) => boolean,
): BlockFormat["encode"] {
  let search: GridSearch | undefined;
  return (values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean => {
    search ??= makeSearch();
    search.fit(values, first, weights);
    return pack(search, bytes, at);
  };
}
