import { abortError, GgmlError, messageOf, throwIfAborted } from "../../base/errors.js";

export const DEFAULT_STALL_SECONDS = 30;

export interface RequestOptions {
  readonly method?: "GET" | "HEAD";
  readonly headers?: Readonly<Record<string, string>>;
  readonly redirect?: "follow" | "manual";
  readonly cache?: "no-store";
  readonly signal?: AbortSignal;
  /** How long the server may stay silent. */
  readonly stallSeconds?: number;
}

export interface Reply {
  readonly status: number;
  readonly headers: Headers;
  /** Either this must be iterated or `discard` called, to free the connection. */
  body(): AsyncGenerator<Uint8Array>;
  discard(): void;
}

/** No answer, or half of one. Unlike a refusal, this may be worth another try. */
export function isConnectionFailure(error: unknown): boolean {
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

/** `fetch`, with a limit on every wait and with our errors. */
export async function request(url: URL, options: RequestOptions): Promise<Reply> {
  const { method, headers, redirect, cache, signal, stallSeconds = DEFAULT_STALL_SECONDS } = options;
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
      // fetch says only "fetch failed", and gives the reason as a cause.
      const fault = messageOf((cause as Error).cause ?? cause) || "the connection failed";
      const reason = connection.signal.aborted ? `the server sent nothing for ${stallSeconds} s` : fault;
      throw new GgmlError("NETWORK", `cannot fetch ${labelOfUrl(url)}: ${reason}`, { cause });
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", discard);
    }
  }

  const response = await waitFor(() => fetch(url, { method, headers, redirect, cache, signal: connection.signal }));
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

/** Where the bytes of a 206 reply start, and the size of the whole file. */
export function contentRange(reply: Reply): { start: number; total: number } | undefined {
  const match = /^bytes (\d{1,15})-\d+\/(\d{1,15})$/.exec(reply.headers.get("content-range") ?? "");
  return reply.status === 206 && match ? { start: Number(match[1]), total: Number(match[2]) } : undefined;
}

export function statusError(label: string, reply: Reply): GgmlError {
  const refusal = (code: "NETWORK" | "NOT_FOUND", reason: string): GgmlError =>
    new GgmlError(code, `cannot fetch ${label} (HTTP ${reply.status}): ${reason}`);
  if (reply.status === 404) return refusal("NOT_FOUND", "there is no such file");
  if (reply.status === 401 || reply.status === 403) return refusal("NETWORK", "the server denies access");
  if (reply.status === 429) {
    const wait = /^\d+$/.exec(reply.headers.get("retry-after") ?? "");
    return refusal("NETWORK", `too many requests; try again ${wait ? `in ${wait[0]} s` : "later"}`);
  }
  return refusal("NETWORK", reply.status >= 500 ? "the server failed; try again later" : "the reply was unexpected");
}
