import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { convertTensors, ggufBytes, tensorsOf } from "ggml-ts/gguf";
import type { Browser } from "playwright-core";
import * as vite from "vite";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { installedProject } from "../api/installed.js";
import { ISOLATION, launch, ROOT, type Route, type SiteOptions, serve } from "./support.js";

const SUM = 256 ** 3;
const MODEL = "test/fixtures/models/llama-3/";
const { prompt, greedy } = JSON.parse(readFileSync(join(ROOT, MODEL, "expected.json"), "utf8"));
const [, POLICY] = /^Content-Security-Policy: (.*)$/m.exec(readFileSync(join(ROOT, "docs/browser.md"), "utf8")) ?? [];
const project = installedProject();

let browser: Browser;
beforeAll(async () => {
  browser = await launch();
}, 60_000);
afterAll(() => browser?.close());

async function newPage() {
  const page = await browser.newPage();
  onTestFinished(() => page.close());
  const complaints: string[] = [];
  page.on("pageerror", (error) => complaints.push(error.message));
  page.on("console", (message) => message.type() === "warning" && complaints.push(message.text()));
  return { page, complaints };
}

/** A page that has page.js from a plain script tag, under the documented policy. `before` runs ahead of it. */
async function visit({ routes = {}, ...options }: SiteOptions = {}, before = "") {
  routes["/"] = '<script src="/before.js"></script><script type="module" src="/main.js"></script>';
  routes["/before.js"] = before;
  routes["/main.js"] = 'import * as steps from "/test/browser/page.js"; globalThis.steps = steps;';
  const site = await serve({ headers: { "content-security-policy": POLICY }, ...options, routes });
  onTestFinished(async () => void (await site.close()));
  const { page, complaints } = await newPage();
  await page.goto(site.url);
  const spell = (name: string, args: unknown[]) => `steps.${name}(...${JSON.stringify(args)})`;
  return {
    site,
    page,
    complaints,
    call: (name: string, ...args: unknown[]) => page.evaluate<Record<string, unknown>>(spell(name, args)),
    failure: (name: string, ...args: unknown[]) => page.evaluate(`steps.failureOf(${spell(name, args)})`),
  };
}

const fileOf = (...values: number[]) =>
  ggufBytes({ metadata: {}, tensors: tensorsOf({ weight: { data: Float32Array.from(values), shape: [3] } }) });

const sending =
  (bytes: Uint8Array, etag: string, upTo = bytes.length): Route =>
  (request, response) => {
    response.writeHead(200, { etag, "content-length": bytes.length });
    if (upTo === bytes.length || request.method === "HEAD") response.end(bytes);
    else response.write(bytes.subarray(0, upTo), () => response.destroy());
  };

describe("the browser build", () => {
  const data = Array.from({ length: 2 ** 16 }, (_, i) => Math.fround(Math.sin(i)));
  const source = tensorsOf({ weight: { data: Float32Array.from(data), shape: [256, 256] } });
  let inNode: Promise<Uint8Array> | undefined;

  test.each([true, false])("runs, trains and quantises; isolated: %s", async (isolated) => {
    // What older browsers lack is taken away from one of the pages.
    const older = `delete Atomics.waitAsync;
      globalThis.Symbol = new Proxy((...args) => real(...args), { get: (_, key) => /ispose$/.test(key) ? undefined : real[key] });`;
    const { call, page, complaints } = await visit({ isolated }, isolated ? `const real = Symbol; ${older}` : "");
    const fallbackReason = expect.stringMatching(isolated ? /native code/ : /not cross-origin isolated/);
    const info = { backend: "wasm", threads: isolated ? 2 : 1, fallbackReason };
    expect(await call("multiply", { threads: 2 })).toEqual({ ...info, sums: [SUM] });
    expect(await call("multiplyWithCompat")).toBe(SUM);
    expect(await call("fitSlope")).toEqual({ slope: expect.closeTo(2, 2), checked: 2 });
    expect(await call("generate", MODEL, prompt)).toEqual(greedy);
    await expect.poll(() => page.workers().length > 0, { timeout: 20_000 }).toBe(isolated);

    inNode ??= ggufBytes({ metadata: {}, tensors: convertTensors(source, () => "iq3_s", { threads: 1 }) });
    const { bytes, ticks } = await call("quantize", data, 2);
    expect(Buffer.from(bytes as number[]).equals(await inNode)).toBe(true);
    expect(ticks).toBeGreaterThan(0);
    expect(complaints).toEqual([]);
  });

  test("shares relaxed SIMD kernels with a worker from a URL, where the policy forbids blobs", async () => {
    const headers = { "content-security-policy": POLICY.replace("blob:", "'self'") };
    const refused = await visit({ isolated: true, headers });
    expect(await refused.call("multiply", { threads: 2 })).toMatchObject({ sums: [SUM] });
    await expect.poll(() => refused.complaints.join(), { timeout: 20_000 }).toMatch(/worker-src.*setWorkerUrl/);

    // A thread compiles a kernel only when it is about to run it. The bytes are those of f32x4.relaxed_madd.
    const watched = `WebAssembly.Module = new Proxy(WebAssembly.Module, { construct(Module, [bytes]) {
        if (bytes.join().includes([0xfd, 0x85, 0x02].join())) console.warn("a worker ran relaxed SIMD");
        return new Module(bytes);
      } });
      importScripts("/dist/browser/worker.js");`;
    const { call, complaints } = await visit({ isolated: true, headers, routes: { "/watched.js": watched } });
    while (complaints.length === 0) {
      expect(await call("multiply", { threads: 2, workerUrl: "watched.js" })).toMatchObject({ sums: [SUM] });
    }
    expect(complaints[0]).toBe("a worker ran relaxed SIMD");
  });

  test("refuses paths, a missing GPU, and what memory cannot hold", async () => {
    const { call, failure } = await visit(
      {},
      "delete Navigator.prototype.gpu; Object.defineProperty(self, 'isSecureContext', {value: false});",
    );
    expect(await failure("multiply", { backend: "webgpu" })).toMatch(/^UNSUPPORTED.*secure context/);
    expect(await failure("open", "file:///model.gguf")).toMatch(/^UNSUPPORTED.*no file paths; pass a File/);
    expect(await failure("write", "model.gguf")).toMatch(/^UNSUPPORTED.*ggufBytes/);
    expect(await failure("open", "missing.gguf")).toMatch(/^NOT_FOUND.*missing\.gguf/);
    expect(await failure("exhaustMemory")).toMatch(/^OUT_OF_MEMORY.*smaller type/);
    expect(await call("multiply")).toMatchObject({ sums: [SUM] });
  });

  test("caches whole downloads only, and follows the server's changes", async () => {
    const [first, second] = [await fileOf(1, 2, 3), await fileOf(4, 5, 6)];
    const routes = { "/m.gguf": sending(first, "a", 50) };
    const { call, failure, site } = await visit({ routes });
    expect(await failure("open", "m.gguf")).toMatch(/^NETWORK/);
    routes["/m.gguf"] = sending(first, "a");
    expect(await failure("open", "m.gguf", { abort: true })).toMatch(/^ABORTED/);
    expect(await call("cachedUrls")).toEqual([]);

    const progress = { file: `${site.url}/m.gguf`, loaded: first.length, total: first.length };
    expect(await call("open", "m.gguf")).toEqual({ values: [1, 2, 3], progress });
    site.requests.length = 0;
    expect(await call("open", "m.gguf")).toEqual({ values: [1, 2, 3] });
    expect(site.requests.filter((line) => line.endsWith(".gguf"))).toEqual(["HEAD /m.gguf"]);

    routes["/m.gguf"] = sending(second, "b", 50);
    expect(await failure("open", "m.gguf")).toMatch(/^NETWORK/);
    routes["/m.gguf"] = (_, response) => response.destroy();
    expect(await call("open", "m.gguf")).toEqual({ values: [1, 2, 3] });
    routes["/m.gguf"] = sending(second, "b");
    expect(await call("open", "m.gguf")).toEqual({ values: [4, 5, 6], progress });
    expect(await call("open", "m.gguf", { asFile: true })).toEqual({ values: [4, 5, 6] });
  });

  test("loads where storage is full, or missing", async () => {
    const { call, page, site } = await visit({ routes: { "/m.gguf": sending(await fileOf(1, 2, 3), "a") } });
    expect(await call("cachedUrls")).toEqual([]);
    const session = await page.context().newCDPSession(page);
    await session.send("Storage.overrideQuotaForOrigin", { origin: site.url, quotaSize: 1 });
    expect(await call("open", "m.gguf")).toMatchObject({ values: [1, 2, 3] });
    expect(await call("cachedUrls")).toEqual([]);
    await page.evaluate("delete globalThis.caches");
    expect(await call("open", "m.gguf")).toMatchObject({ values: [1, 2, 3] });
  });

  test("loads from the hub, and then with no network", async () => {
    const sha = "c".repeat(40);
    const names = readdirSync(join(ROOT, MODEL));
    const routes: Record<string, string | Route> = {
      "/api/models/own/tiny/revision/main": JSON.stringify({
        sha,
        siblings: names.map((rfilename) => ({ rfilename })),
      }),
      "/api/models/own/private/revision/main": (_, response) => response.writeHead(401).end(),
    };
    for (const name of names) {
      routes[`/own/tiny/resolve/${sha}/${name}`] = (_, response) =>
        response.writeHead(302, { location: `/${MODEL}${name}` }).end();
    }
    const toMock = `const real = fetch;
      globalThis.fetch = (url, options) => real(String(url).replace("https://huggingface.co", ""), options);`;
    const { call, failure, site } = await visit({ routes }, toMock);
    expect(await failure("open", "hf:own/private/m.gguf")).toMatch(/^NOT_FOUND.*private or gated/);
    expect(await failure("open", "hf:own/tiny/m.gguf")).toMatch(/^NOT_FOUND.*no such file at commit ccccccc/);
    expect(await call("generate", "hf:own/tiny", prompt)).toEqual(greedy);
    await site.close();
    expect(await call("generate", "hf:own/tiny", prompt)).toEqual(greedy);
  });

  test.each(["dev", "build"])("works from Vite's %s, with no configuration but the headers", async (mode) => {
    const steps = readFileSync(join(ROOT, "test/browser/page.js"), "utf8");
    const imported = steps.replace(/\/dist\/browser\/(\w+)\.js/g, "ggml-ts/$1").replace("ggml-ts/index", "ggml-ts");
    writeFileSync(join(project, "steps.js"), imported);
    const script = '<script type="module">import * as steps from "./steps.js"; globalThis.steps = steps;</script>';
    writeFileSync(join(project, "index.html"), script);
    const config = { root: project, configFile: false, logLevel: "error", publicDir: join(ROOT, MODEL) } as const;
    const listening = { host: "127.0.0.1", port: 0, headers: ISOLATION };
    if (mode === "build") await vite.build(config);
    const server = await (mode === "build"
      ? vite.preview({ ...config, preview: listening })
      : vite.createServer({ ...config, server: listening }).then((each) => each.listen()));
    onTestFinished(() => server.close());

    const { page, complaints } = await newPage();
    await page.goto(server.resolvedUrls?.local[0] ?? "");
    expect(await page.evaluate("steps.multiply({ threads: 2 })")).toMatchObject({ threads: 2, sums: [SUM] });
    expect(await page.evaluate(`steps.generate("./", ${JSON.stringify(prompt)})`)).toEqual(greedy);
    await expect.poll(() => page.workers().length, { timeout: 20_000 }).toBeGreaterThan(0);
    expect(complaints).toEqual([]);
  });
});
