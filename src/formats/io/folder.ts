// Folders of named files, on disk or under a URL. hub/folder.ts implements the same interface for the hub.
import { GgmlError } from "../../base/errors.js";
import { isFile, joinPath } from "../../base/host/files.js";
import { quote } from "../messages.js";
import { type ByteSource, openLocalFile, type TransferOptions } from "./byte-source.js";
import { encodePath, labelOfUrl, request, statusError } from "./http.js";
import { openUrl } from "./url-source.js";

export interface Folder {
  readonly label: string;
  /** Returns the first of `names` that exists, unless a later one is known to exist without a request. */
  find(names: readonly string[]): Promise<string | undefined>;
  open(name: string): Promise<ByteSource>;
}

export function localFolder(path: string): Folder {
  const pathOf = (name: string): string => joinPath(path, checkContainedName(name));
  return {
    label: path,
    async find(names: readonly string[]): Promise<string | undefined> {
      for (const name of names) if (await isFile(pathOf(name))) return name;
      return undefined;
    },
    open: async (name: string): Promise<ByteSource> => openLocalFile(pathOf(name)),
  };
}

/** The files under a URL that ends with a slash. The URL's query is sent with every request. */
export function webFolder(url: URL, options: TransferOptions): Folder {
  const urlOf = (name: string): URL => new URL(encodePath(checkContainedName(name)) + url.search, url);

  async function exists(file: URL): Promise<boolean> {
    const response = await request(file, { method: "HEAD", signal: options.signal });
    response.discard();
    // For a missing file, a storage bucket may answer 403, and a single-page site answers with its HTML.
    if (response.status === 404 || response.status === 403) return false;
    if (response.status !== 200) throw statusError(labelOfUrl(file), response);
    return !response.headers.get("content-type")?.startsWith("text/html");
  }

  return {
    label: labelOfUrl(url),
    async find(names: readonly string[]): Promise<string | undefined> {
      for (const name of names) if (await exists(urlOf(name))) return name;
      return undefined;
    },
    open: async (name: string): Promise<ByteSource> => openUrl(urlOf(name), options),
  };
}

/** Guards against path traversal, on any OS. Names come from users, servers and index files. */
export function isContainedName(name: unknown): name is string {
  if (typeof name !== "string" || /[\\:\p{Cc}]/u.test(name) || /\p{Cs}/u.test(name)) return false;
  return name.split("/").every((part) => !/^[. ]*$/.test(part));
}

export function checkContainedName(name: string): string {
  if (isContainedName(name)) return name;
  const rule = 'a relative path such as "config.json", with no ".." in it';
  throw new GgmlError("ARGUMENT", `${quote(String(name))} is no name for a file in a folder; expected ${rule}`);
}

export async function openShard(open: (name: string) => Promise<ByteSource>, name: string): Promise<ByteSource> {
  try {
    return await open(name);
  } catch (cause) {
    if (!(cause instanceof GgmlError) || cause.code !== "NOT_FOUND") throw cause;
    throw new GgmlError("NOT_FOUND", `a shard of the model is missing: ${cause.message}`, { cause });
  }
}
