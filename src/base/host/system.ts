// What the operating system says about this machine and process: memory, cores, the environment and process ids.
import { readFileSync, writeFileSync } from "node:fs";
import { availableParallelism, freemem, homedir, hostname, totalmem } from "node:os";
import { GgmlError, messageOf } from "../errors.js";

/** The machine's memory, in bytes. */
export function systemMemory(): { free: number; total: number } {
  return { free: freemem(), total: totalmem() };
}

/** The CPU time of all threads of this process. */
export function processorMicroseconds(): number {
  const { user, system } = process.cpuUsage();
  return user + system;
}

/** What drawing in place needs of an output stream. */
export interface Screen {
  readonly isTTY: boolean;
  readonly columns: number;
  write(text: string): unknown;
}

export function standardErrorScreen(): Screen {
  return process.stderr;
}

export function writeToStandardError(text: string): void {
  process.stderr.write(text);
}

export function writeTextSync(path: string, text: string): void {
  try {
    writeFileSync(path, text);
  } catch (cause) {
    throw new GgmlError("IO", `cannot write ${path}: ${messageOf(cause)}`, { cause });
  }
}

/** The CPU quota of this process's cgroups, v1 or v2, in cores; Infinity without one. */
export function coreQuota(read: (path: string) => string): number {
  let cores = Number.POSITIVE_INFINITY;
  for (const [, controllers, path] of read("/proc/self/cgroup").matchAll(/^\d+:([^:\n]*):(.*)$/gm)) {
    const unified = controllers === "";
    if (!unified && !controllers.split(",").includes("cpu")) continue;
    // An ancestor's quota applies too, and a container may see its own cgroup at the root.
    const groups = path.split("/").filter(Boolean);
    for (let depth = 0; depth <= groups.length; depth++) {
      const folder = [unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", ...groups.slice(0, depth)].join("/");
      const [quota, period] = unified
        ? read(`${folder}/cpu.max`).split(" ")
        : [read(`${folder}/cpu.cfs_quota_us`), read(`${folder}/cpu.cfs_period_us`)];
      const quotaCores = Number(quota) / Number(period);
      if (quotaCores > 0) cores = Math.min(cores, quotaCores);
    }
  }
  return cores;
}

/** Why workers cannot be used, if they cannot. */
export function singleThreadReason(): string | undefined {
  const isForbidden = process.permission?.has("worker") === false;
  return isForbidden ? "workers are not permitted, so one thread is used; for more, pass --allow-worker" : undefined;
}

let threadCount: number | undefined;

/** How many threads can run at once, given affinity and quotas. A fractional core is dropped, to avoid throttling. */
export function defaultThreadCount(): number {
  threadCount ??= Math.max(1, Math.min(availableParallelism(), Math.floor(coreQuota(readIfPresent))));
  return threadCount;
}

/**
 * Whether `smmla` multiplies faster than `sdot`. It is twice as fast on Arm's own cores, and no faster on Apple's and
 * Qualcomm's, which are the ones that run macOS and, mostly, Windows.
 */
export function gainsFromI8mm(platform: string = process.platform, read = readIfPresent): boolean {
  return platform === "linux" && !/^CPU implementer\s*: 0x(51|61)$/m.test(read("/proc/cpuinfo"));
}

function readIfPresent(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}

/** An empty variable counts as unset. */
export function environmentVariable(name: string): string | undefined {
  return process.env[name] || undefined;
}

interface DenoPermissions {
  querySync(request: { name: "env"; variable: string }): { readonly state: string };
}

/** For optional settings: Deno would prompt or throw, unless reading the variable has been allowed. */
export function environmentVariableIfAllowed(name: string): string | undefined {
  const permissions = (globalThis as { Deno?: { permissions: DenoPermissions } }).Deno?.permissions;
  const isAllowed = !permissions || permissions.querySync({ name: "env", variable: name }).state === "granted";
  return isAllowed ? environmentVariable(name) : undefined;
}

export function homeFolder(): string {
  return homedir();
}

/** Identifies this process across machines, in characters that are safe in a file name. */
export function processTag(): string {
  return `${machineTag()}-${process.pid}`;
}

/** True only when that is certain: a process on another machine counts as running. */
export function hasProcessEnded(tag: string): boolean {
  const [machine, id] = tag.split("-");
  if (machine !== machineTag() || !/^[1-9]\d*$/.test(id)) return false;
  try {
    process.kill(Number(id), 0); // Signal 0 only tests whether the process exists.
    return false;
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "ESRCH";
  }
}

function machineTag(): string {
  return hostname().replace(/\W/g, "_").slice(0, 64);
}
