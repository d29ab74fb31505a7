import { elementCount } from "../dtypes/layout.js";
import {
  GGML_TENSOR_FLAG_INPUT,
  GGML_TENSOR_FLAG_LOSS,
  GGML_TENSOR_FLAG_OUTPUT,
  GGML_TENSOR_FLAG_PARAM,
} from "./constants.js";
import { checkTensor, type GgmlTensor } from "./tensor.js";

export function ggml_nelements(tensor: GgmlTensor): number {
  return elementCount(checkTensor("ggml_nelements", tensor).ne);
}

export function ggml_nbytes(tensor: GgmlTensor): number {
  return checkTensor("ggml_nbytes", tensor).byteLength;
}

export function ggml_set_input(tensor: GgmlTensor): void {
  checkTensor("ggml_set_input", tensor).flags |= GGML_TENSOR_FLAG_INPUT;
}

export function ggml_set_output(tensor: GgmlTensor): void {
  for (const each of [checkTensor("ggml_set_output", tensor), tensor.root]) each.flags |= GGML_TENSOR_FLAG_OUTPUT;
}

export function ggml_set_param(tensor: GgmlTensor): void {
  checkTensor("ggml_set_param", tensor).flags |= GGML_TENSOR_FLAG_PARAM;
}

export function ggml_set_loss(tensor: GgmlTensor): void {
  checkTensor("ggml_set_loss", tensor).flags |= GGML_TENSOR_FLAG_LOSS;
}
