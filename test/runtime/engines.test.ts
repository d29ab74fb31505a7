import { readFileSync } from "node:fs";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { type Engine, KernelCache, MAX_IDLE_KERNELS } from "../../src/backends/cpu/engine.js";
import { createNativeEngine, nativeEngine } from "../../src/backends/cpu/engines/native.js";
import { wasmEngine } from "../../src/backends/cpu/engines/wasm.js";
import { Job } from "../../src/backends/cpu/threads/job.js";
import { coreQuota, defaultThreadCount, gainsFromI8mm } from "../../src/base/host/system.js";
import { at } from "../../src/kernels/language/emitter.js";
import type { Kernel } from "../../src/kernels/task.js";
import { engines, everyTarget, runWork } from "../support/kernels.js";
import { needsHardware } from "../support/skips.js";
import { enlist, prepare, put, stage, task, times, word } from "./programs/workloads.mjs";

const constant = (value: number): Kernel => ({
  key: `test/constant ${value}`,
  emit: (k) => k.word.store(at(k.argument(0)), k.word.of(value)),
});

const suitsNative =
  process.platform === "linux" && (process.arch === "arm64" || /\bavx2\b/.test(readFileSync("/proc/cpuinfo", "utf8")));

test.runIf(suitsNative)("the native engine is available on Linux with AVX2 or NEON, and there is one of each", () => {
  expect(nativeEngine()).toMatchObject({ name: "native" });
  expect(nativeEngine()).toBe(nativeEngine());
  expect(wasmEngine()).toBe(wasmEngine());
});

describe.runIf(suitsNative)("the native target on x86-64", () => {
  beforeEach((context) => needsHardware(context, process.arch === "x64", "x86-64"));
  const chosenWith = (widest: string): unknown => {
    vi.stubEnv("GGML_TS_MAX_TARGET", widest);
    return (createNativeEngine() as Engine).target.name;
  };
  afterEach(() => vi.unstubAllEnvs());

  const wide = ["avx512f", "avx512dq", "avx512bw", "avx512vl"];
  const needs = Object.entries({
    "avx512-vnni": [...wide, "avx512_vnni"],
    avx512: wide,
    "avx-vnni": ["avx_vnni"],
    avx2: [],
  });
  const hasAll = (wanted: string[]) => {
    const flags = readFileSync("/proc/cpuinfo", "utf8").split(/\s/);
    return wanted.every((flag) => flags.includes(flag));
  };

  test.for(needs)("%s is among those that the kernel tests run", ([name, flags], context) => {
    needsHardware(context, hasAll(flags), name);
    expect(everyTarget.map(({ target }) => target.name)).toContain(name);
  });

  test("is the widest that the processor has, and that GGML_TS_MAX_TARGET allows", () => {
    const best = needs.map((_, first) => needs.slice(first).find(([, all]) => hasAll(all))?.[0]);
    expect(["", ...needs.map(([name]) => name)].map(chosenWith)).toEqual([best[0], ...best]);
  });

  test.each(["avx", "neon", "AVX2 "])("cannot be %j", (name) => {
    const message = expect.stringContaining("GGML_TS_MAX_TARGET must be one of avx512-vnni, avx512, avx-vnni, avx2");
    expect(() => chosenWith(name)).toThrow(expect.objectContaining({ code: "ARGUMENT", message }));
  });
});

test("the native target on AArch64 is the widest that the processor has, and that its name allows", (context) => {
  needsHardware(context, process.arch === "arm64" && process.platform === "linux", "AArch64");
  // qemu shows the host's /proc/cpuinfo.
  const emulated: Record<string, string> = { max: "asimddp i8mm", "neoverse-n1": "asimddp", "cortex-a72": "" };
  const flags = (emulated[process.env.QEMU_CPU ?? ""] ?? readFileSync("/proc/cpuinfo", "utf8")).split(/\s/);
  const dot = flags.includes("asimddp") ? "neon-dot" : "neon";
  const widest = flags.includes("i8mm") ? "neon-i8mm" : dot;
  const chosen = [undefined, "neon-i8mm", "neon-dot", "neon"].map(
    (name) => (createNativeEngine(name) as Engine).target.name,
  );
  expect(chosen).toEqual([gainsFromI8mm() ? widest : dot, widest, dot, "neon"]);
});

test.each([
  ["linux", "0x41", true],
  ["linux", "0x51", false],
  ["linux", "0x61", false],
  ["darwin", "", false],
  ["win32", "", false],
])("on %s, with the CPU implementer %j, i8mm is the default: %s", (platform, implementer, expected) => {
  const cpuinfo = `processor\t: 0\nCPU implementer\t: ${implementer}\nCPU architecture: 8\n`;
  expect(gainsFromI8mm(platform, () => cpuinfo)).toBe(expected);
});

test.runIf(suitsNative)("native code lies in pages that are executable and not writable, until it is dropped", () => {
  const { kernels } = engines[1];
  const permissionsAt = (address: number): string | undefined =>
    [...readFileSync("/proc/self/maps", "utf8").matchAll(/^(\w+)-(\w+) (\S+)/gm)].find(
      ([, start, end]) => Number.parseInt(start, 16) <= address && address < Number.parseInt(end, 16),
    )?.[3];
  const many = times(MAX_IDLE_KERNELS + 1, (index) => constant(-1 - index));
  const [entry] = many.map((kernel) => kernels.acquire(kernel));
  expect(permissionsAt(entry)).toBe("r-xp");
  for (const { key } of many) kernels.release(key);
  expect(permissionsAt(entry)).not.toBe("r-xp");
});

test("the kernel cache drops the least recently used kernel, and never one that is held", () => {
  const unloaded: number[] = [];
  let entries = 0;
  const cache = new KernelCache(wasmEngine().target, () => {
    const entry = entries++;
    return { entry, unload: () => unloaded.push(entry) };
  });
  const use = (value: number): void => {
    cache.acquire(constant(value));
    cache.release(constant(value).key);
  };
  cache.acquire(constant(0));
  for (let value = 0; value <= MAX_IDLE_KERNELS; value++) use(value);
  use(1);
  expect(unloaded).toEqual([]);
  use(-1);
  expect(unloaded).toEqual([2]);
});

describe.each(engines)("the $name engine", (engine) => {
  test("generates a kernel once for all jobs", () => {
    const before = engine.kernels.generated;
    for (let job = 0; job < 3; job++) {
      new Job(engine, [stage(times(2, () => task(constant(1e6), [word(0, 0)])))], { threads: 1 }).dispose();
    }
    expect(engine.kernels.generated).toBe(before + 1);
  });

  test("holds a bounded number of kernels, and no thread runs one that has been replaced", async () => {
    await enlist(Job, engine, 2);
    for (let first = 0; first < 2 * MAX_IDLE_KERNELS; first += 64) {
      const tasks = times(64, (index) => task(constant(first + index), [word(0, index)]));
      const { job, words, dispose } = prepare(Job, engine, [stage(tasks)], 64, { threads: 2 });
      await job.run();
      expect([...words]).toEqual(times(64, (index) => first + index));
      dispose();
    }
    expect(engine.kernels.size).toBe(MAX_IDLE_KERNELS);
  });

  test("runWork copies regions back, and notices a write outside them", () => {
    const putAt = (index: number) => stage([task(put, [word(1, index), 5, 1])]).work;
    const regions = [new Uint8Array(3), Int32Array.of(1, 2, 3)];
    runWork(engine, [putAt(0), putAt(2)], regions);
    expect([...regions[1]]).toEqual([5, 2, 5]);
    expect(() => runWork(engine, putAt(-1), regions)).toThrow(/before region 1/);
    expect(() => runWork(engine, { ...putAt(0), scratchBytes: 4 }, regions)).toThrow(/4 bytes of scratch/);
    if (engine.name === "wasm") expect(() => runWork(engine, putAt(3), regions)).toThrow(/after region 1/);
  });
});

describe("the default thread count", () => {
  const quotaOf = (files: Record<string, string>): number => coreQuota((path) => files[path] ?? "");

  test("is a whole number of cores", () => {
    expect(Number.isInteger(defaultThreadCount()) && defaultThreadCount() >= 1).toBe(true);
  });

  test("respects the tightest cgroup v2 quota, up to the root", () => {
    const files = {
      "/proc/self/cgroup": "0::/pods/web\n",
      "/sys/fs/cgroup/pods/cpu.max": "250000 100000\n",
      "/sys/fs/cgroup/pods/web/cpu.max": "max 100000\n",
    };
    expect(quotaOf(files)).toBe(2.5);
  });

  test("respects a cgroup v1 quota that a container sees at the root", () => {
    const files = {
      "/proc/self/cgroup": "5:cpuset:/docker/1f\n4:cpu,cpuacct:/docker/1f\n",
      "/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
      "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "50000\n",
    };
    expect(quotaOf(files)).toBe(3);
    expect(quotaOf({ ...files, "/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n" })).toBe(Number.POSITIVE_INFINITY);
    expect(quotaOf({})).toBe(Number.POSITIVE_INFINITY);
  });
});
