// Installs the peers if they are missing or stale, then runs main.ts.
import { spawnSync } from "node:child_process";
import { lstatSync, statSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const folder = fileURLToPath(new URL(".", import.meta.url));
// Made last, so it also marks a finished install. A `file:` dependency would copy ggml-ts's own into our lockfile.
const link = join(folder, "node_modules/ggml-ts");

const installedAt = lstatSync(link, { throwIfNoEntry: false })?.mtimeMs ?? 0;
if (installedAt < statSync(join(folder, "package-lock.json")).mtimeMs) {
  const flags = ["--include=optional", "--ignore-scripts", "--no-audit", "--no-fund"];
  const { status } = spawnSync("npm", ["ci", ...flags], {
    cwd: folder,
    stdio: ["ignore", 2, 2],
    shell: process.platform === "win32",
  });
  if (status !== 0) process.exit(status ?? 1);
  symlinkSync("../..", link, "junction");
}

const { register } = await import("tsx/esm/api");
register({ tsconfig: join(folder, "tsconfig.json") });
await import("./main.ts").catch((error) => {
  console.error(`bench: it could not be loaded; if a peer is missing, delete bench/node_modules: ${error.message}`);
  process.exitCode = 1;
});
