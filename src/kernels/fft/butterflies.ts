// Complex arithmetic on vectors, and the small DFTs (butterflies) from which an FFT is built. Real and imaginary parts
// are in separate vectors, so nothing here moves data between lanes.
import { times } from "../loops.js";

/** The arithmetic that f32 and f64 vectors share. */
export interface RealOps<V> {
  add(a: V, b: V): V;
  sub(a: V, b: V): V;
  mul(a: V, b: V | number): V;
  mulAdd(a: V, b: V | number, c: V): V;
}

export interface Complex<V> {
  readonly re: V;
  readonly im: V;
}

export function multiply<V>(f: RealOps<V>, a: Complex<V>, b: Complex<V>): Complex<V> {
  return { re: f.sub(f.mul(a.re, b.re), f.mul(a.im, b.im)), im: f.mulAdd(a.re, b.im, f.mul(a.im, b.re)) };
}

const plus = <V>(f: RealOps<V>, a: Complex<V>, b: Complex<V>): Complex<V> => ({
  re: f.add(a.re, b.re),
  im: f.add(a.im, b.im),
});
const minus = <V>(f: RealOps<V>, a: Complex<V>, b: Complex<V>): Complex<V> => ({
  re: f.sub(a.re, b.re),
  im: f.sub(a.im, b.im),
});
const plusITimes = <V>(f: RealOps<V>, a: Complex<V>, b: Complex<V>): Complex<V> => ({
  re: f.sub(a.re, b.im),
  im: f.add(a.im, b.re),
});
const minusITimes = <V>(f: RealOps<V>, a: Complex<V>, b: Complex<V>): Complex<V> => ({
  re: f.add(a.re, b.im),
  im: f.sub(a.im, b.re),
});

/** Values pass one at a time, which keeps the fewest registers live. Every input is read before the first output. */
type Input<V> = (index: number) => Complex<V>;
type Output<V> = (index: number, value: Complex<V>) => void;

/** The forward DFT of a size that is odd, or 2, 4 or 8. */
export function butterfly<V>(f: RealOps<V>, size: number, input: Input<V>, output: Output<V>): void {
  if (size % 2 === 1) oddButterfly(f, size, input, output);
  else evenButterfly(f, size, input, output);
}

/** Decimation in time. Every twiddle factor is a multiple of an eighth of a turn. */
function evenButterfly<V>(f: RealOps<V>, size: number, input: Input<V>, output: Output<V>): void {
  const half = size / 2;
  const [evens, odds] = [0, 1].map((parity) => {
    const part: Complex<V>[] = [];
    const collect: Output<V> = (index, value) => {
      part[index] = value;
    };
    butterfly(f, half, (index) => input(2 * index + parity), collect);
    return part;
  });
  for (const [index, even] of evens.entries()) {
    const eighths = (8 * index) / size;
    const { re, im } = odds[index];
    const odd =
      eighths % 2 === 0
        ? { re, im }
        : { re: f.mul(f.add(re, im), Math.SQRT1_2), im: f.mul(f.sub(im, re), Math.SQRT1_2) };
    output(index, (eighths < 2 ? plus : minusITimes)(f, even, odd));
    output(index + half, (eighths < 2 ? minus : plusITimes)(f, even, odd));
  }
}

/** The definition, with its work halved twice: inputs `j` and `size - j` share a cosine and a sine, as do outputs. */
function oddButterfly<V>(f: RealOps<V>, size: number, input: Input<V>, output: Output<V>): void {
  const pairs = times((size - 1) / 2, (i) => {
    const [a, b] = [input(i + 1), input(size - 1 - i)];
    return { sum: plus(f, a, b), difference: minus(f, a, b) };
  });
  const first = input(0);
  const addScaled = (total: Complex<V> | undefined, { re, im }: Complex<V>, factor: number): Complex<V> => ({
    re: total ? f.mulAdd(re, factor, total.re) : f.mul(re, factor),
    im: total ? f.mulAdd(im, factor, total.im) : f.mul(im, factor),
  });
  const total = pairs.reduce((all, { sum }) => plus(f, all, sum), first);
  output(0, total);
  for (let index = 1; index <= pairs.length; index++) {
    let cosines = first;
    let sines: Complex<V> | undefined;
    for (const [i, { sum, difference }] of pairs.entries()) {
      const angle = (2 * Math.PI * ((index * (i + 1)) % size)) / size;
      cosines = addScaled(cosines, sum, Math.cos(angle));
      sines = addScaled(sines, difference, Math.sin(angle));
    }
    output(index, minusITimes(f, cosines, sines as Complex<V>));
    output(size - index, plusITimes(f, cosines, sines as Complex<V>));
  }
}
