// HTTP proxy support, since Node's fetch ignores the proxy variables. Our requests get an undici dispatcher of their
// own, so the program's other requests are unaffected.
import { GgmlError } from "../errors.js";
import { requireIfInstalled } from "./packages.js";
import { environmentVariable } from "./system.js";

/** How a request leaves this machine. */
interface ProxyRoute {
  /** More options for `fetch`. */
  readonly init: object;
  /** Appended to the error message if the request fails. */
  readonly note: string;
}

interface Undici {
  readonly EnvHttpProxyAgent?: new (options: object) => object;
}

const DIRECT: ProxyRoute = { init: {}, note: "" };

const dispatchers = new Map<string, object>();

/** As in curl, the lower-case name comes first. */
function setting(name: string): string {
  return (environmentVariable(name.toLowerCase()) ?? environmentVariable(name) ?? "").trim();
}

/** The variable that names the proxy for a protocol, if one does. */
function variableFor(protocol: string): string | undefined {
  return [protocol === "https:" ? "HTTPS_PROXY" : "HTTP_PROXY", "ALL_PROXY"].find(setting);
}

/** The proxy's URL, or "" if undici cannot speak to it. The scheme may be left out. */
function proxyUrl(name: string | undefined): string {
  if (!name) return "";
  // undici always leaves host names to a SOCKS proxy, which is what socks5h asks for.
  const text = setting(name)
    .replace(/^(?!\w+:\/\/)/, "http://")
    .replace(/^socks5h:/i, "socks5:");
  return /^(https?|socks5?):/i.test(text) && URL.canParse(text) ? text : "";
}

function loadUndici(): Undici | undefined {
  // undici would install its own global dispatcher unless Node's fetch has set one, so this loads Node's first.
  new Headers();
  return requireIfInstalled<Undici>("undici");
}

export function routeFor(url: URL): ProxyRoute {
  // Bun's and Deno's fetch read the variables themselves.
  if (process.versions.bun || process.versions.deno || url.protocol === "blob:") return DIRECT;
  const name = variableFor(url.protocol);
  const noProxy = setting("NO_PROXY");
  // Plain HTTP may be redirected to HTTPS within one fetch.
  if (!(name ?? variableFor("https:")) || noProxy === "*") return DIRECT;
  // The value is not shown, since it may hold a password.
  if (name && !proxyUrl(name)) {
    const fix = "give one such as http://proxy:8080, or set NO_PROXY=* to use none";
    throw new GgmlError("ARGUMENT", `${name} is not the URL of an HTTP or SOCKS5 proxy; ${fix}`);
  }

  const Agent = loadUndici()?.EnvHttpProxyAgent;
  if (!Agent) {
    const fix = "`npm install undici@7`, or NODE_USE_ENV_PROXY=1 from Node 22.21 on";
    return { init: {}, note: name ? `; to use ${name}, Node needs ${fix}` : "" };
  }
  const [httpProxy, httpsProxy] = ["http:", "https:"].map((protocol) => proxyUrl(variableFor(protocol)));
  // Proxies commonly tunnel only to port 443, so plain HTTP is forwarded.
  const options = { httpProxy, httpsProxy, noProxy, proxyTunnel: false };
  const key = JSON.stringify(options);
  if (!dispatchers.has(key)) dispatchers.set(key, new Agent(options));
  const note = name ? `; check ${name}, which names ${new URL(proxyUrl(name)).host}, and NO_PROXY` : "";
  return { init: { dispatcher: dispatchers.get(key) }, note };
}
