// An HTTP client for the Hugging Face hub, configured by the same environment variables as Python's huggingface_hub.
import { GgmlError } from "../../base/errors.js";
import { joinPath, readTextIfPresent } from "../../base/host/files.js";
import { environmentVariable, homeFolder } from "../../base/host/system.js";
import { DEFAULT_STALL_SECONDS, type HttpResponse, labelOfUrl, request, statusError } from "../io/http.js";
import { quote, quoteUpTo } from "../messages.js";
import { addressText, fileRoute, type HubAddress, isCommit, listingRoute, PUBLIC_HUB } from "./address.js";

/** A file at one commit. The etag is a hash of the contents, and the blob's name in the cache. */
export interface RemoteFile {
  readonly commit: string;
  readonly etag: string;
  readonly size: number;
}

/** The repository has no such file. Mirrors may not say at which commit. */
interface MissingFile {
  readonly commit: string | undefined;
}

interface HubRequest {
  readonly address: HubAddress;
  readonly route: string;
  readonly method: "GET" | "HEAD";
  readonly headers?: Readonly<Record<string, string>>;
  /** Sees each response in the chain of redirects, and returns true to stop there. */
  readonly stopAt?: (response: HttpResponse) => boolean;
}

interface HubSettings {
  /** Ends with a slash. */
  readonly endpoint: URL;
  readonly cacheFolder: string;
  readonly offline: boolean;
  readonly stallSeconds: number;
  token(): Promise<string | undefined>;
}

const MAX_REDIRECTS = 10;
const MAX_LISTING_LENGTH = 2 ** 25;
const MAX_HUB_MESSAGE_LENGTH = 400;
const REDIRECTS: readonly number[] = [301, 302, 303, 307, 308];

/** The hub's messages for an invalid token. Its other 401s are about the repository. */
const BAD_TOKEN = /^Invalid credentials in Authorization header|^Invalid user token|token\b.* (is|has) expired/i;

/** A longer time would overflow a timer. */
const MAX_STALL_SECONDS = 1e6;

/** Wraps the hub's `resolve` endpoint, and its listing of a repository's files. */
export class HubClient {
  readonly #settings: HubSettings;
  readonly #signal: AbortSignal | undefined;
  #isTokenRefused = false;

  constructor(settings: HubSettings, signal: AbortSignal | undefined) {
    this.#settings = settings;
    this.#signal = signal;
  }

  /** A large (LFS) file's metadata is in the redirect to storage. A small file's is in the hub's final response. */
  async describe(address: HubAddress): Promise<RemoteFile | MissingFile> {
    let commit: string | undefined;
    let linkedEtag: string | undefined;
    const stopAt = ({ headers }: HttpResponse): boolean => {
      commit ??= headers.get("x-repo-commit") ?? undefined;
      // The storage server's own etags look like content hashes, but are not.
      linkedEtag ??= headers.get("x-linked-etag") ?? undefined;
      return commit !== undefined && linkedEtag !== undefined && headers.has("x-linked-size");
    };
    const response = await this.#send({ address, route: fileRoute(address), method: "HEAD", stopAt });
    response.discard();
    const { status, headers } = response;
    if (commit !== undefined && !isCommit(commit)) throw this.#protocolError(address);
    if (status === 404 && (headers.get("x-error-code") ?? "EntryNotFound") === "EntryNotFound") return { commit };
    if (status !== 200 && !REDIRECTS.includes(status)) throw hubError(address, response);

    const etag = /^(?:W\/)?"?([\w-]{1,100})"?$/.exec(linkedEtag ?? headers.get("etag") ?? "")?.[1];
    const size = /^\d{1,15}$/.exec(headers.get("x-linked-size") ?? headers.get("content-length") ?? "")?.[0];
    if (!commit || !etag || !size) throw this.#protocolError(address);
    return { commit, etag, size: Number(size) };
  }

  /** Requests a file from byte `start`. The response is a 206, or a 200 with the whole file. */
  async fetchFrom(address: HubAddress, start: number): Promise<HttpResponse> {
    const headers: Record<string, string> = start > 0 ? { range: `bytes=${start}-` } : {};
    const response = await this.#send({ address, route: fileRoute(address), method: "GET", headers });
    if (response.status === 200 || response.status === 206) return response;
    response.discard();
    throw hubError(address, response);
  }

  /** The paths of all the repository's files. */
  async list(address: HubAddress): Promise<string[]> {
    const response = await this.#send({ address, route: listingRoute(address), method: "GET" });
    if (response.status !== 200) {
      response.discard();
      throw hubError(address, response);
    }
    const decoder = new TextDecoder();
    let text = "";
    for await (const bytes of response.body()) {
      text += decoder.decode(bytes, { stream: true });
      if (text.length > MAX_LISTING_LENGTH) throw this.#protocolError(address);
    }
    try {
      return JSON.parse(text).siblings.map(({ rfilename }: { rfilename: unknown }) => String(rfilename));
    } catch {
      throw this.#protocolError(address);
    }
  }

  /** The hub refuses a stale token even for a public model, so a 401 is retried anonymously. */
  async #send(hubRequest: HubRequest): Promise<HttpResponse> {
    const token = this.#isTokenRefused ? undefined : await this.#settings.token();
    const response = await this.#followRedirects(token, hubRequest);
    if (!token || response.status !== 401) return response;
    response.discard();
    const anonymous = await this.#followRedirects(undefined, hubRequest);
    const isPrivate = [401, 403].includes(anonymous.status) || anonymous.headers.get("x-error-code") === "RepoNotFound";
    if (isPrivate) anonymous.discard();
    else this.#isTokenRefused = true;
    return isPrivate ? response : anonymous;
  }

  /** Follows redirects manually, so that the token is sent only to the hub's own origin. */
  async #followRedirects(token: string | undefined, hubRequest: HubRequest): Promise<HttpResponse> {
    const { address, route, method, stopAt } = hubRequest;
    const { endpoint, stallSeconds } = this.#settings;
    let url = new URL(route, endpoint);
    for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
      const headers: Record<string, string> = { ...hubRequest.headers, "user-agent": "ggml-ts" };
      // A compressed response would have the wrong length. With a range, fetch sets this header itself.
      if (!headers.range) headers["accept-encoding"] = "identity";
      if (token && url.origin === endpoint.origin) headers.authorization = `Bearer ${token}`;
      const response = await request(url, { method, headers, redirect: "manual", signal: this.#signal, stallSeconds });
      if (stopAt?.(response) || !REDIRECTS.includes(response.status)) return response;
      response.discard();
      const location = response.headers.get("location");
      if (location === null || !URL.canParse(location, url.href)) throw this.#protocolError(address);
      url = new URL(location, url);
      if (url.protocol !== "https:" && url.protocol !== endpoint.protocol) throw this.#protocolError(address);
    }
    throw new GgmlError("NETWORK", `cannot fetch ${addressText(address)}: it redirects over ${MAX_REDIRECTS} times`);
  }

  #protocolError(address: HubAddress): GgmlError {
    const detail = `${labelOfUrl(this.#settings.endpoint)} does not answer as a Hugging Face hub does`;
    return new GgmlError("NETWORK", `cannot fetch ${addressText(address)}: ${detail}; check HF_ENDPOINT and any proxy`);
  }
}

function hubError(address: HubAddress, response: HttpResponse): GgmlError {
  const { repo, revision } = address;
  const { status, headers } = response;
  const [reason, hubMessage] = [headers.get("x-error-code"), headers.get("x-error-message")];
  const error = (code: "NETWORK" | "NOT_FOUND", text: string): GgmlError =>
    new GgmlError(code, `cannot fetch ${addressText(address)} (HTTP ${status}): ${text}`);
  const access = "set HF_TOKEN to a token that may read it";
  // Only the hub knows that a request awaits review, that a token lacks a permission, or that a model is disabled.
  const quoted = hubMessage ? `; the hub says ${quoteUpTo(MAX_HUB_MESSAGE_LENGTH, hubMessage)}` : "";

  if (reason === "RevisionNotFound") return error("NOT_FOUND", `${repo} has no branch, tag or commit ${revision}`);
  if (reason === "GatedRepo") {
    return error("NETWORK", `${repo} is gated; accept its terms on its page, and ${access}${quoted}`);
  }
  if (BAD_TOKEN.test(hubMessage ?? ""))
    return error("NETWORK", "the token is invalid or has expired; check HF_TOKEN or its file");
  // The hub does not distinguish a private model from one that does not exist.
  if (reason === "RepoNotFound" || status === 401) {
    return error("NOT_FOUND", `the hub has no public model ${repo}; check the name, or if it is private, ${access}`);
  }
  if (status === 403) return error("NETWORK", `the hub denies access to ${repo}; ${access}${quoted}`);
  if (status === 400) return error("NETWORK", `the hub refuses the request${quoted}`);
  return statusError(addressText(address), response, "; with HF_TOKEN set, the hub allows more");
}

export function readHubSettings(): HubSettings {
  const userCache = pathVariable("XDG_CACHE_HOME") ?? joinPath(homeFolder(), ".cache");
  const home = pathVariable("HF_HOME") ?? joinPath(userCache, "huggingface");
  const token = environmentVariable("HF_TOKEN") ?? environmentVariable("HUGGING_FACE_HUB_TOKEN");
  const isAnonymous = isTruthy(environmentVariable("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
  const tokenPath = pathVariable("HF_TOKEN_PATH") ?? joinPath(home, "token");
  const timeout = Number(environmentVariable("HF_HUB_DOWNLOAD_TIMEOUT"));
  return {
    endpoint: parseEndpoint(environmentVariable("HF_ENDPOINT") ?? PUBLIC_HUB),
    cacheFolder: pathVariable("HF_HUB_CACHE") ?? pathVariable("HUGGINGFACE_HUB_CACHE") ?? joinPath(home, "hub"),
    offline: isTruthy(environmentVariable("HF_HUB_OFFLINE") ?? environmentVariable("TRANSFORMERS_OFFLINE")),
    stallSeconds: timeout > 0 ? Math.min(timeout, MAX_STALL_SECONDS) : DEFAULT_STALL_SECONDS,
    token: async (): Promise<string | undefined> =>
      isAnonymous ? undefined : checkToken(token ?? (await readTextIfPresent(tokenPath))),
  };
}

/** Expands a leading `~`, and any `$NAME` or `${NAME}` that is set, as huggingface_hub does. */
function pathVariable(name: string): string | undefined {
  return environmentVariable(name)
    ?.replace(/^~(?=$|[/\\])/, homeFolder)
    .replace(/\$(?:(\w+)|\{(\w+)\})/g, (whole, bare, braced) => environmentVariable(bare ?? braced) ?? whole);
}

function isTruthy(text: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(text ?? "");
}

function parseEndpoint(text: string): URL {
  if (/^https?:\/\//i.test(text) && URL.canParse(text)) return new URL(text.replace(/\/*$/, "/"));
  throw new GgmlError("ARGUMENT", `HF_ENDPOINT must be an http or https URL, but it is ${quote(text)}`);
}

/** `fetch` would refuse a malformed token with a message that shows it. */
function checkToken(text: string | undefined): string | undefined {
  const token = text?.trim();
  if (!token || /^[!-~]+$/.test(token)) return token || undefined;
  const message = "the Hugging Face token has characters that no token has; check HF_TOKEN or its file";
  throw new GgmlError("ARGUMENT", message);
}
