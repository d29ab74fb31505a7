// Activation functions, as compositions. Most have a closed-form derivative, so the backward pass saves only the input.
import type { Node } from "../graph/node.js";
import { withUpcast } from "./cast.js";
import {
  abs,
  add,
  clamp,
  div,
  erf,
  exp,
  expm1,
  gt,
  le,
  log1p,
  logistic,
  lt,
  mul,
  neg,
  sigmoidDivisor,
  square,
  sub,
  where,
} from "./elementwise.js";
import { withGradient } from "./views.js";

/** Wraps a composition in a custom VJP, so that the backward pass saves `x` or `y` and no intermediate value. */
function activation(value: (x: Node) => Node, derivative: (x: Node, y: Node) => Node): (x: Node) => Node {
  return (input) => withUpcast(input, (x) => withGradient(value(x), [x], (g, y) => [mul(g, derivative(x, y))]));
}

export const relu = (x: Node): Node => where(le(x, 0), 0, x);

export function leakyRelu(input: Node, negativeSlope: number): Node {
  return withUpcast(input, (x) => where(gt(x, 0), x, mul(x, negativeSlope)));
}

export function elu(input: Node, alpha = 1): Node {
  return activation(
    (x) => where(gt(x, 0), x, mul(expm1(x), alpha)),
    // Without the clamp, the branch not taken would overflow and make the second derivative NaN.
    (x) => where(gt(x, 0), 1, mul(exp(clamp(x, undefined, 0)), alpha)),
  )(input);
}

/** Quadratic above zero, and an integral of ELU below it. */
export function xielu(input: Node, negative: number, positive: number, linear: number, eps: number): Node {
  return withUpcast(input, (x) => {
    const below = mul(sub(expm1(clamp(x, undefined, eps)), x), negative);
    return add(where(gt(x, 0), mul(square(x), positive), below), mul(x, linear));
  });
}

const ramp = (x: Node): Node => clamp(div(add(x, 3), 6), 0, 1);

export const hardsigmoid = activation(ramp, (x) => where(lt(abs(x), 3), 1 / 6, 0));

export const hardswish = activation(
  (x) => mul(x, ramp(x)),
  (x) => where(le(x, -3), 0, where(lt(x, 3), add(mul(x, 1 / 3), 0.5), 1)),
);

export const sigmoid = (input: Node): Node => withUpcast(input, logistic);

export const softplus = activation((x) => add(relu(x), log1p(exp(neg(abs(x))))), sigmoid);

/** The derivative of `x * sigmoid(u)`, given `u` and its derivative. */
function gatedDerivative(x: Node, u: Node, uDerivative: Node | number): Node {
  const gate = sigmoid(u);
  return add(gate, mul(mul(mul(gate, sub(1, gate)), x), uDerivative));
}

/** x * sigmoid(u(x)), given u and its derivative. */
function gated(u: (x: Node) => Node, uDerivative: (x: Node) => Node | number): (x: Node) => Node {
  return activation(
    (x) => div(x, sigmoidDivisor(u(x))),
    (x) => gatedDerivative(x, u(x), uDerivative(x)),
  );
}

export const silu = gated(
  (x) => x,
  () => 1,
);

export const siluDerivative = (x: Node): Node => gatedDerivative(x, x, 1);

/** x * sigmoid(beta * x) */
export function swish(input: Node, beta: number): Node {
  return gated(
    (x) => mul(x, beta),
    () => beta,
  )(input);
}

export const geluQuick = (x: Node): Node => swish(x, 1.702);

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
