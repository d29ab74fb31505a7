import { decode, encode } from "../../../src/dtypes/codec.js";
import { bytesFor, type DType, isFloat, isQuantized, LAYOUTS } from "../../../src/dtypes/layout.js";
import { HostView } from "../../../src/graph/host-view.js";
import { denseLayout, forEachOffset, type Layout } from "../../../src/graph/layout.js";
import type { Node } from "../../../src/graph/node.js";

/**
 * For each element, the least and the most that a right backend may give. The two are equal, or finite, or -Infinity
 * and Infinity, which admits any value and NaN. If all are equal, they are one array.
 */
export interface Bounds {
  readonly low: Float64Array;
  readonly high: Float64Array;
}

export const INFINITY = Number.POSITIVE_INFINITY;
/** The relative error of one rounding to f32. */
export const UNIT = 2 ** -24;
export const SMALLEST = 2 ** -149;
export const SMALLEST_NORMAL = 2 ** -126;

export const exactly = (values: Float64Array): Bounds => ({ low: values, high: values });
export const isExact = ({ low, high }: Bounds): boolean => low === high;
export const isPoint = ({ low, high }: Bounds, i: number): boolean => !(low[i] < high[i]);
export const isUnknown = ({ low, high }: Bounds, i: number): boolean => high[i] - low[i] === INFINITY;

export function unknown(size: number): Bounds {
  return { low: new Float64Array(size).fill(-INFINITY), high: new Float64Array(size).fill(INFINITY) };
}

export function forget({ low, high }: Bounds, i: number): void {
  low[i] = -INFINITY;
  high[i] = INFINITY;
}

/** Restores the rules of `Bounds`, in place. */
export function settled(bounds: Bounds): Bounds {
  const { low, high } = bounds;
  let allPoints = true;
  for (let i = 0; i < low.length; i++) {
    if (low[i] === high[i] || (Number.isNaN(low[i]) && Number.isNaN(high[i]))) continue;
    allPoints = false;
    if (!Number.isFinite(high[i] - low[i])) forget(bounds, i);
  }
  return allPoints ? exactly(low) : bounds;
}

/** Also admits zero in place of a subnormal f32. */
export function orFlushed({ low, high }: Bounds): Bounds {
  return settled({
    low: low.map((x) => (x > 0 && x < SMALLEST_NORMAL ? 0 : x)),
    high: high.map((x) => (x < 0 && x > -SMALLEST_NORMAL ? 0 : x)),
  });
}

/** The largest finite magnitude. */
export function peakOf(...arrays: Float64Array[]): number {
  let peak = 0;
  for (const values of arrays)
    for (let i = 0; i < values.length; i++)
      if (Math.abs(values[i]) > peak && Number.isFinite(values[i])) peak = Math.abs(values[i]);
  return peak;
}

export const magnitudes = ({ low, high }: Bounds): Float64Array =>
  low.map((value, i) => Math.max(Math.abs(value), Math.abs(high[i])));
export const middles = (bounds: Bounds): Float64Array =>
  bounds.low.map((low, i) => (isPoint(bounds, i) ? low : (low + bounds.high[i]) / 2));
export const radii = (bounds: Bounds): Float64Array =>
  bounds.low.map((low, i) => (isPoint(bounds, i) ? 0 : (bounds.high[i] - low) / 2));

export function decoded(dtype: DType, bytes: Uint8Array): Float64Array {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const values = new (isQuantized(dtype) ? Float32Array : Float64Array)((bytes.length / blockBytes) * blockLength);
  decode(dtype, bytes, values);
  return new Float64Array(values);
}

/** What a dtype holds for these values. */
export function stored(dtype: DType, values: Float64Array): Float64Array {
  if (dtype === "f32") return new Float64Array(new Float32Array(values));
  const bytes = new Uint8Array(bytesFor(dtype, values.length));
  encode(dtype, values, bytes);
  return decoded(dtype, bytes);
}

/** Rounding keeps order, so the bounds are rounded too. A 16-bit result may have been rounded to f32 first. */
export function rounded(dtype: DType, { low, high }: Bounds): Bounds {
  if (!isFloat(dtype)) throw new Error(`${dtype} is not rounded`);
  if (low === high && (dtype === "f32" || dtype === "f64")) return exactly(stored(dtype, low));
  const side = (values: Float64Array, outer: typeof Math.min): Float64Array => {
    const once = stored(dtype, values);
    if (dtype === "f32" || dtype === "f64") return once;
    return stored(dtype, stored("f32", values)).map((twice, i) => outer(twice, once[i]));
  };
  return settled({ low: side(low, Math.min), high: side(high, Math.max) });
}

/** Lets an op's reference work on f64 values, whatever their dtype, and without rounding. */
export class Unrounded extends HostView {
  readonly #values: Float64Array;

  constructor(values: Float64Array, dtype: DType, layout: Layout) {
    // The bounds forget an i64 that f64 does not hold, so a reference need not take its path for bigints.
    super(() => new Uint8Array(), dtype === "i64" ? "f64" : dtype, layout);
    this.#values = values;
  }

  override view(layout: Layout): HostView {
    return new Unrounded(this.#values, this.dtype, layout);
  }

  override read(): Float64Array {
    const [values, result] = [this.#values, new Float64Array(this.size)];
    forEachOffset(this, (offset, index) => {
      result[index] = values[offset];
    });
    return result;
  }

  override write(source: Float64Array): void {
    const values = this.#values;
    forEachOffset(this, (offset, index) => {
      values[offset] = source[index];
    });
  }

  override assign(source: HostView): void {
    this.write(source.broadcastTo(this.shape).read());
  }
}

/** What the node's reference makes of these dense operands. */
export function evaluate(node: Node, operands: readonly Float64Array[], dtype = node.dtype): Float64Array {
  const result = node.op.updates ? operands[0].slice() : new Float64Array(node.size);
  const views = node.inputs.map((input, i) => new Unrounded(operands[i], input.dtype, denseLayout(input.shape)));
  node.op.reference?.(new Unrounded(result, dtype, node), views, node.attrs);
  return result;
}

/** For an op whose result never falls as an operand rises. */
export function monotone(node: Node, operands: readonly Bounds[]): Bounds {
  const side = (end: keyof Bounds): Float64Array =>
    evaluate(
      node,
      operands.map((bounds) => bounds[end]),
    );
  return operands.every(isExact) ? exactly(side("low")) : { low: side("low"), high: side("high") };
}

/** The elements of a view, in order. */
export function seenAs(layout: Layout, { low, high }: Bounds): Bounds {
  const read = (values: Float64Array): Float64Array => new Unrounded(values, "f64", layout).read();
  return low === high ? exactly(read(low)) : settled({ low: read(low), high: read(high) });
}

/** The codes with which a run must fail, and those with which it may, for all that the bounds say. */
export interface Failures {
  readonly certain: Set<string>;
  readonly possible: Set<string>;
}
