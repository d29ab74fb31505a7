// GGUF metadata: the map that an open file exposes, and the type inference and encoding of values to be written. Each
// value keeps its encoded bytes, so an unchanged key is rewritten byte for byte.
import { GgmlError } from "../../base/errors.js";
import { isRecord } from "../../base/values.js";
import { describe, withContext } from "../messages.js";
import {
  FIXED_FORMATS,
  type GgufType,
  type GgufValue,
  isFixed,
  LIMITS,
  VALUE_KINDS,
  type ValueKind,
  valueKindOf,
} from "./format.js";
import { ByteWriter, Cursor } from "./serialize.js";

/** A metadata value with its exact type, from `ggufValue` or `metadata.entry`. */
export interface GgufEntry {
  readonly type: GgufType;
  readonly value: GgufValue;
}

/** Keys and values to write. A key whose value is undefined is left out. */
export type GgufMetadataInput =
  Readonly<Record<string, GgufInput | undefined>> | ReadonlyMap<string, GgufInput | undefined>;

/** A file's keys, in order, with plain values. It keeps their stored types and bytes, so rewriting is lossless. */
export interface GgufMetadata extends ReadonlyMap<string, GgufValue> {
  /** A value with its stored type. It can be written under any key. */
  entry(key: string): GgufEntry | undefined;
  /**
   * Returns a copy with keys set, or removed by undefined. A key keeps its position, and its type if the value fits.
   */
  with(changes: GgufMetadataInput): GgufMetadata;
}

/** What can be stored as metadata: a plain value, a typed array, or a value with an exact type. */
export type GgufInput =
  number | bigint | boolean | string | ArrayLike<number> | ArrayLike<bigint> | GgufEntry | readonly GgufInput[];

/** The types to try, in order, for a value with no explicit type. The order matches what llama.cpp's keys use. */
const SCALAR_KINDS: readonly ValueKind[] = ["u32", "i32", "i64", "u64", "f32", "f64", "bool", "string"];
const ITEM_KINDS: readonly ValueKind[] = ["i32", ...SCALAR_KINDS, "array"];
const BIGINT_KINDS: readonly ValueKind[] = ["i64", "u64"];

/** An array's item type and count. */
const ARRAY_HEADER_BYTES = 12;

const TYPED_ARRAYS: Partial<Record<GgufType, new (buffer: ArrayBuffer) => ArrayLike<number>>> = {
  "u8[]": Uint8Array,
  "i32[]": Int32Array,
  "f32[]": Float32Array,
};

/** The bytes are authoritative, since a JavaScript value cannot hold invalid UTF-8 or the types of inner arrays. */
export class StoredValue implements GgufEntry {
  readonly type: GgufType;
  /** Decoded on first use, since a tokenizer reads its long arrays straight from the bytes. */
  declare readonly value: GgufValue;
  readonly #bytes: Uint8Array;

  /** `bytes` is the validated little-endian value, without its type id. */
  constructor(kind: ValueKind, bytes: Uint8Array) {
    this.#bytes = bytes;
    this.type = kind === "array" ? `${this.#cursor(0).kind()}[]` : kind;
    let value: GgufValue | undefined;
    const get = (): GgufValue => (value ??= this.#cursor(0).value(kind));
    Object.defineProperty(
      this,
      "value",
      kind === "array" ? { get, enumerable: true } : { value: get(), enumerable: true },
    );
    Object.freeze(this);
  }

  get bytes(): Uint8Array {
    return this.#bytes;
  }

  /** How many items an array has. */
  get count(): number {
    return this.#cursor(4).u64();
  }

  /** An array's encoded items. */
  get items(): Uint8Array {
    return this.#bytes.subarray(ARRAY_HEADER_BYTES);
  }

  /** A copy of an array of u8, i32 or f32, which is far faster to make than `value`. Undefined for any other type. */
  numbers(): ArrayLike<number> | undefined {
    const Items = TYPED_ARRAYS[this.type];
    return Items && new Items(this.items.slice().buffer);
  }

  /** Node would show an array as "[Getter]". */
  [Symbol.for("nodejs.util.inspect.custom")](): GgufEntry {
    return { type: this.type, value: this.value };
  }

  #cursor(position: number): Cursor {
    return new Cursor(this.#bytes, position, { label: "a metadata value", size: this.#bytes.length });
  }
}

export class Metadata extends Map<string, GgufValue> implements GgufMetadata {
  readonly #stored: ReadonlyMap<string, StoredValue>;

  constructor(stored: ReadonlyMap<string, StoredValue>) {
    super([...stored].map(([key, { value }]) => [key, value]));
    this.#stored = stored;
  }

  entry(key: string): StoredValue | undefined {
    // Untyped code can call `set` on this map, so the stored bytes are used only while the value still matches.
    return this.has(key) ? toStored(key, this.get(key), this.#stored.get(key)) : undefined;
  }

  with(changes: GgufMetadataInput): Metadata {
    return new Metadata(applyChanges(storedValuesOf(this), changes));
  }
}

/**
 * Gives a metadata value an exact type, where the inferred one would be wrong.
 * @example ggufValue("f32", 10000)
 * @example ggufValue("u8[]", [1, 2, 3])
 */
export function ggufValue(type: GgufType, value: GgufInput): GgufEntry {
  return storeValue(type, value);
}

export function storedValuesOf(metadata: GgufMetadataInput): Map<string, StoredValue> {
  return applyChanges(new Map(), metadata);
}

function applyChanges(values: Map<string, StoredValue>, changes: GgufMetadataInput): Map<string, StoredValue> {
  if (!isRecord(changes)) {
    throw new GgmlError("ARGUMENT", `metadata is an object or a Map of keys and values, but got ${describe(changes)}`);
  }
  for (const [key, given] of changes instanceof Map ? changes : Object.entries(changes)) {
    if (typeof key !== "string" || key === "") {
      throw new GgmlError("ARGUMENT", `a metadata key is a string that is not empty, but got ${describe(key)}`);
    }
    const value = changes instanceof Metadata ? changes.entry(key) : given;
    if (value === undefined) values.delete(key);
    else values.set(key, toStored(key, value, values.get(key)));
  }
  return values;
}

/** Reuses the old bytes if the value is unchanged, and otherwise the old type if the value fits it. */
function toStored(key: string, value: unknown, old: StoredValue | undefined): StoredValue {
  if (value instanceof StoredValue) return value;
  if (old && Object.is(old.value, value)) return old;
  return withContext(`key ${describe(key)}`, () =>
    storeValue(old && fitsType(old.type, value) ? old.type : inferType(value), value),
  );
}

export function storeValue(type: GgufType, value: unknown): StoredValue {
  const isArrayType = typeof type === "string" && type.endsWith("[]");
  const kind = isArrayType ? itemKindOf(type) : (type as ValueKind);
  if (!VALUE_KINDS.includes(kind) || (kind === "array" && !isArrayType)) {
    const types = `${VALUE_KINDS.filter((each) => each !== "array").join(", ")}, each also with [], and array[]`;
    throw new GgmlError("ARGUMENT", `unknown GGUF value type ${describe(type)}; the types are ${types}`);
  }
  if (!fitsType(type, value)) {
    const index = isArrayType && isList(value) ? firstInvalidIndex(kind, value) : -1;
    const given = index < 0 ? describe(value) : `${describe((value as ArrayLike<unknown>)[index])}, at index ${index}`;
    throw new GgmlError("ARGUMENT", `the type ${type} cannot hold ${given}`);
  }
  const writer = new ByteWriter();
  writeValue(writer, type, value, 0);
  return new StoredValue(valueKindOf(type), writer.finish());
}

function writeValue(writer: ByteWriter, type: GgufType, value: unknown, depth: number): void {
  const kind = valueKindOf(type);
  if (kind === "string") writer.string(value as string);
  else if (isFixed(kind)) writer.fixed(kind, value as number);
  else writeArray(writer, itemKindOf(type), value as ArrayLike<unknown>, depth + 1);
}

function writeArray(writer: ByteWriter, kind: ValueKind, items: ArrayLike<unknown>, depth: number): void {
  if (depth > LIMITS.nesting) throw new GgmlError("ARGUMENT", `arrays may nest at most ${LIMITS.nesting} deep`);
  if (items.length > LIMITS.arrayItems) {
    throw new GgmlError("ARGUMENT", `an array may have ${LIMITS.arrayItems} items, not ${items.length}; use a tensor`);
  }
  writer.kind(kind);
  writer.fixed("u64", items.length);
  for (let i = 0; i < items.length; i++) {
    const item = items[i];
    if (item instanceof StoredValue) writer.bytes(item.bytes);
    else writeValue(writer, kind === "array" ? inferType(item) : kind, item, depth);
  }
}

function inferType(value: unknown): GgufType {
  const items = isList(value) ? value : [value];
  const arrayKind = kindOfTypedArray(items);
  if (!arrayKind && items.length === 0) {
    throw new GgmlError("ARGUMENT", 'an empty array has no type; give it one, as in ggufValue("string[]", [])');
  }
  const kinds = typeof items[0] === "bigint" ? BIGINT_KINDS : isList(value) ? ITEM_KINDS : SCALAR_KINDS;
  const kind = arrayKind ?? kinds.find((each) => firstInvalidIndex(each, items) < 0);
  if (kind) return (isList(value) ? `${kind}[]` : kind) as GgufType;
  const given = isList(value) ? "an array whose items share no type" : describe(value);
  throw new GgmlError("ARGUMENT", `GGUF holds numbers, booleans, strings and arrays of one type, but got ${given}`);
}

/** Whether `value` can be stored as `type`. Inner arrays are checked later, as they are written. */
function fitsType(type: GgufType, value: unknown): boolean {
  if (valueKindOf(type) !== "array") return fits(valueKindOf(type), value);
  return isList(value) && firstInvalidIndex(itemKindOf(type), value) < 0;
}

function fits(kind: ValueKind, value: unknown): boolean {
  if (kind === "string") return typeof value === "string";
  if (kind === "bool") return typeof value === "boolean";
  if (kind === "array") return isList(value) || (value instanceof StoredValue && valueKindOf(value.type) === "array");
  if (kind === "f64") return typeof value === "number";
  if (kind === "f32") {
    if (typeof value !== "number") return false;
    // Rounding to f32 is allowed, but underflow to zero and overflow are not.
    const rounded = Math.fround(value);
    return Object.is(rounded, value) || (rounded !== 0 && Number.isFinite(rounded));
  }
  if (typeof value !== "bigint" && !Number.isSafeInteger(value)) return false;
  const range = 2 ** (8 * FIXED_FORMATS[kind].bytes);
  const min = kind.startsWith("u") ? 0 : -range / 2;
  return (value as number) >= min && (value as number) < min + range;
}

function firstInvalidIndex(kind: ValueKind, items: ArrayLike<unknown>): number {
  return Array.prototype.findIndex.call(items, (item) => !fits(kind, item));
}

function isList(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

/** "f32" for a Float32Array, "u64" for a BigUint64Array, and so on. */
function kindOfTypedArray(list: ArrayLike<unknown>): ValueKind | undefined {
  const match = /([FIU])[a-z]+(\d+)/.exec(Reflect.get(list, Symbol.toStringTag) ?? "");
  return VALUE_KINDS.find((kind) => match && kind === match[1].toLowerCase() + match[2]);
}

function itemKindOf(type: GgufType): ValueKind {
  return type.slice(0, -2) as ValueKind;
}
