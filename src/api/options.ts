import { asOp, refuse } from "../graph/origin.js";
import { describeValue } from "./tree.js";

/** What an option must be, wherever it appears under this name. */
const KINDS: Readonly<Record<string, { readonly wanted: string; accepts(value: unknown): boolean }>> = {
  signal: { wanted: "an AbortSignal, such as controller.signal", accepts: (value) => value instanceof AbortSignal },
  onProgress: { wanted: "a function", accepts: (value) => typeof value === "function" },
  names: {
    wanted: "an array of strings",
    accepts: (value) => Array.isArray(value) && value.every((name) => typeof name === "string"),
  },
};

/** Refuses a misspelt option, which would otherwise silently do nothing. */
export function checkOptions<T extends object>(options: T, ...known: readonly (keyof T & string)[]): T {
  const prototype = typeof options === "object" && options !== null ? Object.getPrototypeOf(options) : undefined;
  if (prototype === undefined || (prototype !== null && Object.getPrototypeOf(prototype) !== null)) {
    refuse("ARGUMENT", `options go in an object, { ${known.join(", ")} }, not ${describeValue(options)}`);
  }
  for (const name in options) {
    if (!known.includes(name)) refuse("ARGUMENT", `there is no option "${name}"; the options are ${known.join(", ")}`);
    const value = options[name];
    if (value !== undefined && KINDS[name]?.accepts(value) === false) {
      refuse("ARGUMENT", `${name} must be ${KINDS[name].wanted}, not ${describeValue(value)}`);
    }
  }
  return options;
}

/** `checkOptions` for a function that is not an op: its errors name `owner`. */
export function checkOptionsOf<T extends object>(
  owner: string,
  options: T,
  ...known: readonly (keyof T & string)[]
): T {
  return asOp(owner, () => checkOptions(options, ...known));
}

export function checkFlag(name: string, value: unknown): boolean {
  return typeof value === "boolean"
    ? value
    : refuse("ARGUMENT", `${name} must be true or false, not ${describeValue(value)}`);
}
