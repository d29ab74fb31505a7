// Vitest itself runs under Wine. Starting a process there is slow, so one runs every file.
import { defineConfig } from "vitest/config";
import base from "../../../vitest.config.js";
import { skipReporter } from "../skip-reporter.js";

export default defineConfig({
  ...base,
  test: {
    reporters: ["dot", skipReporter],
    include: ["test/**/*.test.ts"],
    isolate: false,
    maxWorkers: 1,
    testTimeout: 600_000,
  },
});
