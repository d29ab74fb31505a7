import { createReadStream, existsSync, statSync } from "node:fs";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { delimiter, extname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { type Browser, chromium } from "playwright-core";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));

const onPath = (name: string) => (process.env.PATH ?? "").split(delimiter).map((folder) => join(folder, name));
const executablePath =
  process.env.GGML_TS_CHROMIUM || ["chromium", "chromium-browser", "google-chrome"].flatMap(onPath).find(existsSync);

/** A headless Chromium that can resolve no host but this machine. Without one on the PATH, an installed Chrome. */
export function launch(args: readonly string[] = []): Promise<Browser> {
  const localOnly = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
  return chromium.launch({
    ...(executablePath ? { executablePath } : { channel: "chrome" }),
    args: [localOnly, "--no-proxy-server", ...args],
  });
}

export const ISOLATION = {
  "cross-origin-opener-policy": "same-origin",
  "cross-origin-embedder-policy": "require-corp",
};

const TYPES: Record<string, string> = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".json": "application/json",
  ".svg": "image/svg+xml",
  ".wasm": "application/wasm",
};

export type Route = (request: IncomingMessage, response: ServerResponse) => void;

export interface SiteOptions {
  /** The folder to serve. By default, the repository. */
  root?: string;
  isolated?: boolean;
  headers?: Record<string, string>;
  /** By path, before any file: a text, or a handler. It may be changed while the site runs. */
  routes?: Record<string, string | Route>;
}

/** A static server on 127.0.0.1. `url` has no final slash, and `requests` lists lines such as "GET /index.html". */
export async function serve({ root = ROOT, isolated = false, headers = {}, routes = {} }: SiteOptions = {}) {
  const requests: string[] = [];
  const server = createServer((request, response) => {
    const { pathname } = new URL(request.url ?? "/", "http://127.0.0.1");
    requests.push(`${request.method} ${pathname}`);
    const file = join(root, pathname.replace(/\/$/, "/index.html"));
    const type = TYPES[extname(file)] ?? "application/octet-stream";
    const all = { "content-type": type, ...(isolated && ISOLATION), ...headers };
    for (const [name, value] of Object.entries(all)) response.setHeader(name, value);
    const route = routes[pathname];
    if (typeof route === "function") return route(request, response);
    if (route !== undefined) return response.end(route);
    const status = statSync(file, { throwIfNoEntry: false });
    if (!status?.isFile()) return response.writeHead(404).end();
    response.writeHead(200, { "content-length": status.size, "last-modified": status.mtime.toUTCString() });
    return createReadStream(file).pipe(response);
  });
  await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    requests,
    close: () => new Promise((resolve) => server.close(resolve).closeAllConnections()),
  };
}
