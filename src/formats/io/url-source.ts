// Random access to a file on a web server, through HTTP range requests.
import { GgmlError } from "../../base/errors.js";
import { type ByteSource, sourceOfBlob, type TransferOptions } from "./byte-source.js";
import { contentRange, type HttpResponse, isTransient, labelOfUrl, readBlob, request, statusError } from "./http.js";

/** The first request fetches and caches this much, which covers a small header. */
const HEAD_BYTES = 2 ** 16;

/** Falls back to downloading the whole file into memory if the server's ranges are missing or unusable. */
export async function openUrl(url: URL, options: TransferOptions): Promise<ByteSource> {
  const label = labelOfUrl(url);
  let response = await requestRange(url, 0, HEAD_BYTES, options.signal);
  if (response.status === 206) {
    const total = contentRange(response)?.total;
    if (total !== undefined && !isEncoded(response)) {
      const source = new UrlSource(url, total, validatorOf(response));
      await source.keepHead(response);
      return source;
    }
    response.discard();
    response = await request(url, { signal: options.signal });
  }
  if (response.status === 200) return sourceOfBlob(await readBlob(response, label, options), label);
  response.discard();
  if (response.status === 416) return sourceOfBlob(new Blob(), label);
  throw statusError(label, response);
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

  async keepHead(response: HttpResponse): Promise<void> {
    const head = new Uint8Array(Math.min(this.size, HEAD_BYTES));
    this.#head = head.subarray(0, await this.#receive(response, head, 0));
  }

  async read(target: Uint8Array, position: number): Promise<void> {
    const cached = this.#head.subarray(position, position + target.length);
    target.set(cached);
    const reading = new AbortController();
    this.#reads.add(reading);
    try {
      for (let done = cached.length; done < target.length; ) {
        const response = await requestRange(this.#url, position + done, position + target.length, reading.signal);
        done += await this.#receive(response, target.subarray(done), position + done);
      }
    } finally {
      this.#reads.delete(reading);
    }
  }

  async close(): Promise<void> {
    for (const reading of this.#reads) reading.abort();
  }

  /**
   * Returns the number of bytes received, at least one. If the connection breaks after some, `read` asks for the rest.
   */
  async #receive(response: HttpResponse, target: Uint8Array, position: number): Promise<number> {
    const mismatch = this.#validate(response, position);
    if (mismatch) {
      response.discard();
      throw mismatch;
    }
    let received = 0;
    // A server may ignore any one range request, as caches do for a file that they have evicted.
    let toSkip = response.status === 200 ? position : 0;
    try {
      for await (const bytes of response.body()) {
        const chunk = bytes.subarray(toSkip);
        toSkip -= bytes.length - chunk.length;
        const wanted = chunk.subarray(0, target.length - received);
        target.set(wanted, received);
        received += wanted.length;
        if (wanted.length < chunk.length) break;
      }
    } catch (error) {
      if (received === 0 || !isTransient(error)) throw error;
    }
    if (received === 0) throw new GgmlError("NETWORK", `cannot fetch ${this.label}: the server sent an empty range`);
    return received;
  }

  #validate(response: HttpResponse, position: number): GgmlError | undefined {
    const length = response.headers.get("content-length");
    const range = response.status === 200 ? { start: position, total: length ?? undefined } : contentRange(response);
    if (!range || isEncoded(response)) return statusError(this.label, response);
    if (Number(range.total ?? this.size) !== this.size || validatorOf(response) !== this.#validator) {
      return new GgmlError("NETWORK", `${this.label} has changed on the server since it was opened; open it again`);
    }
    if (range.start === position) return undefined;
    return new GgmlError("NETWORK", `cannot fetch ${this.label}: asked for byte ${position}, got byte ${range.start}`);
  }
}

function requestRange(url: URL, start: number, end: number, signal: AbortSignal | undefined): Promise<HttpResponse> {
  return request(url, { headers: { range: `bytes=${start}-${end - 1}` }, signal });
}

/** A server may store a file compressed. Its ranges then count the compressed bytes. */
function isEncoded({ headers }: HttpResponse): boolean {
  return !/^(identity)?$/i.test(headers.get("content-encoding") ?? "");
}

/** The HTTP validator, which changes when the file does. */
function validatorOf({ headers }: HttpResponse): string | null {
  return headers.get("etag") ?? headers.get("last-modified");
}
