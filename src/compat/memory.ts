// ggml-backend.h: buffers, and moving bytes in and out of tensors.
import { GgmlError } from "../base/errors.js";
import { roundUp } from "../base/free-ranges.js";
import { bytesOf } from "../dtypes/codec.js";
import { checkBackend, type GgmlBackend, type GgmlBufferType } from "./backend.js";
import { GgmlBuffer } from "./buffer.js";
import { checkContext, type GgmlContext } from "./context.js";
import { checkTensor, type GgmlTensor } from "./tensor.js";

export const ALIGNMENT = 64;

export function ggml_backend_get_default_buffer_type(backend: GgmlBackend): GgmlBufferType {
  return checkBackend("ggml_backend_get_default_buffer_type", backend).bufferType;
}

export function ggml_backend_alloc_ctx_tensors_from_buft(ctx: GgmlContext, buft: GgmlBufferType): GgmlBuffer | null {
  const { tensors } = checkContext("ggml_backend_alloc_ctx_tensors", ctx);
  const bare = tensors.filter((tensor) => tensor.view_src === null && tensor.storage === undefined);
  if (bare.length === 0) return null;
  const buffer = new GgmlBuffer(
    buft,
    bare.reduce((size, tensor) => size + roundUp(tensor.byteLength, ALIGNMENT), 0),
  );
  try {
    for (const tensor of bare) buffer.add(tensor);
  } catch (error) {
    buffer.release();
    throw error;
  }
  return buffer;
}

export function ggml_backend_alloc_ctx_tensors(ctx: GgmlContext, backend: GgmlBackend): GgmlBuffer | null {
  return ggml_backend_alloc_ctx_tensors_from_buft(ctx, ggml_backend_get_default_buffer_type(backend));
}

export function ggml_backend_buffer_free(buffer: GgmlBuffer | null): void {
  buffer?.release();
}

export function ggml_backend_buffer_set_usage(buffer: GgmlBuffer, usage: number): void {
  buffer.usage = usage;
}

function checkTransfer(
  caller: string,
  tensor: GgmlTensor,
  data: ArrayBufferView,
  offset: number,
  size: number,
): Uint8Array {
  const { byteLength } = checkTensor(caller, tensor);
  if (!ArrayBuffer.isView(data)) throw new GgmlError("ARGUMENT", `${caller}: the data must be a typed array`);
  if (![offset, size].every((bytes) => Number.isSafeInteger(bytes) && bytes >= 0) || offset + size > byteLength) {
    throw new GgmlError("INDEX", `${caller}: ${size} bytes from ${offset} lie outside the ${byteLength} of ${tensor}`);
  }
  if (size > data.byteLength)
    throw new GgmlError("INDEX", `${caller}: the size is ${size} bytes, but the array has ${data.byteLength}`);
  return bytesOf(data).subarray(0, size);
}

export function ggml_backend_tensor_set(tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number): void {
  const bytes = checkTransfer("ggml_backend_tensor_set", tensor, data, offset, size);
  tensor
    .allocated("ggml_backend_tensor_set")
    .bytes(tensor.view_offs + offset, size)
    .set(bytes);
  tensor.source.isSet = true;
}

export function ggml_backend_tensor_get(tensor: GgmlTensor, data: ArrayBufferView, offset: number, size: number): void {
  const bytes = checkTransfer("ggml_backend_tensor_get", tensor, data, offset, size);
  tensor.readable("ggml_backend_tensor_get").read(bytes, tensor.view_offs + offset);
}
