// ggml-cpu.h: reading and writing single elements, through any view, with bounds checks. Programs call these in loops
// over every element, so the paths for common types allocate nothing.
import type { Storage } from "../../backends/storage.js";
import { GgmlError } from "../../base/errors.js";
import { dataViewOf, decode, encode } from "../../dtypes/codec.js";
import { fromBf16Bits, fromF16Bits, toBf16Bits, toF16Bits } from "../../dtypes/half.js";
import { isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { GGML_TYPE_BF16, GGML_TYPE_F16, GGML_TYPE_F32, GGML_TYPE_I32 } from "../constants.js";
import { checkContext, denseTensor, type GgmlContext } from "../core/builder.js";
import { bestDevice } from "../core/device.js";
import { allocateStorage, checkTensor, fillElements, type GgmlTensor } from "../core/tensor.js";

export function ggml_new_f32(ctx: GgmlContext, value: number): GgmlTensor {
  return scalar("ggml_new_f32", ctx, GGML_TYPE_F32, value);
}

export function ggml_new_i32(ctx: GgmlContext, value: number): GgmlTensor {
  return scalar("ggml_new_i32", ctx, GGML_TYPE_I32, value);
}

export function ggml_set_f32(tensor: GgmlTensor, value: number): GgmlTensor {
  return fill("ggml_set_f32", tensor, value);
}

export function ggml_set_i32(tensor: GgmlTensor, value: number): GgmlTensor {
  return fill("ggml_set_i32", tensor, Math.trunc(value));
}

export function ggml_get_f32_1d(tensor: GgmlTensor, i: number): number {
  return Math.fround(getFlat("ggml_get_f32_1d", tensor, i));
}

export function ggml_set_f32_1d(tensor: GgmlTensor, i: number, value: number): void {
  setFlat("ggml_set_f32_1d", tensor, i, value);
}

export function ggml_get_i32_1d(tensor: GgmlTensor, i: number): number {
  return getFlat("ggml_get_i32_1d", tensor, i) | 0;
}

export function ggml_set_i32_1d(tensor: GgmlTensor, i: number, value: number): void {
  setFlat("ggml_set_i32_1d", tensor, i, Math.trunc(value));
}

export function ggml_get_f32_nd(tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  return Math.fround(getElement("ggml_get_f32_nd", checkTensor("ggml_get_f32_nd", tensor), i0, i1, i2, i3));
}

export function ggml_set_f32_nd(
  tensor: GgmlTensor,
  i0: number,
  i1: number,
  i2: number,
  i3: number,
  value: number,
): void {
  setElement("ggml_set_f32_nd", checkTensor("ggml_set_f32_nd", tensor), i0, i1, i2, i3, value);
}

export function ggml_get_i32_nd(tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  return getElement("ggml_get_i32_nd", checkTensor("ggml_get_i32_nd", tensor), i0, i1, i2, i3) | 0;
}

export function ggml_set_i32_nd(
  tensor: GgmlTensor,
  i0: number,
  i1: number,
  i2: number,
  i3: number,
  value: number,
): void {
  setElement("ggml_set_i32_nd", checkTensor("ggml_set_i32_nd", tensor), i0, i1, i2, i3, Math.trunc(value));
}

/** Allocates even in a `no_alloc` context, where C aborts. */
function scalar(caller: string, ctx: GgmlContext, type: number, value: number): GgmlTensor {
  const tensor = checkContext(caller, ctx).adopt(denseTensor(type, [1]));
  if (tensor.storage === undefined) allocateStorage(tensor, bestDevice());
  return fill(caller, tensor, value);
}

function fill(caller: string, tensor: GgmlTensor, value: number): GgmlTensor {
  checkNotQuantized(caller, checkTensor(caller, tensor));
  const element = new Uint8Array(LAYOUTS[tensor.dtype].blockBytes);
  encode(tensor.dtype, Float64Array.of(value), element);
  return fillElements(caller, tensor, element);
}

/** The row that a flat index lies in. */
function rowOf(caller: string, tensor: GgmlTensor, i: number): number {
  const { ne } = checkTensor(caller, tensor);
  if (Number.isInteger(i) && i >= 0 && i < ne[0] * ne[1] * ne[2] * ne[3]) return Math.floor(i / ne[0]);
  throw new GgmlError("INDEX", `${caller}: element ${String(i)} lies outside ${tensor}`);
}

function getFlat(caller: string, tensor: GgmlTensor, i: number): number {
  const row = rowOf(caller, tensor, i);
  const { ne } = tensor;
  const plane = Math.floor(row / ne[1]);
  const i3 = Math.floor(plane / ne[2]);
  return getElement(caller, tensor, i - row * ne[0], row - plane * ne[1], plane - i3 * ne[2], i3);
}

function setFlat(caller: string, tensor: GgmlTensor, i: number, value: number): void {
  const row = rowOf(caller, tensor, i);
  const { ne } = tensor;
  const plane = Math.floor(row / ne[1]);
  const i3 = Math.floor(plane / ne[2]);
  setElement(caller, tensor, i - row * ne[0], row - plane * ne[1], plane - i3 * ne[2], i3, value);
}

function getElement(caller: string, tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  checkIndex(caller, tensor, i0, i1, i2, i3);
  const storage = tensor.readable(caller);
  const at = offsetOf(tensor, i0, i1, i2, i3);
  const { root } = tensor;
  switch (tensor.type) {
    case GGML_TYPE_F32:
      return windowAt(root, storage, at).getFloat32(at % WINDOW_BYTES, true);
    case GGML_TYPE_I32:
      return windowAt(root, storage, at).getInt32(at % WINDOW_BYTES, true);
    case GGML_TYPE_F16:
      return fromF16Bits(windowAt(root, storage, at).getUint16(at % WINDOW_BYTES, true));
    case GGML_TYPE_BF16:
      return fromBf16Bits(windowAt(root, storage, at).getUint16(at % WINDOW_BYTES, true));
    default:
      return decodeElement(storage, tensor, [i0, i1, i2, i3]);
  }
}

function setElement(
  caller: string,
  tensor: GgmlTensor,
  i0: number,
  i1: number,
  i2: number,
  i3: number,
  value: number,
): void {
  checkIndex(caller, tensor, i0, i1, i2, i3);
  const storage = tensor.allocated(caller);
  const at = offsetOf(tensor, i0, i1, i2, i3);
  const { root } = tensor;
  switch (tensor.type) {
    case GGML_TYPE_F32:
      windowAt(root, storage, at).setFloat32(at % WINDOW_BYTES, value, true);
      break;
    case GGML_TYPE_I32:
      windowAt(root, storage, at).setInt32(at % WINDOW_BYTES, value, true);
      break;
    case GGML_TYPE_F16:
      windowAt(root, storage, at).setUint16(at % WINDOW_BYTES, toF16Bits(value), true);
      break;
    case GGML_TYPE_BF16:
      windowAt(root, storage, at).setUint16(at % WINDOW_BYTES, toBf16Bits(value), true);
      break;
    default:
      checkNotQuantized(caller, tensor);
      encode(tensor.dtype, Float64Array.of(value), storage.bytes(at, LAYOUTS[tensor.dtype].blockBytes));
  }
  tensor.source.isSet = true;
}

/** A root may outgrow a DataView, so it is accessed in windows. No unquantised element straddles two. */
const WINDOW_BYTES = 2 ** 30;

function windowAt(root: GgmlTensor, storage: Storage, at: number): DataView {
  storage.unpack();
  storage.dropMirror();
  const index = Math.floor(at / WINDOW_BYTES);
  root.elements ??= [];
  root.elements[index] ??= dataViewOf(
    storage.bytes(index * WINDOW_BYTES, Math.min(WINDOW_BYTES, storage.byteLength - index * WINDOW_BYTES)),
  );
  return root.elements[index];
}

function checkIndex(caller: string, tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): void {
  const { ne } = tensor;
  const areIntegers = Number.isInteger(i0) && Number.isInteger(i1) && Number.isInteger(i2) && Number.isInteger(i3);
  if (areIntegers && Math.min(i0, i1, i2, i3) >= 0 && i0 < ne[0] && i1 < ne[1] && i2 < ne[2] && i3 < ne[3]) return;
  throw new GgmlError("INDEX", `${caller}: element [${[i0, i1, i2, i3]}] lies outside ${tensor}`);
}

function checkNotQuantized(caller: string, tensor: GgmlTensor): void {
  if (!isQuantized(tensor.dtype)) return;
  const advice = "encode whole rows with ggml_get_type_traits(type).from_float_ref, or with ggml_cpy";
  throw new GgmlError("DTYPE", `${caller}: the elements of ${tensor} cannot be set one by one; ${advice}`);
}

function offsetOf({ nb, view_offs }: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  return view_offs + i0 * nb[0] + i1 * nb[1] + i2 * nb[2] + i3 * nb[3];
}

/** The slow path for any type: decodes the block that holds the element. */
function decodeElement(storage: Storage, { dtype, layout }: GgmlTensor, index: readonly number[]): number {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const element = index.reduce((sum, i, axis) => sum + i * layout.strides[3 - axis], layout.offset);
  const [bytes, values] = [new Uint8Array(blockBytes), new Float64Array(blockLength)];
  storage.read(bytes, Math.floor(element / blockLength) * blockBytes);
  decode(dtype, bytes, values);
  return values[element % blockLength];
}
