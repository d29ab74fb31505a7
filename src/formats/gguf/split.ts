import { GgmlError } from "../../base/errors.js";
import type { ByteSource } from "../io/byte-source.js";
import { openShard } from "../io/folder.js";
import type { FileLocation } from "../locate.js";
import { damaged, describe } from "../messages.js";
import type { Shard } from "./shard.js";

/** llama.cpp's convention: each shard is a whole GGUF file with these keys, and the first has all other metadata. */
const INDEX_KEY = "split.no";
const COUNT_KEY = "split.count";
const TENSOR_COUNT_KEY = "split.tensors.count";
export const SPLIT_KEYS: readonly string[] = [INDEX_KEY, COUNT_KEY, TENSOR_COUNT_KEY];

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
  const digits = (value: number): string => String(value).padStart(5, "0");
  const stem = new RegExp(`^(.*)-\\d{5}-of-${digits(count)}\\.gguf$`).exec(name)?.[1];
  if (stem === undefined || !openSibling) {
    const fix = `open it by a path or URL that ends in -00001-of-${digits(count)}.gguf, beside the others`;
    throw new GgmlError("ARGUMENT", `${opened.source.label} is one of the ${count} shards of a split model; ${fix}`);
  }

  const shards: Shard[] = [];
  for (let index = 0; index < count; index++) {
    const shardName = `${stem}-${digits(index + 1)}-of-${digits(count)}.gguf`;
    const shard = shardName === name ? opened : await read(await openShard(openSibling, shardName));
    if (splitValue(shard, INDEX_KEY) !== index || splitValue(shard, COUNT_KEY) !== count) {
      throw damaged(shard.source, `by its name it is shard ${index + 1} of ${count}, but its split keys disagree`);
    }
    shards.push(shard);
  }
  const promised = splitValue(shards[0], TENSOR_COUNT_KEY);
  const found = shards.reduce((sum, shard) => sum + shard.tensors.length, 0);
  if (promised !== undefined && promised !== found) {
    throw damaged(shards[0].source, `${TENSOR_COUNT_KEY} is ${describe(promised)}, but the shards hold ${found}`);
  }
  return shards;
}
