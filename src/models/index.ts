/** `ggml-ts/models`: networks for text, embeddings, classifying and speech, with their tokenizers, and LoRA. */
export {
  type AudioSource,
  openRecording,
  type Recording,
  type RecordingOptions,
  registerAudioDecoder,
  type Samples,
} from "../formats/audio/open.js";
export * from "./architecture.js";
export { readRope } from "./blocks/rope.js";
export type { Chat, ChatOptions } from "./chat.js";
export {
  type ClassifyOptions,
  type ClassifyTokensOptions,
  type LabelScore,
  loadReranker,
  loadTextClassifier,
  loadTokenClassifier,
  type RankedDocument,
  type Reranker,
  type RerankOptions,
  type Scoring,
  type TextClassifier,
  type TextPair,
  type TokenClassifier,
} from "./classifiers.js";
export {
  type EmbeddingModel,
  type EmbedOptions,
  type LoadEmbeddingModelOptions,
  loadEmbeddingModel,
  type Pooling,
} from "./embeddings.js";
export type { BatchOptions } from "./encoder.js";
export type { Aggregation, Entity } from "./entities.js";
export { loadTokenizer } from "./files.js";
export type { GenerateOptions, Generation, GenerationSummary, Piece } from "./generation.js";
export type { LoadNetworkOptions } from "./load.js";
export type { TrainingData, TrainingExample } from "./lora/examples.js";
export { finetune } from "./lora/finetune.js";
export type {
  FinetuneCheckpointOptions,
  FinetuneOptions,
  FinetuneResult,
  FinetuneStep,
  Validation,
} from "./lora/options.js";
export { type LanguageModel, type LoadModelOptions, loadModel } from "./model.js";
export { type PerplexityEstimate, type PerplexityOptions, perplexity } from "./perplexity.js";
export { registerArchitecture } from "./registry.js";
export type { SamplingOptions } from "./sampler.js";
export type { FeedOptions, Session, SessionOptions } from "./session.js";
export { type FrameLogits, loadSpeechModel, type SpeechModel } from "./speech/model.js";
export {
  formatSubtitles,
  type ListenOptions,
  type SubtitleFormat,
  type TimedText,
  type TimedTranscribeOptions,
  type TranscribeOptions,
  type Transcript,
  type TranscriptSegment,
  type WhisperOptions,
} from "./speech/transcript.js";
export type { EncodeChatOptions } from "./tokenizers/chat/encoder.js";
export type { ChatMessage, ChatTextPart } from "./tokenizers/chat/messages.js";
export type { TextStream, Tokenizer } from "./tokenizers/tokenizer.js";
export type { WeightType } from "./weights/load.js";
