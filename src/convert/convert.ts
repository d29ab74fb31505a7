// `convertToGguf`. Its work needs the architectures and the tensor API, so those are loaded only when it is called.
import type { FileSource } from "../formats/locate.js";
import type { ConvertOptions } from "./model.js";

export type { ConvertOptions };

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
