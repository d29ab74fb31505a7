// Opens a transformers checkpoint: a safetensors file, the shards that an index lists, or the model folder that holds
// them beside its config and tokenizer files.
import { checkOptions } from "../../base/checks.js";
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { resolveOnPage } from "../../base/host/files.js";
import { isRecord } from "../../base/values.js";
import { isHubAddress, parseHubAddress } from "../hub/address.js";
import { type ByteSource, closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { type Folder, isContainedName, openShard } from "../io/folder.js";
import { readAndClose, readJson, readText } from "../io/text.js";
import { type FileLocation, type FileSource, locateFile, locateFolder } from "../locate.js";
import { damaged, describe, onlyPickled, quote } from "../messages.js";
import { OpenTensorFile, type TensorFile } from "../tensors/sources.js";
import { readSafetensorsShard, type SafetensorsShard } from "./header.js";

/** An open safetensors file, or all shards of one model. */
export interface SafetensorsFile extends TensorFile {
  readonly metadata: ReadonlyMap<string, string>;
}

/** A model's files in transformers' layout. From the hub, each is downloaded when it is first read. */
export interface ModelFolder {
  /**
   * Downloads nothing. If the model is cached and the hub is unreachable, a file that is not cached counts as absent.
   */
  has(name: string): Promise<boolean>;
  text(name: string): Promise<string>;
  json(name: string): Promise<unknown>;
  /** @internal */
  bytes(name: string): Promise<Uint8Array>;
  /** Opens `model.safetensors`, or all of its shards. */
  weights(): Promise<SafetensorsFile>;
}

const INDEX_SUFFIX = ".index.json";
const WEIGHTS = "model.safetensors";
const PICKLED_WEIGHTS = "pytorch_model.bin";

/**
 * Reads the header of a safetensors file. Tensors are read lazily, by byte range.
 * A model's folder, `hf:owner/name` or a `model.safetensors.index.json` opens all shards as one file.
 */
export async function openSafetensors(source: FileSource, options: TransferOptions = {}): Promise<SafetensorsFile> {
  options = checkOptions(options, ["signal", "onProgress"]);
  if (typeof source === "string" && isHubAddress(source) && parseHubAddress(source).tag) {
    throw new GgmlError("ARGUMENT", `${source} names a GGUF file; for safetensors, leave out the type`);
  }
  const folder = await locateFolder(source, options);
  return folder ? openWeights(folder, options.signal) : openLocation(locateFile(source, options), options.signal);
}

/**
 * Opens a local folder, a URL that ends with a slash, or `hf:owner/name[@revision][/subfolder]` through the Hugging
 * Face cache. The options also apply to every later call on the folder.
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

async function openWeights(folder: Folder, signal: AbortSignal | undefined): Promise<SafetensorsFile> {
  const found = await folder.find([WEIGHTS, WEIGHTS + INDEX_SUFFIX]);
  const pickled = found ? undefined : await folder.find([PICKLED_WEIGHTS, PICKLED_WEIGHTS + INDEX_SUFFIX]);
  if (pickled) throw onlyPickled(folder.label, pickled);
  // If neither exists, opening the usual name gives the folder's own, more precise, error.
  const name = found ?? WEIGHTS;
  return openLocation({ name, open: () => folder.open(name), openSibling: folder.open.bind(folder) }, signal);
}

function openLocation(location: FileLocation, signal: AbortSignal | undefined): Promise<SafetensorsFile> {
  return closingOnFailure(async (keep, sources) => {
    const read = async (source: ByteSource): Promise<SafetensorsShard> => {
      const shard = await readSafetensorsShard(keep(source));
      throwIfAborted(signal);
      return shard;
    };
    const { name, openSibling } = location;
    const first = await location.open();
    const shards =
      openSibling && name.endsWith(INDEX_SUFFIX)
        ? await readIndexed(first, async (shardName) => read(await openShard(openSibling, shardName)))
        : [await read(first)];
    const tensors = shards.flatMap((shard) => shard.tensors);
    const metadata = new Map(shards.flatMap((shard) => [...shard.metadata]));
    return Object.assign(new OpenTensorFile(first.label, tensors, sources), { metadata });
  });
}

async function readIndexed(
  index: ByteSource,
  read: (name: string) => Promise<SafetensorsShard>,
): Promise<SafetensorsShard[]> {
  const json = await readJson(index);
  if (!isRecord(json) || !isRecord(json.weight_map)) throw damaged(index, 'it has no "weight_map" object');
  const namesByShard = new Map<string, Set<string>>();
  for (const [tensor, file] of Object.entries(json.weight_map)) {
    if (!isContainedName(file)) {
      throw damaged(index, `it puts tensor ${quote(tensor)} in ${describe(file)}, which is no file in its folder`);
    }
    namesByShard.set(file, (namesByShard.get(file) ?? new Set<string>()).add(tensor));
  }

  const shards: SafetensorsShard[] = [];
  for (const [file, names] of [...namesByShard].sort(([a], [b]) => (a < b ? -1 : 1))) {
    const shard = await read(file);
    for (const { name } of shard.tensors) names.delete(name);
    const [absent] = names;
    if (absent !== undefined) throw damaged(index, `it puts tensor ${quote(absent)} in ${quote(file)}, which lacks it`);
    shards.push(shard);
  }
  return shards;
}
