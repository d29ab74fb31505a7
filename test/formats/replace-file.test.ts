import * as fs from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { replaceFile, replaceFileSync } from "../../src/base/host/files.js";
import { scratchFolder } from "./support.js";

// As on Windows, if every file were open.
vi.mock(import("node:fs"), async (original) => {
  const real = await original();
  const renameSync = (from: fs.PathLike, to: fs.PathLike) => {
    if (real.existsSync(to)) throw Object.assign(new Error("not permitted"), { code: "EPERM" });
    real.renameSync(from, to);
  };
  return { ...real, renameSync };
});
vi.mock(import("node:fs/promises"), () => ({ rename: async (from, to) => fs.renameSync(from, to) }));

function filesOn(platform: NodeJS.Platform) {
  const folder = scratchFolder();
  const [from, to] = ["new", "old"].map((name) => join(folder, name));
  fs.writeFileSync(from, "new text");
  fs.writeFileSync(to, "old text");
  const spy = vi.spyOn(process, "platform", "get").mockReturnValue(platform);
  onTestFinished(() => spy.mockRestore());
  const contents = () => fs.readdirSync(folder).map((name) => [name, fs.readFileSync(join(folder, name), "utf8")]);
  return { from, to, contents };
}

test.each([replaceFile, replaceFileSync])("on Windows, $name moves an open file aside", async (replace) => {
  const { from, to, contents } = filesOn("win32");
  await replace(from, to);
  expect(contents()).toEqual([["old", "new text"]]);
});

test("the old file is put back if the new one cannot take its place", async () => {
  const { from, to, contents } = filesOn("win32");
  fs.rmSync(from);
  await expect(replaceFile(from, to)).rejects.toMatchObject({ code: "ENOENT" });
  expect(contents()).toEqual([["old", "old text"]]);
});

test("elsewhere, a refusal stands", async () => {
  const { from, to } = filesOn("linux");
  await expect(replaceFile(from, to)).rejects.toMatchObject({ code: "EPERM" });
});
