import { describeValue } from "../api/tree.js";
import { GgmlError } from "../base/errors.js";
import { asOp, refuse } from "../graph/origin.js";
import { checkShape, checkWholeBlocks } from "../ops/checks.js";
import { defaultBackend } from "./backend.js";
import { allocateTensor, releaseTensor } from "./buffer.js";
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
  /** @internal */
  readonly params: GgmlInitParams;
  /** @internal */
  tensors: GgmlTensor[] = [];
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
    if (!this.noAlloc && tensor.view_src === null) allocateTensor(tensor, defaultBackend().core);
    this.tensors.push(tensor);
    return tensor;
  }
}

export function checkContext(caller: string, ctx: unknown): GgmlContext {
  if (!(ctx instanceof GgmlContext)) {
    throw new GgmlError("ARGUMENT", `${caller}: expected a context from ggml_init, but got ${describeValue(ctx)}`);
  }
  if (ctx.isFreed) throw new GgmlError("DISPOSED", `${caller}: the context has been freed`);
  return ctx;
}

export function ggml_init(params: GgmlInitParams = {}): GgmlContext {
  return new GgmlContext(params);
}

/** Forgets the context's tensors. Those whose memory is in a buffer keep it until the buffer is freed. */
export function ggml_reset(ctx: GgmlContext | null): void {
  if (ctx === null) return;
  for (const tensor of checkContext("ggml_reset", ctx).tensors) if (tensor.owner === null) releaseTensor(tensor);
  ctx.tensors = [];
}

export function ggml_free(ctx: GgmlContext | null): void {
  if (ctx === null || ctx?.isFreed) return;
  ggml_reset(ctx);
  ctx.isFreed = true;
}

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
