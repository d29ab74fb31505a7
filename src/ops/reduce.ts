// Reductions: the sum, product, max and min primitives, the statistics that are composed of them, and the cumulative sum.
import { checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { type DType, elementCount, isFloat } from "../dtypes/layout.js";
import {
  broadcastStrides,
  denseLayout,
  forEachOffset,
  formatShape,
  padShape,
  type Shape,
  sameShape,
} from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { accumulator, cast, promote, withUpcast } from "./cast.js";
import { type Axes, checkAxes, checkAxis } from "./checks.js";
import { div, eq, largerLong, maximum, minimum, mul, smallerLong, square, sub, where } from "./elementwise.js";
import { expand, full, reshape, stopGradient } from "./views.js";

const MAX_F32 = 2 ** 128 - 2 ** 104;

/** The attribute is the result's shape: the input's, with 1 on each reduced axis. */
export type ReduceOp = Op<Shape>;

type Monoid<T> = readonly [identity: T, combine: (a: T, b: T, dtype: DType) => T];

function reduceOp(
  name: string,
  onNumbers: Monoid<number>,
  onLongs: Monoid<bigint>,
  gradient: (g: Node, x: Node, y: Node) => Node,
): ReduceOp {
  return {
    name,
    kind: "reduce",
    infer: ([x], shape) => ({ dtype: x.dtype, shape }),
    gradient: (g, node) => [gradient(g, node.inputs[0], node)],
    reference(out, [x]) {
      const targets = { shape: x.shape, strides: broadcastStrides(denseLayout(out.shape), x.shape), offset: 0 };
      const fold = <T>(
        [identity, combine]: Monoid<T>,
        values: ArrayLike<T>,
        totals: Record<number, T> & { fill(value: T): void },
      ): void => {
        totals.fill(identity);
        forEachOffset(targets, (target, index) => {
          totals[target] = combine(totals[target], values[index], out.dtype);
        });
      };
      const totals = new Float64Array(out.size);
      const longs = new BigInt64Array(totals.buffer);
      if (x.dtype === "i64") {
        fold(onLongs, x.readLongs(), longs);
        out.writeLongs(longs);
      } else {
        fold(onNumbers, x.read(), totals);
        out.write(totals);
      }
    },
  };
}

/** Ties split the gradient evenly, as in PyTorch's `amax`. */
function minMaxGradient(g: Node, x: Node, y: Node): Node {
  const isExtreme = eq(x, y);
  return where(isExtreme, div(g, apply(sumOp, [cast(isExtreme, g.dtype)], y.shape)), 0);
}

/** The product of the other elements. Zeros are kept out of the division. */
function prodGradient(g: Node, x: Node, y: Node): Node {
  const isZero = eq(x, 0);
  const ofOthers = (terms: Node): Node => sub(apply(sumOp, [terms], y.shape), terms);
  const factors = where(isZero, 1, x);
  const otherZeros = ofOthers(cast(isZero, "i32"));
  // A lone zero stays a factor, so that the second derivative sees it.
  const zeroFactor = where(eq(otherZeros, 1), ofOthers(where(isZero, x, 0)), eq(otherZeros, 0));
  return mul(mul(g, div(apply(prodOp, [factors], y.shape), factors)), zeroFactor);
}

const sumOp: ReduceOp = reduceOp("sum", [0, (a, b) => a + b], [0n, (a, b) => a + b], (g, x) => expand(g, x.shape));
const prodOp = reduceOp(
  "prod",
  [1, (a, b, dtype) => (dtype === "i32" ? Math.imul(a, b) : a * b)],
  [1n, (a, b) => a * b],
  prodGradient,
);
const maxOp = reduceOp(
  "max",
  [Number.NEGATIVE_INFINITY, (a, b) => Math.max(a, b)],
  [-(2n ** 63n), largerLong],
  minMaxGradient,
);
const minOp = reduceOp(
  "min",
  [Number.POSITIVE_INFINITY, (a, b) => Math.min(a, b)],
  [2n ** 63n - 1n, smallerLong],
  minMaxGradient,
);

/** Normalises the axes and calls `body`, whose result keeps them with size 1. Then drops them, unless `keepDims`. */
export function withReducedAxes(
  x: Node,
  axes: Axes | undefined,
  keepDims: boolean,
  body: (axes: number[], count: number) => Node,
): Node {
  const reduced = checkAxes(axes, x.shape);
  const result = body(reduced, elementCount(reduced.map((axis) => x.shape[axis])));
  const remaining = x.shape.filter((_, axis) => !reduced.includes(axis));
  return keepDims ? result : reshape(result, remaining);
}

/** Reduces over normalised axes, which hold `count` elements, and keeps them with size 1. */
function reduceAxes(op: ReduceOp, x: Node, axes: readonly number[], count: number): Node {
  const shape = x.shape.map((extent, axis) => (axes.includes(axis) ? 1 : extent));
  const dtype = promote([x, 0]);
  if (count === 1) return cast(x, dtype);
  if (count > 0) return cast(apply(op, [cast(x, isFloat(dtype) ? accumulator(dtype) : dtype)], shape), dtype);
  if (op === maxOp || op === minOp)
    refuse("SHAPE", `has no answer over an empty axis of shape ${formatShape(x.shape)}`);
  return full(shape, op === prodOp ? 1 : 0, dtype);
}

function reduce(op: ReduceOp, x: Node, axes: Axes | undefined, keepDims: boolean): Node {
  return withReducedAxes(x, axes, keepDims, (reduced, count) => reduceAxes(op, x, reduced, count));
}

export const sum = (x: Node, axes?: Axes, keepDims = false): Node => reduce(sumOp, x, axes, keepDims);
export const prod = (x: Node, axes?: Axes, keepDims = false): Node => reduce(prodOp, x, axes, keepDims);
export const max = (x: Node, axes?: Axes, keepDims = false): Node => reduce(maxOp, x, axes, keepDims);
export const min = (x: Node, axes?: Axes, keepDims = false): Node => reduce(minOp, x, axes, keepDims);

export function mean(x: Node, axes?: Axes, keepDims = false): Node {
  return withReducedAxes(x, axes, keepDims, (reduced, count) =>
    withUpcast(x, (wide) => div(reduceAxes(sumOp, wide, reduced, count), count)),
  );
}

/**
 * The corrected two-pass algorithm. The mean is rounded at the magnitude of the values, which may dwarf their spread,
 * so the mean of the residuals corrects it.
 */
export function meanResiduals(x: Node, axes: Axes): { estimate: Node; residuals: Node; correction: Node } {
  const estimate = stopGradient(mean(x, axes, true));
  const residuals = sub(x, estimate);
  return { estimate, residuals, correction: mean(residuals, axes, true) };
}

/** `x` minus its mean. */
export function centred(x: Node, axes: Axes): Node {
  const { residuals, correction } = meanResiduals(x, axes);
  return sub(residuals, correction);
}

/** `x` minus its mean, and its biased variance, with no extra pass over `x`. */
export function centredWithMeanSquare(x: Node, axes: Axes): [Node, Node] {
  const { residuals, correction } = meanResiduals(x, axes);
  // The clamp makes the result Infinity, and not NaN, where both squares overflow.
  const finiteSquare = minimum(square(correction), x.dtype === "f64" ? Number.MAX_VALUE : MAX_F32);
  const meanSquare = sub(mean(square(residuals), axes, true), finiteSquare);
  return [sub(residuals, correction), maximum(meanSquare, 0)];
}

/** Divides by `count - correction`. */
export function variance(x: Node, axes: Axes | undefined, keepDims: boolean, correction: number): Node {
  checkNumber("correction", correction);
  return withReducedAxes(x, axes, keepDims, (reduced, count) =>
    withUpcast(x, (wide) => {
      const squares = sum(square(centred(wide, reduced)), reduced, true);
      return mul(squares, 1 / Math.max(0, count - correction));
    }),
  );
}

export interface CumsumAttrs {
  readonly axis: number;
  /** Sums from the end of the axis. */
  readonly reverse: boolean;
}

export const cumsumOp: Op<CumsumAttrs> = {
  name: "cumsum",
  kind: "opaque",
  infer: ([x]) => ({ dtype: promote([x, 0]), shape: x.shape }),
  gradient: (g, { attrs }) => [cumsum(g, attrs.axis, !attrs.reverse)],
  reference(out, [x], { axis, reverse }) {
    const values = x.dtype === "i64" ? x.readLongs() : x.read();
    const add = (to: number, from: number): void => {
      if (values instanceof BigInt64Array) values[to] += values[from];
      else values[to] += values[from];
    };
    const [length, stride] = [x.shape[axis], elementCount(x.shape.slice(axis + 1))];
    for (let start = 0; start < values.length; start += length * stride) {
      const end = start + length * stride;
      if (reverse) for (let i = end - stride - 1; i >= start; i--) add(i, i + stride);
      else for (let i = start + stride; i < end; i++) add(i, i - stride);
    }
    if (values instanceof BigInt64Array) out.writeLongs(values);
    else out.write(values);
  },
};

export function cumsum(x: Node, axis: number, reverse = false): Node {
  return apply(cumsumOp, [x], { axis: checkAxis(axis, x.shape), reverse });
}

/** The VJP of broadcasting: sums `x` over the axes along which `shape` was broadcast. */
export function sumTo(x: Node, shape: Shape): Node {
  if (sameShape(x.shape, shape)) return x;
  const padded = padShape(shape, x.rank);
  const broadcastAxes = [...x.shape.keys()].filter((axis) => padded[axis] === 1);
  return reshape(sum(x, broadcastAxes, true), shape);
}
