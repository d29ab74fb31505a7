import { refuse } from "../base/errors.js";
import { asOp } from "../graph/node.js";
import { checkShape, checkWholeBlocks } from "../ops/checks.js";
import { handleCheck } from "./core/arguments.js";
import { giveMemory } from "./core/buffer.js";
import { bestDevice } from "./core/device.js";
import { checkTensor, GgmlTensor } from "./tensor.js";
import { dtypeOf } from "./types.js";

export interface GgmlInitParams {
  /** Accepted, and never runs out. */
  readonly mem_size?: number;
  /** Accepted, and not used. */
  readonly mem_buffer?: ArrayBufferView | null;
  /** Whether new tensors are left without memory, for a buffer or an allocator to provide. */
  readonly no_alloc?: boolean;
}

/** C's `struct ggml_context`: it lists its tensors, and owns the memory that it gave them. */
export class GgmlContext {
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  readonly params: GgmlInitParams;
  /** @internal */
  tensors: GgmlTensor[] = [];
  /** @internal What its graphs and plain buffers would take in C. */
  otherBytes = 0;
  /** @internal */
  noAlloc: boolean;
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(params: GgmlInitParams) {
    this.params = { ...params };
    this.noAlloc = Boolean(params.no_alloc);
  }

  /** @internal Takes in a tensor that is complete. */
  adopt(tensor: GgmlTensor): GgmlTensor {
    if (!this.noAlloc && tensor.view_src === null) giveMemory(tensor, bestDevice());
    this.tensors.push(tensor);
    return tensor;
  }
}

export const checkContext = handleCheck(GgmlContext, "context");

/** A record with dense strides, which belongs to no context yet. */
export function denseTensor(type: number, ne: readonly number[]): GgmlTensor {
  checkWholeBlocks(dtypeOf(type), checkShape(ne).toReversed());
  return new GgmlTensor(type, ne);
}

function newTensor(caller: string, ctx: GgmlContext, type: number, ne: readonly number[]): GgmlTensor {
  return asOp(caller, () => checkContext(caller, ctx).adopt(denseTensor(type, ne)));
}

export function ggml_new_tensor(ctx: GgmlContext, type: number, n_dims: number, ne: ArrayLike<number>): GgmlTensor {
  if (![1, 2, 3, 4].includes(n_dims) || !(ne?.length >= n_dims)) {
    refuse("SHAPE", `ggml_new_tensor: n_dims must be from 1 to 4, with that many sizes in ne, but it is ${n_dims}`);
  }
  return newTensor("ggml_new_tensor", ctx, type, Array.from(ne).slice(0, n_dims));
}

export function ggml_new_tensor_1d(ctx: GgmlContext, type: number, ne0: number): GgmlTensor {
  return newTensor("ggml_new_tensor_1d", ctx, type, [ne0]);
}

export function ggml_new_tensor_2d(ctx: GgmlContext, type: number, ne0: number, ne1: number): GgmlTensor {
  return newTensor("ggml_new_tensor_2d", ctx, type, [ne0, ne1]);
}

export function ggml_new_tensor_3d(ctx: GgmlContext, type: number, ne0: number, ne1: number, ne2: number): GgmlTensor {
  return newTensor("ggml_new_tensor_3d", ctx, type, [ne0, ne1, ne2]);
}

export function ggml_new_tensor_4d(
  ctx: GgmlContext,
  type: number,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
): GgmlTensor {
  return newTensor("ggml_new_tensor_4d", ctx, type, [ne0, ne1, ne2, ne3]);
}

export function ggml_dup_tensor(ctx: GgmlContext, src: GgmlTensor): GgmlTensor {
  return newTensor("ggml_dup_tensor", ctx, checkTensor("ggml_dup_tensor", src).type, src.ne);
}
