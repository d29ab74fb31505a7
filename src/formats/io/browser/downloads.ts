// A browser's downloads, stored with the Cache API. An entry is stored atomically, once it is complete. If storage is
// absent, forbidden or full, downloads work but are not cached.
import { throwIfAborted } from "../../../base/errors.js";
import type { TransferOptions } from "../byte-source.js";
import { type HttpResponse, labelOfUrl, readBlob, request, statusError } from "../http.js";

const CACHE_NAME = "ggml-ts";
const VERSION_HEADER = "x-ggml-version";

export interface Download {
  readonly blob: Blob;
  /** An HTTP validator, which changes when the server's file does. Empty if the server sends none. */
  readonly version: string;
}

async function tryCache<T>(use: (cache: Cache) => Promise<T>): Promise<T | undefined> {
  try {
    return await use(await caches.open(CACHE_NAME));
  } catch {
    return undefined;
  }
}

export function readCached(url: URL): Promise<Download | undefined> {
  return tryCache(async (cache) => {
    const entry = await cache.match(url);
    return entry && { blob: await entry.blob(), version: entry.headers.get(VERSION_HEADER) ?? "" };
  });
}

/** Returns the cached copy if storing succeeded, so that the download's own memory can be freed. */
export async function storeInCache(url: URL, { blob, version }: Download): Promise<Blob> {
  const isStored = await tryCache(async (cache) => {
    await cache.put(url, new Response(blob, { headers: { [VERSION_HEADER]: version } }));
    return true;
  });
  return (isStored && (await readCached(url))?.blob) || blob;
}

export function versionOf({ headers }: HttpResponse): string {
  const modified = headers.get("last-modified");
  return headers.get("etag") ?? (modified ? `${modified}; ${headers.get("content-length")}` : "");
}

/** Bypasses the browser's HTTP cache, which would hold a second copy. `file` is the name in progress reports. */
export async function download(
  url: URL,
  file: string,
  options: TransferOptions,
  errorFor: (response: HttpResponse) => Error = (response: HttpResponse): Error =>
    statusError(labelOfUrl(url), response),
): Promise<Download> {
  const response = await request(url, { cache: "no-store", signal: options.signal });
  if (response.status !== 200) {
    response.discard();
    throw errorFor(response);
  }
  const blob = await readBlob(response, file, options);
  throwIfAborted(options.signal);
  return { blob, version: versionOf(response) };
}
