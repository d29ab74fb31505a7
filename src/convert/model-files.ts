// The JSON and tokenizer files that come with a Hugging Face checkpoint.
import { GgmlError } from "../base/errors.js";
import type { GgufInput } from "../formats/gguf/metadata.js";
import type { ByteSource, TransferOptions } from "../formats/io/byte-source.js";
import { readJson } from "../formats/io/text.js";
import { type FileSource, locateFile, locateFolder } from "../formats/locate.js";
import { describe } from "../formats/messages.js";
import { isExtent } from "../formats/tensors/lazy-tensor.js";
import { Config } from "../formats/transformers/config.js";

export type MetadataKeys = Record<string, GgufInput | undefined>;

export function withPrefix(prefix: string, keys: MetadataKeys): MetadataKeys {
  return Object.fromEntries(Object.entries(keys).map(([key, value]) => [`${prefix}.${key}`, value]));
}

export type Warn = (message: string) => void;

/** Any of the files may be absent. */
export interface CheckpointFiles {
  /** False if the source named a single file, which may be unrelated to its siblings. */
  readonly isFolder: boolean;
  open(name: string): Promise<ByteSource | undefined>;
  json(name: string): Promise<StrictConfig | undefined>;
}

/** The files in the folder that `source` names, or beside the file that it names. */
export async function modelFilesOf(source: FileSource, options: TransferOptions): Promise<CheckpointFiles> {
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
  async function json(name: string): Promise<StrictConfig | undefined> {
    const file = await open(name);
    return file && new StrictConfig(name, await readJson(file));
  }
  return { isFolder: folder !== undefined, open, json };
}

/** A `Config` that accepts only the values which GGUF can express. */
export class StrictConfig extends Config {
  id(key: string): number {
    return this.read<number>(key, undefined, "a whole number", isExtent);
  }

  override count(key: string, fallback?: number): number {
    const isCount = (value: unknown): boolean => isExtent(value) && value > 0 && value < 2 ** 32;
    return this.read(key, fallback, "a whole number above 0 and below 2^32", isCount);
  }

  override number(key: string, fallback?: number): number {
    return this.read(key, fallback, "a number above 0", (value) => Number.isFinite(value) && Number(value) > 0);
  }

  override section(key: string): StrictConfig {
    return new StrictConfig(`${describe(key)} in ${this.label}`, this.get(key) ?? {});
  }

  list(key: string): unknown[] {
    return this.read<unknown[]>(key, [], "a list", Array.isArray);
  }

  sections(key: string): StrictConfig[] {
    return this.list(key).map((item) => new StrictConfig(`an item of "${key}" in ${this.label}`, item));
  }

  override choice<const T>(key: string, supported: readonly T[], fallback: unknown = supported[0]): T {
    const value = (this.get(key) ?? fallback) as T;
    if (supported.includes(value)) return value;
    const problem = `${this.label} has ${describe(value)} for "${key}", which cannot be converted`;
    const known = supported.length > 0 ? `; the known values are ${supported.map(describe).join(", ")}` : "";
    throw new GgmlError("UNSUPPORTED", problem + known);
  }
}
