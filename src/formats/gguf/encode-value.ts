import { GgmlError } from "../../base/errors.js";
import { describe } from "../messages.js";
import { ByteWriter } from "./byte-writer.js";
import { type GgufEntry, StoredValue } from "./stored-value.js";
import { FIXED_FORMATS, type GgufType, isFixed, kindOf, LIMITS, VALUE_KINDS, type ValueKind } from "./value-types.js";

/** What can be stored as metadata: a plain value, a typed array, or a value with an exact type. */
export type GgufInput =
  number | bigint | boolean | string | ArrayLike<number> | ArrayLike<bigint> | GgufEntry | readonly GgufInput[];

/** The kinds to try for a value that has no stated type, in order. These are llama.cpp's habits. */
const SINGLE_KINDS: readonly ValueKind[] = ["u32", "i32", "i64", "u64", "f32", "f64", "bool", "string"];
const ITEM_KINDS: readonly ValueKind[] = ["i32", ...SINGLE_KINDS, "array"];
const BIGINT_KINDS: readonly ValueKind[] = ["i64", "u64"];

function isList(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

/** "f32" for a Float32Array, "u64" for a BigUint64Array, and so on. */
function kindOfTypedArray(list: ArrayLike<unknown>): ValueKind | undefined {
  const match = /([FIU])[a-z]+(\d+)/.exec(Reflect.get(list, Symbol.toStringTag) ?? "");
  return VALUE_KINDS.find((kind) => match && kind === match[1].toLowerCase() + match[2]);
}

function fits(kind: ValueKind, value: unknown): boolean {
  if (kind === "string") return typeof value === "string";
  if (kind === "bool") return typeof value === "boolean";
  if (kind === "array") return isList(value) || (value instanceof StoredValue && kindOf(value.type) === "array");
  if (kind === "f64") return typeof value === "number";
  if (kind === "f32") {
    if (typeof value !== "number") return false;
    // Rounding is expected of f32, but not to zero or infinity.
    const rounded = Math.fround(value);
    return Object.is(rounded, value) || (rounded !== 0 && Number.isFinite(rounded));
  }
  if (typeof value !== "bigint" && !Number.isSafeInteger(value)) return false;
  const span = 2 ** (8 * FIXED_FORMATS[kind].bytes);
  const lowest = kind.startsWith("u") ? 0 : -span / 2;
  return (value as number) >= lowest && (value as number) < lowest + span;
}

function indexOfMisfit(kind: ValueKind, items: ArrayLike<unknown>): number {
  return Array.prototype.findIndex.call(items, (item) => !fits(kind, item));
}

/** Whether `value` can be stored as `type`. Inner arrays are judged as they are written. */
export function fitsType(type: GgufType, value: unknown): boolean {
  if (kindOf(type) !== "array") return fits(kindOf(type), value);
  return isList(value) && indexOfMisfit(itemKindOf(type), value) < 0;
}

function itemKindOf(type: GgufType): ValueKind {
  return type.slice(0, -2) as ValueKind;
}

export function inferType(value: unknown): GgufType {
  const items = isList(value) ? value : [value];
  const own = kindOfTypedArray(items);
  if (!own && items.length === 0) {
    throw new GgmlError("ARGUMENT", 'an empty array has no type; give it one, as in ggufValue("string[]", [])');
  }
  const kinds = typeof items[0] === "bigint" ? BIGINT_KINDS : isList(value) ? ITEM_KINDS : SINGLE_KINDS;
  const kind = own ?? kinds.find((each) => indexOfMisfit(each, items) < 0);
  if (kind) return (isList(value) ? `${kind}[]` : kind) as GgufType;
  const given = isList(value) ? "an array whose items share no type" : describe(value);
  throw new GgmlError("ARGUMENT", `GGUF holds numbers, booleans, strings and arrays of one type, but got ${given}`);
}

function writeValue(writer: ByteWriter, type: GgufType, value: unknown, depth: number): void {
  const kind = kindOf(type);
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

export function storeValue(type: GgufType, value: unknown): StoredValue {
  const isArrayType = typeof type === "string" && type.endsWith("[]");
  const kind = isArrayType ? itemKindOf(type) : (type as ValueKind);
  if (!VALUE_KINDS.includes(kind) || (kind === "array" && !isArrayType)) {
    const types = `${VALUE_KINDS.filter((each) => each !== "array").join(", ")}, each also with [], and array[]`;
    throw new GgmlError("ARGUMENT", `unknown GGUF value type ${describe(type)}; the types are ${types}`);
  }
  if (!fitsType(type, value)) {
    const index = isArrayType && isList(value) ? indexOfMisfit(kind, value) : -1;
    const given = index < 0 ? describe(value) : `${describe((value as ArrayLike<unknown>)[index])}, at index ${index}`;
    throw new GgmlError("ARGUMENT", `the type ${type} cannot hold ${given}`);
  }
  const writer = new ByteWriter();
  writeValue(writer, type, value, 0);
  return new StoredValue(kindOf(type), writer.finish());
}

/**
 * A metadata value with an exact type, for where the inferred one would be wrong.
 * @example ggufValue("f32", 10000)
 * @example ggufValue("u8[]", [1, 2, 3])
 */
export function ggufValue(type: GgufType, value: GgufInput): GgufEntry {
  return storeValue(type, value);
}
