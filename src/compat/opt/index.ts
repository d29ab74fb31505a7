// ggml-opt.h.
export * from "./constants.js";
export * from "./contexts.js";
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
} from "./datasets.js";
export * from "./loops.js";
export {
  type GgmlOptGetOptimizerParams,
  type GgmlOptOptimizerParams,
  ggml_opt_get_constant_optimizer_params,
  ggml_opt_get_default_optimizer_params,
  ggml_opt_optimizer_name,
} from "./optimizers.js";
export { ggml_opt_epoch_callback_progress_bar } from "./progress.js";
export {
  type GgmlOptResult,
  ggml_opt_result_accuracy,
  ggml_opt_result_free,
  ggml_opt_result_init,
  ggml_opt_result_loss,
  ggml_opt_result_ndata,
  ggml_opt_result_pred,
  ggml_opt_result_reset,
} from "./results.js";
export type { GgmlOptContext, GgmlOptParams } from "./trainer.js";
