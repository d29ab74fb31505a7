import type { GgufMetadata, ModelFolder } from "../../gguf.js";
import type { TensorSource } from "../../index.js";
import type { Checkpoint } from "../architecture.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";

/** What a Hugging Face folder and a GGUF file both hold. */
export interface ModelFiles extends Pick<Checkpoint, "config" | "ggufShapes"> {
  /** One of these is set, for what only one kind of model needs. */
  readonly folder?: ModelFolder;
  readonly metadata?: GgufMetadata;
  readonly architecture: string;
  readonly startToken: number | undefined;
  readonly endTokens: readonly number[];
  tokenizer(): Promise<Tokenizer>;
  weights(): Promise<TensorSource>;
  /** Refuses files that hold more than these tensors, if that means that they are another model. */
  checkNames(used: ReadonlySet<string>): void;
  close(): Promise<void>;
}
