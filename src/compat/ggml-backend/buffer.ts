// ggml-backend.h: buffer types, buffers, and moving bytes in and out of tensors. An address is an offset from the start
// of its buffer. The `_async` transfers are complete when they return.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { sameShape } from "../../graph/layout.js";
import { GGML_STATUS_SUCCESS } from "../constants.js";
import { bytesAt } from "../core/arguments.js";
import { checkBackend, type GgmlBackend } from "../core/backend.js";
import { bestDevice, checkBufferType, type GgmlBufferType, type GgmlDevice } from "../core/device.js";
import {
  ALIGNMENT,
  checkBuffer,
  checkTensor,
  copyBytes,
  GgmlBuffer,
  type GgmlTensor,
  writeBytes,
} from "../core/tensor.js";

const MAX_WASM_BYTES = 2 ** 32;

export function ggml_backend_cpu_buffer_type(): GgmlBufferType {
  return bestDevice().bufferType;
}

export function ggml_backend_buft_get_device(buft: GgmlBufferType): GgmlDevice {
  return checkBufferType("ggml_backend_buft_get_device", buft).device;
}

export function ggml_backend_buft_name(buft: GgmlBufferType): string {
  return checkBufferType("ggml_backend_buft_name", buft).device.name;
}

/** Memory is allocated only as tensors are placed in the buffer. */
export function ggml_backend_buft_alloc_buffer(buft: GgmlBufferType, size: number): GgmlBuffer {
  const caller = "ggml_backend_buft_alloc_buffer";
  return new GgmlBuffer(checkBufferType(caller, buft), checkInteger([caller, "size"], size, 0));
}

export function ggml_backend_buft_get_alignment(buft: GgmlBufferType): number {
  checkBufferType("ggml_backend_buft_get_alignment", buft);
  return ALIGNMENT;
}

export function ggml_backend_buft_get_max_size(buft: GgmlBufferType): number {
  const { name } = checkBufferType("ggml_backend_buft_get_max_size", buft).device;
  return name === "wasm" ? MAX_WASM_BYTES : Number.MAX_SAFE_INTEGER;
}

export function ggml_backend_buft_get_alloc_size(buft: GgmlBufferType, tensor: GgmlTensor): number {
  checkBufferType("ggml_backend_buft_get_alloc_size", buft);
  return checkTensor("ggml_backend_buft_get_alloc_size", tensor).byteLength;
}

export function ggml_backend_buft_is_host(buft: GgmlBufferType): boolean {
  checkBufferType("ggml_backend_buft_is_host", buft);
  return true;
}

/** Kernels cannot address a caller's array, so each tensor placed in this buffer gets a copy of its bytes. */
export function ggml_backend_cpu_buffer_from_ptr(ptr: ArrayBufferView, size: number): GgmlBuffer {
  const host = bytesAt("ggml_backend_cpu_buffer_from_ptr", ptr, size);
  return Object.assign(new GgmlBuffer(ggml_backend_cpu_buffer_type(), size), { host });
}

export function ggml_backend_buffer_free(buffer: GgmlBuffer | null): void {
  if (buffer !== null && !buffer?.isFreed) checkBuffer("ggml_backend_buffer_free", buffer).free("owner");
}

export function ggml_backend_buffer_get_type(buffer: GgmlBuffer): GgmlBufferType {
  return checkBuffer("ggml_backend_buffer_get_type", buffer).type;
}

export function ggml_backend_buffer_name(buffer: GgmlBuffer): string {
  return ggml_backend_buft_name(checkBuffer("ggml_backend_buffer_name", buffer).type);
}

/** Always 0, so that `base + offset` suits `ggml_backend_tensor_alloc`. */
export function ggml_backend_buffer_get_base(buffer: GgmlBuffer): number {
  checkBuffer("ggml_backend_buffer_get_base", buffer);
  return 0;
}

export function ggml_backend_buffer_get_size(buffer: GgmlBuffer): number {
  return checkBuffer("ggml_backend_buffer_get_size", buffer).size;
}

export function ggml_backend_buffer_get_alignment(buffer: GgmlBuffer): number {
  return ggml_backend_buft_get_alignment(checkBuffer("ggml_backend_buffer_get_alignment", buffer).type);
}

export function ggml_backend_buffer_get_max_size(buffer: GgmlBuffer): number {
  return ggml_backend_buft_get_max_size(checkBuffer("ggml_backend_buffer_get_max_size", buffer).type);
}

export function ggml_backend_buffer_get_alloc_size(buffer: GgmlBuffer, tensor: GgmlTensor): number {
  return ggml_backend_buft_get_alloc_size(checkBuffer("ggml_backend_buffer_get_alloc_size", buffer).type, tensor);
}

export function ggml_backend_buffer_is_host(buffer: GgmlBuffer): boolean {
  return ggml_backend_buft_is_host(checkBuffer("ggml_backend_buffer_is_host", buffer).type);
}

/** With `GGML_BACKEND_BUFFER_USAGE_WEIGHTS`, a matrix that a graph uses only in matmuls is packed in place. */
export function ggml_backend_buffer_set_usage(buffer: GgmlBuffer, usage: number): void {
  checkBuffer("ggml_backend_buffer_set_usage", buffer).usage = usage;
}

export function ggml_backend_buffer_get_usage(buffer: GgmlBuffer): number {
  return checkBuffer("ggml_backend_buffer_get_usage", buffer).usage;
}

export function ggml_backend_buffer_clear(buffer: GgmlBuffer, value: number): void {
  checkBuffer("ggml_backend_buffer_clear", buffer).clearValue = value;
  for (const tensor of buffer.tensors) if (tensor.storage !== undefined) buffer.fill(tensor);
}

/** As on C's CPU backend, there is nothing to do. */
export function ggml_backend_buffer_reset(buffer: GgmlBuffer): void {
  checkBuffer("ggml_backend_buffer_reset", buffer);
}

/** As on C's CPU backend, there is nothing to do. */
export function ggml_backend_buffer_init_tensor(buffer: GgmlBuffer, tensor: GgmlTensor): number {
  checkBuffer("ggml_backend_buffer_init_tensor", buffer);
  checkTensor("ggml_backend_buffer_init_tensor", tensor);
  return GGML_STATUS_SUCCESS;
}

/** A view finds its memory through `view_src`, so this only checks that there is some. */
export function ggml_backend_view_init(tensor: GgmlTensor): number {
  if (checkTensor("ggml_backend_view_init", tensor).buffer === null) tensor.allocated("ggml_backend_view_init");
  return GGML_STATUS_SUCCESS;
}

/** `addr` is an offset in the buffer, or an array that starts with the tensor's bytes. Tensors never overlap. */
export function ggml_backend_tensor_alloc(
  buffer: GgmlBuffer,
  tensor: GgmlTensor,
  addr: number | ArrayBufferView,
): number {
  const caller = "ggml_backend_tensor_alloc";
  const { size, host } = checkBuffer(caller, buffer);
  const { byteLength, view_src, storage } = checkTensor(caller, tensor);
  if (view_src !== null || storage !== undefined) {
    throw new GgmlError("USAGE", `${caller}: ${tensor} ${view_src ? "is a view" : "has memory already"}`);
  }
  if (typeof addr === "number" && checkInteger([caller, "addr"], addr, 0) + byteLength > size) {
    const reason = `the ${byteLength} bytes of ${tensor} do not fit at ${addr} in a buffer of ${size}`;
    throw new GgmlError("OUT_OF_MEMORY", `${caller}: ${reason}`);
  }
  const bytes = typeof addr === "number" ? host?.subarray(addr) : bytesAt(caller, addr, byteLength);
  buffer.add(tensor);
  if (bytes) writeBytes(caller, tensor, {}, (chunk, at) => chunk.set(bytes.subarray(at, at + chunk.length)));
  return GGML_STATUS_SUCCESS;
}

type Transfer = [tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number];
/** `n_copies` ranges of `size` bytes, with a stride on each side. */
type Transfer2d = [...Transfer, n_copies: number, stride_tensor: number, stride_data: number];

export function ggml_backend_tensor_set(tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number): void {
  setBytes("ggml_backend_tensor_set", tensor, data, offset, size, 1, 0, 0);
}

export function ggml_backend_tensor_get(tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number): void {
  getBytes("ggml_backend_tensor_get", tensor, data, offset, size, 1, 0, 0);
}

export function ggml_backend_tensor_set_2d(...transfer: Transfer2d): void {
  setBytes("ggml_backend_tensor_set_2d", ...transfer);
}

export function ggml_backend_tensor_get_2d(...transfer: Transfer2d): void {
  getBytes("ggml_backend_tensor_get_2d", ...transfer);
}

export function ggml_backend_tensor_memset(tensor: GgmlTensor, value: number, offset: number, size: number): void {
  checkRange("ggml_backend_tensor_memset", tensor, offset, size);
  writeBytes("ggml_backend_tensor_memset", tensor, { offset, size }, (chunk) => chunk.fill(value));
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

function setBytes(caller: string, ...transfer: Transfer2d): void {
  forEachCopy(caller, transfer, (bytes, offset) =>
    writeBytes(caller, transfer[0], { offset, size: bytes.length }, (chunk, at) =>
      chunk.set(bytes.subarray(at, at + chunk.length)),
    ),
  );
}

function getBytes(caller: string, ...transfer: Transfer2d): void {
  const [tensor] = transfer;
  forEachCopy(caller, transfer, (bytes, offset) => tensor.readable(caller).read(bytes, tensor.view_offs + offset));
}

/** Checks the whole transfer before moving any of it. */
function forEachCopy(caller: string, transfer: Transfer2d, move: (bytes: Uint8Array, offset: number) => void): void {
  const [tensor, data, offset, size, copies, tensorStride, dataStride] = transfer;
  if (checkInteger([caller, "n_copies"], copies, 0) === 0) return;
  checkRange(caller, tensor, offset, size);
  checkRange(caller, tensor, offset + (copies - 1) * checkInteger([caller, "stride_tensor"], tensorStride, 0), size);
  const bytes = bytesAt(caller, data, (copies - 1) * checkInteger([caller, "stride_data"], dataStride, 0) + size);
  for (let i = 0; i < copies; i++)
    move(bytes.subarray(i * dataStride, i * dataStride + size), offset + i * tensorStride);
}

function checkRange(caller: string, tensor: GgmlTensor, offset: number, size: number): void {
  const { byteLength } = checkTensor(caller, tensor);
  if ([offset, size].every((bytes) => Number.isSafeInteger(bytes) && bytes >= 0) && offset + size <= byteLength) return;
  throw new GgmlError("INDEX", `${caller}: ${size} bytes from ${offset} lie outside the ${byteLength} of ${tensor}`);
}
