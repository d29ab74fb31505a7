import { spawn, spawnSync } from "node:child_process";
import { mkdtemp, readFile, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { convertToGguf, ggufBytes, openGguf, tensorsOf } from "ggml-ts/gguf";
import type { Browser, Page } from "playwright-core";
import { afterAll, afterEach, beforeAll, describe, expect, test } from "vitest";
import { launch, ROOT } from "./support.js";

const SERVER = join(ROOT, "playground/serve.mjs");
const MARKUP = '<img src="icon.svg" id="injected"><b>bold</b>';
const FINISHED = /: \d+ tokens?\b/;
const TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";

/** Each digit's strokes, as x and y by turns, on a square of 100. */
const DRAWINGS = [
  ["50 10 30 20 22 50 30 80 50 90 70 80 78 50 70 20 50 10"],
  ["52 10 50 90"],
  ["25 28 35 13 55 10 70 22 68 42 25 88 78 88"],
  ["27 18 50 10 70 22 65 40 45 48 68 56 73 75 52 90 26 82"],
  ["45 10 22 60 80 60", "63 30 62 92"],
  ["72 12 32 12 29 45 55 42 72 58 68 80 48 90 26 82"],
  ["62 10 40 25 28 55 32 82 52 90 70 78 68 58 50 52 30 64"],
  ["24 12 76 12 44 90"],
  ["50 10 30 20 34 38 68 62 70 80 50 90 30 80 32 62 66 38 70 20 50 10"],
  ["70 22 50 10 30 20 30 40 50 48 70 36 70 22 70 65 58 88 34 86"],
];

async function startServer(...flags) {
  const child = spawn(process.execPath, [SERVER, "--port", "0", ...flags], { stdio: ["ignore", "pipe", "inherit"] });
  for await (const line of createInterface(child.stdout)) return { child, url: /http:\S+/.exec(line)[0] };
  throw new Error("the playground's server did not start");
}

async function makeFiles() {
  const folder = await mkdtemp(join(tmpdir(), "ggml-ts-playground-"));
  await convertToGguf(join(ROOT, "test/fixtures/models/qwen3"), join(folder, "tiny.gguf"), { type: "f32" });
  const model = await openGguf(await readFile(join(folder, "tiny.gguf")));
  await rm(folder, { recursive: true });
  const changed = (keys) => ggufBytes({ metadata: model.metadata.with(keys), tensors: model });
  const tensors = Array.from({ length: 5000 }, (_, i) => [`t${i}`, { data: Float32Array.of(i), shape: [1] }]);
  return {
    plain: await changed({}),
    chat: await changed({ "general.name": MARKUP, [MARKUP]: [MARKUP], "tokenizer.chat_template": TEMPLATE }),
    // 25 MB of zeros for each table of tokens, which the memory must grow for.
    large: await ggufBytes({
      metadata: model.metadata.with({ "qwen3.vocab_size": undefined }),
      tensors: {
        tensors: model.tensors.map((info) => (info.shape[0] === 320 ? { ...info, shape: [200_000, 32] } : info)),
        readBytes: async (_, target) => void target.fill(0),
      },
    }),
    unknown: await ggufBytes({
      metadata: { "general.architecture": "abacus", words: Array.from({ length: 200_000 }, (_, i) => `word ${i}`) },
      tensors: tensorsOf(Object.fromEntries(tensors)),
    }),
  };
}

describe("the playground", () => {
  let browser: Browser;
  let page: Page;
  let isolated: Awaited<ReturnType<typeof startServer>>;
  let plain: typeof isolated;
  let files: Awaited<ReturnType<typeof makeFiles>>;
  let faults: string[];

  beforeAll(async () => {
    browser = await launch(["--enable-unsafe-webgpu"]);
    isolated = await startServer();
    plain = await startServer("--no-isolation");
    files = await makeFiles();
  }, 120_000);

  afterEach(async () => {
    await page?.close();
    expect(faults ?? []).toEqual([]);
  });

  afterAll(async () => {
    for (const server of [isolated, plain]) server?.child.kill();
    await browser?.close();
  });

  const text = (id) => page.locator(`#${id}`).textContent();
  const shows = (id, pattern) => expect.poll(() => text(id), { timeout: 200_000 }).toMatch(pattern);
  const press = (name) => page.getByRole("button", { name, exact: true }).and(page.locator(":enabled")).click();
  const pick = (name, bytes) =>
    page.locator("#file").setInputFiles({ name, mimeType: "application/octet-stream", buffer: Buffer.from(bytes) });

  async function visit({ url }, options = {}, beforeLoad = () => {}) {
    page = await browser.newPage({ viewport: { width: 1280, height: 1000 }, ...options });
    faults = [];
    page.on("pageerror", (error) => faults.push(error.message));
    // Whatever the Content-Security-Policy refuses is reported here.
    page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
    await page.addInitScript(beforeLoad);
    await page.goto(url);
    await shows("backend-status", /WebAssembly/);
  }

  async function choose(backend) {
    await page.getByRole("radio", { name: backend }).check();
    await shows("backend-status", new RegExp(`Running on ${backend}`));
  }

  async function train(epochs) {
    await page.getByLabel("Epochs").fill(String(epochs));
    await press("Train");
    await shows("train-status", /held-out/);
    return Number(/([\d.]+)%/.exec(await text("train-status"))[1]);
  }

  async function startLongTraining() {
    await page.getByLabel("Epochs").fill("1000");
    await press("Train");
    await shows("train-status", /Epoch/);
  }

  /** Clears the pad, and gives a digit's strokes as places in the window. */
  async function strokesOf(digit, scale = 1) {
    await press("Clear");
    await page.locator("#pad").scrollIntoViewIfNeeded();
    const { x, y, width } = await page.locator("#pad").boundingBox();
    return DRAWINGS[digit].map((stroke) =>
      stroke.match(/\d+ \d+/g).map((pair) => {
        const [across, down] = pair.split(" ").map((share) => (share * scale * width) / 100);
        return { x: x + across, y: y + down };
      }),
    );
  }

  async function draw(digit, scale = 1) {
    for (const [first, ...rest] of await strokesOf(digit, scale)) {
      await page.mouse.move(first.x, first.y);
      await page.mouse.down();
      for (const { x, y } of rest) await page.mouse.move(x, y);
      await page.mouse.up();
    }
    await shows("guess", /\d/);
    return Number(await text("guess"));
  }

  async function send(message) {
    await shows("chat-status", /ready/);
    await page.getByLabel("Message").fill(message);
    await press("Send");
  }

  test("trains on threads, draws the falling loss, and reads drawn digits of any size", async () => {
    await visit(isolated);
    expect(await page.evaluate(() => crossOriginIsolated)).toBe(true);
    expect(await text("backend-warning")).toBe("");
    expect(await train(60)).toBeGreaterThan(95);
    const curve = (await page.locator("#curve").getAttribute("points")).split(" ").map((at) => at.split(",")[1]);
    expect(curve.length).toBeGreaterThan(100);
    expect(curve.at(-1) - curve[0]).toBeGreaterThan(0.5);
    expect(await text("speeds")).toMatch(/^WebAssembly[\d,.]+––$/);
    for (const digit of DRAWINGS.keys()) expect(await draw(digit, digit % 2 ? 0.4 : 1)).toBe(digit);
    await press("Clear");
    expect(await text("guess")).toBe("?");
    await press("Example");
    await shows("guess", /\d/);
  });

  test("works on one thread without isolation, by touch, at a phone's width", async () => {
    await visit(plain, { viewport: { width: 360, height: 740 }, hasTouch: true, isMobile: true });
    expect(await text("backend-status")).toMatch(/1 thread\./);
    expect(await text("backend-warning")).toMatch(/isolat/);
    expect(await train(20)).toBeGreaterThan(90);
    const [stroke] = await strokesOf(3);
    const input = await page.context().newCDPSession(page);
    const touch = (type, ...touchPoints) => input.send("Input.dispatchTouchEvent", { type, touchPoints });
    for (const [i, point] of stroke.entries()) await touch(i === 0 ? "touchStart" : "touchMove", point);
    await touch("touchEnd");
    await shows("guess", /3/);

    await pick("plain.gguf", files.plain);
    await shows("chat-status", /no chat template/);
    await send("Once upon a time");
    await shows("chat-status", FINISHED);
    expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(360);
  });

  test("shows a dropped file's markup as text, and chats by its template", async () => {
    await visit(isolated);
    const dataTransfer = await page.evaluateHandle(
      ([base64, name]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(base64), (char) => char.charCodeAt(0))], name));
        return transfer;
      },
      [Buffer.from(files.chat).toString("base64"), MARKUP],
    );
    await page.dispatchEvent("h1", "drop", { dataTransfer });
    await send(MARKUP);
    await shows("chat-status", FINISHED);
    await page.locator("#metadata summary", { hasText: /^1 item$/ }).click();
    await shows("metadata", `0: ${MARKUP}`);
    expect(await text("metadata")).toContain(`general.namestring${MARKUP}`);
    expect(await text("tensors")).toMatch(/token_embd\.weightf32320 × 32/);
    expect(await text("file-name")).toBe(MARKUP);
    expect(await page.locator(".user").textContent()).toBe(MARKUP);
    expect(await page.locator("#injected, b").count()).toBe(0);
    await press("New chat");
    expect(await text("log")).toBe("");
  });

  test("explains a bad file, and keeps a huge one that it cannot run usable", async () => {
    await visit(isolated);
    await pick("notes.txt", "These are only some notes, and not a model.");
    await shows("chat-error", /cannot be opened.*not a GGUF/);
    expect(await page.locator("#inspector").isVisible()).toBe(false);

    await pick("abacus.gguf", files.unknown);
    await shows("chat-error", /cannot be run.*abacus/);
    expect(await page.getByLabel("Message").isDisabled()).toBe(true);
    const rows = page.locator("#tensors tbody tr");
    expect(await rows.count()).toBe(100);
    await press("Show more (4,900 left)");
    expect(await rows.count()).toBe(200);
    await page.getByText("200,000 items").click();
    await shows("metadata", /99: word 99Show more \(199,900 left\)/);
    await page.getByLabel("Filter by name").fill("T4999");
    expect(await rows.allTextContents()).toEqual(["t4999f3214 B"]);
  });

  test("switches to WebGPU in mid-run, without isolation, and chats there", async () => {
    await visit(plain);
    await pick("plain.gguf", files.plain);
    await startLongTraining();
    await choose("WebGPU");
    expect(await text("train-status")).toMatch(/^Not trained/);
    const isSoftware = await page.evaluate(async () => (await navigator.gpu.requestAdapter()).info.isFallbackAdapter);
    for (const id of ["backend-warning", "speeds"]) expect((await text(id)).includes("not a GPU")).toBe(isSoftware);

    await page.getByLabel("GPU layers").fill("1");
    await page.getByLabel("GPU layers").blur();
    await send("a");
    await shows("chat-status", /Writing/);
    await press("Stop");
    await shows("chat-status", /^Stopped: \d+ tokens, at [\d.,]+ tokens a second/);
    await choose("WebAssembly");
    await send("a");
    await shows("chat-status", FINISHED);
    expect(await page.locator(".error").allTextContents()).toEqual(["", "", ""]);
  });

  test("takes some steps of training on WebGPU, and switches back in mid-run", { timeout: 240_000 }, async () => {
    await visit(isolated);
    await choose("WebGPU");
    await startLongTraining();
    // The loss starts at that of guessing, which is ln 10, or 2.3.
    await shows("train-status", /the loss is [01]\./);
    await choose("WebAssembly");
    expect(await text("speeds")).toMatch(/WebGPU\D*[\d,.]+––$/);
    expect(await page.locator(".error").allTextContents()).toEqual(["", "", ""]);
  });

  test("says that there is no adapter, and goes back to WebAssembly", async () => {
    await visit(isolated, {}, () => {
      navigator.gpu.requestAdapter = async () => null;
    });
    await page.getByRole("radio", { name: "WebGPU" }).check();
    await shows("backend-error", /cannot start.*adapter/);
    expect(await page.getByRole("button", { name: "Train" }).isDisabled()).toBe(true);
    await choose("WebAssembly");
    await startLongTraining();
    await press("Stop");
    await shows("train-status", /^Stopped/);
    expect(await text("backend-error")).toBe("");
  });

  test("says that the GPU was lost, and what to do", async () => {
    await visit(isolated, {}, () => {
      const { requestDevice } = GPUAdapter.prototype;
      GPUAdapter.prototype.requestDevice = async function (...args) {
        globalThis.latestDevice = await requestDevice.apply(this, args);
        return globalThis.latestDevice;
      };
    });
    await choose("WebGPU");
    await page.evaluate(() => globalThis.latestDevice.destroy());
    await press("Train");
    await shows("train-error", /device was lost.*Choose the other backend/);
  });

  test("says that memory has run out, and works again once there is some", async () => {
    await visit(isolated, {}, () => {
      const { grow } = WebAssembly.Memory.prototype;
      WebAssembly.Memory.prototype.grow = function (pages) {
        if (globalThis.isFull) throw new RangeError("Maximum memory size exceeded");
        return grow.call(this, pages);
      };
    });
    await page.evaluate("globalThis.isFull = true");
    await pick("large.gguf", files.large);
    await shows("chat-error", /cannot be run.*not enough memory/);
    await page.evaluate("globalThis.isFull = false");
    await pick("again.gguf", files.large);
    await shows("chat-status", /ready/);
  });

  test("serves only the page, under a strict policy, and says when its port is taken", async () => {
    const { headers } = await fetch(isolated.url);
    expect(headers.get("content-security-policy")).toMatch(
      /^default-src 'none'; script-src 'self' 'wasm-unsafe-eval';/,
    );
    expect((await fetch(`${isolated.url}serve.mjs`)).status).toBe(404);
    const { port } = new URL(isolated.url);
    const { status, stderr } = spawnSync(process.execPath, [SERVER, "--port", port], { encoding: "utf8" });
    expect([status, stderr]).toEqual([1, `playground: port ${port} is in use; choose another with --port\n`]);
  });
});
