// gguf.h: reading and changing keys and values. Setting a key moves it to the end.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import {
  ALIGNMENT_KEY,
  FIXED_FORMATS,
  type GgufType,
  isAlignment,
  isFixed,
  LIMITS,
  VALUE_KINDS,
  type ValueKind,
  valueKindOf,
} from "../../formats/gguf/format.js";
import { StoredValue, storeValue } from "../../formats/gguf/metadata.js";
import { ByteWriter } from "../../formats/gguf/serialize.js";
import { describe, quote, withContext } from "../../formats/messages.js";
import { bytesAt, firstItems, itemAt } from "../core/arguments.js";
import { checkGguf, checkString, type GgufContext, type KeyEntry } from "./context.js";

/** A copy of a value's items, in the typed array for their type. Booleans are an `Int8Array`. */
export type GgufData =
  | Uint8Array
  | Int8Array
  | Uint16Array
  | Int16Array
  | Uint32Array
  | Int32Array
  | Float32Array
  | Float64Array
  | BigUint64Array
  | BigInt64Array;

const TYPED_ARRAYS: Partial<Record<ValueKind, new (buffer: ArrayBuffer) => GgufData>> = {
  u8: Uint8Array,
  i8: Int8Array,
  u16: Uint16Array,
  i16: Int16Array,
  u32: Uint32Array,
  i32: Int32Array,
  f32: Float32Array,
  f64: Float64Array,
  u64: BigUint64Array,
  i64: BigInt64Array,
  bool: Int8Array,
};

/** An array's items follow their type and their count. */
const ARRAY_HEADER_BYTES = 12;

/** Null for an unknown type. */
export function gguf_type_name(type: number): string | null {
  const kind = VALUE_KINDS[type];
  return kind === "string" ? "str" : kind === "array" ? "arr" : (kind ?? null);
}

export function gguf_get_n_kv(ctx: GgufContext): number {
  return checkGguf("gguf_get_n_kv", ctx).keys.length;
}

/** The key's id, or -1 if it is absent. */
export function gguf_find_key(ctx: GgufContext, key: string): number {
  return checkGguf("gguf_find_key", ctx).findKey(checkString("gguf_find_key", "the key", key));
}

export function gguf_get_key(ctx: GgufContext, key_id: number): string {
  return entryAt("gguf_get_key", ctx, key_id).key;
}

export function gguf_get_kv_type(ctx: GgufContext, key_id: number): number {
  return VALUE_KINDS.indexOf(valueKindOf(entryAt("gguf_get_kv_type", ctx, key_id).value.type));
}

export function gguf_get_arr_type(ctx: GgufContext, key_id: number): number {
  const entry = entryAt("gguf_get_arr_type", ctx, key_id);
  if (!isArray(entry)) throw wrongType("gguf_get_arr_type", entry);
  return VALUE_KINDS.indexOf(itemKindOf(entry));
}

export function gguf_get_val_u8(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_u8", ctx, key_id, "u8");
}

export function gguf_get_val_i8(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_i8", ctx, key_id, "i8");
}

export function gguf_get_val_u16(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_u16", ctx, key_id, "u16");
}

export function gguf_get_val_i16(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_i16", ctx, key_id, "i16");
}

export function gguf_get_val_u32(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_u32", ctx, key_id, "u32");
}

export function gguf_get_val_i32(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_i32", ctx, key_id, "i32");
}

export function gguf_get_val_f32(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_f32", ctx, key_id, "f32");
}

export function gguf_get_val_f64(ctx: GgufContext, key_id: number): number {
  return valueAt("gguf_get_val_f64", ctx, key_id, "f64");
}

/** Throws for a value that a number cannot hold exactly. `gguf_get_val_data` gives any as a bigint. */
export function gguf_get_val_u64(ctx: GgufContext, key_id: number): number {
  return int64ValueAt("gguf_get_val_u64", ctx, key_id, "u64");
}

/** Throws for a value that a number cannot hold exactly. `gguf_get_val_data` gives any as a bigint. */
export function gguf_get_val_i64(ctx: GgufContext, key_id: number): number {
  return int64ValueAt("gguf_get_val_i64", ctx, key_id, "i64");
}

export function gguf_get_val_bool(ctx: GgufContext, key_id: number): boolean {
  return valueAt("gguf_get_val_bool", ctx, key_id, "bool");
}

export function gguf_get_val_str(ctx: GgufContext, key_id: number): string {
  return valueAt("gguf_get_val_str", ctx, key_id, "string");
}

export function gguf_get_val_data(ctx: GgufContext, key_id: number): GgufData {
  const entry = entryAt("gguf_get_val_data", ctx, key_id);
  if (isArray(entry)) throw wrongType("gguf_get_val_data", entry);
  return dataOf("gguf_get_val_data", entry);
}

/** As in C, a single value counts as one item. */
export function gguf_get_arr_n(ctx: GgufContext, key_id: number): number {
  const { value } = entryAt("gguf_get_arr_n", ctx, key_id).value;
  return Array.isArray(value) ? value.length : 1;
}

export function gguf_get_arr_data(ctx: GgufContext, key_id: number): GgufData {
  return dataOf("gguf_get_arr_data", entryAt("gguf_get_arr_data", ctx, key_id));
}

export function gguf_get_arr_str(ctx: GgufContext, key_id: number, i: number): string {
  const entry = entryAt("gguf_get_arr_str", ctx, key_id);
  if (itemKindOf(entry) !== "string") throw wrongType("gguf_get_arr_str", entry);
  const { value } = entry.value;
  return itemAt("gguf_get_arr_str", Array.isArray(value) ? value : [value], i);
}

/** Later keys' ids fall by one. The result is what `gguf_find_key` would have given before the call. */
export function gguf_remove_key(ctx: GgufContext, key: string): number {
  return checkGguf("gguf_remove_key", ctx).replaceKey(checkString("gguf_remove_key", "the key", key), undefined);
}

export function gguf_set_val_u8(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_u8", ctx, key, "u8", val);
}

export function gguf_set_val_i8(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_i8", ctx, key, "i8", val);
}

export function gguf_set_val_u16(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_u16", ctx, key, "u16", val);
}

export function gguf_set_val_i16(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_i16", ctx, key, "i16", val);
}

export function gguf_set_val_u32(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_u32", ctx, key, "u32", val);
}

export function gguf_set_val_i32(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_i32", ctx, key, "i32", val);
}

export function gguf_set_val_f32(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_f32", ctx, key, "f32", val);
}

export function gguf_set_val_f64(ctx: GgufContext, key: string, val: number): void {
  setValue("gguf_set_val_f64", ctx, key, "f64", val);
}

export function gguf_set_val_u64(ctx: GgufContext, key: string, val: number | bigint): void {
  setValue("gguf_set_val_u64", ctx, key, "u64", val);
}

export function gguf_set_val_i64(ctx: GgufContext, key: string, val: number | bigint): void {
  setValue("gguf_set_val_i64", ctx, key, "i64", val);
}

export function gguf_set_val_bool(ctx: GgufContext, key: string, val: boolean): void {
  setValue("gguf_set_val_bool", ctx, key, "bool", val);
}

export function gguf_set_val_str(ctx: GgufContext, key: string, val: string): void {
  setValue("gguf_set_val_str", ctx, key, "string", val);
}

/** Copies the bytes of `n` items, whichever typed array holds them. */
export function gguf_set_arr_data(ctx: GgufContext, key: string, type: number, data: ArrayBufferView, n: number): void {
  const caller = "gguf_set_arr_data";
  const kind = Number.isInteger(type) ? VALUE_KINDS[type] : undefined;
  if (kind === undefined || !isFixed(kind)) {
    const fix = "use a constant such as GGUF_TYPE_INT32, or gguf_set_arr_str for strings";
    throw new GgmlError("DTYPE", `${caller}: ${describe(type)} is not the type of a number or a bool; ${fix}`);
  }
  if (checkInteger([caller, "n"], n, 0) > LIMITS.arrayItems) {
    throw new GgmlError("ARGUMENT", `${caller}: an array may have ${LIMITS.arrayItems} items, not ${n}; use a tensor`);
  }
  const writer = new ByteWriter();
  writer.kind(kind);
  writer.fixed("u64", n);
  writer.bytes(bytesAt(caller, data, n * FIXED_FORMATS[kind].bytes));
  setStored(caller, ctx, key, () => new StoredValue("array", writer.finish()));
}

export function gguf_set_arr_str(ctx: GgufContext, key: string, data: readonly string[], n: number): void {
  setValue("gguf_set_arr_str", ctx, key, "string[]", firstItems("gguf_set_arr_str", data, n));
}

/** Sets every key of `src`, with its exact type and bytes. */
export function gguf_set_kv(ctx: GgufContext, src: GgufContext): void {
  checkGguf("gguf_set_kv", ctx);
  for (const { key, value } of [...checkGguf("gguf_set_kv", src).keys]) ctx.replaceKey(key, value);
}

function entryAt(caller: string, ctx: GgufContext, id: number): KeyEntry {
  const { keys } = checkGguf(caller, ctx);
  if (id !== -1) return itemAt(caller, keys, id);
  throw new GgmlError("INDEX", `${caller}: the id is -1, which gguf_find_key gives for a key that is absent`);
}

function valueAt<Value>(caller: string, ctx: GgufContext, id: number, type: GgufType): Value {
  const entry = entryAt(caller, ctx, id);
  if (entry.value.type === type) return entry.value.value as Value;
  throw wrongType(caller, entry);
}

function int64ValueAt(caller: string, ctx: GgufContext, id: number, type: "u64" | "i64"): number {
  const value = valueAt<bigint>(caller, ctx, id, type);
  if (Number.isSafeInteger(Number(value))) return Number(value);
  throw new GgmlError("DTYPE", `${caller}: a number cannot hold ${value} exactly; take gguf_get_val_data(ctx, id)[0]`);
}

function dataOf(caller: string, entry: KeyEntry): GgufData {
  const TypedArray = TYPED_ARRAYS[itemKindOf(entry)];
  if (!TypedArray) throw wrongType(caller, entry);
  return new TypedArray(entry.value.bytes.slice(isArray(entry) ? ARRAY_HEADER_BYTES : 0).buffer);
}

function isArray({ value }: KeyEntry): boolean {
  return valueKindOf(value.type) === "array";
}

/** For a single value, its own kind. */
function itemKindOf({ value }: KeyEntry): ValueKind {
  return value.type.replace("[]", "") as ValueKind;
}

function wrongType(caller: string, entry: KeyEntry): GgmlError {
  const kind = itemKindOf(entry);
  const suffix = kind === "string" ? "str" : isArray(entry) ? "data" : kind;
  const getter = `gguf_get_${isArray(entry) ? "arr" : "val"}_${suffix}`;
  const fix = kind === "array" ? "read it with ggml-ts/gguf" : `call ${getter}`;
  return new GgmlError("DTYPE", `${caller}: the key ${quote(entry.key)} has the type ${entry.value.type}; ${fix}`);
}

function setValue(caller: string, ctx: GgufContext, key: string, type: GgufType, value: unknown): void {
  setStored(caller, ctx, key, () => storeValue(type, value));
}

function setStored(caller: string, ctx: GgufContext, key: string, store: () => StoredValue): void {
  checkGguf(caller, ctx);
  if (checkString(caller, "the key", key) === "") throw new GgmlError("ARGUMENT", `${caller}: a key cannot be empty`);
  const value = withContext(`${caller}: key ${quote(key)}`, store);
  if (key === ALIGNMENT_KEY) checkAlignment(caller, value);
  ctx.replaceKey(key, value);
}

function checkAlignment(caller: string, { type, value }: StoredValue): void {
  if (type === "u32" && isAlignment(value) && Number.isInteger(Math.log2(value))) return;
  const rule = `a u32 and a power of two, up to ${LIMITS.alignment}`;
  throw new GgmlError("ARGUMENT", `${caller}: ${ALIGNMENT_KEY} must be ${rule}, not the ${type} ${describe(value)}`);
}
