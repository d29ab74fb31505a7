/** `ggml-ts/train`: data sets, layers, losses, optimisers, the training loop and checkpoints. */

export { type IdxArray, readIdx } from "../formats/idx.js";
export { type CheckpointContents, type CheckpointInfo, loadCheckpoint, saveCheckpoint } from "./checkpoint.js";
export { type BatchOptions, batchIndices, type Column, type Dataset, dataset, splitDataset } from "./dataset.js";
export type { FitOptions, StepReport } from "./fit.js";
export { fit } from "./fit.js";
export type { EpochReport, FitCheckpointOptions } from "./fit-state.js";
export { type Initializer, init, type KaimingOptions, type XavierOptions } from "./init.js";
export type { ForwardOptions, Layer, Stage, StageParameters, Stages } from "./layers.js";
export {
  type ConvolutionLayerOptions,
  type Layers,
  type LinearLayerOptions,
  layers,
  type WeightAndBias,
} from "./layers.js";
export type { Estimate, Metrics } from "./metrics.js";
export { accuracy, meanSquaredError } from "./metrics.js";
export type { Model } from "./model.js";
export { type EvaluateOptions, evaluate } from "./model.js";
export type { Optimizer, OptimizerOptions, ParameterGroup, StepOptions } from "./optimizer.js";
export {
  type AdamWOptions,
  adamW,
  cosineDecay,
  type DecayOptions,
  linearDecay,
  type Schedule,
  type SgdOptions,
  sgd,
  stepDecay,
} from "./optimizer.js";
export { clipGradients, type GradientAccumulator, gradientAccumulator, gradientNorm } from "./parameters.js";
