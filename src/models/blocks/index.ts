/**
 * `ggml-ts/blocks`: the parts that most architectures share. Each declares its settings and weights under the names that
 * are usual in transformers and in GGUF.
 */
export {
  type AttentionBlockOptions,
  type Heads,
  qkvProjection,
  readHeads,
  selfAttention,
  ungroupedHeadSize,
} from "./attention.js";
export {
  type Block,
  type Decoder,
  type DecoderLayer,
  type DecoderNetwork,
  type DecoderOptions,
  type LayerScope,
  loadDecoder,
  preNormLayer,
  readDecoder,
  readLayerTypes,
  readVocabularySize,
  type StackOptions,
} from "./decoder.js";
export { type DecoderEmbedderOptions, decoderEmbedder } from "./decoder-embedder.js";
export { type DeltaNetSizes, gatedDeltaNet, readDeltaNet } from "./delta-net.js";
export {
  ACTIVATIONS,
  type ActivationName,
  attendInBatch,
  type BatchAttentionOptions,
  checkEncoderAttention,
  type EncoderArchitecture,
  type EncoderDeclaration,
  type EncoderLayer,
  encoderArchitecture,
  headLinear,
  inSequence,
  neededTokens,
  readActivation,
  readLabels,
  runEncoderLayers,
  storedLayerNorm,
  type TextHead,
  typeRows,
} from "./encoder.js";
export {
  type ExpertCounts,
  type ExpertProjection,
  type Mixture,
  type MixtureOptions,
  mixtureOfExperts,
  type Routing,
  readExperts,
} from "./experts.js";
export { type ConvolutionOptions, causalConvolution, needsBothKindsInGguf, readHybridHeads } from "./hybrid.js";
export { type MambaSettings, mamba2, readMamba } from "./mamba.js";
export { type Activation, gatedMlp, type MlpOptions, readMlp } from "./mlp.js";
export { type Rotary, type RotaryOptions, readRotary, readUnscaledRope } from "./rope.js";
export { readWindow, readWindows, type WindowOptions } from "./windows.js";
