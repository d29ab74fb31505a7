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

export function checkCount(owner: string, name: string, value: number, least: number): number {
  if (Number.isSafeInteger(value) && value >= least) return value;
  const rule = `a whole number of at least ${least}`;
  throw new GgmlError("ARGUMENT", `${owner}: ${name} must be ${rule}, not ${describeValue(value)}`);
}

export function checkChoice<T>(owner: string, name: string, value: T, choices: readonly T[]): T {
  if (choices.includes(value)) return value;
  const wanted = choices.map((choice) => JSON.stringify(choice)).join(" or ");
  const given = typeof value === "string" ? `"${value}"` : describeValue(value);
  throw new GgmlError("ARGUMENT", `${owner}: ${name} must be ${wanted}, not ${given}`);
}

/** Each must be a function, or undefined. */
export function checkCallbacks(owner: string, callbacks: Record<string, unknown>): void {
  for (const [name, value] of Object.entries(callbacks)) {
    if (value === undefined || typeof value === "function") continue;
    throw new GgmlError("ARGUMENT", `${owner}: ${name} must be a function, not ${describeValue(value)}`);
  }
}

export function checkTensor(owner: string, name: string, value: unknown): Tensor {
  if (value instanceof Tensor) return value;
  throw new GgmlError("ARGUMENT", `${owner}: ${name} must be a Tensor, not ${describeValue(value)}`);
}
