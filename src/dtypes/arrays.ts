// The typed arrays in which each dtype's values reach the user.
import { GgmlError } from "../base/errors.js";
import { bytesOf, decode } from "./codec.js";
import { type DType, LAYOUTS } from "./layout.js";

/** The values of a tensor in JavaScript. f16, bf16 and quantised types come as f32, and bool as bytes. */
export type HostArray = Float32Array | Float64Array | Int8Array | Int16Array | Int32Array | BigInt64Array | Uint8Array;

/** The typed array in which results of a dtype are returned. */
export type ArrayOf<D extends DType> = D extends "f64" | "i64"
  ? Float64Array
  : D extends "i32"
    ? Int32Array
    : D extends "i16"
      ? Int16Array
      : D extends "i8"
        ? Int8Array
        : D extends "bool"
          ? Uint8Array
          : Float32Array;

interface ArrayType<Values> {
  new (length: number): Values;
  readonly BYTES_PER_ELEMENT: number;
  readonly name: string;
}

/** The dtypes whose stored bytes are already a typed array. */
const ARRAY_TYPES = new Map<DType, ArrayType<HostArray>>([
  ["f32", Float32Array],
  ["f64", Float64Array],
  ["i8", Int8Array],
  ["i16", Int16Array],
  ["i32", Int32Array],
  ["i64", BigInt64Array],
  ["bool", Uint8Array],
]);

const DTYPES_BY_TAG = new Map<unknown, DType>([...ARRAY_TYPES].map(([dtype, type]) => [type.name, dtype]));

/** Uses the array's tag, since `instanceof` fails for arrays from another realm. */
export function dtypeOfArray(array: unknown): DType | undefined {
  return ArrayBuffer.isView(array) ? DTYPES_BY_TAG.get(Reflect.get(array, Symbol.toStringTag)) : undefined;
}

export function hasOwnArrayType(dtype: DType): boolean {
  return ARRAY_TYPES.has(dtype);
}

/** Allocates a zeroed array of a length that the user chose, so a failure is an OUT_OF_MEMORY error. */
export function newArray<Values>(type: ArrayType<Values>, length: number): Values {
  try {
    return new type(length);
  } catch (cause) {
    const size = `${length * type.BYTES_PER_ELEMENT} bytes`;
    throw new GgmlError("OUT_OF_MEMORY", `cannot allocate ${size} for one array; take a part at a time`, { cause });
  }
}

/** A zeroed array for `length` decoded values of a dtype. */
export function allocateArray(dtype: DType, length: number): HostArray {
  return newArray(ARRAY_TYPES.get(dtype) ?? Float32Array, length);
}

/** Decodes whole blocks into a new array, which shares no memory with `bytes`. */
export function decodeToArray(dtype: DType, bytes: Uint8Array): HostArray {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  if (bytes.length % blockBytes !== 0) {
    throw new GgmlError("ARGUMENT", `${dtype} is stored in units of ${blockBytes} bytes, but got ${bytes.length}`);
  }
  const array = allocateArray(dtype, (bytes.length / blockBytes) * blockLength);
  if (hasOwnArrayType(dtype)) bytesOf(array).set(bytes);
  else decode(dtype, bytes, array as Float32Array);
  return array;
}
