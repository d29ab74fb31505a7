/** `ggml-ts/models`: language models, with their tokenizers, sessions and sampling. */
export type { GenerateOptions, Generation, GenerationSummary, Piece } from "./generation.js";
export { type LoadModelOptions, loadModel } from "./load.js";
export type { LanguageModel } from "./model.js";
export { type PerplexityEstimate, type PerplexityOptions, perplexity } from "./perplexity.js";
export type { SamplingOptions } from "./sampler.js";
export type { FeedOptions, Session, SessionOptions } from "./session.js";
export { loadTokenizer } from "./tokenizers/load.js";
export type { TextStream, Tokenizer } from "./tokenizers/tokenizer.js";
export type { WeightType } from "./weights/precision.js";
