import { refuse } from "../graph/origin.js";
import { describeValue } from "./tree.js";

/** Refuses a misspelt option, which would otherwise silently do nothing. */
export function checkOptions<T extends object>(options: T, ...known: readonly (keyof T & string)[]): T {
  const prototype = typeof options === "object" && options !== null ? Object.getPrototypeOf(options) : undefined;
  if (prototype === undefined || (prototype !== null && Object.getPrototypeOf(prototype) !== null)) {
    refuse("ARGUMENT", `options go in an object, { ${known.join(", ")} }, not ${describeValue(options)}`);
  }
  for (const name in options) {
    if (!known.includes(name)) refuse("ARGUMENT", `there is no option "${name}"; the options are ${known.join(", ")}`);
  }
  return options;
}
