// Resolves a `FileSource` (a path, a URL, a hub address or the contents themselves) to a file or folder to read.
import { GgmlError } from "../base/errors.js";
import {
  baseName,
  isPipe,
  joinPath,
  labelOfPath,
  parentPath,
  pathOfUrl,
  readStream,
  resolveOnPage,
  statusOf,
} from "../base/host/files.js";
import { bytesOf } from "../dtypes/codec.js";
import { chooseGguf, type HubAddress, isHubAddress, parseHubAddress } from "./hub/address.js";
import { HubFolder } from "./hub/folder.js";
import { type ByteSource, openLocalFile, sourceOfBlob, sourceOfBytes, type TransferOptions } from "./io/byte-source.js";
import { type Folder, localFolder, webFolder } from "./io/folder.js";
import { decodePath, encodePath } from "./io/http.js";
import { openUrl } from "./io/url-source.js";
import { describe, quote } from "./messages.js";

/** A path, an `http(s):` or `file:` URL, `hf:owner/name[@revision]/file`, or the file's contents. */
export type FileSource = string | URL | Blob | Uint8Array | ArrayBuffer;

export interface FileLocation {
  /** The base name, or "" if there is none. A bare hub repository has none until `open` has chosen a file. */
  readonly name: string;
  open(): Promise<ByteSource>;
  /** Opens another file in the same folder. Absent for bytes and Blobs. */
  readonly openSibling?: (name: string) => Promise<ByteSource>;
}

const MAX_PIPE_BYTES = 2 ** 31;
const drainedPipes = new WeakSet<Blob>();

export function locateFile(source: FileSource, options: TransferOptions): FileLocation {
  if (typeof source !== "string" && !(source instanceof URL)) {
    const contents = sourceOfContents(source);
    return { name: "", open: async (): Promise<ByteSource> => contents };
  }
  const text = resolveOnPage(String(source));
  if (isHubAddress(text)) return locateOnHub(parseHubAddress(text), options);
  if (isWebUrl(text)) return locateOnWeb(parseUrl(text), options);
  const path = localPath(source);
  return {
    name: baseName(path),
    open: (): Promise<ByteSource> => openLocalFile(path),
    openSibling: (name: string): Promise<ByteSource> => openLocalFile(joinPath(parentPath(path), name)),
  };
}

/** Undefined if `source` is not a folder. A hub address is taken for a file if its last component has an extension. */
export async function locateFolder(source: FileSource, options: TransferOptions): Promise<Folder | undefined> {
  if (typeof source !== "string" && !(source instanceof URL)) return undefined;
  const text = resolveOnPage(String(source));
  if (isHubAddress(text)) {
    const address = parseHubAddress(text);
    return address.tag || /\.[a-z]+$/i.test(address.path) ? undefined : new HubFolder(address, options);
  }
  if (isWebUrl(text)) {
    const url = parseUrl(text);
    return url.pathname.endsWith("/") ? webFolder(url, options) : undefined;
  }
  const path = localPath(source);
  const status = await statusOf(path);
  if (status) return status.kind === "folder" ? localFolder(path) : undefined;
  const hint = /^\w[\w.-]*\/[\w.-]+(:\w+)?$/.test(path)
    ? `; for a model on the Hugging Face hub, write hf:${path}`
    : "";
  throw new GgmlError("NOT_FOUND", `cannot open ${path}: no such file or directory${hint}`);
}

export function localPath(location: string | URL): string {
  if (location instanceof URL || /^file:\/\//i.test(location)) return pathOfUrl(location);
  if (typeof location === "string" && location !== "" && !/^(hf:|[a-z][\w+.-]+:\/\/)/i.test(location)) return location;
  throw new GgmlError("ARGUMENT", `expected the path of a local file, but got ${describe(location)}`);
}

/** Undefined for in-memory contents, and for a file on the web or the hub. */
export function pathIfLocal(source: FileSource | undefined): string | undefined {
  if (typeof source !== "string" && !(source instanceof URL)) return undefined;
  const text = resolveOnPage(String(source));
  return isHubAddress(text) || isWebUrl(text) ? undefined : localPath(source);
}

export function isOnWeb(source: FileSource): boolean {
  return (typeof source === "string" || source instanceof URL) && isWebUrl(resolveOnPage(String(source)));
}

/** Pipes cannot seek, so this buffers a whole pipe in memory. Any other source is returned unchanged. */
export async function drainIfPipe(source: FileSource, signal: AbortSignal | undefined): Promise<FileSource> {
  const path = pathIfLocal(source);
  if (path === undefined || !(await isPipe(path))) return source;
  const parts: Blob[] = [];
  let size = 0;
  for await (const chunk of readStream(path, signal)) {
    parts.push(new Blob([chunk]));
    size += chunk.length;
    if (size <= MAX_PIPE_BYTES) continue;
    throw new GgmlError("ARGUMENT", `${labelOfPath(path)} is a pipe of over 2 GiB; save it to a file first`);
  }
  const file = new File(parts, labelOfPath(path));
  drainedPipes.add(file);
  return file;
}

/** Whether `source` is a pipe's contents, as `drainIfPipe` returned them. */
export function wasPipe(source: FileSource): boolean {
  return source instanceof Blob && drainedPipes.has(source);
}

function sourceOfContents(contents: Blob | Uint8Array | ArrayBuffer): ByteSource {
  if (contents instanceof Blob)
    return sourceOfBlob(contents, "name" in contents ? `${contents.name}` : "the given Blob");
  if (ArrayBuffer.isView(contents)) return sourceOfBytes(bytesOf(contents));
  if (/ArrayBuffer]$/.test(Object.prototype.toString.call(contents))) return sourceOfBytes(new Uint8Array(contents));
  const expected = "a path, a URL, hf:owner/name/file, a Blob or bytes";
  throw new GgmlError("ARGUMENT", `expected ${expected}, but got ${describe(contents)}`);
}

function locateOnHub(address: HubAddress, options: TransferOptions): FileLocation {
  if (address.path === "") return locateInRepository(address, options);
  const parts = address.path.split("/");
  const name = parts[parts.length - 1];
  const folder = new HubFolder({ ...address, path: parts.slice(0, -1).join("/") }, options);
  return { name, open: (): Promise<ByteSource> => folder.open(name), openSibling: folder.open.bind(folder) };
}

/** A bare repository resolves to one of its GGUF models, which is chosen on the first `open`. */
function locateInRepository(address: HubAddress, options: TransferOptions): FileLocation {
  const folder = new HubFolder(address, options);
  let chosen: FileLocation | undefined;
  const choose = async (): Promise<FileLocation> =>
    (chosen ??= locateOnHub({ ...address, path: chooseGguf(folder.label, await folder.list(), address.tag) }, options));
  return {
    get name(): string {
      return chosen?.name ?? "";
    },
    open: async (): Promise<ByteSource> => (await choose()).open(),
    openSibling: (name: string): Promise<ByteSource> => chosen?.openSibling?.(name) ?? folder.open(name),
  };
}

function locateOnWeb(url: URL, options: TransferOptions): FileLocation {
  const open = (): Promise<ByteSource> => openUrl(url, options);
  if (url.protocol === "blob:") return { name: "", open };
  const last = url.pathname.slice(url.pathname.lastIndexOf("/") + 1);
  return {
    name: decodePath(last),
    open,
    openSibling: (name: string): Promise<ByteSource> => openUrl(new URL(encodePath(name) + url.search, url), options),
  };
}

function isWebUrl(text: string): boolean {
  return /^(https?:\/\/|blob:)/i.test(text);
}

function parseUrl(text: string): URL {
  if (URL.canParse(text)) return new URL(text);
  throw new GgmlError("ARGUMENT", `${quote(text)} is not a valid URL`);
}
