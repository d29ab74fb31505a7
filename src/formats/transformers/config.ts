// Reads a model's config.json, or its GGUF metadata, with type checks and errors that name the key. RoPE's scaling is
// read here too, since the loader and the converter must agree on it.
import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import { quote } from "../messages.js";
import { isExtent } from "../tensors/lazy-tensor.js";

/** `settings` is the part of the config that describes the scaling. */
type RopeScaling = { readonly base: number } & (
  | { readonly type: "none" }
  | { readonly type: "linear"; readonly factor: number }
  | { readonly type: "yarn"; readonly factor: number; readonly originalLength: number; readonly settings: Config }
  | { readonly type: "llama3"; readonly frequencyFactors: readonly number[] }
);

const isCount = (value: unknown): boolean => isExtent(value) && value > 0;

const ROPE_TYPES = ["default", "dynamic", "linear", "yarn"] as const;
/** Far above any real model's. It bounds what a config can make us allocate before the weights have been checked. */
const MAX_HEAD_SIZE = 2 ** 16;

/** A model's settings, validated as they are read. A null value counts as absent, as it does in transformers. */
export class Config {
  /** @internal */
  readonly label: string;
  readonly #values: Record<string, unknown>;
  readonly #prefix: string;
  readonly #readKeys = new Set<string>();

  /** @internal `prefix` is prepended to every key. */
  constructor(label: string, values: unknown, prefix = "") {
    this.label = label;
    this.#values = objectIn(label, values);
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
    return [this.read<number | number[]>(key, [], "token ids", (value) => [value].flat().every(isExtent))].flat();
  }

  /** A nested object, which is empty if the key is absent. */
  section(key: string): Config {
    return new Config(`${this.#quote(key)} in ${this.label}`, this.get(key) ?? {});
  }

  /** Reads a setting of which only some values are implemented, and throws `UNSUPPORTED` for any other. */
  choice<const T extends string | number | boolean>(key: string, supported: readonly T[], fallback?: T): T {
    const value = this.read(key, fallback, "", () => true);
    if (supported.includes(value)) return value;
    const reason = `${this.label} has ${show(value)} for ${this.#quote(key)}, which is not supported`;
    throw new GgmlError("UNSUPPORTED", `${reason}; the known values are ${supported.map(show).join(", ")}`);
  }

  /** Throws `FORMAT` unless a rule that relates several settings holds. */
  check(holds: boolean, rule: string): void {
    if (!holds) throw new GgmlError("FORMAT", `${this.label} is inconsistent: ${rule}`);
  }

  /** @internal */
  get(key: string): unknown {
    this.#readKeys.add(key);
    return this.peek(key);
  }

  /** @internal A key's value if nothing has read it, which means that it would be ignored. */
  unread(key: string): unknown {
    return this.#readKeys.has(key) ? undefined : this.peek(key);
  }

  /** @internal */
  keys(): string[] {
    return Object.keys(this.#values);
  }

  /** @internal A key's value, without marking the key as read. */
  peek(key: string): unknown {
    return Object.hasOwn(this.#values, this.#prefix + key)
      ? (this.#values[this.#prefix + key] ?? undefined)
      : undefined;
  }

  #quote(key: string): string {
    return quote(this.#prefix + key);
  }

  /** @internal */
  read<T>(key: string, fallback: T | undefined, kind: string, isValid: (value: unknown) => boolean): T {
    const value = this.get(key) ?? fallback;
    if (value === undefined) throw new GgmlError("FORMAT", `${this.label} lacks ${this.#quote(key)}`);
    if (isValid(value)) return value as T;
    throw new GgmlError("FORMAT", `${this.#quote(key)} in ${this.label} must be ${kind}, not ${show(value)}`);
  }
}

export function objectIn(label: string, value: unknown): Record<string, unknown> {
  if (isRecord(value)) return value;
  throw new GgmlError("FORMAT", `${label} must be a JSON object, not ${show(value)}`);
}

/** RoPE's base and scaling, from a config.json. */
export function readRopeScaling(
  config: Config,
  headSize: number,
  contextLength: number,
  allowsLlama3 = true,
): RopeScaling {
  // transformers 5 gathered rope_theta and rope_scaling into rope_parameters.
  const settings = config.section(
    config.section("rope_scaling").keys().length > 0 ? "rope_scaling" : "rope_parameters",
  );
  const nested = settings.keys().find((key) => isRecord(settings.get(key)));
  if (nested !== undefined) {
    const reason = `${settings.label} has settings for ${show(nested)}`;
    throw new GgmlError("UNSUPPORTED", `${reason}, but RoPE that varies by the type of layer is not supported`);
  }
  const base = settings.number("rope_theta", config.number("rope_theta", 10_000));
  const types = allowsLlama3 ? ([...ROPE_TYPES, "llama3"] as const) : ROPE_TYPES;
  const type = settings.choice(settings.has("rope_type") ? "rope_type" : "type", types, "default");
  for (const section of [config, settings]) section.choice("partial_rotary_factor", [1], 1);
  config.check(headSize <= MAX_HEAD_SIZE, `the head size is ${headSize}, and the limit is ${MAX_HEAD_SIZE}`);
  // Dynamic NTK scaling has no effect within the context length.
  if (type === "default" || type === "dynamic") return { base, type: "none" };

  const factor = settings.number("factor");
  settings.check(factor > 0, "the factor must be above 0");
  if (type === "linear") return { base, type, factor };
  // In transformers, the top-level key takes precedence.
  const key = "original_max_position_embeddings";
  const originalLength = config.count(key, settings.count(key, contextLength));
  settings.check(type !== "yarn" || factor >= 1, "YaRN's factor must be 1 or more");
  if (type === "yarn") return { base, type, factor, originalLength, settings };

  // Llama 3 divides low frequencies by `factor`, keeps high ones, and interpolates between them by the number of
  // rotations that each made over the original context.
  const [low, high] = [settings.number("low_freq_factor"), settings.number("high_freq_factor")];
  const frequencyFactors = Array.from({ length: headSize / 2 }, (_, pair) => {
    const rotations = (originalLength * base ** ((-2 * pair) / headSize)) / (2 * Math.PI);
    const blend = rotations <= low ? 0 : Math.min(1, (rotations - low) / (high - low));
    return 1 / (blend + (1 - blend) / factor);
  });
  return { base, type, frequencyFactors };
}
