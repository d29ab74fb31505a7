// The FFT of a group of signals that fits in cache.
//
// Layout: each lane has a transform of its own, so no butterfly moves data between lanes. The group is copied to a buffer
// in scratch memory, in digit-reversed order, and copied out from there (transfer.ts).
//
// Algorithm: mixed-radix Cooley-Tukey by decimation in time, in place and depth first, so that the early passes stay in
// L1. A real transform of even length is a complex one of half the length, on pairs of samples, with one more pass that
// untangles the spectra of the even and the odd samples.
import { primeFactors } from "../../base/math.js";
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  type Emitter,
  type FloatOps,
  type Floats,
  type Target,
  type Word,
} from "../language/emitter.js";
import { induction, pointerLoop, times } from "../loops.js";
import { butterfly, type Complex, multiply, type RealOps } from "./butterflies.js";
import { type ElementOrder, emitTransfer, type Group, type Reals, type VectorOps } from "./transfer.js";

export interface Transform {
  readonly dtype: "f32" | "f64";
  readonly length: number;
  /** The exponent is positive. */
  readonly inverse: boolean;
  readonly scale: number;
  /** The input is real, or for the inverse, the output. */
  readonly isReal: boolean;
}

const isHalved = ({ isReal, length }: Transform): boolean => isReal && length % 2 === 0;

/** The length of the complex transform. */
export const pointsOf = (transform: Transform): number => transform.length / (isHalved(transform) ? 2 : 1);

/** The buffer, which has room for the Nyquist bin, and then a word for the position of each element. */
export function scratchBytesFor({ lanes }: Target, transform: Transform): number {
  return (pointsOf(transform) + 1) * (8 * lanes + 4);
}

/** From the last pass to the first, which has no twiddle factors and so takes the largest radix. */
export function radicesOf(points: number): number[] {
  const odd = primeFactors(points).filter((factor) => factor > 2);
  const twos = Math.log2(points / elementCount(odd));
  const fours = [0, 2, 1][twos % 3];
  const even = twos === 1 ? [2] : [...times((twos - 2 * fours) / 3, () => 8), ...times(fours, () => 4)];
  return [...even, ...odd].sort((a, b) => a - b);
}

function vectorOps(k: Emitter, dtype: Transform["dtype"]): VectorOps {
  // The two have the same methods, and each is only ever given its own vectors and its own element type.
  const [ops, element] = [k[dtype] as FloatOps, dtype as "f32"];
  return {
    ...(ops as RealOps<Reals>),
    of: ops.of,
    load: (address, access) => ops.load(element, address, access),
    broadcast: (address) => ops.broadcast(element, address),
    store: (address, value, access) => ops.store(element, address, value as Floats, access),
  };
}

export class FftEmitter {
  readonly #k: Emitter;
  readonly #f: VectorOps;
  readonly #transform: Transform;
  readonly #points: number;
  readonly #roots: Word;
  readonly #rootBytes: number;
  readonly #natural: ElementOrder;
  /** The order in which the passes take their input. Its cursors point into the table of positions. */
  readonly #digitReversed: ElementOrder;

  constructor(k: Emitter, transform: Transform, roots: Word) {
    this.#k = k;
    this.#f = vectorOps(k, transform.dtype);
    this.#transform = transform;
    this.#points = pointsOf(transform);
    this.#roots = roots;
    this.#rootBytes = bytesFor(transform.dtype, 2);
    const step = 8 * k.target.lanes;
    const partsAt = (cursor: Word, index = 0): Address[] => [0, 1].map((part) => at(cursor, (index + part / 2) * step));
    this.#natural = { step, cursorAt: (index) => k.word.add(k.scratch, index * step), partsAt };
    this.#digitReversed = {
      step: 4,
      cursorAt: (index) => k.word.add(k.scratch, (this.#points + 1) * step + 4 * index),
      partsAt: (cursor, index = 0) => partsAt(k.word.add(k.scratch, k.word.load(at(cursor, 4 * index)))),
    };
  }

  /** Writes each input element's offset in the buffer. It serves every later group. */
  tabulatePositions(): void {
    const [k, points, { step }] = [this.#k, this.#points, this.#natural];
    const fill = (entry: Word, position: Word, [radix, ...inner]: readonly number[]): void => {
      const size = elementCount(inner);
      if (radix === undefined) k.word.store(at(entry), position);
      else {
        const cursors = [induction(entry, (4 * points) / (radix * size)), induction(position, size * step)];
        pointerLoop(k, radix, cursors, ([partEntry, partPosition]) => fill(partEntry, partPosition, inner));
      }
    };
    fill(this.#digitReversed.cursorAt(0), k.word.of(0), radicesOf(points));
    fill(this.#digitReversed.cursorAt(points), k.word.of(points * step), []);
  }

  transform(source: Group, destination: Group): void {
    const { inverse, isReal, scale } = this.#transform;
    const halved = isHalved(this.#transform);
    const hasGaps = source.elements < this.#points || source.parts === 1;
    if (!inverse && hasGaps) this.#clear([0, 1], this.#points, 1);
    emitTransfer(this.#k, this.#f, { action: "load", group: source, order: this.#digitReversed, scale: 1 });
    if (isReal && inverse) {
      this.#clearRealBins();
      if (halved) this.#untangle(this.#digitReversed);
      else this.#mirror();
    }

    this.#passes(this.#natural.cursorAt(0), radicesOf(this.#points));

    if (isReal && !inverse) {
      if (halved) this.#untangleSpectrum();
      this.#clearRealBins();
    }
    const factor = halved && !inverse ? scale / 2 : scale;
    emitTransfer(this.#k, this.#f, { action: "store", group: destination, order: this.#natural, scale: factor });
  }

  #load([re, im]: readonly Address[]): Complex<Reals> {
    return { re: this.#f.load(re), im: this.#f.load(im) };
  }

  #store([re, im]: readonly Address[], value: Complex<Reals>): void {
    this.#f.store(re, value.re);
    this.#f.store(im, value.im);
  }

  #rootAt(address: Word): Complex<Reals> {
    return { re: this.#f.broadcast(at(address)), im: this.#f.broadcast(at(address, this.#rootBytes / 2)) };
  }

  /** Transforms each of a block's `radix` parts, and then combines them. */
  #passes(block: Word, [radix, ...inner]: readonly number[]): void {
    if (radix === undefined) return;
    const [k, f, { length, inverse }, { step, partsAt }] = [this.#k, this.#f, this.#transform, this.#natural];
    const size = elementCount(inner);
    const combine = ([bin, rootStep]: readonly Word[]): void => {
      const input = (part: number): Complex<Reals> => {
        const value = this.#load(partsAt(bin, part * size));
        if (part === 0 || size === 1) return value;
        const offset = part === 1 ? rootStep : k.word.mul(rootStep, part);
        return multiply(f, value, this.#rootAt(k.word.add(this.#roots, offset)));
      };
      // The inverse DFT is the forward one with its outputs in reverse order.
      butterfly(f, radix, input, (i, value) =>
        this.#store(partsAt(bin, (inverse ? (radix - i) % radix : i) * size), value),
      );
    };
    if (size === 1) {
      combine([block]);
      return;
    }
    pointerLoop(k, radix, [induction(block, size * step)], ([part]) => this.#passes(part, inner));
    const rootStep = induction(k.word.of(0), (length / (radix * size)) * this.#rootBytes);
    pointerLoop(k, size, [induction(block, step), rootStep], combine);
  }

  #untangleSpectrum(): void {
    const [first, nyquist] = [0, this.#points].map((index) => this.#natural.partsAt(this.#natural.cursorAt(index)));
    this.#store(nyquist, this.#load(first));
    this.#untangle(this.#natural);
  }

  /**
   * Turns the spectrum of `even + i * odd` samples into twice that of the real signal, in place. With the inverse's roots
   * negated, the same butterfly turns it back.
   */
  #untangle(order: ElementOrder): void {
    const [k, f, points] = [this.#k, this.#f, this.#points];
    const cursors = [
      induction(order.cursorAt(0), order.step),
      induction(order.cursorAt(points), -order.step),
      induction(k.word.add(this.#roots, this.#transform.inverse ? points * this.#rootBytes : 0), this.#rootBytes),
    ];
    pointerLoop(k, Math.floor(points / 2) + 1, cursors, ([up, down, root]) => {
      const [low, high] = [order.partsAt(up), order.partsAt(down)];
      const [a, b] = [this.#load(low), this.#load(high)];
      const even = { re: f.add(a.re, b.re), im: f.sub(a.im, b.im) };
      const odd = multiply(f, { re: f.add(a.im, b.im), im: f.sub(b.re, a.re) }, this.#rootAt(root));
      this.#store(low, { re: f.add(even.re, odd.re), im: f.add(even.im, odd.im) });
      this.#store(high, { re: f.sub(even.re, odd.re), im: f.sub(odd.im, even.im) });
    });
  }

  /** Completes the spectrum of a real signal of odd length: each bin is the conjugate of its mirror image. */
  #mirror(): void {
    const { cursorAt, step, partsAt } = this.#digitReversed;
    const cursors = [induction(cursorAt(1), step), induction(cursorAt(this.#points - 1), -step)];
    pointerLoop(this.#k, (this.#points - 1) / 2, cursors, ([up, down]) => {
      const { re, im } = this.#load(partsAt(up));
      this.#store(partsAt(down), { re, im: this.#f.mul(im, -1) });
    });
  }

  #clear(parts: readonly number[], count: number, spacing: number): void {
    const { cursorAt, step, partsAt } = this.#natural;
    const zero = this.#f.of(0);
    pointerLoop(this.#k, count, [induction(cursorAt(0), spacing * step)], ([element]) => {
      for (const part of parts) this.#f.store(partsAt(element)[part], zero);
    });
  }

  /** The DC and Nyquist bins of a real signal are real. They lie at the same place in either order. */
  #clearRealBins(): void {
    this.#clear([1], isHalved(this.#transform) ? 2 : 1, this.#points);
  }
}
