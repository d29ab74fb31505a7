import { GgmlError } from "../../base/errors.js";
import { isRecord } from "../../formats/io/text.js";
import { describe } from "../../formats/messages.js";
import { isExtent } from "../../formats/tensors/lazy-tensor.js";

/** An object from one of a model's JSON files, checked as it is read. Null counts as absent, as in transformers. */
export class Settings {
  readonly label: string;
  readonly #values: Record<string, unknown>;

  constructor(label: string, values: unknown) {
    if (!isRecord(values)) throw new GgmlError("FORMAT", `${label} must be a JSON object, not ${describe(values)}`);
    this.label = label;
    this.#values = values;
  }

  keys(): string[] {
    return Object.keys(this.#values);
  }

  get(key: string): unknown {
    return Object.hasOwn(this.#values, key) ? (this.#values[key] ?? undefined) : undefined;
  }

  has(key: string): boolean {
    return this.get(key) !== undefined;
  }

  id(key: string): number {
    return this.#read<number>(key, undefined, "a whole number", isExtent);
  }

  count(key: string, fallback?: number): number {
    const isCount = (value: unknown): boolean => isExtent(value) && value > 0 && value < 2 ** 32;
    return this.#read(key, fallback, "a whole number above 0 and below 2^32", isCount);
  }

  number(key: string, fallback?: number): number {
    return this.#read(key, fallback, "a number above 0", (value) => Number.isFinite(value) && Number(value) > 0);
  }

  flag(key: string, fallback: boolean): boolean {
    return this.#read(key, fallback, "true or false", (value) => typeof value === "boolean");
  }

  text(key: string, fallback?: string): string {
    return this.#read(key, fallback, "a string", (value) => typeof value === "string");
  }

  /** A nested object, which is empty if the key is absent. */
  section(key: string): Settings {
    return new Settings(`${describe(key)} in ${this.label}`, this.get(key) ?? {});
  }

  list(key: string): unknown[] {
    return this.#read<unknown[]>(key, [], "a list", Array.isArray);
  }

  sections(key: string): Settings[] {
    return this.list(key).map((item) => new Settings(`an item of "${key}" in ${this.label}`, item));
  }

  /** A setting of which GGUF can express only some values. The first of them is the default. */
  choice<const T>(key: string, supported: readonly T[]): T {
    const value = (this.get(key) ?? supported[0]) as T;
    if (supported.includes(value)) return value;
    const fault = `${this.label} has ${describe(value)} for "${key}", which cannot be converted`;
    const known = supported.length > 0 ? `; the known values are ${supported.map(describe).join(", ")}` : "";
    throw new GgmlError("UNSUPPORTED", fault + known);
  }

  /** For a rule that ties several settings together. */
  check(holds: boolean, rule: string): void {
    if (!holds) throw new GgmlError("FORMAT", `${this.label} is inconsistent: ${rule}`);
  }

  #read<T>(key: string, fallback: T | undefined, kind: string, isValid: (value: unknown) => boolean): T {
    const value = this.get(key) ?? fallback;
    if (value === undefined) throw new GgmlError("FORMAT", `${this.label} lacks ${describe(key)}`);
    if (isValid(value)) return value as T;
    throw new GgmlError("FORMAT", `${describe(key)} in ${this.label} must be ${kind}, not ${describe(value)}`);
  }
}
