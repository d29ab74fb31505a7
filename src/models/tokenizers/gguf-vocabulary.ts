// The `tokenizer.ggml.*` keys of a GGUF file, checked as they are read.

import { show } from "../../base/values.js";
import type { GgufValue } from "../../gguf.js";
import { GgmlError } from "../../index.js";

/** In the order of their numbers in `token_type`. */
const KINDS = ["undefined", "normal", "unknown", "control", "user-defined", "unused", "byte"] as const;
export type TokenKind = (typeof KINDS)[number];

/** How one kind of vocabulary splits text that has no special tokens, and spells its ordinary tokens. */
export interface Scheme {
  readonly opening: readonly number[];
  readonly closing: readonly number[];
  readonly isBpe?: boolean;
  normalize?(text: string): string;
  /** Cuts a text into parts that no token reaches across. */
  words(text: string, startsText: boolean): Iterable<string>;
  encodeWord(word: string): number[];
  bytes(spelling: string, startsText: boolean): Uint8Array;
}

export function damaged(key: string, fault: string): GgmlError {
  const message = `the vocabulary is damaged: tokenizer.ggml.${key} ${fault}; download or convert the model again`;
  return new GgmlError("FORMAT", message);
}

const isString = (value: GgufValue): value is string => typeof value === "string";
const isFlag = (value: GgufValue): value is boolean => typeof value === "boolean";
const isScore = (value: GgufValue): value is number => typeof value === "number" && !Number.isNaN(value);
const isKind = (value: GgufValue): value is number => typeof value === "number" && value in KINDS;

export class TokenTable {
  readonly spellings: readonly string[];
  readonly ids = new Map<string, number>();
  readonly #kinds: readonly number[] | undefined;
  readonly #metadata: ReadonlyMap<string, GgufValue>;

  constructor(metadata: ReadonlyMap<string, GgufValue>) {
    this.#metadata = metadata;
    this.spellings = this.strings("tokens");
    if (this.spellings.length === 0) throw damaged("tokens", "is empty");
    for (let token = 0; token < this.spellings.length; token++) this.ids.set(this.spellings[token], token);
    this.#kinds = this.#perToken("token_type", `a type from 0 to ${KINDS.length - 1}`, isKind);
  }

  kind(token: number): TokenKind {
    return this.#kinds ? KINDS[this.#kinds[token]] : "normal";
  }

  scores(): readonly number[] | undefined {
    return this.#perToken("scores", "a number", isScore);
  }

  strings(key: string): readonly string[] {
    const list = this.#list(key, "a string", isString);
    if (list === undefined) throw damaged(key, "is missing");
    return list;
  }

  text(key: string): string | undefined {
    return this.#read(key, "a string", isString);
  }

  has(key: string): boolean {
    return this.#metadata.has(`tokenizer.ggml.${key}`);
  }

  bytes(key: string): Uint8Array {
    return Uint8Array.from(this.#list(key, "a byte", isScore) ?? []);
  }

  prependScheme(): string | undefined {
    const isScheme = (value: GgufValue): value is string => ["always", "first", "never"].includes(value as string);
    return this.#read("metaspace.prepend_scheme", "always, first or never", isScheme);
  }

  /** The tokens that the file names for a role. As in llama.cpp, an id outside the vocabulary names none. */
  declared(name: string): number[] {
    const ids = [`${name}_token_id`, `${name}_token_ids`].flatMap((key) => this.#metadata.get(`tokenizer.ggml.${key}`));
    return ids.map((id) => Number(id)).filter((id) => id in this.spellings);
  }

  flag(key: string, fallback: boolean): boolean {
    return this.#read(key, "true or false", isFlag) ?? fallback;
  }

  /** The token that has a role, such as "bos". A file that names none may still have one with the usual spelling. */
  role(name: string, usualSpelling: string): number | undefined {
    const isId = (value: GgufValue): value is number => typeof value === "number" && value in this.spellings;
    return this.#read(`${name}_token_id`, `an id below ${this.spellings.length}`, isId) ?? this.ids.get(usualSpelling);
  }

  requiredRole(name: string, usualSpelling: string): number {
    const token = this.role(name, usualSpelling);
    if (token === undefined) throw damaged(`${name}_token_id`, "is missing");
    return token;
  }

  /** The start or end token, if every text gets it. */
  added(name: "bos" | "eos", usualSpelling: string, byDefault: boolean): number[] {
    return this.flag(`add_${name}_token`, byDefault) ? [this.requiredRole(name, usualSpelling)] : [];
  }

  #read<T extends GgufValue>(key: string, what: string, isValid: (value: GgufValue) => value is T): T | undefined {
    const value = this.#metadata.get(`tokenizer.ggml.${key}`);
    if (value === undefined || isValid(value)) return value;
    throw damaged(key, `must be ${what}, not ${describe(value)}`);
  }

  #list<T extends GgufValue>(key: string, what: string, isValid: (item: GgufValue) => item is T): T[] | undefined {
    const list = this.#read(key, "an array", (value): value is GgufValue[] => Array.isArray(value));
    if (list === undefined || list.every(isValid)) return list;
    const index = list.findIndex((item) => !isValid(item));
    throw damaged(`${key}[${index}]`, `must be ${what}, not ${describe(list[index])}`);
  }

  #perToken(key: string, what: string, isValid: (item: GgufValue) => item is number): number[] | undefined {
    const list = this.#list(key, what, isValid);
    if (list === undefined || list.length === this.spellings.length) return list;
    throw damaged(key, `has ${list.length} items for ${this.spellings.length} tokens`);
  }
}

function describe(value: GgufValue): string {
  if (typeof value === "bigint") return `the 64-bit integer ${value}`;
  return Array.isArray(value) ? "an array" : show(value);
}
