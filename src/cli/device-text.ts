import type { DeviceInfo } from "../index.js";
import { counted, escaped } from "./value-text.js";

export function describeDevice({ backend, threads, fallbackReason, adapter }: DeviceInfo): string {
  if (adapter)
    return `backend: ${backend}, on ${escaped(adapter.name)}${adapter.isSoftware ? " (software, not a GPU)" : ""}`;
  return `backend: ${backend}, ${counted(threads, "thread")}${fallbackReason ? ` (${fallbackReason})` : ""}`;
}
