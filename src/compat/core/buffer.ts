import { Storage } from "../../backends/storage.js";
import { roundUp } from "../../base/math.js";
import { GGML_BACKEND_BUFFER_USAGE_ANY, GGML_BACKEND_BUFFER_USAGE_COMPUTE } from "../constants.js";
import type { Freer, GgmlTensor } from "../tensor.js";
import { handleCheck } from "./arguments.js";
import type { GgmlBufferType, GgmlDevice } from "./device.js";

/** C's, so that a size which a C program has worked out is enough here. The real memory is aligned more strictly. */
export const ALIGNMENT = 32;
/** A tensor can be longer than the longest typed array. */
const PIECE = 2 ** 30;

export function paddedSize(tensor: GgmlTensor): number {
  return roundUp(tensor.byteLength, ALIGNMENT);
}

/** Gives a tensor zeroed memory of its own. One that may turn out to be a weight gets room to be packed. */
export function giveMemory(tensor: GgmlTensor, device: GgmlDevice, mayBeWeight = false): void {
  const { shape } = tensor;
  const storage = new Storage(
    device.core,
    tensor.dtype,
    shape.slice(shape.findIndex((extent) => extent !== 1)),
    mayBeWeight,
  );
  storage.block.clear();
  tensor.storage = storage;
  tensor.isSet = false;
  tensor.freedBy = undefined;
}

export function takeMemory(tensor: GgmlTensor): void {
  tensor.storage?.free();
  tensor.storage = undefined;
  tensor.elements = undefined;
}

export function releaseTensor(tensor: GgmlTensor, by: Freer | undefined): void {
  takeMemory(tensor);
  tensor.owner = null;
  tensor.freedBy = by;
}

/** Passes a range of a tensor's bytes to `write`, piece by piece, each with its distance from the range's start. */
export function writeBytes(
  caller: string,
  tensor: GgmlTensor,
  { offset = 0, size = tensor.byteLength },
  write: (piece: Uint8Array, at: number) => void,
): void {
  const storage = tensor.allocated(caller);
  for (let at = 0; at < size; at += PIECE) {
    write(storage.bytes(tensor.view_offs + offset + at, Math.min(PIECE, size - at)), at);
  }
  tensor.source.isSet = true;
}

export function copyBytes(caller: string, from: GgmlTensor, to: GgmlTensor): void {
  const storage = from.readable(caller);
  writeBytes(caller, to, {}, (piece, at) => storage.read(piece, from.view_offs + at));
}

/** C's `ggml_backend_buffer_t`. Each tensor in it has memory of its own, which the buffer frees. */
export class GgmlBuffer {
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  readonly type: GgmlBufferType;
  /** @internal */
  readonly tensors = new Set<GgmlTensor>();
  /** @internal In bytes. */
  size: number;
  /** @internal */
  usage: number;
  /** @internal The caller's memory that it was made from, if any. */
  host: Uint8Array | undefined;
  /** @internal The byte that it was last cleared to. */
  filling = 0;
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(type: GgmlBufferType, size: number, usage: number = GGML_BACKEND_BUFFER_USAGE_ANY) {
    this.type = type;
    this.size = size;
    this.usage = usage;
  }

  /** @internal Takes in a tensor without giving it memory. */
  claim(tensor: GgmlTensor): void {
    tensor.owner?.tensors.delete(tensor);
    tensor.owner = this;
    tensor.freedBy = undefined;
    this.tensors.add(tensor);
  }

  /** @internal */
  add(tensor: GgmlTensor): void {
    const mayBeWeight = tensor.operation === undefined && this.usage !== GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    giveMemory(tensor, this.type.device, mayBeWeight);
    this.claim(tensor);
    if (this.filling !== 0) this.fill(tensor);
  }

  /** @internal */
  fill(tensor: GgmlTensor): void {
    writeBytes("ggml_backend_buffer_clear", tensor, {}, (piece) => piece.fill(this.filling));
  }

  /** @internal */
  free(by: Freer | undefined): void {
    for (const tensor of this.tensors) releaseTensor(tensor, by);
    this.tensors.clear();
    this.host = undefined;
    this.isFreed = true;
  }
}

export const checkBuffer = handleCheck(GgmlBuffer, "buffer");

/** A buffer that holds just these tensors. If one of them does not fit, none keeps any memory. */
export function bufferFor(type: GgmlBufferType, tensors: readonly GgmlTensor[]): GgmlBuffer {
  const buffer = new GgmlBuffer(type, totalSize(tensors));
  try {
    for (const tensor of tensors) buffer.add(tensor);
  } catch (error) {
    buffer.free(undefined);
    throw error;
  }
  return buffer;
}

export function totalSize(tensors: readonly GgmlTensor[]): number {
  return tensors.reduce((size, tensor) => size + paddedSize(tensor), 0);
}
