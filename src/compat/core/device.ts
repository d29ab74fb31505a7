// The objects behind ggml-backend.h's registry, devices and buffer types.
import type { Accelerator, Backend } from "../../backends/backend.js";
import { type BackendName, openBackend, selectBackend } from "../../backends/select.js";
import { GgmlError } from "../../base/errors.js";
import { GGML_LOG_LEVEL_WARN } from "../constants.js";
import { handleCheck } from "./arguments.js";
import { logLines } from "./log.js";

/** C's `ggml_backend_buffer_type_t`. Every buffer type is host memory, which every backend can use. */
export class GgmlBufferType {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
  /** @internal */
  readonly device: GgmlDevice;

  /** @internal */
  constructor(device: GgmlDevice) {
    this.device = device;
  }
}

/** C's `ggml_backend_dev_t`: native, wasm, the reference or WebGPU. */
export class GgmlDevice {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
  /** @internal For allocating and planning. Each `ggml_backend_t` computes on its own, with its own thread count. */
  readonly core: Backend;
  /** @internal */
  readonly bufferType: GgmlBufferType = new GgmlBufferType(this);

  /** @internal The GPU, if any. Tensors stay in host memory, and are uploaded as a graph needs them. */
  readonly accelerator: Accelerator | undefined;

  /** @internal */
  constructor(core: Backend, accelerator?: Accelerator) {
    this.core = core;
    this.accelerator = accelerator;
  }

  /** @internal */
  get name(): BackendName {
    return (this.accelerator ?? this.core).name as BackendName;
  }
}

/** C's `ggml_backend_reg_t`. */
export class GgmlRegistry {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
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

/** Null where there is no WebGPU. */
export async function openGpuDevice(): Promise<GgmlDevice | null> {
  try {
    const { backend, accelerator } = await openBackend("webgpu");
    return new GgmlDevice(backend, accelerator);
  } catch (error) {
    if (!(error instanceof GgmlError && error.code === "UNSUPPORTED")) throw error;
    logLines([`ggml_backend_init_by_name: ${error.message}`], GGML_LOG_LEVEL_WARN);
    return null;
  }
}

export const checkBufferType = handleCheck(GgmlBufferType, "buffer type");
export const checkDevice = handleCheck(GgmlDevice, "device");
export const checkRegistry = handleCheck(GgmlRegistry, "registry");
