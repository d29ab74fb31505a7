import { GgmlError } from "../../base/errors.js";
import type { ByteSource, TransferOptions } from "../../formats/io/byte-source.js";
import { readJson } from "../../formats/io/text.js";
import { type FileSource, locateFile, locateFolder } from "../../formats/locate.js";
import { Settings } from "./settings.js";

export type Warn = (message: string) => void;

/** The files that come with a model's weights. Any of them may be absent. */
export interface ModelFiles {
  /** False if one file was named, which may only lie beside the others. */
  readonly isFolder: boolean;
  open(name: string): Promise<ByteSource | undefined>;
  json(name: string): Promise<Settings | undefined>;
}

/** The files in the folder that `source` names, or beside the file that it names. */
export async function modelFilesOf(source: FileSource, options: TransferOptions): Promise<ModelFiles> {
  const folder = await locateFolder(source, options);
  async function open(name: string): Promise<ByteSource | undefined> {
    if (folder) return (await folder.find([name])) ? folder.open(name) : undefined;
    try {
      return await locateFile(source, options).openSibling?.(name);
    } catch (error) {
      if (error instanceof GgmlError && error.code === "NOT_FOUND") return undefined;
      throw error;
    }
  }
  async function json(name: string): Promise<Settings | undefined> {
    const file = await open(name);
    return file && new Settings(name, await readJson(file));
  }
  return { isFolder: folder !== undefined, open, json };
}
