import { checkOptions } from "../../base/checks.js";
import { type ByteSource, closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { type FileSource, locateFile } from "../locate.js";
import { OpenTensorFile, type TensorFile } from "../tensors/tensor-file.js";
import type { UnknownTensor } from "../tensors/unknown.js";
import { type GgufMetadata, Metadata } from "./metadata.js";
import { readShard, type Shard, tensorCountOf } from "./shard.js";
import { gatherShards, isShard, SPLIT_KEYS } from "./split.js";

/** An open GGUF file. Shapes are outermost first, the reverse of their order in the file. */
export interface GgufFile extends TensorFile {
  readonly version: number;
  readonly alignment: number;
  readonly metadata: GgufMetadata;
  /** These are not among `tensors`. Reading one is an error, and so is writing or converting the whole file. */
  readonly unknownTensors: readonly UnknownTensor[];
}

/**
 * Reads a GGUF file's header. Tensors are read by range when they are asked for.
 * An `hf:` file is downloaded to the Hugging Face cache first. Any shard of a split model opens all of it.
 * @example const { data, shape } = await (await openGguf("model.gguf")).read("token_embd.weight");
 */
export function openGguf(source: FileSource, options: TransferOptions = {}): Promise<GgufFile> {
  return closingOnFailure(async (keep, sources) => {
    options = checkOptions(options, ["signal", "onProgress"]);
    const location = locateFile(source, options);
    const read = (file: ByteSource): Promise<Shard> => readShard(keep(file), options.signal);
    const shards = await gatherShards(await read(await location.open()), location, read);
    const { version, alignment, values } = shards[0].header;
    // Together the shards are one model, and writing it with these keys would make a broken shard.
    const merged = [...values].filter(([key]) => !isShard(shards[0]) || !SPLIT_KEYS.includes(key));
    const tensors = shards.flatMap((shard) => shard.tensors);
    const unknownTensors = unknownTensorsOf(shards);
    const file = new OpenTensorFile(shards[0].source.label, tensors, sources, unknownTensors);
    return Object.assign(file, { version, alignment, unknownTensors, metadata: new Metadata(new Map(merged)) });
  });
}

function unknownTensorsOf(shards: readonly Shard[]): UnknownTensor[] {
  let before = 0;
  return shards.flatMap((shard) => {
    const placed = shard.header.unknownTensors.map((tensor) => ({ ...tensor, index: before + tensor.index }));
    before += tensorCountOf(shard);
    return placed;
  });
}
