// Bundles the playground and serves it, with the browser build of the library, to this computer only.
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { extname, join, sep } from "node:path";
import { fileURLToPath } from "node:url";
import { Command, InvalidArgumentError } from "commander";
import { build } from "rolldown";

const HOST = "127.0.0.1";
const DEFAULT_PORT = 8080;
const SPARE_PORTS = 20;

const TYPES = {
  ".html": "text/html; charset=utf-8",
  ".css": "text/css; charset=utf-8",
  ".js": "text/javascript; charset=utf-8",
  ".svg": "image/svg+xml",
};

const HEADERS = {
  "Content-Security-Policy": [
    "default-src 'none'",
    "script-src 'self' 'wasm-unsafe-eval'",
    ...["worker-src", "style-src", "img-src", "connect-src"].map((kind) => `${kind} 'self'`),
    ...["base-uri", "form-action", "frame-ancestors"].map((kind) => `${kind} 'none'`),
  ].join("; "),
  "X-Content-Type-Options": "nosniff",
  "Cache-Control": "no-store",
};

const ISOLATION = { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" };

const local = (path) => fileURLToPath(new URL(path, import.meta.url));

async function bundlePage() {
  const { output } = await build({
    input: local("main.ts"),
    platform: "browser",
    external: /^ggml-ts($|\/)/,
    write: false,
    output: { paths: (name) => `./ggml-ts/${name.split("/")[1] ?? "index"}.js` },
  });
  return output[0].code;
}

/** Everything that is served, by URL path. No request reaches the disk. */
async function readSite() {
  const library = local("../dist/browser");
  if (!existsSync(library)) throw new Error("dist/browser is missing; run npm run build first");
  const scripts = readdirSync(library, { recursive: true }).filter((name) => name.endsWith(".js"));
  return new Map([
    ["/main.js", await bundlePage()],
    ["/digits.csv.gz", readFileSync(local("../data/digits.csv.gz"))],
    ...["index.html", "style.css", "icon.svg"].map((name) => [`/${name}`, readFileSync(local(name))]),
    ...scripts.map((name) => [`/ggml-ts/${name.replaceAll(sep, "/")}`, readFileSync(join(library, name))]),
  ]);
}

function serve(site, headers) {
  return createServer((request, response) => {
    const [asked] = request.url.split("?");
    const path = asked === "/" ? "/index.html" : asked;
    if (!site.has(path)) return response.writeHead(404, headers).end("Not found\n");
    const type = TYPES[extname(path)] ?? "application/octet-stream";
    return response.writeHead(200, { ...headers, "Content-Type": type }).end(site.get(path));
  });
}

/** Takes the first free port from `first` to `last`. */
async function listen(server, first, last) {
  for (let port = first; port <= last; port++) {
    const error = await new Promise((resolve) => server.once("error", resolve).listen(port, HOST, resolve));
    server.removeAllListeners("error").removeAllListeners("listening");
    if (error === undefined) return server.address().port;
    if (error.code !== "EADDRINUSE") throw error;
  }
  const busy = first === last ? `port ${first} is` : `ports ${first} to ${last} are`;
  throw new Error(`${busy} in use; choose another with --port`);
}

function parsePort(text) {
  if (/^\d+$/.test(text) && Number(text) <= 65535) return Number(text);
  throw new InvalidArgumentError("A port is a whole number from 0 to 65535.");
}

const { port, isolation } = new Command("npm run playground --")
  .description(`Serves the playground on ${HOST}.`)
  .option("--port <number>", `0 takes any free port (default: the first free one from ${DEFAULT_PORT})`, parsePort)
  .option("--no-isolation", "leave out the cross-origin isolation headers, which threads need")
  .parse()
  .opts();

try {
  const server = serve(await readSite(), { ...HEADERS, ...(isolation && ISOLATION) });
  const taken = await listen(server, port ?? DEFAULT_PORT, port ?? DEFAULT_PORT + SPARE_PORTS);
  console.log(`The playground is at http://${HOST}:${taken}/ (Ctrl-C stops it)`);
} catch (error) {
  console.error(`playground: ${error.message}`);
  process.exitCode = 1;
}
