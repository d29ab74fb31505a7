// ggml-backend.h: finding devices. There is one registry, "CPU", whose devices are listed fastest first.
import { GGML_BACKEND_DEVICE_TYPE_CPU } from "../constants.js";
import { itemAt } from "../core/arguments.js";
import { type GgmlAnyBackend, GgmlBackend } from "../core/backend.js";
import {
  bestDevice,
  checkRegistry,
  cpuRegistry,
  type GgmlDevice,
  type GgmlRegistry,
  openGpuDevice,
} from "../core/device.js";
import {
  ggml_backend_cpu_set_abort_callback,
  ggml_backend_cpu_set_n_threads,
  ggml_backend_cpu_set_threadpool,
  ggml_backend_cpu_set_use_ref,
} from "../cpu/computing.js";
import { ggml_is_numa, ggml_numa_init } from "../cpu/features.js";
import { ggml_threadpool_free, ggml_threadpool_new } from "../cpu/threads.js";

type Procedure = (...args: never[]) => unknown;

const PROCEDURES = new Map<string, Procedure>([
  ["ggml_backend_set_n_threads", ggml_backend_cpu_set_n_threads],
  ["ggml_backend_set_abort_callback", ggml_backend_cpu_set_abort_callback],
  ["ggml_backend_cpu_set_threadpool", ggml_backend_cpu_set_threadpool],
  ["ggml_backend_cpu_set_use_ref", ggml_backend_cpu_set_use_ref],
  ["ggml_backend_cpu_numa_init", ggml_numa_init],
  ["ggml_backend_cpu_is_numa", ggml_is_numa],
  ["ggml_threadpool_new", ggml_threadpool_new],
  ["ggml_threadpool_free", ggml_threadpool_free],
]);

function isNamed(name: string, wanted: string): boolean {
  return String(name).toLowerCase() === wanted;
}

export function ggml_backend_reg_count(): number {
  return 1;
}

export function ggml_backend_reg_get(index: number): GgmlRegistry {
  return itemAt("ggml_backend_reg_get", [cpuRegistry()], index);
}

export function ggml_backend_reg_by_name(name: string): GgmlRegistry | null {
  return isNamed(name, "cpu") ? cpuRegistry() : null;
}

export function ggml_backend_reg_name(reg: GgmlRegistry): string {
  checkRegistry("ggml_backend_reg_name", reg);
  return "CPU";
}

export function ggml_backend_reg_dev_count(reg: GgmlRegistry): number {
  return checkRegistry("ggml_backend_reg_dev_count", reg).devices.length;
}

export function ggml_backend_reg_dev_get(reg: GgmlRegistry, index: number): GgmlDevice {
  return itemAt("ggml_backend_reg_dev_get", checkRegistry("ggml_backend_reg_dev_get", reg).devices, index);
}

export function ggml_backend_reg_get_proc_address(reg: GgmlRegistry, name: string): Procedure | null {
  checkRegistry("ggml_backend_reg_get_proc_address", reg);
  return PROCEDURES.get(name) ?? null;
}

export function ggml_backend_dev_count(): number {
  return cpuRegistry().devices.length;
}

export function ggml_backend_dev_get(index: number): GgmlDevice {
  return itemAt("ggml_backend_dev_get", cpuRegistry().devices, index);
}

/** `"reference"`, `"wasm"`, `"native"`, or `"CPU"` for the best of them. Null if there is no such device here. */
export function ggml_backend_dev_by_name(name: string): GgmlDevice | null {
  if (isNamed(name, "cpu")) return bestDevice();
  return cpuRegistry().devices.find((device) => isNamed(name, device.name)) ?? null;
}

export function ggml_backend_dev_by_type(type: number): GgmlDevice | null {
  return type === GGML_BACKEND_DEVICE_TYPE_CPU ? bestDevice() : null;
}

/** Takes the names that `ggml_backend_dev_by_name` does, and `"webgpu"`, for which it gives a promise. */
export function ggml_backend_init_by_name(
  name: "webgpu" | "WebGPU",
  params?: string | null,
): Promise<GgmlBackend<Promise<number>> | null>;
export function ggml_backend_init_by_name(name: string, params?: string | null): GgmlBackend | null;
export function ggml_backend_init_by_name(
  name: string,
  _params: string | null = null,
): Promise<GgmlAnyBackend | null> | GgmlBackend | null {
  if (isNamed(name, "webgpu")) {
    return openGpuDevice().then((device) => device && Object.assign(new GgmlBackend(device), { ownsDevice: true }));
  }
  const device = ggml_backend_dev_by_name(name);
  return device && new GgmlBackend(device);
}

export function ggml_backend_init_by_type(type: number, _params: string | null = null): GgmlBackend | null {
  const device = ggml_backend_dev_by_type(type);
  return device && new GgmlBackend(device);
}

export function ggml_backend_init_best(): GgmlBackend {
  return new GgmlBackend(bestDevice());
}

/** Every backend is built in. */
export function ggml_backend_load_all(): void {}

export function ggml_backend_load_all_from_path(_dir_path: string | null): void {}
