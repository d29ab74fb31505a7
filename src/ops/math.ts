import { isFloat, isQuantized } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";
import { abs, add, div, mul, neg, real, square, sub } from "./arithmetic.js";
import { lt, ne } from "./compare.js";
import { flat, mapOp } from "./map.js";

function unary(
  name: string,
  scalar: (x: number) => number,
  gradient: (g: Node, x: Node, y: Node) => Node,
): (x: Node) => Node {
  const op = mapOp(name, { scalar, gradient: (g, [x], y) => [gradient(g, x, y)] });
  return (x) => real(op, x);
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
export const sin = unary("sin", Math.sin, (g, x): Node => mul(g, cos(x)));
export const cos = unary("cos", Math.cos, (g, x): Node => neg(mul(g, sin(x))));
export const tanh = unary("tanh", Math.tanh, (g, _, y) => mul(g, sub(1, square(y))));
export const erf = unary("erf", errorFunction, (g, x) => mul(g, mul(exp(neg(square(x))), 2 / Math.sqrt(Math.PI))));

export const reciprocal = (x: Node): Node => div(1, x);
export const rsqrt = (x: Node): Node => div(1, sqrt(x));

export const isNotANumber = (x: Node): Node => ne(x, x);
export const isFiniteNumber = (x: Node): Node => lt(abs(x), Number.POSITIVE_INFINITY);

/** erf(x) = 2 / sqrt(pi) * exp(-x^2) * sum of 2^n x^(2n+1) / (2n+1)!!, whose terms never cancel. */
function errorFunction(x: number): number {
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  let sum = x;
  for (let n = 1, term = x; Math.abs(term) > 1e-17 * Math.abs(sum); n++) {
    term *= (2 * x * x) / (2 * n + 1);
    sum += term;
  }
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}

function rounding(name: string, scalar: (x: number) => number): (x: Node) => Node {
  const op = mapOp(name, { scalar, gradient: flat });
  return (x) => (isFloat(x.dtype) || isQuantized(x.dtype) ? real(op, x) : x);
}

export const floor = rounding("floor", Math.floor);
export const ceil = rounding("ceil", Math.ceil);
export const trunc = rounding("trunc", Math.trunc);
/** Halves go to the even neighbour. */
export const round = rounding("round", (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x)));
