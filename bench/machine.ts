import { existsSync, readFileSync } from "node:fs";
import { availableParallelism, cpus, homedir } from "node:os";
import { join } from "node:path";
import { nativeEngine } from "../dist/backends/cpu/engines/native.js";

export const MIB = 2 ** 20;
export const CACHE_FOLDER = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "ggml-ts");

/** Zero where the system does not say. */
function l3Bytes(): number {
  const path = "/sys/devices/system/cpu/cpu0/cache/index3/size";
  return existsSync(path) ? Number.parseInt(readFileSync(path, "utf8"), 10) * 1024 : 0;
}

/** More than any cache holds. */
export function uncachedBytes(): number {
  return Math.max(6 * l3Bytes(), 512 * MIB);
}

/** The extensions that change what a peer can do, the most capable first, by their flags in /proc/cpuinfo. */
const CLASSES = { amx: /\bamx_int8\b/, vnni: /\bavx(512)?_vnni\b/, avx512: /\bavx512bw\b/, avx2: /\bavx2\b/ };
export type CpuClass = keyof typeof CLASSES | "arm";

/** Goals and stored results are for one class of CPU. Needs Linux. */
export function cpuClass(): CpuClass {
  const info = readFileSync("/proc/cpuinfo", "utf8");
  return (Object.keys(CLASSES) as (keyof typeof CLASSES)[]).find((name) => CLASSES[name].test(info)) ?? "arm";
}

export function describeMachine(): string {
  const engine = nativeEngine();
  return [
    cpus()[0]?.model ?? process.arch,
    `${availableParallelism()} CPUs`,
    l3Bytes() > 0 ? `${l3Bytes() / MIB} MiB of L3` : "L3 unknown",
    `Node ${process.versions.node}`,
    `target ${"target" in engine ? engine.target.name : "wasm"}`,
  ].join(", ");
}
