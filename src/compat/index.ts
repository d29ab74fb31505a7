/**
 * `ggml-ts/compat`: ggml's C API under its own names, so that a C program ports line by line.
 *
 * The folders follow ggml's headers, with ggml.h's op builders in ops/. core/ holds the objects behind C's opaque
 * pointers, and lowers their graphs to the library's own nodes.
 */
export { type ErrorCode, GgmlError } from "../base/errors.js";
export {
  ALIGNMENT_KEY as GGUF_KEY_GENERAL_ALIGNMENT,
  DEFAULT_ALIGNMENT as GGUF_DEFAULT_ALIGNMENT,
  MAGIC as GGUF_MAGIC,
} from "../formats/gguf/format.js";
export * from "./constants.js";
export type { GgmlGraphAllocator } from "./core/allocator.js";
export type { Ref } from "./core/arguments.js";
export type { GgmlAbortCallback, GgmlBackend, GgmlThreadpool } from "./core/backend.js";
export type { GgmlContext, GgmlInitParams } from "./core/builder.js";
export type { GgmlBufferType, GgmlDevice, GgmlRegistry } from "./core/device.js";
export type { GgmlGraph } from "./core/graph.js";
export type { GgmlLogCallback } from "./core/log.js";
export type { GgmlScheduler } from "./core/scheduler.js";
export type { GgmlBuffer, GgmlTensor } from "./core/tensor.js";
export * from "./ggml/backward.js";
export * from "./ggml/context.js";
export * from "./ggml/graph.js";
export * from "./ggml/system.js";
export * from "./ggml/tensor.js";
export * from "./ggml/types.js";
export * from "./ggml-alloc.js";
export * from "./ggml-backend/backend.js";
export * from "./ggml-backend/buffer.js";
export * from "./ggml-backend/device.js";
export * from "./ggml-backend/scheduler.js";
export * from "./ggml-cpu/backend.js";
export * from "./ggml-cpu/elements.js";
export * from "./ggml-cpu/traits.js";
export * from "./ggml-opt/context.js";
export {
  type GgmlOptDataset,
  ggml_opt_dataset_data,
  ggml_opt_dataset_free,
  ggml_opt_dataset_get_batch,
  ggml_opt_dataset_get_batch_host,
  ggml_opt_dataset_init,
  ggml_opt_dataset_labels,
  ggml_opt_dataset_ndata,
  ggml_opt_dataset_shuffle,
} from "./ggml-opt/dataset.js";
export * from "./ggml-opt/fit.js";
export {
  type GgmlOptGetOptimizerParams,
  type GgmlOptOptimizerParams,
  ggml_opt_get_constant_optimizer_params,
  ggml_opt_get_default_optimizer_params,
  ggml_opt_optimizer_name,
} from "./ggml-opt/optimizer.js";
export {
  type GgmlOptResult,
  ggml_opt_result_accuracy,
  ggml_opt_result_free,
  ggml_opt_result_init,
  ggml_opt_result_loss,
  ggml_opt_result_ndata,
  ggml_opt_result_pred,
  ggml_opt_result_reset,
} from "./ggml-opt/result.js";
export type { GgmlOptContext, GgmlOptParams } from "./ggml-opt/trainer.js";
export type { GgufContext } from "./gguf/context.js";
export * from "./gguf/file.js";
export * from "./gguf/keys.js";
export * from "./gguf/tensors.js";
export * from "./ops/attention.js";
export * from "./ops/conv.js";
export * from "./ops/custom.js";
export * from "./ops/deepseek.js";
export * from "./ops/elementwise.js";
export * from "./ops/im2col.js";
export * from "./ops/indexing.js";
export * from "./ops/matmul.js";
export * from "./ops/movement.js";
export * from "./ops/norms.js";
export * from "./ops/recurrent.js";
export * from "./ops/reductions.js";
export * from "./ops/resample.js";
export * from "./ops/rope.js";
export * from "./ops/training.js";
export * from "./ops/views.js";
export * from "./ops/vision.js";
