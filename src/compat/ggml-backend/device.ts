// ggml-backend.h: devices and the registry. There is one registry, "CPU", whose devices are listed fastest first.
import type { BackendName } from "../../backends/select.js";
import { systemMemory } from "../../base/host/system.js";
import { GGML_BACKEND_DEVICE_TYPE_CPU, GGML_BACKEND_DEVICE_TYPE_GPU } from "../constants.js";
import { itemAt, type Ref } from "../core/arguments.js";
import { type GgmlAnyBackend, GgmlBackend } from "../core/backend.js";
import {
  bestDevice,
  checkBufferType,
  checkDevice,
  checkRegistry,
  cpuRegistry,
  type GgmlBufferType,
  type GgmlDevice,
  type GgmlRegistry,
  openGpuDevice,
} from "../core/device.js";
import { hasKernels } from "../core/lower.js";
import { checkTensor, type GgmlBuffer, type GgmlTensor } from "../core/tensor.js";
import {
  ggml_backend_cpu_set_abort_callback,
  ggml_backend_cpu_set_n_threads,
  ggml_backend_cpu_set_threadpool,
  ggml_backend_cpu_set_use_ref,
  ggml_threadpool_free,
  ggml_threadpool_new,
} from "../ggml-cpu/backend.js";
import { ggml_is_numa, ggml_numa_init } from "../ggml-cpu/traits.js";
import { ggml_backend_buft_get_max_size, ggml_backend_cpu_buffer_from_ptr } from "./buffer.js";

/** C's `struct ggml_backend_dev_props`. */
export interface GgmlDeviceProps {
  name: string;
  description: string;
  memory_free: number;
  memory_total: number;
  type: number;
  device_id: string | null;
  caps: { async: boolean; host_buffer: boolean; buffer_from_host_ptr: boolean; events: boolean; mmap_support: boolean };
}

const DESCRIPTIONS: Readonly<Record<BackendName, string>> = {
  native: "CPU, with generated machine code",
  wasm: "CPU, with generated WebAssembly",
  reference: "CPU, with plain JavaScript",
  webgpu: "GPU, with generated WGSL",
};

export function ggml_backend_dev_name(device: GgmlDevice): string {
  return checkDevice("ggml_backend_dev_name", device).name;
}

export function ggml_backend_dev_description(device: GgmlDevice): string {
  return DESCRIPTIONS[checkDevice("ggml_backend_dev_description", device).name];
}

/** The machine's memory, or as much of it as the device can address. */
export function ggml_backend_dev_memory(device: GgmlDevice, free: Ref<number>, total: Ref<number>): void {
  const limit = ggml_backend_buft_get_max_size(checkDevice("ggml_backend_dev_memory", device).bufferType);
  const memory = systemMemory();
  free.value = Math.min(memory.free, limit);
  total.value = Math.min(memory.total, limit);
}

export function ggml_backend_dev_type(device: GgmlDevice): number {
  const { accelerator } = checkDevice("ggml_backend_dev_type", device);
  return accelerator ? GGML_BACKEND_DEVICE_TYPE_GPU : GGML_BACKEND_DEVICE_TYPE_CPU;
}

/** Fills in the fields of `props`, and also sets its `value` to them. */
export function ggml_backend_dev_get_props(
  device: GgmlDevice,
  props: Partial<GgmlDeviceProps> & Ref<GgmlDeviceProps>,
): void {
  const [free, total] = [{ value: 0 }, { value: 0 }];
  ggml_backend_dev_memory(checkDevice("ggml_backend_dev_get_props", device), free, total);
  const value: GgmlDeviceProps = {
    name: device.name,
    description: ggml_backend_dev_description(device),
    memory_free: free.value,
    memory_total: total.value,
    type: ggml_backend_dev_type(device),
    device_id: null,
    caps: { async: false, host_buffer: false, buffer_from_host_ptr: true, events: true, mmap_support: false },
  };
  Object.assign(props, value, { value });
}

export function ggml_backend_dev_backend_reg(device: GgmlDevice): GgmlRegistry {
  checkDevice("ggml_backend_dev_backend_reg", device);
  return cpuRegistry();
}

export function ggml_backend_dev_init(device: GgmlDevice, _params: string | null = null): GgmlBackend {
  return new GgmlBackend(checkDevice("ggml_backend_dev_init", device));
}

export function ggml_backend_dev_buffer_type(device: GgmlDevice): GgmlBufferType {
  return checkDevice("ggml_backend_dev_buffer_type", device).bufferType;
}

/** Null, as for C's CPU: there is no pinned memory. */
export function ggml_backend_dev_host_buffer_type(device: GgmlDevice): GgmlBufferType | null {
  checkDevice("ggml_backend_dev_host_buffer_type", device);
  return null;
}

export function ggml_backend_dev_buffer_from_host_ptr(
  device: GgmlDevice,
  ptr: ArrayBufferView,
  size: number,
  _max_tensor_size: number,
): GgmlBuffer {
  const { bufferType } = checkDevice("ggml_backend_dev_buffer_from_host_ptr", device);
  return Object.assign(ggml_backend_cpu_buffer_from_ptr(ptr, size), { type: bufferType });
}

/** Whether every step of the op has a kernel, with no fallback to the reference. */
export function ggml_backend_dev_supports_op(device: GgmlDevice, op: GgmlTensor): boolean {
  return hasKernels(checkDevice("ggml_backend_dev_supports_op", device), checkTensor("ggml_backend_supports_op", op));
}

export function ggml_backend_dev_supports_buft(device: GgmlDevice, buft: GgmlBufferType): boolean {
  checkDevice("ggml_backend_dev_supports_buft", device);
  checkBufferType("ggml_backend_dev_supports_buft", buft);
  return true;
}

/** Always false: the devices share host memory, so there is nowhere to offload an op to. */
export function ggml_backend_dev_offload_op(device: GgmlDevice, op: GgmlTensor): boolean {
  checkDevice("ggml_backend_dev_offload_op", device);
  checkTensor("ggml_backend_dev_offload_op", op);
  return false;
}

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

/** Takes the names of `ggml_backend_dev_by_name`, and `"webgpu"`, for which it returns a promise. */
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

function isNamed(name: string, wanted: string): boolean {
  return String(name).toLowerCase() === wanted;
}
