// gguf.h: changing keys and values. A key that is set becomes the last one.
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
} from "../../formats/gguf/format.js";
import { StoredValue, storeValue } from "../../formats/gguf/metadata.js";
import { ByteWriter } from "../../formats/gguf/serialize.js";
import { describe, quote, withContext } from "../../formats/messages.js";
import { bytesAt, firstItems } from "../core/arguments.js";
import { checkGguf, checkString, type GgufContext } from "./state.js";

function checkAlignment(caller: string, { type, value }: StoredValue): void {
  if (type === "u32" && isAlignment(value) && Number.isInteger(Math.log2(value))) return;
  const rule = `a u32 and a power of two, up to ${LIMITS.alignment}`;
  throw new GgmlError("ARGUMENT", `${caller}: ${ALIGNMENT_KEY} must be ${rule}, not the ${type} ${describe(value)}`);
}

function setStored(caller: string, ctx: GgufContext, key: string, store: () => StoredValue): void {
  checkGguf(caller, ctx);
  if (checkString(caller, "the key", key) === "") throw new GgmlError("ARGUMENT", `${caller}: a key cannot be empty`);
  const value = withContext(`${caller}: key ${quote(key)}`, store);
  if (key === ALIGNMENT_KEY) checkAlignment(caller, value);
  ctx.replaceKey(key, value);
}

function set(caller: string, ctx: GgufContext, key: string, type: GgufType, value: unknown): void {
  setStored(caller, ctx, key, () => storeValue(type, value));
}

/** Gives the id that the key had, or -1 if it was absent. */
export function gguf_remove_key(ctx: GgufContext, key: string): number {
  return checkGguf("gguf_remove_key", ctx).replaceKey(checkString("gguf_remove_key", "the key", key), undefined);
}

export function gguf_set_val_u8(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_u8", ctx, key, "u8", val);
}

export function gguf_set_val_i8(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_i8", ctx, key, "i8", val);
}

export function gguf_set_val_u16(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_u16", ctx, key, "u16", val);
}

export function gguf_set_val_i16(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_i16", ctx, key, "i16", val);
}

export function gguf_set_val_u32(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_u32", ctx, key, "u32", val);
}

export function gguf_set_val_i32(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_i32", ctx, key, "i32", val);
}

export function gguf_set_val_f32(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_f32", ctx, key, "f32", val);
}

export function gguf_set_val_f64(ctx: GgufContext, key: string, val: number): void {
  set("gguf_set_val_f64", ctx, key, "f64", val);
}

export function gguf_set_val_u64(ctx: GgufContext, key: string, val: number | bigint): void {
  set("gguf_set_val_u64", ctx, key, "u64", val);
}

export function gguf_set_val_i64(ctx: GgufContext, key: string, val: number | bigint): void {
  set("gguf_set_val_i64", ctx, key, "i64", val);
}

export function gguf_set_val_bool(ctx: GgufContext, key: string, val: boolean): void {
  set("gguf_set_val_bool", ctx, key, "bool", val);
}

export function gguf_set_val_str(ctx: GgufContext, key: string, val: string): void {
  set("gguf_set_val_str", ctx, key, "string", val);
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
  set("gguf_set_arr_str", ctx, key, "string[]", firstItems("gguf_set_arr_str", data, n));
}

/** Sets every key of `src`, with its exact type and bytes. */
export function gguf_set_kv(ctx: GgufContext, src: GgufContext): void {
  checkGguf("gguf_set_kv", ctx);
  for (const { key, value } of [...checkGguf("gguf_set_kv", src).keys]) ctx.replaceKey(key, value);
}
