import { execFile } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { ggufBytes, openGguf } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { installedProject, ROOT } from "../api/installed.js";
import { scratchFile } from "./fit-support.js";

const node = promisify(execFile).bind(null, process.execPath) as (
  args: string[],
  options?: object,
) => Promise<{ stdout: string }>;
const TIMEOUT = 120_000;

async function run(program: string, settings: object) {
  const path = fileURLToPath(new URL(`programs/${program}`, import.meta.url));
  return JSON.parse((await node(["--expose-gc", path, JSON.stringify(settings)])).stdout);
}

async function tensorBytes(path: string): Promise<Uint8Array> {
  const file = await openGguf(path);
  return ggufBytes({ tensors: file }).finally(() => file.close());
}

test.each([
  { backend: "auto", threads: 2 },
  { backend: "wasm", threads: 1 },
])("a run that is killed twice and resumed ends with the same bits: $backend", { timeout: TIMEOUT }, async (device) => {
  const [whole, path] = [scratchFile(), scratchFile()];
  const expected = await run("killed.mjs", { device, path: whole });
  await expect(run("killed.mjs", { device, path, afterStep: 11 })).rejects.toMatchObject({ signal: "SIGKILL" });
  await expect(run("killed.mjs", { device, path, whileSaving: 18 })).rejects.toMatchObject({ signal: "SIGKILL" });
  expect(await tensorBytes(path)).not.toEqual(await tensorBytes(whole));

  // Step 15 is the first of the third epoch.
  expect(await run("killed.mjs", { device, path })).toEqual({ firstStep: 16, history: expected.history });
  expect(await tensorBytes(path)).toEqual(await tensorBytes(whole));
});

test("memory, plans and kernels are flat over 10,000 steps", { timeout: TIMEOUT }, async () => {
  const [early, late] = await run("long.mjs", { threads: 1 });
  expect(late.stats).toEqual(early.stats);
  expect(late.external - early.external).toBeLessThan(100_000);
  // V8 is still compiling, which takes some of this. One small object for each step would pass it.
  expect(late.heapUsed - early.heapUsed).toBeLessThan(300_000);
});

const project = installedProject();

test("the guide's code runs, and the reloaded model is right for 95 points in 100", { timeout: TIMEOUT }, async () => {
  const blocks = [...readFileSync(join(ROOT, "docs/training.md"), "utf8").matchAll(/^```js\n(.*?)^```/gms)];
  writeFileSync(join(project, "guide.mjs"), blocks.map(([, code]) => code).join("\n"));
  const { stdout } = await node(["guide.mjs"], { cwd: project });
  expect(stdout).toMatch(/^slope -6\nw 3\.00\n/);
  const [trained, reloaded] = ["epoch 20: accuracy", "reloaded"].map(
    (label) => stdout.match(`${label} ([\\d.]+)`)?.[1],
  );
  expect(Number(trained)).toBeGreaterThan(0.95);
  expect(reloaded).toBe(trained);
  expect(stdout).toMatch(/classes 1,0\nsaved at epoch 21\n$/);
});
