import { GgmlError } from "../../base/errors.js";
import type { ByteSource } from "../io/byte-source.js";
import { openShard } from "../io/folder.js";
import type { FileLocation } from "../locate.js";
import { damaged, describe } from "../messages.js";
import { type Shard, tensorCountOf } from "./shard.js";

/** llama.cpp's convention: each shard is a whole GGUF file with these keys, and the first has all other metadata. */
export const INDEX_KEY = "split.no";
export const COUNT_KEY = "split.count";
export const TENSOR_COUNT_KEY = "split.tensors.count";
export const SPLIT_KEYS: readonly string[] = [INDEX_KEY, COUNT_KEY, TENSOR_COUNT_KEY];

function digits(value: number): string {
  return String(value).padStart(5, "0");
}

export function shardName(stem: string, index: number, count: number): string {
  return `${stem}-${digits(index + 1)}-of-${digits(count)}.gguf`;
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
