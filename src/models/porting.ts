// The part of the public API that an architecture's file is written on.

export type { Config } from "../formats/transformers/config.js";
export type {
  Architecture,
  AttendOptions,
  Checkpoint,
  Chunk,
  EmbeddingNetwork,
  LanguageNetwork,
  SpeechNetwork,
} from "./architecture.js";
export { readRope } from "./rope.js";
export type { EmbeddingOptions, Linear, LinearOptions, StoredLinear, TokenEmbedding } from "./weights/linear.js";
export { stored } from "./weights/stored.js";
export type { Loaded, Name, Stored, WeightTree } from "./weights/tree.js";
