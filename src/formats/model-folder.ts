import { checkOptions } from "../base/checks.js";
import { GgmlError, throwIfAborted } from "../base/errors.js";
import { resolveOnPage } from "../base/host/paths.js";
import type { TransferOptions } from "./io/byte-source.js";
import { readAndClose, readJson, readText } from "./io/text.js";
import { locateFolder } from "./locate.js";
import { describe } from "./messages.js";
import { openWeights, type SafetensorsFile } from "./safetensors/open.js";

/** A model's files as transformers lays them out. From the hub, each is downloaded when it is first read. */
export interface ModelFolder {
  /** Downloads nothing. For a cached model with the hub out of reach, a file that is not cached counts as absent. */
  has(name: string): Promise<boolean>;
  text(name: string): Promise<string>;
  json(name: string): Promise<unknown>;
  /** @internal */
  bytes(name: string): Promise<Uint8Array>;
  /** Opens `model.safetensors`, or all of its shards. */
  weights(): Promise<SafetensorsFile>;
}

/**
 * Opens a local folder, a URL that ends with a slash, or `hf:owner/name[@revision][/subfolder]` through the Hugging Face cache.
 * The options apply to every later call on the folder.
 * @example const config = await (await openModelFolder("hf:openai-community/gpt2")).json("config.json");
 */
export async function openModelFolder(source: string | URL, options: TransferOptions = {}): Promise<ModelFolder> {
  options = checkOptions(options, ["signal", "onProgress"]);
  throwIfAborted(options.signal);
  const folder = await locateFolder(source, options);
  if (!folder) {
    const given = describe(source instanceof URL ? source.href : source);
    const hint = /^https?:/i.test(resolveOnPage(String(source))) ? "; a folder's URL ends with a slash" : "";
    throw new GgmlError("ARGUMENT", `expected a model's folder or hf:owner/name, but ${given} is not a folder${hint}`);
  }
  return {
    has: async (name: string): Promise<boolean> => (await folder.find([name])) !== undefined,
    text: async (name: string): Promise<string> => readText(await folder.open(name)),
    json: async (name: string): Promise<unknown> => readJson(await folder.open(name)),
    bytes: async (name: string): Promise<Uint8Array> => readAndClose(await folder.open(name)),
    weights: (): Promise<SafetensorsFile> => openWeights(folder, options.signal),
  };
}
