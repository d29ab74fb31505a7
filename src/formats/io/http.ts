import { abortError, GgmlError, messageOf, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { routeFor } from "../../base/host/proxy.js";
import { CHUNK_BYTES, type TransferOptions } from "./byte-source.js";

export const DEFAULT_STALL_SECONDS = 30;

export interface RequestOptions {
  readonly method?: "GET" | "HEAD";
  readonly headers?: Readonly<Record<string, string>>;
  readonly redirect?: "follow" | "manual";
  readonly cache?: "no-store";
  readonly signal?: AbortSignal;
  /** How long the server may stay silent, and how long we wait in all when it asks us to. */
  readonly stallSeconds?: number;
}

export interface Reply {
  readonly status: number;
  readonly headers: Headers;
  /** Either this must be iterated or `discard` called, to free the connection. */
  body(): AsyncGenerator<Uint8Array>;
  discard(): void;
}

/** No answer, half of one, or a refusal that passes. It may be worth another try, and says nothing of the file. */
export function isOutOfReach(error: unknown): boolean {
  return error instanceof GgmlError && error.code === "NETWORK" && error.cause !== undefined;
}

/** Leaves out the query and any password, which may be secrets. */
export function labelOfUrl(url: URL): string {
  return url.origin + url.pathname;
}

export function encodePath(path: string): string {
  return path.split("/").map(encodeURIComponent).join("/");
}

/** A stray percent sign is taken as it stands. */
export function decodePath(path: string): string {
  try {
    return decodeURIComponent(path);
  } catch {
    return path;
  }
}

/** `fetch`, with a limit on every wait, a few more tries at a busy server, and our errors. */
export async function request(url: URL, options: RequestOptions): Promise<Reply> {
  // fetch would refuse it too, in a message that shows the password.
  if (url.username || url.password) {
    throw new GgmlError("ARGUMENT", `cannot fetch ${labelOfUrl(url)}: a URL cannot hold a user name or a password`);
  }
  let patience = options.stallSeconds ?? DEFAULT_STALL_SECONDS;
  for (const least of BACK_OFF) {
    const reply = await requestOnce(url, options);
    const seconds = Math.max(least, waitAskedFor(reply.headers) ?? 0);
    if (!isPassing(reply.status) || seconds > patience) return reply;
    reply.discard();
    patience -= seconds;
    await pause(seconds, options.signal);
  }
  return requestOnce(url, options);
}

/** fetch says only "fetch failed", and gives the reason as a cause. A proxy's refusal lies one deeper. */
function rootCause(error: unknown): unknown {
  const { cause } = (error ?? {}) as Error;
  return (cause as Error | undefined)?.cause ?? cause ?? error;
}

async function requestOnce(url: URL, options: RequestOptions): Promise<Reply> {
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
      const fault = messageOf(rootCause(cause)) || "the connection failed";
      const reason = connection.signal.aborted ? `the server sent nothing for ${stallSeconds} s` : fault;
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

/** Where the bytes of a 206 reply start, and the size of the whole file if the server knows it. */
export function contentRange(reply: Reply): { start: number; total: number | undefined } | undefined {
  const match = /^bytes (\d{1,15})-\d+\/(?:(\d{1,15})|\*)$/i.exec(reply.headers.get("content-range") ?? "");
  if (reply.status !== 206 || !match) return undefined;
  return { start: Number(match[1]), total: match[2] === undefined ? undefined : Number(match[2]) };
}

/** `advice` goes with a rate limit. */
export function statusError(label: string, { status, headers }: Reply, advice = ""): GgmlError {
  const refusal = (code: "NETWORK" | "NOT_FOUND", reason: string, options?: ErrorOptions): GgmlError =>
    new GgmlError(code, `cannot fetch ${label} (HTTP ${status}): ${reason}`, options);
  if (status === 404) return refusal("NOT_FOUND", "there is no such file");
  if (status === 401 || status === 403) return refusal("NETWORK", "the server denies access");
  if (status === 407)
    return refusal("NETWORK", "the proxy wants a password; give it as http://user:password@host:port");
  if (!isPassing(status)) return refusal("NETWORK", status >= 500 ? "the server failed" : "the reply was unexpected");
  const seconds = waitAskedFor(headers);
  const again = `try again ${seconds === undefined ? "later" : `in ${seconds} s`}`;
  const reason = status === 429 ? `too many requests; ${again}${advice}` : `the server failed; ${again}`;
  return refusal("NETWORK", reason, { cause: new Error(`HTTP ${status}`) });
}

// Refusals that pass: a server that is busy or failing, or a rate limit.

const PASSING: readonly number[] = [408, 429, 500, 502, 503, 504];

/** The seconds before each further try, where the server asks for no longer. */
export const BACK_OFF: readonly number[] = [0.25, 0.5, 1];

export function isPassing(status: number): boolean {
  return PASSING.includes(status);
}

/** The seconds that a server asks for, in `Retry-After` or, as the hub does, in a `RateLimit` that is used up. */
export function waitAskedFor(headers: Headers): number | undefined {
  const after = headers.get("retry-after") ?? "";
  if (/^\d+$/.test(after)) return Number(after);
  // A date is by the server's clock.
  const until = Date.parse(after) - (Date.parse(headers.get("date") ?? "") || Date.now());
  if (!Number.isNaN(until)) return Math.max(0, Math.ceil(until / 1000));
  const resets = (headers.get("ratelimit") ?? "")
    .split(",")
    .filter((limit) => /;\s*r=0+\b/.test(limit))
    .flatMap((limit) => /;\s*t=(\d+)/.exec(limit)?.[1] ?? []);
  return resets.length > 0 ? Math.max(...resets.map(Number)) : undefined;
}

export async function pause(seconds: number, signal: AbortSignal | undefined): Promise<void> {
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
