import { sourceOfBlob, type TransferOptions } from "../byte-source.js";
import { isRetryable, isTransient, labelOfUrl, request } from "../http.js";
import type * as node from "../url-source.js";
import { download, readCached, storeInCache, versionOf } from "./downloads.js";

/** Revalidates a cached file. If the server is unreachable, the cached copy counts as current. */
async function isCurrent(url: URL, version: string, { signal }: TransferOptions): Promise<boolean> {
  try {
    const response = await request(url, { method: "HEAD", cache: "no-store", signal });
    return isRetryable(response.status) || (response.status === 200 && versionOf(response) === version);
  } catch (error) {
    if (isTransient(error)) return true;
    throw error;
  }
}

async function contentsOf(url: URL, options: TransferOptions): Promise<Blob> {
  const cached = await readCached(url);
  if (cached && (await isCurrent(url, cached.version, options))) return cached.blob;
  const fresh = await download(url, labelOfUrl(url), options);
  return fresh.version === "" ? fresh.blob : storeInCache(url, fresh);
}

/** In a browser, the whole file is downloaded, and stays cached until the server's copy changes. */
export const openUrl: typeof node.openUrl = async (url, options) =>
  sourceOfBlob(await contentsOf(url, options), labelOfUrl(url));
