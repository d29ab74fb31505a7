// Opens and rewrites model files for the commands, with a progress bar and warnings on standard error. `ggml-ts merge`
// is `rewrite`, and `ggml-ts split` is here too.
import { stat } from "node:fs/promises";
import { checkWritable } from "../base/host/file-writer.js";
import { isStandardInput } from "../base/host/files.js";
import { checkDestinations, FILE_KINDS, identityOf, kindOfGguf } from "../formats/destination.js";
import { stemOf, writeShards } from "../formats/gguf/write.js";
import { drainIfPipe, type FileSource, localPath, locateFile } from "../formats/locate.js";
import {
  type GgufFile,
  type GgufMetadata,
  type GgufWriteOptions,
  openGguf,
  openSafetensors,
  type SafetensorsFile,
  type TensorFile,
  type TransferOptions,
  writeGguf,
} from "../gguf.js";
import { ProgressBar } from "./output.js";
import { warn } from "./terminal.js";

export interface SplitFlags {
  readonly maxTensors?: number;
  readonly maxSize?: number;
}

/** Copies a GGUF model, split or not, to one file, with the metadata that `change` returns. */
export async function rewrite(
  input: string,
  output: string,
  signal: AbortSignal,
  {
    change,
    mayBeInPlace = false,
  }: { change?: (metadata: GgufMetadata) => Promise<GgufMetadata>; mayBeInPlace?: boolean } = {},
): Promise<void> {
  const identity = mayBeInPlace ? await identityOf(output) : undefined;
  const isInPlace = identity !== undefined && identity === (await identityOf(input));
  if (isInPlace) await checkWritable(localPath(output));
  // Check once before any download, and again when the input's kind is known.
  else await checkDestinations({ "the output": { path: output, kind: FILE_KINDS.gguf } }, { "the input": input });
  await withOpenFile(openGguf, input, signal, async (file) => {
    const metadata = (await change?.(file.metadata)) ?? file.metadata;
    if (!isInPlace) await checkDestinations({ "the output": { path: output, kind: kindOfGguf(metadata) } });
    await withTransferBar("writing", signal, (options) => writeGguf(output, { metadata, tensors: file }, options));
  });
}

/** Prints the shards' paths. */
export async function split(input: string, prefix: string, flags: SplitFlags, signal: AbortSignal): Promise<void> {
  const { maxTensors, maxSize: maxBytes } = flags;
  // Fail before any download.
  await checkWritable(`${stemOf(prefix)}-00001-of-00001.gguf`);
  await withOpenFile(openGguf, input, signal, async (file) => {
    const checkPaths = (paths: readonly string[]): Promise<void> => {
      const kind = paths.length > 1 ? FILE_KINDS.shard : kindOfGguf(file.metadata);
      const shards = paths.map((path, index) => [`shard ${index + 1}`, { path, kind }]);
      return checkDestinations(Object.fromEntries(shards), { "the input": input });
    };
    const paths = await withTransferBar("writing", signal, (options) =>
      writeShards(prefix, { metadata: file.metadata, tensors: file }, { ...options, maxTensors, maxBytes }, checkPaths),
    );
    console.log(paths.join("\n"));
    if (maxBytes === undefined) return;
    const sizes = await Promise.all(paths.map(async (path) => (await stat(path)).size));
    const oversized = sizes.filter((size) => size > maxBytes);
    if (oversized.length === 0) return;
    const reason = `a tensor or the metadata cannot be divided; the largest has ${Math.max(...oversized)}`;
    warn(`${oversized.length} of the ${paths.length} shards went over ${maxBytes} bytes, since ${reason}`);
  });
}

export async function withTensorFile(
  source: string,
  signal: AbortSignal,
  use: (file: GgufFile | SafetensorsFile) => Promise<void>,
): Promise<void> {
  const contents = await drainIfPipe(source, signal);
  if (await isSafetensors(contents)) await withOpenFile(openSafetensors, contents, signal, use);
  else await withOpenFile(openGguf, contents, signal, use);
}

/** Goes by the file's extension or, for a pipe, by the JSON that follows the header's length. */
async function isSafetensors(source: FileSource): Promise<boolean> {
  if (typeof source === "string" && !isStandardInput(source))
    return /\.safetensors(\.index\.json)?(\?|$)/i.test(source);
  const file = await locateFile(source, {}).open();
  const head = new Uint8Array(Math.min(9, file.size));
  await file.read(head, 0).finally(() => file.close());
  return /^.{4}\0{4}\{/s.test(String.fromCharCode(...head));
}

async function withOpenFile<Opened extends TensorFile>(
  open: (source: FileSource, options: TransferOptions) => Promise<Opened>,
  source: FileSource,
  signal: AbortSignal,
  use: (file: Opened) => Promise<void>,
): Promise<void> {
  const file = await withTransferBar("downloading", signal, ({ onProgress }) => open(source, { signal, onProgress }));
  await use(file).finally(() => file.close());
}

async function withTransferBar<T>(
  verb: string,
  signal: AbortSignal,
  work: (options: GgufWriteOptions) => Promise<T>,
): Promise<T> {
  const bar = new ProgressBar();
  try {
    return await work({
      signal,
      onWarning: (message) => bar.warn(message),
      onProgress: ({ loaded, total }) => bar.show(verb, loaded, total),
    });
  } finally {
    bar.clear();
  }
}
