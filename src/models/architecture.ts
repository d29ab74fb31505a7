// What an architecture's file provides. Loading, the KV cache, chunking and sampling are done for it.
import type { Tensor } from "../index.js";
import type { Config } from "./config.js";
import type { Loaded, WeightTree } from "./weights/declare.js";

/** Some consecutive tokens of one sequence. */
export interface Chunk {
  /** i32 `[tokens]` */
  readonly tokens: Tensor;
  /** i32 `[tokens]` */
  readonly positions: Tensor;
  /**
   * Adds the keys and values to a layer's cache, and attends causally over all that it holds. The operands are
   * `[tokens, heads, headSize]`, and the result is the `needed` rows of `[tokens, heads * headSize]`.
   */
  attend(layer: number, queries: Tensor, keys: Tensor, values: Tensor): Tensor;
  /** The rows that matter once a layer has attended: all, but in the last layer only those whose logits are wanted. */
  needed(layer: number, x: Tensor): Tensor;
}

export interface Network {
  readonly vocabularySize: number;
  /** The most tokens that the model was made for. */
  readonly contextLength: number;
  /** What each token leaves in the KV cache. */
  readonly cache: { readonly layers: number; readonly heads: number; readonly headSize: number };
  /** The last layer's output, `[rows, width]`. */
  hidden(chunk: Chunk): Tensor;
  /** `[rows, vocabularySize]` */
  logits(hidden: Tensor): Tensor;
}

/** A model's settings and weights, from a Hugging Face folder or a GGUF file. */
export interface Checkpoint {
  /** config.json, or the metadata under the architecture's name, such as `block_count` for `llama.block_count`. */
  readonly config: Config;
  /** A GGUF file's shapes by tensor name. They tell what its metadata leaves out, such as which layers have biases. */
  readonly ggufShapes?: Shapes;
  /**
   * Loads the declared weights, and no others, and gives them back in the same nesting.
   * @param optionalPrefix A start of the names that a checkpoint saved without its output layer lacks.
   */
  load<Tree extends WeightTree>(tree: Tree, optionalPrefix: string): Promise<Loaded<Tree>>;
}

export type Shapes = ReadonlyMap<string, readonly number[]>;

export type Architecture = (checkpoint: Checkpoint) => Promise<Network>;
