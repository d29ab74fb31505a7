/** `ggml-ts/compat`: ggml's C API under its own names, so that a C program ports line by line. */
export { type ErrorCode, GgmlError } from "../base/errors.js";
export * from "./alloc/graphs.js";
export * from "./alloc/tensors.js";
export * from "./backend/backends.js";
export * from "./backend/buffers.js";
export * from "./backend/comparing.js";
export * from "./backend/devices.js";
export * from "./backend/events.js";
export * from "./backend/registry.js";
export * from "./backend/scheduling.js";
export * from "./backend/transfers.js";
export * from "./constants.js";
export {
  type GgmlContext,
  type GgmlInitParams,
  ggml_dup_tensor,
  ggml_new_tensor,
  ggml_new_tensor_1d,
  ggml_new_tensor_2d,
  ggml_new_tensor_3d,
  ggml_new_tensor_4d,
} from "./context.js";
export type { GgmlGraphAllocator } from "./core/allocator.js";
export type { Ref } from "./core/arguments.js";
export type { GgmlAbortCallback, GgmlBackend } from "./core/backend.js";
export type { GgmlBuffer } from "./core/buffer.js";
export type { GgmlBufferType, GgmlDevice, GgmlRegistry } from "./core/device.js";
export type { GgmlGraph } from "./core/graph.js";
export type { GgmlLogCallback } from "./core/log.js";
export type { GgmlScheduler } from "./core/scheduler.js";
export type { GgmlThreadpool } from "./core/threadpool.js";
export * from "./cpu/computing.js";
export * from "./cpu/elements.js";
export * from "./cpu/features.js";
export * from "./cpu/threads.js";
export * from "./cpu/types.js";
export * from "./ggml/contexts.js";
export * from "./ggml/gradients.js";
export * from "./ggml/graphs.js";
export * from "./ggml/names.js";
export * from "./ggml/printing.js";
export * from "./ggml/quantizing.js";
export * from "./ggml/shapes.js";
export * from "./ggml/system.js";
export * from "./ggml/tensors.js";
export * from "./ggml/types.js";
export * from "./gguf/index.js";
export * from "./ops/copies.js";
export * from "./ops/custom.js";
export * from "./ops/elementwise/index.js";
export * from "./ops/networks/index.js";
export * from "./ops/sequences/index.js";
export * from "./ops/spatial/index.js";
export * from "./opt/index.js";
export type { GgmlTensor } from "./tensor.js";
export * from "./views.js";
