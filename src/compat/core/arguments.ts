// C's pointers and integers as JavaScript passes them, and their checks.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { describeValue } from "../../base/values.js";
import { bytesOf } from "../../dtypes/codec.js";

/** An out-pointer: the function sets `value`. */
export interface Ref<Value> {
  value?: Value;
}

/** The check for one kind of opaque pointer. It refuses one that has been freed. */
export function handleCheck<Handle extends object>(
  type: abstract new (...args: never[]) => Handle,
  noun: string,
): (caller: string, value: unknown) => Handle {
  return (caller, value) => {
    if (!(value instanceof type)) {
      throw new GgmlError("ARGUMENT", `${caller}: expected a ${noun}, but got ${describeValue(value)}`);
    }
    if ("isFreed" in value && value.isFreed) throw new GgmlError("DISPOSED", `${caller}: the ${noun} has been freed`);
    return value;
  };
}

export function itemAt<Item>(caller: string, items: readonly Item[], index: number): Item {
  if (Number.isInteger(index) && index >= 0 && index < items.length) return items[index];
  throw new GgmlError(
    "INDEX",
    `${caller}: the index is ${String(index)}, but there are ${items.length} to choose from`,
  );
}

/** A C array with its length. */
export function firstItems<Item>(caller: string, items: readonly Item[], count: number): Item[] {
  if (Array.isArray(items) && checkInteger([caller, "the count"], count, 0) <= items.length)
    return items.slice(0, count);
  throw new GgmlError("ARGUMENT", `${caller}: expected an array of ${count}, but got ${describeValue(items)}`);
}

/** The first `size` bytes at a data pointer. */
export function bytesAt(caller: string, data: ArrayBufferView, size: number): Uint8Array {
  if (!ArrayBuffer.isView(data)) {
    throw new GgmlError("ARGUMENT", `${caller}: expected a typed array, but got ${describeValue(data)}`);
  }
  if (checkInteger([caller, "the size"], size, 0) <= data.byteLength) return bytesOf(data).subarray(0, size);
  throw new GgmlError("INDEX", `${caller}: ${size} bytes are needed, but the array has ${data.byteLength}`);
}

export function floatsAt(caller: string, data: ArrayBufferView, count: number): Float32Array {
  const { buffer, byteOffset } = bytesAt(caller, data, 4 * checkInteger([caller, "the count"], count, 0));
  if (byteOffset % 4 === 0) return new Float32Array(buffer, byteOffset, count);
  throw new GgmlError("ARGUMENT", `${caller}: floats must start at a multiple of 4 bytes, not at ${byteOffset}`);
}
