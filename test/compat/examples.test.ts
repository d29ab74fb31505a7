import { execFile } from "node:child_process";
import { readdirSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect, test } from "vitest";

const FOLDER = new URL("../../examples/", import.meta.url);

/** From ggml's own example, and from PyTorch. */
const OUTPUTS: Record<string, string> = {
  matmul: "60 55 50 110\n90 54 54 126\n42 29 28 64\n",
  // The line that its data lie on.
  fit: "a 1.50, b -0.25\n",
  conv1d:
    "shape 2 3 3\n-43.5 -121.5 -127.5 27.5 39.5 15.5 101 203 161 -243.5 -451.5 -367.5 67.5 69.5 15.5 381 593 401\n",
};

/** ResNet needs its weights, so it has a heavy test. */
const EXAMPLES = readdirSync(FOLDER).filter((name) => !name.startsWith("resnet18"));

test.each(EXAMPLES)("%s prints the right result", async (name) => {
  const { stdout } = await promisify(execFile)(process.execPath, [fileURLToPath(new URL(name, FOLDER))]);
  expect(stdout).toBe(OUTPUTS[name.replace(/(-compat)?\.mjs$/, "")]);
});
