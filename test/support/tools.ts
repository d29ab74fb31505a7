// Paths of the programs and data that the heavier suites need. A missing one is an error, so that no check is dropped.
import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { homedir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const CACHE = process.env.XDG_CACHE_HOME || join(homedir(), ".cache");

export function required(path: string, advice = "run .ci/install-tools"): string {
  if (existsSync(path)) return path;
  throw new Error(`${path} is missing; ${advice}`);
}

/** A path among what .ci/install-tools has downloaded. */
export const downloaded = (path: string) => required(join(CACHE, `ggml-ts-${path}`));

/** Whether conda-forge had no such package for .ci/install-tools. */
export const wasRefused = (name: string) => existsSync(join(CACHE, `ggml-ts-${name}.refused`));

/** A path in the recorded cases and GGUF files that lie beside the repository. */
export const sharedPath = (path: string) =>
  required(fileURLToPath(new URL(`../../../shared/${path}`, import.meta.url)), "this suite needs ../shared");

/** A Python with test/oracles/requirements.txt. */
export const pythonPath = () => process.env.GGML_TS_PYTHON || downloaded("oracles/bin/python");

export const llamaCppPath = (program: string) =>
  required(join(process.env.GGML_TS_LLAMA_CPP || downloaded("llama.cpp/bin"), program));

/** libllama: conda-forge's, or 1.0's if the benchmark has built it for this CPU. */
export function llamaLibrary(build: string): string | undefined {
  if (build !== "1.0") return llamaCppPath("../lib/libllama.so");
  const features = /^(flags|Features)\b.*$/m.exec(readFileSync("/proc/cpuinfo", "utf8"))?.[0] ?? "";
  const tag = createHash("sha256").update(features).digest("hex").slice(0, 8);
  const path = join(CACHE, "ggml-ts", `llama.cpp-1.0-${tag}`, "libllama.so");
  return existsSync(path) ? path : undefined;
}

export const nodePath = (major: number) => downloaded(`node${major}/bin/node`);

/** A path in the packages that test/install/tools/package.json lists. */
export const toolPath = (path: string) => downloaded(`install/node_modules/${path}`);
export const requireTool = (name: string) => createRequire(join(toolPath(""), "any.js"))(name);

/** Bun and Deno each come as a package for this platform, within a scope. */
export const binaryPath = (scope: string, path: string) =>
  toolPath(join(scope, readdirSync(toolPath(scope)).sort()[0], path));
