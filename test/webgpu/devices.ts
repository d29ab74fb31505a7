import { Device } from "../../src/api/device.js";
import { selectBackend } from "../../src/backends/select.js";
import { openWebGpu, type WebGpuBackend } from "../../src/backends/webgpu/backend.js";
import type { GpuTarget } from "../../src/kernels/wgsl/dispatch.js";

/** What every GPU has, with pages so small that ordinary tensors lie across many. */
export const LEAST: GpuTarget = { pageBytes: 65_536, maxPages: 7, hasF16: false, hasSubgroups: false };

/** WGSL lets an access outside a buffer end the invocation. Drivers seldom do that, so the shaders are made to. */
function trapStrayAccesses(gpu: GPUDevice): void {
  const create = gpu.createShaderModule.bind(gpu);
  gpu.createShaderModule = ({ code }) => {
    const checked = code.replace(/fn (read|write|patch)(\d+)\(word.*?\{/g, (opening, verb, page) => {
      const check = `hasStrayed = hasStrayed || word >= arrayLength(&page${page});`;
      return `${opening} ${check} ${verb === "read" ? "" : "if (hasStrayed) { return; }"}`;
    });
    return create({ code: `${checked}\nvar<private> hasStrayed: bool;` });
  };
}

export async function openGpu(limits?: Partial<GpuTarget>): Promise<{ device: Device; gpu: GPUDevice }> {
  const accelerator: WebGpuBackend = await openWebGpu(limits);
  if (limits === LEAST) trapStrayAccesses(accelerator.context.device);
  const debug = { fusion: true, memoryReuse: true, nanCheck: false };
  return { device: new Device({ ...selectBackend("auto"), accelerator }, debug), gpu: accelerator.context.device };
}
