import { GgmlError } from "../../base/errors.js";
import { type ByteSource, sourceOfBlob, type TransferOptions } from "./byte-source.js";
import { collect, contentRange, isOutOfReach, labelOfUrl, type Reply, request, statusError } from "./http.js";

/** The first request brings this much, which is all of a small header. */
const HEAD_BYTES = 2 ** 16;

function requestRange(url: URL, start: number, end: number, signal: AbortSignal | undefined): Promise<Reply> {
  return request(url, { headers: { range: `bytes=${start}-${end - 1}` }, signal });
}

/** A server may store a file compressed. Its ranges then count the compressed bytes. */
function isEncoded({ headers }: Reply): boolean {
  return !/^(identity)?$/i.test(headers.get("content-encoding") ?? "");
}

/** Changes when the file does. */
function validatorOf({ headers }: Reply): string | null {
  return headers.get("etag") ?? headers.get("last-modified");
}

/** Reads by HTTP range. From a server whose ranges are of no use, the whole file is taken into memory. */
export async function openUrl(url: URL, options: TransferOptions): Promise<ByteSource> {
  const label = labelOfUrl(url);
  let reply = await requestRange(url, 0, HEAD_BYTES, options.signal);
  if (reply.status === 206) {
    const total = contentRange(reply)?.total;
    if (total !== undefined && !isEncoded(reply)) {
      const source = new UrlSource(url, total, validatorOf(reply));
      await source.keepHead(reply);
      return source;
    }
    reply.discard();
    reply = await request(url, { signal: options.signal });
  }
  if (reply.status === 200) return sourceOfBlob(await collect(reply, label, options), label);
  reply.discard();
  if (reply.status === 416) return sourceOfBlob(new Blob(), label);
  throw statusError(label, reply);
}

class UrlSource implements ByteSource {
  readonly label: string;
  readonly size: number;
  readonly #url: URL;
  readonly #validator: string | null;
  readonly #reads = new Set<AbortController>();
  #head = new Uint8Array();

  constructor(url: URL, size: number, validator: string | null) {
    this.label = labelOfUrl(url);
    this.size = size;
    this.#url = url;
    this.#validator = validator;
  }

  async keepHead(reply: Reply): Promise<void> {
    const head = new Uint8Array(Math.min(this.size, HEAD_BYTES));
    this.#head = head.subarray(0, await this.#receive(reply, head, 0));
  }

  async read(target: Uint8Array, position: number): Promise<void> {
    const known = this.#head.subarray(position, position + target.length);
    target.set(known);
    const reading = new AbortController();
    this.#reads.add(reading);
    try {
      for (let done = known.length; done < target.length; ) {
        const reply = await requestRange(this.#url, position + done, position + target.length, reading.signal);
        done += await this.#receive(reply, target.subarray(done), position + done);
      }
    } finally {
      this.#reads.delete(reading);
    }
  }

  async close(): Promise<void> {
    for (const reading of this.#reads) reading.abort();
  }

  /** Returns how many bytes came, at least one. A connection that breaks after some is no error: ask for the rest. */
  async #receive(reply: Reply, target: Uint8Array, position: number): Promise<number> {
    const fault = this.#faultOf(reply, position);
    if (fault) {
      reply.discard();
      throw fault;
    }
    let received = 0;
    // A server may ignore any range, as caches do for a file that they have dropped.
    let unwanted = reply.status === 200 ? position : 0;
    try {
      for await (const bytes of reply.body()) {
        const chunk = bytes.subarray(unwanted);
        unwanted -= bytes.length - chunk.length;
        const wanted = chunk.subarray(0, target.length - received);
        target.set(wanted, received);
        received += wanted.length;
        if (wanted.length < chunk.length) break;
      }
    } catch (error) {
      if (received === 0 || !isOutOfReach(error)) throw error;
    }
    if (received === 0) throw new GgmlError("NETWORK", `cannot fetch ${this.label}: the server sent an empty range`);
    return received;
  }

  #faultOf(reply: Reply, position: number): GgmlError | undefined {
    const length = reply.headers.get("content-length");
    const range = reply.status === 200 ? { start: position, total: length ?? undefined } : contentRange(reply);
    if (!range || isEncoded(reply)) return statusError(this.label, reply);
    if (Number(range.total ?? this.size) !== this.size || validatorOf(reply) !== this.#validator) {
      return new GgmlError("NETWORK", `${this.label} has changed on the server since it was opened; open it again`);
    }
    if (range.start === position) return undefined;
    return new GgmlError("NETWORK", `cannot fetch ${this.label}: asked for byte ${position}, got byte ${range.start}`);
  }
}
