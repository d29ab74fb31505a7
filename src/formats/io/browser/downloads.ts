/**
 * Downloads, kept in the Cache API. An entry is put only once all of it has come, and appears whole or not at all.
 * Storage may be absent, forbidden or full, which only means that nothing is kept.
 */
import { throwIfAborted } from "../../../base/errors.js";
import type { TransferOptions } from "../byte-source.js";
import { collect, labelOfUrl, type Reply, request, statusError } from "../http.js";

const CACHE_NAME = "ggml-ts";
const VERSION_HEADER = "x-ggml-version";

export interface Download {
  readonly blob: Blob;
  /** Changes when the server's file does. Empty if the server gives no way to tell. */
  readonly version: string;
}

async function ifStorageAllows<T>(use: (cache: Cache) => Promise<T>): Promise<T | undefined> {
  try {
    return await use(await caches.open(CACHE_NAME));
  } catch {
    return undefined;
  }
}

export function recall(url: URL): Promise<Download | undefined> {
  return ifStorageAllows(async (cache) => {
    const entry = await cache.match(url);
    return entry && { blob: await entry.blob(), version: entry.headers.get(VERSION_HEADER) ?? "" };
  });
}

/** Gives the stored copy, if there is one, so that the download's own memory can go. */
export async function keep(url: URL, { blob, version }: Download): Promise<Blob> {
  const isKept = await ifStorageAllows(async (cache) => {
    await cache.put(url, new Response(blob, { headers: { [VERSION_HEADER]: version } }));
    return true;
  });
  return (isKept && (await recall(url))?.blob) || blob;
}

export function versionOf({ headers }: Reply): string {
  const modified = headers.get("last-modified");
  return headers.get("etag") ?? (modified ? `${modified}; ${headers.get("content-length")}` : "");
}

/** The browser's own cache is bypassed, or it would hold a second copy. `file` names the download in its progress. */
export async function download(
  url: URL,
  file: string,
  options: TransferOptions,
  refusal: (reply: Reply) => Error = (reply: Reply): Error => statusError(labelOfUrl(url), reply),
): Promise<Download> {
  const reply = await request(url, { cache: "no-store", signal: options.signal });
  if (reply.status !== 200) {
    reply.discard();
    throw refusal(reply);
  }
  const blob = await collect(reply, file, options);
  throwIfAborted(options.signal);
  return { blob, version: versionOf(reply) };
}
