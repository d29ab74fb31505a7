import { type Address, at, ELEMENT_BYTES, type Emitter, type Ints, type Target } from "../language/emitter.js";
import { times } from "../loops.js";
import type { Format } from "../weights/format.js";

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

export function multiplyStep(target: Target, { range: [least, greatest], subBlocks }: Format): MultiplyStep {
  const run = Math.floor(0x7fff / (2 * greatest * ACTIVATION_LIMIT));
  const pairs = target.hasBytePairs && least >= 0 && greatest <= 127 ? { ...BYTE_PAIRS, run } : undefined;
  // With 16 registers, quads measured a third slower than pairs on types with sub-blocks.
  if (pairs && subBlocks && target.vectorRegisters <= 16) return pairs;
  if (target.byteQuads) return BYTE_QUADS;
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
  multiplyAdd: (k, weights, activations, partial) => k.packed.dotByteQuads(weights, activations, partial ?? 0),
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
    const pairs = packed.dotBytePairs(weights, activations);
    return partial ? packed.addHalves(partial, pairs) : pairs;
  },
  multiplier: (_k, factor) => factor,
  widen: (k, partial, multiplier) => k.packed.dotHalves(partial, multiplier ?? ONE_IN_EACH_HALF),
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
    yield k.packed.shiftHalvesLeft(codes, 8);
    yield k.packed.shiftHalvesRightSigned(codes, 8);
  },
  multiplyAdd: (k, weights, activations, partial) => plus(k, partial, k.packed.dotHalves(weights, activations)),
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
    if (endsQuad || partials.length > 2) k.settle(needsWidening ? [...totals, ...partials] : totals);
  }
  if (needsWidening) for (const cell of partials.keys()) widen(cell);
}
