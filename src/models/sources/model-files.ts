import type { GgufMetadata, ModelFolder } from "../../gguf.js";
import type { TensorSource } from "../../index.js";
import type { Checkpoint } from "../architecture.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import type { TensorUse } from "../weights/load.js";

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
  /** Whether a token attends only to itself and those before it, in a language model. */
  isCausal(): boolean;
  /** Refuses settings that would change the result, and that the architecture has not read. */
  checkSettings(contextLength: number): void;
  /** Refuses tensors that the architecture leaves out, unless they are known to make no difference. */
  checkUnused(tensors: TensorUse): void;
  close(): Promise<void>;
}
