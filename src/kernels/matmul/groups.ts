// The arithmetic of one group of quantised weights, whichever form they are read from.
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type Floats,
  type Ints,
  type Word,
} from "../language/emitter.js";
import { times } from "../loops.js";
import { type Blocks, type Factors, type Format, subBlockCount } from "../weights/format.js";
import type { GroupLayout } from "./activations.js";
import { type Operand, plus, type SubBlock } from "./multiply.js";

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
export function factorsOfSums({ subBlocks, offset }: Format): Factors | undefined {
  return offset === 0 ? subBlocks?.minimums : subBlocks?.scales;
}

/** The groups of the packed block at `panel`. */
export function packedGroups(k: Emitter, dtype: DType, { format, step }: GroupLayout, panel: Word): PackedGroup[] {
  const { lanes } = k.target;
  const blocks: Blocks = {
    word: (offset) => k.i32.load("i32", at(panel, offset * lanes)),
    unsigned: (element, offset) => k.i32.load(element, at(panel, offset * lanes)),
    half: (offset) => k.f32.load("f16", at(panel, offset * lanes)),
  };
  /** Gives two sub-blocks' signed bytes of the same word, widened. */
  const inHalves = (factors: Factors | undefined): ((low: number, high: number) => Ints) => {
    const words: Ints[] = [];
    return (low, high) => {
      words[low >> 2] ??= (factors as Factors)(k, blocks, low >> 2);
      return k.packed.shiftHalvesRightSigned(k.packed.pickBytes(words[low >> 2], [-1, low % 4, -1, high % 4]), 8);
    };
  };
  function* operands(index: number): Generator<Operand, void> {
    for (const { position, codes } of format.quads(k, blocks, index)) {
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
      minimum: () => format.minimum?.(k, blocks) as Floats,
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
  const k: Emitter = { ...emitter, settle: (vectors) => emitter.settle([...sums, ...vectors]) };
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
    emitter.settle(sums);
  };
  const addScaled = (multipliers: Floats[], integers: Ints[]): void =>
    add(multipliers, [scaleAt], (cell, [scale]) => f32.mul(f32.fromInts(integers[cell]), scale));

  const hasOffset = format.offset !== 0;
  const dots = hasOffset && format.subBlocks ? weightedSums(k, group).map((sum) => k.i32.mul(sum, -format.offset)) : [];
  group.addSubBlocks(k, dots);
  const scales = panels.map((panel) => panel.scale());
  if (hasOffset && !format.subBlocks) {
    add(scales, [scaleAt, sumsAt], (cell, [scale, correction]) =>
      f32.mulAdd(f32.fromInts(dots[cell]), scale, correction),
    );
  } else addScaled(scales, dots);

  if (!format.minimum) return;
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
        totals[cell] = plus(k, totals[cell], k.packed.dotHalves(factor, sums));
      }
    }
    k.settle(totals);
  }
  return totals;
}

/** How many units of this length, a power of two, a depth holds. */
export function unitsIn(k: Emitter, depth: Word, length: number): Word {
  return k.word.shiftRight(depth, Math.log2(length));
}
