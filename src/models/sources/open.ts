import { type FileSource, openGguf, type TransferOptions } from "../../gguf.js";
import { folderAt } from "../tokenizers/load.js";
import { folderFiles } from "./folder.js";
import { ggufFiles } from "./gguf.js";
import type { ModelFiles } from "./model-files.js";

export async function openModelFiles(source: FileSource, options: TransferOptions): Promise<ModelFiles> {
  const folder = await folderAt(source, options);
  if (folder) return folderFiles(folder);
  const file = await openGguf(source, options);
  try {
    return ggufFiles(file);
  } catch (error) {
    await file.close();
    throw error;
  }
}
