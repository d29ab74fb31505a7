import { spawnSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { installedProject } from "./installed.js";

const project = installedProject();
const MAIN = "node_modules/ggml-ts/dist/cli/main.js";

function node(...args: string[]) {
  const env = { ...process.env, NODE_PATH: "" };
  return spawnSync(process.execPath, args, { cwd: project, env, encoding: "utf8", timeout: 100_000 });
}

test("auto gives wasm and says why, and asking for native is an error", () => {
  const script = `
    import { ones, openDevice } from "ggml-ts";
    const device = await openDevice({ threads: 2 });
    const result = await device.evaluate(ones([300, 300]).matmul(ones([300, 300])).min());
    const { code, message } = await openDevice({ backend: "native" }).catch((error) => error);
    console.log(JSON.stringify({ ...device.info, result: result.item(), code, message }));`;
  writeFileSync(join(project, "probe.mjs"), script);
  const { status, stdout, stderr } = node("probe.mjs");
  expect({ status, stderr }).toEqual({ status: 0, stderr: "" });
  expect(JSON.parse(stdout)).toEqual({
    backend: "wasm",
    threads: 2,
    fallbackReason: expect.stringMatching(/koffi is not installed/),
    result: 300,
    code: "UNSUPPORTED",
    message: expect.stringMatching(/native backend is not available, but wasm is.*koffi is not installed/),
  });
});

test("the demo passes on wasm", () => {
  const { status, stdout } = node(MAIN, "demo");
  expect(status).toBe(0);
  expect(stdout).toContain("wasm");
  expect(Number(stdout.match(/test accuracy: ([\d.]+)%/)?.[1])).toBeGreaterThanOrEqual(95);
});

test("the command refuses the native backend in one line", () => {
  const { status, stderr } = node(MAIN, "demo", "--backend", "native");
  expect(status).toBe(1);
  expect(stderr).toMatch(/^[^\n]*koffi is not installed[^\n]*\n$/);
});
