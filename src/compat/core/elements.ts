// One element at a time, by its byte offset in its root. Loops call this for every element, so it allocates nothing.
import type { Storage } from "../../backends/storage.js";
import { GgmlError } from "../../base/errors.js";
import { dataViewOf, decode, encode } from "../../dtypes/codec.js";
import { fromBf16Bits, fromF16Bits, toBf16Bits, toF16Bits } from "../../dtypes/half.js";
import { isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { GGML_TYPE_BF16, GGML_TYPE_F16, GGML_TYPE_F32, GGML_TYPE_I32 } from "../constants.js";
import type { GgmlTensor } from "../tensor.js";

/** A root can be longer than the longest view, so it is seen in windows, which no plain element straddles. */
const WINDOW = 2 ** 30;

function windowAt(root: GgmlTensor, storage: Storage, at: number): DataView {
  storage.unpack();
  storage.dropMirror();
  const index = Math.floor(at / WINDOW);
  root.elements ??= [];
  root.elements[index] ??= dataViewOf(
    storage.bytes(index * WINDOW, Math.min(WINDOW, storage.byteLength - index * WINDOW)),
  );
  return root.elements[index];
}

function checkIndex(caller: string, tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): void {
  const { ne } = tensor;
  const isWhole = Number.isInteger(i0) && Number.isInteger(i1) && Number.isInteger(i2) && Number.isInteger(i3);
  if (isWhole && Math.min(i0, i1, i2, i3) >= 0 && i0 < ne[0] && i1 < ne[1] && i2 < ne[2] && i3 < ne[3]) return;
  throw new GgmlError("INDEX", `${caller}: element [${[i0, i1, i2, i3]}] lies outside ${tensor}`);
}

function offsetOf({ nb, view_offs }: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  return view_offs + i0 * nb[0] + i1 * nb[1] + i2 * nb[2] + i3 * nb[3];
}

/** For any type, by way of the block that the element is in. */
function decodeElement(storage: Storage, { dtype, layout }: GgmlTensor, index: readonly number[]): number {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const element = index.reduce((sum, i, axis) => sum + i * layout.strides[3 - axis], layout.offset);
  const [bytes, values] = [new Uint8Array(blockBytes), new Float64Array(blockLength)];
  storage.read(bytes, Math.floor(element / blockLength) * blockBytes);
  decode(dtype, bytes, values);
  return values[element % blockLength];
}

export function getElement(caller: string, tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  checkIndex(caller, tensor, i0, i1, i2, i3);
  const storage = tensor.readable(caller);
  const at = offsetOf(tensor, i0, i1, i2, i3);
  const { root } = tensor;
  switch (tensor.type) {
    case GGML_TYPE_F32:
      return windowAt(root, storage, at).getFloat32(at % WINDOW, true);
    case GGML_TYPE_I32:
      return windowAt(root, storage, at).getInt32(at % WINDOW, true);
    case GGML_TYPE_F16:
      return fromF16Bits(windowAt(root, storage, at).getUint16(at % WINDOW, true));
    case GGML_TYPE_BF16:
      return fromBf16Bits(windowAt(root, storage, at).getUint16(at % WINDOW, true));
    default:
      return decodeElement(storage, tensor, [i0, i1, i2, i3]);
  }
}

export function checkPlain(caller: string, tensor: GgmlTensor): void {
  if (!isQuantized(tensor.dtype)) return;
  const advice = "encode whole rows with ggml_get_type_traits(type).from_float_ref, or with ggml_cpy";
  throw new GgmlError("DTYPE", `${caller}: the elements of ${tensor} cannot be set one by one; ${advice}`);
}

export function setElement(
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
      windowAt(root, storage, at).setFloat32(at % WINDOW, value, true);
      break;
    case GGML_TYPE_I32:
      windowAt(root, storage, at).setInt32(at % WINDOW, value, true);
      break;
    case GGML_TYPE_F16:
      windowAt(root, storage, at).setUint16(at % WINDOW, toF16Bits(value), true);
      break;
    case GGML_TYPE_BF16:
      windowAt(root, storage, at).setUint16(at % WINDOW, toBf16Bits(value), true);
      break;
    default:
      checkPlain(caller, tensor);
      encode(tensor.dtype, Float64Array.of(value), storage.bytes(at, LAYOUTS[tensor.dtype].blockBytes));
  }
  tensor.source.isSet = true;
}
