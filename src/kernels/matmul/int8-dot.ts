/**
 * The arithmetic that both quantised microkernels share: one group of weights times one group of int8 activations.
 *
 * Each lane is a column of C and holds a quad, four consecutive quants. The four matching activations are broadcast,
 * and an int8 dot product adds the lane's four products. Within a group all arithmetic is on integers, sub-block scales
 * included. Then the int32 total is converted, multiplied by the two f32 scales, and added to the accumulator.
 *
 * A zero point or a min adds a multiple of the activations' sum, which was stored when they were quantised:
 * `sum(a * (q - z)) = sum(a * q) - z * sum(a)`.
 */
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { Address, Emitter, Floats, Ints, Target, Word } from "../language/emitter.js";
import { at, ELEMENT_BYTES } from "../language/emitter.js";
import { times } from "../loops.js";
import { packedFormatOf } from "../weights/catalog.js";
import type { BlockReader, QuantFormat, SubBlockScales } from "../weights/format.js";
import { subBlockCount, withUnsignedQuants } from "../weights/format.js";

/** The largest magnitude of a quantised activation. */
export const ACTIVATION_LIMIT = 127;

/** The instructions that multiply a quad of weights by activations, and the form that they need the activations in. */
export interface DotMethod {
  readonly element: "i8" | "i16";
  /** The factor by which its sums are too large. */
  readonly gain: number;
  /** How many `multiplyAdd`s a partial sum takes before it must be widened. Infinite for 32-bit sums. */
  readonly maxTerms: number;
  /** Puts consecutive activations in their stored order. */
  arrange(k: Emitter, values: Ints): Ints;
  /** Turns a quad into one vector for each four bytes of its activations. */
  operands(k: Emitter, quants: Ints): Iterable<Ints>;
  multiplyAdd(k: Emitter, weights: Ints, activations: Ints, partial: Ints | undefined): Ints;
  /** Turns a sub-block scale, given in both int16 halves of each lane, into the form that `widen` takes. */
  multiplier(k: Emitter, scale: Ints): Ints;
  widen(k: Emitter, partial: Ints, multiplier: Ints | undefined): Ints;
}

const ONE_IN_EACH_INT16 = 0x00010001;
const GAIN_BITS = 8;

/** `sdot` or `vpdpbusd`. Every format's quants fit a signed byte, and `withUnsignedQuants` makes them unsigned. */
const DOT_INT8: DotMethod = {
  element: "i8",
  gain: 1,
  maxTerms: Infinity,
  arrange: (_k, values) => values,
  operands: (_k, quants) => [quants],
  multiplyAdd: (k, weights, activations, partial) => k.packed.dotInt8(weights, activations, partial ?? 0),
  multiplier: (k, scale) => k.i32.shiftRightSigned(scale, 16),
  widen: (k, partial, multiplier) => (multiplier ? k.i32.mul(partial, multiplier) : partial),
};

/** `maddubs` into 16-bit partial sums, which `pmaddwd` widens and scales. */
const MADDUBS: Omit<DotMethod, "maxTerms"> = {
  element: "i8",
  gain: 1,
  arrange: (_k, values) => values,
  operands: (_k, quants) => [quants],
  multiplyAdd({ packed }, weights, activations, partial) {
    const pairs = packed.maddubs(weights, activations);
    return partial ? packed.addInt16(partial, pairs) : pairs;
  },
  multiplier: (_k, scale) => scale,
  widen: (k, partial, multiplier) => k.packed.dotInt16(partial, multiplier ?? ONE_IN_EACH_INT16),
};

/**
 * The fallback without an int8 dot product. One shift each widens a quad's even and odd bytes to int16. That leaves the
 * even ones 256 times too large, so the activations for the odd ones are stored 256 times larger too.
 */
const DOT_INT16: Omit<DotMethod, "gain"> = {
  element: "i16",
  maxTerms: Infinity,
  arrange(k, values) {
    const inEachQuad = (quad: number[]): Ints => k.i32.ofLanes(times(k.target.lanes, (lane) => quad[lane % 4]));
    const reversed = k.i32.swapLanes(k.i32.swapLanes(values, 1), 2);
    return k.i32.mul(k.i32.select(inEachQuad([0, -1, -1, 0]), reversed, values), inEachQuad([1, 1, 256, 256]));
  },
  *operands(k, quants) {
    yield k.packed.shiftLeftInt16(quants, 8);
    yield k.packed.shiftRightSignedInt16(quants, 8);
  },
  multiplyAdd: (k, weights, activations, partial) => addOptional(k, partial, k.packed.dotInt16(weights, activations)),
  multiplier: (k, scale) => k.i32.shiftRightSigned(scale, 16),
  // Multiplying by a sub-block scale leaves no room for the gain.
  widen: ({ i32 }, partial, multiplier) =>
    multiplier ? i32.mul(i32.shiftRightSigned(partial, GAIN_BITS), multiplier) : partial,
};

/**
 * How a group of quantised activations is stored for one type of weight: its quants, its f32 scale, and then any sums
 * for the weights' zero point or min. Those are one f32, or one int16 for each sub-block.
 */
export interface GroupLayout {
  readonly key: string;
  readonly format: QuantFormat;
  readonly dot: DotMethod;
  readonly hasSums: boolean;
  readonly scaleOffset: number;
  readonly sumsOffset: number;
  readonly bytes: number;
}

export function groupLayout(target: Target, weightType: DType): GroupLayout {
  const stored = packedFormatOf(weightType);
  const format = target.int8Dot === "unsigned" ? withUnsignedQuants(stored) : stored;
  const { groupLength, zeroPoint, subBlocks } = format;
  const dot = chooseDotMethod(target, format);
  const hasSums = zeroPoint !== 0 || format.min !== undefined;
  const scaleOffset = groupLength * ELEMENT_BYTES[dot.element];
  const sumBytes = subBlocks ? 2 * subBlockCount(format) : 4;
  const sums = subBlocks ? `each ${subBlocks.length}` : `zeroPoint=${zeroPoint}`;
  const key = `${groupLength} ${dot.element} gain=${dot.gain} sums ${hasSums ? sums : "none"}`;
  const sumsOffset = scaleOffset + 4;
  return { key, format, dot, hasSums, scaleOffset, sumsOffset, bytes: sumsOffset + (hasSums ? sumBytes : 0) };
}

function chooseDotMethod(target: Target, { range: [min, max], subBlocks }: QuantFormat): DotMethod {
  const maxTerms = Math.floor(0x7fff / (2 * max * ACTIVATION_LIMIT));
  const maddubs = target.hasMaddubs && min >= 0 && max <= 127 ? { ...MADDUBS, maxTerms } : undefined;
  // With 16 registers, `vpdpbusd` measured a third slower than `maddubs` on types with sub-blocks.
  if (maddubs && subBlocks && target.vectorRegisters <= 16) return maddubs;
  if (target.int8Dot) return DOT_INT8;
  return maddubs ?? { ...DOT_INT16, gain: subBlocks ? 1 : 2 ** GAIN_BITS };
}

/** Weights to multiply by the four bytes of activations at this offset. */
export interface WeightVector {
  readonly offset: number;
  readonly weights: Ints;
}

/** One panel's sub-block. Its code is emitted lazily, as each member is read. */
export interface SubBlock {
  readonly operands: Iterator<WeightVector, void> & Iterable<WeightVector>;
  readonly multiplier?: () => Ints;
}

/**
 * Adds the int32 dot product of each panel's sub-block with each row's activations to `totals`, which is row-major over
 * the tile and may start empty.
 */
export function accumulateSubBlock(
  k: Emitter,
  dot: DotMethod,
  panels: readonly SubBlock[],
  rows: readonly Address[],
  totals: Ints[],
): void {
  const needsWidening = dot.maxTerms < Infinity || panels[0].multiplier !== undefined;
  const partials = needsWidening ? [] : totals;
  const multipliers: (Ints | undefined)[] = [];
  const widen = (cell: number): void => {
    const panel = cell % panels.length;
    multipliers[panel] ??= panels[panel].multiplier?.();
    totals[cell] = addOptional(k, totals[cell], dot.widen(k, partials[cell], multipliers[panel]));
  };
  let done = 0;
  for (const first of panels[0].operands) {
    const operands = [first, ...panels.slice(1).map((panel) => panel.operands.next().value as WeightVector)];
    const isFull = ++done % dot.maxTerms === 0;
    for (const [row, { base, offset }] of rows.entries()) {
      const activations = k.i32.broadcast("i32", at(base, offset + first.offset));
      for (const [panel, { weights }] of operands.entries()) {
        const cell = row * panels.length + panel;
        partials[cell] = dot.multiplyAdd(k, weights, activations, partials[cell]);
        if (isFull) widen(cell);
      }
    }
    if (isFull) partials.length = 0;
    // The loads of a whole quad fit in registers beside a few sums.
    const endsQuad = done % ELEMENT_BYTES[dot.element] === 0;
    if (endsQuad || partials.length > 2) k.schedulingBarrier(needsWidening ? [...totals, ...partials] : totals);
  }
  if (needsWidening) for (const cell of partials.keys()) widen(cell);
}

/** One panel's scales for a whole group. Each is emitted when it is called. */
export interface GroupScales {
  scale(): Floats;
  min(): Floats;
  /** Two of `sumScalesOf`, as the int16 halves of each lane. */
  sumScalePair(pair: number): Ints;
}

interface PackedGroup extends GroupScales {
  subBlock(index: number): SubBlock;
}

/** What multiplies each sub-block's sum of activations: its min, or with a zero point its scale. */
export function sumScalesOf({ subBlocks, zeroPoint }: QuantFormat): SubBlockScales | undefined {
  return zeroPoint === 0 ? subBlocks?.mins : subBlocks?.scales;
}

/** Readers for the groups of the packed block at `panel`. */
export function packedGroups(k: Emitter, dtype: DType, { format, dot }: GroupLayout, panel: Word): PackedGroup[] {
  const { lanes } = k.target;
  const blocks: BlockReader = {
    word: (offset) => k.i32.load("i32", at(panel, offset * lanes)),
    unsigned: (element, offset) => k.i32.load(element, at(panel, offset * lanes)),
    f16: (offset) => k.f32.load("f16", at(panel, offset * lanes)),
  };
  /** Widens the scales of two sub-blocks, which share a word, to the int16 halves of each lane. */
  const int16Pairs = (scales: SubBlockScales | undefined): ((low: number, high: number) => Ints) => {
    const words: Ints[] = [];
    return (low, high) => {
      words[low >> 2] ??= (scales as SubBlockScales)(k, blocks, low >> 2);
      return k.packed.shiftRightSignedInt16(k.packed.shuffleBytes(words[low >> 2], [-1, low % 4, -1, high % 4]), 8);
    };
  };
  function* operands(index: number): Generator<WeightVector, void> {
    for (const { position, quants } of format.quads(k, blocks, index)) {
      let offset = position * ELEMENT_BYTES[dot.element];
      for (const weights of dot.operands(k, quants)) {
        yield { offset, weights };
        offset += 4;
      }
    }
  }
  return times(LAYOUTS[dtype].blockLength / format.groupLength, (group) => {
    const [scales, sumScales] = [format.subBlocks?.scales, sumScalesOf(format)].map(int16Pairs);
    return {
      scale: () => format.scale(k, blocks, group),
      min: () => format.min?.(k, blocks) as Floats,
      sumScalePair: (pair) => sumScales(2 * pair, 2 * pair + 1),
      subBlock: (index) => ({
        operands: operands(group * subBlockCount(format) + index),
        multiplier: format.subBlocks && (() => dot.multiplier(k, scales(index, index))),
      }),
    };
  });
}

/** One group of weights from each panel, and the matching group of activations in each row. */
export interface GroupOperands {
  readonly layout: GroupLayout;
  readonly panels: readonly GroupScales[];
  readonly rows: readonly Address[];
  /** Adds every sub-block's dot products to `dots`, which may start empty. */
  addSubBlocks(k: Emitter, dots: Ints[]): void;
}

/** Adds one group's contribution to the f32 accumulators, which are row-major over the tile. */
export function accumulateGroup(emitter: Emitter, group: GroupOperands, sums: readonly Floats[]): void {
  // Every barrier must name the accumulators too, or V8 computes their earlier terms again.
  const k: Emitter = { ...emitter, schedulingBarrier: (vectors) => emitter.schedulingBarrier([...sums, ...vectors]) };
  const { f32 } = k;
  const { layout, panels, rows } = group;
  const { format, scaleOffset, sumsOffset } = layout;
  /** Adds `term * multiplier` to each accumulator. `term` gets its row's floats at these offsets. */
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
    add(multipliers, [scaleOffset], (cell, [scale]) => f32.mul(f32.fromInts(integers[cell]), scale));

  const hasZeroPoint = format.zeroPoint !== 0;
  const dots =
    hasZeroPoint && format.subBlocks
      ? scaledActivationSums(k, group).map((sum) => k.i32.mul(sum, -format.zeroPoint))
      : [];
  group.addSubBlocks(k, dots);
  const scales = panels.map((panel) => panel.scale());
  if (hasZeroPoint && !format.subBlocks) {
    add(scales, [scaleOffset, sumsOffset], (cell, [scale, correction]) =>
      f32.mulAdd(f32.fromInts(dots[cell]), scale, correction),
    );
  } else addScaled(scales, dots);

  if (!format.min) return;
  const totals = format.subBlocks && scaledActivationSums(k, group);
  const mins = panels.map((panel) => panel.min());
  if (totals) addScaled(mins, totals);
  else add(mins, [sumsOffset], (_cell, [sum]) => sum);
}

/** The sum over sub-blocks of each one's sum of activations times its entry of `sumScalesOf`. */
function scaledActivationSums(k: Emitter, { layout, panels, rows }: GroupOperands): Ints[] {
  const totals: Ints[] = [];
  for (let pair = 0; pair < subBlockCount(layout.format) / 2; pair++) {
    const scales = panels.map((panel) => panel.sumScalePair(pair));
    for (const [row, { base, offset }] of rows.entries()) {
      const sums = k.i32.broadcast("i32", at(base, offset + layout.sumsOffset + 4 * pair));
      for (const [panel, scale] of scales.entries()) {
        const cell = row * panels.length + panel;
        totals[cell] = addOptional(k, totals[cell], k.packed.dotInt16(scale, sums));
      }
    }
    k.schedulingBarrier(totals);
  }
  return totals;
}

function addOptional(k: Emitter, sum: Ints | undefined, term: Ints): Ints {
  return sum ? k.i32.add(sum, term) : term;
}
