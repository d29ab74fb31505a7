// Each case runs the built package in a fresh process, which checks every result and measures itself ten times.
import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { describe, expect, test, vi } from "vitest";
import { cpuBackends } from "../api/support.js";

vi.setConfig({ maxConcurrency: 2 });

const MIB = 2 ** 20;

/** How far the second half's high-water mark may lie above the first's. */
const MOST_GROWTH = {
  /** The allocator fragments, and a worker that is being replaced takes about 20 MiB beside the next. */
  residentBytes: () => 32 * MIB,
  /** V8 goes on optimising functions, and their code counts. */
  javaScriptBytes: () => 1.5 * MIB,
  codeBytes: (mark: number) => mark / 10,
  /** Workers may hold up to 512 unloaded WebAssembly modules, each with one or two. */
  mappings: () => 1024,
  /** A worker is replaced now and then, and these are its own. */
  threads: () => 1,
  descriptors: () => 4,
};

type Footprint = Record<keyof typeof MOST_GROWTH, number>;

async function runLevel(program: string, ...args: (string | number)[]) {
  const path = fileURLToPath(new URL(`stress/${program}.mjs`, import.meta.url));
  // Left to itself, V8's young generation doubles at times of its own choosing.
  const flags = ["--expose-gc", "--min-semi-space-size=4", "--max-semi-space-size=4"];
  const options = { timeout: 600_000, killSignal: "SIGKILL" } as const;
  const { stdout, stderr } = await promisify(execFile)(
    process.execPath,
    [...flags, path, ...args.map(String)],
    options,
  );
  expect(stderr).toBe("");
  const report = JSON.parse(stdout);
  expect(report.footprints).toHaveLength(10);
  const growing = Object.entries(MOST_GROWTH).flatMap(([measure, allowance]) => {
    const series: number[] = report.footprints.map((footprint: Footprint) => footprint[measure as keyof Footprint]);
    const [early, late] = [series.slice(0, 5), series.slice(5)].map((half) => Math.max(...half));
    return late - early <= allowance(early) ? [] : `${measure}: ${series.join(" ")}`;
  });
  expect(growing).toEqual([]);
  return report;
}

// Other systems have no /proc to ask.
describe.runIf(process.platform === "linux").concurrent("a process stops growing", () => {
  test.each(cpuBackends)("over 10,000 input shapes on %s", async (backend) => {
    const { shapes, plans, kernels, footprints } = await runLevel("cycles", "shapes", backend, 10_000);
    expect([shapes, plans]).toEqual([10_000, 10_000]);
    expect(kernels).toBeGreaterThan(5000);
    expect(footprints[0].codeBytes > 0).toBe(backend === "native");
  });

  test.each(cpuBackends)("over 1,000 devices on %s that open, compile, run and are disposed of", async (backend) => {
    expect((await runLevel("cycles", "devices", backend, 1000)).kernels).toBeGreaterThan(1000);
  });

  test.each(cpuBackends)("over 12 workers on %s that return, exit or are terminated", async (backend) => {
    await runLevel("workers", backend, 12);
  });

  const fastest = cpuBackends.at(-1) as string;

  // Each model adds one plan, so the first half fills the plan cache.
  test("over 160 models, with their sessions", async () => {
    await runLevel("cycles", "models", fastest, 160);
  });

  test("over 1,000 contexts of compat", async () => {
    await runLevel("cycles", "compat", fastest, 1000);
  });

  test("over 600 files that are closed, forgotten or refused", async () => {
    await runLevel("cycles", "files", fastest, 200);
  });

  test("over 40 tensors that are quantised, and its workers then end", async () => {
    const { footprints, rested } = await runLevel("cycles", "quantising", fastest, 40);
    expect(rested.threads).toBeLessThan(Math.max(...footprints.map(({ threads }: Footprint) => threads)));
  });
});
