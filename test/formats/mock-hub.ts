import { createHash } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";
import { join } from "node:path";
import { onTestFinished, vi } from "vitest";
import { scratchFolder, serve } from "./support.js";

export interface Faults {
  ignoreRange?: boolean;
  /** Breaks the connection after this many bytes. */
  cutAfter?: number;
  /** Falls silent on reaching this byte of the file. */
  stallAt?: number;
  corrupt?: boolean;
}

export function sendFile(request: IncomingMessage, response: ServerResponse, file: Uint8Array, faults: Faults = {}) {
  const range = faults.ignoreRange ? null : /^bytes=(\d+)-(\d*)$/.exec(request.headers.range ?? "");
  const start = Number(range?.[1] ?? 0);
  const body = Buffer.from(file.subarray(start, range?.[2] ? Number(range[2]) + 1 : file.length));
  if (faults.corrupt) body[0] ^= 1;
  if (range) response.setHeader("content-range", `bytes ${start}-${start + body.length - 1}/${file.length}`);
  response.writeHead(range ? 206 : 200, { "content-length": body.length });
  if (request.method === "HEAD") response.end();
  else if (faults.stallAt !== undefined) response.write(body.subarray(0, faults.stallAt - start));
  else if (body.length <= (faults.cutAfter ?? Infinity)) response.end(body);
  else response.write(body.subarray(0, faults.cutAfter), () => setTimeout(() => response.destroy(), 30));
}

const isLarge = (name: string): boolean => /\.(safetensors|gguf)$/.test(name);

export function etagOf(name: string, bytes: Uint8Array): string {
  const hash = isLarge(name) ? createHash("sha256") : createHash("sha1").update(`blob ${bytes.length}\0`);
  return hash.update(bytes).digest("hex");
}

export interface Hub {
  /** The repository's files, by commit. */
  readonly commits: Map<string, Record<string, Uint8Array>>;
  readonly branches: Map<string, string>;
  readonly requests: { server: "hub" | "storage"; method?: string; path: string; range?: string; token?: string }[];
  readonly home: string;
  /** The repository's folder in the cache. */
  readonly cache: string;
  faults: Faults;
  /** Answers every request to the hub in its place. */
  override?: (response: ServerResponse) => void;
  /** Like some mirrors, says nothing but "404" of a missing file. */
  isTerse?: boolean;
  /** Like some mirrors, leaves it to storage to give a large file's size. */
  omitsSizes?: boolean;
  /** Refuses every request that has a token, as the hub does one that has expired. */
  refusesTokens?: boolean;
}

export const COMMIT = "a".repeat(40);

/** Answers as the real hub does: small files by a redirect of its own, and large ones by one to another origin. */
export async function startHub(files: Record<string, Uint8Array>, repository = "owner/name"): Promise<Hub> {
  const home = scratchFolder();
  const hub: Hub = {
    commits: new Map([[COMMIT, files]]),
    branches: new Map([["main", COMMIT]]),
    requests: [],
    home,
    cache: join(home, "hub", `models--${repository.replace("/", "--")}`),
    faults: {},
  };

  function parse(server: "hub" | "storage", { method, url = "", headers }: IncomingMessage) {
    hub.requests.push({ server, method, path: url, range: headers.range, token: headers.authorization });
    const [, owner, repo, route, revision, ...rest] = url.split("/").map(decodeURIComponent);
    const commit = hub.branches.get(revision) ?? revision;
    const name = rest.join("/");
    const direct = `/${repository}/direct/${commit}/${rest.map(encodeURIComponent).join("/")}`;
    return { repo: `${owner}/${repo}`, route, commit, name, direct, file: hub.commits.get(commit)?.[name] };
  }

  const storage = await serve((request, response) => {
    response.setHeader("etag", `"${"e".repeat(64)}"`);
    sendFile(request, response, parse("storage", request).file ?? new Uint8Array(), hub.faults);
  });
  const endpoint = await serve((request, response) => {
    const { repo, route, commit, name, direct, file } = parse("hub", request);
    const answer = (status: number, headers: Record<string, string | number>) =>
      response.writeHead(status, headers).end();
    if (hub.override) return hub.override(response);
    if (hub.refusesTokens && request.headers.authorization) {
      return answer(401, { "x-error-message": "Invalid credentials in Authorization header" });
    }
    const listed = request.url?.split(`/api/models/${repository}/revision/`)[1];
    const names = listed && Object.keys(hub.commits.get(hub.branches.get(listed) ?? listed) ?? {});
    if (names) return response.end(JSON.stringify({ siblings: names.map((rfilename) => ({ rfilename })) }));
    if (repo !== repository) return answer(401, { "x-error-code": "RepoNotFound" });
    if (!hub.commits.has(commit)) return answer(404, { "x-error-code": "RevisionNotFound" });
    if (!file) return answer(404, hub.isTerse ? {} : { "x-error-code": "EntryNotFound", "x-repo-commit": commit });
    const etag = `"${etagOf(name, file)}"`;
    if (route === "direct") return sendFile(request, response.setHeader("etag", etag), file, hub.faults);
    const described = { "x-repo-commit": commit, "x-linked-etag": etag };
    if (!isLarge(name)) return answer(307, { ...described, location: direct });
    return answer(302, {
      ...described,
      ...(hub.omitsSizes ? {} : { "x-linked-size": file.length }),
      location: storage + direct,
    });
  });

  onTestFinished(() => void vi.unstubAllEnvs());
  for (const name of Object.keys(process.env))
    if (/^(HF_|HUGGING|TRANSFORMERS_)/.test(name)) vi.stubEnv(name, undefined);
  vi.stubEnv("HF_HOME", home);
  vi.stubEnv("HF_ENDPOINT", endpoint);
  return hub;
}
