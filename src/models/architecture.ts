// The public API that an architecture is written on: the checkpoint that it reads, and the network that it returns.
// Loading, converting, the cache, batching, sampling and training are done for it.
import type { Config } from "../formats/transformers/config.js";
import type { Tensor } from "../index.js";
import type { LanguageNetwork } from "./language-network.js";
import type { SpeechSeq2SeqNetwork } from "./speech/network.js";
import type { Loaded, WeightTree } from "./weights/stored.js";

export type { Config, Fallback, Key } from "../formats/transformers/config.js";
export type { FolderTensor } from "../formats/transformers/rearrange.js";
export type { AttendOptions, Chunk, LanguageNetwork, LayerCache } from "./language-network.js";
export type { SpeechChunk, SpeechSeq2SeqNetwork } from "./speech/network.js";
export type { FolderTensors, FromFolder, Name } from "./weights/checkpoint-tensors.js";
export type { ExpertLayer, ExpertLinear } from "./weights/experts.js";
export type {
  EmbeddingOptions,
  Linear,
  LinearOptions,
  Loaded,
  Stored,
  StoredLinear,
  StoredOptions,
  TokenEmbedding,
  WeightTree,
} from "./weights/stored.js";
export { stored } from "./weights/stored.js";

/** A model's settings and weights, from a Hugging Face folder or a GGUF file. */
export interface Checkpoint {
  /** config.json, or the metadata under the architecture's name, such as `block_count` for `llama.block_count`. */
  readonly config: Config;
  /** A GGUF file's shapes by tensor name, which tell what its metadata leaves out. Undefined for a folder. */
  readonly ggufShapes: ReadonlyMap<string, readonly number[]> | undefined;
  /** @internal Set where a decoder serves as an embedder, whose files need no output layer. */
  readonly mayLackHead?: boolean;
  /**
   * Loads the weights that were declared with `stored`, and returns them in the same nesting. Call it once.
   * @param options.optionalPrefix A prefix of the names that some checkpoints leave out, such as `"model."`.
   * @param options.ignore The stored tensors that do not affect the result, such as a pre-training head. Any other
   * undeclared tensor is then refused. Without this list, a folder's undeclared tensors are left out with a warning,
   * but one in a module or layer that is used is refused, as is an output layer that differs from the embedding.
   * It may resolve while the tensors are still being read. Any work that uses their values waits for them.
   */
  load<Tree extends WeightTree>(
    tree: Tree,
    options?: { readonly optionalPrefix?: string; readonly ignore?: readonly RegExp[] },
  ): Promise<Loaded<Tree>>;
}

/** Texts that go through an encoder together. */
export interface TextBatch {
  /** i32 `[texts, tokens]`, padded at the end. */
  readonly tokens: Tensor;
  /** i32 `[texts]` */
  readonly lengths: Tensor;
  /** i32 `[texts, tokens]`: the token types, which tell the texts of a pair apart. If absent, all are 0. */
  readonly types?: Tensor;
  /** Whether only the state of each text's first token will be used, so that the others may be left out. */
  readonly firstOnly?: boolean;
}

/** An encoder, which gives each token of a text a hidden state. */
export interface EmbeddingNetwork {
  readonly vocabularySize: number;
  /** The most tokens that a text can have. */
  readonly contextLength: number;
  readonly width: number;
  /** For a model whose files name no pooling. The default is the mean. */
  readonly pooling?: "mean" | "cls" | "max" | "last";
  /** `[texts, tokens, width]` */
  hidden(batch: TextBatch): Tensor;
}

/** An encoder with a head, which scores labels for each text or for each token. A reranker has one label. */
export interface ClassifierNetwork {
  readonly vocabularySize: number;
  /** The most tokens that a text, or a pair, can have. */
  readonly contextLength: number;
  readonly labels: readonly string[];
  /** `[texts, labels]`, or in a token classifier `[texts, tokens, labels]`. */
  logits(batch: TextBatch): Tensor;
}

/** A CTC acoustic model, which scores each letter and the blank for each short frame of a recording. */
export interface SpeechNetwork {
  /** Frame `i` is made from the `frameLength` samples that start at `i * frameStep`. */
  readonly frameLength: number;
  readonly frameStep: number;
  /** `[samples]` gives `[frames, letters]`. */
  logits(samples: Tensor): Tensor;
}

/** How to build a kind of model, for each task that it supports. */
export interface Architecture {
  /** For `loadModel`. */
  readonly language?: (checkpoint: Checkpoint) => Promise<LanguageNetwork>;
  /** For `loadEmbeddingModel`. */
  readonly embedding?: (checkpoint: Checkpoint) => Promise<EmbeddingNetwork>;
  /** For `loadTextClassifier` and `loadReranker`. */
  readonly textClassification?: (checkpoint: Checkpoint) => Promise<ClassifierNetwork>;
  /** For `loadTokenClassifier`. */
  readonly tokenClassification?: (checkpoint: Checkpoint) => Promise<ClassifierNetwork>;
  /** For `loadSpeechModel`. */
  readonly speech?: (checkpoint: Checkpoint) => Promise<SpeechNetwork | SpeechSeq2SeqNetwork>;
}
