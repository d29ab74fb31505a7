// ggml.h: contexts and new tensors. A context never runs out of memory, but counts its use much as C does, for programs
// that report it.
import { checkInteger, checkOptions } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import { roundUp } from "../../base/math.js";
import { asOp } from "../../graph/node.js";
import { GGML_MEM_ALIGN } from "../constants.js";
import { checkContext, denseTensor, GgmlContext, type GgmlInitParams } from "../core/builder.js";
import { logLines } from "../core/log.js";
import { checkTensor, type GgmlTensor, releaseTensor } from "../core/tensor.js";

const TENSOR_OVERHEAD = 368;

export function ggml_init(params: GgmlInitParams = {}): GgmlContext {
  return new GgmlContext(checkOptions(params, ["mem_size", "mem_buffer", "no_alloc"], "ggml_init"));
}

/** Frees the tensors that the context allocated, and forgets all of its tensors. Those in a buffer stay valid. */
export function ggml_reset(ctx: GgmlContext | null): void {
  if (ctx === null) return;
  for (const tensor of checkContext("ggml_reset", ctx).tensors) if (ownsMemory(tensor)) releaseTensor(tensor, "owner");
  ctx.tensors = [];
  ctx.otherBytes = 0;
}

export function ggml_free(ctx: GgmlContext | null): void {
  if (ctx === null || ctx?.isFreed) return;
  ggml_reset(checkContext("ggml_free", ctx));
  ctx.isFreed = true;
}

export function ggml_tensor_overhead(): number {
  return TENSOR_OVERHEAD;
}

export function ggml_used_mem(ctx: GgmlContext): number {
  const { tensors, otherBytes } = checkContext("ggml_used_mem", ctx);
  const dataBytes = (tensor: GgmlTensor): number =>
    ownsMemory(tensor) ? roundUp(tensor.byteLength, GGML_MEM_ALIGN) : 0;
  return tensors.reduce((bytes, tensor) => bytes + TENSOR_OVERHEAD + dataBytes(tensor), otherBytes);
}

export function ggml_get_no_alloc(ctx: GgmlContext): boolean {
  return checkContext("ggml_get_no_alloc", ctx).noAlloc;
}

export function ggml_set_no_alloc(ctx: GgmlContext, no_alloc: boolean): void {
  checkContext("ggml_set_no_alloc", ctx).noAlloc = Boolean(no_alloc);
}

/** The buffer passed to `ggml_init`, which is never used. */
export function ggml_get_mem_buffer(ctx: GgmlContext): ArrayBufferView | null {
  return checkContext("ggml_get_mem_buffer", ctx).params.mem_buffer ?? null;
}

export function ggml_get_mem_size(ctx: GgmlContext): number {
  return checkContext("ggml_get_mem_size", ctx).params.mem_size ?? 0;
}

export function ggml_get_max_tensor_size(ctx: GgmlContext): number {
  const { tensors } = checkContext("ggml_get_max_tensor_size", ctx);
  return tensors.reduce((largest, tensor) => Math.max(largest, tensor.byteLength), 0);
}

export function ggml_new_buffer(ctx: GgmlContext, nbytes: number): Uint8Array {
  checkContext("ggml_new_buffer", ctx).otherBytes += checkInteger(["ggml_new_buffer", "nbytes"], nbytes, 0);
  return new Uint8Array(nbytes);
}

export function ggml_get_first_tensor(ctx: GgmlContext): GgmlTensor | null {
  return checkContext("ggml_get_first_tensor", ctx).tensors[0] ?? null;
}

/** The index last returned, which makes a walk over a context's tensors linear instead of quadratic. */
let cursor = 0;

export function ggml_get_next_tensor(ctx: GgmlContext, tensor: GgmlTensor): GgmlTensor | null {
  const { tensors } = checkContext("ggml_get_next_tensor", ctx);
  cursor = 1 + (tensors[cursor] === checkTensor("ggml_get_next_tensor", tensor) ? cursor : tensors.indexOf(tensor));
  return (cursor > 0 && tensors[cursor]) || null;
}

export function ggml_get_tensor(ctx: GgmlContext, name: string): GgmlTensor | null {
  return checkContext("ggml_get_tensor", ctx).tensors.find((tensor) => tensor.name === name) ?? null;
}

export function ggml_print_objects(ctx: GgmlContext): void {
  const { tensors } = checkContext("ggml_print_objects", ctx);
  logLines([`${tensors.length} tensors:`, ...tensors.map((tensor) => ` - ${tensor}, ${tensor.byteLength} bytes`)]);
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

function newTensor(caller: string, ctx: GgmlContext, type: number, ne: readonly number[]): GgmlTensor {
  return asOp(caller, () => checkContext(caller, ctx).adopt(denseTensor(type, ne)));
}

function ownsMemory({ storage, owner }: GgmlTensor): boolean {
  return storage !== undefined && owner === null;
}
