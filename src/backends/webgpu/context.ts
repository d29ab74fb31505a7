// An open WebGPU device. WebGPU reports failures asynchronously, through error scopes and device loss; this file turns
// them into `GgmlError`s.
import { GgmlError, messageOf } from "../../base/errors.js";
import { type Gpu, loadGpu } from "../../base/host/gpu.js";
import type { GpuTarget } from "../../kernels/wgsl/dispatch.js";
import type { AdapterInfo } from "../backend.js";

/** `GPUBufferUsage`, which is not a global in Node. */
export const USAGE = { mapRead: 0x1, copyFrom: 0x4, copyTo: 0x8, uniform: 0x40, storage: 0x80 } as const;

const FEATURES = ["shader-f16", "subgroups"] as const;
const LIMITS = ["maxBufferSize", "maxStorageBufferBindingSize", "maxStorageBuffersPerShaderStage"] as const;
const SCOPES = ["out-of-memory", "validation", "internal"] as const;
/** Addresses within an operand's pages are 32 bits. */
const MAX_PAGE_BYTES = 2 ** 30;
const SOFTWARE = /llvmpipe|lavapipe|swiftshader|software|basic render|\bwarp\b/i;

const MEMORY_ADVICE =
  "dispose of what is no longer needed, use a smaller type or batch, or keep some layers on the CPU";

export function outOfMemory(what: string, cause?: unknown): GgmlError {
  return new GgmlError("OUT_OF_MEMORY", `the GPU has no room for ${what}; ${MEMORY_ADVICE}`, { cause });
}

export class GpuContext {
  readonly device: GPUDevice;
  readonly target: GpuTarget;
  readonly adapter: AdapterInfo;
  readonly #gpu: Gpu;
  #loss: GgmlError | undefined;

  /** @param limits Lowers the device's limits, so that tests can cover smaller GPUs and larger tensors. */
  constructor(gpu: Gpu, adapter: GPUAdapter, device: GPUDevice, limits: Partial<GpuTarget>) {
    const { vendor, architecture, device: model, description, isFallbackAdapter } = adapter.info;
    const parts = [...new Set([vendor, architecture, model, description])].filter(Boolean);
    const { maxBufferSize, maxStorageBufferBindingSize, maxStorageBuffersPerShaderStage } = device.limits;
    this.#gpu = gpu;
    this.device = device;
    this.adapter = Object.freeze({
      name: parts.join(" ") || "an unnamed GPU",
      isSoftware: Boolean(isFallbackAdapter) || SOFTWARE.test(parts.join(" ")),
    });
    this.target = {
      pageBytes: 2 ** Math.floor(Math.log2(Math.min(maxBufferSize, maxStorageBufferBindingSize, MAX_PAGE_BYTES))),
      // One binding is kept for the error record.
      maxPages: maxStorageBuffersPerShaderStage - 1,
      hasF16: device.features.has("shader-f16"),
      hasSubgroups: device.features.has("subgroups"),
      ...limits,
    };
    device.lost.then(({ message }) => {
      const advice = "open a new device and load the weights again; if it recurs, try smaller batches or a CPU backend";
      this.#loss ??= new GgmlError("BACKEND", `the GPU device was lost (${message || "no reason given"}); ${advice}`);
    });
  }

  waitFor<T>(pending: Promise<T>): Promise<T> {
    return this.#gpu.awaitThrottled?.(pending) ?? pending;
  }

  checkAlive(): void {
    if (this.#loss) throw this.#loss;
  }

  /** Runs `calls` inside error scopes, and resolves to their error, if any. It never rejects. */
  captureErrors(what: string, calls: () => void): Promise<GgmlError | undefined> {
    for (const scope of SCOPES) this.device.pushErrorScope(scope);
    let thrown: unknown;
    try {
      calls();
    } catch (error) {
      thrown = error;
    }
    const popped = SCOPES.map(() => this.device.popErrorScope().catch(() => null));
    return this.waitFor(Promise.all(popped)).then(([internal, invalid, exhausted]) => {
      if (this.#loss || thrown instanceof GgmlError) return this.#loss ?? (thrown as GgmlError);
      if (exhausted || thrown instanceof RangeError) return outOfMemory(what, exhausted ?? thrown);
      const cause = thrown ?? invalid ?? internal;
      return cause ? this.failure(what, cause) : undefined;
    });
  }

  failure(what: string, cause: unknown): GgmlError {
    const reason = (cause as Partial<GPUError>).message ?? messageOf(cause);
    return this.#loss ?? new GgmlError("BACKEND", `WebGPU failed at ${what}: ${reason}; try a CPU backend`, { cause });
  }

  /** Like `failure`, but waits first: a lost device fails its calls, and gives the reason only a moment later. */
  async explain(what: string, cause: unknown): Promise<GgmlError> {
    await Promise.race([this.device.lost, this.device.queue.onSubmittedWorkDone().catch(() => {})]);
    return this.failure(what, cause);
  }

  dispose(): void {
    this.#loss ??= new GgmlError("DISPOSED", "the device has been disposed of");
    this.device.destroy();
  }
}

export async function openContext(limits: Partial<GpuTarget> = {}): Promise<GpuContext> {
  const refuse = (reason: string, cause?: unknown): GgmlError =>
    new GgmlError("UNSUPPORTED", `the webgpu backend is not available, but wasm is: ${reason}`, { cause });
  const gpu = await loadGpu();
  if ("unavailable" in gpu) throw refuse(gpu.unavailable);
  const adapter = await gpu.requestAdapter({ powerPreference: "high-performance" }).catch(() => null);
  if (adapter === null) {
    throw refuse("WebGPU found no adapter; update the graphics driver, or turn on the browser's graphics acceleration");
  }
  const device = await adapter
    .requestDevice({
      requiredFeatures: FEATURES.filter((feature) => adapter.features.has(feature)),
      requiredLimits: Object.fromEntries(LIMITS.map((limit) => [limit, adapter.limits[limit]])),
    })
    .catch((cause) => {
      throw refuse(`the adapter gave no device: ${messageOf(cause)}`, cause);
    });
  return new GpuContext(gpu, adapter, device, limits);
}
