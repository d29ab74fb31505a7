import type { DeviceInfo } from "../index.js";
import { counted } from "./value-text.js";

export function describeDevice({ backend, threads, fallbackReason }: DeviceInfo): string {
  return `backend: ${backend}, ${counted(threads, "thread")}${fallbackReason ? ` (${fallbackReason})` : ""}`;
}
