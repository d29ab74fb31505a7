import { spawnSync } from "node:child_process";
import { createServer, request } from "node:http";
import type { AddressInfo } from "node:net";
import { openGguf } from "ggml-ts/gguf";
import { beforeEach, expect, onTestFinished, test, vi } from "vitest";
import * as packages from "../../src/base/host/packages.js";
import { startHub } from "./mock-hub.js";
import { expectError, fixtureBytes, serve } from "./support.js";

beforeEach(() => {
  for (const name of Object.keys(process.env)) if (/_proxy$/i.test(name)) vi.stubEnv(name, undefined);
  return () => void vi.unstubAllEnvs();
});

/** Forwards plain requests, and refuses every tunnel. */
async function startProxy(): Promise<{ host: string; seen: string[] }> {
  const seen: string[] = [];
  const server = createServer((incoming, response) => {
    const { url = "", method, headers } = incoming;
    seen.push(url);
    request(url, { method, headers }, (reply) =>
      reply.pipe(response.writeHead(reply.statusCode ?? 502, reply.headers)),
    ).end();
  }).on("connect", ({ url, headers }, socket) => {
    seen.push(`CONNECT ${url} ${headers["proxy-authorization"]}`);
    socket.end("HTTP/1.1 403 Forbidden\r\n\r\n");
  });
  await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
  onTestFinished(() => void server.close().closeAllConnections());
  return { host: `127.0.0.1:${(server.address() as AddressInfo).port}`, seen };
}

test("a download goes through the proxy, and the program's own fetch does not", async () => {
  const hub = await startHub({ "m.gguf": fixtureBytes("sample.gguf") });
  const { host, seen } = await startProxy();
  const elsewhere = await serve((_, response) => response.end("direct"));
  vi.stubEnv("http_proxy", host);
  await (await openGguf("hf:owner/name/m.gguf")).close();
  expect(await (await fetch(elsewhere)).text()).toBe("direct");
  expect(hub.requests.map(({ server }) => server)).toContain("storage");
  expect(seen.map((url) => new URL(url).pathname)).toEqual(hub.requests.map(({ path }) => path));
});

test("choosing a proxy leaves the global dispatcher alone", () => {
  const module = JSON.stringify(new URL("../../dist/base/host/proxy.js", import.meta.url).href);
  const script = `const { init } = (await import(${module})).routeFor(new URL("https://127.0.0.1/"));
    const { Agent, getGlobalDispatcher } = await import("undici");
    console.log("dispatcher" in init, getGlobalDispatcher() instanceof Agent);`;
  vi.stubEnv("HTTPS_PROXY", "http://127.0.0.1:1");
  expect(`${spawnSync(process.execPath, ["--input-type=module", "-e", script]).stdout}`).toBe("true false\n");
});

test.each(["127.0.0.1", "localhost, 127.0.0.1", "*"])("NO_PROXY=%s goes direct", async (hosts) => {
  await startHub({ "m.gguf": fixtureBytes("sample.gguf") });
  const { host, seen } = await startProxy();
  vi.stubEnv("HTTP_PROXY", `http://${host}`);
  vi.stubEnv("NO_PROXY", hosts);
  await (await openGguf("hf:owner/name/m.gguf")).close();
  expect(seen).toEqual([]);
});

test("HTTPS is tunnelled, and a refusal names the proxy but not its password", async () => {
  const { host, seen } = await startProxy();
  const target = new URL(await serve(() => {})).host;
  vi.stubEnv("HTTPS_PROXY", `http://me:p%40ss@${host}`);
  const message = new RegExp(`\\(403\\)[^@]*check HTTPS_PROXY, which names ${host}, and NO_PROXY$`);
  await expectError(openGguf(`https://${target}/m.gguf`), "NETWORK", message);
  expect(seen).toEqual([`CONNECT ${target} Basic ${btoa("me:p@ss")}`]);
});

test("a proxy that cannot be used gives an error that says how", async () => {
  const url = `${await serve((_, response) => response.destroy())}/m.gguf`;
  const { host } = await startProxy();
  vi.stubEnv("HTTP_PROXY", `socks4://${host}`);
  await expectError(openGguf(url), "ARGUMENT", /HTTP_PROXY is not the URL of an HTTP or SOCKS5 proxy/);
  vi.stubEnv("HTTP_PROXY", host);
  const spy = vi.spyOn(packages, "requireIfInstalled").mockReturnValue(undefined);
  onTestFinished(() => spy.mockRestore());
  await expectError(openGguf(url), "NETWORK", /to use HTTP_PROXY, Node needs `npm install undici@7`/);
});
