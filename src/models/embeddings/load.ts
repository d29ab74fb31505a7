import { show } from "../../base/values.js";
import type { FileSource } from "../../gguf.js";
import { type Device, GgmlError } from "../../index.js";
import { checkChoice, checkOptions } from "../checks.js";
import { LOAD_OPTIONS, type LoadNetworkOptions, loadNetwork } from "../network.js";
import { EmbeddingModel } from "./model.js";
import { POOLINGS, type Pooling } from "./pooling.js";
import { readRecipe } from "./recipe.js";

export interface LoadEmbeddingModelOptions extends LoadNetworkOptions {
  /** The default is the model's own, or else the mean. */
  readonly pooling?: Pooling;
  /** Scales each vector to length 1. The default is what a sentence-transformers folder says, or else true. */
  readonly normalize?: boolean;
  /** Goes before every text, such as E5's `"query: "`. The default is the model's default prompt, if it has one. */
  readonly prefix?: string;
}

/**
 * Loads a text-embedding model from a GGUF file, a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadEmbeddingModel(await openDevice(), "hf:sentence-transformers/all-MiniLM-L6-v2");
 */
export async function loadEmbeddingModel(
  device: Device,
  source: FileSource,
  options: LoadEmbeddingModelOptions = {},
): Promise<EmbeddingModel> {
  options = checkOptions(options, [...LOAD_OPTIONS, "pooling", "normalize", "prefix"]);
  const { pooling, prefix } = options;
  if (pooling !== undefined) checkChoice("pooling", pooling, POOLINGS);
  if (prefix !== undefined && typeof prefix !== "string") {
    throw new GgmlError("ARGUMENT", `prefix must be a string, not ${show(prefix)}`);
  }
  const parts = await loadNetwork(device, source, "embedding", options, (files) => readRecipe(files, options));
  return new EmbeddingModel(parts);
}
