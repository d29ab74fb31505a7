import type { FileSource, TransferOptions } from "../../gguf.js";
import { folderFiles } from "./folder.js";
import { ggufFiles } from "./gguf.js";
import type { ModelFiles } from "./model-files.js";
import { openSource } from "./open-source.js";

export async function openModelFiles(source: FileSource, options: TransferOptions): Promise<ModelFiles> {
  const opened = await openSource(source, ["model.safetensors", "model.safetensors.index.json"], options);
  if ("folder" in opened) return folderFiles(opened.folder);
  const { file } = opened;
  try {
    return ggufFiles(file);
  } catch (error) {
    await file.close();
    throw error;
  }
}
