import { cpSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { afterAll } from "vitest";

export const ROOT = fileURLToPath(new URL("../../", import.meta.url));

/** A temporary project with a copy of the built package, and none of its optional dependencies. */
export function installedProject(): string {
  const project = mkdtempSync(join(tmpdir(), "ggml-ts-project-"));
  afterAll(() => rmSync(project, { recursive: true }));
  const modules = join(project, "node_modules");
  for (const part of ["package.json", "dist", "data"])
    cpSync(join(ROOT, part), join(modules, "ggml-ts", part), { recursive: true });
  for (const name of Object.keys(JSON.parse(readFileSync(join(ROOT, "package.json"), "utf8")).dependencies)) {
    mkdirSync(dirname(join(modules, name)), { recursive: true });
    symlinkSync(join(ROOT, "node_modules", name), join(modules, name), "junction");
  }
  return project;
}
