import { checkOptions } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { BLOCK_FORMATS } from "../../dtypes/codec.js";
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { type ByteSource, closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { openShard } from "../io/folder.js";
import type { FileLocation } from "../locate.js";
import { type FileSource, locateFile } from "../locate.js";
import { damaged, describe } from "../messages.js";
import type { LazyTensor, UnknownTensor } from "../tensors/lazy-tensor.js";
import { blockwiseReader, forTensor } from "../tensors/lazy-tensor.js";
import { OpenTensorFile, type TensorFile } from "../tensors/sources.js";
import { COUNT_KEY, digits, INDEX_KEY, SPLIT_KEYS, shardName, TENSOR_COUNT_KEY } from "./format.js";
import { type GgufHeader, readHeader } from "./header.js";
import { type GgufMetadata, Metadata } from "./metadata.js";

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

/** One GGUF file: a whole model, or a part of a split one. */
export interface Shard {
  readonly source: ByteSource;
  readonly header: GgufHeader;
  readonly tensors: readonly LazyTensor[];
}

export function tensorCountOf({ header }: Shard): number {
  return header.tensors.length + header.unknownTensors.length;
}

export async function readShard(source: ByteSource, signal: AbortSignal | undefined): Promise<Shard> {
  const header = await readHeader(source, signal);
  const tensors = header.tensors.map(({ name, dtype, shape, offset }): LazyTensor => {
    const start = header.dataStart + offset;
    const readRange = (target: Uint8Array, byteOffset: number): Promise<void> =>
      source.read(target, start + byteOffset);
    return { name, dtype, shape, readRange };
  });
  return { source, header, tensors: header.bigEndian ? tensors.map(fromBigEndian) : tensors };
}

/** A split may have only one shard. A file that llama.cpp has merged keeps the keys, with a count of 0. */
export function isShard(shard: Shard): boolean {
  return Number(splitValue(shard, COUNT_KEY)) >= 1;
}

function splitValue({ header }: Shard, key: string): unknown {
  return header.values.get(key)?.value;
}

/** All shards of the model that `opened` belongs to, in order. */
export async function gatherShards(
  opened: Shard,
  { name, openSibling }: FileLocation,
  read: (source: ByteSource) => Promise<Shard>,
): Promise<Shard[]> {
  const count = splitValue(opened, COUNT_KEY);
  if (typeof count !== "number" || !(count > 1)) return [opened];
  const stem = new RegExp(`^(.*)-\\d{5}-of-${digits(count)}\\.gguf$`).exec(name)?.[1];
  if (stem === undefined || !openSibling) {
    const fix = `open it by a path or URL that ends in -00001-of-${digits(count)}.gguf, beside the others`;
    throw new GgmlError("ARGUMENT", `${opened.source.label} is one of the ${count} shards of a split model; ${fix}`);
  }

  const shards: Shard[] = [];
  for (let index = 0; index < count; index++) {
    const wanted = shardName(stem, index, count);
    const shard = wanted === name ? opened : await read(await openShard(openSibling, wanted));
    if (splitValue(shard, INDEX_KEY) !== index || splitValue(shard, COUNT_KEY) !== count) {
      throw damaged(shard.source, `by its name it is shard ${index + 1} of ${count}, but its split keys disagree`);
    }
    shards.push(shard);
  }
  const promised = splitValue(shards[0], TENSOR_COUNT_KEY);
  const found = shards.reduce((sum, shard) => sum + tensorCountOf(shard), 0);
  if (promised !== undefined && promised !== found) {
    throw damaged(shards[0].source, `${TENSOR_COUNT_KEY} is ${describe(promised)}, but the shards hold ${found}`);
  }
  return shards;
}

export function swapBlocks(dtype: DType, bytes: Uint8Array): void {
  const { blockBytes } = LAYOUTS[dtype];
  const fields = isQuantized(dtype) ? BLOCK_FORMATS[dtype].wideFields : [[0, blockBytes]];
  for (const [offset, width] of fields) {
    for (let field = offset; field < bytes.length; field += blockBytes) {
      for (let low = field, high = field + width - 1; low < high; low++, high--) {
        const byte = bytes[low];
        bytes[low] = bytes[high];
        bytes[high] = byte;
      }
    }
  }
}

export function fromBigEndian(tensor: LazyTensor): LazyTensor {
  const { name, dtype } = tensor;
  async function produce(bytes: Uint8Array, firstValue: number): Promise<void> {
    await tensor.readRange(bytes, bytesFor(dtype, firstValue));
    forTensor(name, () => swapBlocks(dtype, bytes));
  }
  return { ...tensor, readRange: blockwiseReader(dtype, LAYOUTS[dtype].blockLength, produce) };
}
