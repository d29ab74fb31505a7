import { yieldIfDue } from "../../base/host/event-loop.js";
import { CHUNK_BYTES, type TransferOptions } from "./byte-source.js";
import type { Reply } from "./http.js";

/** The whole body of a reply. */
export async function collect(reply: Reply, file: string, { onProgress }: TransferOptions): Promise<Blob> {
  const length = Number(reply.headers.get("content-length"));
  const parts: Blob[] = [];
  // A browser keeps Blobs in another process, or on disk, so each should be worth the trip.
  const pending: Uint8Array<ArrayBuffer>[] = [];
  let loaded = 0;
  for await (const chunk of reply.body()) {
    pending.push(chunk as Uint8Array<ArrayBuffer>);
    loaded += chunk.length;
    if (loaded >= (parts.length + 1) * CHUNK_BYTES) parts.push(new Blob(pending.splice(0)));
    onProgress?.({ file, loaded, total: Math.max(length, loaded) });
    // From a fast server, chunks are ready without a turn of the event loop.
    await yieldIfDue();
  }
  return new Blob([...parts, ...pending]);
}
