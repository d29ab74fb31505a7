import type { TensorSource } from "../../index.js";
import type { Checkpoint } from "../architecture.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import type { WeightTree } from "../weights/declare.js";

/** What a Hugging Face folder and a GGUF file both hold. */
export interface ModelFiles extends Pick<Checkpoint, "config" | "ggufShapes"> {
  readonly architecture: string;
  readonly startToken: number | undefined;
  readonly endTokens: readonly number[];
  tokenizer(): Promise<Tokenizer>;
  /** The stored tensors, from which those in the tree will be read. */
  weights(tree: WeightTree): Promise<TensorSource>;
  close(): Promise<void>;
}
