import { readFileSync } from "node:fs";

/** In bytes. getrusage would also count what the parent held when it forked. */
export const peakMemory = () => /VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] * 1024;
