import { expect, inject, test } from "vitest";
import { needsPackage } from "../support/skips.js";
import { binaryPath, nodePath } from "../support/tools.js";
import { BEST, expectDemo, expectSmoke, user, WASM } from "./expected.js";
import { NODE } from "./user.js";

const project = inject("project");
const COMMAND = "node_modules/ggml-ts/dist/cli/main.js";
const [bun, deno] = [binaryPath("@oven", "bin/bun"), binaryPath("@deno", "deno")];

test(`Node ${process.version}, through import`, () => expectSmoke(project, [NODE, "import.mjs"]));
test(`Node ${process.version}, through require`, () => expectSmoke(project, [NODE, "require.cjs"], [BEST]));

test.for([
  [22, "require.cjs"],
  [24, "import.mjs"],
] as const)("Node %i, on %s", ([major, script], context) => {
  needsPackage(context, `node${major}`);
  return expectSmoke(project, [nodePath(major), script]);
});

test("Node's permission model leaves one thread, and says why", async (context) => {
  needsPackage(context, "node24");
  const flags = ["--permission", "--allow-fs-read=*", "--allow-fs-write=*"];
  const alone = { ...WASM, threads: 1, fallbackReason: expect.stringContaining("--allow-worker") };
  await expectSmoke(project, [nodePath(24), ...flags, "import.mjs"], [alone]);
});

test("without WebAssembly, opening a device says so", async () => {
  const script = 'require("ggml-ts").openDevice().catch(({ code, message }) => console.log(code, message))';
  expect((await user.run(project, NODE, "--jitless", "--eval", script)).stdout).toMatch(/^UNSUPPORTED .*WebAssembly/);
});

test("Bun", async () => {
  await expectSmoke(project, [bun, "--no-install", "import.mjs"]);
  expectDemo(await user.run(project, bun, "--no-install", COMMAND, "demo"));
});

test("Deno", async () => {
  const flags = ["run", "--no-lock", "--allow-read", "--allow-write", "--allow-env", "--allow-sys", "--allow-ffi"];
  await expectSmoke(project, [deno, ...flags, "import.mjs"]);
  expectDemo(await user.run(project, deno, ...flags, COMMAND, "demo"));
});
