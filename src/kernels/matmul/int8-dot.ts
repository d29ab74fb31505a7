/**
 * The arithmetic that both quantised microkernels share: one group of weights times one group of int8 activations.
 *
 * Each lane is a column of C and holds a quad, four consecutive quants. The four matching activations are broadcast,
 * and an int8 dot product adds the lane's four products. Within a group all arithmetic is on integers, sub-block scales
 * included. Then the int32 total is converted, multiplied by the two f32 scales, and added to the accumulator.
 *
 * A zero point or a min adds a multiple of the activations' sum, which was stored when they were quantised:
 * `sum(a * (q - z)) = sum(a * q) - z * sum(a)`.
 *
 * With `smmla` a vector of sums is instead a 2x2 fragment of C. The arithmetic is the same, with a pair of rows for
 * each row, and a pair of columns for each panel.
 */
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { Emitter, Floats, Ints, Target, Word } from "../language/emitter.js";
import { at, ELEMENT_BYTES } from "../language/emitter.js";
import { times } from "../loops.js";
import { packedFormatOf } from "../weights/catalog.js";
import type { BlockReader, QuantFormat, SubBlockScales } from "../weights/format.js";
import { subBlockCount, subBlockLength, withUnsignedQuants } from "../weights/format.js";

/** The largest magnitude of a quantised activation. */
export const ACTIVATION_LIMIT = 127;
/** A sum that is stored as two bytes has this many bits in the low one. */
export const LOW_SUM_BITS = 7;

/** The instructions that multiply a quad of weights by activations, and the form that they need the activations in. */
export interface DotMethod {
  readonly element: "i8" | "i16";
  /** The bytes of a row's activations that one `multiplyAdd` takes. */
  readonly step: 4 | 8;
  /** The factor by which its sums are too large. */
  readonly gain: number;
  /** How many `multiplyAdd`s a partial sum takes before it must be widened. Infinite for 32-bit sums. */
  readonly maxTerms: number;
  /** Puts consecutive activations in their stored order. */
  arrange(k: Emitter, values: Ints): Ints;
  /** Turns a quad into one vector for each four bytes of its activations. */
  operands(k: Emitter, quants: Ints): Iterable<Ints>;
  /** `activations` is what a `RowReader` gave for this offset. */
  multiplyAdd(k: Emitter, weights: Ints, activations: Ints, partial: Ints | undefined, offset: number): Ints;
  /** Where `multiplyAdd` is two instructions, the second. */
  add?(k: Emitter, partial: Ints, products: Ints): Ints;
  /** Turns a sub-block scale, given in both int16 halves of each lane, into the form that `widen` takes. */
  multiplier(k: Emitter, scale: Ints): Ints;
  /** Scales a partial sum, and adds it to an int32 total. */
  widen(k: Emitter, partial: Ints, multiplier: Ints | undefined, total: Ints | undefined): Ints;
}

const ONE_IN_EACH_INT16 = 0x00010001;
const GAIN_BITS = 8;

/** `sdot` or `vpdpbusd`. Every format's quants fit a signed byte, and `withUnsignedQuants` makes them unsigned. */
const DOT_INT8: DotMethod = {
  element: "i8",
  step: 4,
  gain: 1,
  maxTerms: Infinity,
  arrange: (_k, values) => values,
  operands: (_k, quants) => [quants],
  multiplyAdd: (k, weights, activations, partial) => k.packed.dotInt8(weights, activations, partial ?? 0),
  multiplier: (k, scale) => k.i32.shiftRightSigned(scale, 16),
  widen(k, partial, multiplier, total) {
    if (!multiplier) return addOptional(k, total, partial);
    return total ? k.i32.mulAdd(partial, multiplier, total) : k.i32.mul(partial, multiplier);
  },
};

/** `sdot` by element, on a vector that holds sixteen of a row's activations. */
export const DOT_INT8_BY_LANE: DotMethod = {
  ...DOT_INT8,
  multiplyAdd: (k, weights, activations, partial, offset) =>
    k.packed.dotInt8ByLane(weights, activations, (offset / 4) % k.target.lanes, partial ?? 0),
};

/** `smmla`, on eight activations from each of two rows, and eight weights from each of two columns. */
export const MATMUL_INT8: DotMethod = {
  ...DOT_INT8,
  step: 8,
  multiplyAdd: (k, weights, activations, partial) => k.packed.matmulInt8(activations, weights, partial ?? 0),
};

/** `maddubs` into 16-bit partial sums, which `pmaddwd` widens and scales. */
const MADDUBS: Omit<DotMethod, "maxTerms"> = {
  element: "i8",
  step: 4,
  gain: 1,
  arrange: (_k, values) => values,
  operands: (_k, quants) => [quants],
  multiplyAdd({ packed }, weights, activations, partial) {
    const pairs = packed.maddubs(weights, activations);
    return partial ? packed.addInt16(partial, pairs) : pairs;
  },
  add: (k, partial, pairs) => k.packed.addInt16(partial, pairs),
  multiplier: (_k, scale) => scale,
  widen: (k, partial, multiplier, total) =>
    addOptional(k, total, k.packed.dotInt16(partial, multiplier ?? ONE_IN_EACH_INT16)),
};

/**
 * The fallback without an int8 dot product. One shift each widens a quad's even and odd bytes to int16. That leaves the
 * even ones 256 times too large, so the activations for the odd ones are stored 256 times larger too.
 */
const DOT_INT16: Omit<DotMethod, "gain"> = {
  element: "i16",
  step: 4,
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
  add: (k, partial, products) => k.i32.add(partial, products),
  multiplier: (k, scale) => k.i32.shiftRightSigned(scale, 16),
  // Multiplying by a sub-block scale leaves no room for the gain.
  widen: (k, partial, multiplier, total) =>
    DOT_INT8.widen(k, multiplier ? k.i32.shiftRightSigned(partial, GAIN_BITS) : partial, multiplier, total),
};

/**
 * The stored form of a group's sums of activations, for the weights' zero point or min.
 *
 * - "f32": the sum times the scale, and times minus the zero point if there is one.
 * - "i16": the sum of each sub-block.
 * - "bias": after each sub-block's quants, minus the zero point times the sums over the low and the high halves of its
 *   quads, as two int16s. They start `maddubs`'s partial sums, which may then wrap around on the way to the sums of
 *   centred quants, and need widening only once.
 * - "i32", for a zero point with a signed dot product: the sum times minus the zero point. The GEMV's int32 total
 *   starts from it, and so equals that of the GEMM's centred quants.
 * - "i8", for sub-blocks with a signed dot product: the high part of each one's sum, and then the low parts. They are
 *   multiplied like quants, since NEON takes three instructions for an int16 dot product.
 */
type SumsElement = "f32" | "i16" | "bias" | "i32" | "i8";

/** How a group of quantised activations is stored for one type of weight: its quants, its f32 scale, and any sums. */
export interface GroupLayout {
  readonly key: string;
  readonly format: QuantFormat;
  readonly dot: DotMethod;
  readonly sums: SumsElement | undefined;
  /** From one sub-block's quants to the next's. */
  readonly subBlockBytes: number;
  readonly scaleOffset: number;
  readonly sumsOffset: number;
  readonly bytes: number;
}

export function groupLayout(target: Target, weightType: DType): GroupLayout {
  const stored = packedFormatOf(weightType);
  const format = target.int8Dot === "unsigned" ? withUnsignedQuants(stored) : stored;
  const { groupLength, zeroPoint, subBlocks } = format;
  const chosen = chooseDotMethod(target, format);
  const isBiased = chosen.maxTerms < Infinity && fitsInt16WhenCentred(format);
  const dot = isBiased ? { ...chosen, maxTerms: subBlockLength(format) / 4 } : chosen;
  const sums = isBiased ? "bias" : chooseSumsElement(target, format);
  const subBlockBytes = subBlockLength(format) * ELEMENT_BYTES[dot.element] + (isBiased ? 4 : 0);
  const quantBytes = subBlockCount(format) * subBlockBytes;
  const sumBytes = !sums || isBiased ? 0 : subBlocks ? 2 * subBlockCount(format) : 4;
  const key = `${groupLength} ${dot.element} gain=${dot.gain} sums ${sums ? `${sums} ${subBlocks?.length} ${zeroPoint}` : "none"}`;
  // Sums that are read like quants lie next to them.
  const [scaleOffset, sumsOffset] = sums === "i8" ? [quantBytes + sumBytes, quantBytes] : [quantBytes, quantBytes + 4];
  return { key, format, dot, sums, subBlockBytes, scaleOffset, sumsOffset, bytes: quantBytes + 4 + sumBytes };
}

/** Whether half of a sub-block's products fit an int16 once the zero point has been subtracted. */
function fitsInt16WhenCentred({ range: [min, max], zeroPoint, subBlocks }: QuantFormat): boolean {
  const largest = Math.max(zeroPoint - min, max - zeroPoint) * ACTIVATION_LIMIT;
  return zeroPoint !== 0 && subBlocks !== undefined && (subBlocks.length / 2) * largest <= 0x7fff;
}

function chooseSumsElement({ int8Dot }: Target, { zeroPoint, min, subBlocks }: QuantFormat): SumsElement | undefined {
  if (zeroPoint === 0 && !min) return undefined;
  if (subBlocks) return int8Dot === "signed" ? "i8" : "i16";
  return int8Dot === "signed" && !min ? "i32" : "f32";
}

function chooseDotMethod(target: Target, { range: [min, max], subBlocks }: QuantFormat): DotMethod {
  const maxTerms = Math.floor(0x7fff / (2 * max * ACTIVATION_LIMIT));
  const maddubs = target.hasMaddubs && min >= 0 && max <= 127 ? { ...MADDUBS, maxTerms } : undefined;
  // With 16 registers, `vpdpbusd` measured a third slower than `maddubs` on types with sub-blocks.
  if (maddubs && subBlocks && target.vectorRegisters <= 16) return maddubs;
  if (target.int8Dot) return DOT_INT8;
  return maddubs ?? { ...DOT_INT16, gain: subBlocks ? 1 : 2 ** GAIN_BITS };
}

/** Reads a row's quantised activations, at offsets in bytes. */
export interface RowReader {
  /** The operand of `DotMethod.multiplyAdd`. */
  quants(offset: number): Ints;
  /** 32 bits, such as a scale, in each of the row's lanes. */
  field(offset: number): Ints;
}

export function broadcastRow(k: Emitter, row: Word, start = 0): RowReader {
  const field = (offset: number): Ints => k.i32.broadcast("i32", at(row, start + offset));
  return { quants: field, field };
}

/** Weights to multiply by the activations at this offset. */
export interface WeightVector {
  readonly offset: number;
  readonly weights: Ints;
}

/** One panel's sub-block. Its code is emitted lazily, as each member is read. */
export interface SubBlock {
  readonly operands: Iterator<WeightVector, void> & Iterable<WeightVector>;
  readonly multiplier?: () => Ints;
  /** The offset of each row's "bias", if the activations have one. */
  readonly biasOffset?: number;
}

/**
 * Adds the int32 dot product of each panel's sub-block with each row's activations to `totals`, which is row-major over
 * the tile and may start empty.
 */
export function accumulateSubBlock(
  k: Emitter,
  dot: DotMethod,
  panels: readonly SubBlock[],
  rows: readonly RowReader[],
  totals: Ints[],
): void {
  const needsWidening = dot.maxTerms < Infinity || panels[0].multiplier !== undefined;
  const [{ biasOffset }] = panels;
  const partials = needsWidening ? [] : totals;
  const multipliers: (Ints | undefined)[] = [];
  const widen = (cell: number): void => {
    const panel = cell % panels.length;
    multipliers[panel] ??= panels[panel].multiplier?.();
    totals[cell] = dot.widen(k, partials[cell], multipliers[panel], totals[cell]);
  };
  let done = 0;
  for (const first of panels[0].operands) {
    const operands = [first, ...panels.slice(1).map((panel) => panel.operands.next().value as WeightVector)];
    done++;
    for (const [row, reader] of rows.entries()) {
      const activations = reader.quants(first.offset);
      const bias = done === 1 && biasOffset !== undefined ? reader.field(biasOffset) : undefined;
      const cells = panels.map((_, panel) => row * panels.length + panel);
      // All of a row's multiplies come before its adds. Zen 3 issues the two in turn a quarter more slowly.
      const results = operands.map(({ weights }, panel) =>
        dot.multiplyAdd(k, weights, activations, dot.add ? undefined : (bias ?? partials[cells[panel]]), first.offset),
      );
      for (const [panel, cell] of cells.entries()) {
        const partial = bias ?? partials[cell];
        partials[cell] = dot.add && partial ? dot.add(k, partial, results[panel]) : results[panel];
      }
      // A partial sum of one term needs no register of its own.
      if (dot.maxTerms === 1) cells.forEach(widen);
    }
    if (done % dot.maxTerms === 0) {
      if (dot.maxTerms > 1) for (const cell of partials.keys()) widen(cell);
      partials.length = 0;
    }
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
  /** One of the `sumScaleVectors` that hold `sumScalesOf`, in the element type of the sums. */
  sumScales(vector: number): Ints;
}

interface PackedGroup extends GroupScales {
  subBlock(index: number): SubBlock;
}

/** What multiplies each sub-block's sum of activations: its min, or with a zero point its scale. */
function sumScalesOf({ subBlocks, zeroPoint }: QuantFormat): SubBlockScales | undefined {
  return zeroPoint === 0 ? subBlocks?.mins : subBlocks?.scales;
}

export function sumScaleVectors({ format, dot, sums }: GroupLayout): number {
  return sumScalesOf(format) && sums !== "bias" ? subBlockCount(format) / (sums === "i8" ? dot.step : 2) : 0;
}

/** Readers for the groups of the packed block at `panel`. */
export function packedGroups(k: Emitter, dtype: DType, { format, dot, sums }: GroupLayout, panel: Word): PackedGroup[] {
  const { lanes } = k.target;
  const blocks: BlockReader = {
    word: (offset) => k.i32.load("i32", at(panel, offset * lanes)),
    unsigned: (element, offset) => k.i32.load(element, at(panel, offset * lanes)),
    f16: (offset) => k.f32.load("f16", at(panel, offset * lanes)),
  };
  const wordsOf = (scales: SubBlockScales | undefined): ((word: number) => Ints) =>
    emitOnce((word) => (scales as SubBlockScales)(k, blocks, word));
  /** Widens the scales of two sub-blocks, which share a word, to the int16 halves of each lane. */
  const int16Pair = (words: (word: number) => Ints, low: number, high: number): Ints =>
    k.packed.shiftRightSignedInt16(k.packed.shuffleBytes(words(low >> 2), [-1, low % 4, -1, high % 4]), 8);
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
    const [scales, sumScales] = [format.subBlocks?.scales, sumScalesOf(format)].map(wordsOf);
    return {
      scale: () => format.scale(k, blocks, group),
      min: () => format.min?.(k, blocks) as Floats,
      sumScales: sums === "i8" ? sumScales : (pair) => int16Pair(sumScales, 2 * pair, 2 * pair + 1),
      subBlock: (index) => ({
        operands: operands(group * subBlockCount(format) + index),
        multiplier: format.subBlocks && (() => dot.multiplier(k, int16Pair(scales, index, index))),
        biasOffset: sums === "bias" ? subBlockLength(format) : undefined,
      }),
    };
  });
}

/** One group of weights from each panel, and the matching group of activations in each row. */
export interface GroupOperands {
  readonly layout: GroupLayout;
  readonly panels: readonly GroupScales[];
  readonly rows: readonly RowReader[];
  /** The f32 accumulators, row-major over the tile. */
  readonly sums: readonly Floats[];
}

/** Adds every sub-block's dot products to `dots`, which may start empty. */
export type AddSubBlocks = (k: Emitter, dots: Ints[]) => void;

/** Adds one group's contribution to the accumulators. */
export function accumulateGroup(emitter: Emitter, group: GroupOperands, addSubBlocks: AddSubBlocks): void {
  // Every barrier must name the accumulators too, or V8 computes their earlier terms again.
  const schedulingBarrier: Emitter["schedulingBarrier"] = (vectors) =>
    emitter.schedulingBarrier([...group.sums, ...vectors]);
  const k: Emitter = { ...emitter, schedulingBarrier };
  const dots = zeroPointTerms(k, group);
  addSubBlocks(k, dots);
  accumulateDots(k, group, dots);
  accumulateMins(k, group);
}

/** What the int32 totals start from. It is empty if the zero point is corrected for elsewhere, or there is none. */
function zeroPointTerms(k: Emitter, group: GroupOperands): Ints[] {
  const { format, sums, sumsOffset } = group.layout;
  if (format.zeroPoint === 0 || sums === "f32" || sums === "bias") return [];
  if (sums === "i32") return group.rows.flatMap((row) => group.panels.map(() => row.field(sumsOffset)));
  return scaledActivationSums(k, group).map((sum) => k.i32.mul(sum, -format.zeroPoint));
}

/** Scales a group's int32 totals, and adds them to the accumulators. */
export function accumulateDots(k: Emitter, group: GroupOperands, dots: readonly Ints[]): void {
  const { format, sums, scaleOffset, sumsOffset } = group.layout;
  const scales = group.panels.map((panel) => panel.scale());
  if (format.zeroPoint !== 0 && sums === "f32") {
    addTerms(k, group, scales, [scaleOffset, sumsOffset], (cell, [scale, correction]) =>
      k.f32.mulAdd(k.f32.fromInts(dots[cell]), scale, correction),
    );
  } else addScaled(k, group, scales, dots);
}

/** Adds the terms of a group's min, if it has one, to the accumulators. */
export function accumulateMins(k: Emitter, group: GroupOperands): void {
  const { format, sumsOffset } = group.layout;
  if (!format.min) return;
  const totals = format.subBlocks && scaledActivationSums(k, group);
  const mins = group.panels.map((panel) => panel.min());
  if (totals) addScaled(k, group, mins, totals);
  else addTerms(k, group, mins, [sumsOffset], (_cell, [sum]) => sum);
}

/** Adds `term` times its panel's multiplier to each accumulator. `term` gets its row's floats at these offsets. */
function addTerms(
  k: Emitter,
  { rows, sums }: GroupOperands,
  multipliers: readonly Floats[],
  offsets: readonly number[],
  term: (cell: number, fields: Floats[]) => Floats,
): void {
  for (const [row, reader] of rows.entries()) {
    const fields = offsets.map((offset) => k.f32.fromBits(reader.field(offset)));
    for (const [panel, multiplier] of multipliers.entries()) {
      const cell = row * multipliers.length + panel;
      k.set(sums[cell], k.f32.mulAdd(term(cell, fields), multiplier, sums[cell]));
    }
  }
  k.schedulingBarrier([]);
}

function addScaled(k: Emitter, group: GroupOperands, multipliers: readonly Floats[], integers: readonly Ints[]): void {
  addTerms(k, group, multipliers, [group.layout.scaleOffset], (cell, [scale]) =>
    k.f32.mul(k.f32.fromInts(integers[cell]), scale),
  );
}

/** The sum over sub-blocks of each one's sum of activations times its entry of `sumScalesOf`. */
function scaledActivationSums(k: Emitter, { layout, panels, rows }: GroupOperands): Ints[] {
  const { format, dot, sumsOffset } = layout;
  const addProducts = (totals: Ints[], method: Pick<DotMethod, "step" | "multiplyAdd">, start: number): Ints[] => {
    for (let vector = 0; vector < sumScaleVectors(layout); vector++) {
      const scales = panels.map((panel) => panel.sumScales(vector));
      const offset = start + vector * method.step;
      for (const [row, reader] of rows.entries()) {
        const sums = reader.quants(offset);
        for (const [panel, scale] of scales.entries()) {
          const cell = row * panels.length + panel;
          totals[cell] = method.multiplyAdd(k, scale, sums, totals[cell], offset);
        }
      }
      k.schedulingBarrier(totals);
    }
    return totals;
  };
  if (layout.sums === "i16") return addProducts([], DOT_INT16, sumsOffset);
  const highParts = addProducts([], dot, sumsOffset).map((total) => k.i32.shiftLeft(total, LOW_SUM_BITS));
  return addProducts(highParts, dot, sumsOffset + subBlockCount(format));
}

function addOptional(k: Emitter, sum: Ints | undefined, term: Ints): Ints {
  return sum ? k.i32.add(sum, term) : term;
}

/** Emits the value for each index at its first use, and from then on keeps it in a register. */
export function emitOnce<Value>(emit: (index: number) => Value): (index: number) => Value {
  const values: Value[] = [];
  return (index) => {
    values[index] ??= emit(index);
    return values[index];
  };
}
