import { type Checked, optionFault, withoutNulls } from "../base/options.js";
import { asOp, refuse } from "../graph/origin.js";
import { describeValue } from "./tree.js";

/** Refuses a misspelt option, which would otherwise silently do nothing. The result leaves out those that are null. */
export function checkOptions<T extends object>(options: T, ...known: readonly (keyof T & string)[]): Checked<T> {
  const fault = optionFault(options, known);
  return fault === undefined ? withoutNulls(options) : refuse("ARGUMENT", fault);
}

/** `checkOptions` for a function that is not an op: its errors name `owner`. */
export function checkOptionsOf<T extends object>(
  owner: string,
  options: T,
  ...known: readonly (keyof T & string)[]
): Checked<T> {
  return asOp(owner, () => checkOptions(options, ...known));
}

/** Refuses the further arguments that an op takes in PyTorch, where ignoring them would give another result. */
export function checkNoMore(more: readonly unknown[], advice: string): void {
  const surplus = more.find((argument) => argument !== undefined);
  if (surplus !== undefined) refuse("ARGUMENT", `was given an argument too many, ${describeValue(surplus)}; ${advice}`);
}

export function checkFlag(name: string, value: unknown): boolean {
  return typeof value === "boolean"
    ? value
    : refuse("ARGUMENT", `${name} must be true or false, not ${describeValue(value)}`);
}
