// Triangular solves.
import { refuse } from "../base/errors.js";
import { broadcastShapes, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { accumulator, cast } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import { div, sub } from "./elementwise.js";
import { matmul } from "./matmul.js";
import { concat } from "./rearrange.js";
import { slice } from "./strided.js";
import { expand, flip, transpose } from "./views.js";

export interface TriangularSettings {
  readonly upper: boolean;
  /** True solves `a x = b`, and false `x a = b`. */
  readonly left: boolean;
  /** The diagonal is taken to be ones. */
  readonly unitriangular: boolean;
}

/** BLAS's TRSM. Only one triangle of `a` is read. */
export function solveTriangular(a: Node, b: Node, { upper, left, unitriangular }: TriangularSettings): Node {
  for (const operand of [a, b]) {
    checkReal("each operand", operand);
    checkRank("each operand", operand, 2);
  }
  const size = b.shape.at(left ? -2 : -1);
  const shapes = `cannot solve ${left ? "a x" : "x a"} = b for a ${formatShape(a.shape)} and b ${formatShape(b.shape)}`;
  if (a.shape.at(-1) !== size || a.shape.at(-2) !== size) refuse("SHAPE", `${shapes}: a must be ${size} by ${size}`);
  const batch = broadcastShapes([a.shape.slice(0, -2), b.shape.slice(0, -2)]);
  if (batch === undefined) refuse("SHAPE", `${shapes}: their batch axes do not broadcast`);
  if (!left)
    return transpose(solveTriangular(transpose(a), transpose(b), { upper: !upper, left: true, unitriangular }));

  const dtype = accumulator(a.dtype, b.dtype);
  const [matrix, rightHandSides] = [cast(a, dtype), expand(cast(b, dtype), [...batch, ...b.shape.slice(-2)])];
  if (!upper) return solveLower(matrix, rightHandSides, unitriangular);
  return flip(solveLower(flip(matrix, [-2, -1]), flip(rightHandSides, -2), unitriangular), -2);
}

/** Recursive blocked forward substitution, which does nearly all of its work in a few large matmuls. */
function solveLower(a: Node, b: Node, unitriangular: boolean): Node {
  const half = Math.floor(a.shape[a.rank - 1] / 2);
  if (half === 0) return unitriangular || b.size === 0 ? b : div(b, a);
  const [above, below] = [slice(a, -2, 0, half), slice(a, -2, half)];
  const first = solveLower(slice(above, -1, 0, half), slice(b, -2, 0, half), unitriangular);
  const rest = sub(slice(b, -2, half), matmul(slice(below, -1, 0, half), first));
  return concat([first, solveLower(slice(below, -1, half), rest, unitriangular)], -2);
}
