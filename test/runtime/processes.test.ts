import { spawnSync } from "node:child_process";
import { fileURLToPath } from "node:url";
import { describe, expect, test } from "vitest";
import { engines } from "../support/kernels.js";

const program = (name: string): string => fileURLToPath(new URL(`programs/${name}`, import.meta.url));

function launch(scenario: string, engine: string, sabotage = "") {
  const env = {
    ...process.env,
    SABOTAGE: sabotage,
    NODE_OPTIONS: `--require ${JSON.stringify(program("sabotage.cjs"))}`,
  };
  const args = [program("scenarios.mjs"), scenario, engine];
  return spawnSync(process.execPath, args, { env, encoding: "utf8", timeout: 60_000, killSignal: "SIGKILL" });
}

/** The process must end by itself, and quietly. */
function resultOf(scenario: string, engine: string, sabotage?: string): unknown {
  const { status, stdout, stderr } = launch(scenario, engine, sabotage);
  expect({ status, stderr }).toEqual({ status: 0, stderr: "" });
  return JSON.parse(stdout);
}

describe.each(engines.map(({ name }) => name))("a process on %s", (engine) => {
  test("stays alive while only a worker computes, and ends once idle", () => {
    expect(resultOf("waitForWorker", engine)).toEqual([1, 2]);
  });

  test("can end while its workers are starting", () => {
    expect(resultOf("endWhileWorkersStart", engine)).toBe(true);
  });

  test("can exit in the middle of a run", () => {
    expect(launch("exitInMidRun", engine)).toMatchObject({ status: 7, stderr: "" });
  });

  test("has a thread pool when the library itself is in a worker", () => {
    expect(resultOf("nested", engine)).toEqual({ threads: 2, isRight: true });
  });

  test.each([
    ["worker throws", "survive", /stage \d+ crashed: a sabotaged kernel/],
    ["worker dies", "survive", /worker thread died/],
    ["worker dies", "surviveSync", /worker thread died/],
  ])("fails one run when a %s (%s), and has a worker again afterwards", (sabotage, scenario, message) => {
    const expected = { code: "BACKEND", message: expect.stringMatching(message), isRight: true, threads: 2 };
    expect(resultOf(scenario, engine, sabotage)).toEqual(expected);
  });
});

test.runIf(engines.length > 1)("exiting waits for a worker that is loading koffi, which would otherwise abort", () => {
  expect(resultOf("exitWhileWorkerLoads", "native", "koffi loads slowly")).toBe("loaded");
});

test.runIf(engines.length > 1)("so does terminating a worker whose own pool is loading it", () => {
  expect(resultOf("terminateWhileNestedWorkerLoads", "native", "koffi loads slowly when nested")).toBe("loaded");
});

test("a worker is replaced once it may hold many modules that have been unloaded", () => {
  expect(resultOf("unloadKernels", "wasm")).toEqual({ threads: 2, started: 2 });
});

test("the caller does all the work, and stops trying, if workers cannot start", () => {
  const { isRight, started } = resultOf("alone", "wasm", "workers cannot start") as {
    isRight: boolean;
    started: number;
  };
  expect(isRight).toBe(true);
  expect(started).toBeGreaterThan(0);
  expect(started).toBeLessThanOrEqual(3);
});

describe.runIf(engines.length > 1 && process.platform === "linux")("on an imitation of macOS", () => {
  test("auto takes native code, which runs on workers and in them", () => {
    expect(resultOf("select", "native", "macOS")).toEqual({ auto: "native" });
    expect(resultOf("nested", "native", "macOS")).toEqual({ threads: 2, isRight: true });
  });

  test("freed memory goes back to the system, and its neighbours stay", ({ skip }) => {
    skip(process.memoryUsage.rss() === 0, "qemu does not report resident memory");
    const { returned, ...contents } = resultOf("freeAndClear", "native", "macOS") as { returned: number };
    expect(returned).toBeGreaterThan(100);
    expect(contents).toEqual({ isKept: true, isZero: true });
  });

  test("a hardened program without the entitlement gets wasm or an error, and is not killed", () => {
    const fallbackReason = expect.stringContaining("allow-unsigned-executable-memory");
    expect(resultOf("select", "native", "hardened macOS")).toEqual({
      auto: "wasm",
      fallbackReason,
      code: "UNSUPPORTED",
    });
  });
});

describe.runIf(engines.length > 1)(
  "the native engine, where it would otherwise work, says why it is unavailable",
  () => {
    test.each<[string, RegExp]>([
      ["no koffi", /koffi is not installed/],
      ...(process.arch === "x64" ? [["no features", /needs AVX2/] as [string, RegExp]] : []),
      ["wrong results", /self-test of native code gave 0,/],
      ["other platform", /on x64 or arm64, and this is sunos/],
      ["no executable pages", /refuses to make generated code executable \((mprotect: EACCES|VirtualProtect)/],
    ])("%s", (sabotage, reason) => {
      expect(resultOf("refusal", "native", sabotage)).toMatch(reason);
    });
  },
);
