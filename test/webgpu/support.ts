import { onTestFinished } from "vitest";
import { Device } from "../../src/api/device.js";
import { selectBackend } from "../../src/backends/select.js";
import { openWebGpu, type WebGpuBackend } from "../../src/backends/webgpu/backend.js";
import type { GpuTarget } from "../../src/kernels/wgsl/problem.js";

/** What every GPU has, with pages so small that ordinary tensors lie across many. */
export const LEAST: GpuTarget = { pageBytes: 65_536, mostPages: 7, hasF16: false, hasSubgroups: false };

export async function openGpu(most?: Partial<GpuTarget>): Promise<{ device: Device; gpu: GPUDevice }> {
  const accelerator: WebGpuBackend = await openWebGpu(most);
  const debug = { fusion: true, memoryReuse: true, nanCheck: false };
  return { device: new Device({ ...selectBackend("auto"), accelerator }, debug), gpu: accelerator.context.device };
}

export async function gpuForTest(most?: Partial<GpuTarget>): ReturnType<typeof openGpu> {
  const opened = await openGpu(most);
  onTestFinished(() => opened.device.dispose());
  return opened;
}

export function wave(shape: number[], seed = 1): { data: Float32Array; shape: number[] } {
  const length = shape.reduce((count, extent) => count * extent, 1);
  return { data: Float32Array.from({ length }, (_, i) => Math.sin(seed + i * i * 0.37)), shape };
}
