import { defineConfig } from "vitest/config";
import base from "../../vitest.config.js";
import { skipReporter } from "./skip-reporter.js";

/** For tests under qemu or Wine. Starting a process there is slow, so one runs every file. */
export const emulatedConfig = (timeouts: { testTimeout: number; hookTimeout?: number }) =>
  defineConfig({
    ...base,
    test: {
      reporters: ["dot", skipReporter],
      include: ["test/**/*.test.ts"],
      isolate: false,
      maxWorkers: 1,
      ...timeouts,
    },
  });
