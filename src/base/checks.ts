// Argument checks for every layer. Each throws an ARGUMENT error that gives the owner, the rule and the actual value:
// "linear: inputs must be a whole number of at least 1, not 0". Each returns the value that it checked.
import { refuse } from "./errors.js";
import { describeValue, isPlainObject, show } from "./values.js";

/** An argument's name, alone or after the function that takes it. The owner defaults to the op being built, if any. */
type ArgumentName = string | readonly [owner: string, name: string];

export function refuseArgument(argument: ArgumentName, expected: string, value: unknown): never {
  const [owner, name] = typeof argument === "string" ? [undefined, argument] : argument;
  refuse("ARGUMENT", `${name} must be ${expected}, not ${show(value)}`, owner);
}

/** Accepts infinities, but not NaN. */
export function checkNumber(name: ArgumentName, value: number): number {
  return typeof value === "number" && !Number.isNaN(value) ? value : refuseArgument(name, "a number", value);
}

/** Both bounds are inclusive. */
export function checkFinite(name: ArgumentName, value: number, min = -Infinity, max = Infinity): number {
  if (Number.isFinite(value) && value >= min && value <= max) return value;
  refuseArgument(name, `a finite number${describeRange(min, max)}`, value);
}

/** A number in [0, 1). */
export function checkFraction(name: ArgumentName, value: number): number {
  if (typeof value === "number" && value >= 0 && value < 1) return value;
  refuseArgument(name, "a number of at least 0 and below 1", value);
}

/** Both bounds are inclusive. */
export function checkInteger(name: ArgumentName, value: number, min = -Infinity, max = Infinity): number {
  if (Number.isSafeInteger(value) && value >= min && value <= max) return value;
  refuseArgument(name, `a whole number${describeRange(min, max)}`, value);
}

function describeRange(min: number, max: number): string {
  if (Number.isFinite(max)) return ` from ${min} to ${max}`;
  return Number.isFinite(min) ? ` of at least ${min}` : "";
}

export function checkChoice<T extends string>(name: ArgumentName, value: T, choices: readonly T[]): T {
  return choices.includes(value) ? value : refuseArgument(name, `one of ${choices.join(", ")}`, value);
}

/** Refuses a string such as "false", which would count as true. */
export function checkFlag(name: ArgumentName, value: unknown): boolean {
  return typeof value === "boolean" ? value : refuseArgument(name, "true or false", value);
}

/** Callbacks are optional, so undefined passes. */
export function checkCallback<T>(name: ArgumentName, value: T): T {
  return value === undefined || typeof value === "function" ? value : refuseArgument(name, "a function", value);
}

/** JavaScript would silently drop an argument that ported code relies on. Null passes, as Python's unset `None`. */
export function checkNoSurplus(surplus: readonly unknown[], advice: string, owner?: string): void {
  const first = surplus.find((argument) => argument !== undefined && argument !== null);
  if (first !== undefined) refuse("ARGUMENT", `was given an argument too many, ${show(first)}; ${advice}`, owner);
}

/** Options after `checkOptions`: none is null. */
export type Checked<T> = { [Name in keyof T]: Exclude<T[Name], null> };

/**
 * Refuses a misspelt option, which would otherwise silently do nothing. Null means unset, as it does in JSON, and the
 * result leaves such options out. So read the options from the result.
 */
export function checkOptions<T extends object>(
  options: T,
  known: readonly (keyof T & string)[],
  owner?: string,
): Checked<T> {
  if (typeof options !== "object" || options === null || !isPlainObject(options)) {
    refuse("ARGUMENT", `options go in an object, { ${known.join(", ")} }, not ${describeValue(options)}`, owner);
  }
  const entries = Object.entries(options);
  for (const [name, value] of entries) {
    if (!(known as readonly string[]).includes(name)) {
      refuse("ARGUMENT", `there is no option "${name}"; the options are ${known.join(", ")}`, owner);
    }
    if (value !== undefined && value !== null) COMMON_OPTIONS[name]?.(owner ? [owner, name] : name, value);
  }
  const set = entries.filter(([, value]) => value !== null);
  return (set.length === entries.length ? options : Object.fromEntries(set)) as Checked<T>;
}

/** Options that have the same type wherever they appear. */
const COMMON_OPTIONS: Readonly<Record<string, (name: ArgumentName, value: unknown) => unknown>> = {
  signal: (name, value) =>
    value instanceof AbortSignal || refuseArgument(name, "an AbortSignal, such as controller.signal", value),
  names: (name, value) =>
    (Array.isArray(value) && value.every((item) => typeof item === "string")) ||
    refuseArgument(name, "an array of strings", value),
  onProgress: checkCallback,
  onWarning: checkCallback,
  addGenerationPrompt: checkFlag,
  addSpecial: checkFlag,
  alignCorners: checkFlag,
  antialias: checkFlag,
  causal: checkFlag,
  ceilMode: checkFlag,
  countIncludePad: checkFlag,
  descending: checkFlag,
  fusion: checkFlag,
  interleaved: checkFlag,
  keepDims: checkFlag,
  largest: checkFlag,
  memoryReuse: checkFlag,
  nanCheck: checkFlag,
  normalize: checkFlag,
  parseSpecial: checkFlag,
  transposed: checkFlag,
  truncate: checkFlag,
};
