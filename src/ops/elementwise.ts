// Elementwise ops: arithmetic, comparisons, transcendental functions and rounding. Each primitive is defined by its
// scalar function in f64 and its VJP. Operands broadcast, and are promoted by the rules in cast.ts.
import { refuse } from "../base/errors.js";
import type { DType } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { broadcastShapes, formatShape, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { cast, copy, floatResult, type MapAttrs, type Operand, operandIn, promote, withUpcast } from "./cast.js";
import { isReal } from "./checks.js";

export interface MapDefinition {
  scalar(a: number, b: number, c: number): number;
  /** For i32, where f64 arithmetic would round instead of wrapping. */
  integer?(a: number, b: number): number;
  /** For i64 operands, which f64 would round beyond 2^53. The result wraps. */
  long?(a: bigint, b: bigint, c: bigint): bigint;
  /** The VJP, given the result's gradient `g`, the inputs, and the result `y`. */
  gradient(g: Node, inputs: readonly Node[], y: Node): readonly (Node | undefined)[];
}

/** The VJP of a piecewise constant op. */
export function zeroGradient(): undefined[] {
  return [];
}

function commonShape(inputs: readonly Node[]): Shape {
  const shape = broadcastShapes(inputs.map((input) => input.shape));
  if (shape !== undefined) return shape;
  const shapes = inputs.map((input) => formatShape(input.shape)).join(" and ");
  refuse("SHAPE", `shapes ${shapes} do not broadcast: from the last axis back, sizes must be equal or 1`);
}

/** An elementwise primitive. It computes in f32 or wider, and rounds once to its result's dtype. */
export function mapOp(name: string, definition: MapDefinition): Op<MapAttrs> {
  return {
    name,
    kind: "map",
    infer: (inputs, { dtype }) => ({ dtype, shape: commonShape(inputs) }),
    gradient: (g, node) => definition.gradient(g, node.inputs, node),
    reference(out, inputs) {
      const operands = inputs.map((input) => input.broadcastTo(out.shape));
      const { long } = definition;
      if (long && inputs.at(-1)?.dtype === "i64") return referenceOnLongs(out, operands, long);
      const [a, b = a, c = a] = operands.map((operand) => operand.read());
      const scalar = (out.dtype === "i32" && definition.integer) || definition.scalar;
      out.write(a.map((value, i) => scalar(value, b[i], c[i])));
    },
  };
}

/** The condition of `where` and the result of a comparison are bool. */
function referenceOnLongs(out: HostView, operands: readonly HostView[], long: Required<MapDefinition>["long"]): void {
  const [a, b = a, c = a] = operands.map((x) =>
    x.dtype === "i64" ? x.readLongs() : BigInt64Array.from(x.read(), BigInt),
  );
  const results = a.map((value, i) => long(value, b[i], c[i]));
  if (out.dtype === "i64") out.writeLongs(results);
  else out.write(Float64Array.from(results, Number));
}

function applyIn(op: Op<MapAttrs>, operands: readonly Operand[], dtype: DType): Node {
  const inputs = operands.map((operand) => operandIn(dtype, operand));
  return apply(op, inputs, { dtype });
}

/** Applies `op` in the promoted dtype. Integers stay integers, and booleans count as 0 and 1. */
function applyPromoted(op: Op<MapAttrs>, ...operands: Operand[]): Node {
  const dtype = promote(operands);
  return applyIn(op, operands, dtype === "bool" ? "i32" : dtype);
}

/** Applies `op` with a floating-point result, whatever the operands are. */
function applyFloat(op: Op<MapAttrs>, ...operands: Operand[]): Node {
  return applyIn(op, operands, floatResult(promote(operands)));
}

// Arithmetic

const addOp = mapOp("add", { scalar: (a, b) => a + b, long: (a, b) => a + b, gradient: (g) => [g, g] });
export const add = (a: Operand, b: Operand): Node => applyPromoted(addOp, a, b);

const subOp = mapOp("sub", { scalar: (a, b) => a - b, long: (a, b) => a - b, gradient: (g) => [g, neg(g)] });
export const sub = (a: Operand, b: Operand): Node => applyPromoted(subOp, a, b);

const mulOp = mapOp("mul", {
  scalar: (a, b) => a * b,
  integer: Math.imul,
  long: (a, b) => a * b,
  gradient: (g, [a, b]) => [mul(g, b), mul(g, a)],
});
export const mul = (a: Operand, b: Operand): Node => applyPromoted(mulOp, a, b);

const divOp = mapOp("div", {
  scalar: (a, b) => a / b,
  gradient: (g, [a, b]) => [div(g, b), neg(mul(div(g, b), div(a, b)))],
});
export const div = (a: Operand, b: Operand): Node => applyFloat(divOp, a, b);

/** Whether truncating a quotient, which left this remainder, rounded it up. */
const roundedUp = (rest: number, divisor: number): boolean => rest !== 0 && rest < 0 !== divisor < 0;

/** For integers, both the remainder and the quotient are 0 where the divisor is. */
const longRemainder = (a: bigint, b: bigint): bigint => (b === 0n ? 0n : ((a % b) + b) % b);

const floorDivideOp = mapOp("floorDivide", {
  // Flooring a rounded quotient could overshoot, whereas `%` is exact.
  scalar(a, b) {
    if (b === 0) return a / b;
    const rest = a % b;
    const quotient = Math.round((a - rest) / b) - Number(roundedUp(rest, b));
    return quotient === 0 ? 0 * (a / b) : quotient;
  },
  long: (a, b) => (b === 0n ? 0n : (a - longRemainder(a, b)) / b),
  gradient: zeroGradient,
});
export const floorDivide = (a: Operand, b: Operand): Node => applyPromoted(floorDivideOp, a, b);

const remainderOp = mapOp("remainder", {
  scalar: (a, b) => (roundedUp(a % b, b) ? (a % b) + b : a % b),
  long: longRemainder,
  gradient: (g, [a, b]) => [g, neg(mul(g, floorDivide(a, b)))],
});
/** The result has the divisor's sign, as in Python. */
export const remainder = (a: Operand, b: Operand): Node => applyPromoted(remainderOp, a, b);

const negOp = mapOp("neg", { scalar: (x) => -x, long: (x) => -x, gradient: (g) => [neg(g)] });
export const neg = (x: Node): Node => applyPromoted(negOp, x);

const absOp = mapOp("abs", {
  scalar: Math.abs,
  long: (x) => (x < 0n ? -x : x),
  gradient: (g, [x]) => [mul(g, sign(x))],
});
export const abs = (x: Node): Node => applyPromoted(absOp, x);

/** The larger (or smaller) operand takes the gradient, and a tie splits it evenly. */
function splitTies(g: Node, wins: Node, ties: Node): Node {
  return where(wins, g, where(ties, mul(g, 0.5), 0));
}

export const largerLong = (a: bigint, b: bigint): bigint => (a - b > 0n ? a : b);
export const smallerLong = (a: bigint, b: bigint): bigint => (a - b < 0n ? a : b);

const maximumOp = mapOp("maximum", {
  scalar: (a, b) => Math.max(a, b),
  long: largerLong,
  gradient: (g, [a, b]) => [splitTies(g, gt(a, b), eq(a, b)), splitTies(g, lt(a, b), eq(a, b))],
});
export const maximum = (a: Operand, b: Operand): Node => applyPromoted(maximumOp, a, b);

const minimumOp = mapOp("minimum", {
  scalar: (a, b) => Math.min(a, b),
  long: smallerLong,
  gradient: (g, [a, b]) => [splitTies(g, lt(a, b), eq(a, b)), splitTies(g, gt(a, b), eq(a, b))],
});
export const minimum = (a: Operand, b: Operand): Node => applyPromoted(minimumOp, a, b);

const powOp = mapOp("pow", {
  // JavaScript gives NaN for 1 ** NaN and (+-1) ** Infinity, where C and PyTorch give 1.
  scalar: (a, b) => (a === 1 || (a === -1 && Math.abs(b) === Number.POSITIVE_INFINITY) ? 1 : a ** b),
  gradient: (g, [a, b], y) => [
    where(eq(b, 0), 0, mul(mul(g, b), pow(a, sub(b, 1)))),
    where(where(eq(a, 0), ge(b, 0), ne(a, a)), 0, mul(mul(g, y), log(a))),
  ],
});

/** The exponents that a few instructions serve. As in PyTorch, a square root of -Infinity is then NaN. */
const SIMPLE_POWERS = new Map<Operand, (x: Node) => Node>([
  [-2, (x) => square(reciprocal(x))],
  [-1, (x) => reciprocal(x)],
  [-0.5, (x) => rsqrt(x)],
  [0.5, (x) => sqrt(x)],
  // A new node, since the gradient for the result must not count the other uses of the base.
  [1, (x) => copy(x)],
  [2, (x) => square(x)],
  [3, (x) => mul(square(x), x)],
  [4, (x) => square(square(x))],
]);

export function pow(base: Operand, exponent: Operand): Node {
  const simple = SIMPLE_POWERS.get(exponent);
  if (simple === undefined || typeof base === "number") return applyFloat(powOp, base, exponent);
  return withUpcast(operandIn(floatResult(promote([base])), base), simple);
}

export const square = (x: Node): Node => mul(x, x);

/** -1, 0 or 1, in the dtype that `x * 1` would have. */
export function sign(x: Node): Node {
  return applyIn(subOp, [gt(x, 0), lt(x, 0)], promote([x, 1]));
}

/** At a bound, where any subgradient from 0 to 1 is valid, the whole gradient passes to `x`. */
export function clamp(x: Node, min: Operand | undefined, max: Operand | undefined): Node {
  const raised = min === undefined ? x : where(lt(x, min), min, x);
  return max === undefined ? raised : where(gt(raised, max), max, raised);
}

// Comparisons and logic

function comparison(
  name: string,
  predicate: <T extends number | bigint>(a: T, b: T) => boolean,
): (a: Operand, b: Operand) => Node {
  const op = mapOp(name, {
    scalar: (a, b) => Number(predicate(a, b)),
    long: (a, b) => BigInt(predicate(a, b)),
    gradient: zeroGradient,
  });
  return (a, b) => {
    const dtype = promote([a, b]);
    // A number is rounded as the tensor's elements were, so that an f16 0.1 equals 0.1.
    const side = (x: Operand): Node => (typeof x === "number" ? cast(operandIn(dtype, x), dtype) : operandIn(dtype, x));
    return apply(op, [side(a), side(b)], { dtype: "bool" });
  };
}

export const eq = comparison("eq", (a, b) => a === b);
export const ne = comparison("ne", (a, b) => a !== b);
export const lt = comparison("lt", (a, b) => a < b);
export const le = comparison("le", (a, b) => a <= b);
export const gt = (a: Operand, b: Operand): Node => lt(b, a);
export const ge = (a: Operand, b: Operand): Node => le(b, a);

const whereOp: Op<MapAttrs> = mapOp("where", {
  scalar: (condition, a, b) => (condition ? a : b),
  long: (condition, a, b) => (condition ? a : b),
  gradient: (g, [condition]) => [undefined, where(condition, g, 0), where(condition, 0, g)],
});

export function where(condition: Node, a: Operand, b: Operand): Node {
  if (condition.dtype !== "bool") {
    refuse("DTYPE", `the condition must be bool, not ${condition.dtype}; make one with a comparison such as .ne(0)`);
  }
  const dtype = promote([a, b]);
  return apply(whereOp, [condition, operandIn(dtype, a), operandIn(dtype, b)], { dtype });
}

const toBool = (x: Node): Node => cast(x, "bool");

export const logicalNot = (x: Node): Node => eq(x, 0);
export const logicalAnd = (a: Node, b: Node): Node => where(toBool(a), toBool(b), toBool(a));
export const logicalOr = (a: Node, b: Node): Node => where(toBool(a), toBool(a), toBool(b));
export const logicalXor = (a: Node, b: Node): Node => ne(toBool(a), toBool(b));

// Transcendental functions and rounding

/** The derivative of erf at zero. */
const TWO_OVER_SQRT_PI = 2 / Math.sqrt(Math.PI);

function unary(
  name: string,
  scalar: (x: number) => number,
  gradient: (g: Node, x: Node, y: Node) => Node,
): (x: Node) => Node {
  const op = mapOp(name, { scalar, gradient: (g, [x], y) => [gradient(g, x, y)] });
  return (x) => applyFloat(op, x);
}

export const sqrt = unary("sqrt", Math.sqrt, (g, _, y) => div(mul(g, 0.5), y));
export const exp = unary("exp", Math.exp, (g, _, y) => mul(g, y));
export const expm1 = unary("expm1", Math.expm1, (g, x): Node => mul(g, exp(x)));
/** 1 + exp(-x), which kernels compute in fewer steps than `exp` alone. */
export const sigmoidDivisor = unary(
  "sigmoidDivisor",
  (x) => 1 + Math.exp(-x),
  (g, x) => neg(mul(g, exp(neg(x)))),
);
export const log = unary("log", Math.log, (g, x) => div(g, x));
export const log1p = unary("log1p", Math.log1p, (g, x) => div(g, add(x, 1)));
export const log2 = unary("log2", Math.log2, (g, x) => div(g, mul(x, Math.LN2)));
export const log10 = unary("log10", Math.log10, (g, x) => div(g, mul(x, Math.LN10)));
export const sin = unary("sin", Math.sin, (g, x): Node => mul(g, cos(x)));
export const cos = unary("cos", Math.cos, (g, x): Node => neg(mul(g, sin(x))));
// An unrolled recurrence is mostly these two and their derivatives, so each is one node, which keeps its graph small.
export const tanh = unary("tanh", Math.tanh, (g, _, y) => mul(g, tanhSlope(y)));
export const logistic = unary(
  "logistic",
  (x) => 1 / (1 + Math.exp(-x)),
  (g, _, y) => mul(g, logisticSlope(y)),
);
/** Each derivative, as a function of the result. */
const tanhSlope = unary(
  "tanhSlope",
  (y) => (1 - y) * (1 + y),
  (g, y) => mul(g, mul(y, -2)),
);
const logisticSlope = unary(
  "logisticSlope",
  (y) => (1 - y) * y,
  (g, y) => mul(g, sub(1, mul(y, 2))),
);
export const erf = unary("erf", referenceErf, (g, x) => mul(g, mul(exp(neg(square(x))), TWO_OVER_SQRT_PI)));

const atan2Op = mapOp("atan2", {
  scalar: (y, x) => Math.atan2(y, x),
  gradient(g, inputs) {
    const [y, x] = inputs.map((input) => cast(input, g.dtype));
    const squares = add(square(y), square(x));
    // The origin has no angle, and gets a gradient of zero.
    const scaled = div(g, where(eq(squares, 0), Number.POSITIVE_INFINITY, squares));
    return [mul(scaled, x), neg(mul(scaled, y))];
  },
});
export const atan2 = (y: Operand, x: Operand): Node => applyFloat(atan2Op, y, x);

export const reciprocal = (x: Node): Node => div(1, x);
export const rsqrt = (x: Node): Node => div(1, sqrt(x));

export const isNotANumber = (x: Node): Node => ne(x, x);
export const isFiniteNumber = (x: Node): Node => lt(abs(x), Number.POSITIVE_INFINITY);

function referenceErf(x: number): number {
  const size = Math.abs(x);
  if (!(size < 6)) return Math.sign(x);
  return size < 1 ? erfSeries(x) : Math.sign(x) * (1 - erfcFraction(size));
}

/** Taylor's series, 2 / sqrt(pi) * sum of (-1)^n x^(2n+1) / (n! (2n+1)), from its smallest term. */
function erfSeries(x: number): number {
  let sum = 0;
  for (let n = 19; n > 0; n--) sum = ((-x * x) / n) * (1 / (2 * n + 1) + sum);
  return x * (TWO_OVER_SQRT_PI + TWO_OVER_SQRT_PI * sum);
}

/** The even part of Laplace's continued fraction, for x of 1 or more. Its error falls as exp(-4x sqrt(n)). */
function erfcFraction(x: number): number {
  const base = 2 * x * x + 1;
  let tail = 0;
  for (let n = 6 + Math.ceil(100 / (x * x)); n > 0; n--) tail = (2 * n * (2 * n - 1)) / (base + 4 * n - tail);
  return (TWO_OVER_SQRT_PI * x * Math.exp(-x * x)) / (base - tail);
}

function rounding(name: string, scalar: (x: number) => number): (x: Node) => Node {
  const op = mapOp(name, { scalar, gradient: zeroGradient });
  return (x) => (isReal(x.dtype) ? applyFloat(op, x) : x);
}

export const floor = rounding("floor", Math.floor);
export const ceil = rounding("ceil", Math.ceil);
export const trunc = rounding("trunc", Math.trunc);
/** Rounds half to even. */
export const round = rounding("round", (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x)));
