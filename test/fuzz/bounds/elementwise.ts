// Bounds on the elementwise primitives, before their results are rounded.
import { broadcastStrides, denseLayout } from "../../../src/graph/layout.js";
import type { Node } from "../../../src/graph/node.js";
import {
  type Bounds,
  evaluate,
  exactly,
  forget,
  INFINITY,
  isExact,
  isPoint,
  isUnknown,
  SMALLEST,
  SMALLEST_NORMAL,
  seenAs,
  settled,
  UNIT,
} from "./interval.js";

/** Kernels approximate these, to within 4 ulp. All others are correctly rounded. */
const APPROXIMATE = new Set(
  "exp expm1 sigmoidDivisor log log1p log2 log10 tanh logistic tanhSlope logisticSlope erf pow sin cos atan2".split(
    " ",
  ),
);
const APPROXIMATION = 8 * UNIT;
const SINE_ERROR = 1e-7;

const MONOTONE =
  "add sub mul neg maximum minimum sqrt exp expm1 sigmoidDivisor log log1p log2 log10 tanh erf floor ceil trunc round";

/** The least and the most at the corners of the operands' intervals. */
function atCorners(node: Node, operands: readonly Bounds[]): Bounds {
  const corners = operands.reduce(
    (heads: Float64Array[][], bounds) =>
      heads.flatMap((head) =>
        (isExact(bounds) ? [bounds.low] : [bounds.low, bounds.high]).map((end) => [...head, end]),
      ),
    [[]],
  );
  // Integers wrap round only where they are exact, since wrapping does not keep order.
  const [low, ...others] = corners.map((corner) => evaluate(node, corner, corners.length > 1 ? "f64" : node.dtype));
  const result = { low, high: low.slice() };
  for (const values of others) {
    for (let i = 0; i < low.length; i++) {
      if (Number.isNaN(values[i]) !== Number.isNaN(low[i])) forget(result, i);
      else [low[i], result.high[i]] = [Math.min(low[i], values[i]), Math.max(result.high[i], values[i])];
    }
  }
  return result;
}

const hasZero = ({ low, high }: Bounds, i: number): boolean => low[i] <= 0 && high[i] >= 0;

function setRange({ low, high }: Bounds, i: number, least: number, most: number): void {
  low[i] = least;
  high[i] = most;
}

/** Mends element `i` where an extreme need not lie at a corner. */
type Amendment = (result: Bounds, i: number, a: Bounds, b: Bounds) => void;

const equality: Amendment = (result, i, a, b) => {
  const overlap = a.low[i] <= b.high[i] && b.low[i] <= a.high[i];
  if (overlap && !(isPoint(a, i) && isPoint(b, i))) setRange(result, i, 0, 1);
};

const sine: Amendment = (result, i, a) => {
  const slack = (isPoint(a, i) ? 0 : a.high[i] - a.low[i]) + SINE_ERROR;
  setRange(result, i, result.low[i] - slack, result.high[i] + slack);
};

const parabola =
  (vertex: number, peak: number): Amendment =>
  (result, i, a) => {
    if (a.low[i] < vertex && a.high[i] > vertex) result.high[i] = peak;
  };

const AMENDMENTS: Readonly<Record<string, Amendment>> = {
  ...Object.fromEntries([...MONOTONE.split(" "), "lt", "le"].map((name) => [name, () => {}])),
  eq: equality,
  ne: equality,
  sin: sine,
  cos: sine,
  tanhSlope: parabola(0, 1),
  logisticSlope: parabola(0.5, 0.25),
  // Its divisor overflows, so what would be subnormal may be zero.
  logistic(result, i) {
    if (result.low[i] < SMALLEST_NORMAL) result.low[i] = 0;
  },
  abs(result, i, a) {
    if (hasZero(a, i)) result.low[i] = 0;
  },
  // Bounds do not know the sign of a zero, which decides the sign of an infinity.
  div(result, i, _, b) {
    if (hasZero(b, i) && !(Number.isNaN(result.low[i]) && isPoint(b, i))) forget(result, i);
  },
  floorDivide(result, i, a, b) {
    if (hasZero(b, i) || !isPoint(a, i) || !isPoint(b, i)) forget(result, i);
  },
  // The angle jumps where y changes sign, if only that of a zero.
  atan2(result, i, y, x) {
    if (hasZero(y, i) && !(x.low[i] > 0)) forget(result, i);
  },
  pow(result, i, a, b) {
    const isSmooth = a.low[i] > 0 || (isPoint(b, i) && !hasZero(a, i));
    if (!isSmooth && !(isPoint(a, i) && isPoint(b, i) && !(a.low[i] === 0 && b.low[i] < 0))) forget(result, i);
  },
};

const onlyPoints: Amendment = (result, i, a, b) => {
  if (!isPoint(a, i) || !isPoint(b, i)) forget(result, i);
};

function choice([condition, a, b]: readonly Bounds[]): Bounds {
  const side = (end: keyof Bounds, outer: typeof Math.min, limit: number): Float64Array =>
    a[end].map((value, i) => {
      if (isPoint(condition, i)) return condition.low[i] ? value : b[end][i];
      const either = outer(value, b[end][i]);
      return Number.isNaN(either) ? limit : either;
    });
  return settled({ low: side("low", Math.min, -INFINITY), high: side("high", Math.max, INFINITY) });
}

/** `x.ne(x)` asks whether x is NaN, which an interval alone would not answer. */
function selfComparison(node: Node, x: Bounds): Bounds {
  const values = evaluate(node, [x.low, x.low]);
  const result = { low: values, high: values.slice() };
  for (let i = 0; i < values.length; i++) if (isUnknown(x, i)) setRange(result, i, 0, 1);
  return settled(result);
}

function widen({ low, high }: Bounds, relative: number, absolute: number): void {
  for (let i = 0; i < low.length; i++) {
    if (low[i] !== 0 && Number.isFinite(low[i])) low[i] -= Math.abs(low[i]) * relative + absolute;
    if (high[i] !== 0 && Number.isFinite(high[i])) high[i] += Math.abs(high[i]) * relative + absolute;
  }
}

export function elementwise(node: Node, operands: readonly Bounds[]): Bounds {
  const { name } = node.op;
  if (operands.length === 0) return exactly(evaluate(node, []));
  const spread = operands.map((bounds, i) => {
    const strides = broadcastStrides(denseLayout(node.inputs[i].shape), node.shape);
    return node.inputs[i].size === node.size ? bounds : seenAs({ shape: node.shape, strides, offset: 0 }, bounds);
  });
  if (name === "where") return choice(spread);
  if (AMENDMENTS[name] === equality && node.inputs[0] === node.inputs[1]) return selfComparison(node, operands[0]);

  const result = atCorners(node, operands);
  const [a, b = a] = spread;
  const amend = AMENDMENTS[name] ?? onlyPoints;
  for (let i = 0; i < node.size; i++) {
    if (!isUnknown(a, i) && !isUnknown(b, i)) amend(result, i, a, b);
    else if (node.dtype === "bool") setRange(result, i, 0, 1);
    else forget(result, i);
  }
  if (APPROXIMATE.has(name)) widen(result, node.dtype === "f64" ? 2 ** -50 : APPROXIMATION, SMALLEST);
  return settled(result);
}
