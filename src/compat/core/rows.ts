import { decode, encode } from "../../dtypes/codec.js";
import { bytesFor, type DType } from "../../dtypes/layout.js";
import { bytesAt, floatsAt } from "./arguments.js";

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
