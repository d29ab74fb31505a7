// Reads the `tokenizer.ggml.*` keys of a GGUF file, and checks each as it is read.

import { show } from "../../base/values.js";
import type { GgufValue } from "../../gguf.js";
import { GgmlError } from "../../index.js";

/** In the order of their numbers in `token_type`. */
const TOKEN_TYPES = ["undefined", "normal", "unknown", "control", "user-defined", "unused", "byte"] as const;
export type TokenType = (typeof TOKEN_TYPES)[number];

export function vocabularyError(key: string, problem: string): GgmlError {
  const message = `the vocabulary is damaged: tokenizer.ggml.${key} ${problem}; download or convert the model again`;
  return new GgmlError("FORMAT", message);
}

const isString = (value: GgufValue): value is string => typeof value === "string";
const isFlag = (value: GgufValue): value is boolean => typeof value === "boolean";
const isScore = (value: GgufValue): value is number => typeof value === "number" && !Number.isNaN(value);
const isTokenType = (value: GgufValue): value is number => typeof value === "number" && value in TOKEN_TYPES;

export class GgufVocabulary {
  readonly pieces: readonly string[];
  readonly ids = new Map<string, number>();
  readonly #types: readonly number[] | undefined;
  readonly #metadata: ReadonlyMap<string, GgufValue>;

  constructor(metadata: ReadonlyMap<string, GgufValue>) {
    this.#metadata = metadata;
    this.pieces = this.strings("tokens");
    if (this.pieces.length === 0) throw vocabularyError("tokens", "is empty");
    for (let token = 0; token < this.pieces.length; token++) this.ids.set(this.pieces[token], token);
    this.#types = this.#perToken("token_type", `a type from 0 to ${TOKEN_TYPES.length - 1}`, isTokenType);
  }

  type(token: number): TokenType {
    return this.#types ? TOKEN_TYPES[this.#types[token]] : "normal";
  }

  scores(): readonly number[] | undefined {
    return this.#perToken("scores", "a number", isScore);
  }

  strings(key: string): readonly string[] {
    const list = this.#list(key, "a string", isString);
    if (list === undefined) throw vocabularyError(key, "is missing");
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

  /** The ids that the file gives a special token, such as "eos". As in llama.cpp, one out of range is ignored. */
  declaredIds(name: string): number[] {
    const ids = [`${name}_token_id`, `${name}_token_ids`].flatMap((key) => this.#metadata.get(`tokenizer.ggml.${key}`));
    return ids.map((id) => Number(id)).filter((id) => id in this.pieces);
  }

  flag(key: string, fallback: boolean): boolean {
    return this.#read(key, "true or false", isFlag) ?? fallback;
  }

  /** The id of a special token, such as "bos". Without its key, it is the token with the usual piece, if any. */
  specialToken(name: string, usualPiece: string): number | undefined {
    const isId = (value: GgufValue): value is number => typeof value === "number" && value in this.pieces;
    return this.#read(`${name}_token_id`, `an id below ${this.pieces.length}`, isId) ?? this.ids.get(usualPiece);
  }

  requiredSpecialToken(name: string, usualPiece: string): number {
    const token = this.specialToken(name, usualPiece);
    if (token === undefined) throw vocabularyError(`${name}_token_id`, "is missing");
    return token;
  }

  /** BOS or EOS, if it is added to every text. */
  addedTokens(name: "bos" | "eos", usualPiece: string, byDefault: boolean): number[] {
    return this.flag(`add_${name}_token`, byDefault) ? [this.requiredSpecialToken(name, usualPiece)] : [];
  }

  #read<T extends GgufValue>(key: string, what: string, isValid: (value: GgufValue) => value is T): T | undefined {
    const value = this.#metadata.get(`tokenizer.ggml.${key}`);
    if (value === undefined || isValid(value)) return value;
    throw vocabularyError(key, `must be ${what}, not ${describe(value)}`);
  }

  #list<T extends GgufValue>(key: string, what: string, isValid: (item: GgufValue) => item is T): T[] | undefined {
    const list = this.#read(key, "an array", (value): value is GgufValue[] => Array.isArray(value));
    if (list === undefined || list.every(isValid)) return list;
    const index = list.findIndex((item) => !isValid(item));
    throw vocabularyError(`${key}[${index}]`, `must be ${what}, not ${describe(list[index])}`);
  }

  #perToken(key: string, what: string, isValid: (item: GgufValue) => item is number): number[] | undefined {
    const list = this.#list(key, what, isValid);
    if (list === undefined || list.length === this.pieces.length) return list;
    throw vocabularyError(key, `has ${list.length} items for ${this.pieces.length} tokens`);
  }
}

function describe(value: GgufValue): string {
  if (typeof value === "bigint") return `the 64-bit integer ${value}`;
  return Array.isArray(value) ? "an array" : show(value);
}
