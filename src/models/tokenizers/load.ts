import { type FileSource, openGguf, openModelFolder, type TransferOptions } from "../../gguf.js";
import { checkOptions } from "../checks.js";
import { tokenizerFromGguf } from "./gguf.js";
import { readTokenizer } from "./huggingface.js";
import type { Tokenizer } from "./tokenizer.js";

/**
 * Loads a model's tokenizer without its weights, from a GGUF file, a Hugging Face folder or `hf:owner/name`.
 * @example const ids = (await loadTokenizer("model.gguf")).encode("Hello, world");
 */
export async function loadTokenizer(source: FileSource, options: TransferOptions = {}): Promise<Tokenizer> {
  checkOptions(options, ["signal", "onProgress"]);
  if (namesFolder(source)) return readTokenizer(await openModelFolder(source, options));
  const file = await openGguf(source, options);
  try {
    return tokenizerFromGguf(file.metadata);
  } finally {
    await file.close();
  }
}

function namesFolder(source: FileSource): source is string | URL {
  return (typeof source === "string" || source instanceof URL) && !/^https?:|\.gguf$/i.test(String(source));
}
