// Reads a model's config.json, or its GGUF metadata, with type checks and errors that name the key. What an architecture
// reads from config.json is logged, and the converter writes its metadata from that log.
import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import type { GgufType } from "../gguf/format.js";
import type { GgufEntry } from "../gguf/metadata.js";
import { quote } from "../messages.js";
import { isExtent } from "../tensors/lazy-tensor.js";

/**
 * A setting's key; or, where the formats differ, the one in config.json and the one in GGUF. Where config.json only
 * implies the value, a function takes the place of its key.
 */
export type Key<Value> = string | readonly [transformers: string | (() => Value), gguf: string];

/** The value of an absent setting, in both formats or in each. A format without one requires the setting. */
export type Fallback<Value> = Value | { readonly transformers?: Value; readonly gguf?: Value };

/** @internal What has been read from a config, and its sections. Keys of sections are joined with dots. */
export class ConfigLog {
  readonly read = new Set<string>();
  /** Settings that have one key in both formats, and whether each differs from its fallback. */
  readonly common = new Map<string, { readonly value: unknown; readonly isSignificant: boolean }>();
  readonly ggufKeys = new Map<string, { readonly value: unknown; readonly type?: GgufType }>();
  /** Why a GGUF file would compute another model. */
  readonly obstacles: string[] = [];
  /** What a GGUF file holds, but llama.cpp does not follow. */
  readonly warnings: string[] = [];
}

interface ConfigOptions {
  readonly isGguf?: boolean;
  /** Goes before every key: in GGUF, the architecture's name. */
  readonly prefix?: string;
  /** The section's keys from the top, each followed by a dot. */
  readonly path?: string;
  readonly log?: ConfigLog;
  /** False in the view that `transformers` gives. */
  readonly isCommon?: boolean;
}

const isCount = (value: unknown): boolean => isExtent(value) && value > 0;
const isAmount = (value: unknown): boolean => Number.isFinite(value) && Number(value) >= 0;
const isText = (value: unknown): boolean => typeof value === "string";
const isFlag = (value: unknown): boolean => typeof value === "boolean";
const listOf =
  (isItem: (item: unknown) => boolean): ((list: unknown) => boolean) =>
  (list) =>
    Array.isArray(list) && list.length > 0 && list.every(isItem);

/** A model's settings, validated as they are read. A null value counts as absent, as it does in transformers. */
export class Config {
  /** Whether these are a GGUF file's metadata, and not a config.json. */
  readonly isGguf: boolean;
  /** @internal */
  readonly label: string;
  /** @internal */
  readonly log: ConfigLog;
  readonly #values: Record<string, unknown>;
  readonly #options: Required<ConfigOptions>;

  /** @internal */
  constructor(label: string, values: unknown, options: ConfigOptions = {}) {
    this.#options = { isGguf: false, prefix: "", path: "", log: new ConfigLog(), isCommon: true, ...options };
    this.isGguf = this.#options.isGguf;
    this.label = label;
    this.log = this.#options.log;
    this.#values = objectIn(label, values);
  }

  /** The settings that only config.json has. `convert` does not write them, and in a GGUF file all are absent. */
  get transformers(): Config {
    if (this.isGguf) return new Config(this.label, {}, { isGguf: true });
    return new Config(this.label, this.#values, { ...this.#options, isCommon: false });
  }

  has(key: string | readonly [transformers: string, gguf: string]): boolean {
    const own = typeof key === "string" ? key : key[this.isGguf ? 1 : 0];
    const value = this.get(own);
    if (value === undefined) return this.isGguf && this.section(own).keys().length > 0;
    if (own === key && !isRecord(value)) this.#logCommon(own, value, undefined);
    return true;
  }

  /** Whether a key is there with the value null, which for a few settings differs from its default. */
  isNull(key: string): boolean {
    return this.#values[this.#options.prefix + key] === null;
  }

  count(key: Key<number>, fallback?: Fallback<number>): number {
    return this.read(key, fallback, "a whole number above 0", isCount, "u32");
  }

  /** Like `count`, but it may be 0. */
  integer(key: Key<number>, fallback?: Fallback<number>): number {
    return this.read(key, fallback, "a whole number", isExtent, "u32");
  }

  counts(key: Key<readonly number[]>, fallback?: Fallback<readonly number[]>): readonly number[] {
    return this.read(key, fallback, "a list of whole numbers above 0", listOf(isCount), "i32[]");
  }

  /** Like `counts`, but the list may hold 0, or be empty. */
  integers(key: Key<readonly number[]>, fallback?: Fallback<readonly number[]>): readonly number[] {
    const isValid = (list: unknown): boolean => Array.isArray(list) && list.every(isExtent);
    return this.read(key, fallback, "a list of whole numbers", isValid, "i32[]");
  }

  text(key: Key<string>, fallback?: Fallback<string>): string {
    return this.read(key, fallback, "a string", isText);
  }

  texts(key: Key<readonly string[]>, fallback?: Fallback<readonly string[]>): readonly string[] {
    return this.read(key, fallback, "a list of strings", listOf(isText));
  }

  number(key: Key<number>, fallback?: Fallback<number>): number {
    return this.read(key, fallback, "a number, 0 or more", isAmount, "f32");
  }

  numbers(key: Key<readonly number[]>, fallback?: Fallback<readonly number[]>): readonly number[] {
    return this.read(key, fallback, "a list of numbers, 0 or more", listOf(isAmount), "f32[]");
  }

  flag(key: Key<boolean>, fallback?: Fallback<boolean>): boolean {
    return this.read(key, fallback, "true or false", isFlag);
  }

  /** A whole number or a flag for each layer, which the files give as a list or as one value for all. */
  perLayer<T extends number | boolean>(
    key: Key<T | readonly T[]>,
    layers: number,
    fallback?: Fallback<T | readonly T[]>,
  ): readonly T[] {
    const isValid = (value: unknown): boolean =>
      [isExtent, isFlag].some((is) => is(value) || (listOf(is)(value) && (value as T[]).length >= layers));
    const value = this.read(key, fallback, `a whole number or a flag, or a list of ${layers}`, isValid);
    return Array.isArray(value) ? value.slice(0, layers) : new Array(layers).fill(value);
  }

  /** One token id or several, as a list, which is empty if the key is absent. */
  tokens(key: string): number[] {
    return [this.read<number | number[]>(key, [], "token ids", (value) => [value].flat().every(isExtent))].flat();
  }

  /** A nested object, which is empty if the key is absent. In GGUF, these are the keys that start with `key.`. */
  section(key: string): Config {
    const { prefix, path } = this.#options;
    const options = { ...this.#options, path: `${path}${key}.` };
    if (this.isGguf) return new Config(this.label, this.#values, { ...options, prefix: `${prefix}${key}.` });
    return new Config(`${this.#quote(key)} in ${this.label}`, this.get(key) ?? {}, options);
  }

  /** Reads a setting of which only some values are implemented, and throws `UNSUPPORTED` for any other. */
  choice<const T extends string | number | boolean>(
    key: Key<NoInfer<T>>,
    supported: readonly T[],
    fallback?: Fallback<NoInfer<T>>,
  ): T {
    const value = this.read<T>(key, fallback, "", () => true);
    if (supported.includes(value)) return value;
    const reason = `${this.label} has ${show(value)} for ${this.#quote(this.#nameOf(key))}, which is not supported`;
    const known = supported.length > 0 ? `; the known values are ${supported.map(show).join(", ")}` : "";
    throw new GgmlError("UNSUPPORTED", reason + known);
  }

  /**
   * Keys of GGUF that follow from other settings. `convert` writes them, and a GGUF file with another value is refused.
   * A whole number is written as u32 unless it comes from `ggufValue`.
   */
  inGguf(
    keys: Readonly<Record<string, string | number | boolean | readonly (string | number | boolean)[] | GgufEntry>>,
  ): void {
    for (const [key, given] of Object.entries(keys)) {
      const entry = isRecord(given) ? (given as unknown as GgufEntry) : { value: given };
      if (!this.isGguf) this.log.ggufKeys.set(key, entry);
      else if (!isSame(this.get(key) ?? entry.value, entry.value)) {
        const reason = `${this.label} has ${show(this.get(key))} for ${this.#quote(key)}, which is not supported`;
        throw new GgmlError("UNSUPPORTED", `${reason}; its other settings call for ${show(entry.value)}`);
      }
    }
  }

  /**
   * A setting for which GGUF has no key, since llama.cpp assumes its value. It gives `value` in a folder and `assumed` in
   * a GGUF file, and `convert` refuses a model in which they differ.
   * @param key The setting's name in config.json, for that error.
   */
  fixedInGguf<T>(key: string, value: T, assumed: T): T {
    if (this.isGguf) return assumed;
    if (!isSame(value, assumed)) {
      const reason = `${this.label} has ${show(value)} for ${this.#quote(key)}, which cannot be converted`;
      this.log.obstacles.push(`${reason}, as GGUF files of this architecture stand for ${show(assumed)}`);
    }
    return value;
  }

  /** Makes `convert` warn. The text follows "llama.cpp", as in `"applies gelu where the model has relu"`. */
  unlikeLlamaCpp(difference: string): void {
    const warning = `ggml-ts computes the model from this file, but llama.cpp ${difference}`;
    if (!this.log.warnings.includes(warning)) this.log.warnings.push(warning);
  }

  /** Throws `FORMAT` unless a rule that relates several settings holds. */
  check(holds: boolean, rule: string): void {
    if (!holds) throw new GgmlError("FORMAT", `${this.label} is inconsistent: ${rule}`);
  }

  /** @internal */
  get(key: string): unknown {
    this.log.read.add(this.#options.path + key);
    return this.peek(key);
  }

  /** @internal A key's value if nothing has read it, which means that it would be ignored. */
  unread(key: string): unknown {
    return this.log.read.has(this.#options.path + key) ? undefined : this.peek(key);
  }

  /** The keys that are there, null ones included. */
  keys(): string[] {
    const { prefix } = this.#options;
    return Object.keys(this.#values).flatMap((key) => (key.startsWith(prefix) ? key.slice(prefix.length) : []));
  }

  /** @internal A key's value, without marking the key as read. */
  peek(key: string): unknown {
    const whole = this.#options.prefix + key;
    return Object.hasOwn(this.#values, whole) ? (this.#values[whole] ?? undefined) : undefined;
  }

  /** @internal `type` is what `convert` writes the value as, where its own would not do. */
  read<T>(
    key: Key<T>,
    fallback: Fallback<T> | undefined,
    kind: string,
    isValid: (value: unknown) => boolean,
    type?: GgufType,
  ): T {
    const name = this.#nameOf(key);
    const own = isRecord(fallback) ? fallback[this.isGguf ? "gguf" : "transformers"] : fallback;
    const value = (!this.isGguf && typeof key[0] === "function" ? key[0]() : this.get(name)) ?? own;
    if (value === undefined) throw new GgmlError("FORMAT", `${this.label} lacks ${this.#quote(name)}`);
    if (!isValid(value)) {
      throw new GgmlError("FORMAT", `${this.#quote(name)} in ${this.label} must be ${kind}, not ${show(value)}`);
    }
    if (typeof key === "string") this.#logCommon(key, value, own);
    else if (!this.isGguf) this.log.ggufKeys.set(key[1], { value, type });
    return value as T;
  }

  #logCommon(key: string, value: unknown, fallback: unknown): void {
    if (this.isGguf || !this.#options.isCommon || this.peek(key) === undefined) return;
    this.log.common.set(this.#options.path + key, { value, isSignificant: !isSame(value, fallback) });
  }

  #nameOf(key: Key<unknown>): string {
    if (typeof key === "string") return key;
    return this.isGguf || typeof key[0] === "function" ? key[1] : key[0];
  }

  #quote(key: string): string {
    return quote(this.#options.prefix + key);
  }
}

/** Numbers count as the same if they are in f32, which is all that GGUF keeps of them. */
function isSame(a: unknown, b: unknown): boolean {
  if (Array.isArray(a) && Array.isArray(b)) return a.length === b.length && a.every((item, i) => isSame(item, b[i]));
  if (typeof a !== "number" || typeof b !== "number" || [a, b].every(Number.isInteger)) return a === b;
  return Math.fround(a) === Math.fround(b);
}

export function objectIn(label: string, value: unknown): Record<string, unknown> {
  if (isRecord(value)) return value;
  throw new GgmlError("FORMAT", `${label} must be a JSON object, not ${show(value)}`);
}
