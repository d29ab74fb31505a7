import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type Floats,
  type Ints,
  type Target,
  type Word,
} from "../language/emitter.js";
import { times } from "../loops.js";
import type { QuantFormat } from "../weights/format.js";
import { type BlockReader, type SubBlockScales, subBlockCount } from "../weights/format.js";
import type { GroupLayout } from "./activations.js";

/** Activations are quantised to this magnitude at most. */
export const ACTIVATION_LIMIT = 127;

/** A way to multiply quads of weights by quantised activations, with the form that it needs those in. */
export interface MultiplyStep {
  readonly element: "i8" | "i16";
  /** Its sums come out this many times too large. */
  readonly gain: number;
  /** How many products a partial sum can take before it must be widened: infinitely many, if it has 32 bits. */
  readonly run: number;
  /** Puts consecutive activations in the order in which they are stored. */
  arrange(k: Emitter, values: Ints): Ints;
  /** A quad as the vectors that face each four bytes of its activations. */
  operands(k: Emitter, codes: Ints): Iterable<Ints>;
  multiplyAdd(k: Emitter, weights: Ints, activations: Ints, partial: Ints | undefined): Ints;
  /** A sub-block's factor, given in both halves of each lane, in the form that `widen` takes. */
  multiplier(k: Emitter, factor: Ints): Ints;
  widen(k: Emitter, partial: Ints, multiplier: Ints | undefined): Ints;
}

export function multiplyStep(target: Target, { range: [least, greatest], subBlocks }: QuantFormat): MultiplyStep {
  const run = Math.floor(0x7fff / (2 * greatest * ACTIVATION_LIMIT));
  const pairs = target.hasMaddubs && least >= 0 && greatest <= 127 ? { ...BYTE_PAIRS, run } : undefined;
  // With 16 registers, quads measured a third slower than pairs on types with sub-blocks.
  if (pairs && subBlocks && target.vectorRegisters <= 16) return pairs;
  if (target.int8Dot) return BYTE_QUADS;
  return pairs ?? { ...HALVES, gain: subBlocks ? 1 : 2 ** GAIN_BITS };
}

export function plus(k: Emitter, sum: Ints | undefined, term: Ints): Ints {
  return sum ? k.i32.add(sum, term) : term;
}

const ONE_IN_EACH_HALF = 0x00010001;
const GAIN_BITS = 8;

/** Signed weights suit every format, since none has a code above 127. For unsigned ones, see `withUnsignedCodes`. */
const BYTE_QUADS: MultiplyStep = {
  element: "i8",
  gain: 1,
  run: Infinity,
  arrange: (_k, values) => values,
  operands: (_k, codes) => [codes],
  multiplyAdd: (k, weights, activations, partial) => k.packed.dotInt8(weights, activations, partial ?? 0),
  multiplier: (k, factor) => k.i32.shiftRightSigned(factor, 16),
  widen: (k, partial, multiplier) => (multiplier ? k.i32.mul(partial, multiplier) : partial),
};

/** Partial sums have 16 bits. */
const BYTE_PAIRS: Omit<MultiplyStep, "run"> = {
  element: "i8",
  gain: 1,
  arrange: (_k, values) => values,
  operands: (_k, codes) => [codes],
  multiplyAdd({ packed }, weights, activations, partial) {
    const pairs = packed.maddubs(weights, activations);
    return partial ? packed.addInt16(partial, pairs) : pairs;
  },
  multiplier: (_k, factor) => factor,
  widen: (k, partial, multiplier) => k.packed.dotInt16(partial, multiplier ?? ONE_IN_EACH_HALF),
};

/**
 * A quad is its even bytes and its odd bytes, each widened by one shift. That leaves the even ones at the top of their
 * halves, so the activations that face the odd ones are stored that much larger.
 */
const HALVES: Omit<MultiplyStep, "gain"> = {
  element: "i16",
  run: Infinity,
  arrange(k, values) {
    const inEachQuad = (quad: number[]): Ints => k.i32.ofLanes(times(k.target.lanes, (lane) => quad[lane % 4]));
    const reversed = k.i32.swapLanes(k.i32.swapLanes(values, 1), 2);
    return k.i32.mul(k.i32.select(inEachQuad([0, -1, -1, 0]), reversed, values), inEachQuad([1, 1, 256, 256]));
  },
  *operands(k, codes) {
    yield k.packed.shiftLeftInt16(codes, 8);
    yield k.packed.shiftRightSignedInt16(codes, 8);
  },
  multiplyAdd: (k, weights, activations, partial) => plus(k, partial, k.packed.dotInt16(weights, activations)),
  multiplier: (k, factor) => k.i32.shiftRightSigned(factor, 16),
  // A factor leaves no room for the gain.
  widen: ({ i32 }, partial, multiplier) =>
    multiplier ? i32.mul(i32.shiftRightSigned(partial, GAIN_BITS), multiplier) : partial,
};

/** Weights that face the four bytes of activations at this offset. */
export interface Operand {
  readonly offset: number;
  readonly weights: Ints;
}

/** Code is emitted as each part is asked for. */
export interface SubBlock {
  readonly operands: Iterator<Operand, void> & Iterable<Operand>;
  readonly multiplier?: () => Ints;
}

/**
 * Adds the dot products of each panel's sub-block with the activations at each address to `totals`, which holds the
 * panels of one row after another, and may be empty.
 */
export function addDots(
  k: Emitter,
  step: MultiplyStep,
  panels: readonly SubBlock[],
  rows: readonly Address[],
  totals: Ints[],
): void {
  const needsWidening = step.run < Infinity || panels[0].multiplier !== undefined;
  const partials = needsWidening ? [] : totals;
  const multipliers: (Ints | undefined)[] = [];
  const widen = (cell: number): void => {
    const panel = cell % panels.length;
    multipliers[panel] ??= panels[panel].multiplier?.();
    totals[cell] = plus(k, totals[cell], step.widen(k, partials[cell], multipliers[panel]));
  };
  let done = 0;
  for (const first of panels[0].operands) {
    const operands = [first, ...panels.slice(1).map((panel) => panel.operands.next().value as Operand)];
    const endsRun = ++done % step.run === 0;
    for (const [row, { base, offset }] of rows.entries()) {
      const activations = k.i32.broadcast("i32", at(base, offset + first.offset));
      for (const [panel, { weights }] of operands.entries()) {
        const cell = row * panels.length + panel;
        partials[cell] = step.multiplyAdd(k, weights, activations, partials[cell]);
        if (endsRun) widen(cell);
      }
    }
    if (endsRun) partials.length = 0;
    // The loads of a whole quad fit beside a few sums.
    const endsQuad = done % ELEMENT_BYTES[step.element] === 0;
    if (endsQuad || partials.length > 2) k.schedulingBarrier(needsWidening ? [...totals, ...partials] : totals);
  }
  if (needsWidening) for (const cell of partials.keys()) widen(cell);
}

// The arithmetic of one group of quantised weights, whichever form they are read from.

/** The parts of one panel's group that serve all of its sub-blocks. Each is emitted as it is asked for. */
export interface GroupScales {
  scale(): Floats;
  minimum(): Floats;
  /** What multiplies the activations' sums in two sub-blocks, as the halves of each lane. */
  factorPair(pair: number): Ints;
}

export interface PackedGroup extends GroupScales {
  subBlock(index: number): SubBlock;
}

/** The factors of the term that sums of activations make, where each sub-block has its own. */
export function factorsOfSums({ subBlocks, zeroPoint: offset }: QuantFormat): SubBlockScales | undefined {
  return offset === 0 ? subBlocks?.mins : subBlocks?.scales;
}

/** The groups of the packed block at `panel`. */
export function packedGroups(k: Emitter, dtype: DType, { format, step }: GroupLayout, panel: Word): PackedGroup[] {
  const { lanes } = k.target;
  const blocks: BlockReader = {
    word: (offset) => k.i32.load("i32", at(panel, offset * lanes)),
    unsigned: (element, offset) => k.i32.load(element, at(panel, offset * lanes)),
    f16: (offset) => k.f32.load("f16", at(panel, offset * lanes)),
  };
  /** Gives two sub-blocks' signed bytes of the same word, widened. */
  const inHalves = (factors: SubBlockScales | undefined): ((low: number, high: number) => Ints) => {
    const words: Ints[] = [];
    return (low, high) => {
      words[low >> 2] ??= (factors as SubBlockScales)(k, blocks, low >> 2);
      return k.packed.shiftRightSignedInt16(k.packed.shuffleBytes(words[low >> 2], [-1, low % 4, -1, high % 4]), 8);
    };
  };
  function* operands(index: number): Generator<Operand, void> {
    for (const { position, quants: codes } of format.quads(k, blocks, index)) {
      let offset = position * ELEMENT_BYTES[step.element];
      for (const weights of step.operands(k, codes)) {
        yield { offset, weights };
        offset += 4;
      }
    }
  }
  return times(LAYOUTS[dtype].blockLength / format.groupLength, (group) => {
    const [scales, ofSums] = [format.subBlocks?.scales, factorsOfSums(format)].map(inHalves);
    return {
      scale: () => format.scale(k, blocks, group),
      minimum: () => format.min?.(k, blocks) as Floats,
      factorPair: (pair) => ofSums(2 * pair, 2 * pair + 1),
      subBlock: (index) => ({
        operands: operands(group * subBlockCount(format) + index),
        multiplier: format.subBlocks && (() => step.multiplier(k, scales(index, index))),
      }),
    };
  });
}

/** One group of each panel, and the activations that face them. */
export interface Group {
  readonly layout: GroupLayout;
  readonly panels: readonly GroupScales[];
  readonly rows: readonly Address[];
  /** Adds every sub-block's dot products to these, which may be empty. */
  addSubBlocks(k: Emitter, dots: Ints[]): void;
}

/** Like all sums here, `sums` holds the panels of one row after another. */
export function addGroup(emitter: Emitter, group: Group, sums: readonly Floats[]): void {
  // What earlier groups, or earlier parts of this one, added to the sums must stay settled.
  const k: Emitter = { ...emitter, schedulingBarrier: (vectors) => emitter.schedulingBarrier([...sums, ...vectors]) };
  const { f32 } = k;
  const { layout, panels, rows } = group;
  const { format, scaleAt, sumsAt } = layout;
  /** Each term is made from its row's floats at these offsets. */
  const add = (multipliers: Floats[], offsets: number[], term: (cell: number, fields: Floats[]) => Floats): void => {
    for (const [row, { base, offset }] of rows.entries()) {
      const fields = offsets.map((field) => f32.broadcast("f32", at(base, offset + field)));
      for (const [panel, multiplier] of multipliers.entries()) {
        const cell = row * panels.length + panel;
        k.set(sums[cell], f32.mulAdd(term(cell, fields), multiplier, sums[cell]));
      }
    }
    emitter.schedulingBarrier(sums);
  };
  const addScaled = (multipliers: Floats[], integers: Ints[]): void =>
    add(multipliers, [scaleAt], (cell, [scale]) => f32.mul(f32.fromInts(integers[cell]), scale));

  const hasOffset = format.zeroPoint !== 0;
  const dots =
    hasOffset && format.subBlocks ? weightedSums(k, group).map((sum) => k.i32.mul(sum, -format.zeroPoint)) : [];
  group.addSubBlocks(k, dots);
  const scales = panels.map((panel) => panel.scale());
  if (hasOffset && !format.subBlocks) {
    add(scales, [scaleAt, sumsAt], (cell, [scale, correction]) =>
      f32.mulAdd(f32.fromInts(dots[cell]), scale, correction),
    );
  } else addScaled(scales, dots);

  if (!format.min) return;
  const totals = format.subBlocks && weightedSums(k, group);
  const minimums = panels.map((panel) => panel.minimum());
  if (totals) addScaled(minimums, totals);
  else add(minimums, [sumsAt], (_cell, [sum]) => sum);
}

/** The sum of every sub-block's activations times its factor. */
function weightedSums(k: Emitter, { layout, panels, rows }: Group): Ints[] {
  const totals: Ints[] = [];
  for (let pair = 0; pair < subBlockCount(layout.format) / 2; pair++) {
    const factors = panels.map((panel) => panel.factorPair(pair));
    for (const [row, { base, offset }] of rows.entries()) {
      const sums = k.i32.broadcast("i32", at(base, offset + layout.sumsAt + 4 * pair));
      for (const [panel, factor] of factors.entries()) {
        const cell = row * panels.length + panel;
        totals[cell] = plus(k, totals[cell], k.packed.dotInt16(factor, sums));
      }
    }
    k.schedulingBarrier(totals);
  }
  return totals;
}

/** How many units of this length, a power of two, a depth holds. */
export function unitsIn(k: Emitter, depth: Word, length: number): Word {
  return k.word.shiftRight(depth, Math.log2(length));
}
