import type { Node } from "../graph/node.js";
import { withGradient } from "./aliases.js";
import { add, div, mul, neg, square, sub } from "./arithmetic.js";
import { widely } from "./cast.js";
import { le, where } from "./compare.js";
import { erf, exp } from "./math.js";

/** A composition with its derivative in closed form, so that the backward pass keeps `x` and no intermediate value. */
function activation(value: (x: Node) => Node, slope: (x: Node, y: Node) => Node): (x: Node) => Node {
  return (input) => widely(input, (x) => withGradient(value(x), [x], (g, y) => [mul(g, slope(x, y))]));
}

export const relu = (x: Node): Node => where(le(x, 0), 0, x);

export const sigmoid = activation(
  (x) => div(1, add(exp(neg(x)), 1)),
  (_, y) => mul(y, sub(1, y)),
);

/** x * sigmoid(u(x)), given u and its derivative. */
function gated(u: (x: Node) => Node, uSlope: (x: Node) => Node | number): (x: Node) => Node {
  return activation(
    (x) => div(x, add(exp(neg(u(x))), 1)),
    (x) => {
      const gate = sigmoid(u(x));
      return add(gate, mul(mul(mul(gate, sub(1, gate)), x), uSlope(x)));
    },
  );
}

export const silu = gated(
  (x) => x,
  () => 1,
);

// (1 + tanh(z)) / 2 is sigmoid(2z), which is cheaper, and does not cancel for negative z.
const GELU_LINEAR = 2 * Math.sqrt(2 / Math.PI);
const GELU_CUBIC = 0.044715 * GELU_LINEAR;

export const geluTanh = gated(
  (x) => mul(x, add(mul(square(x), GELU_CUBIC), GELU_LINEAR)),
  (x) => add(mul(square(x), 3 * GELU_CUBIC), GELU_LINEAR),
);

const normalCdf = (x: Node): Node => add(mul(erf(mul(x, Math.SQRT1_2)), 0.5), 0.5);
const normalDensity = (x: Node): Node => mul(exp(mul(square(x), -0.5)), 1 / Math.sqrt(2 * Math.PI));

export const gelu = activation(
  (x) => mul(x, normalCdf(x)),
  (x) => add(normalCdf(x), mul(x, normalDensity(x))),
);
