// gguf.h: making and freeing a context, and what it says about its file.
import { checkGguf, GgufContext } from "./state.js";

export function gguf_init_empty(): GgufContext {
  return new GgufContext();
}

/** Leaves the tensors alone: they belong to their ggml context. */
export function gguf_free(ctx: GgufContext | null): void {
  if (ctx === null || ctx?.isFreed) return;
  checkGguf("gguf_free", ctx).isFreed = true;
  ctx.keys = [];
  ctx.tensors = [];
  ctx.tensorIds.clear();
}

export function gguf_get_version(ctx: GgufContext): number {
  return checkGguf("gguf_get_version", ctx).version;
}

/** Follows the key `general.alignment`, also when that is set or removed. */
export function gguf_get_alignment(ctx: GgufContext): number {
  return checkGguf("gguf_get_alignment", ctx).alignment;
}

/** Where the tensors' data starts in the file that was read, or 0 if none was. */
export function gguf_get_data_offset(ctx: GgufContext): number {
  return checkGguf("gguf_get_data_offset", ctx).dataOffset;
}
