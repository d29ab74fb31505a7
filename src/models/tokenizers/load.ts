import {
  type FileSource,
  GgmlError,
  type ModelFolder,
  openGguf,
  openModelFolder,
  type TransferOptions,
} from "../../gguf.js";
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
  const folder = await folderAt(source, options);
  if (folder) return readTokenizer(folder);
  const file = await openGguf(source, options);
  try {
    return tokenizerFromGguf(file.metadata);
  } finally {
    await file.close();
  }
}

/** A GGUF file need not have the extension, so whatever is not a folder is taken for one. */
export async function folderAt(source: FileSource, options: TransferOptions): Promise<ModelFolder | undefined> {
  if (typeof source !== "string" && !(source instanceof URL)) return undefined;
  try {
    return await openModelFolder(source, options);
  } catch (error) {
    if (error instanceof GgmlError && error.code === "ARGUMENT") return undefined;
    throw error;
  }
}
