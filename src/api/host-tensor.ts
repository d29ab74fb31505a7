// Tensors in host memory: checking and encoding the data that users pass in, and decoding and printing results.
import { currentOwner, GgmlError, refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import { type ArrayOf, decodeToArray, dtypeOfArray, hasOwnArrayType, newArray } from "../dtypes/arrays.js";
import { bytesOf, encode } from "../dtypes/codec.js";
import { bytesFor, type DType, elementCount, isInteger } from "../dtypes/layout.js";
import { formatShape } from "../graph/layout.js";
import { asOp } from "../graph/node.js";
import { checkDType, checkShape, checkWholeBlocks } from "../ops/checks.js";

/** Results come in these arrays: f16, bf16 and quantised types as Float32Array, i64 as Float64Array, bool as bytes. */
export type NumberArray = Float32Array | Float64Array | Int32Array | Int16Array | Int8Array | Uint8Array;

/** The dtypes that a tensor of this dtype, and its views, can have: a view that cuts through quantised blocks is f32. */
export type Converted<D extends DType> = D extends "bool" | `i${8 | 16 | 32 | 64}` | `${"f" | "bf"}${16 | 32 | 64}`
  ? D
  : D | "f32";

/** The dtype that is inferred for data that declares none. */
export type DTypeOf<Data> = Data extends { readonly dtype: infer D extends DType }
  ? Converted<D>
  : "dtype" extends keyof Data
    ? DType
    : Data extends { readonly data: infer Values }
      ? DTypeOf<Values>
      : Data extends Float64Array
        ? "f64"
        : Data extends Int32Array | Uint8Array | Uint16Array | Uint32Array
          ? "i32"
          : Data extends Int16Array
            ? "i16"
            : Data extends Int8Array
              ? "i8"
              : Data extends Float32Array | number | readonly unknown[] | { readonly shape: unknown }
                ? "f32"
                : DType;

/**
 * Values to put on a device, in row-major order. The default dtype is the array's own: i32 for an unsigned array, and
 * f32 for a plain one.
 */
export interface HostValues {
  readonly data: ArrayLike<number> | BigInt64Array;
  readonly shape: readonly number[];
  readonly dtype?: DType;
}

/** A tensor's raw bytes, such as blocks that are quantised already. */
export interface HostBytes {
  readonly bytes: Uint8Array;
  readonly shape: readonly number[];
  readonly dtype: DType;
}

/** A bare typed array is a vector, and a number is an f32 scalar. */
export type HostData = HostValues | HostBytes | NumberArray | Uint16Array | Uint32Array | number;

/** Values that have been read from a device. They are yours to keep and change, and can be passed to another run. */
export class HostTensor<D extends DType = DType> implements HostValues {
  readonly dtype: D;
  readonly shape: readonly number[];
  readonly data: ArrayOf<D>;

  /** @internal */
  constructor(dtype: D, shape: readonly number[], data: ArrayOf<D>) {
    this.dtype = dtype;
    this.shape = [...shape];
    this.data = data;
  }

  /** The value of a tensor that has just one. */
  item(): number {
    if (this.data.length === 1) return this.data[0];
    throw new GgmlError(
      "SHAPE",
      `item() needs exactly one element, but the shape is ${formatShape(this.shape)}; use .data`,
    );
  }

  /** The dtype, shape and values, as `console.log` shows them. A large tensor shows only the ends of each axis. */
  toString(): string {
    const values = formatValues(this.dtype, this.shape, this.data);
    return `${this.dtype} ${formatShape(this.shape)}${this.shape.length > 1 ? "\n" : " "}${values}`;
  }

  /** @internal `loss < best` would quietly be false, and `total += loss` a string. */
  [Symbol.toPrimitive](hint: string): string {
    if (hint === "string") return this.toString();
    const advice = "use .item() for its one value, .data for all, or String(result) for text";
    throw new GgmlError("USAGE", `JavaScript's operators do not work on a result: ${advice}`);
  }

  /** @internal */
  [Symbol.for("nodejs.util.inspect.custom")](): string {
    return this.toString();
  }
}

/** A result of one of these dtypes. Testing its `dtype` narrows its `data`. */
export type Result<D extends DType = DType> = D extends DType ? HostTensor<D> : never;

/** Decodes bytes into a new array. */
export function numbersFrom(dtype: DType, bytes: Uint8Array): NumberArray {
  const array = decodeToArray(dtype, bytes);
  if (!(array instanceof BigInt64Array)) return array;
  return Float64Array.from(array, (value) => {
    if (Number.isSafeInteger(Number(value))) return Number(value);
    throw new GgmlError("DTYPE", `the i64 value ${value} is too large for a number; read a variable's bytes instead`);
  });
}

export function isHostData(value: object): boolean {
  if (ArrayBuffer.isView(value)) return true;
  const { data, bytes, shape } = value as Partial<HostValues & HostBytes>;
  return Array.isArray(shape) && (ArrayBuffer.isView(data ?? bytes) || Array.isArray(data));
}

function impliedDType(name: string, data: HostValues["data"]): DType {
  const dtype = Array.isArray(data) ? "f32" : dtypeOfArray(data);
  if (dtype !== undefined && dtype !== "bool") return dtype;
  if (ArrayBuffer.isView(data) && /^Uint/.test(Reflect.get(data, Symbol.toStringTag))) return "i32";
  refuse(
    "DTYPE",
    `${name} is ${describeValue(data)}, which names no dtype; pass { data, shape, dtype }, with "f32", "i32" or "bool"`,
  );
}

function encodeValues(name: string, data: HostValues["data"], dtype: DType): Uint8Array {
  if (ArrayBuffer.isView(data) && dtype !== "bool" && hasOwnArrayType(dtype) && dtypeOfArray(data) === dtype)
    return bytesOf(data);
  const values = data instanceof Float32Array && !isInteger(dtype) ? data : checkedValues(name, data, dtype);
  const bytes = newArray(Uint8Array, bytesFor(dtype, values.length));
  encode(dtype, values, bytes);
  return bytes;
}

function checkedValues(name: string, data: HostValues["data"], dtype: DType): Float64Array {
  const limit = dtype === "i64" ? 2 ** 53 : 2 ** (8 * bytesFor(dtype, 1) - 1);
  const values = newArray(Float64Array, data.length);
  for (let i = 0; i < values.length; i++) {
    if (!["number", "bigint", "boolean"].includes(typeof data[i])) {
      refuse("DTYPE", `${name} has ${describeValue(data[i])} at index ${i}, where a number should be`);
    }
    values[i] = Number(data[i]);
    if (isInteger(dtype) && !(Number.isInteger(values[i]) && values[i] >= -limit && values[i] < limit)) {
      refuse("DTYPE", `${name} has ${data[i]} at index ${i}, which ${dtype} cannot hold`);
    }
  }
  return values;
}

/** Checks what a user passed, and encodes it. The bytes may be the user's own memory. */
export function toHostBytes(name: string, value: unknown, preferred?: DType): HostBytes {
  if (typeof value === "number")
    return toHostBytes(name, { data: preferred ? [value] : Float32Array.of(value), shape: [] }, preferred);
  if (typeof value !== "object" || value === null || !isHostData(value)) {
    refuse("ARGUMENT", `${name} must be { data, shape }, a typed array or a number, not ${describeValue(value)}`);
  }
  const given = (ArrayBuffer.isView(value) ? { data: value, shape: [(value as NumberArray).length] } : value) as
    | HostValues
    | HostBytes;
  if ("type" in given && given.dtype === undefined) refuse("ARGUMENT", `${name} has a "type"; call that dtype`);
  const isRaw = "bytes" in given;
  const implied = isRaw || given.dtype !== undefined ? undefined : (preferred ?? impliedDType(name, given.data));
  const owner = currentOwner();
  const { shape, dtype } = asOp(owner === undefined ? name : `${owner}: ${name}`, () => {
    const signature = { shape: checkShape(given.shape), dtype: implied ?? checkDType(given.dtype) };
    checkWholeBlocks(signature.dtype, signature.shape);
    return signature;
  });
  const [length, needed] = isRaw
    ? [given.bytes.byteLength, bytesFor(dtype, elementCount(shape))]
    : [given.data.length, elementCount(shape)];
  if (length !== needed) {
    refuse(
      "SHAPE",
      `${name} has ${length} ${isRaw ? "bytes" : "values"}, but ${dtype} of shape ${formatShape(shape)} takes ${needed}`,
    );
  }
  return { dtype, shape, bytes: isRaw ? bytesOf(given.bytes) : encodeValues(name, given.data, dtype) };
}

/** Copies even a Node Buffer, whose own `slice` does not. */
export function snapshot(bytes: Uint8Array): Uint8Array {
  const copy = newArray(Uint8Array, bytes.length);
  copy.set(bytes);
  return copy;
}

/** A larger tensor shows only the ends of each long axis. */
const MAX_UNABRIDGED_SIZE = 200;
const EDGE_ITEMS = 3;
const DIGITS = 5;

function formatNumber(value: number, dtype: DType): string {
  if (dtype === "bool") return String(value !== 0);
  if (isInteger(dtype) || !Number.isFinite(value) || (Number.isInteger(value) && Math.abs(value) < 1e7))
    return String(value);
  const isPlain = Math.abs(value) >= 1e-4 && Math.abs(value) < 10 ** DIGITS;
  return isPlain ? String(Number(value.toPrecision(DIGITS))) : value.toExponential(DIGITS - 1);
}

/** Nested rows with aligned columns, as NumPy prints them. */
function formatValues(dtype: DType, shape: readonly number[], data: ArrayLike<number>): string {
  if (data.length === 0) return "[]";
  const isShortened = data.length > MAX_UNABRIDGED_SIZE;
  let width = 0;
  const format = (axis: number, first: number): string => {
    if (axis === shape.length) {
      const text = formatNumber(data[first], dtype);
      width = Math.max(width, text.length);
      return text.padStart(width);
    }
    const [extent, stride] = [shape[axis], elementCount(shape.slice(axis + 1))];
    const run = (start: number, length: number): string[] =>
      Array.from({ length }, (_, i) => format(axis + 1, first + (start + i) * stride));
    const items =
      isShortened && extent > 2 * EDGE_ITEMS
        ? [...run(0, EDGE_ITEMS), "...", ...run(extent - EDGE_ITEMS, EDGE_ITEMS)]
        : run(0, extent);
    const depth = shape.length - 1 - axis;
    return `[${items.join(depth === 0 ? ", " : `,${"\n".repeat(Math.min(depth, 2))}${" ".repeat(axis + 1)}`)}]`;
  };
  // The first pass only measures the column width.
  format(0, 0);
  return format(0, 0);
}
