import { existsSync, lstatSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, inject, test } from "vitest";
import { toolPath } from "../support/tools.js";
import { BEST, command, expectDemo, expectSmoke, MANIFEST, user, WITHOUT_KOFFI } from "./expected.js";
import { BUNDLER, expectTypes, NODENEXT } from "./typecheck.js";
import { NODE, ROOT } from "./user.js";

const [tarball, project] = [inject("tarball"), inject("project")];

function bytesIn(folder: string): number {
  const entries = readdirSync(folder, { recursive: true, encoding: "utf8" }).map((name) =>
    lstatSync(join(folder, name)),
  );
  return entries.reduce((sum, entry) => sum + (entry.isFile() ? entry.size : 0), 0);
}

describe("the package", () => {
  test("is under 4 MB, and under 15 MB with its dependencies", () => {
    expect(bytesIn(join(project, "node_modules/ggml-ts"))).toBeLessThan(4_000_000);
    expect(existsSync(join(project, "node_modules/koffi"))).toBe(true);
    expect(bytesIn(join(project, "node_modules"))).toBeLessThan(15_000_000);
  });

  test("keeps doc comments in its declarations, and names in its stack traces", async () => {
    const declarations = readFileSync(join(project, "node_modules/ggml-ts/dist/api/grad.d.ts"), "utf8");
    expect(declarations).toMatch(/\*\/\s+export declare function grad\b/);
    const script = 'try { require("ggml-ts").ones([2]).matmul(1, 2); } catch (error) { console.log(error.stack); }';
    const { stdout } = await user.run(project, NODE, "--eval", script);
    expect(stdout).toMatch(/at Tensor\.matmul \(.*\.js:\d+:\d{1,2}\)/);
  });

  test("is built without naming a registry", () => {
    expect(readFileSync(join(ROOT, "package-lock.json"), "utf8")).not.toContain('"resolved"');
    expect(readFileSync(join(ROOT, ".npmrc"), "utf8")).not.toContain("//");
  });

  const publint = toolPath("publint/src/cli.js");
  test("satisfies publint", async () => {
    expect((await user.run(project, NODE, publint, "run", "--strict", tarball)).stdout).toContain("All good!");
  });

  const attw = toolPath("@arethetypeswrong/cli/dist/index.js");
  test("has types under every way of resolving modules", async () => {
    // Node can `require` a module, which the tool does not know. worker.js is a file to serve, not one to import.
    const flags = ["--ignore-rules", "cjs-resolves-to-esm", "--exclude-entrypoints", "worker.js"];
    const { stdout } = await user.run(project, NODE, attw, tarball, "--no-definitely-typed", ...flags);
    expect(stdout).toContain("ggml-ts/compat");
  });
});

test("an MP3 file needs its decoder, and says how to install it", async () => {
  const path = join(ROOT, "test/fixtures/speech/compressed/constant.mp3");
  const script =
    'require("ggml-ts/models").openRecording(process.argv[1]).catch((e) => console.log(e.code, e.message))';
  const { stdout } = await user.run(project, NODE, "--eval", script, path);
  expect(stdout).toMatch(/^UNSUPPORTED .*constant\.mp3 is MP3 audio.* run "npm install mpg123-decoder"/);
});

describe("its types hold", () => {
  test("under nodenext, without the DOM library", () => expectTypes(project, NODENEXT));
  test("under bundler, without Node's types", () => expectTypes(project, BUNDLER));
  const oldest = toolPath("typescript/bin/tsc");
  test("in TypeScript 5.7", () => expectTypes(project, BUNDLER, oldest));
});

describe("the tarball works", () => {
  test("as a command", async () => {
    expect((await command(project, "--version")).stdout.trim()).toBe(MANIFEST.version);
    expectDemo(await command(project, "demo"));
  });

  test("with --ignore-scripts", async () => {
    const project = await user.install("--ignore-scripts", tarball);
    await expectSmoke(project, [NODE, "import.mjs"], [BEST]);
    expectDemo(await command(project, "demo"));
  });

  test("with --omit=optional, on wasm", async () => {
    const device = BEST.backend === "native" ? WITHOUT_KOFFI : BEST;
    await expectSmoke(await user.install("--omit=optional", tarball), [NODE, "import.mjs"], [device]);
  });

  const pnpm = toolPath("pnpm/bin/pnpm.cjs");
  test("from pnpm, where the project cannot see its dependencies", async () => {
    const project = user.newProject();
    await user.run(project, NODE, pnpm, "add", "--prefer-offline", `--store-dir=${user.newFolder()}`, tarball);
    await expectSmoke(project, [NODE, "import.mjs"], [BEST]);
  });
});
