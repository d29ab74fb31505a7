// Bounds on sums and on sums of products, which hold in whatever order a backend adds.
import { elementCount, isFloat, isQuantized } from "../../../src/dtypes/layout.js";
import { isBlockAligned } from "../../../src/graph/layout.js";
import type { Node } from "../../../src/graph/node.js";
import { ACTIVATION_LIMIT } from "../../../src/kernels/matmul/int8-dot.js";
import { formatOf } from "../../../src/kernels/weights/catalog.js";
import { isWinogradWeight } from "../../../src/kernels/winograd/plan.js";
import { stateOp } from "../../../src/ops/leaves.js";
import {
  type Bounds,
  evaluate,
  exactly,
  forget,
  INFINITY,
  isExact,
  isPoint,
  magnitudes,
  middles,
  monotone,
  peakOf,
  radii,
  SMALLEST_NORMAL,
  settled,
  UNIT,
} from "./interval.js";

/** Some partial sum may overflow f32 if the terms' magnitudes add up to this. */
export const OVERFLOW = 1e37;

const FINEST_GRAIN = 2 ** -40;

/** The largest power of two, up to 1, of which all finite values are multiples; 0 if it is tiny. */
function grainOf(values: Float64Array): number {
  let grain = 1;
  for (let i = 0; i < values.length; i++) {
    while (Number.isFinite(values[i]) && !Number.isInteger(values[i] / grain)) {
      grain /= 2;
      if (grain < FINEST_GRAIN) return 0;
    }
  }
  return grain;
}

export const unitOf = (node: Node): number =>
  node.dtype === "f64" && !node.inputs.some(({ dtype }) => isQuantized(dtype)) ? 2 ** -50 : UNIT;

/**
 * Sums of up to `count` elements of the operands, apart from the one that holds indices. Each addition errs by at most
 * one rounding of all the magnitudes, and by nothing while they are few multiples of one power of two.
 */
export function sums(node: Node, operands: readonly Bounds[], count: number, indices = -1): Bounds {
  const total = monotone(node, operands);
  if (!isFloat(node.dtype)) return settled(total);
  const terms = operands.filter((_, i) => i !== indices);
  const grain = terms.every(isExact) ? Math.min(...terms.map(({ low }) => grainOf(low))) : 0;
  const finite = (bounds: Bounds): Float64Array => magnitudes(bounds).map((x) => (Number.isFinite(x) ? x : 0));
  const sizes = evaluate(
    node,
    operands.map((bounds, i) => (i === indices ? bounds.low : finite(bounds))),
  );
  const unit = unitOf(node);
  const errors = sizes.map((size) => (size * UNIT < grain ? 0 : (count + 1) * unit * size));
  const result = { low: total.low.map((x, i) => x - errors[i]), high: total.high.map((x, i) => x + errors[i]) };
  for (let i = 0; i < sizes.length; i++) if (sizes[i] > OVERFLOW) forget(result, i);
  return settled(result);
}

/** A product as a term of a sum. An FMA never rounds it, so what overflows here may be finite there. */
export function contracted(mul: Node, factors: readonly Bounds[], rounded: Bounds): Bounds {
  const sizes = evaluate(mul, factors.map(magnitudes), "f64");
  const result = { low: rounded.low.slice(), high: rounded.high.slice() };
  for (let i = 0; i < sizes.length; i++) if (sizes[i] > OVERFLOW && sizes[i] < INFINITY) forget(result, i);
  return settled(result);
}

/** An operand of a product: `size` bounds the magnitudes to which rounding errors are proportional. */
interface Factor {
  readonly middle: Float64Array;
  readonly radius: Float64Array;
  readonly size: Float64Array;
}

const factorOf = (bounds: Bounds): Factor => ({
  middle: middles(bounds),
  radius: radii(bounds),
  size: magnitudes(bounds),
});

/** Adds how far rounding to 8 bits may move each activation: in a group that is exact, how far it does. */
function allowForEightBits(bounds: Bounds, { middle, radius, size }: Factor, groupLength: number): void {
  for (let start = 0; start < size.length; start += groupLength) {
    const group = Array.from({ length: groupLength }, (_, i) => start + i);
    const peak = Math.max(...size.subarray(start, start + groupLength));
    const step = peak / ACTIVATION_LIMIT;
    const isKnown = group.every((i) => isPoint(bounds, i));
    for (const i of group) {
      const moved = isKnown ? Math.abs(middle[i] - step * Math.round(middle[i] / step)) : step / 2;
      radius[i] += peak < 2 ** -99 ? peak : moved + 4 * UNIT * peak;
      size[i] = Math.abs(middle[i]) + radius[i];
    }
  }
}

function raise({ size }: Factor, share: number): void {
  const peak = size.reduce((most, value) => Math.max(most, value), 0);
  for (let i = 0; i < size.length; i++) size[i] += share * peak;
}

/** A place shares the rounding errors of its tile, unless the tile's peak is over 128 times that of its own window. */
function raiseForTiles({ size }: Factor, [, channels, ...extents]: readonly number[]): void {
  const area = elementCount(extents);
  const pixelOf = (i: number): number => Math.floor(i / area / channels) * area + (i % area);
  const peaks = new Float64Array(size.length / channels);
  for (const [i, value] of size.entries()) peaks[pixelOf(i)] = Math.max(peaks[pixelOf(i)], value);
  const peak = peaks.reduce((most, value) => (Number.isNaN(value) ? INFINITY : Math.max(most, value)), 0);
  for (let i = 0; i < size.length; i++) size[i] += Math.min(peak, 128 * peaks[pixelOf(i)]) / 2;
}

function termCount({ op, inputs: [a, b] }: Node): number {
  if (op.name === "conv") return elementCount(b.shape.slice(1)) + 1;
  if (op.name === "expertWeightGradient") return a.size / a.shape[2];
  return op.name === "convWeightGradient" ? b.size / b.shape[1] : a.shape[a.rank - 1];
}

function mayUseWinograd({ op, inputs: [, weight] }: Node): boolean {
  const { storage } = weight;
  return op.name === "conv" && storage.is(stateOp) && storage.attrs.frozen && isWinogradWeight(weight.shape);
}

/** Whether every partial sum is exact in f32. */
function isExactProduct(node: Node, operands: readonly Bounds[]): boolean {
  const [a, b, bias = new Float64Array()] = operands.map(({ low }) => low);
  const factors = node.op.name.startsWith("expert") ? [a, b] : [a, b, bias];
  const largest = termCount(node) * peakOf(a) * peakOf(b) + peakOf(...factors.slice(2));
  return largest * UNIT < factors.reduce((grain, values) => grain * grainOf(values), 1);
}

/** Products, convolutions and their gradients: each result is a sum of products of the first two operands. */
export function products(node: Node, operands: readonly Bounds[]): Bounds {
  const [, weight] = node.inputs;
  const isConvolution = node.op.name === "conv" || node.op.name === "convWeightGradient";
  const inBlocks = !isConvolution && node.inputs.some(({ dtype }) => isQuantized(dtype));
  const isWinograd = mayUseWinograd(node);
  const isSpecial = inBlocks || isWinograd;
  // Padding is zeros, which a backend need not multiply by an infinity.
  const isPlain = !isConvolution || operands.every(({ low }) => low.every(Number.isFinite));
  if (!isSpecial && isPlain && operands.every(isExact) && isExactProduct(node, operands))
    return exactly(
      evaluate(
        node,
        operands.map(({ low }) => low),
      ),
    );

  const factors = operands.map(factorOf);
  const [a, b] = factors;
  if (inBlocks && isQuantized(weight.dtype) && isBlockAligned(weight, weight.dtype)) {
    allowForEightBits(operands[0], a, formatOf(weight.dtype).groupLength);
    // A block's offset and its codes are summed apart, so a small weight errs like a large one.
    raise(b, 1 / 8);
  }
  if (isWinograd) {
    raiseForTiles(a, node.inputs[0].shape);
    // Each product takes in all of the taps.
    raise(b, 1 / 2);
  }
  const of = (part: (factor: Factor) => Float64Array): Float64Array =>
    evaluate(
      node,
      factors.map((factor, i) => (i === 2 && !isConvolution ? factor.middle : part(factor))),
    );
  const values = of(({ middle }) => middle);
  const sizes = of(({ size }) => size);
  const isSharp = factors.every(({ radius }) => radius.every((value) => value === 0));
  const inner = isSharp ? sizes : of(({ size, radius }) => size.map((value, i) => value - radius[i]));
  const roundings = (isWinograd ? weight.shape[1] : termCount(node)) + 4;
  const errors = sizes.map((size, i) => {
    if (!(size < OVERFLOW)) return INFINITY;
    return size - inner[i] + roundings * (unitOf(node) * size + (size === 0 ? 0 : SMALLEST_NORMAL));
  });
  const result = { low: values.map((x, i) => x - errors[i]), high: values.map((x, i) => x + errors[i]) };
  for (let i = 0; i < errors.length; i++) if (errors[i] === INFINITY) forget(result, i);
  return settled(result);
}
