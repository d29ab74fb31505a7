// HTTP over `fetch`, with stall timeouts, retries with backoff, proxies, and errors as `GgmlError`s.
import { abortError, GgmlError, messageOf, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { routeFor } from "../../base/host/proxy.js";
import { CHUNK_BYTES, type TransferOptions } from "./byte-source.js";

interface RequestOptions {
  readonly method?: "GET" | "HEAD";
  readonly headers?: Readonly<Record<string, string>>;
  readonly redirect?: "follow" | "manual";
  readonly cache?: "no-store";
  readonly signal?: AbortSignal;
  /** How long the server may stay silent, which is also the total wait allowed between retries. */
  readonly stallSeconds?: number;
}

export interface HttpResponse {
  readonly status: number;
  readonly headers: Headers;
  /** Either iterate this or call `discard`, to free the connection. */
  body(): AsyncGenerator<Uint8Array>;
  discard(): void;
}

export const DEFAULT_STALL_SECONDS = 30;

const RETRYABLE_STATUSES: readonly number[] = [408, 429, 500, 502, 503, 504];

/** The wait before each retry, unless the server asks for a longer one. */
const BACKOFF_SECONDS: readonly number[] = [0.25, 0.5, 1];

/** Retries on a retryable status, for as long as the waits fit in `stallSeconds`. */
export async function request(url: URL, options: RequestOptions): Promise<HttpResponse> {
  // fetch would refuse it too, in a message that shows the password.
  if (url.username || url.password) {
    throw new GgmlError("ARGUMENT", `cannot fetch ${labelOfUrl(url)}: a URL cannot hold a user name or a password`);
  }
  let waitBudget = options.stallSeconds ?? DEFAULT_STALL_SECONDS;
  for (const backoff of BACKOFF_SECONDS) {
    const response = await requestOnce(url, options);
    const seconds = Math.max(backoff, retryAfterSeconds(response.headers) ?? 0);
    if (!isRetryable(response.status) || seconds > waitBudget) return response;
    response.discard();
    waitBudget -= seconds;
    await sleep(seconds, options.signal);
  }
  return requestOnce(url, options);
}

async function requestOnce(url: URL, options: RequestOptions): Promise<HttpResponse> {
  const { method, headers, redirect, cache, signal, stallSeconds = DEFAULT_STALL_SECONDS } = options;
  const { init, note } = routeFor(url);
  const connection = new AbortController();
  const discard = (): void => connection.abort();

  async function waitFor<T>(step: () => Promise<T>): Promise<T> {
    throwIfAborted(signal);
    const timer = setTimeout(discard, 1000 * stallSeconds);
    signal?.addEventListener("abort", discard);
    try {
      return await step();
    } catch (cause) {
      if (signal?.aborted) throw abortError(signal);
      const detail = messageOf(rootCause(cause)) || "the connection failed";
      const reason = connection.signal.aborted ? `the server sent nothing for ${stallSeconds} s` : detail;
      throw new GgmlError("NETWORK", `cannot fetch ${labelOfUrl(url)}: ${reason}${note}`, { cause });
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", discard);
    }
  }

  const response = await waitFor(() =>
    fetch(url, { ...init, method, headers, redirect, cache, signal: connection.signal }),
  );
  async function* body(): AsyncGenerator<Uint8Array> {
    const reader = response.body?.getReader();
    if (!reader) return;
    try {
      for (;;) {
        const { done, value } = await waitFor(() => reader.read());
        if (done) return;
        yield value;
      }
    } finally {
      discard();
    }
  }
  return { status: response.status, headers: response.headers, body, discard };
}

/** fetch's message is just "fetch failed", with the reason in its cause. A proxy's refusal is one level deeper. */
function rootCause(error: unknown): unknown {
  const { cause } = (error ?? {}) as Error;
  return (cause as Error | undefined)?.cause ?? cause ?? error;
}

/** The wait that the server asks for: in `Retry-After` or, as the hub does, in an exhausted `RateLimit`. */
function retryAfterSeconds(headers: Headers): number | undefined {
  const after = headers.get("retry-after") ?? "";
  if (/^\d+$/.test(after)) return Number(after);
  // An HTTP date is relative to the server's clock.
  const until = Date.parse(after) - (Date.parse(headers.get("date") ?? "") || Date.now());
  if (!Number.isNaN(until)) return Math.max(0, Math.ceil(until / 1000));
  const resets = (headers.get("ratelimit") ?? "")
    .split(",")
    .filter((limit) => /;\s*r=0+\b/.test(limit))
    .flatMap((limit) => /;\s*t=(\d+)/.exec(limit)?.[1] ?? []);
  return resets.length > 0 ? Math.max(...resets.map(Number)) : undefined;
}

export async function sleep(seconds: number, signal: AbortSignal | undefined): Promise<void> {
  throwIfAborted(signal);
  await new Promise<void>((resolve) => {
    const end = (): void => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, 1000 * seconds);
    signal?.addEventListener("abort", end);
  });
  throwIfAborted(signal);
}

/** Reads a response's whole body, and reports progress. */
export async function readBlob(response: HttpResponse, file: string, { onProgress }: TransferOptions): Promise<Blob> {
  const length = Number(response.headers.get("content-length"));
  const parts: Blob[] = [];
  // A browser keeps Blobs in another process or on disk, so small chunks are batched into each.
  const pending: Uint8Array<ArrayBuffer>[] = [];
  let loaded = 0;
  for await (const chunk of response.body()) {
    pending.push(chunk as Uint8Array<ArrayBuffer>);
    loaded += chunk.length;
    if (loaded >= (parts.length + 1) * CHUNK_BYTES) parts.push(new Blob(pending.splice(0)));
    onProgress?.({ file, loaded, total: Math.max(length, loaded) });
    // With a fast server, chunks resolve as microtasks, which would starve the event loop.
    await yieldIfDue();
  }
  return new Blob([...parts, ...pending]);
}

/** Parses a 206 response's Content-Range: the first byte, and the whole file's size if the server knows it. */
export function contentRange(response: HttpResponse): { start: number; total: number | undefined } | undefined {
  const match = /^bytes (\d{1,15})-\d+\/(?:(\d{1,15})|\*)$/i.exec(response.headers.get("content-range") ?? "");
  if (response.status !== 206 || !match) return undefined;
  return { start: Number(match[1]), total: match[2] === undefined ? undefined : Number(match[2]) };
}

/** `advice` is appended to the message for a rate limit. */
export function statusError(label: string, { status, headers }: HttpResponse, advice = ""): GgmlError {
  const httpError = (code: "NETWORK" | "NOT_FOUND", reason: string, options?: ErrorOptions): GgmlError =>
    new GgmlError(code, `cannot fetch ${label} (HTTP ${status}): ${reason}`, options);
  if (status === 404) return httpError("NOT_FOUND", "there is no such file");
  if (status === 401 || status === 403) return httpError("NETWORK", "the server denies access");
  if (status === 407)
    return httpError("NETWORK", "the proxy wants a password; give it as http://user:password@host:port");
  if (!isRetryable(status))
    return httpError("NETWORK", status >= 500 ? "the server failed" : "the reply was unexpected");
  const seconds = retryAfterSeconds(headers);
  const again = `try again ${seconds === undefined ? "later" : `in ${seconds} s`}`;
  const reason = status === 429 ? `too many requests; ${again}${advice}` : `the server failed; ${again}`;
  return httpError("NETWORK", reason, { cause: new Error(`HTTP ${status}`) });
}

export function isRetryable(status: number): boolean {
  return RETRYABLE_STATUSES.includes(status);
}

/**
 * Whether an error is a failed or broken connection, or a retryable status. These are the `NETWORK` errors that have a
 * cause. They say nothing about the file, so a retry or a cached copy may still serve.
 */
export function isTransient(error: unknown): boolean {
  return error instanceof GgmlError && error.code === "NETWORK" && error.cause !== undefined;
}

/** Leaves out the query and any password, which may be secrets. */
export function labelOfUrl(url: URL): string {
  return url.origin + url.pathname;
}

export function encodePath(path: string): string {
  return path.split("/").map(encodeURIComponent).join("/");
}

/** Returns the path unchanged if it has a malformed escape. */
export function decodePath(path: string): string {
  try {
    return decodeURIComponent(path);
  } catch {
    return path;
  }
}
