import type { DType } from "../dtypes/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { operandIn } from "./cast.js";
import { eq, ge, gt, lt, ne, where } from "./compare.js";
import { flat, type MapAttrs, mapOp } from "./map.js";
import { log } from "./math.js";
import { floatResult, type Operand, promote } from "./promotion.js";

function build(op: Op<MapAttrs>, operands: readonly Operand[], dtype: DType): Node {
  return apply(
    op,
    operands.map((operand) => operandIn(dtype, operand)),
    { dtype },
  );
}

/** Integers stay integers, and booleans count as 0 and 1. */
function exact(op: Op<MapAttrs>, ...operands: Operand[]): Node {
  const dtype = promote(operands);
  return build(op, operands, dtype === "bool" ? "i32" : dtype);
}

/** The result is floating-point, whatever the operands are. */
export function real(op: Op<MapAttrs>, ...operands: Operand[]): Node {
  return build(op, operands, floatResult(promote(operands)));
}

const addOp = mapOp("add", { scalar: (a, b) => a + b, gradient: (g) => [g, g] });
export const add = (a: Operand, b: Operand): Node => exact(addOp, a, b);

const subOp = mapOp("sub", { scalar: (a, b) => a - b, gradient: (g) => [g, neg(g)] });
export const sub = (a: Operand, b: Operand): Node => exact(subOp, a, b);

const mulOp = mapOp("mul", {
  scalar: (a, b) => a * b,
  integer: Math.imul,
  gradient: (g, [a, b]) => [mul(g, b), mul(g, a)],
});
export const mul = (a: Operand, b: Operand): Node => exact(mulOp, a, b);

const divOp = mapOp("div", {
  scalar: (a, b) => a / b,
  gradient: (g, [a, b]) => [div(g, b), neg(mul(div(g, b), div(a, b)))],
});
export const div = (a: Operand, b: Operand): Node => real(divOp, a, b);

/** Whether truncating a quotient, which left this remainder, rounded it up. */
const roundedUp = (rest: number, divisor: number): boolean => rest !== 0 && rest < 0 !== divisor < 0;

const floorDivideOp = mapOp("floorDivide", {
  // Flooring a rounded quotient could overshoot, whereas `%` is exact.
  scalar(a, b) {
    if (b === 0) return a / b;
    const rest = a % b;
    const quotient = Math.round((a - rest) / b) - Number(roundedUp(rest, b));
    return quotient === 0 ? 0 * (a / b) : quotient;
  },
  gradient: flat,
});
export const floorDivide = (a: Operand, b: Operand): Node => exact(floorDivideOp, a, b);

const remainderOp = mapOp("remainder", {
  scalar: (a, b) => (roundedUp(a % b, b) ? (a % b) + b : a % b),
  gradient: (g, [a, b]) => [g, neg(mul(g, floorDivide(a, b)))],
});
/** It has the divisor's sign. */
export const remainder = (a: Operand, b: Operand): Node => exact(remainderOp, a, b);

const negOp = mapOp("neg", { scalar: (x) => -x, gradient: (g) => [neg(g)] });
export const neg = (x: Node): Node => exact(negOp, x);

const absOp = mapOp("abs", { scalar: Math.abs, gradient: (g, [x]) => [mul(g, sign(x))] });
export const abs = (x: Node): Node => exact(absOp, x);

/** The winner takes the gradient; a tie shares it. */
function share(g: Node, wins: Node, ties: Node): Node {
  return where(wins, g, where(ties, mul(g, 0.5), 0));
}

const maximumOp = mapOp("maximum", {
  scalar: (a, b) => Math.max(a, b),
  gradient: (g, [a, b]) => [share(g, gt(a, b), eq(a, b)), share(g, lt(a, b), eq(a, b))],
});
export const maximum = (a: Operand, b: Operand): Node => exact(maximumOp, a, b);

const minimumOp = mapOp("minimum", {
  scalar: (a, b) => Math.min(a, b),
  gradient: (g, [a, b]) => [share(g, lt(a, b), eq(a, b)), share(g, gt(a, b), eq(a, b))],
});
export const minimum = (a: Operand, b: Operand): Node => exact(minimumOp, a, b);

const powOp = mapOp("pow", {
  // JavaScript alone makes NaN of 1 ** NaN and of (+-1) ** Infinity.
  scalar: (a, b) => (a === 1 || (a === -1 && Math.abs(b) === Number.POSITIVE_INFINITY) ? 1 : a ** b),
  gradient: (g, [a, b], y) => [
    where(eq(b, 0), 0, mul(mul(g, b), pow(a, sub(b, 1)))),
    where(where(eq(a, 0), ge(b, 0), ne(a, a)), 0, mul(mul(g, y), log(a))),
  ],
});
export function pow(base: Operand, exponent: Operand): Node {
  if (exponent === 2 && typeof base !== "number") return square(operandIn(floatResult(promote([base])), base));
  return real(powOp, base, exponent);
}

export const square = (x: Node): Node => mul(x, x);

/** -1, 0 or 1, in the dtype that `x * 1` would have. */
export function sign(x: Node): Node {
  return build(subOp, [gt(x, 0), lt(x, 0)], promote([x, 1]));
}

/** At a bound, where any slope from 0 to 1 is right, the gradient passes to `x`. */
export function clamp(x: Node, min: Operand | undefined, max: Operand | undefined): Node {
  const raised = min === undefined ? x : where(lt(x, min), min, x);
  return max === undefined ? raised : where(gt(raised, max), max, raised);
}
