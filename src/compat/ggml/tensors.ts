// ggml.h: a tensor's name, flags and memory.
import { GgmlError } from "../../base/errors.js";
import { elementCount, isFloat } from "../../dtypes/layout.js";
import {
  GGML_OP_NONE,
  GGML_TENSOR_FLAG_INPUT,
  GGML_TENSOR_FLAG_LOSS,
  GGML_TENSOR_FLAG_OUTPUT,
  GGML_TENSOR_FLAG_PARAM,
  GGML_TYPE_F32,
} from "../constants.js";
import { GgmlContext } from "../context.js";
import { floatsAt } from "../core/arguments.js";
import { fillElements } from "../core/fill.js";
import { format } from "../core/format.js";
import { checkTensor, type GgmlTensor } from "../tensor.js";

export function ggml_get_name(tensor: GgmlTensor): string {
  return checkTensor("ggml_get_name", tensor).name;
}

export function ggml_set_name(tensor: GgmlTensor, name: string): GgmlTensor {
  checkTensor("ggml_set_name", tensor).name = String(name);
  return tensor;
}

/** Takes `printf`'s `%d`, `%i`, `%u`, `%x`, `%f`, `%g`, `%c` and `%s`, with widths and precisions. */
export function ggml_format_name(tensor: GgmlTensor, fmt: string, ...values: unknown[]): GgmlTensor {
  return ggml_set_name(checkTensor("ggml_format_name", tensor), format(fmt, values));
}

export function ggml_set_input(tensor: GgmlTensor): void {
  checkTensor("ggml_set_input", tensor).flags |= GGML_TENSOR_FLAG_INPUT;
}

export function ggml_set_output(tensor: GgmlTensor): void {
  for (const each of [checkTensor("ggml_set_output", tensor), tensor.root]) each.flags |= GGML_TENSOR_FLAG_OUTPUT;
}

export function ggml_set_param(tensor: GgmlTensor): void {
  if (tensor instanceof GgmlContext) {
    throw new GgmlError("USAGE", "ggml_set_param(ctx, tensor) is ggml's older form; call ggml_set_param(tensor)");
  }
  if (checkTensor("ggml_set_param", tensor).op !== GGML_OP_NONE) {
    throw new GgmlError("ARGUMENT", `ggml_set_param: ${tensor} is an op's result, and only a leaf can be a parameter`);
  }
  tensor.flags |= GGML_TENSOR_FLAG_PARAM;
}

export function ggml_set_loss(tensor: GgmlTensor): void {
  if (!isFloat(checkTensor("ggml_set_loss", tensor).dtype) || elementCount(tensor.ne) !== 1) {
    throw new GgmlError("SHAPE", `ggml_set_loss: a loss is one float, but this is ${tensor}; reduce it with ggml_sum`);
  }
  tensor.flags |= GGML_TENSOR_FLAG_LOSS;
}

/** The same as `tensor.data`. */
export function ggml_get_data(tensor: GgmlTensor): Uint8Array | null {
  return checkTensor("ggml_get_data", tensor).data;
}

/** The tensor's memory, with any gaps, valid until it is freed. A weight is never packed from then on. */
export function ggml_get_data_f32(tensor: GgmlTensor): Float32Array {
  const caller = "ggml_get_data_f32";
  if (checkTensor(caller, tensor).type !== GGML_TYPE_F32) {
    throw new GgmlError("DTYPE", `${caller}: ${tensor} is not f32; use ggml_get_f32_1d, or ggml_cast it`);
  }
  const storage = tensor.readable(caller);
  storage.staysPlain = true;
  return floatsAt(caller, storage.bytes(tensor.view_offs, tensor.byteLength), tensor.byteLength / 4);
}

export function ggml_set_zero(tensor: GgmlTensor): GgmlTensor {
  return fillElements("ggml_set_zero", checkTensor("ggml_set_zero", tensor));
}
