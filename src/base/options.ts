// A misspelt option would silently do nothing, and a flag such as "false" would count as true.
import { GgmlError } from "./errors.js";
import { describeValue, isPlainObject } from "./values.js";

interface Kind {
  readonly wanted: string;
  accepts(value: unknown): boolean;
}

const FLAG: Kind = { wanted: "true or false", accepts: (value) => typeof value === "boolean" };
const CALLBACK: Kind = { wanted: "a function", accepts: (value) => typeof value === "function" };

/** What an option must be, wherever it appears under this name. */
const KINDS: Readonly<Record<string, Kind>> = {
  signal: { wanted: "an AbortSignal, such as controller.signal", accepts: (value) => value instanceof AbortSignal },
  names: {
    wanted: "an array of strings",
    accepts: (value) => Array.isArray(value) && value.every((name) => typeof name === "string"),
  },
  onProgress: CALLBACK,
  onWarning: CALLBACK,
  addGenerationPrompt: FLAG,
  addSpecial: FLAG,
  causal: FLAG,
  descending: FLAG,
  fusion: FLAG,
  interleaved: FLAG,
  keepDims: FLAG,
  largest: FLAG,
  memoryReuse: FLAG,
  nanCheck: FLAG,
  normalize: FLAG,
  parseSpecial: FLAG,
  transposed: FLAG,
  truncate: FLAG,
};

/** Why these options cannot be taken, if they cannot. */
export function optionFault(options: unknown, known: readonly string[]): string | undefined {
  if (typeof options !== "object" || options === null || !isPlainObject(options)) {
    return `options go in an object, { ${known.join(", ")} }, not ${describeValue(options)}`;
  }
  for (const [name, value] of Object.entries(options)) {
    if (!known.includes(name)) return `there is no option "${name}"; the options are ${known.join(", ")}`;
    if (value !== undefined && value !== null && KINDS[name]?.accepts(value) === false) {
      return `${name} must be ${KINDS[name].wanted}, not ${describeValue(value)}`;
    }
  }
  return undefined;
}

/** Options once they are checked: none is null. */
export type Checked<T> = { [Name in keyof T]: Exclude<T[Name], null> };

/** Null means unset, since it is how JSON says so. */
export function withoutNulls<T extends object>(options: T): Checked<T> {
  if (!Object.values(options).includes(null)) return options as Checked<T>;
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value !== null)) as Checked<T>;
}

/** Read the options from the result, since those that were given may hold nulls. */
export function checkOptions<T extends object>(options: T, known: readonly (keyof T & string)[]): Checked<T> {
  const fault = optionFault(options, known);
  if (fault === undefined) return withoutNulls(options);
  throw new GgmlError("ARGUMENT", fault);
}
