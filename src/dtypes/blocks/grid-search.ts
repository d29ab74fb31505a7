// The encoder of the grid types in i-quants.ts, in three layers. `GridSearch` finds a block's scales by weighted least
// squares. At each trial scale, a `GridRounding` chooses the signs or deltas. For each vector, `GridIndex` finds the
// nearest entry of the grid. kernels/encode/grid.ts takes the same steps in SIMD, so a change here needs its like there.
import { isFiniteF16, toF16Bits } from "../half.js";
import { absMax, type BlockFormat } from "./format.js";
import type { GridLayout } from "./methods.js";
import { floorScale, UNIFORM_WEIGHTS } from "./search.js";

/** A fitted scale this close to a storable one takes it untried, which saves time and adds under 1% of error. */
export const SNAP_DISTANCE = 0.3;

export interface GridMetrics {
  readonly maxLevel: number;
  readonly rmsLevel: number;
  /**
   * A point is searched for in fixed point: as a multiple of `1 / resolution`, of at most `limit` in size. Unweighted
   * distances are then exact, and fit a kernel's integers.
   */
  readonly resolution: number;
  readonly limit: number;
}

export function gridMetrics(grid: Int8Array): GridMetrics {
  const maxLevel = grid.reduce((max, level) => Math.max(max, level));
  const rmsLevel = Math.sqrt(grid.reduce((sum, level) => sum + level * level, 0) / grid.length);
  return { maxLevel, rmsLevel, resolution: 2 ** (13 - Math.ceil(Math.log2(maxLevel))), limit: 6 * maxLevel };
}

/**
 * Each sub-block's scale is fitted by rounding and then solving. The largest sets the base scale, and each sub-block
 * takes the better of the two nearest odd multiples of that. Last, the base scale is solved for again.
 */
class GridSearch {
  /** The result of the last fit. A value is `baseScale * (2 * subScale + 1) * level`. */
  readonly codes = new GridCodes();
  readonly subScales = new Uint8Array(16);
  baseScale = 0;

  private readonly rounding: GridRounding;
  private readonly width: number;
  private readonly subBlockLength: number;
  private readonly maxSubScale: number;
  private readonly maxLevel: number;
  private readonly rmsLevel: number;
  private readonly values = new Float32Array(256);
  private weights: Float32Array = UNIFORM_WEIGHTS;
  private readonly trial = new GridCodes();
  private readonly fitted = new Float64Array(16);

  // Weighted sums over a sub-block, of the values (x) and of the levels (q) from the last rounding.
  private sumQQ = 0;
  private sumXQ = 0;

  constructor(layout: GridLayout) {
    const metrics = gridMetrics(layout.grid());
    this.rounding = layout.deltaSpan ? iq1Rounding(layout, metrics, layout.deltaSpan) : signedRounding(layout, metrics);
    this.width = layout.width;
    this.subBlockLength = layout.subBlockLength;
    this.maxSubScale = layout.maxSubScale;
    this.maxLevel = metrics.maxLevel;
    this.rmsLevel = metrics.rmsLevel;
  }

  fit(values: Float32Array, first: number, weights: Float32Array = UNIFORM_WEIGHTS): void {
    const { subBlockLength, maxSubScale, fitted } = this;
    const subBlocks = 256 / subBlockLength;
    this.values.set(values.subarray(first, first + 256));
    this.weights = weights;
    let maxFitted = 0;
    for (let sub = 0; sub < subBlocks; sub++) {
      fitted[sub] = this.bestScale(sub * subBlockLength);
      maxFitted = Math.max(maxFitted, fitted[sub]);
    }

    const baseScale = maxFitted / (2 * maxSubScale + 1);
    let blockXQ = 0;
    let blockQQ = 0;
    for (let sub = 0, start = 0; sub < subBlocks; sub++, start += subBlockLength) {
      const below = floorScale(fitted[sub] - baseScale, 2 * baseScale, 0, maxSubScale);
      const position = baseScale === 0 ? 0 : (fitted[sub] / baseScale - 1) / 2;
      const last = position < below + SNAP_DISTANCE ? below : below + 1;
      let bestError = Number.POSITIVE_INFINITY;
      let bestXQ = 0;
      let bestQQ = 0;
      for (let code = position > below + 1 - SNAP_DISTANCE ? last : below; code <= last; code++) {
        const multiple = 2 * code + 1;
        this.round(start, baseScale * multiple);
        const error = multiple * (baseScale * multiple * this.sumQQ - 2 * this.sumXQ);
        if (error >= bestError) continue;
        bestError = error;
        bestXQ = multiple * this.sumXQ;
        bestQQ = multiple * multiple * this.sumQQ;
        this.subScales[sub] = code;
        this.keepTrial(start);
      }
      blockXQ += bestXQ;
      blockQQ += bestQQ;
    }
    this.baseScale = Math.max(0, blockXQ / blockQQ);
  }

  /** Tries one scale from the sub-block's absmax and one from its RMS, and returns the better least-squares fit. */
  private bestScale(start: number): number {
    const { values, weights, subBlockLength } = this;
    let sumW = 0;
    let sumXX = 0;
    for (let i = start; i < start + subBlockLength; i++) {
      sumW += weights[i];
      sumXX += weights[i] * values[i] * values[i];
    }
    const byAbsMax = absMax(values, start, subBlockLength) / this.maxLevel;
    const byRms = Math.sqrt(sumXX / sumW) / this.rmsLevel;
    let best = byAbsMax;
    let bestGain = 0;
    for (let trial = 0; trial < 2; trial++) {
      this.round(start, trial === 0 ? byAbsMax : byRms);
      const scale = this.sumXQ / this.sumQQ;
      if (scale > 0 && scale * this.sumXQ > bestGain) {
        bestGain = scale * this.sumXQ;
        best = scale;
      }
    }
    return best;
  }

  private round(start: number, scale: number): void {
    const { values, weights, trial } = this;
    const end = start + this.subBlockLength;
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
    const { codes, trial, width } = this;
    const end = start + this.subBlockLength;
    for (let i = start / width; i < end / width; i++) codes.entries[i] = trial.entries[i];
    for (let i = start >> 3; i < end >> 3; i++) codes.signs[i] = trial.signs[i];
  }
}

/** Builds the search on first use. */
export function gridEncoding(layout: GridLayout): Pick<BlockFormat, "method" | "encode"> {
  let search: GridSearch | undefined;
  return {
    method: { kind: "grid", ...layout },
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean {
      search ??= new GridSearch(layout);
      search.fit(values, first, weights);
      const { codes, subScales, baseScale } = search;
      const dBits = toF16Bits(layout.divisor * baseScale);
      layout.pack({ entries: codes.entries, signs: codes.signs, subScales, dBits }, bytes, at);
      return isFiniteF16(dBits);
    },
  };
}

/** A block's grid entries and signs, and the level that they give each value. */
class GridCodes {
  readonly entries = new Uint16Array(64);
  readonly signs = new Uint8Array(32);
  readonly levels = new Float32Array(256);
}

interface GridRounding {
  /** Rounds the block's values from `start` to `end`, each multiplied by `inverse`, to the grid. */
  round(values: Float32Array, weights: Float32Array, start: number, end: number, inverse: number, to: GridCodes): void;
}

const point = new Float64Array(256);

function toFixedPoint(value: number, { resolution, limit }: GridMetrics): number {
  return Math.floor(Math.min(Math.max(value, -limit), limit) * resolution + 0.5) * (1 / resolution);
}

/**
 * What to subtract from each of a vector's 8 coordinates so that, of entries that tie, the lexicographically first is
 * nearest. It is too little to reorder any others, and far more than the rounding errors of f64.
 */
function tieBreakers(width: number, { resolution, maxLevel }: GridMetrics): Float64Array {
  return Float64Array.from({ length: 8 }, (_, i) => 2 ** (-8 - (16 / width) * (i % width)) / (resolution * maxLevel));
}

/** For grids of magnitudes. */
function signedRounding({ grid: unpack, width, evenSigns }: GridLayout, metrics: GridMetrics): GridRounding {
  const grid = unpack();
  const nearest = new GridIndex(grid, width);
  const nudges = tieBreakers(width, metrics);
  return {
    round(values, weights, start, end, inverse, to): void {
      for (let first = start; first < end; first += 8) {
        let signs = 0;
        let odd = 0;
        for (let i = 0; i < 8; i++) {
          const negative = Number(values[first + i] < 0);
          signs |= negative << i;
          odd ^= negative;
          point[first + i] = toFixedPoint(Math.abs(values[first + i]) * inverse, metrics) - nudges[i];
        }
        if (evenSigns && odd) {
          const flipped = cheapestFlip(values, weights, first);
          signs ^= 1 << (flipped - first);
          point[flipped] = toFixedPoint(-Math.abs(values[flipped]) * inverse, metrics) - nudges[flipped - first];
        }
        to.signs[first >> 3] = signs;
        for (let at = first; at < first + 8; at += width, signs >>= width) {
          const entry = nearest.find(point, weights, at);
          to.entries[at / width] = entry;
          for (let i = 0; i < width; i++) to.levels[at + i] = grid[entry * width + i] * (1 - 2 * ((signs >> i) & 1));
        }
      }
    },
  };
}

/** Flipping a sign adds 4 * weight * magnitude * level to the error, and the level will be the lowest. */
function cheapestFlip(values: Float32Array, weights: Float32Array, first: number): number {
  let cheapest = first;
  for (let i = first + 1; i < first + 8; i++) {
    if (weights[i] * Math.abs(values[i]) < weights[cheapest] * Math.abs(values[cheapest])) cheapest = i;
  }
  return cheapest;
}

/** The IQ1 types add 1/8 to every level, or -1/8 if `negative` is 1. */
export function iq1Delta(negative: number): number {
  return (1 - 2 * negative) / 8;
}

/** For the ternary grid. Each `span` values, at most 32, share a delta. */
function iq1Rounding(layout: GridLayout, metrics: GridMetrics, span: number): GridRounding {
  const grid = layout.grid();
  const nudges = tieBreakers(8, metrics);
  // With weights of one, gains are multiples of twice this, apart from the nudges.
  const leastGain = 1 / (8 * metrics.resolution);
  const nearest = new GridIndex(grid, 8);
  const entries = new Uint16Array(8);
  return {
    round(values, weights, start, end, inverse, to): void {
      for (let first = start; first < end; first += span) {
        for (let i = first; i < first + span; i++)
          point[i] = toFixedPoint(values[i] * inverse, metrics) - nudges[i & 7];
        let gainIfNegative = 0;
        for (let negative = 0; negative < 2; negative++) {
          const shift = negative ? iq1Delta(1) - iq1Delta(0) : iq1Delta(0);
          for (let i = first; i < first + span; i++) point[i] -= shift;
          for (let vec = 0; 8 * vec < span; vec++) {
            entries[2 * vec + negative] = nearest.find(point, weights, first + 8 * vec);
            gainIfNegative += (1 - 2 * negative) * nearest.distance;
          }
        }
        const negative = Number(gainIfNegative > weights[first] * leastGain);
        for (let vec = 0, at = first; at < first + span; vec++, at += 8) {
          const entry = entries[2 * vec + negative];
          to.entries[at >> 3] = entry;
          to.signs[at >> 3] = negative;
          for (let i = 0; i < 8; i++) to.levels[at + i] = grid[8 * entry + i] + iq1Delta(negative);
        }
      }
    },
  };
}

const PARTS = 4;
/** Room for the patterns of one part. */
const PATTERNS = 16;

/**
 * Exact nearest-neighbour search of a grid, by weighted squared distance. An entry is four parts of one or two values,
 * and a part has at most nine patterns. As in product quantisation, a query first fills a table with the cost of each
 * pattern of each part, so that an entry's distance takes four lookups. Entries are bucketed by their first two parts,
 * whose cost prunes most buckets.
 */
export class GridIndex {
  /** The weighted squared distance to the entry that was last found. */
  distance = 0;

  private readonly partLength: number;
  private readonly levels: Float64Array;
  /** The start in `bucketed` of each bucket, indexed by the first two patterns. */
  private readonly bucketStarts = new Uint16Array(PATTERNS * PATTERNS + 1);
  /** The entry's index in the high half, then a byte each for the indices in `costs` of its third and fourth parts. */
  private readonly bucketed: Int32Array;
  /** The entry that has each combination of four patterns, or -1. */
  private readonly entryByPatterns = new Int16Array(PATTERNS ** PARTS).fill(-1);
  private readonly costs = new Float64Array(PARTS * PATTERNS);
  private readonly minCosts = new Float64Array(PARTS);
  private readonly bestPatterns = new Uint8Array(PARTS);
  private entry = 0;

  /** @param width Either 4, with up to nine levels, or 8, with three. */
  constructor(grid: Int8Array, width: 4 | 8) {
    const levels = [...new Set(grid)].sort((a, b) => a - b);
    this.levels = Float64Array.from(levels);
    this.partLength = width / PARTS;
    const patternOf = (entry: number, part: number): number => {
      const first = entry * width + part * this.partLength;
      const values = grid.subarray(first, first + this.partLength);
      return values.reduce((pattern, value) => pattern * levels.length + levels.indexOf(value), 0);
    };
    const buckets = Array.from({ length: PATTERNS * PATTERNS }, (): number[] => []);
    for (let entry = 0; entry < grid.length / width; entry++) {
      const bucket = patternOf(entry, 0) * PATTERNS + patternOf(entry, 1);
      const [third, fourth] = [patternOf(entry, 2), patternOf(entry, 3)];
      buckets[bucket].push((entry << 16) | ((2 * PATTERNS + third) << 8) | (3 * PATTERNS + fourth));
      this.entryByPatterns[(bucket * PATTERNS + third) * PATTERNS + fourth] = entry;
    }
    for (const [index, bucket] of buckets.entries())
      this.bucketStarts[index + 1] = this.bucketStarts[index] + bucket.length;
    this.bucketed = Int32Array.from(buckets.flat());
  }

  /** The point and its weights both start at index `first`. */
  find(point: Float64Array, weights: Float32Array, first: number): number {
    const { costs, minCosts, bestPatterns } = this;
    const patterns =
      this.partLength === 1 ? this.scoreSingles(point, weights, first) : this.scorePairs(point, weights, first);
    let ideal = 0;
    for (let part = 0; part < PARTS; part++) {
      minCosts[part] = costs[part * PATTERNS + bestPatterns[part]];
      ideal = ideal * PATTERNS + bestPatterns[part];
    }
    const minBack = minCosts[2] + minCosts[3];
    const minRest = minCosts[1] + minBack;
    if (this.entryByPatterns[ideal] >= 0) {
      this.distance = minCosts[0] + minRest;
      return this.entryByPatterns[ideal];
    }

    // Scanning the nearest bucket first gives a tight bound for pruning the others.
    this.distance = Number.POSITIVE_INFINITY;
    const nearestBucket = bestPatterns[0] * PATTERNS + bestPatterns[1];
    this.scan(nearestBucket, minCosts[0] + minCosts[1]);
    for (let pattern = 0; pattern < patterns; pattern++) {
      if (costs[pattern] + minRest >= this.distance) continue;
      for (let second = 0, bucket = pattern * PATTERNS; second < patterns; second++, bucket++) {
        const front = costs[pattern] + costs[PATTERNS + second];
        if (front + minBack < this.distance && bucket !== nearestBucket) this.scan(bucket, front);
      }
    }
    return this.entry;
  }

  /** Fills `costs` and `bestPatterns`, and returns the number of patterns. Comparisons are summed to avoid branches. */
  private scoreSingles(point: Float64Array, weights: Float32Array, first: number): number {
    const { costs, levels } = this;
    for (let part = 0; part < PARTS; part++) {
      const value = point[first + part];
      const weight = weights[first + part];
      let previous = Number.POSITIVE_INFINITY;
      let falls = 0;
      for (let pattern = 0; pattern < levels.length; pattern++) {
        const cost = weight * (value - levels[pattern]) * (value - levels[pattern]);
        costs[part * PATTERNS + pattern] = cost;
        falls += +(cost <= previous);
        previous = cost;
      }
      this.bestPatterns[part] = falls - 1;
    }
    return levels.length;
  }

  private scorePairs(point: Float64Array, weights: Float32Array, first: number): number {
    const { costs, levels } = this;
    const low = levels[0];
    const middle = levels[1];
    const high = levels[2];
    for (let part = 0, i = first; part < PARTS; part++, i += 2) {
      const lead = point[i];
      const value = point[i + 1];
      const weight = weights[i + 1];
      const toLow = weight * (value - low) * (value - low);
      const toMiddle = weight * (value - middle) * (value - middle);
      const toHigh = weight * (value - high) * (value - high);
      for (let code = 0, at = part * PATTERNS; code < 3; code++, at += 3) {
        const cost = weights[i] * (lead - levels[code]) * (lead - levels[code]);
        costs[at] = cost + toLow;
        costs[at + 1] = cost + toMiddle;
        costs[at + 2] = cost + toHigh;
      }
      const leadCode = +(2 * lead > low + middle) + +(2 * lead > middle + high);
      this.bestPatterns[part] = 3 * leadCode + +(toMiddle < toLow) + +(toHigh < toMiddle);
    }
    return 9;
  }

  private scan(bucket: number, front: number): void {
    const { costs, bucketed, bucketStarts } = this;
    let best = this.distance;
    for (let i = bucketStarts[bucket], end = bucketStarts[bucket + 1]; i < end; i++) {
      const item = bucketed[i];
      const distance = front + costs[(item >> 8) & 255] + costs[item & 255];
      if (distance < best) {
        best = distance;
        this.entry = item >> 16;
      }
    }
    this.distance = best;
  }
}
