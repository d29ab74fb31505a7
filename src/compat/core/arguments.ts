// C's pointers and integers as JavaScript passes them, and their checks.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { describeValue } from "../../base/values.js";
import { bytesOf, decode, encode } from "../../dtypes/codec.js";
import { bytesFor, DTYPES, type DType, LAYOUTS } from "../../dtypes/layout.js";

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

const BY_ID = new Map(DTYPES.map((dtype) => [LAYOUTS[dtype].ggmlId, dtype]));

/** The dtype for one of the `GGML_TYPE_*` numbers. */
export function dtypeOf(type: number): DType {
  const dtype = typeof type === "number" ? BY_ID.get(type) : undefined;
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

type Named = readonly [name: string, count: number];

/** How many times a part goes into a whole, which must leave nothing over. */
export function divide(caller: string, [wholeName, whole]: Named, [partName, part]: Named): number {
  if (whole % part === 0) return whole / part;
  throw new GgmlError("SHAPE", `${caller}: ${wholeName} (${whole}) must be a multiple of ${partName} (${part})`);
}

/** What a table holds for one of an enum's values. */
export function choose<Entry>(caller: string, prefix: string, table: ReadonlyMap<number, Entry>, value: number): Entry {
  const entry = table.get(value);
  if (entry !== undefined) return entry;
  throw new GgmlError("ARGUMENT", `${caller}: ${String(value)} is not one of the ${prefix}_* constants`);
}
