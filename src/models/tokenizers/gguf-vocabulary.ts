// Reads the `tokenizer.ggml.*` keys of a GGUF file, and checks each as it is read.

import { show } from "../../base/values.js";
import type { StoredValue } from "../../formats/gguf/metadata.js";
import { MergeTable, PieceTable } from "../../formats/transformers/pieces.js";
import { GgmlError } from "../../index.js";
import type { GgufValue } from "../../tensor-files.js";

/** In the order of their numbers in `token_type`. */
const TOKEN_TYPES = ["undefined", "normal", "unknown", "control", "user-defined", "unused", "byte"] as const;
export type TokenType = (typeof TOKEN_TYPES)[number];

export function vocabularyError(key: string, problem: string): GgmlError {
  const message = `the vocabulary is damaged: tokenizer.ggml.${key} ${problem}; download or convert the model again`;
  return new GgmlError("FORMAT", message);
}

export type GgufValues = ReadonlyMap<string, StoredValue>;

const isIndex = (value: GgufValue, length: number): value is number =>
  Number.isInteger(value) && (value as number) >= 0 && (value as number) < length;
const isString = (value: GgufValue): value is string => typeof value === "string";
const isFlag = (value: GgufValue): value is boolean => typeof value === "boolean";
const isScore = (value: GgufValue): value is number => typeof value === "number" && !Number.isNaN(value);

export class GgufVocabulary {
  /** A token's id is its index here. */
  readonly ids: PieceTable;
  /** The tokens whose type is not normal. */
  readonly unusual: readonly number[];
  readonly #types: ArrayLike<number> | undefined;
  readonly #metadata: GgufValues;

  private constructor(metadata: GgufValues, ids: PieceTable) {
    this.#metadata = metadata;
    this.ids = ids;
    const types = listOf(metadata, "token_type");
    this.unusual = indicesOfOthers(types ?? [], TOKEN_TYPES.indexOf("normal"));
    for (const token of this.unusual) {
      const type = types?.[token] as GgufValue;
      if (!isIndex(type, TOKEN_TYPES.length))
        throw itemError("token_type", token, `a type from 0 to ${TOKEN_TYPES.length - 1}`, type);
    }
    this.#types = this.#perToken("token_type", types);
  }

  static async read(metadata: GgufValues): Promise<GgufVocabulary> {
    const tokens = stringsOf(metadata, "tokens");
    if (tokens.count === 0) throw vocabularyError("tokens", "is empty");
    return new GgufVocabulary(metadata, await PieceTable.fromGguf(tokens));
  }

  /** Undefined for an id that is out of range. */
  piece(token: number): string | undefined {
    return isIndex(token, this.ids.length) ? this.ids.pieceAt(token) : undefined;
  }

  type(token: number): TokenType {
    return this.#types ? TOKEN_TYPES[this.#types[token]] : "normal";
  }

  scores(): ArrayLike<number> | undefined {
    return this.#perToken("scores", checkedList(this.#metadata, "scores", "a number", isScore));
  }

  /**
   * Undefined if the list is empty.
   * @param isStrict Refuses a merge that makes no token, and gives a repeated one its first rank and not its last.
   */
  async merges(isStrict: boolean): Promise<MergeTable | undefined> {
    const stored = stringsOf(this.#metadata, "merges");
    const merges = new MergeTable(this.ids, isStrict ? "first" : "last", stored.count);
    const invalid = await this.ids.rankGgufMerges(stored, merges);
    if (invalid < 0 || !isStrict) return stored.count > 0 ? merges : undefined;
    const merge = show((stored.value as string[])[invalid]);
    throw vocabularyError(`merges[${invalid}]`, `is ${merge}, which is not two parts of a token with a space between`);
  }

  text(key: string): string | undefined {
    return this.#read(key, "a string", isString);
  }

  has(key: string): boolean {
    return this.#metadata.has(`tokenizer.ggml.${key}`);
  }

  bytes(key: string): Uint8Array {
    return Uint8Array.from((checkedList(this.#metadata, key, "a byte", isScore) ?? []) as ArrayLike<number>);
  }

  prependScheme(): string | undefined {
    const isScheme = (value: GgufValue): value is string => ["always", "first", "never"].includes(value as string);
    return this.#read("metaspace.prepend_scheme", "always, first or never", isScheme);
  }

  /** The ids that the file gives a special token, such as "eos". As in llama.cpp, one out of range is ignored. */
  declaredIds(name: string): number[] {
    const ids = [`${name}_token_id`, `${name}_token_ids`].flatMap(
      (key) => this.#metadata.get(`tokenizer.ggml.${key}`)?.value,
    );
    return ids.map((id) => Number(id)).filter((id) => isIndex(id, this.ids.length));
  }

  flag(key: string, fallback: boolean): boolean {
    return this.#read(key, "true or false", isFlag) ?? fallback;
  }

  /** The id of a special token, such as "bos". Without its key, it is the token with the usual piece, if any. */
  specialToken(name: string, usualPiece: string): number | undefined {
    const isId = (value: GgufValue): value is number => isIndex(value, this.ids.length);
    return this.#read(`${name}_token_id`, `an id below ${this.ids.length}`, isId) ?? this.ids.get(usualPiece);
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
    const value = this.#metadata.get(`tokenizer.ggml.${key}`)?.value;
    if (value === undefined || isValid(value)) return value;
    throw vocabularyError(key, `must be ${what}, not ${describe(value)}`);
  }

  #perToken(key: string, list: ArrayLike<GgufValue> | undefined): ArrayLike<number> | undefined {
    if (list === undefined || list.length === this.ids.length) return list as ArrayLike<number> | undefined;
    throw vocabularyError(key, `has ${list.length} items for ${this.ids.length} tokens`);
  }
}

function listOf(metadata: GgufValues, key: string): ArrayLike<GgufValue> | undefined {
  const stored = metadata.get(`tokenizer.ggml.${key}`);
  if (stored === undefined) return undefined;
  if (stored.type.endsWith("[]")) return stored.numbers() ?? (stored.value as readonly GgufValue[]);
  throw vocabularyError(key, `must be an array, not ${describe(stored.value)}`);
}

function checkedList(
  metadata: GgufValues,
  key: string,
  what: string,
  isValid: (item: GgufValue) => boolean,
): ArrayLike<GgufValue> | undefined {
  const list = listOf(metadata, key);
  for (let i = 0; list && i < list.length; i++) if (!isValid(list[i])) throw itemError(key, i, what, list[i]);
  return list;
}

function itemError(key: string, index: number, what: string, item: GgufValue): GgmlError {
  return vocabularyError(`${key}[${index}]`, `must be ${what}, not ${describe(item)}`);
}

function indicesOfOthers(list: ArrayLike<GgufValue>, usual: number): number[] {
  const indices: number[] = [];
  for (let i = 0; i < list.length; i++) if (list[i] !== usual) indices.push(i);
  return indices;
}

/** An array of strings, or an empty one of any type. */
function stringsOf(metadata: GgufValues, key: string): StoredValue {
  const stored = metadata.get(`tokenizer.ggml.${key}`);
  if (stored === undefined) throw vocabularyError(key, "is missing");
  if (stored.type !== "string[]") checkedList(metadata, key, "a string", isString);
  return stored;
}

function describe(value: GgufValue): string {
  if (typeof value === "bigint") return `the 64-bit integer ${value}`;
  return Array.isArray(value) ? "an array" : show(value);
}
