import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ggufBytes, openGguf, type Progress, tensorsOf } from "ggml-ts/gguf";
import { expect, onTestFinished, test, vi } from "vitest";
import { COMMIT, etagOf, type Hub, startHub } from "./mock-hub.js";
import { BUILT, expectError } from "./support.js";

const data = Int32Array.from({ length: 50_000 }, (_, i) => i);
const model = await ggufBytes({ tensors: tensorsOf({ w: { data, shape: [data.length] } }) });
const ADDRESS = "hf:owner/name/model.gguf";
const HALF = 100_000;

const start = () => startHub({ "model.gguf": model, "small.json": Buffer.from("{}") });
const blobs = (hub: Hub) => readdirSync(join(hub.cache, "blobs"));
const ranges = (hub: Hub) => hub.requests.filter(({ server }) => server === "storage").map(({ range }) => range);

function expectComplete(hub: Hub): void {
  expect(blobs(hub)).toEqual([etagOf("model.gguf", model)]);
  expect(readFileSync(join(hub.cache, "snapshots", COMMIT, "model.gguf")).equals(model)).toBe(true);
}

function expectOnlyPartial(hub: Hub): void {
  expect(blobs(hub)).toEqual([expect.stringMatching(/\.incomplete$/)]);
  expect(readdirSync(join(hub.cache, "snapshots", COMMIT))).toEqual([]);
}

async function abortHalfway(hub: Hub): Promise<void> {
  hub.faults = { stallAt: HALF };
  const controller = new AbortController();
  const onProgress = ({ loaded }: Progress) => loaded === HALF && controller.abort();
  await expectError(openGguf(ADDRESS, { signal: controller.signal, onProgress }), "ABORTED", /aborted/);
  expectOnlyPartial(hub);
  hub.faults = {};
}

/** Another process, which prints a line when it has half of the file. */
function startProcess() {
  const script = `import { openGguf } from ${JSON.stringify(BUILT)};
    await openGguf("${ADDRESS}", { onProgress: ({ loaded }) => loaded === ${HALF} && console.log("half") });`;
  const child = spawn(process.execPath, ["--input-type=module", "-e", script], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  onTestFinished(() => void child.kill());
  return child;
}

test("an aborted download resumes, and progress goes on from there", async () => {
  const hub = await start();
  await abortHalfway(hub);
  const progress: Progress[] = [];
  await openGguf(ADDRESS, { onProgress: (step) => progress.push(step) });
  expect(ranges(hub)).toEqual([undefined, `bytes=${HALF}-`]);
  const step = (loaded: number) => ({ file: "model.gguf", loaded, total: model.length });
  expect([progress[0], progress.at(-1)]).toEqual([step(HALF), step(model.length)]);
  expectComplete(hub);
});

test.each(["the server ignores ranges", "the partial file is damaged"])("it starts again if %s", async (reason) => {
  const hub = await start();
  await abortHalfway(hub);
  if (reason.includes("ranges")) hub.faults = { ignoreRange: true };
  else writeFileSync(join(hub.cache, "blobs", blobs(hub)[0]), "damage");
  await openGguf(ADDRESS);
  expectComplete(hub);
});

test("broken connections are retried while they make progress", async () => {
  const hub = await start();
  hub.faults = { cutAfter: 60_000, ignoreRange: true };
  await expectError(openGguf(ADDRESS), "NETWORK", /cannot fetch/);
  expectOnlyPartial(hub);
  hub.faults = { cutAfter: 60_000 };
  await openGguf(ADDRESS);
  expectComplete(hub);
});

test("a stall times out, before the headers or after", async () => {
  const hub = await start();
  await abortHalfway(hub);
  vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "0.2");
  hub.faults = { stallAt: HALF + 1 };
  await expectError(openGguf(ADDRESS), "NETWORK", /sent nothing for 0.2 s/);
  expectOnlyPartial(hub);
  hub.override = () => {};
  await expectError(openGguf(ADDRESS), "NETWORK", /sent nothing for 0.2 s/);
});

test.each(["model.gguf", "small.json"])("a corrupt %s is discarded", async (name) => {
  const hub = await start();
  hub.faults = { corrupt: true };
  await expectError(openGguf(`hf:owner/name/${name}`), "NETWORK", /corrupt.*its hash is/);
  expect(blobs(hub)).toEqual([]);
});

test.each([
  [1, /stops at 3 of 4 bytes/],
  [-1, /more than the promised 2 bytes/],
])("a size that is off by %d is noticed, with no hash to go by", async (excess, message) => {
  const hub = await start();
  const headers = { "x-repo-commit": COMMIT, "x-linked-etag": "opaque", "x-linked-size": 3 + excess };
  hub.override = (response) => response.writeHead(200, headers).end("abc");
  await expectError(openGguf(ADDRESS), "NETWORK", message);
  expect(blobs(hub)).not.toContain("opaque");
});

test("what a killed process left is resumed", async () => {
  const hub = await start();
  hub.faults = { stallAt: HALF };
  const child = startProcess();
  await once(child.stdout, "data");
  child.kill("SIGKILL");
  await once(child, "exit");
  expectOnlyPartial(hub);
  hub.faults = {};
  await openGguf(ADDRESS);
  expect(ranges(hub)).toEqual([undefined, `bytes=${HALF}-`]);
  expectComplete(hub);
});

test("a running process keeps its partial file", async () => {
  const hub = await start();
  hub.faults = { stallAt: HALF };
  await once(startProcess().stdout, "data");
  const [theirs] = blobs(hub);
  hub.faults = {};
  await openGguf(ADDRESS);
  expect(blobs(hub)).toEqual([etagOf("model.gguf", model), theirs]);
});

test("processes that download at once all succeed", async () => {
  const hub = await start();
  hub.faults = { cutAfter: 20_000 };
  const exits = await Promise.all([startProcess(), startProcess(), startProcess()].map((child) => once(child, "exit")));
  expect(exits.map(([code]) => code)).toEqual([0, 0, 0]);
  expectComplete(hub);
});
