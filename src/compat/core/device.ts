import type { Backend } from "../../backends/backend.js";
import { type BackendName, selectBackend } from "../../backends/select.js";
import { handleCheck } from "./arguments.js";

/** C's `ggml_backend_buffer_type_t`. All of them are host memory, and every backend can use every one. */
export class GgmlBufferType {
  /** @internal */
  readonly device: GgmlDevice;

  /** @internal */
  constructor(device: GgmlDevice) {
    this.device = device;
  }
}

/** C's `ggml_backend_dev_t`: native, wasm or the reference. */
export class GgmlDevice {
  /** @internal For allocating and planning. Each `ggml_backend_t` computes on one with its own thread count. */
  readonly core: Backend;
  /** @internal */
  readonly bufferType: GgmlBufferType = new GgmlBufferType(this);

  /** @internal */
  constructor(core: Backend) {
    this.core = core;
  }

  /** @internal */
  get name(): BackendName {
    return this.core.name as BackendName;
  }
}

/** C's `ggml_backend_reg_t`. */
export class GgmlRegistry {
  /** @internal Fastest first. */
  readonly devices: readonly GgmlDevice[];

  /** @internal */
  constructor() {
    const { backend: best } = selectBackend("auto");
    const others = (["wasm", "reference"] as const).filter((name) => name !== best.name);
    this.devices = [best, ...others.map((name) => selectBackend(name).backend)].map((core) => new GgmlDevice(core));
  }
}

let registry: GgmlRegistry | undefined;

export function cpuRegistry(): GgmlRegistry {
  registry ??= new GgmlRegistry();
  return registry;
}

export function bestDevice(): GgmlDevice {
  return cpuRegistry().devices[0];
}

export function referenceDevice(): GgmlDevice {
  return cpuRegistry().devices.at(-1) as GgmlDevice;
}

export const checkBufferType = handleCheck(GgmlBufferType, "buffer type");
export const checkDevice = handleCheck(GgmlDevice, "device");
export const checkRegistry = handleCheck(GgmlRegistry, "registry");
