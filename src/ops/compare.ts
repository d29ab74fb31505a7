import { refuse } from "../base/errors.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { cast, operandIn } from "./cast.js";
import { flat, type MapAttrs, mapOp } from "./map.js";
import { type Operand, promote } from "./promotion.js";

function comparison(name: string, holds: (a: number, b: number) => boolean): (a: Operand, b: Operand) => Node {
  const op = mapOp(name, { scalar: (a, b) => Number(holds(a, b)), gradient: flat });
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
  gradient: (g, [condition]) => [undefined, where(condition, g, 0), where(condition, 0, g)],
});

export function where(condition: Node, a: Operand, b: Operand): Node {
  if (condition.dtype !== "bool") {
    refuse("DTYPE", `the condition must be bool, not ${condition.dtype}; make one with a comparison such as .ne(0)`);
  }
  const dtype = promote([a, b]);
  return apply(whereOp, [condition, operandIn(dtype, a), operandIn(dtype, b)], { dtype });
}

const truth = (x: Node): Node => cast(x, "bool");

export const logicalNot = (x: Node): Node => eq(x, 0);
export const logicalAnd = (a: Node, b: Node): Node => where(truth(a), truth(b), truth(a));
export const logicalOr = (a: Node, b: Node): Node => where(truth(a), truth(a), truth(b));
export const logicalXor = (a: Node, b: Node): Node => ne(truth(a), truth(b));
