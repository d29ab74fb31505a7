import { GgmlError } from "../../base/errors.js";
import { joinPath, readTextIfPresent } from "../../base/host/files.js";
import { environmentVariable, homeFolder } from "../../base/host/system.js";
import { DEFAULT_STALL_SECONDS, labelOfUrl, type Reply, request, statusError } from "../io/http.js";
import { quote, quoteUpTo } from "../messages.js";
import { addressText, type HubAddress, isCommit, PUBLIC_HUB, routeTo, routeToListing } from "./address.js";

/** A file at one commit. Its etag is a hash of its contents, and its name in the cache. */
export interface RemoteFile {
  readonly commit: string;
  readonly etag: string;
  readonly size: number;
}

/** The repository has no such file. Mirrors may not say at which commit. */
export interface Absence {
  readonly commit: string | undefined;
}

const MAX_REDIRECTS = 10;
const LONGEST_LISTING = 2 ** 25;
const LONGEST_EXPLANATION = 400;
const REDIRECTS: readonly number[] = [301, 302, 303, 307, 308];

/** The hub's `resolve` endpoint, and its list of a repository's files. */
export class HubClient {
  readonly #settings: HubSettings;
  readonly #signal: AbortSignal | undefined;
  #isTokenRefused = false;

  constructor(settings: HubSettings, signal: AbortSignal | undefined) {
    this.#settings = settings;
    this.#signal = signal;
  }

  /** The hub describes a large file in its redirect to storage, and a small one at the end of its own redirects. */
  async describe(address: HubAddress): Promise<RemoteFile | Absence> {
    let commit: string | undefined;
    let linkedEtag: string | undefined;
    const reply = await this.#follow(address, routeTo(address), "HEAD", {}, ({ headers }) => {
      commit ??= headers.get("x-repo-commit") ?? undefined;
      // Storage has etags of its own, which look like hashes of the file and are not.
      linkedEtag ??= headers.get("x-linked-etag") ?? undefined;
      return commit !== undefined && linkedEtag !== undefined && headers.has("x-linked-size");
    });
    reply.discard();
    const { status, headers } = reply;
    if (commit !== undefined && !isCommit(commit)) throw this.#unlikeHub(address);
    if (status === 404 && (headers.get("x-error-code") ?? "EntryNotFound") === "EntryNotFound") return { commit };
    if (status !== 200 && !REDIRECTS.includes(status)) throw refusal(address, reply);

    const etag = /^(?:W\/)?"?([\w-]{1,100})"?$/.exec(linkedEtag ?? headers.get("etag") ?? "")?.[1];
    const size = /^\d{1,15}$/.exec(headers.get("x-linked-size") ?? headers.get("content-length") ?? "")?.[0];
    if (!commit || !etag || !size) throw this.#unlikeHub(address);
    return { commit, etag, size: Number(size) };
  }

  /** Asks for a file's bytes from `start`. The reply is a 206, or a 200 with all of them. */
  async fetchFrom(address: HubAddress, start: number): Promise<Reply> {
    const headers: Record<string, string> = start > 0 ? { range: `bytes=${start}-` } : {};
    const reply = await this.#follow(address, routeTo(address), "GET", headers, () => false);
    if (reply.status === 200 || reply.status === 206) return reply;
    reply.discard();
    throw refusal(address, reply);
  }

  /** The paths of all the repository's files. */
  async list(address: HubAddress): Promise<string[]> {
    const reply = await this.#follow(address, routeToListing(address), "GET", {}, () => false);
    if (reply.status !== 200) {
      reply.discard();
      throw refusal(address, reply);
    }
    const decoder = new TextDecoder();
    let text = "";
    for await (const bytes of reply.body()) {
      text += decoder.decode(bytes, { stream: true });
      if (text.length > LONGEST_LISTING) throw this.#unlikeHub(address);
    }
    try {
      return JSON.parse(text).siblings.map(({ rfilename }: { rfilename: unknown }) => String(rfilename));
    } catch {
      throw this.#unlikeHub(address);
    }
  }

  /** The hub refuses a stale token even for a public model, which needs none. */
  async #follow(
    address: HubAddress,
    route: string,
    method: "GET" | "HEAD",
    extraHeaders: Readonly<Record<string, string>>,
    isEnough: (reply: Reply) => boolean,
  ): Promise<Reply> {
    const token = this.#isTokenRefused ? undefined : await this.#settings.token();
    const reply = await this.#followWith(token, address, route, method, extraHeaders, isEnough);
    if (!token || reply.status !== 401) return reply;
    reply.discard();
    const anonymous = await this.#followWith(undefined, address, route, method, extraHeaders, isEnough);
    const isPrivate = [401, 403].includes(anonymous.status) || anonymous.headers.get("x-error-code") === "RepoNotFound";
    if (isPrivate) anonymous.discard();
    else this.#isTokenRefused = true;
    return isPrivate ? reply : anonymous;
  }

  /** Redirects are followed here, so that the token goes to the hub's own origin and nowhere else. */
  async #followWith(
    token: string | undefined,
    address: HubAddress,
    route: string,
    method: "GET" | "HEAD",
    extraHeaders: Readonly<Record<string, string>>,
    isEnough: (reply: Reply) => boolean,
  ): Promise<Reply> {
    const { endpoint, stallSeconds } = this.#settings;
    let url = new URL(route, endpoint);
    for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
      const headers: Record<string, string> = { ...extraHeaders, "user-agent": "ggml-ts" };
      // A compressed reply would give the wrong length. With a range, fetch asks this itself.
      if (!headers.range) headers["accept-encoding"] = "identity";
      if (token && url.origin === endpoint.origin) headers.authorization = `Bearer ${token}`;
      const reply = await request(url, { method, headers, redirect: "manual", signal: this.#signal, stallSeconds });
      if (isEnough(reply) || !REDIRECTS.includes(reply.status)) return reply;
      reply.discard();
      const location = reply.headers.get("location");
      if (location === null || !URL.canParse(location, url.href)) throw this.#unlikeHub(address);
      url = new URL(location, url);
      if (url.protocol !== "https:" && url.protocol !== endpoint.protocol) throw this.#unlikeHub(address);
    }
    throw new GgmlError("NETWORK", `cannot fetch ${addressText(address)}: it redirects over ${MAX_REDIRECTS} times`);
  }

  #unlikeHub(address: HubAddress): GgmlError {
    const fault = `${labelOfUrl(this.#settings.endpoint)} does not answer as a Hugging Face hub does`;
    return new GgmlError("NETWORK", `cannot fetch ${addressText(address)}: ${fault}; check HF_ENDPOINT and any proxy`);
  }
}

/** What the hub says of a token that it does not know. Its other 401s are about the repository. */
const BAD_TOKEN = /^Invalid credentials in Authorization header|^Invalid user token|token\b.* (is|has) expired/i;

function refusal(address: HubAddress, reply: Reply): GgmlError {
  const { repo, revision } = address;
  const { status, headers } = reply;
  const [reason, words] = [headers.get("x-error-code"), headers.get("x-error-message")];
  const error = (code: "NETWORK" | "NOT_FOUND", text: string): GgmlError =>
    new GgmlError(code, `cannot fetch ${addressText(address)} (HTTP ${status}): ${text}`);
  const access = "set HF_TOKEN to a token that may read it";
  // Only the hub knows that a request awaits review, that a token lacks a permission, or that a model is disabled.
  const said = words ? `; the hub says ${quoteUpTo(LONGEST_EXPLANATION, words)}` : "";

  if (reason === "RevisionNotFound") return error("NOT_FOUND", `${repo} has no branch, tag or commit ${revision}`);
  if (reason === "GatedRepo") {
    return error("NETWORK", `${repo} is gated; accept its terms on its page, and ${access}${said}`);
  }
  if (BAD_TOKEN.test(words ?? ""))
    return error("NETWORK", "the token is invalid or has expired; check HF_TOKEN or its file");
  // The hub answers alike for a model that is private and one that does not exist.
  if (reason === "RepoNotFound" || status === 401) {
    return error("NOT_FOUND", `the hub has no public model ${repo}; check the name, or if it is private, ${access}`);
  }
  if (status === 403) return error("NETWORK", `the hub denies access to ${repo}; ${access}${said}`);
  if (status === 400) return error("NETWORK", `the hub refuses the request${said}`);
  return statusError(addressText(address), reply, "; with HF_TOKEN set, the hub allows more");
}

/** Set by the variables that Python's huggingface_hub reads, so that one setup serves both. */
export interface HubSettings {
  /** Ends with a slash. */
  readonly endpoint: URL;
  readonly cacheFolder: string;
  readonly offline: boolean;
  readonly stallSeconds: number;
  token(): Promise<string | undefined>;
}

/** A longer time would overflow a timer. */
const MAX_STALL_SECONDS = 1e6;

/** As in Python, a leading `~` and any `$NAME` or `${NAME}` that is set are expanded. */
function pathVariable(name: string): string | undefined {
  return environmentVariable(name)
    ?.replace(/^~(?=$|[/\\])/, homeFolder)
    .replace(/\$(?:(\w+)|\{(\w+)\})/g, (whole, bare, braced) => environmentVariable(bare ?? braced) ?? whole);
}

function isOn(text: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(text ?? "");
}

export function readHubSettings(): HubSettings {
  const userCache = pathVariable("XDG_CACHE_HOME") ?? joinPath(homeFolder(), ".cache");
  const home = pathVariable("HF_HOME") ?? joinPath(userCache, "huggingface");
  const token = environmentVariable("HF_TOKEN") ?? environmentVariable("HUGGING_FACE_HUB_TOKEN");
  const isAnonymous = isOn(environmentVariable("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
  const tokenPath = pathVariable("HF_TOKEN_PATH") ?? joinPath(home, "token");
  const timeout = Number(environmentVariable("HF_HUB_DOWNLOAD_TIMEOUT"));
  return {
    endpoint: parseEndpoint(environmentVariable("HF_ENDPOINT") ?? PUBLIC_HUB),
    cacheFolder: pathVariable("HF_HUB_CACHE") ?? pathVariable("HUGGINGFACE_HUB_CACHE") ?? joinPath(home, "hub"),
    offline: isOn(environmentVariable("HF_HUB_OFFLINE") ?? environmentVariable("TRANSFORMERS_OFFLINE")),
    stallSeconds: timeout > 0 ? Math.min(timeout, MAX_STALL_SECONDS) : DEFAULT_STALL_SECONDS,
    token: async (): Promise<string | undefined> =>
      isAnonymous ? undefined : checkToken(token ?? (await readTextIfPresent(tokenPath))),
  };
}

function parseEndpoint(text: string): URL {
  if (/^https?:\/\//i.test(text) && URL.canParse(text)) return new URL(text.replace(/\/*$/, "/"));
  throw new GgmlError("ARGUMENT", `HF_ENDPOINT must be an http or https URL, but it is ${quote(text)}`);
}

/** `fetch` would refuse a malformed token with a message that shows it. */
function checkToken(text: string | undefined): string | undefined {
  const token = text?.trim();
  if (!token || /^[!-~]+$/.test(token)) return token || undefined;
  throw new GgmlError(
    "ARGUMENT",
    "the Hugging Face token has characters that no token has; check HF_TOKEN or its file",
  );
}
