import { existsSync, readFileSync } from "node:fs";
import { availableParallelism, cpus } from "node:os";

export const MIB = 2 ** 20;

/** Zero where the system does not say. */
function l3Bytes(): number {
  const path = "/sys/devices/system/cpu/cpu0/cache/index3/size";
  return existsSync(path) ? Number.parseInt(readFileSync(path, "utf8"), 10) * 1024 : 0;
}

/** More than any cache holds. */
export function uncachedBytes(): number {
  return Math.max(6 * l3Bytes(), 512 * MIB);
}

export function describeMachine(): string {
  return [
    cpus()[0]?.model ?? process.arch,
    `${availableParallelism()} CPUs`,
    l3Bytes() > 0 ? `${l3Bytes() / MIB} MiB of L3` : "L3 unknown",
    `Node ${process.versions.node}`,
  ].join(", ");
}
