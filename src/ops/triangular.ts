// Triangular solves (BLAS's TRSM). The primitive solves by substitution. A large system is halved until its diagonal
// blocks suit that, so that nearly all of its work is in a few large matmuls.
import { refuse } from "../base/errors.js";
import { roundUp } from "../base/math.js";
import { broadcastShapes, formatShape, padShape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { accumulator, cast } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import { div, mul, neg, sub, where } from "./elementwise.js";
import { dot } from "./matmul.js";
import { concat, diagonalMatrices, tril, triu } from "./rearrange.js";
import { sum } from "./reduce.js";
import { scan } from "./scan.js";
import { slice } from "./strided.js";
import { expand, full, moveAxis, permute, reshape, transpose, unsqueeze, withGradient } from "./views.js";

export interface Triangle {
  readonly upper: boolean;
  /** The diagonal is taken to be ones. */
  readonly unitriangular: boolean;
}

export interface TriangularSettings extends Triangle {
  /** True solves `a x = b`, and false `x a = b`. */
  readonly left: boolean;
}

/** Only one triangle of `a` is read. */
export function solveTriangular(a: Node, b: Node, { upper, left, unitriangular }: TriangularSettings): Node {
  for (const operand of [a, b]) {
    checkReal("each operand", operand);
    checkRank("each operand", operand, 2);
  }
  const size = b.shape[b.rank - (left ? 2 : 1)];
  const shapes = `cannot solve ${left ? "a x" : "x a"} = b for a ${formatShape(a.shape)} and b ${formatShape(b.shape)}`;
  if (a.shape.at(-1) !== size || a.shape.at(-2) !== size) refuse("SHAPE", `${shapes}: a must be ${size} by ${size}`);
  const batch = broadcastShapes([a.shape.slice(0, -2), b.shape.slice(0, -2)]);
  if (batch === undefined) refuse("SHAPE", `${shapes}: their batch axes do not broadcast`);
  if (!left)
    return transpose(solveTriangular(transpose(a), transpose(b), { upper: !upper, left: true, unitriangular }));

  const dtype = accumulator(a.dtype, b.dtype);
  const sides = expand(cast(b, dtype), [...batch, ...b.shape.slice(-2)]);
  if (sides.size === 0) return sides;
  // The systems that share a matrix become its columns, so that neither it nor its gradient is repeated for each.
  const extents = padShape(a.shape, sides.rank);
  const [own, shared] = [true, false].map((isOwn) => [...batch.keys()].filter((axis) => extents[axis] > 1 === isOwn));
  const order = [...own, batch.length, ...shared, batch.length + 1];
  const [matrices, grouped] = [reshape(cast(a, dtype), [-1, size, size]), permute(sides, order)];
  const solved = solve(matrices, reshape(grouped, [matrices.shape[0], size, -1]), { upper, unitriangular });
  const inverse = order.map((_, axis) => order.indexOf(axis));
  return permute(reshape(solved, grouped.shape), inverse);
}

/** Up to this size, substitution keeps its solved rows in L1, and is as fast as a matmul. */
const MAX_BLOCK = 256;
const BLOCK_GRAIN = 16;

function solve(a: Node, b: Node, triangle: Triangle): Node {
  return withGradient(solveByBlocks(a, b, triangle), [a, b], (g, x) => solutionGradient(g, a, x, triangle));
}

function solveByBlocks(a: Node, b: Node, triangle: Triangle): Node {
  const size = a.shape[1];
  if (size <= MAX_BLOCK) return apply(substituteOp, [a, b], triangle);
  const middle = roundUp(size / 2, BLOCK_GRAIN);
  const half = (x: Node, axis: number, isFirst: boolean): Node =>
    isFirst === triangle.upper ? slice(x, axis, middle) : slice(x, axis, 0, middle);
  const first = solveByBlocks(half(half(a, 1, true), 2, true), half(b, 1, true), triangle);
  const rest = sub(half(b, 1, false), multiply(half(half(a, 1, false), 2, true), first));
  const second = solveByBlocks(half(half(a, 1, false), 2, false), rest, triangle);
  return concat(triangle.upper ? [second, first] : [first, second], 1);
}

/** A matmul would copy a left operand that is transposed, which costs more than a few columns' arithmetic. */
function multiply(a: Node, x: Node): Node {
  const isCopied = a.strides[2] !== 1 && x.shape[2] < BLOCK_GRAIN;
  return isCopied ? transpose(dot(transpose(x), a)) : dot(a, transpose(x));
}

/** For `a x = b`: b's gradient solves the transposed system, and a's is minus its product with x, in the triangle. */
function solutionGradient(g: Node, a: Node, x: Node, { upper, unitriangular }: Triangle): Node[] {
  const dB = solve(transpose(a), g, { upper: !upper, unitriangular });
  const dA = neg(dot(dB, x));
  return [upper ? triu(dA, Number(unitriangular)) : tril(dA, -Number(unitriangular)), dB];
}

/** `[batch, n, n]` and `[batch, n, columns]`, of one dtype, give `[batch, n, columns]`. */
export const substituteOp: Op<Triangle> = {
  name: "solveTriangular",
  kind: "opaque",
  infer: ([, { dtype, shape }]) => ({ dtype, shape }),
  cost: ({ size, shape }) => ({ flops: size * shape[1] }),
  gradient: (g, x) => solutionGradient(g, x.inputs[0], x, x.attrs),
  reference(out, [a, b], { upper, unitriangular }) {
    const [batch, size, columns] = b.shape;
    for (let item = 0; item < batch; item++) {
      const [matrix, x] = [a.at(item).read(), b.at(item).read()];
      const nth = (index: number): number => (upper ? size - 1 - index : index);
      for (let i = 0; i < size; i++) {
        const row = nth(i);
        for (let column = 0; column < columns; column++) {
          let rest = x[row * columns + column];
          for (let j = 0; j < i; j++) rest -= matrix[row * size + nth(j)] * x[nth(j) * columns + column];
          x[row * columns + column] = unitriangular ? rest : rest / matrix[row * size + row];
        }
      }
      out.at(item).write(x);
    }
  },
};

/**
 * The primitive on `scan`, for a backend or a dtype that has no kernel. Each iteration solves one row, and subtracts
 * its share from every row. That spoils only rows which are not read again.
 */
export function substituteByScan({ inputs: [a, b], attrs: { upper, unitriangular } }: Node<Triangle>): Node {
  const size = a.shape[1];
  const identity = diagonalMatrices(full([size], 1, "bool"));
  const { outputs } = scan(
    [b],
    [identity, moveAxis(a, 2, 0)].map((x) => unsqueeze(x, -1)),
    ([rest], [isRow, column]) => {
      const rowOf = (x: Node): Node => sum(where(isRow, x, 0), 1, true);
      const solved = unitriangular ? rowOf(rest) : div(rowOf(rest), rowOf(column));
      return { carries: [sub(rest, mul(column, solved))], outputs: [solved] };
    },
    { length: size, reverse: upper },
  );
  return reshape(transpose(outputs[0], 0, 1), b.shape);
}
