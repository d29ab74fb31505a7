// What a writer checks before its work: that the file can be written, and that nothing else is lost by writing it.
import { GgmlError } from "../base/errors.js";
import { checkWritable } from "../base/host/file-writer.js";
import { statusOf } from "../base/host/files.js";
import { COUNT_KEY, MAGIC } from "./gguf/format.js";
import { readHeader } from "./gguf/header.js";
import { type ByteSource, openLocalFile, readPrefix } from "./io/byte-source.js";
import { type FileSource, localPath, pathIfLocal } from "./locate.js";
import { printable } from "./messages.js";

/** As a message names it. */
export type FileKind = (typeof FILE_KINDS)[keyof typeof FILE_KINDS] | `a GGUF file of the type ${string}`;

export const FILE_KINDS = {
  model: "a model",
  classifier: "a trained classifier",
  adapter: "an adapter",
  imatrix: "an importance matrix",
  checkpoint: "a checkpoint",
  shard: "one shard of a split model",
  /** As an output, any kind of GGUF file. As a file on disk, one whose header cannot be read. */
  gguf: "a GGUF file",
  svg: "an SVG image",
  other: "a file of another kind",
} as const;

export interface Destination {
  readonly path: string | URL | undefined;
  readonly kind: FileKind;
}

/** The keys say what each file is to the user. */
type Named<T> = Readonly<Record<string, T>>;

/** The architectures that the commands `train` and `demo` write. */
const CLASSIFIERS: readonly unknown[] = ["mlp", "cnn"];
const HUB_CACHE = /[/\\]models--[^/\\]+[/\\](blobs|snapshots)[/\\]/;
/** Room for an XML declaration and a comment or two. */
const HEAD_BYTES = 1024;

/** What a GGUF file with this metadata is. */
export function kindOfGguf(metadata: { get(key: string): unknown }): FileKind {
  const type = metadata.get("general.type") ?? "model";
  if (Number(metadata.get(COUNT_KEY)) > 1) return FILE_KINDS.shard;
  if (metadata.get("train.version") !== undefined) return FILE_KINDS.checkpoint;
  if (type === "adapter" || metadata.get("adapter.type") !== undefined) return FILE_KINDS.adapter;
  if (type === "imatrix") return FILE_KINDS.imatrix;
  if (type !== "model") return `a GGUF file of the type ${printable(String(type))}`;
  return CLASSIFIERS.includes(metadata.get("general.architecture")) ? FILE_KINDS.classifier : FILE_KINDS.model;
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

/** Undefined if there is nothing to lose: no file, or an empty one such as mktemp makes. */
export async function kindOfFile(path: string): Promise<FileKind | undefined> {
  const status = await statusOf(path);
  if (status?.kind !== "file" || status.size === 0) return undefined;
  const source = await openLocalFile(path);
  return kindOfSource(source).finally(() => source.close());
}

function mayReplace(kind: FileKind, old: FileKind): boolean {
  if (kind === old) return true;
  if (kind === FILE_KINDS.gguf) return old !== FILE_KINDS.svg && old !== FILE_KINDS.other && old !== FILE_KINDS.shard;
  // A model that was cut short is worth nothing, and a classifier is a model like any other.
  if (old === FILE_KINDS.gguf) return kind === FILE_KINDS.model || kind === FILE_KINDS.shard;
  return kind === FILE_KINDS.model && old === FILE_KINDS.classifier;
}

export function wrongKind(path: string, kind: FileKind, old: FileKind): GgmlError {
  const fault = `that would replace ${old} with ${kind}`;
  return new GgmlError("ARGUMENT", `cannot write ${path}: ${fault}; choose another name, or remove that file first`);
}

/** A shell turns `model-*.gguf` or `folder/*` into several names, and the second would be taken for the output. */
export function checkGgufName(path: string): void {
  const shards = Number(/-\d{5}-of-(\d{5})\.gguf$/.exec(path)?.[1]);
  const format = /\.(safetensors|json)$/i.exec(path)?.[1].toLowerCase();
  const kind = shards > 1 ? FILE_KINDS.shard : format && `a ${format} file`;
  if (!kind) return;
  throw new GgmlError("ARGUMENT", `cannot write a whole GGUF file as ${path}: that names ${kind}; choose another name`);
}

/** The same for every path, link and `file:` URL of one file. Undefined for what is no local file. */
export async function identityOf(source: FileSource | undefined): Promise<string | undefined> {
  const path = pathIfLocal(source);
  return path === undefined ? undefined : (await statusOf(path))?.identity;
}

/** Refuses an output that cannot be written, is an input or another output, or would replace another kind of file. */
export async function checkDestinations(
  outputs: Named<Destination>,
  inputs: Named<FileSource | undefined> = {},
): Promise<void> {
  const taken = new Map<string | undefined, string>();
  for (const [name, { path: location, kind }] of Object.entries(outputs)) {
    if (location === undefined) continue;
    const path = localPath(location);
    const realPath = await checkWritable(path);
    const identity = await identityOf(path);
    for (const [input, source] of Object.entries(inputs)) taken.set(await identityOf(source), input);
    const other = taken.get(identity ?? realPath);
    if (other !== undefined) {
      throw new GgmlError("ARGUMENT", `${other} and ${name} must name different files, but both name ${path}`);
    }
    taken.set(identity ?? realPath, name);
    if (kind !== FILE_KINDS.svg && kind !== FILE_KINDS.shard) checkGgufName(path);
    // An `hf:` address would open the new file from then on.
    if (identity !== undefined && HUB_CACHE.test(realPath)) {
      throw new GgmlError(
        "ARGUMENT",
        `cannot write ${path}: it belongs to the Hugging Face cache; choose another name`,
      );
    }
    const old = await kindOfFile(path);
    if (old !== undefined && !mayReplace(kind, old)) throw wrongKind(path, kind, old);
  }
}
