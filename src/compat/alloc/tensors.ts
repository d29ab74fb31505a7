// ggml-alloc.h: giving memory to tensors that outlive a graph.
import { GgmlError } from "../../base/errors.js";
import { ggml_backend_tensor_alloc } from "../backend/buffers.js";
import { GGML_STATUS_SUCCESS } from "../constants.js";
import { checkContext, type GgmlContext } from "../context.js";
import { checkBackend, type GgmlBackend } from "../core/backend.js";
import { ALIGNMENT, bufferFor, checkBuffer, type GgmlBuffer, paddedSize, totalSize } from "../core/buffer.js";
import { checkBufferType, type GgmlBufferType } from "../core/device.js";
import type { GgmlTensor } from "../tensor.js";

/** C's `struct ggml_tallocr`. */
export interface GgmlTensorAllocator {
  readonly buffer: GgmlBuffer;
  readonly base: number;
  readonly alignment: number;
  offset: number;
}

export function ggml_tallocr_new(buffer: GgmlBuffer): GgmlTensorAllocator {
  return { buffer: checkBuffer("ggml_tallocr_new", buffer), base: 0, alignment: ALIGNMENT, offset: 0 };
}

export function ggml_tallocr_alloc(talloc: GgmlTensorAllocator, tensor: GgmlTensor): number {
  if (typeof talloc?.offset !== "number") {
    throw new GgmlError("ARGUMENT", "ggml_tallocr_alloc: expected an allocator from ggml_tallocr_new");
  }
  ggml_backend_tensor_alloc(talloc.buffer, tensor, talloc.offset);
  talloc.offset += paddedSize(tensor);
  return GGML_STATUS_SUCCESS;
}

function withoutMemory(caller: string, ctx: GgmlContext): GgmlTensor[] {
  return checkContext(caller, ctx).tensors.filter((tensor) => tensor.view_src === null && tensor.storage === undefined);
}

export function ggml_backend_alloc_ctx_tensors_from_buft_size(ctx: GgmlContext, buft: GgmlBufferType): number {
  const caller = "ggml_backend_alloc_ctx_tensors_from_buft_size";
  checkBufferType(caller, buft);
  return totalSize(withoutMemory(caller, ctx));
}

/** Null if every tensor has memory already. */
export function ggml_backend_alloc_ctx_tensors_from_buft(ctx: GgmlContext, buft: GgmlBufferType): GgmlBuffer | null {
  const caller = "ggml_backend_alloc_ctx_tensors";
  const tensors = withoutMemory(caller, ctx);
  return tensors.length === 0 ? null : bufferFor(checkBufferType(caller, buft), tensors);
}

export function ggml_backend_alloc_ctx_tensors(ctx: GgmlContext, backend: GgmlBackend<unknown>): GgmlBuffer | null {
  const { bufferType } = checkBackend("ggml_backend_alloc_ctx_tensors", backend).device;
  return ggml_backend_alloc_ctx_tensors_from_buft(ctx, bufferType);
}
