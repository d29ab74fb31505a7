export { type LoadEmbeddingModelOptions, loadEmbeddingModel } from "./load.js";
export type { EmbeddingModel, EmbedOptions } from "./model.js";
export type { Pooling } from "./pooling.js";
