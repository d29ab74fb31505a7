// `convertToGguf` and `mergeAdapter`. They need the architectures and the tensor API, which load only when one is called.
import type { FileSource } from "../formats/locate.js";
import type { MergeOptions } from "./merge.js";
import type { ConvertOptions } from "./model.js";

export type { ConvertOptions, MergeOptions };

/**
 * Converts a Hugging Face model in safetensors to one GGUF file, which appears whole or not at all.
 * A built-in or registered architecture gets its GGUF names, metadata and vocabulary. Other models of transformers are
 * refused. Weights from elsewhere keep their own names.
 * @param source A folder, `hf:owner/name`, or a safetensors file or index.
 * @example await convertToGguf("hf:openai-community/gpt2", "gpt2.gguf", { type: "q8_0" });
 */
export async function convertToGguf(
  source: FileSource,
  output: string | URL,
  options: ConvertOptions = {},
): Promise<void> {
  await (await import("./model.js")).convertModel(source, output, options);
}

/**
 * Writes a GGUF model with a LoRA adapter added to its weights. An adapted matrix keeps its type, unless it was
 * quantised: then it becomes f16, since the same rounding would lose most of the change.
 * @param model A GGUF file, or a Hugging Face folder or `hf:owner/name`, which is converted on the way.
 * @example await mergeAdapter("model-f16.gguf", "adapter.gguf", "tuned-f16.gguf");
 */
export async function mergeAdapter(
  model: FileSource,
  adapter: FileSource,
  output: string | URL,
  options: MergeOptions = {},
): Promise<void> {
  await (await import("./merge.js")).mergeModel(model, adapter, output, options);
}
