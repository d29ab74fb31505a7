/** `ggml-ts/compat`: ggml's C API under its own names, so that a C program ports line by line. */
export { type ErrorCode, GgmlError } from "../base/errors.js";
export { type GgmlGraphAllocator, ggml_gallocr_alloc_graph, ggml_gallocr_free, ggml_gallocr_new } from "./allocator.js";
export type { GgmlBackend, GgmlBufferType } from "./backend.js";
export type { GgmlBuffer } from "./buffer.js";
export * from "./compute.js";
export * from "./constants.js";
export {
  type GgmlContext,
  type GgmlInitParams,
  ggml_dup_tensor,
  ggml_free,
  ggml_init,
  ggml_new_tensor,
  ggml_new_tensor_1d,
  ggml_new_tensor_2d,
  ggml_new_tensor_3d,
  ggml_new_tensor_4d,
  ggml_reset,
} from "./context.js";
export { type GgmlGraph, ggml_build_forward_expand, ggml_new_graph, ggml_new_graph_custom } from "./graph.js";
export {
  ggml_backend_alloc_ctx_tensors,
  ggml_backend_alloc_ctx_tensors_from_buft,
  ggml_backend_buffer_free,
  ggml_backend_buffer_set_usage,
  ggml_backend_get_default_buffer_type,
  ggml_backend_tensor_get,
  ggml_backend_tensor_set,
} from "./memory.js";
export * from "./ops/copies.js";
export * from "./ops/elementwise/index.js";
export * from "./ops/networks/index.js";
export * from "./ops/sequences/index.js";
export * from "./ops/spatial/index.js";
export * from "./queries.js";
export * from "./registry.js";
export type { GgmlTensor } from "./tensor.js";
export * from "./views.js";
export * from "./ops/custom.js";
