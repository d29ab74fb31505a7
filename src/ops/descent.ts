// Optimiser steps whose settings are all data, so that one graph serves every step.
import type { Node } from "../graph/node.js";
import { add, div, mul, square, sub } from "./arithmetic.js";
import { sqrt } from "./math.js";

/** A step against `direction`, with decoupled weight decay. */
export function descend(parameter: Node, direction: Node, rate: Node, decay: Node): Node {
  return sub(mul(parameter, sub(1, mul(rate, decay))), mul(rate, direction));
}

export interface Moment {
  readonly value: Node;
  readonly beta: Node;
  /** What undoes the moment's bias towards zero. */
  readonly correction: Node;
}

/** Adam's new moments, and the direction that they give. */
export function adam(
  gradient: Node,
  first: Moment,
  second: Moment,
  eps: Node,
): Record<"mean" | "meanSquare" | "direction", Node> {
  const blend = ({ value, beta }: Moment, latest: Node): Node => add(mul(value, beta), mul(latest, sub(1, beta)));
  const [mean, meanSquare] = [blend(first, gradient), blend(second, square(gradient))];
  const direction = div(mul(mean, first.correction), add(sqrt(mul(meanSquare, second.correction)), eps));
  return { mean, meanSquare, direction };
}
