import { checkOptions } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { writeAllAtomically } from "../../base/host/file-writer.js";
import type { Progress } from "../io/byte-source.js";
import { localPath } from "../locate.js";
import { describe } from "../messages.js";
import { type LazyTensor, storedBytes } from "../tensors/lazy-tensor.js";
import { storeValue } from "./encode-value.js";
import { COUNT_KEY, INDEX_KEY, shardName, TENSOR_COUNT_KEY } from "./split.js";
import type { StoredValue } from "./stored-value.js";
import { alignUp } from "./value-types.js";
import {
  checkContents,
  emit,
  type GgufContents,
  type GgufWriteOptions,
  planFile,
  recordBytes,
  WRITE_OPTIONS,
} from "./write.js";

export interface GgufShardOptions extends GgufWriteOptions {
  /** The most tensors in a shard. The default is 128, or no limit if `maxBytes` is given. */
  readonly maxTensors?: number;
  /** The largest size of a shard's file. A tensor or metadata that is larger by itself gets a shard of its own. */
  readonly maxBytes?: number;
}

type ShardValues = (index: number, count: number) => Map<string, StoredValue>;

const DEFAULT_MAX_TENSORS = 128;
/** The count is stored as a u16. */
const MOST_SHARDS = 65535;

/**
 * Writes a model as `PREFIX-00001-of-0000N.gguf` and so on, as llama.cpp splits one, and returns the paths.
 * No shard gets its name until all are written. To merge them, open any one and write it with `writeGguf`.
 * @example await writeGgufShards("model", { metadata: file.metadata, tensors: file }, { maxBytes: 2e9 });
 */
export function writeGgufShards(
  prefix: string | URL,
  contents: GgufContents,
  options: GgufShardOptions = {},
): Promise<string[]> {
  return writeShards(prefix, contents, options);
}

/** @internal What the shards' paths start with. */
export function stemOf(prefix: string | URL): string {
  const stem = localPath(prefix).replace(/\.gguf$/, "");
  if (!/[/\\]$/.test(stem)) return stem;
  throw new GgmlError("ARGUMENT", `${stem} is a folder; add the start of the shards' names, as in ${stem}model`);
}

/** @internal `checkPaths` may refuse the shards' paths before any is written. */
export async function writeShards(
  prefix: string | URL,
  contents: GgufContents,
  options: GgufShardOptions,
  checkPaths?: (paths: readonly string[]) => Promise<void>,
): Promise<string[]> {
  const stem = stemOf(prefix);
  options = checkOptions(options, [...WRITE_OPTIONS, "maxTensors", "maxBytes"]);
  const { values, tensors } = checkContents(contents, options);
  const valuesOf: ShardValues = (index, count) =>
    new Map([
      ...(index === 0 ? values : []),
      [INDEX_KEY, storeValue("u16", index)],
      [TENSOR_COUNT_KEY, storeValue("i32", tensors.length)],
      [COUNT_KEY, storeValue("u16", count)],
    ]);
  const groups = groupTensors(tensors, valuesOf, options);
  if (groups.length > MOST_SHARDS) {
    throw new GgmlError(
      "ARGUMENT",
      `${groups.length} shards are more than the ${MOST_SHARDS} allowed; make them larger`,
    );
  }

  const plans = groups.map((group, index) => planFile(valuesOf(index, groups.length), group));
  const paths = plans.map((_, index) => shardName(stem, index, plans.length));
  await checkPaths?.(paths);
  const total = plans.reduce((sum, { size }) => sum + size, 0);
  let written = 0;
  const onProgress = ({ file, loaded }: Progress): void =>
    options.onProgress?.({ file, loaded: written + loaded, total });
  await writeAllAtomically(paths, async (writer, index) => {
    await emit(plans[index], writer.write, paths[index], { signal: options.signal, onProgress });
    written += plans[index].size;
  });
  return paths;
}

function groupTensors(
  tensors: readonly LazyTensor[],
  valuesOf: ShardValues,
  options: GgufShardOptions,
): LazyTensor[][] {
  const maxBytes = checkLimit("maxBytes", options.maxBytes) ?? Infinity;
  const maxTensors =
    checkLimit("maxTensors", options.maxTensors) ?? (options.maxBytes ? Infinity : DEFAULT_MAX_TENSORS);
  const [first, later] = [0, 1].map((index) => planFile(valuesOf(index, 0), []));
  const emptyShard = ({ header, alignment }: typeof first): Shard => ({
    tensors: [],
    headerBytes: header.length,
    dataBytes: 0,
    alignment,
  });
  const shards = [emptyShard(first)];
  for (const tensor of tensors) {
    const last = shards[shards.length - 1];
    if (last.tensors.length >= maxTensors || sizeWith(last, tensor) > maxBytes) shards.push(emptyShard(later));
    const shard = shards[shards.length - 1];
    shard.tensors.push(tensor);
    shard.headerBytes += recordBytes(tensor);
    shard.dataBytes += alignUp(storedBytes(tensor), shard.alignment);
  }
  return shards.map((shard) => shard.tensors);
}

interface Shard {
  readonly tensors: LazyTensor[];
  readonly alignment: number;
  headerBytes: number;
  dataBytes: number;
}

function sizeWith({ headerBytes, dataBytes, alignment }: Shard, tensor: LazyTensor): number {
  return alignUp(headerBytes + recordBytes(tensor), alignment) + dataBytes + alignUp(storedBytes(tensor), alignment);
}

function checkLimit(name: string, limit: number | undefined): number | undefined {
  if (limit === undefined || (Number.isSafeInteger(limit) && limit >= 1)) return limit;
  throw new GgmlError("ARGUMENT", `${name} is a whole number from 1 up, but got ${describe(limit)}`);
}
