import { checkFinite, refuseArgument } from "../base/checks.js";
import { GgmlError, Tensor } from "../index.js";

/** A number is a constant of the program. A tensor is data, so it can change at each run. */
export function checkLearningRate(owner: string, rate: Tensor | number): Tensor | number {
  if (!(rate instanceof Tensor)) return checkFinite([owner, "learningRate"], rate, 0);
  if (rate.size === 1) return rate;
  throw new GgmlError("SHAPE", `${owner}: learningRate must have one element, but is ${rate}`);
}

export function checkTensor(owner: string, name: string, value: unknown): Tensor {
  return value instanceof Tensor ? value : refuseArgument([owner, name], "a Tensor", value);
}
