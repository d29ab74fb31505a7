import { describeValue } from "../api/tree.js";
import { GgmlError, Tensor } from "../index.js";

/** A finite number from 0 up to, but not including, `limit`. */
export function checkSetting(owner: string, name: string, value: number, limit = Number.POSITIVE_INFINITY): number {
  if (typeof value === "number" && value >= 0 && value < limit) return value;
  const range = Number.isFinite(limit) ? `a number of at least 0 and below ${limit}` : "a finite number of at least 0";
  throw new GgmlError("ARGUMENT", `${owner}: ${name} must be ${range}, not ${describeValue(value)}`);
}

/** A number is a constant of the program. A tensor is data, so it can change at each run. */
export function checkLearningRate(owner: string, rate: Tensor | number): Tensor | number {
  if (!(rate instanceof Tensor)) return checkSetting(owner, "learningRate", rate);
  if (rate.size === 1) return rate;
  throw new GgmlError("SHAPE", `${owner}: learningRate must have one element, but is ${rate}`);
}
