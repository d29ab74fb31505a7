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
