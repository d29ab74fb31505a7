// Checks output paths before any work starts: each must be writable, and writing it must not destroy an input or a file
// of another kind.
import { GgmlError } from "../base/errors.js";
import { checkWritable } from "../base/host/file-writer.js";
import { statusOf } from "../base/host/files.js";
import { MAGIC, SPLIT_COUNT_KEY } from "./gguf/format.js";
import { readHeader } from "./gguf/header.js";
import { type ByteSource, openLocalFile, readPrefix } from "./io/byte-source.js";
import { type FileSource, localPath, pathIfLocal } from "./locate.js";
import { printable } from "./messages.js";

/** The values are the words that error messages use. */
type FileKind = (typeof FILE_KINDS)[keyof typeof FILE_KINDS] | `a GGUF file of the type ${string}`;

interface Destination {
  readonly path: string | URL | undefined;
  readonly kind: FileKind;
}

/** The keys name each file's role in error messages, such as "--output". */
type ByRole<T> = Readonly<Record<string, T>>;

export const FILE_KINDS = {
  model: "a model",
  classifier: "a trained classifier",
  adapter: "an adapter",
  imatrix: "an importance matrix",
  checkpoint: "a checkpoint",
  shard: "one shard of a split model",
  /** As an output: any kind of GGUF file. As an existing file: a GGUF file whose header cannot be parsed. */
  gguf: "a GGUF file",
  svg: "an SVG image",
  other: "a file of another kind",
} as const;

/** The architectures that the commands `train` and `demo` write. */
const CLASSIFIERS: readonly unknown[] = ["mlp", "cnn"];
const HUB_CACHE = /[/\\]models--[^/\\]+[/\\](blobs|snapshots)[/\\]/;
/** Room for an XML declaration and a comment or two. */
const HEAD_BYTES = 1024;

/** Refuses an output that cannot be written, is an input or another output, or would replace another kind of file. */
export async function checkDestinations(
  outputs: ByRole<Destination>,
  inputs: ByRole<FileSource | undefined> = {},
): Promise<void> {
  const roleByFile = new Map<string | undefined, string>();
  for (const [name, { path: location, kind }] of Object.entries(outputs)) {
    if (location === undefined) continue;
    const path = localPath(location);
    const realPath = await checkWritable(path);
    const identity = await identityOf(path);
    for (const [input, source] of Object.entries(inputs)) roleByFile.set(await identityOf(source), input);
    const other = roleByFile.get(identity ?? realPath);
    if (other !== undefined) {
      throw new GgmlError("ARGUMENT", `${other} and ${name} must name different files, but both name ${path}`);
    }
    roleByFile.set(identity ?? realPath, name);
    if (kind !== FILE_KINDS.svg && kind !== FILE_KINDS.shard) checkGgufName(path);
    // Overwriting a cached file would change what its `hf:` address opens.
    if (identity !== undefined && HUB_CACHE.test(realPath)) {
      const message = `cannot write ${path}: it belongs to the Hugging Face cache; choose another name`;
      throw new GgmlError("ARGUMENT", message);
    }
    const old = await kindOfFile(path);
    if (old !== undefined && !mayReplace(kind, old)) throw wrongKind(path, kind, old);
  }
}

function mayReplace(kind: FileKind, old: FileKind): boolean {
  if (kind === old) return true;
  if (kind === FILE_KINDS.gguf) return old !== FILE_KINDS.svg && old !== FILE_KINDS.other && old !== FILE_KINDS.shard;
  // A truncated model is worthless, and a classifier counts as a model.
  if (old === FILE_KINDS.gguf) return kind === FILE_KINDS.model || kind === FILE_KINDS.shard;
  return kind === FILE_KINDS.model && old === FILE_KINDS.classifier;
}

export function wrongKind(path: string, kind: FileKind, old: FileKind): GgmlError {
  const reason = `that would replace ${old} with ${kind}`;
  return new GgmlError("ARGUMENT", `cannot write ${path}: ${reason}; choose another name, or remove that file first`);
}

/** Catches a shell glob: `model-*.gguf` or `folder/*` expands to several names, and the second becomes the output. */
export function checkGgufName(path: string): void {
  const shards = Number(/-\d{5}-of-(\d{5})\.gguf$/.exec(path)?.[1]);
  const format = /\.(safetensors|json)$/i.exec(path)?.[1].toLowerCase();
  const kind = shards > 1 ? FILE_KINDS.shard : format && `a ${format} file`;
  if (!kind) return;
  throw new GgmlError("ARGUMENT", `cannot write a whole GGUF file as ${path}: that names ${kind}; choose another name`);
}

/** An id that is equal for every path, link and `file:` URL of one file. Undefined unless that is a local file. */
export async function identityOf(source: FileSource | undefined): Promise<string | undefined> {
  const path = pathIfLocal(source);
  return path === undefined ? undefined : (await statusOf(path))?.identity;
}

/** Undefined if there is nothing to lose: no file, or an empty one such as `mktemp` creates. */
export async function kindOfFile(path: string): Promise<FileKind | undefined> {
  const status = await statusOf(path);
  if (status?.kind !== "file" || status.size === 0) return undefined;
  const source = await openLocalFile(path);
  return kindOfSource(source).finally(() => source.close());
}

async function kindOfSource(source: ByteSource): Promise<FileKind> {
  const head = String.fromCharCode(...(await readPrefix(source, HEAD_BYTES)));
  if (/^(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg\b/.test(head)) return FILE_KINDS.svg;
  if (!head.startsWith(MAGIC)) return FILE_KINDS.other;
  try {
    const { values } = await readHeader(source, undefined);
    return kindOfGguf({ get: (key: string): unknown => values.get(key)?.value });
  } catch (error) {
    if (error instanceof GgmlError && error.code !== "IO") return FILE_KINDS.gguf;
    throw error;
  }
}

export function kindOfGguf(metadata: { get(key: string): unknown }): FileKind {
  const type = metadata.get("general.type") ?? "model";
  if (Number(metadata.get(SPLIT_COUNT_KEY)) > 1) return FILE_KINDS.shard;
  if (metadata.get("train.version") !== undefined) return FILE_KINDS.checkpoint;
  if (type === "adapter" || metadata.get("adapter.type") !== undefined) return FILE_KINDS.adapter;
  if (type === "imatrix") return FILE_KINDS.imatrix;
  if (type !== "model") return `a GGUF file of the type ${printable(String(type))}`;
  return CLASSIFIERS.includes(metadata.get("general.architecture")) ? FILE_KINDS.classifier : FILE_KINDS.model;
}
