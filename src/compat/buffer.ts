import type { Backend } from "../backends/backend.js";
import { Storage } from "../backends/storage.js";
import type { GgmlBufferType } from "./backend.js";
import { GGML_BACKEND_BUFFER_USAGE_ANY } from "./constants.js";
import type { GgmlTensor } from "./tensor.js";

/** Gives a tensor zeroed memory of its own. A leaf gets room to be packed, should it turn out to be a weight. */
export function allocateTensor(tensor: GgmlTensor, backend: Backend): void {
  const { shape } = tensor;
  const first = shape.findIndex((extent) => extent !== 1);
  tensor.storage = new Storage(backend, tensor.dtype, shape.slice(first), tensor.operation === undefined);
  tensor.storage.block.clear();
  tensor.isFreed = false;
}

export function releaseTensor(tensor: GgmlTensor): void {
  tensor.storage?.block.free();
  Object.assign(tensor, { storage: undefined, owner: null, isSet: false, isFreed: true });
}

/** C's `ggml_backend_buffer_t`. Each tensor in it has memory of its own, which the buffer frees. */
export class GgmlBuffer {
  /** @internal */
  readonly type: GgmlBufferType;
  /** @internal */
  readonly tensors = new Set<GgmlTensor>();
  /** @internal In bytes. */
  size: number;
  /** @internal */
  usage: number = GGML_BACKEND_BUFFER_USAGE_ANY;

  /** @internal */
  constructor(type: GgmlBufferType, size: number) {
    this.type = type;
    this.size = size;
  }

  /** @internal */
  add(tensor: GgmlTensor): void {
    allocateTensor(tensor, this.type.core);
    tensor.owner = this;
    this.tensors.add(tensor);
  }

  /** @internal */
  release(): void {
    for (const tensor of this.tensors) releaseTensor(tensor);
    this.tensors.clear();
  }
}
