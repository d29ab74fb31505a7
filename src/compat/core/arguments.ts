// C's arguments as JavaScript passes them: opaque pointers, arrays, data pointers and enums. `caller` is the C function
// that an error names.

import { checkInteger } from "../../base/checks.js";
import { GgmlError, refuse } from "../../base/errors.js";
import { describeValue } from "../../base/values.js";
import { bytesOf, decode, encode } from "../../dtypes/codec.js";
import { bytesFor, DTYPES, type DType, LAYOUTS } from "../../dtypes/layout.js";

/** An out-pointer: the function sets `value`. */
export interface Ref<Value> {
  value?: Value;
}

/** Makes the check for one kind of opaque pointer, which also catches use after free. */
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

/** A C array, passed with its length. */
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

/** Looks up a C enum's value in a table. `prefix` names the enum in the error. */
export function enumEntry<T>(table: Readonly<Record<number, T>>, value: number, prefix: string, caller?: string): T {
  if (typeof value === "number" && value in table) return table[value];
  refuse("ARGUMENT", `${String(value)} is not one of the ${prefix}_* constants`, caller);
}

const DTYPE_BY_ID = new Map(DTYPES.map((dtype) => [LAYOUTS[dtype].ggmlId, dtype]));

/** The dtype for one of the `GGML_TYPE_*` numbers. */
export function dtypeOf(type: number): DType {
  const dtype = typeof type === "number" ? DTYPE_BY_ID.get(type) : undefined;
  if (dtype !== undefined) return dtype;
  throw new GgmlError(
    "DTYPE",
    `${String(type)} is not a type that ggml has today; use a constant such as GGML_TYPE_F32`,
  );
}

export function typeOf(dtype: DType): number {
  const { ggmlId } = LAYOUTS[dtype];
  if (ggmlId !== undefined) return ggmlId;
  throw new GgmlError("DTYPE", `ggml has no type for ${dtype}`);
}

/** Converts a stride or an offset from C's bytes to elements. */
export function bytesToElements(dtype: DType, bytes: number): number {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  if (Number.isSafeInteger(bytes) && bytes >= 0 && bytes % blockBytes === 0) return (bytes / blockBytes) * blockLength;
  refuse("SHAPE", `strides and offsets count bytes, in multiples of ${blockBytes} for ${dtype}, but one is ${bytes}`);
}

/** Decodes `k` elements at `x` to the floats at `y`. */
export type ToFloat = (x: ArrayBufferView, y: ArrayBufferView, k: number) => void;
/** Encodes `k` floats at `x` to the elements at `y`. */
export type FromFloat = (x: ArrayBufferView, y: ArrayBufferView, k: number) => void;

export function rowDecoder(caller: string, dtype: DType): ToFloat {
  return (x, y, k) => decode(dtype, bytesAt(caller, x, bytesFor(dtype, k)), floatsAt(caller, y, k));
}

export function rowEncoder(caller: string, dtype: DType): FromFloat {
  return (x, y, k) => encode(dtype, floatsAt(caller, x, k), bytesAt(caller, y, bytesFor(dtype, k)));
}
