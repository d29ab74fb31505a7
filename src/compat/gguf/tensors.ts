// gguf.h: the tensors of a file.
import { GgmlError } from "../../base/errors.js";
import { hasWholeBlocks, LAYOUTS } from "../../dtypes/layout.js";
import { quote } from "../../formats/messages.js";
import { storedBytes } from "../../formats/tensors/lazy-tensor.js";
import { bytesAt, dtypeOf, itemAt, typeOf } from "../core/arguments.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { ggml_n_dims } from "../ggml/tensor.js";
import { checkGguf, checkString, type GgufContext, type TensorEntry } from "./context.js";

export function gguf_get_n_tensors(ctx: GgufContext): number {
  return checkGguf("gguf_get_n_tensors", ctx).tensors.length;
}

/** The tensor's id, or -1 if it is absent. */
export function gguf_find_tensor(ctx: GgufContext, name: string): number {
  return checkGguf("gguf_find_tensor", ctx).tensorIds.get(checkString("gguf_find_tensor", "the name", name)) ?? -1;
}

/** In bytes from the start of the file's data, which `gguf_get_data_offset` gives. */
export function gguf_get_tensor_offset(ctx: GgufContext, tensor_id: number): number {
  return entryAt("gguf_get_tensor_offset", ctx, tensor_id).offset;
}

export function gguf_get_tensor_name(ctx: GgufContext, tensor_id: number): string {
  return entryAt("gguf_get_tensor_name", ctx, tensor_id).info.name;
}

/** Four entries, innermost first. */
export function gguf_get_tensor_ne(ctx: GgufContext, tensor_id: number): number[] {
  const { shape } = entryAt("gguf_get_tensor_ne", ctx, tensor_id).info;
  return [-1, -2, -3, -4].map((axis) => shape.at(axis) ?? 1);
}

export function gguf_get_tensor_type(ctx: GgufContext, tensor_id: number): number {
  return typeOf(entryAt("gguf_get_tensor_type", ctx, tensor_id).info.dtype);
}

export function gguf_get_tensor_size(ctx: GgufContext, tensor_id: number): number {
  return storedBytes(entryAt("gguf_get_tensor_size", ctx, tensor_id).info);
}

/** Takes the tensor's name, type and shape now, and its data when the file is written. */
export function gguf_add_tensor(ctx: GgufContext, tensor: GgmlTensor): void {
  const caller = "gguf_add_tensor";
  const { name, dtype, shape } = checkTensor(caller, tensor);
  if (checkGguf(caller, ctx).tensorIds.has(name)) {
    const fix = "give each tensor its own with ggml_set_name";
    throw new GgmlError("ARGUMENT", `${caller}: duplicate tensor name ${quote(name)}; ${fix}`);
  }
  ctx.addTensor({ info: { name, dtype, shape: shape.slice(-ggml_n_dims(tensor)) }, offset: 0, data: tensor });
  ctx.assignOffsets(ctx.tensors.length - 1);
}

/** Changes the description and moves the later tensors, but converts nothing: call `gguf_set_tensor_data` too. */
export function gguf_set_tensor_type(ctx: GgufContext, name: string, type: number): void {
  const caller = "gguf_set_tensor_type";
  const id = tensorIdOf(caller, ctx, name);
  const entry = ctx.tensors[id];
  const dtype = dtypeOf(type);
  const { shape } = entry.info;
  if (!hasWholeBlocks(dtype, shape)) {
    const rule = `a row of ${dtype} is whole blocks of ${LAYOUTS[dtype].blockLength}`;
    throw new GgmlError("SHAPE", `${caller}: ${rule}, but ${quote(name)} has ne[${shape.toReversed()}]`);
  }
  entry.info = { name, dtype, shape };
  ctx.assignOffsets(id + 1);
}

/** The array is not copied, so it must hold the tensor's bytes when the file is written. */
export function gguf_set_tensor_data(ctx: GgufContext, name: string, data: ArrayBufferView): void {
  const id = tensorIdOf("gguf_set_tensor_data", ctx, name);
  ctx.tensors[id].data = bytesAt("gguf_set_tensor_data", data, data?.byteLength);
}

function tensorIdOf(caller: string, ctx: GgufContext, name: string): number {
  const id = checkGguf(caller, ctx).tensorIds.get(checkString(caller, "the name", name));
  if (id !== undefined) return id;
  throw new GgmlError("NOT_FOUND", `${caller}: there is no tensor ${quote(name)}; add it with gguf_add_tensor`);
}

function entryAt(caller: string, ctx: GgufContext, id: number): TensorEntry {
  return itemAt(caller, checkGguf(caller, ctx).tensors, id);
}
