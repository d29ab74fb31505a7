import { type Address, at, type Emitter, type Ints, type Target } from "../language/emitter.js";
import { times } from "../nest.js";
import type { Format, Quad } from "../weights/format.js";

/** Activations are quantised to this magnitude at most. */
export const ACTIVATION_LIMIT = 127;

export interface SubBlock {
  readonly quads: Iterable<Quad>;
  /** Emits the integer that multiplies the whole sub-block, in both halves of each lane. */
  readonly factor?: () => Ints;
}

export function accumulate(k: Emitter, sums: Ints[], row: number, term: Ints): void {
  sums[row] = sums[row] ? k.i32.add(sums[row], term) : term;
}

/** A way to multiply quads of weights by quantised activations, with the form that it needs those in. */
export interface MultiplyStep {
  readonly element: "i8" | "i16";
  /** Its sums come out this many times too large. */
  readonly gain: number;
  /** How many integer sums each row keeps while it multiplies sub-blocks with factors. */
  readonly sumsPerRow: number;
  /** Puts consecutive activations in the order in which they are stored. */
  arrange(k: Emitter, values: Ints): Ints;
  /** Adds the 32-bit dot products of a sub-block with the activations at each address to `sums`, which may be empty. */
  addDots(k: Emitter, subBlock: SubBlock, activations: readonly Address[], sums: Ints[]): void;
}

export function multiplyStep(target: Target, { range: [least, greatest], subBlocks }: Format): MultiplyStep {
  if (!target.hasBytePairs || least < 0) return { ...HALVES, gain: subBlocks ? 1 : 2 ** GAIN_BITS };
  return bytePairs(Math.floor(0x7fff / (2 * greatest * ACTIVATION_LIMIT)));
}

const ONE_IN_EACH_HALF = 0x00010001;
const GAIN_BITS = 8;

/** Sums stay in 16 bits for `run` quads, the most that cannot overflow. */
function bytePairs(run: number): MultiplyStep {
  return {
    element: "i8",
    gain: 1,
    sumsPerRow: run === 1 ? 1 : 2,
    arrange: (_k, values) => values,
    addDots(k, { quads, factor }, activations, sums) {
      let multiplier: Ints | undefined;
      const narrow: Ints[] = [];
      const widen = (row: number, sum: Ints): void => {
        multiplier ??= factor?.();
        accumulate(k, sums, row, k.packed.dotHalves(sum, multiplier ?? ONE_IN_EACH_HALF));
      };
      let done = 0;
      for (const { position, codes } of quads) {
        const endsRun = ++done % run === 0;
        for (const [row, { base, offset }] of activations.entries()) {
          const pairs = k.packed.dotBytePairs(codes, k.i32.broadcast("i32", at(base, offset + position)));
          narrow[row] = narrow[row] ? k.packed.addHalves(narrow[row], pairs) : pairs;
          if (endsRun) widen(row, narrow[row]);
        }
        if (endsRun) narrow.length = 0;
        k.settle([...sums, ...narrow]);
      }
      for (const [row, sum] of narrow.entries()) widen(row, sum);
    },
  };
}

/**
 * A quad is its even bytes and its odd bytes, each widened by one shift. That leaves the even ones at the top of their
 * halves, so the activations that face the odd ones are stored that much larger.
 */
const HALVES: Omit<MultiplyStep, "gain"> = {
  element: "i16",
  sumsPerRow: 2,
  arrange(k, values) {
    const inEachQuad = (quad: number[]): Ints => k.i32.ofLanes(times(k.target.lanes, (lane) => quad[lane % 4]));
    const reversed = k.i32.swapLanes(k.i32.swapLanes(values, 1), 2);
    return k.i32.mul(k.i32.select(inEachQuad([0, -1, -1, 0]), reversed, values), inEachQuad([1, 1, 256, 256]));
  },
  addDots(k, { quads, factor }, activations, totals) {
    const sums = factor ? [] : totals;
    const settle = (): void => k.settle(factor ? [...totals, ...sums] : sums);
    const add = (weights: Ints, index: number): void => {
      for (const [row, { base, offset }] of activations.entries()) {
        const pair = k.packed.dotHalves(weights, k.i32.broadcast("i32", at(base, offset + index * 2)));
        accumulate(k, sums, row, pair);
      }
    };
    for (const { position, codes } of quads) {
      add(k.packed.shiftHalvesLeft(codes, 8), position);
      if (sums.length > 2) settle();
      add(k.packed.shiftHalvesRightSigned(codes, 8), position + 2);
      settle();
    }
    if (!factor) return;
    // A factor leaves no room for the gain.
    const multiplier = k.i32.shiftRightSigned(factor(), 16);
    for (const [row, sum] of sums.entries()) {
      accumulate(k, totals, row, k.i32.mul(k.i32.shiftRightSigned(sum, GAIN_BITS), multiplier));
    }
  },
};
