// Vitest itself runs on the host, and only the process in which it runs the tests is emulated.
import { fileURLToPath } from "node:url";
import { defineConfig } from "vitest/config";
import base from "../../../vitest.config.js";
import { skipReporter } from "../skip-reporter.js";

process.execPath = fileURLToPath(new URL("node", import.meta.url));

export default defineConfig({
  ...base,
  // Starting is slow, so one process runs every file.
  test: {
    reporters: ["dot", skipReporter],
    include: ["test/**/*.test.ts"],
    isolate: false,
    maxWorkers: 1,
    testTimeout: 3_600_000,
    hookTimeout: 600_000,
  },
});
