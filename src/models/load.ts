import type { FileSource } from "../gguf.js";
import type { Device } from "../index.js";
import { checkOptions } from "./checks.js";
import { LanguageModel } from "./model.js";
import { LOAD_OPTIONS, type LoadNetworkOptions, loadNetwork } from "./network.js";

export interface LoadModelOptions extends LoadNetworkOptions {}

/**
 * Loads a language model from a GGUF file (whatever `openGguf` takes), a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadModel(await openDevice(), "hf:openai-community/gpt2", { type: "q8_0" });
 */
export async function loadModel(
  device: Device,
  source: FileSource,
  options: LoadModelOptions = {},
): Promise<LanguageModel> {
  checkOptions(options, LOAD_OPTIONS);
  const parts = await loadNetwork(device, source, "language", options, async (files) => ({
    tokenizer: await files.tokenizer(),
    startToken: files.startToken,
    endTokens: files.endTokens,
  }));
  return new LanguageModel(parts);
}
