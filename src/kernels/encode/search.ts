// The encoders that search for their scales: the K-quants and the IQ4 types. This is `GroupSearch` (dtypes/blocks/search.ts)
// and the two passes of k-quants.ts, with one block in each lane. It takes the same steps in f64, in the same order, so
// that the bytes are the same. A multiply is fused with an add only where the product is exact.
import { SLOTS, slotQuants, ZERO_SLOT } from "../../dtypes/blocks/search.js";
import type { Doubles, Emitter, Floats, Ints, Word } from "../language/emitter.js";
import { times } from "../loops.js";
import { floatBits } from "../task.js";
import { type BlockEncoder, type LaneBlocks, packBytes } from "./blocks.js";
import type { Method } from "./direct.js";
import { LaneDoubles } from "./doubles.js";

// The slots after the longest block's values. A vector of doubles takes two.
const QUADS = 256;
/** Each sub-block's scale and then each one's min: first as fitted, then as stored. */
const FITS = QUADS + 64;
/** The loaded group's values, and then its weights. */
const GROUP = FITS + 32;
const WEIGHTS = GROUP + 64;
const END = WEIGHTS + 64;

const searching = (emit: BlockEncoder["emit"]): BlockEncoder => ({ cost: 4, extraSlots: END, emit });

/** Weighted sums over a group, of its values (x) and their levels (q). `q` is taken only for formats with mins. */
interface RoundedSums {
  readonly q: Doubles;
  readonly qq: Doubles;
  readonly xq: Doubles;
}

interface GroupFormat {
  readonly length: number;
  readonly levels: Int8Array;
  readonly hasMin?: boolean;
  readonly isWeighted?: boolean;
}

class LaneSearch extends LaneDoubles {
  readonly #format: GroupFormat;

  constructor(k: Emitter, blocks: LaneBlocks, format: GroupFormat) {
    super(k, blocks);
    this.#format = format;
  }

  /** Widens a group once for all of its trials. */
  load(values: Word, weightOf?: (x: Doubles) => Doubles): void {
    const [k, blocks] = [this.k, this.blocks];
    const [from, to] = [k.word.of(values), k.word.of(k.scratch)];
    k.repeat(this.#format.length, () => {
      const x = this.widen(blocks.value(0, from));
      this.storeDoubles(GROUP, to, x);
      if (weightOf) this.storeDoubles(WEIGHTS, to, weightOf(x));
      blocks.skip(from, 1);
      blocks.skip(to, 2);
    });
  }

  forEachLoaded(visit: (x: Doubles, weight: () => Doubles) => void): void {
    const [k, blocks] = [this.k, this.blocks];
    const cursor = k.word.of(k.scratch);
    k.repeat(this.#format.length, () => {
      visit(this.loadDoubles(GROUP, cursor), () => this.loadDoubles(WEIGHTS, cursor));
      blocks.skip(cursor, 2);
    });
  }

  /** Gives a function from a value to its nearest level, or to the integer that stands for that level. */
  #rounding(scale: Doubles, min: Doubles | undefined): { level(x: Doubles): Doubles; quant(x: Doubles): Ints } {
    const { f32, f64, i32 } = this.k;
    const { levels } = this.#format;
    const [lowest, highest] = [levels[0], levels[levels.length - 1]];
    const isEven = highest - lowest === levels.length - 1;
    // Even levels need no table. Halving the slots is exact, and leaves one for each level.
    const slotsPerLevel = isEven ? 1 : 2;
    const slope = f64.select(f64.compare(scale, "eq", 0), 0, f64.div(slotsPerLevel, scale));
    const zero = (slotsPerLevel * ZERO_SLOT) / 2;
    const origin = min ? f64.add(f64.mul(min, slope), zero) : zero;
    const position = (x: Doubles): Doubles => f64.add(f64.mul(x, slope), origin);
    if (isEven) {
      const level = (x: Doubles): Doubles =>
        f64.min(f64.max(f64.round(f64.sub(position(x), zero - 0.5), "down"), lowest), highest);
      return { level, quant: (x) => i32.sub(i32.fromFloats(this.narrow(level(x))), lowest) };
    }
    const lookUp = (x: Doubles, entry: (quant: number) => number): Ints => {
      const slot = f32.min(this.narrow(f64.round(position(x), "down")), SLOTS - 1);
      // Clamped as an integer too, for the NaNs of a block that fails.
      return i32.gather(
        Int32Array.from(slotQuants(levels), entry),
        i32.min(i32.max(i32.fromFloats(f32.max(slot, 0)), 0), SLOTS - 1),
      );
    };
    return {
      level: (x) => this.widen(f32.fromBits(lookUp(x, (quant) => floatBits(levels[quant])))),
      quant: (x) => lookUp(x, (quant) => quant),
    };
  }

  round(scale: Doubles, min?: Doubles): RoundedSums {
    const { k } = this;
    const { f64 } = k;
    const { level } = this.#rounding(scale, min);
    const [q, qq, xq] = times(3, () => this.constant(0));
    this.forEachLoaded((x, weight) => {
      const rounded = level(x);
      if (this.#format.hasMin) k.set(q, f64.add(q, rounded));
      if (this.#format.isWeighted) {
        const weighted = f64.mul(weight(), rounded);
        k.set(qq, f64.mulAdd(weighted, rounded, qq));
        k.set(xq, f64.add(xq, f64.mul(weighted, x)));
        return;
      }
      k.set(qq, f64.mulAdd(rounded, rounded, qq));
      k.set(xq, f64.mulAdd(rounded, x, xq));
    });
    return { q, qq, xq };
  }

  writeQuants(scale: Doubles, min: Doubles | undefined, values: Word, quads: Word): void {
    const { quant } = this.#rounding(scale, min);
    this.blocks.quantize(this.#format.length, values, quads, (x) => quant(this.widen(x)));
  }

  fitScale(values: Word, peakLevels: Float64Array): Doubles {
    const { div, mul } = this.k.f64;
    const peak = this.widen(this.blocks.peak(this.#format.length, values));
    const { best, update } = this.argMin([div(peak, peakLevels[0])], 0);
    for (const level of peakLevels) {
      const { qq, xq } = this.round(div(peak, level));
      const scale = div(xq, qq);
      update(mul(mul(scale, -1), xq), scale);
    }
    return best[0];
  }

  /** For uniform weights. */
  fitScaleAndMin(values: Word, clipMargins: Float64Array): Doubles[] {
    const { k } = this;
    const { add, sub, mul, div, compare, select } = k.f64;
    const { length, levels } = this.#format;
    const maxLevel = levels[levels.length - 1];
    const [least, greatest] = [k.f32.of(0), this.blocks.value(0, values)];
    this.blocks.forEachValue(length, values, (x) => {
      k.set(least, k.f32.min(least, x));
      k.set(greatest, k.f32.max(greatest, x));
    });
    const [range, depth] = [sub(this.widen(greatest), this.widen(least)), mul(this.widen(least), -1)];
    const sumX = this.sum();
    const { best, update } = this.argMin([div(range, maxLevel), depth], Number.POSITIVE_INFINITY);
    for (let trial = 0; trial < clipMargins.length; trial += 2) {
      const step = div(range, maxLevel + clipMargins[trial] + clipMargins[trial + 1]);
      const sums = this.round(step, sub(depth, mul(step, clipMargins[trial])));
      const { q, qq, xq } = sums;
      const determinant = sub(mul(qq, length), mul(q, q));
      const min = k.f64.max(div(sub(mul(q, xq), mul(qq, sumX)), determinant), 0);
      const scale = div(add(xq, mul(min, q)), qq);
      const isRegular = compare(determinant, "gt", mul(qq, 1e-9 * length));
      update(select(isRegular, this.error(sums, scale, { min, sumX }), Number.POSITIVE_INFINITY), scale, min);
    }
    return best;
  }

  sum(): Doubles {
    const total = this.constant(0);
    this.forEachLoaded((x) => this.k.set(total, this.k.f64.add(total, x)));
    return total;
  }

  error({ q, qq, xq }: RoundedSums, scale: Doubles, offset?: { min: Doubles; sumX: Doubles }): Doubles {
    const { add, sub, mul } = this.k.f64;
    const scaleTerms = mul(scale, sub(mul(scale, qq), mul(offset ? add(xq, mul(offset.min, q)) : xq, 2)));
    if (!offset) return scaleTerms;
    return add(scaleTerms, mul(offset.min, add(mul(offset.min, this.#format.length), mul(offset.sumX, 2))));
  }

  /** Stores an f16 scale, and returns it as it was rounded. */
  storeScale(offset: number, scale: Floats): Doubles {
    this.blocks.storeScale(offset, scale);
    return this.widen(this.k.f32.narrow(scale, "f16"));
  }

  /** `fits` is the base for a sub-block's slots from FITS. */
  forEachSubBlock(body: (values: Word, fits: Word, quads: Word) => void): void {
    const [blocks, { length }] = [this.blocks, this.#format];
    const [values, fits, quads] = [0, 0, QUADS].map((slot) => blocks.pointer(slot));
    this.k.repeat(blocks.length / length, () => {
      body(values, fits, quads);
      blocks.skip(values, length);
      blocks.skip(fits, 1);
      blocks.skip(quads, length / 4);
    });
  }

  storeInteger(slot: number, base: Word, value: Doubles): void {
    this.k.i32.store("i32", this.blocks.slot(slot, base), this.k.i32.fromFloats(this.narrow(value)));
  }
}

const quadsIn =
  (blocks: LaneBlocks) =>
  (index: number): Ints =>
    blocks.integer(QUADS + index);
const fitsIn =
  (k: Emitter, blocks: LaneBlocks) =>
  (index: number): Ints =>
    packBytes(k, (byte) => blocks.integer(FITS + 4 * index + byte));

export function affineKQuantEncoder(method: Method<"affineKQuant">): BlockEncoder {
  const { subBlockLength, maxQuant, dAt, maxScale } = method;
  const levels = Int8Array.from(times(maxQuant + 1, (quant) => quant));
  return searching((emitter, blocks) => {
    const search = new LaneSearch(emitter, blocks, { length: subBlockLength, levels, hasMin: true });
    const { f32, f64 } = search.k;
    const subBlocks = blocks.length / subBlockLength;
    const slots = [FITS, FITS + subBlocks];
    blocks.requireFinite();
    search.forEachSubBlock((values, fits) => {
      search.load(values);
      for (const [i, fit] of search.fitScaleAndMin(values, method.clipMargins).entries()) {
        f32.store("f32", blocks.slot(slots[i], fits), search.narrow(fit));
      }
    });
    const units = slots.map((slot, i) =>
      search.storeScale(dAt + 2 * i, f32.div(blocks.absMax(slot, subBlocks), maxScale)),
    );
    const scaled = (integers: readonly Doubles[]): Doubles[] => integers.map((each, i) => f64.mul(each, units[i]));

    search.forEachSubBlock((values, fits, quads) => {
      search.load(values);
      const sumX = search.sum();
      const floors = slots.map((slot, i) =>
        search.floorScale(search.widen(blocks.value(slot, fits)), units[i], 0, maxScale),
      );
      const { best, update } = search.argMin(floors, Number.POSITIVE_INFINITY);
      for (let corner = 0; corner < 4; corner++) {
        const trial = [f64.add(floors[0], corner >> 1), f64.add(floors[1], corner & 1)];
        const [scale, min] = scaled(trial);
        update(search.error(search.round(scale, min), scale, { min, sumX }), ...trial);
      }
      const [scale, min] = scaled(best);
      search.writeQuants(scale, min, values, quads);
      for (const [i, slot] of slots.entries()) search.storeInteger(slot, fits, best[i]);
    });
    blocks.storePacked(method.scales, 2 * subBlocks, maxScale, fitsIn(emitter, blocks));
    blocks.storePacked(method.quants, blocks.length, maxQuant, quadsIn(blocks));
  });
}

/** See `outlierWeights` in k-quants.ts. */
function outlierWeights(search: LaneSearch, blocks: LaneBlocks): (x: Doubles) => Doubles {
  const { k } = search;
  const { add, mul, div, compare, select } = k.f64;
  const sumXX = search.constant(0);
  blocks.forEachValue(blocks.length, undefined, (value) => {
    const x = search.widen(value);
    k.set(sumXX, k.f64.mulAdd(x, x, sumXX));
  });
  const inverseMeanSquare = select(compare(sumXX, "eq", 0), 0, div(blocks.length, sumXX));
  return (x) => {
    const square = mul(mul(x, x), inverseMeanSquare);
    return search.widen(search.narrow(add(mul(square, square), 1)));
  };
}

export function symmetricKQuantEncoder(method: Method<"symmetricKQuant">): BlockEncoder {
  const { subBlockLength, levels, scaleBias, weighsOutliers } = method;
  return searching((emitter, blocks) => {
    const search = new LaneSearch(emitter, blocks, { length: subBlockLength, levels, isWeighted: weighsOutliers });
    const { f32, f64 } = search.k;
    const subBlocks = blocks.length / subBlockLength;
    blocks.requireFinite();
    const weightOf = weighsOutliers ? outlierWeights(search, blocks) : undefined;
    search.forEachSubBlock((values, fits) => {
      search.load(values, weightOf);
      f32.store("f32", blocks.slot(FITS, fits), search.narrow(search.fitScale(values, method.peakLevels)));
    });
    const d = search.storeScale(method.dAt, f32.div(blocks.peak(subBlocks, blocks.pointer(FITS)), -scaleBias));

    search.forEachSubBlock((values, fits, quads) => {
      search.load(values, weightOf);
      const floor = search.floorScale(search.widen(blocks.value(FITS, fits)), d, -scaleBias, scaleBias - 1);
      const { best, update } = search.argMin([floor], Number.POSITIVE_INFINITY);
      for (const trial of [floor, f64.add(floor, 1)]) {
        const scale = f64.mul(d, trial);
        update(search.error(search.round(scale), scale), trial);
      }
      search.writeQuants(f64.mul(d, best[0]), undefined, values, quads);
      search.storeInteger(FITS, fits, f64.add(best[0], scaleBias));
    });
    blocks.storePacked(method.scales, subBlocks, 2 * scaleBias - 1, fitsIn(emitter, blocks));
    blocks.storePacked(method.quants, blocks.length, levels.length - 1, quadsIn(blocks));
  });
}

export function scaleSearchEncoder({ levels, peakLevels, quants }: Method<"scaleSearch">): BlockEncoder {
  return searching((k, blocks) => {
    const search = new LaneSearch(k, blocks, { length: blocks.length, levels });
    blocks.requireFinite();
    search.load(k.scratch);
    const scale = search.storeScale(0, search.roundToOdd(search.fitScale(k.scratch, peakLevels)));
    search.writeQuants(scale, undefined, k.scratch, blocks.pointer(QUADS));
    blocks.storePacked(quants, blocks.length, levels.length - 1, quadsIn(blocks));
  });
}
