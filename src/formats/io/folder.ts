import { GgmlError } from "../../base/errors.js";
import { isFile, joinPath } from "../../base/host/files.js";
import { quote } from "../messages.js";
import type { TransferOptions } from "./byte-source.js";
import { type ByteSource, openLocalFile } from "./byte-source.js";
import { encodePath, labelOfUrl, request, statusError } from "./http.js";
import { openUrl } from "./url-source.js";

/** Files by name, on disk, on the web or on the hub. */
export interface Folder {
  readonly label: string;
  /** One of the names that exists: the first, unless another is known to without asking a server. */
  find(names: readonly string[]): Promise<string | undefined>;
  open(name: string): Promise<ByteSource>;
}

/** Names come from users, servers and index files. None may lead out of its folder, on any system. */
export function isContainedName(name: unknown): name is string {
  if (typeof name !== "string" || /[\\:\p{Cc}]/u.test(name) || /\p{Cs}/u.test(name)) return false;
  return name.split("/").every((part) => !/^[. ]*$/.test(part));
}

export function checkContainedName(name: string): string {
  if (isContainedName(name)) return name;
  const rule = 'a relative path such as "config.json", with no ".." in it';
  throw new GgmlError("ARGUMENT", `${quote(String(name))} is no name for a file in a folder; expected ${rule}`);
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

export async function openShard(open: (name: string) => Promise<ByteSource>, name: string): Promise<ByteSource> {
  try {
    return await open(name);
  } catch (cause) {
    if (!(cause instanceof GgmlError) || cause.code !== "NOT_FOUND") throw cause;
    throw new GgmlError("NOT_FOUND", `a shard of the model is missing: ${cause.message}`, { cause });
  }
}

/** The files under a URL that ends with a slash. Its query goes with every request. */
export function webFolder(url: URL, options: TransferOptions): Folder {
  const urlOf = (name: string): URL => new URL(encodePath(checkContainedName(name)) + url.search, url);

  async function exists(file: URL): Promise<boolean> {
    const reply = await request(file, { method: "HEAD", signal: options.signal });
    reply.discard();
    // For a missing file, a bucket may deny access, and a single-page site sends its page.
    if (reply.status === 404 || reply.status === 403) return false;
    if (reply.status !== 200) throw statusError(labelOfUrl(file), reply);
    return !reply.headers.get("content-type")?.startsWith("text/html");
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
