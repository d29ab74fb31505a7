/** `ggml-ts/train`: data sets, layers, losses, optimisers, the training loop and checkpoints. */

export { type IdxArray, readIdx } from "../formats/idx.js";
export { type GradientAccumulator, gradientAccumulator } from "./accumulator.js";
export { type AdamWOptions, adamW } from "./adamw.js";
export { type CheckpointContents, type CheckpointInfo, loadCheckpoint, saveCheckpoint } from "./checkpoint.js";
export { type BatchOptions, batchIndices, type Column, type Dataset, dataset, splitDataset } from "./dataset.js";
export { type EvaluateOptions, evaluate } from "./evaluate.js";
export { fit } from "./fit.js";
export type { EpochReport, FitCheckpointOptions, FitOptions, StepReport } from "./fit-options.js";
export { clipGradients, gradientNorm } from "./gradients.js";
export type { ParameterGroup } from "./groups.js";
export { type Initializer, init, type KaimingOptions, type XavierOptions } from "./layers/init.js";
export type { ForwardOptions, Layer, Stage, StageParameters, Stages } from "./layers/layer.js";
export {
  type ConvolutionLayerOptions,
  type Layers,
  type LinearLayerOptions,
  layers,
  type WeightAndBias,
} from "./layers/layers.js";
export { accuracy, meanSquaredError } from "./losses.js";
export type { Estimate, Metrics } from "./meter.js";
export type { Model } from "./model.js";
export type { Optimizer, OptimizerOptions, StepOptions } from "./optimizer.js";
export { cosineDecay, type DecayOptions, linearDecay, type Schedule, stepDecay } from "./schedules.js";
export { type SgdOptions, sgd } from "./sgd.js";
