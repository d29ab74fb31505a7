import { sourceOfBlob, type TransferOptions } from "../byte-source.js";
import { isOutOfReach, isPassing, labelOfUrl, request } from "../http.js";
import type * as node from "../url-source.js";
import { download, keep, recall, versionOf } from "./downloads.js";

/** With the server out of reach, what is cached will do. */
async function isCurrent(url: URL, version: string, { signal }: TransferOptions): Promise<boolean> {
  try {
    const reply = await request(url, { method: "HEAD", cache: "no-store", signal });
    return isPassing(reply.status) || (reply.status === 200 && versionOf(reply) === version);
  } catch (error) {
    if (isOutOfReach(error)) return true;
    throw error;
  }
}

async function contentsOf(url: URL, options: TransferOptions): Promise<Blob> {
  const cached = await recall(url);
  if (cached && (await isCurrent(url, cached.version, options))) return cached.blob;
  const fresh = await download(url, labelOfUrl(url), options);
  return fresh.version === "" ? fresh.blob : keep(url, fresh);
}

/** A page downloads the whole file, and keeps it for as long as the server has the same one. */
export const openUrl: typeof node.openUrl = async (url, options) =>
  sourceOfBlob(await contentsOf(url, options), labelOfUrl(url));
