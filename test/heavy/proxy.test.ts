// A whole HTTPS download through each kind of proxy. It needs openssl, to make the server's certificate.
import { execFile, execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import * as http from "node:http";
import * as https from "node:https";
import * as net from "node:net";
import { join } from "node:path";
import type { Duplex } from "node:stream";
import { promisify } from "node:util";
import { expect, onTestFinished, test } from "vitest";
import { command, MAIN } from "../cli/support.js";
import { fixture, fixtureBytes, scratchFolder } from "../formats/support.js";

async function listen(server: net.Server): Promise<number> {
  await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
  onTestFinished(() => void server.close());
  return (server.address() as net.AddressInfo).port;
}

type Tunnel = (client: Duplex) => void;

function httpProxy(tunnel: Tunnel): net.Server {
  return http.createServer().on("connect", (_, client) => {
    client.write("HTTP/1.1 200 OK\r\n\r\n");
    tunnel(client);
  });
}

/** RFC 1928: a greeting and a request, each with its reply. */
function socksProxy(tunnel: Tunnel): net.Server {
  return net.createServer((client) => {
    client.once("data", () => {
      client.write(Uint8Array.of(5, 0));
      client.once("data", () => {
        client.write(Uint8Array.of(5, 0, 0, 1, 0, 0, 0, 0, 0, 0));
        tunnel(client);
      });
    });
  });
}

test.each([
  ["HTTPS_PROXY", "http", httpProxy],
  ["all_proxy", "socks5h", socksProxy],
])("%s with the scheme %s carries an HTTPS download", async (name, scheme, proxy) => {
  const [key, cert] = ["key.pem", "cert.pem"].map((file) => join(scratchFolder(), file));
  const request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost";
  execFileSync("openssl", [...request.split(" "), "-keyout", key, "-out", cert], { stdio: "ignore" });
  const identity = { key: readFileSync(key), cert: readFileSync(cert) };
  const port = await listen(https.createServer(identity, (_, response) => response.end(fixtureBytes("sample.gguf"))));
  let tunnels = 0;
  const proxyPort = await listen(
    proxy((client) => {
      tunnels++;
      const server = net.connect(port, "127.0.0.1").on("error", () => client.destroy());
      client.on("error", () => server.destroy());
      client.pipe(server).pipe(client);
    }),
  );
  const env = { [name]: `${scheme}://127.0.0.1:${proxyPort}`, NODE_EXTRA_CA_CERTS: cert };
  const args = [MAIN, "info", `https://localhost:${port}/m.gguf`, "--json"];
  const { stdout } = await promisify(execFile)(process.execPath, args, { env });
  expect(stdout).toBe((await command(["info", fixture("sample.gguf"), "--json"])).stdout);
  expect(tunnels).toBeGreaterThan(0);
});
