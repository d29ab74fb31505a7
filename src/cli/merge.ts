import { writeGguf } from "../gguf.js";
import { transferring, withGguf } from "./model-files.js";

export function merge(shard: string, output: string, signal: AbortSignal): Promise<void> {
  return withGguf(shard, signal, (file) =>
    transferring("writing", signal, (options) =>
      writeGguf(output, { metadata: file.metadata, tensors: file }, options),
    ),
  );
}
