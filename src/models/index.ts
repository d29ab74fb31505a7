/** `ggml-ts/models`: networks for text, embeddings and speech, with their tokenizers, and LoRA. */
export type { Chat, ChatOptions } from "./chat.js";
export * from "./embeddings/index.js";
export type { GenerateOptions, Generation, GenerationSummary, Piece } from "./generation.js";
export { type LoadModelOptions, loadModel } from "./load.js";
export * from "./lora/index.js";
export type { LanguageModel } from "./model.js";
export type { LoadNetworkOptions } from "./network.js";
export { type PerplexityEstimate, type PerplexityOptions, perplexity } from "./perplexity.js";
export * from "./porting.js";
export { registerArchitecture } from "./registry.js";
export type { SamplingOptions } from "./sampler.js";
export type { FeedOptions, Session, SessionOptions } from "./session.js";
export * from "./speech/index.js";
export type { EncodeChatOptions } from "./tokenizers/chat/encoder.js";
export type { ChatMessage, ChatTextPart } from "./tokenizers/chat/messages.js";
export { loadTokenizer } from "./tokenizers/load.js";
export type { TextStream, Tokenizer } from "./tokenizers/tokenizer.js";
export type { WeightType } from "./weights/precision.js";
