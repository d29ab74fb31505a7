// Bounds on the linear recurrences, their gradient, and substitution. Each result is a sum of products of the operands,
// and rounding moves a product no further than scaling each of its factors a little would. So with every product made
// positive, the error is at most what the result gains when every operand grows by that much, and by its radius.
import { elementCount } from "../../../src/dtypes/layout.js";
import type { Node } from "../../../src/graph/node.js";
import { type RecurrenceAttrs, recurrenceGradientOp } from "../../../src/ops/linear-recurrence.js";
import { gradientShapes, INPUTS, named } from "../../../src/ops/linear-recurrence-reference.js";
import type { Triangle } from "../../../src/ops/triangular.js";
import { type Bounds, evaluate, forget, isExact, middles, peakOf, radii, settled, UNIT, unknown } from "./interval.js";

/** Added to every operand, to cover products that underflow. */
const FLOOR = 2 ** -30;
/** Below this, nothing overflows on the way to a result. */
const TAME = 1e18;

const unitOf = ({ dtype }: Node): number => (dtype === "f64" ? 2 ** -48 : UNIT);
const isTame = (values: Float64Array): boolean => values.every((x) => Math.abs(x) < TAME);

/** How far each element may move, if rounding counts as a relative change. */
function slackOf(bounds: Bounds, relative: number): Float64Array {
  const middle = middles(bounds);
  return radii(bounds).map((radius, i) => radius + relative * (Math.abs(middle[i]) + radius) + FLOOR);
}

/** `least` and `most` are operands that make every product positive, without their slack and with it. */
function around(
  node: Node,
  operands: readonly Bounds[],
  least: Float64Array[],
  most: Float64Array[],
  growth = 1,
): Bounds {
  const [values, small, large] = [operands.map(middles), least, most].map((each) => evaluate(node, each, "f64"));
  if (!isTame(large)) return unknown(node.size);
  const errors = large.map((size, i) => growth * Math.abs(size) - Math.abs(small[i]));
  return { low: values.map((x, i) => x - errors[i]), high: values.map((x, i) => x + errors[i]) };
}

export function recurrence(node: Node, operands: readonly Bounds[]): Bounds {
  const form = node.is(recurrenceGradientOp) ? node.attrs : (node.attrs as RecurrenceAttrs).form;
  const names = INPUTS[form];
  const [{ state, values }, { steps, rates }] = [named(form, node.inputs), named(form, operands)];
  const [tokens, [, , valueSize, keySize]] = [values.shape[1], state.shape];
  const isExponent = (i: number): boolean => names[i] === "steps" || names[i] === "rates";
  if (!operands.every(({ low, high }) => isTame(low) && isTame(high))) return unknown(node.size);

  let growth = 1;
  if (form === "selective") {
    const exponent = peakOf(steps.low) * peakOf(rates.low);
    if (!isExact(steps) || !isExact(rates) || exponent > Math.log(TAME)) return unknown(node.size);
    growth = Math.exp(tokens * (2 * exponent + 16) * unitOf(node));
  }
  const relative = (keySize + valueSize + tokens + 16) * unitOf(node);
  // The delta rule subtracts what it recalls, which these two signs turn into an addition.
  const signOf = (i: number): number => (form === "delta" && (names[i] === "beta" || names[i] === "values") ? -1 : 1);
  const sizes = (hasSlack: boolean): Float64Array[] =>
    operands.map((bounds, i) => {
      const slack = slackOf(bounds, relative);
      return middles(bounds).map((x, j) => (isExponent(i) ? x : signOf(i) * (Math.abs(x) + (hasSlack ? slack[j] : 0))));
    });
  const result = around(node, operands, sizes(false), sizes(true), growth);

  // The exponents keep their signs, so the terms of their own gradients, which come last, may cancel.
  const hasBothSigns = ({ low }: Bounds): boolean => low.some((x) => x < 0) && low.some((x) => x > 0);
  if (form === "selective" && node.is(recurrenceGradientOp) && [steps, rates].some(hasBothSigns)) {
    const [perStep, perRate] = gradientShapes(form, node.inputs).slice(-2).map(elementCount);
    for (let i = node.size - perStep - perRate; i < node.size; i++) forget(result, i);
  }
  return settled(result);
}

/** Every product is positive for the comparison matrix, whose diagonal is positive and whose other elements are not. */
export function substitution(node: Node<Triangle>, operands: readonly Bounds[]): Bounds {
  const size = node.shape[1];
  const [a, b] = operands.map(middles);
  const [aSlack, bSlack] = operands.map((bounds) => slackOf(bounds, (size + 4) * unitOf(node)));
  const comparison = (slack: number): Float64Array =>
    a.map((x, i) => {
      const isDiagonal = i % size === Math.floor(i / size) % size;
      return isDiagonal ? Math.max(0, Math.abs(x) - slack * aSlack[i]) : -(Math.abs(x) + slack * aSlack[i]);
    });
  const sides = (slack: number): Float64Array => b.map((x, i) => Math.abs(x) + slack * bSlack[i]);
  if (!isTame(a) || !isTame(b)) return unknown(node.size);
  return settled(around(node, operands, [comparison(0), sides(0)], [comparison(1), sides(1)]));
}
