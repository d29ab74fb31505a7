import { type ByteSource, closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { type FileSource, locateFile } from "../locate.js";
import { OpenTensorFile, type TensorFile } from "../tensors/tensor-file.js";
import { type GgufMetadata, Metadata } from "./metadata.js";
import { readShard, type Shard } from "./shard.js";
import { gatherShards, SPLIT_KEYS } from "./split.js";

/** An open GGUF file. Shapes are outermost first, the reverse of their order in the file. */
export interface GgufFile extends TensorFile {
  readonly version: number;
  readonly alignment: number;
  readonly metadata: GgufMetadata;
}

/**
 * Reads a GGUF file's header. Tensors are read by range when they are asked for.
 * An `hf:` file is downloaded to the Hugging Face cache first. Any shard of a split model opens all of it.
 * @example const { data, shape } = await (await openGguf("model.gguf")).read("token_embd.weight");
 */
export function openGguf(source: FileSource, options: TransferOptions = {}): Promise<GgufFile> {
  return closingOnFailure(async (keep, sources) => {
    const location = locateFile(source, options);
    const read = (file: ByteSource): Promise<Shard> => readShard(keep(file), options.signal);
    const shards = await gatherShards(await read(await location.open()), location, read);
    const { version, alignment, values } = shards[0].header;
    // Together the shards are one model, and writing it with these keys would make a broken shard.
    const merged = [...values].filter(([key]) => shards.length === 1 || !SPLIT_KEYS.includes(key));
    const tensors = shards.flatMap((shard) => shard.tensors);
    const file = new OpenTensorFile(shards[0].source.label, tensors, sources);
    return Object.assign(file, { version, alignment, metadata: new Metadata(new Map(merged)) });
  });
}
