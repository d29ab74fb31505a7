// Binds the C functions of ggml that we call.
import { join } from "node:path";
import koffi from "koffi";
import { llamaLibraries } from "./builds.js";

export type Pointer = bigint;

export const folder = llamaLibraries();
const base = koffi.load(join(folder, "libggml-base.so"));
const cpuLibrary = koffi.load(join(folder, "libggml-cpu.so"));

koffi.struct("ggml_init_params", { mem_size: "size_t", mem_buffer: "void *", no_alloc: "bool" });
const listBufferTypes = koffi.proto("void *list_buffer_types(void *device)");

export const ggml = {
  version: base.func("const char *ggml_version()"),
  init: base.func("void *ggml_init(ggml_init_params)"),
  free: base.func("void ggml_free(void *)"),
  typeName: base.func("const char *ggml_type_name(int)"),
  newTensor: base.func("void *ggml_new_tensor(void *, int, int, const int64_t *)"),
  elementCount: base.func("int64_t ggml_nelements(void *)"),
  setOutput: base.func("void ggml_set_output(void *)"),
  newGraph: base.func("void *ggml_new_graph(void *)"),
  expandGraph: base.func("void ggml_build_forward_expand(void *, void *)"),
  initPoolParams: base.func("void ggml_threadpool_params_init(void *, int)"),
  deviceOf: base.func("void *ggml_backend_get_device(void *)"),
  registryOf: base.func("void *ggml_backend_dev_backend_reg(void *)"),
  findFunction: base.func("void *ggml_backend_reg_get_proc_address(void *, const char *)"),
  supportsOp: base.func("bool ggml_backend_dev_supports_op(void *, void *)"),
  plainBufferType: base.func("void *ggml_backend_cpu_buffer_type()"),
  bufferTypeName: base.func("const char *ggml_backend_buft_name(void *)"),
  allocate: base.func("void *ggml_backend_alloc_ctx_tensors_from_buft(void *, void *)"),
  newGraphAllocator: base.func("void *ggml_gallocr_new(void *)"),
  allocateGraph: base.func("bool ggml_gallocr_alloc_graph(void *, void *)"),
  freeGraphAllocator: base.func("void ggml_gallocr_free(void *)"),
  freeBuffer: base.func("void ggml_backend_buffer_free(void *)"),
  setTensor: base.func("void ggml_backend_tensor_set(void *, const void *, size_t, size_t)"),
  getTensor: base.func("void ggml_backend_tensor_get(void *, void *, size_t, size_t)"),
  newPlan: base.func("void *ggml_backend_graph_plan_create(void *, void *)"),
  computePlan: base.func("int ggml_backend_graph_plan_compute(void *, void *)"),
  freePlan: base.func("void ggml_backend_graph_plan_free(void *, void *)"),
  freeBackend: base.func("void ggml_backend_free(void *)"),
  quantizeChunk: base.func("size_t ggml_quantize_chunk(int, const void *, void *, int64_t, int64_t, int64_t, void *)"),
  setLogger: base.func("void ggml_log_set(void *, void *)"),
};

/** Each takes a context first. */
export const ops = {
  add: base.func("void *ggml_add(void *, void *, void *)"),
  mul: base.func("void *ggml_mul(void *, void *, void *)"),
  mulMat: base.func("void *ggml_mul_mat(void *, void *, void *)"),
  reshape2d: base.func("void *ggml_reshape_2d(void *, void *, int64_t, int64_t)"),
  permute: base.func("void *ggml_permute(void *, void *, int, int, int, int)"),
  contiguous: base.func("void *ggml_cont(void *, void *)"),
  im2col: base.func("void *ggml_im2col(void *, void *, void *, int, int, int, int, int, int, bool, int)"),
  directConv2d: base.func("void *ggml_conv_2d_direct(void *, void *, void *, int, int, int, int, int, int)"),
  norm: base.func("void *ggml_norm(void *, void *, float)"),
  rmsNorm: base.func("void *ggml_rms_norm(void *, void *, float)"),
  softmax: base.func("void *ggml_soft_max(void *, void *)"),
  maskedSoftmax: base.func("void *ggml_soft_max_ext(void *, void *, void *, float, float)"),
  gelu: base.func("void *ggml_gelu_erf(void *, void *)"),
  geluTanh: base.func("void *ggml_gelu(void *, void *)"),
  silu: base.func("void *ggml_silu(void *, void *)"),
  rope: base.func("void *ggml_rope(void *, void *, void *, int, int)"),
  flashAttention: base.func("void *ggml_flash_attn_ext(void *, void *, void *, void *, void *, float, float, float)"),
};

export const cpu = {
  newBackend: cpuLibrary.func("void *ggml_backend_cpu_init()"),
  setThreads: cpuLibrary.func("void ggml_backend_cpu_set_n_threads(void *, int)"),
  setPool: cpuLibrary.func("void ggml_backend_cpu_set_threadpool(void *, void *)"),
  newPool: cpuLibrary.func("void *ggml_threadpool_new(void *)"),
  pausePool: cpuLibrary.func("void ggml_threadpool_pause(void *)"),
  freePool: cpuLibrary.func("void ggml_threadpool_free(void *)"),
};

/** More than `struct ggml_threadpool_params` takes. */
const POOL_PARAMS_BYTES = 4096;

export function newPool(threads: number): Pointer {
  const params = new Uint8Array(POOL_PARAMS_BYTES);
  ggml.initPoolParams(params, threads);
  return cpu.newPool(params);
}

/** Where a device can keep weights: plain memory, then the types that repack them, AMX's included. */
export function bufferTypes(device: Pointer): Pointer[] {
  const find = ggml.findFunction(ggml.registryOf(device), "ggml_backend_dev_get_extra_bufts");
  const list = koffi.call(find, listBufferTypes, device);
  const types: Pointer[] = [ggml.plainBufferType()];
  for (let offset = 0; ; offset += koffi.sizeof("void *")) {
    const type = koffi.decode(list, offset, "void *");
    if (!type) return types;
    types.push(type);
  }
}

const TYPE_COUNT = 44;

export function typeNumber(dtype: string): number {
  for (let type = 0; type < TYPE_COUNT; type++) if (ggml.typeName(type)?.toLowerCase() === dtype) return type;
  throw new Error(`ggml has no type "${dtype}"`);
}

// Repacking logs a line for each tensor.
const WARNING = 3;
const logger = koffi.pointer(koffi.proto("void logger(int level, const char *text, void *data)"));
const logWarnings = (level: number, text: string): void => {
  if (level >= WARNING) process.stderr.write(text);
};
ggml.setLogger(koffi.register(logWarnings, logger), null);
