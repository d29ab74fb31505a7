import { stat } from "node:fs/promises";
import { checkWritable } from "../base/host/file-writer.js";
import { checkDestinations, KINDS, kindOfGguf } from "../formats/destination.js";
import { stemOf, writeShards } from "../formats/gguf/write-shards.js";
import { transferring, withGguf } from "./model-files.js";
import { warn } from "./terminal.js";

export interface SplitFlags {
  readonly maxTensors?: number;
  readonly maxSize?: number;
}

/** Prints the shards' paths. */
export async function split(input: string, prefix: string, flags: SplitFlags, signal: AbortSignal): Promise<void> {
  const { maxTensors, maxSize: maxBytes } = flags;
  // Before any download.
  await checkWritable(`${stemOf(prefix)}-00001-of-00001.gguf`);
  await withGguf(input, signal, async (file) => {
    const checkPaths = (paths: readonly string[]): Promise<void> => {
      const kind = paths.length > 1 ? KINDS.shard : kindOfGguf(file.metadata);
      const shards = paths.map((path, index) => [`shard ${index + 1}`, { path, kind }]);
      return checkDestinations(Object.fromEntries(shards), { "the input": input });
    };
    const paths = await transferring("writing", signal, (options) =>
      writeShards(prefix, { metadata: file.metadata, tensors: file }, { ...options, maxTensors, maxBytes }, checkPaths),
    );
    console.log(paths.join("\n"));
    if (maxBytes === undefined) return;
    const sizes = await Promise.all(paths.map(async (path) => (await stat(path)).size));
    const over = sizes.filter((size) => size > maxBytes);
    if (over.length === 0) return;
    const reason = `a tensor or the metadata cannot be divided; the largest has ${Math.max(...over)}`;
    warn(`${over.length} of the ${paths.length} shards went over ${maxBytes} bytes, since ${reason}`);
  });
}
