// Opens a GGUF file, or all shards of a split model, as lazy tensors. Big-endian data is byte-swapped as it is read.
import { checkOptions } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { BLOCK_FORMATS } from "../../dtypes/codec.js";
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { type ByteSource, closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { openShard } from "../io/folder.js";
import { type FileLocation, type FileSource, locateFile } from "../locate.js";
import { damaged, describe } from "../messages.js";
import { blockwiseReader, forTensor, type LazyTensor, type UnknownTensor } from "../tensors/lazy-tensor.js";
import { OpenTensorFile, type TensorFile } from "../tensors/sources.js";
import { SPLIT_COUNT_KEY, SPLIT_INDEX_KEY, SPLIT_KEYS, SPLIT_TENSORS_KEY, shardName, shardNumber } from "./format.js";
import { type GgufHeader, readHeader } from "./header.js";
import { type GgufMetadata, Metadata, type StoredValue } from "./metadata.js";

/** An open GGUF file. Shapes are outermost first, the reverse of their order in the file. */
export interface GgufFile extends TensorFile {
  readonly version: number;
  readonly alignment: number;
  readonly metadata: GgufMetadata;
  /** @internal The same keys, with arrays that are decoded only if they are asked for. */
  readonly storedValues: ReadonlyMap<string, StoredValue>;
  /** Tensors of unknown types, which `tensors` omits. Reading one throws, as does writing or converting the file. */
  readonly unknownTensors: readonly UnknownTensor[];
}

/** One GGUF file: a whole model, or a part of a split one. */
interface GgufShard {
  readonly source: ByteSource;
  readonly header: GgufHeader;
  readonly tensors: readonly LazyTensor[];
}

/**
 * Reads a GGUF file's header. Tensors are read lazily, by byte range.
 * An `hf:` file is downloaded to the Hugging Face cache first. Any shard of a split model opens the whole model.
 * @example const { data, shape } = await (await openGguf("model.gguf")).read("token_embd.weight");
 */
export function openGguf(source: FileSource, options: TransferOptions = {}): Promise<GgufFile> {
  return closingOnFailure(async (keep, sources) => {
    options = checkOptions(options, ["signal", "onProgress"]);
    const location = locateFile(source, options);
    const read = (file: ByteSource): Promise<GgufShard> => readShard(keep(file), options.signal);
    const shards = await openAllShards(await read(await location.open()), location, read);
    const { version, alignment, values } = shards[0].header;
    // Drop the split keys: with them, a merged copy of the model would claim to be a shard.
    const merged = new Map([...values].filter(([key]) => !isShard(shards[0]) || !SPLIT_KEYS.includes(key)));
    const tensors = shards.flatMap((shard) => shard.tensors);
    const unknownTensors = unknownTensorsOf(shards);
    const file = new OpenTensorFile(shards[0].source.label, tensors, sources, unknownTensors);
    let metadata: Metadata | undefined;
    return Object.defineProperties(Object.assign(file, { version, alignment, unknownTensors }), {
      metadata: { get: (): Metadata => (metadata ??= new Metadata(merged)), enumerable: true },
      storedValues: { value: merged },
    }) as unknown as GgufFile;
  });
}

async function readShard(source: ByteSource, signal: AbortSignal | undefined): Promise<GgufShard> {
  const header = await readHeader(source, signal);
  const tensors = header.tensors.map(({ name, dtype, shape, offset }): LazyTensor => {
    const start = header.dataStart + offset;
    const readRange = (target: Uint8Array, byteOffset: number): Promise<void> =>
      source.read(target, start + byteOffset);
    return { name, dtype, shape, readRange };
  });
  return { source, header, tensors: header.bigEndian ? tensors.map(fromBigEndian) : tensors };
}

/** All shards of the model that `opened` belongs to, in order. */
async function openAllShards(
  opened: GgufShard,
  { name, openSibling }: FileLocation,
  read: (source: ByteSource) => Promise<GgufShard>,
): Promise<GgufShard[]> {
  const count = splitValue(opened, SPLIT_COUNT_KEY);
  if (typeof count !== "number" || !(count > 1)) return [opened];
  const stem = new RegExp(`^(.*)-\\d{5}-of-${shardNumber(count)}\\.gguf$`).exec(name)?.[1];
  if (stem === undefined || !openSibling) {
    const fix = `open it by a path or URL that ends in -00001-of-${shardNumber(count)}.gguf, beside the others`;
    throw new GgmlError("ARGUMENT", `${opened.source.label} is one of the ${count} shards of a split model; ${fix}`);
  }

  const shards: GgufShard[] = [];
  for (let index = 0; index < count; index++) {
    const fileName = shardName(stem, index, count);
    const shard = fileName === name ? opened : await read(await openShard(openSibling, fileName));
    if (splitValue(shard, SPLIT_INDEX_KEY) !== index || splitValue(shard, SPLIT_COUNT_KEY) !== count) {
      throw damaged(shard.source, `by its name it is shard ${index + 1} of ${count}, but its split keys disagree`);
    }
    shards.push(shard);
  }
  const declared = splitValue(shards[0], SPLIT_TENSORS_KEY);
  const found = shards.reduce((sum, shard) => sum + tensorCountOf(shard), 0);
  if (declared !== undefined && declared !== found) {
    throw damaged(shards[0].source, `${SPLIT_TENSORS_KEY} is ${describe(declared)}, but the shards hold ${found}`);
  }
  return shards;
}

function unknownTensorsOf(shards: readonly GgufShard[]): UnknownTensor[] {
  let before = 0;
  return shards.flatMap((shard) => {
    const reindexed = shard.header.unknownTensors.map((tensor) => ({ ...tensor, index: before + tensor.index }));
    before += tensorCountOf(shard);
    return reindexed;
  });
}

function tensorCountOf({ header }: GgufShard): number {
  return header.tensors.length + header.unknownTensors.length;
}

/** A split may have only one shard. A file that llama.cpp has merged keeps the keys, with a count of 0. */
function isShard(shard: GgufShard): boolean {
  return Number(splitValue(shard, SPLIT_COUNT_KEY)) >= 1;
}

function splitValue({ header }: GgufShard, key: string): unknown {
  return header.values.get(key)?.value;
}

/** Reverses the byte order of each element, or of each multi-byte field of a quantised block, in place. */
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

function fromBigEndian(tensor: LazyTensor): LazyTensor {
  const { name, dtype } = tensor;
  async function produce(bytes: Uint8Array, firstValue: number): Promise<void> {
    await tensor.readRange(bytes, bytesFor(dtype, firstValue));
    forTensor(name, () => swapBlocks(dtype, bytes));
  }
  return { ...tensor, readRange: blockwiseReader(dtype, LAYOUTS[dtype].blockLength, produce) };
}
