// The encoder of the IQ1, IQ2 and IQ3 types. This is `GridSearch` (dtypes/blocks/grid-search.ts) with one block in each
// lane, and takes the same steps in f64. Lanes cannot prune a search together, so it tries every entry of the grid.
import { type GridMetrics, gridMetrics, iq1Delta, SNAP_DISTANCE } from "../../dtypes/blocks/grid-search.js";
import type { BitLayout, GridLayout } from "../../dtypes/blocks/methods.js";
import type { Doubles, Emitter, Floats, FloatsLike, Ints, Word } from "../language/emitter.js";
import { f16 } from "../language/float16.js";
import { times } from "../loops.js";
import { joinHalves } from "../map/interleave.js";
import { type BlockEncoder, F16_OVERFLOW, type LaneBlocks, magnitudeBits } from "./blocks.js";
import { LaneDoubles } from "./doubles.js";

// The slots after the values. First come the fields of a `GridFit`, one in each slot.
const ENTRIES = 256;
const SIGNS = ENTRIES + 64;
const SUB_SCALES = SIGNS + 32;
const D_BITS = SUB_SCALES + 16;
/** Each sub-block's fitted scale, in f64. */
const FITTED = D_BITS + 1;
/** The entries of one sub-block, from the last rounding. */
const TRIAL = FITTED + 32;
const END = TRIAL + 8;

/** Half of an entry has at most 81 patterns. */
const PATTERN_BITS = 7;

/**
 * Exhaustive search of a grid, in straight-line code. Each half of an entry is a pattern, whose digits index the levels.
 * A pattern's cost is summed once, and those of the first half carry the pattern in their low bits, so that an entry
 * takes a single `min`. Of entries that tie, the lexicographically first wins.
 * @param costOf The cost of a level at a coordinate. An entry's total must be under 2^24 in size.
 */
function nearestEntry(
  { i32 }: Emitter,
  { grid: unpack, width }: GridLayout,
  costOf: (coordinate: number, level: number) => Ints,
): { entry: Ints; cost: Ints } {
  const grid = unpack();
  const levels = [...new Set(grid)].sort((a, b) => a - b);
  const [radix, half] = [levels.length, width / 2];
  const patternAt = (first: number): number =>
    grid.subarray(first, first + half).reduce((pattern, level) => pattern * radix + levels.indexOf(level), 0);
  const entryByPatterns = new Int32Array((radix ** half) << PATTERN_BITS);
  const frontsByBack = times(radix ** half, (): number[] => []);
  for (let first = 0; first < grid.length; first += width) {
    const [front, back] = [patternAt(first), patternAt(first + half)];
    entryByPatterns[(back << PATTERN_BITS) | front] = first / width;
    frontsByBack[back].push(front);
  }

  const terms = times(width, (i) =>
    levels.map((level, digit) => {
      const term = i32.shiftLeft(costOf(i, level), PATTERN_BITS);
      return i < half && digit > 0 ? i32.add(term, digit * radix ** (half - 1 - i)) : term;
    }),
  );
  const sums = times(width, (): Ints[] => []);
  /** The cost of the pattern that ends at coordinate `last`. */
  const sumOf = (last: number, pattern: number): Ints => {
    const term = terms[last][pattern % radix];
    sums[last][pattern] ??= last % half === 0 ? term : i32.add(sumOf(last - 1, Math.floor(pattern / radix)), term);
    return sums[last][pattern];
  };

  let best: { key: Ints; back: Ints } | undefined;
  for (const [back, fronts] of frontsByBack.entries()) {
    if (fronts.length === 0) continue;
    const front = fronts.map((pattern) => sumOf(half - 1, pattern)).reduce((a, b) => i32.min(a, b));
    const key = i32.add(front, sumOf(width - 1, back));
    // Backs ascend, so the last to win is the greatest.
    best = best
      ? { back: i32.max(best.back, i32.and(i32.compare(best.key, "gt", key), back)), key: i32.min(best.key, key) }
      : { back: i32.of(back), key };
  }
  const { key, back } = best as { key: Ints; back: Ints };
  const patterns = i32.or(i32.shiftLeft(back, PATTERN_BITS), i32.and(key, 2 ** PATTERN_BITS - 1));
  return { entry: i32.gather(entryByPatterns, patterns), cost: i32.shiftRightSigned(key, PATTERN_BITS) };
}

/** In the IQ1 types, an entry's slot has this bit set if its delta is negative. */
const DELTA_BIT = 15;

class LaneGridSearch extends LaneDoubles {
  readonly #layout: GridLayout;
  readonly #metrics: GridMetrics;

  constructor(k: Emitter, blocks: LaneBlocks, layout: GridLayout) {
    super(k, blocks);
    this.#layout = layout;
    this.#metrics = gridMetrics(layout.grid());
  }

  /** Signs do not depend on the scale. This stores them, and leaves each value multiplied by its sign. */
  foldSigns(): void {
    const { k, blocks } = this;
    const { f32, i32 } = k;
    const [values, to] = [blocks.pointer(0), blocks.pointer(SIGNS)];
    k.repeat(blocks.length / 8, () => {
      const vector = times(8, (i) => blocks.value(i, values));
      const negatives = vector.map((x) => f32.compare(x, "lt", 0));
      if (this.#layout.evenSigns) {
        const magnitudes = vector.map((x) => magnitudeBits(k, x));
        const least = magnitudes.reduce((a, b) => i32.min(a, b));
        let isOdd = negatives.reduce((a, b) => i32.xor(a, b));
        for (const [i, magnitude] of magnitudes.entries()) {
          const flips = i32.and(isOdd, i32.compare(magnitude, "eq", least));
          negatives[i] = i32.xor(negatives[i], flips);
          isOdd = i32.xor(isOdd, flips);
        }
      }
      for (const [i, x] of vector.entries()) {
        i32.store("i32", blocks.slot(i, values), i32.xor(i32.bitsOf(x), i32.shiftLeft(negatives[i], 31)));
      }
      const signs = negatives.map((mask, i) => i32.and(mask, 1 << i)).reduce((a, b) => i32.or(a, b));
      i32.store("i32", blocks.slot(0, to), signs);
      blocks.skip(values, 8);
      blocks.skip(to, 1);
    });
  }

  /** Returns the largest of the fitted scales. */
  fitScales(): Doubles {
    const { k, blocks } = this;
    const { f64 } = k;
    const { subBlockLength } = this.#layout;
    const [values, fitted, max] = [blocks.pointer(0), blocks.pointer(0), this.constant(0)];
    k.repeat(blocks.length / subBlockLength, () => {
      const sumXX = this.constant(0);
      blocks.forEachValue(subBlockLength, values, (value) => {
        const x = this.widen(value);
        k.set(sumXX, f64.mulAdd(x, x, sumXX));
      });
      const trial = f64.div(this.widen(blocks.absMax(0, subBlockLength, values)), this.#metrics.maxLevel);
      const { best, update } = this.argMin([trial], 0);
      k.repeat(2, () => {
        const { qq, xq } = this.#round(values, trial);
        const scale = f64.div(xq, qq);
        update(f64.mul(f64.mul(f64.max(scale, 0), -1), xq), scale);
        k.set(trial, f64.div(f64.sqrt(f64.div(sumXX, subBlockLength)), this.#metrics.rmsLevel));
      });
      this.storeDoubles(FITTED, fitted, best[0]);
      k.set(max, f64.max(max, best[0]));
      blocks.skip(values, subBlockLength);
      blocks.skip(fitted, 2);
    });
    return max;
  }

  /** Chooses each sub-block's scale and entries, and returns the base scale that best fits them. */
  quantize(baseScale: Doubles): Doubles {
    const { k, blocks } = this;
    const { f64, i32 } = k;
    const { add, sub, mul, div, compare, select } = f64;
    const { subBlockLength, maxSubScale, width } = this.#layout;
    const [values, fits, entries, subScales] = [0, 0, ENTRIES, SUB_SCALES].map((slot) => blocks.pointer(slot));
    const [blockXQ, blockQQ] = times(2, () => this.constant(0));
    k.repeat(blocks.length / subBlockLength, () => {
      const fitted = this.loadDoubles(FITTED, fits);
      const below = this.floorScale(sub(fitted, baseScale), mul(baseScale, 2), 0, maxSubScale);
      const above = add(below, 1);
      const position = select(compare(baseScale, "eq", 0), 0, mul(sub(div(fitted, baseScale), 1), 0.5));
      // A lane that snaps tries the same code twice.
      const code = select(compare(position, "gt", sub(above, SNAP_DISTANCE)), above, below);
      const { best, update } = this.argMin([code, code, code], Number.POSITIVE_INFINITY);
      k.repeat(2, () => {
        const multiple = add(mul(code, 2), 1);
        const scale = mul(baseScale, multiple);
        const { qq, xq } = this.#round(values, scale);
        const error = mul(multiple, sub(mul(scale, qq), mul(xq, 2)));
        update(error, code, mul(multiple, xq), mul(mul(multiple, multiple), qq));
        const isBest = joinHalves(compare(best[0], "eq", code), k.i64.toInts);
        for (let i = 0; i < subBlockLength / width; i++) {
          const entry = i32.select(isBest, blocks.integer(TRIAL + i), blocks.integer(i, entries));
          i32.store("i32", blocks.slot(i, entries), entry);
        }
        k.set(code, select(compare(position, "lt", add(below, SNAP_DISTANCE)), below, above));
      });
      i32.store("i32", blocks.slot(0, subScales), i32.fromFloats(this.narrow(best[0])));
      k.set(blockXQ, add(blockXQ, best[1]));
      k.set(blockQQ, add(blockQQ, best[2]));
      blocks.skip(values, subBlockLength);
      blocks.skip(fits, 2);
      blocks.skip(entries, subBlockLength / width);
      blocks.skip(subScales, 1);
    });
    return select(compare(blockXQ, "gt", 0), div(blockXQ, blockQQ), 0);
  }

  /** Visits the next `count` values an entry at a time, with the address of that entry in TRIAL. */
  #forEachEntry(count: number, values: Word, trial: Word, visit: (values: Word, trial: Word) => void): void {
    const { k, blocks } = this;
    const [from, to] = [k.word.of(values), k.word.of(trial)];
    k.repeat(count / this.#layout.width, () => {
      visit(from, to);
      blocks.skip(from, this.#layout.width);
      blocks.skip(to, 1);
    });
  }

  /** The cost is the squared distance less the point's squared norm, in units that make every step exact. */
  #nearest(values: Word, inverse: Doubles, delta?: Floats): { entry: Ints; cost: Ints } {
    const { f32, f64, i32 } = this.k;
    const { resolution, limit } = this.#metrics;
    const point = times(this.#layout.width, (i) => {
      const steps = f64.round(f64.add(f64.mul(this.widen(this.blocks.value(i, values)), inverse), 0.5), "down");
      return f32.min(f32.max(this.narrow(steps), -limit * resolution), limit * resolution);
    });
    return nearestEntry(this.k, this.#layout, (i, level) => {
      const scaled = (factor: number): FloatsLike => (delta ? f32.mul(f32.add(delta, level), factor) : level * factor);
      return i32.fromFloats(f32.mul(f32.sub(point[i], scaled(resolution / 2)), scaled(delta ? -8 : -1)));
    });
  }

  /** Rounds each `span` values with both deltas, and keeps the nearer. A slot holds both entries in the meantime. */
  #roundWithDeltas(values: Word, inverse: Doubles, span: number): void {
    const { k, blocks } = this;
    const { f32, i32 } = k;
    const [from, trial] = [k.word.of(values), blocks.pointer(TRIAL)];
    k.repeat(this.#layout.subBlockLength / span, () => {
      const [delta, lossIfNegative] = [f32.of(iq1Delta(0)), i32.of(0)];
      k.repeat(2, () => {
        k.set(lossIfNegative, i32.sub(0, lossIfNegative));
        this.#forEachEntry(span, from, trial, (vector, to) => {
          const { entry, cost } = this.#nearest(vector, inverse, delta);
          i32.store("i32", blocks.slot(0, to), i32.or(i32.shiftLeft(blocks.integer(0, to), 16), entry));
          k.set(lossIfNegative, i32.add(lossIfNegative, cost));
        });
        k.set(delta, iq1Delta(1));
      });
      const isNegative = i32.shiftRightSigned(lossIfNegative, 31);
      for (let i = 0; i < span / 8; i++) {
        const both = blocks.integer(i, trial);
        const entry = i32.select(isNegative, i32.or(i32.and(both, 0xffff), 1 << DELTA_BIT), i32.shiftRight(both, 16));
        i32.store("i32", blocks.slot(i, trial), entry);
      }
      blocks.skip(from, span);
      blocks.skip(trial, span / 8);
    });
  }

  #levelsOf(entry: Ints): Floats[] {
    const { f32, i32 } = this.k;
    const { grid, width, deltaSpan } = this.#layout;
    const first = i32.shiftLeft(i32.and(entry, 2 ** DELTA_BIT - 1), Math.log2(width / 4));
    const quads = times(width / 4, (i) => i32.gather(new Int32Array(grid().buffer), i32.add(first, i)));
    const levels = times(width, (i) =>
      f32.fromInts(i32.shiftRightSigned(i32.shiftLeft(quads[i >> 2], 24 - 8 * (i & 3)), 24)),
    );
    if (!deltaSpan) return levels;
    const delta = f32.select(i32.compare(entry, "lt", 1 << DELTA_BIT), iq1Delta(0), iq1Delta(1));
    return levels.map((level) => f32.add(level, delta));
  }

  /** Rounds a sub-block into TRIAL, and returns the sums over its values (x) and their levels (q). */
  #round(values: Word, scale: Doubles): { qq: Doubles; xq: Doubles } {
    const { k, blocks } = this;
    const { f32, f64, i32 } = k;
    const { subBlockLength, deltaSpan } = this.#layout;
    const inverse = f64.select(f64.compare(scale, "eq", 0), 0, f64.div(this.#metrics.resolution, scale));
    const trial = blocks.pointer(TRIAL);
    if (deltaSpan) this.#roundWithDeltas(values, inverse, deltaSpan);
    else {
      this.#forEachEntry(subBlockLength, values, trial, (vector, to) =>
        i32.store("i32", blocks.slot(0, to), this.#nearest(vector, inverse).entry),
      );
    }
    const [qq, xq] = [f32.of(0), this.constant(0)];
    this.#forEachEntry(subBlockLength, values, trial, (vector, from) => {
      for (const [i, level] of this.#levelsOf(blocks.integer(0, from)).entries()) {
        k.set(qq, f32.mulAdd(level, level, qq));
        k.set(xq, f64.mulAdd(this.widen(level), this.widen(blocks.value(i, vector)), xq));
      }
    });
    return { qq: this.widen(qq), xq };
  }
}

/** The format's `pack`, as a layout of the bytes of the slots from ENTRIES to D_BITS. */
function slotLayout({ grid, width, deltaSpan, maxSubScale, pack }: GridLayout): Pick<BitLayout, "pack"> {
  return {
    pack(slotBytes: Uint8Array, bytes: Uint8Array, at: number): void {
      const slots = new Int32Array(slotBytes.buffer);
      const field = (first: number, end: number, mask: number): Int32Array =>
        slots.subarray(first - ENTRIES, end - ENTRIES).map((bits) => bits & mask);
      const signs = deltaSpan
        ? field(ENTRIES, ENTRIES + 32, 1 << DELTA_BIT).map((bits) => bits >> DELTA_BIT)
        : field(SIGNS, SUB_SCALES, 255);
      const fit = {
        entries: new Uint16Array(field(ENTRIES, SIGNS, grid().length / width - 1)),
        signs: new Uint8Array(signs),
        subScales: new Uint8Array(field(SUB_SCALES, D_BITS, maxSubScale)),
        dBits: field(D_BITS, FITTED, 0xffff)[0],
      };
      pack(fit, bytes, at);
    },
  };
}

export function gridEncoder(layout: GridLayout): BlockEncoder {
  return {
    cost: layout.deltaSpan ? 100 : 20,
    extraSlots: END - ENTRIES,
    emit(k: Emitter, blocks: LaneBlocks): void {
      const search = new LaneGridSearch(k, blocks, layout);
      const { f64 } = search.k;
      blocks.requireFinite();
      if (!layout.deltaSpan) search.foldSigns();
      const baseScale = search.quantize(f64.div(search.fitScales(), 2 * layout.maxSubScale + 1));
      const d = search.roundToOdd(f64.mul(baseScale, layout.divisor));
      blocks.requireBelow(d, F16_OVERFLOW);
      k.i32.store("i32", blocks.slot(D_BITS), f16.encode(k, d));
      blocks.storePacked(slotLayout(layout), 4 * (FITTED - ENTRIES), 255, (index) => blocks.integer(ENTRIES + index));
    },
  };
}
