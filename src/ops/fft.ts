// The fast Fourier transform, for any length. The primitive takes lengths that have only small prime factors, and that
// fit in cache. A longer transform is composed of two such by the four-step algorithm, and one with a large prime factor
// becomes a convolution by Bluestein's. Complex tensors have a last axis of 2. Gradients are in spectral.ts.
import { primeFactors } from "../base/math.js";
import { type DType, elementCount } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { denseLayout, type Layout, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { copy, type Operand } from "./cast.js";
import { add, mul, sub } from "./elementwise.js";
import { constant, empty, table } from "./leaves.js";
import { padConstant, sliceScatter, stack } from "./rearrange.js";
import { asStridedScatter, select, slice } from "./strided.js";
import { flatten, flip, full, moveAxis, reshape, squeeze, transpose, unsqueeze } from "./views.js";

/** A butterfly's code, and its time, grow as the square of its radix. */
const MAX_RADIX = 61;
/** In complex elements. The kernel keeps one transform for each lane in scratch memory, which should stay in cache. */
const MAX_DIRECT_LENGTH = 32_768;
/** Fewer transforms than this leave lanes idle, so they are split from a shorter length on. */
const FEW_TRANSFORMS = 4;
const MAX_DIRECT_LENGTH_OF_FEW = 2048;

export interface FftAttrs {
  readonly axis: number;
  /** Of the whole transform. A real signal's spectrum has only `length / 2 + 1` bins. */
  readonly length: number;
  /** The exponent is positive. There is no division by the length. */
  readonly inverse: boolean;
  readonly scale: number;
  /** Whether the result is real, has a last axis of 2, or has a first axis of 2. */
  readonly result: "real" | "interleaved" | "planar";
}

export const binsOf = (length: number): number => Math.floor(length / 2) + 1;

/** The layout of the primitive's result, with its real and imaginary parts on the last axis. */
export function withPartsLast(layout: Layout, { result }: FftAttrs): Layout {
  const rotated = (items: readonly number[]): number[] => [...items.slice(1), items[0]];
  return result === "planar"
    ? { shape: rotated(layout.shape), strides: rotated(layout.strides), offset: layout.offset }
    : layout;
}

/**
 * Takes `[..., parts]` and a table of the roots of unity. A real signal or result has 1 part. A real signal may end early,
 * after an even number of samples, and is then padded with zeros.
 */
export const fftOp: Op<FftAttrs> = {
  name: "fft",
  kind: "opaque",
  infer([x], { axis, length, result }) {
    const shape = x.shape.slice(0, -1).with(axis, x.shape.at(-1) === 1 ? binsOf(length) : length);
    return { dtype: x.dtype, shape: result === "planar" ? [2, ...shape] : [...shape, result === "real" ? 1 : 2] };
  },
  cost: ({ size, attrs }) => ({ flops: Math.round(2.5 * size * Math.log2(attrs.length)) }),
  reference(out, [x], attrs) {
    const { axis, length, inverse, scale } = attrs;
    const rowsOf = (view: HostView): HostView[] => {
      const moved = (items: readonly number[]): number[] => items.toSpliced(axis, 1).toSpliced(-1, 0, items[axis]);
      return view.view({ shape: moved(view.shape), strides: moved(view.strides), offset: view.offset }).slices(2);
    };
    const roots = Array.from({ length }, (_, power) => rootOfUnity(inverse ? power : -power, length));
    const results = rowsOf(out.view(withPartsLast(out, attrs)));
    for (const [i, row] of rowsOf(x).entries()) {
      const spectrum = referenceFft(wholeSignal(row, length, attrs.result === "real"), roots);
      const [elements, parts] = results[i].shape;
      if (row.shape[1] === 1) for (const bin of realBins(length)) spectrum[bin] = [spectrum[bin][0], 0];
      results[i].write(
        new Float64Array(elements * parts).map((_, j) => scale * spectrum[Math.floor(j / parts)][j % parts]),
      );
    }
  },
};

type ComplexNumber = readonly [re: number, im: number];

/** The DC and Nyquist bins, which are real in a real signal's spectrum. */
const realBins = (length: number): number[] => (length % 2 === 0 ? [0, length / 2] : [0]);

/** exp(2πi power / order). The angle is reduced in integers, so quarter turns are exact. */
function rootOfUnity(power: number, order: number): ComplexNumber {
  const quarters = Math.round((4 * power) / order);
  const angle = ((4 * power - quarters * order) / order) * (Math.PI / 2);
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  if (quarters % 2 === 0) return quarters % 4 === 0 ? [cos, sin] : [-cos, -sin];
  return (quarters & 3) === 1 ? [-sin, cos] : [sin, -cos];
}

function wholeSignal(row: HostView, length: number, isHermitian: boolean): ComplexNumber[] {
  const values = row.read();
  return Array.from({ length }, (_, i): ComplexNumber => {
    if (row.shape[1] === 1) return [values[i] ?? 0, 0];
    if (!isHermitian || (i > 0 && 2 * i < length)) return [values[2 * i], values[2 * i + 1]];
    return 2 * i > length ? [values[2 * (length - i)], -values[2 * (length - i) + 1]] : [values[2 * i], 0];
  });
}

/** Cooley-Tukey, by the smallest prime factor. The signal's length divides that of the roots. */
function referenceFft(signal: ComplexNumber[], roots: readonly ComplexNumber[]): ComplexNumber[] {
  const { length } = signal;
  if (length === 1) return signal;
  const [radix] = primeFactors(length);
  const parts = Array.from({ length: radix }, (_, part) => signal.filter((_, i) => i % radix === part));
  const spectra = parts.map((part) => referenceFft(part, roots));
  return signal.map((_, bin) => {
    let [re, im] = [0, 0];
    for (const [part, spectrum] of spectra.entries()) {
      const [a, b] = spectrum[bin % spectrum.length];
      const [cos, sin] = roots[((part * bin) % length) * (roots.length / length)];
      re += a * cos - b * sin;
      im += a * sin + b * cos;
    }
    return [re, im];
  });
}

function primitive(x: Node, attrs: FftAttrs): Node {
  const { length, inverse } = attrs;
  const entry = (i: number): number => rootOfUnity((inverse ? 1 : -1) * (i >> 1), length)[i & 1];
  return apply(fftOp, [x, table(`roots of unity, inverse=${inverse}`, x.dtype, [length, 2], entry)], attrs);
}

const isSmooth = (length: number): boolean => primeFactors(length).every((factor) => factor <= MAX_RADIX);

function isDirect(length: number, transforms: number): boolean {
  return isSmooth(length) && length <= (transforms < FEW_TRANSFORMS ? MAX_DIRECT_LENGTH_OF_FEW : MAX_DIRECT_LENGTH);
}

const isDirectReal = (length: number, transforms: number): boolean =>
  isDirect(length % 2 === 0 ? length / 2 : length, transforms);

// Real transforms

/** Pads the end of a normalised axis with zeros. */
export function paddedTo(x: Node, axis: number, length: number): Node {
  const padding = x.shape.slice(axis).map((extent, i) => [0, i === 0 ? length - extent : 0] as const);
  return padConstant(x, padding);
}

/** The first `length / 2 + 1` bins of an f32 or f64 signal, which is padded with zeros to that length. */
export function realFft(x: Node, axis: number, length: number, scale: number): Node {
  const transforms = elementCount(x.shape.with(axis, 1));
  if (transforms === 0 || isDirectReal(length, transforms)) {
    // The kernel pads whole pairs of samples itself.
    const samples = x.shape[axis] > 0 && x.shape[axis] % 2 === 0 ? x : paddedTo(x, axis, length);
    return primitive(unsqueeze(samples, -1), { axis, length, inverse: false, scale, result: "interleaved" });
  }
  const signal = moveAxis(paddedTo(x, axis, length), axis, -1);
  if (length % 2 === 0 && isSmooth(length)) return moveAxis(halvedFft(signal, scale), -2, axis);
  const spectrum = partialDft({ re: signal, im: full(signal.shape, 0, x.dtype) }, length, binsOf(length), false);
  return moveAxis(withRealBins(interleaved(scaled(spectrum, scale)), length), -2, axis);
}

/** The real signal of this length with these `length / 2 + 1` bins, times the length. */
export function inverseRealFft(x: Node, axis: number, length: number, scale: number): Node {
  if (x.size === 0 || isDirectReal(length, x.size / 2 / binsOf(length))) {
    return squeeze(primitive(x, { axis, length, inverse: true, scale, result: "real" }), -1);
  }
  const { re, im } = partsOf(moveAxis(x, axis, -2));
  const zero = constant(0, x.dtype);
  const spectrum = { re, im: realBins(length).reduce((part, bin) => sliceScatter(part, zero, -1, bin, bin + 1), im) };
  if (length % 2 === 0 && isSmooth(length)) {
    const half = planar(x.dtype, re.shape.with(-1, length / 2), length / 2, () => untangled(spectrum, 0, length, true));
    const pairs = interleaved(scaled(lastAxisFft(half, true), scale));
    return moveAxis(reshape(pairs, re.shape.with(-1, length)), -1, axis);
  }
  // The bins that are left out are conjugates, which would add as much again to the real part.
  const doubled = scaled(spectrum, binMultiplicities(length, x.dtype));
  return moveAxis(scaled(partialDft(doubled, length, length, true), scale).re, -1, axis);
}

/** How many bins of the whole spectrum each of the first `length / 2 + 1` stands for. */
export function binMultiplicities(length: number, dtype: DType): Node {
  return table(`multiplicities ${length}`, dtype, [binsOf(length)], (bin) => (bin === 0 || 2 * bin === length ? 1 : 2));
}

/** Clears the imaginary parts of the DC and Nyquist bins of `[..., bins, 2]`. */
function withRealBins(spectrum: Node, length: number): Node {
  const [values, zero] = [flatten(spectrum, -2), constant(0, spectrum.dtype)];
  const cleared = realBins(length).reduce((all, bin) => sliceScatter(all, zero, -1, 2 * bin + 1, 2 * bin + 2), values);
  return reshape(cleared, spectrum.shape);
}

/** A real transform of even length, as a complex one of half that length on pairs of samples. */
function halvedFft(signal: Node, scale: number): Node {
  const [batch, length] = [signal.shape.slice(0, -1), signal.shape[signal.rank - 1]];
  const half = lastAxisFft(reshape(signal, [...batch, length / 2, 2]), false);
  const blank = empty(signal.dtype, [...batch, length + 2]);
  const inner = scaled(untangled(half, 1, length, false), scale / 2);
  const [evens, odds] = [half.re, half.im].map((part) => slice(part, -1, 0, 1));
  const writes: [values: Node, start: number, end: number][] = [
    [inner.re, 2, length],
    [inner.im, 3, length],
    [mul(add(evens, odds), scale), 0, 1],
    [mul(sub(evens, odds), scale), length, length + 1],
  ];
  const values = writes.reduce((all, [part, start, end]) => sliceScatter(all, part, -1, start, end, 2), blank);
  return withRealBins(reshape(values, [...batch, binsOf(length), 2]), length);
}

/**
 * From the spectrum of `even + i * odd` samples, twice that of the real signal; or the reverse, for the inverse. It gives
 * the bins from `first` up to `length / 2`, each from itself and its mirror image.
 */
function untangled(z: Complex, first: number, length: number, inverse: boolean): Complex {
  const half = length / 2;
  const a = mapParts(z, (part) => slice(part, -1, first, half));
  const b = mapParts(z, (part) => flip(slice(part, -1, 1, half + 1 - first), -1));
  const turns = (i: number): number => (inverse ? half + first + i : -first - i);
  const roots = rootTable(`untangling ${length} inverse=${inverse}`, z.re.dtype, [half - first], turns, length);
  const odd = multiply({ re: add(a.im, b.im), im: sub(b.re, a.re) }, roots);
  return { re: add(add(a.re, b.re), odd.re), im: add(sub(a.im, b.im), odd.im) };
}

// Complex transforms

/** Separate parts, so that arithmetic on them is contiguous. */
interface Complex {
  readonly re: Node;
  readonly im: Node;
}

const partsOf = (z: Node): Complex => ({ re: select(z, -1, 0), im: select(z, -1, 1) });
const interleaved = ({ re, im }: Complex): Node => stack([re, im], -1);
const mapParts = ({ re, im }: Complex, map: (part: Node) => Node): Complex => ({ re: map(re), im: map(im) });
const scaled = (z: Complex, scale: Operand): Complex => (scale === 1 ? z : mapParts(z, (part) => mul(part, scale)));

function multiply(a: Complex, b: Complex): Complex {
  return { re: sub(mul(a.re, b.re), mul(a.im, b.im)), im: add(mul(a.re, b.im), mul(a.im, b.re)) };
}

/**
 * `[..., length, 2]` as a view of two planes: `make()`, which has this shape, and then zeros. The planes come first in the
 * graph, so that the arithmetic of `make` fuses with the writes.
 */
function planar(dtype: DType, shape: Shape, length: number, make: () => Complex): Node {
  const planes = denseLayout([2, ...shape.with(-1, length)]);
  const [planeStride, ...strides] = planes.strides;
  const blank = length === shape.at(-1) ? empty(dtype, planes.shape) : copy(full(planes.shape, 0, dtype));
  const { re, im } = make();
  const write = (all: Node, part: Node, i: number): Node =>
    asStridedScatter(all, part, { shape, strides, offset: i * planeStride });
  return moveAxis([re, im].reduce(write, blank), 0, -1);
}

/** `exp(2πi power(index) / order)`, for each index of the shape. */
function rootTable(name: string, dtype: DType, shape: Shape, power: (index: number) => number, order: number): Complex {
  const [re, im] = [0, 1].map((part) =>
    table(`${name} ${part}`, dtype, shape, (i) => rootOfUnity(power(i), order)[part]),
  );
  return { re, im };
}

/** Transforms one axis of `[..., 2]`, whose length has only small factors. The result is a view of two planes. */
function planarFft(z: Node, axis: number, inverse: boolean): Node {
  const length = z.shape[axis];
  if (isDirect(length, z.size / 2 / length)) {
    return moveAxis(primitive(z, { axis, length, inverse, scale: 1, result: "planar" }), 0, -1);
  }
  // The four-step algorithm: with the samples as a matrix, transform its columns, twiddle, and transform its rows.
  let rows = Math.floor(Math.sqrt(length));
  while (length % rows !== 0) rows--;
  const columns = length / rows;
  const matrix = reshape(z, z.shape.toSpliced(axis, 1, rows, columns));
  const byColumn = partsOf(planarFft(transpose(matrix, axis, axis + 1), axis + 1, inverse));
  const shape = [columns, rows, ...z.shape.slice(axis + 1, -1).fill(1)];
  const turns = (i: number): number => (inverse ? 1 : -1) * Math.floor(i / rows) * (i % rows);
  const twiddles = rootTable(`twiddles inverse=${inverse}`, z.dtype, shape, turns, length);
  return reshape(planarFft(planarProduct(byColumn, twiddles), axis, inverse), z.shape);
}

function planarProduct(z: Complex, factors: Complex, length = z.re.shape[z.re.rank - 1]): Node {
  return planar(z.re.dtype, z.re.shape, length, () => multiply(z, factors));
}

const lastAxisFft = (z: Node, inverse: boolean): Complex => partsOf(planarFft(z, z.rank - 2, inverse));

/** The transform of `z`, padded with zeros to this length. */
function paddedFft(z: Complex, length: number, inverse: boolean): Complex {
  const padded = planar(z.re.dtype, z.re.shape, length, () => z);
  return lastAxisFft(padded, inverse);
}

/** The first `outputs` bins of a transform of any length, whose input is `z` and then zeros. */
function partialDft(z: Complex, length: number, outputs: number, inverse: boolean): Complex {
  const head = (all: Complex): Complex => mapParts(all, (part) => slice(part, -1, 0, outputs));
  if (isSmooth(length)) return head(paddedFft(z, length, inverse));

  // Bluestein: since 2jk = j² + k² - (k - j)², the DFT is a convolution with a chirp, between two products with it.
  const inputs = z.re.shape[z.re.rank - 1];
  const size = fastLengthFrom(inputs + outputs - 1);
  const chirp = (count: number, sign: number, negativeFrom = count): Complex => {
    const turns = (i: number): number => sign * ((i < negativeFrom ? i : count - i) ** 2 % (2 * length));
    return rootTable(`chirp ${length} ${sign} ${negativeFrom}`, z.re.dtype, [count], turns, 2 * length);
  };
  const sign = inverse ? 1 : -1;
  const filter = scaled(paddedFft(chirp(size, -sign, outputs), size, false), 1 / size);
  const spectrum = lastAxisFft(planarProduct(z, chirp(inputs, sign), size), false);
  return multiply(head(lastAxisFft(planarProduct(spectrum, filter), true)), chirp(outputs, sign));
}

/** The least length from this one on that has no factor but 2, 3 and 5. */
function fastLengthFrom(least: number): number {
  let best = Number.POSITIVE_INFINITY;
  for (let fives = 1; fives < 5 * least; fives *= 5) {
    for (let odd = fives; odd < 3 * least; odd *= 3) {
      best = Math.min(best, odd * 2 ** Math.max(0, Math.ceil(Math.log2(least / odd))));
    }
  }
  return best;
}
