import { readFileSync, writeFileSync } from "node:fs";
import { availableParallelism, freemem, homedir, hostname, totalmem } from "node:os";
import { GgmlError, messageOf } from "../errors.js";

/** The machine's memory, in bytes. */
export function systemMemory(): { free: number; total: number } {
  return { free: freemem(), total: totalmem() };
}

/** The processor time that all of this process's threads have used. */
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

/** For callers that cannot wait for a promise. */
export function writeTextSync(path: string, text: string): void {
  try {
    writeFileSync(path, text);
  } catch (cause) {
    throw new GgmlError("IO", `cannot write ${path}: ${messageOf(cause)}`, { cause });
  }
}

function readIfPresent(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}

/** The cores' worth of time that this process's control groups allow, in either version; Infinity without a quota. */
export function coreQuota(read: (path: string) => string): number {
  let cores = Number.POSITIVE_INFINITY;
  for (const [, controllers, path] of read("/proc/self/cgroup").matchAll(/^\d+:([^:\n]*):(.*)$/gm)) {
    const unified = controllers === "";
    if (!unified && !controllers.split(",").includes("cpu")) continue;
    // An ancestor's quota binds too, and a container may see its own group at the root.
    const groups = path.split("/").filter(Boolean);
    for (let depth = 0; depth <= groups.length; depth++) {
      const folder = [unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", ...groups.slice(0, depth)].join("/");
      const [quota, period] = unified
        ? read(`${folder}/cpu.max`).split(" ")
        : [read(`${folder}/cpu.cfs_quota_us`), read(`${folder}/cpu.cfs_period_us`)];
      const share = Number(quota) / Number(period);
      if (share > 0) cores = Math.min(cores, share);
    }
  }
  return cores;
}

/** Why there can be no workers that share memory, if there cannot. */
export function singleThreadReason(): string | undefined {
  const isForbidden = process.permission?.has("worker") === false;
  return isForbidden ? "workers are not permitted, so one thread is used; for more, pass --allow-worker" : undefined;
}

let count: number | undefined;

/** How many threads can run at once, given affinity and quotas. A part of a core is left out, to avoid throttling. */
export function defaultThreadCount(): number {
  count ??= Math.max(1, Math.min(availableParallelism(), Math.floor(coreQuota(readIfPresent))));
  return count;
}

/** An empty variable counts as unset. */
export function environmentVariable(name: string): string | undefined {
  return process.env[name] || undefined;
}

interface DenoPermissions {
  querySync(request: { name: "env"; variable: string }): { readonly state: string };
}

/** For a setting that a program can do without: Deno would stop to ask, or throw, unless reading it was allowed. */
export function environmentVariableIfAllowed(name: string): string | undefined {
  const permissions = (globalThis as { Deno?: { permissions: DenoPermissions } }).Deno?.permissions;
  const isAllowed = !permissions || permissions.querySync({ name: "env", variable: name }).state === "granted";
  return isAllowed ? environmentVariable(name) : undefined;
}

export function homeFolder(): string {
  return homedir();
}

/** Names this process, in characters that suit a file name. */
export function processTag(): string {
  return `${machineTag()}-${process.pid}`;
}

/** True only when that is certain: a process on another machine counts as running. */
export function hasProcessEnded(tag: string): boolean {
  const [machine, id] = tag.split("-");
  if (machine !== machineTag() || !/^[1-9]\d*$/.test(id)) return false;
  try {
    process.kill(Number(id), 0); // Signal 0 only asks.
    return false;
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "ESRCH";
  }
}

function machineTag(): string {
  return hostname().replace(/\W/g, "_").slice(0, 64);
}
