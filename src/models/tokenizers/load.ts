import { VOCABULARY_FILES } from "../../formats/transformers/tokenizer.js";
import type { FileSource, TransferOptions } from "../../gguf.js";
import { checkOptions } from "../checks.js";
import { openSource } from "../sources/open-source.js";
import { readGgufTokenizer } from "./gguf.js";
import { readTokenizer } from "./huggingface.js";
import type { Tokenizer } from "./tokenizer.js";

/**
 * Loads a model's tokenizer without its weights, from a GGUF file, a Hugging Face folder or `hf:owner/name`.
 * @example const ids = (await loadTokenizer("model.gguf")).encode("Hello, world");
 */
export async function loadTokenizer(source: FileSource, options: TransferOptions = {}): Promise<Tokenizer> {
  options = checkOptions(options, ["signal", "onProgress"]);
  const opened = await openSource(source, VOCABULARY_FILES, options);
  if ("folder" in opened) return readTokenizer(opened.folder);
  const { file } = opened;
  try {
    return await readGgufTokenizer(file.metadata);
  } finally {
    await file.close();
  }
}
