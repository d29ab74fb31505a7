import { onTestFinished } from "vitest";
import type { GpuTarget } from "../../src/kernels/wgsl/dispatch.js";
import { openGpu } from "./devices.js";

export { LEAST, openGpu } from "./devices.js";

export async function gpuForTest(limits?: Partial<GpuTarget>): ReturnType<typeof openGpu> {
  const opened = await openGpu(limits);
  onTestFinished(() => opened.device.dispose());
  return opened;
}

export function wave(shape: number[], seed = 1): { data: Float32Array; shape: number[] } {
  const length = shape.reduce((count, extent) => count * extent, 1);
  return { data: Float32Array.from({ length }, (_, i) => Math.sin(seed + i * i * 0.37)), shape };
}
