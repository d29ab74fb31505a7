/** What project/smoke.mjs and the command must report. */
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, inject } from "vitest";
import { ROOT, User } from "./user.js";

export const user = new User(inject("home"));
export const MANIFEST = JSON.parse(readFileSync(join(ROOT, "package.json"), "utf8"));
export const MODEL = join(ROOT, "test/fixtures/models/llama-3");
/** From transformers. */
export const { prompt, greedy } = JSON.parse(readFileSync(join(MODEL, "expected.json"), "utf8"));

export interface Device {
  backend: string;
  threads?: number;
  fallbackReason?: unknown;
}

export const WASM: Device = { backend: "wasm" };
export const WITHOUT_KOFFI: Device = { ...WASM, fallbackReason: expect.stringContaining("koffi is not installed") };
/** What `auto` gives when all is installed. */
export const BEST: Device = { backend: "native" };

export function expectReport(report: { quantized: { worstError: number } }, devices: Device[]): void {
  const { threads = 2 } = devices[0];
  const isShared = threads > 1;
  const results = {
    product: { sums: [256 ** 3], isShared },
    slope: expect.closeTo(2, 2),
    text: { tokens: greedy, chat: "HI" },
  };
  expect(report).toEqual({
    devices: devices.map((device) => ({ threads, ...device, ...results })),
    quantized: { name: "smoke", dtype: "q6_k", worstError: expect.any(Number), isShared },
    compat: 256 ** 3,
    hasOneErrorClass: true,
  });
  // Six bits cover -1 to 1 in steps of 1/32, and the grid stops a step short at one end.
  expect(report.quantized.worstError).toBeLessThan(1.5 / 32);
}

/** Runs the smoke test in a process, on `auto`, and on wasm too if a second device is expected. */
export async function expectSmoke(folder: string, [program, ...args]: string[], devices = [BEST, WASM]): Promise<void> {
  const backends = ["auto", "wasm"].slice(0, devices.length);
  const options = { backends, model: MODEL, prompt, output: join(folder, "smoke.gguf") };
  const { stdout, stderr } = await user.run(folder, program, ...args, JSON.stringify(options));
  expect(stderr).toBe("");
  expectReport(JSON.parse(stdout), devices);
}

export function expectDemo({ stdout }: { stdout: string }, { backend } = BEST): void {
  expect(stdout).toContain(`backend: ${backend}`);
  expect(Number(/test accuracy: ([\d.]+)%/.exec(stdout)?.[1])).toBeGreaterThanOrEqual(95);
}

/** Runs the command as npx does, through the link that installing made. */
export const command = (project: string, ...args: string[]) =>
  user.npm(project, "exec", "--no", "--", "ggml-ts", ...args);
