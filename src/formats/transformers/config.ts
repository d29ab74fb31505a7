import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import { quote } from "../messages.js";

const isId = (value: unknown): value is number => Number.isSafeInteger(value) && (value as number) >= 0;
const isCount = (value: unknown): boolean => isId(value) && value > 0;

/** A model's settings, checked as they are read. A key that is null counts as absent, as it does in transformers. */
export class Config {
  /** @internal */
  readonly label: string;
  readonly #values: Record<string, unknown>;
  readonly #prefix: string;
  readonly #asked = new Set<string>();

  /** @internal The prefix goes before every key that is asked for. */
  constructor(label: string, values: unknown, prefix = "") {
    if (!isRecord(values)) throw new GgmlError("FORMAT", `${label} must be a JSON object, not ${show(values)}`);
    this.label = label;
    this.#values = values;
    this.#prefix = prefix;
  }

  has(key: string): boolean {
    return this.get(key) !== undefined;
  }

  count(key: string, fallback?: number): number {
    return this.read(key, fallback, "a whole number above 0", isCount);
  }

  counts(key: string, fallback?: readonly number[]): readonly number[] {
    const isValid = (list: unknown): boolean => Array.isArray(list) && list.length > 0 && list.every(isCount);
    return this.read(key, fallback, "a list of whole numbers above 0", isValid);
  }

  text(key: string, fallback?: string): string {
    return this.read(key, fallback, "a string", (value) => typeof value === "string");
  }

  number(key: string, fallback?: number): number {
    return this.read(key, fallback, "a number, 0 or more", (value) => Number.isFinite(value) && Number(value) >= 0);
  }

  flag(key: string, fallback: boolean): boolean {
    return this.read(key, fallback, "true or false", (value) => typeof value === "boolean");
  }

  /** One token id or several, as a list, which is empty if the key is absent. */
  tokens(key: string): number[] {
    return [this.read<number | number[]>(key, [], "token ids", (value) => [value].flat().every(isId))].flat();
  }

  /** A nested object, which is empty if the key is absent. */
  section(key: string): Config {
    return new Config(`${this.#quote(key)} in ${this.label}`, this.get(key) ?? {});
  }

  /** A setting of which only some values are implemented. Any other is refused. */
  choice<const T extends string | number | boolean>(key: string, supported: readonly T[], fallback?: T): T {
    const value = this.read(key, fallback, "", () => true);
    if (supported.includes(value)) return value;
    const fault = `${this.label} has ${show(value)} for ${this.#quote(key)}, which is not supported`;
    throw new GgmlError("UNSUPPORTED", `${fault}; the known values are ${supported.map(show).join(", ")}`);
  }

  /** For a rule that ties several settings together. */
  check(holds: boolean, rule: string): void {
    if (!holds) throw new GgmlError("FORMAT", `${this.label} is inconsistent: ${rule}`);
  }

  /** @internal */
  get(key: string): unknown {
    this.#asked.add(key);
    return this.peek(key);
  }

  /** @internal The value of a key that nothing has asked for, and that would so be ignored. */
  unread(key: string): unknown {
    return this.#asked.has(key) ? undefined : this.peek(key);
  }

  /** @internal */
  keys(): string[] {
    return Object.keys(this.#values);
  }

  /** @internal A key's value, for one who only records it: the key still counts as unread. */
  peek(key: string): unknown {
    return Object.hasOwn(this.#values, this.#prefix + key)
      ? (this.#values[this.#prefix + key] ?? undefined)
      : undefined;
  }

  #quote(key: string): string {
    return quote(this.#prefix + key);
  }

  /** @internal */
  protected read<T>(key: string, fallback: T | undefined, kind: string, isValid: (value: unknown) => boolean): T {
    const value = this.get(key) ?? fallback;
    if (value === undefined) throw new GgmlError("FORMAT", `${this.label} lacks ${this.#quote(key)}`);
    if (isValid(value)) return value as T;
    throw new GgmlError("FORMAT", `${this.#quote(key)} in ${this.label} must be ${kind}, not ${show(value)}`);
  }
}
