/**
 * Fits a block of a grid type, for the least weighted squared error. Each group finds the scale that it would like, by
 * rounding and then solving. The largest sets the block's unit, each group takes the better of the two odd multiples
 * of the unit around its wish, and last the unit is solved for again.
 */
import { type BlockFormat, peakMagnitude } from "./format.js";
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

/** The two ways in which a grid type rounds a group of values at a given scale. */

/** A block's codes, and the level that they give each value. */
export class GridCodes {
  readonly entries = new Uint16Array(64);
  /** For each octet, its sign bits, or 1 if it is nudged down. */
  readonly signs = new Uint8Array(32);
  readonly levels = new Float32Array(256);
}

export interface GridRounding {
  readonly grid: Int8Array;
  readonly width: 4 | 8;
  /** Chooses codes for the block's values from `start` to `end`, each multiplied by `inverse`. */
  round(values: Float32Array, weights: Float32Array, start: number, end: number, inverse: number, to: GridCodes): void;
}

const point = new Float64Array(256);

/** For grids of magnitudes. With `evenSigns`, each octet must have an even number of negative values. */
export function signedRounding(grid: Int8Array, width: 4 | 8, evenSigns: boolean): GridRounding {
  const nearest = new NearestEntry(grid, width);
  return {
    grid,
    width,
    round(
      values: Float32Array,
      weights: Float32Array,
      start: number,
      end: number,
      inverse: number,
      to: GridCodes,
    ): void {
      for (let first = start; first < end; first += 8) {
        let signs = 0;
        let odd = 0;
        for (let i = 0; i < 8; i++) {
          const negative = Number(values[first + i] < 0);
          signs |= negative << i;
          odd ^= negative;
          point[first + i] = Math.abs(values[first + i]) * inverse;
        }
        if (evenSigns && odd) {
          const flipped = cheapestFlip(weights, first);
          signs ^= 1 << (flipped - first);
          point[flipped] *= -1;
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

/** The wrong sign adds 4 * weight * magnitude * level to the error, and the level will be the lowest. */
function cheapestFlip(weights: Float32Array, first: number): number {
  let cheapest = first;
  for (let i = first + 1; i < first + 8; i++) {
    if (weights[i] * point[i] < weights[cheapest] * point[cheapest]) cheapest = i;
  }
  return cheapest;
}

/** Every level of the ternary grid is moved up by an eighth, or down if `down` is 1. */
export function nudge(down: number): number {
  return (1 - 2 * down) / 8;
}

/** For the ternary grid. Each `span` values, at most 32, share a nudge. */
export function nudgedRounding(grid: Int8Array, span: number): GridRounding {
  const nearest = new NearestEntry(grid, 8);
  const entries = new Uint16Array(8);
  return {
    grid,
    width: 8,
    round(
      values: Float32Array,
      weights: Float32Array,
      start: number,
      end: number,
      inverse: number,
      to: GridCodes,
    ): void {
      for (let first = start; first < end; first += span) {
        let gainOfDown = 0;
        for (let down = 0; down < 2; down++) {
          for (let i = first; i < first + span; i++) point[i] = values[i] * inverse - nudge(down);
          for (let octet = 0; 8 * octet < span; octet++) {
            entries[2 * octet + down] = nearest.find(point, weights, first + 8 * octet);
            gainOfDown += (1 - 2 * down) * nearest.distance;
          }
        }
        const down = Number(gainOfDown > 0);
        for (let octet = 0, at = first; at < first + span; octet++, at += 8) {
          const entry = entries[2 * octet + down];
          to.entries[at >> 3] = entry;
          to.signs[at >> 3] = down;
          for (let i = 0; i < 8; i++) to.levels[at + i] = grid[8 * entry + i] + nudge(down);
        }
      }
    },
  };
}

/**
 * Finds the entry of a grid that is nearest to a point, under any weights, exactly. An entry is four parts, of one or
 * two values, and a part has at most nine forms. So the cost of every form of every part is worked out first, and an
 * entry then costs four look-ups. Entries are filed by their first two parts, which alone rule out most of them.
 */

const PARTS = 4;
/** Room for the forms of one part. */
const FORMS = 16;

export class NearestEntry {
  /** The weighted squared distance to the entry that was last found. */
  distance = 0;

  private readonly partLength: number;
  private readonly levels: Float64Array;
  /** Where the entries with each pair of first and second forms start in `filed`. */
  private readonly starts = new Uint16Array(FORMS * FORMS + 1);
  /** An entry's number, above the places in `costs` of its third and fourth parts, a byte each. */
  private readonly filed: Int32Array;
  /** The entry with each four forms, or -1. */
  private readonly entryByForms = new Int16Array(FORMS ** PARTS).fill(-1);
  private readonly costs = new Float64Array(PARTS * FORMS);
  private readonly leastCosts = new Float64Array(PARTS);
  private readonly cheapestForms = new Uint8Array(PARTS);
  private entry = 0;

  /** @param width Either 4, with up to nine levels, or 8, with three. */
  constructor(grid: Int8Array, width: 4 | 8) {
    const levels = [...new Set(grid)].sort((a, b) => a - b);
    this.levels = Float64Array.from(levels);
    this.partLength = width / PARTS;
    const formOf = (entry: number, part: number): number => {
      const first = entry * width + part * this.partLength;
      const values = grid.subarray(first, first + this.partLength);
      return values.reduce((form, value) => form * levels.length + levels.indexOf(value), 0);
    };
    const files = Array.from({ length: FORMS * FORMS }, (): number[] => []);
    for (let entry = 0; entry < grid.length / width; entry++) {
      const file = formOf(entry, 0) * FORMS + formOf(entry, 1);
      const [third, fourth] = [formOf(entry, 2), formOf(entry, 3)];
      files[file].push((entry << 16) | ((2 * FORMS + third) << 8) | (3 * FORMS + fourth));
      this.entryByForms[(file * FORMS + third) * FORMS + fourth] = entry;
    }
    for (const [index, file] of files.entries()) this.starts[index + 1] = this.starts[index] + file.length;
    this.filed = Int32Array.from(files.flat());
  }

  /** The point and its weights both start at index `first`. */
  find(point: Float64Array, weights: Float32Array, first: number): number {
    const { costs, leastCosts, cheapestForms } = this;
    const forms =
      this.partLength === 1 ? this.priceSingles(point, weights, first) : this.pricePairs(point, weights, first);
    let ideal = 0;
    for (let part = 0; part < PARTS; part++) {
      leastCosts[part] = costs[part * FORMS + cheapestForms[part]];
      ideal = ideal * FORMS + cheapestForms[part];
    }
    const leastBack = leastCosts[2] + leastCosts[3];
    const leastRest = leastCosts[1] + leastBack;
    if (this.entryByForms[ideal] >= 0) {
      this.distance = leastCosts[0] + leastRest;
      return this.entryByForms[ideal];
    }

    // The likeliest file goes first, for a tight bound on the others.
    this.distance = Number.POSITIVE_INFINITY;
    const likeliest = cheapestForms[0] * FORMS + cheapestForms[1];
    this.scan(likeliest, leastCosts[0] + leastCosts[1]);
    for (let form = 0; form < forms; form++) {
      if (costs[form] + leastRest >= this.distance) continue;
      for (let second = 0, file = form * FORMS; second < forms; second++, file++) {
        const front = costs[form] + costs[FORMS + second];
        if (front + leastBack < this.distance && file !== likeliest) this.scan(file, front);
      }
    }
    return this.entry;
  }

  /** Fills `costs` and `cheapestForms`, and returns the number of forms. Comparisons are summed, to spare branches. */
  private priceSingles(point: Float64Array, weights: Float32Array, first: number): number {
    const { costs, levels } = this;
    for (let part = 0; part < PARTS; part++) {
      const value = point[first + part];
      const weight = weights[first + part];
      let previous = Number.POSITIVE_INFINITY;
      let falls = 0;
      for (let form = 0; form < levels.length; form++) {
        const cost = weight * (value - levels[form]) * (value - levels[form]);
        costs[part * FORMS + form] = cost;
        falls += +(cost <= previous);
        previous = cost;
      }
      this.cheapestForms[part] = falls - 1;
    }
    return levels.length;
  }

  private pricePairs(point: Float64Array, weights: Float32Array, first: number): number {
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
      for (let code = 0, at = part * FORMS; code < 3; code++, at += 3) {
        const cost = weights[i] * (lead - levels[code]) * (lead - levels[code]);
        costs[at] = cost + toLow;
        costs[at + 1] = cost + toMiddle;
        costs[at + 2] = cost + toHigh;
      }
      const leadCode = +(2 * lead > low + middle) + +(2 * lead > middle + high);
      this.cheapestForms[part] = 3 * leadCode + +(toMiddle < toLow) + +(toHigh < toMiddle);
    }
    return 9;
  }

  private scan(file: number, front: number): void {
    const { costs, filed, starts } = this;
    let least = this.distance;
    for (let i = starts[file], end = starts[file + 1]; i < end; i++) {
      const item = filed[i];
      const distance = front + costs[(item >> 8) & 255] + costs[item & 255];
      if (distance < least) {
        least = distance;
        this.entry = item >> 16;
      }
    }
    this.distance = least;
  }
}
