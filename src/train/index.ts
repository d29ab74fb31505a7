/** `ggml-ts/train`: data sets, layers, losses, optimisers, the training loop and checkpoints. */

export { type IdxArray, readIdx } from "../formats/idx.js";
export type { BatchNormLayer, BatchNormOptions, RunningStatistics } from "./batch-norm.js";
export { type CheckpointContents, type CheckpointInfo, loadCheckpoint, saveCheckpoint } from "./checkpoint.js";
export { type BatchOptions, batchIndices, type Column, type Dataset, dataset, splitDataset } from "./dataset.js";
export { type FitOptions, fit, type StepReport } from "./fit.js";
export type { EpochReport, FitCheckpointOptions } from "./fit-state.js";
export { type Initializer, init, type KaimingOptions, type XavierOptions } from "./init.js";
export type { ForwardOptions, Layer, Stage, StageParameters, Stages, WeightAndBias } from "./layer.js";
export {
  type ConvolutionLayerOptions,
  type GroupNormOptions,
  type Layers,
  type LinearLayerOptions,
  layers,
  type TransposedConvolutionLayerOptions,
} from "./layers.js";
export { accuracy, type Estimate, type Metrics, meanSquaredError } from "./metrics.js";
export { type EvaluateOptions, evaluate, type Model } from "./model.js";
export type {
  AttentionForwardOptions,
  AttentionLayer,
  AttentionLayerOptions,
  AttentionParameters,
} from "./multihead-attention.js";
export {
  type AdamWOptions,
  adamW,
  cosineDecay,
  type DecayOptions,
  linearDecay,
  type Optimizer,
  type OptimizerOptions,
  type ParameterGroup,
  type Schedule,
  type SgdOptions,
  type StepOptions,
  sgd,
  stepDecay,
} from "./optimizer.js";
export { clipGradients, type GradientAccumulator, gradientAccumulator, gradientNorm } from "./parameters.js";
export type {
  GruState,
  LstmState,
  RecurrentForwardOptions,
  RecurrentLayer,
  RecurrentLayerOptions,
} from "./recurrent.js";
export { type LoadStateDictOptions, loadStateDict, stateDict } from "./state-dict.js";
