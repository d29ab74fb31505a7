// ggml-backend.h: moving bytes in and out of tensors. The asynchronous forms have finished when they return.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { sameShape } from "../../graph/layout.js";
import { bytesAt } from "../core/arguments.js";
import { checkBackend, type GgmlBackend } from "../core/backend.js";
import { copyBytes, writeBytes } from "../core/buffer.js";
import { checkTensor, type GgmlTensor } from "../tensor.js";

type Transfer = [tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number];
/** `n_copies` pieces of `size` bytes, with a stride on each side. */
type Transfer2d = [...Transfer, n_copies: number, stride_tensor: number, stride_data: number];

function checkRange(caller: string, tensor: GgmlTensor, offset: number, size: number): void {
  const { byteLength } = checkTensor(caller, tensor);
  if ([offset, size].every((bytes) => Number.isSafeInteger(bytes) && bytes >= 0) && offset + size <= byteLength) return;
  throw new GgmlError("INDEX", `${caller}: ${size} bytes from ${offset} lie outside the ${byteLength} of ${tensor}`);
}

/** Checks the whole transfer before it moves any piece. */
function forEachPiece(caller: string, transfer: Transfer2d, move: (bytes: Uint8Array, offset: number) => void): void {
  const [tensor, data, offset, size, copies, tensorStride, dataStride] = transfer;
  if (checkInteger([caller, "n_copies"], copies, 0) === 0) return;
  checkRange(caller, tensor, offset, size);
  checkRange(caller, tensor, offset + (copies - 1) * checkInteger([caller, "stride_tensor"], tensorStride, 0), size);
  const bytes = bytesAt(caller, data, (copies - 1) * checkInteger([caller, "stride_data"], dataStride, 0) + size);
  for (let i = 0; i < copies; i++)
    move(bytes.subarray(i * dataStride, i * dataStride + size), offset + i * tensorStride);
}

function set(caller: string, ...transfer: Transfer2d): void {
  forEachPiece(caller, transfer, (bytes, offset) =>
    writeBytes(caller, transfer[0], { offset, size: bytes.length }, (piece, at) =>
      piece.set(bytes.subarray(at, at + piece.length)),
    ),
  );
}

function get(caller: string, ...transfer: Transfer2d): void {
  const [tensor] = transfer;
  forEachPiece(caller, transfer, (bytes, offset) => tensor.readable(caller).read(bytes, tensor.view_offs + offset));
}

export function ggml_backend_tensor_set(tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number): void {
  set("ggml_backend_tensor_set", tensor, data, offset, size, 1, 0, 0);
}

export function ggml_backend_tensor_get(tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number): void {
  get("ggml_backend_tensor_get", tensor, data, offset, size, 1, 0, 0);
}

export function ggml_backend_tensor_set_2d(...transfer: Transfer2d): void {
  set("ggml_backend_tensor_set_2d", ...transfer);
}

export function ggml_backend_tensor_get_2d(...transfer: Transfer2d): void {
  get("ggml_backend_tensor_get_2d", ...transfer);
}

export function ggml_backend_tensor_memset(tensor: GgmlTensor, value: number, offset: number, size: number): void {
  checkRange("ggml_backend_tensor_memset", tensor, offset, size);
  writeBytes("ggml_backend_tensor_memset", tensor, { offset, size }, (piece) => piece.fill(value));
}

export function ggml_backend_tensor_copy(src: GgmlTensor, dst: GgmlTensor): void {
  const caller = "ggml_backend_tensor_copy";
  const { type, ne, nb } = checkTensor(caller, src);
  if (checkTensor(caller, dst).type !== type || !sameShape(dst.ne, ne) || !sameShape(dst.nb, nb)) {
    const layouts = `${src} nb[${nb}] and ${dst} nb[${dst.nb}]`;
    throw new GgmlError("SHAPE", `${caller}: ${layouts} differ in layout; ggml_cpy converts between layouts`);
  }
  copyBytes(caller, src, dst);
}

export function ggml_backend_tensor_set_async(backend: GgmlBackend<unknown>, ...transfer: Transfer): void {
  checkBackend("ggml_backend_tensor_set_async", backend);
  ggml_backend_tensor_set(...transfer);
}

export function ggml_backend_tensor_get_async(backend: GgmlBackend<unknown>, ...transfer: Transfer): void {
  checkBackend("ggml_backend_tensor_get_async", backend);
  ggml_backend_tensor_get(...transfer);
}

export function ggml_backend_tensor_set_2d_async(backend: GgmlBackend<unknown>, ...transfer: Transfer2d): void {
  checkBackend("ggml_backend_tensor_set_2d_async", backend);
  ggml_backend_tensor_set_2d(...transfer);
}

export function ggml_backend_tensor_get_2d_async(backend: GgmlBackend<unknown>, ...transfer: Transfer2d): void {
  checkBackend("ggml_backend_tensor_get_2d_async", backend);
  ggml_backend_tensor_get_2d(...transfer);
}

export function ggml_backend_tensor_copy_async(
  backend_src: GgmlBackend<unknown>,
  backend_dst: GgmlBackend<unknown>,
  src: GgmlTensor,
  dst: GgmlTensor,
): void {
  for (const backend of [backend_src, backend_dst]) checkBackend("ggml_backend_tensor_copy_async", backend);
  ggml_backend_tensor_copy(src, dst);
}
