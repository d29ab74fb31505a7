import {
  type FileSource,
  GgmlError,
  type GgufFile,
  type ModelFolder,
  openGguf,
  openModelFolder,
  type TransferOptions,
} from "../../gguf.js";

/**
 * Opens what a model's source names. A GGUF file need not have the extension, so whatever is not a folder is taken for one.
 * @param signs A repository with none of these files is taken for one of GGUF files, which often has a config.json too.
 */
export async function openSource(
  source: FileSource,
  signs: readonly string[],
  options: TransferOptions,
): Promise<{ readonly folder: ModelFolder } | { readonly file: GgufFile }> {
  const folder = await folderAt(source, options);
  if (!folder) return { file: await openGguf(source, options) };
  if (!/^hf:[^/]+\/[^/]+(\/pr\/\d+)?\/?$/.test(String(source))) return { folder };
  for (const name of signs) if (await folder.has(name)) return { folder };
  try {
    return { file: await openGguf(source, options) };
  } catch (cause) {
    if (!(cause instanceof GgmlError) || cause.code !== "NOT_FOUND") throw cause;
    throw new GgmlError("NOT_FOUND", `${source} has no ${signs[0]}, and no GGUF file loads: ${cause.message}`, {
      cause,
    });
  }
}

async function folderAt(source: FileSource, options: TransferOptions): Promise<ModelFolder | undefined> {
  if (typeof source !== "string" && !(source instanceof URL)) return undefined;
  try {
    return await openModelFolder(source, options);
  } catch (error) {
    if (error instanceof GgmlError && error.code === "ARGUMENT") return undefined;
    throw error;
  }
}
