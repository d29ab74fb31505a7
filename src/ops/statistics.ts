// Reductions that are composed of those in reduce.ts: vector norms, the standard deviation, `any` and `all`.
import { checkNumber } from "../base/checks.js";
import type { Node } from "../graph/node.js";
import { cast, withUpcast } from "./cast.js";
import type { Axes } from "./checks.js";
import { abs, div, eq, logicalNot, logicalOr, mul, ne, pow, sign, sqrt, square, where } from "./elementwise.js";
import { max, min, sum, variance, withReducedAxes } from "./reduce.js";
import { full, withGradient } from "./views.js";

const nonZero = (x: Node): Node => where(eq(x, 0), 1, x);

/** A square root whose gradient at zero is the subgradient 0, and not Infinity. */
function rootOfSquares(squares: Node): Node {
  return withGradient(sqrt(squares), [squares], (g, y) => [where(eq(y, 0), 0, div(mul(g, 0.5), nonZero(y)))]);
}

/** Divides the squares by `count - correction`. */
export function standardDeviation(input: Node, axes: Axes | undefined, keepDims: boolean, correction: number): Node {
  return withUpcast(input, (x) => rootOfSquares(variance(x, axes, keepDims, correction)));
}

/** `torch.linalg.vector_norm`. Where the norm has no derivative, its gradient is 0. */
export function vectorNorm(input: Node, p: number, axes: Axes | undefined, keepDims: boolean): Node {
  checkNumber("p", p);
  return withReducedAxes(input, axes, keepDims, (reduced) =>
    withUpcast(input, (x) => {
      if (p === 0) return sum(cast(ne(x, 0), x.dtype), reduced, true);
      if (p === 1) return sum(abs(x), reduced, true);
      if (p === 2) return rootOfSquares(sum(square(x), reduced, true));
      if (!Number.isFinite(p)) return (p > 0 ? max : min)(abs(x), reduced, true);
      return withGradient(pow(sum(pow(abs(x), p), reduced, true), 1 / p), [x], (g, y) => {
        const slope = mul(sign(x), pow(div(nonZero(abs(x)), nonZero(y)), p - 1));
        return [where(logicalOr(eq(x, 0), eq(y, 0)), 0, mul(g, slope))];
      });
    }),
  );
}

export function any(x: Node, axes: Axes | undefined, keepDims: boolean): Node {
  return withReducedAxes(x, axes, keepDims, (reduced, count) => {
    if (count > 0) return ne(max(cast(x, "bool"), reduced, true), 0);
    const shape = x.shape.map((extent, axis) => (reduced.includes(axis) ? 1 : extent));
    return full(shape, 0, "bool");
  });
}

export function all(x: Node, axes: Axes | undefined, keepDims: boolean): Node {
  return logicalNot(any(logicalNot(x), axes, keepDims));
}
