// ggml.h: a tensor's name, flags and data, and queries about its shape and strides.
import { GgmlError } from "../../base/errors.js";
import { roundUp } from "../../base/math.js";
import { elementCount, isFloat, LAYOUTS } from "../../dtypes/layout.js";
import { sameShape } from "../../graph/layout.js";
import {
  GGML_MEM_ALIGN,
  GGML_OP_NONE,
  GGML_TENSOR_FLAG_INPUT,
  GGML_TENSOR_FLAG_LOSS,
  GGML_TENSOR_FLAG_OUTPUT,
  GGML_TENSOR_FLAG_PARAM,
  GGML_TYPE_F32,
} from "../constants.js";
import { floatsAt, type Ref } from "../core/arguments.js";
import { GgmlContext } from "../core/builder.js";
import { sprintf } from "../core/log.js";
import { checkTensor, fillElements, type GgmlTensor } from "../core/tensor.js";

export function ggml_get_name(tensor: GgmlTensor): string {
  return checkTensor("ggml_get_name", tensor).name;
}

export function ggml_set_name(tensor: GgmlTensor, name: string): GgmlTensor {
  checkTensor("ggml_set_name", tensor).name = String(name);
  return tensor;
}

/** Takes `printf`'s `%d`, `%i`, `%u`, `%x`, `%f`, `%g`, `%c` and `%s`, with widths and precisions. */
export function ggml_format_name(tensor: GgmlTensor, fmt: string, ...values: unknown[]): GgmlTensor {
  return ggml_set_name(checkTensor("ggml_format_name", tensor), sprintf(fmt, values));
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

type Query<Answer> = (tensor: GgmlTensor) => Answer;
type Comparison = (t0: GgmlTensor, t1: GgmlTensor) => boolean;

function query<Answer>(caller: string, answer: Query<Answer>): Query<Answer> {
  return (tensor) => answer(checkTensor(caller, tensor));
}

function comparison(caller: string, answer: Comparison): Comparison {
  return (t0, t1) => answer(checkTensor(caller, t0), checkTensor(caller, t1));
}

function rankOf({ ne }: GgmlTensor): number {
  return ne.findLastIndex((extent) => extent !== 1) + 1;
}

/** A contiguity predicate: rows and the axes in `[first, end)` must be dense. Other axes may have any stride. */
function contiguity(caller: string, first: number, end: number): Query<boolean> {
  return query(caller, ({ dtype, ne, nb }) => {
    const { blockLength, blockBytes } = LAYOUTS[dtype];
    const innerBytes = first === 1 ? (ne[0] / blockLength) * blockBytes : ne[first - 1] * nb[first - 1];
    const isDense = (extent: number, i: number): boolean =>
      extent === 1 || nb[first + i] === innerBytes * elementCount(ne.slice(first, first + i));
    return (ne[0] === blockLength || nb[0] === blockBytes) && ne.slice(first, end).every(isDense);
  });
}

export const ggml_nelements = query("ggml_nelements", ({ ne }) => elementCount(ne));
export const ggml_nrows = query("ggml_nrows", ({ ne }) => ne[1] * ne[2] * ne[3]);
export const ggml_nbytes = query("ggml_nbytes", ({ byteLength }) => byteLength);
export const ggml_nbytes_pad = query("ggml_nbytes_pad", ({ byteLength }) => roundUp(byteLength, GGML_MEM_ALIGN));
export const ggml_element_size = query("ggml_element_size", ({ dtype }) => LAYOUTS[dtype].blockBytes);
export const ggml_n_dims = query("ggml_n_dims", ({ ne }) => ne.findLastIndex((extent) => extent > 1) + 1 || 1);

export const ggml_is_empty = query("ggml_is_empty", ({ ne }) => ne.includes(0));
export const ggml_is_view = query("ggml_is_view", ({ view_src }) => view_src !== null);
export const ggml_is_scalar = query("ggml_is_scalar", (tensor) => rankOf(tensor) === 0);
export const ggml_is_vector = query("ggml_is_vector", (tensor) => rankOf(tensor) <= 1);
export const ggml_is_matrix = query("ggml_is_matrix", (tensor) => rankOf(tensor) <= 2);
export const ggml_is_3d = query("ggml_is_3d", (tensor) => rankOf(tensor) <= 3);
export const ggml_is_transposed = query("ggml_is_transposed", ({ nb }) => nb[0] > nb[1]);
export const ggml_is_permuted = query("ggml_is_permuted", ({ nb }) => nb.some((bytes, axis) => bytes > nb[axis + 1]));

export const ggml_is_contiguous = contiguity("ggml_is_contiguous", 1, 4);
export const ggml_is_contiguous_0 = contiguity("ggml_is_contiguous_0", 1, 4);
export const ggml_is_contiguous_1 = contiguity("ggml_is_contiguous_1", 2, 4);
export const ggml_is_contiguous_2 = contiguity("ggml_is_contiguous_2", 3, 4);
export const ggml_is_contiguous_to_1 = contiguity("ggml_is_contiguous_to_1", 1, 1);
export const ggml_is_contiguous_to_2 = contiguity("ggml_is_contiguous_to_2", 1, 2);
export const ggml_is_contiguous_to_3 = contiguity("ggml_is_contiguous_to_3", 1, 3);
export const ggml_is_contiguous_rows = contiguity("ggml_is_contiguous_rows", 1, 1);

export const ggml_is_contiguously_allocated = query("ggml_is_contiguously_allocated", ({ byteLength, dtype, ne }) => {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  return byteLength === (elementCount(ne) / blockLength) * blockBytes;
});

/** Whether axis 2 is the innermost in memory, followed by axes 0 and 1. */
export const ggml_is_contiguous_channels = query(
  "ggml_is_contiguous_channels",
  ({ dtype, nb }) => nb[2] === LAYOUTS[dtype].blockBytes && nb[2] < nb[0] && nb[0] < nb[1],
);

export const ggml_are_same_shape = comparison("ggml_are_same_shape", (t0, t1) => sameShape(t0.ne, t1.ne));
export const ggml_are_same_stride = comparison("ggml_are_same_stride", (t0, t1) => sameShape(t0.nb, t1.nb));

/** Whether `t1` is `t0` tiled a whole number of times. */
export const ggml_can_repeat = comparison("ggml_can_repeat", (t0, t1) =>
  t0.ne.includes(0) ? t1.ne.includes(0) : t0.ne.every((extent, axis) => t1.ne[axis] % extent === 0),
);

export function ggml_unravel_index(
  tensor: GgmlTensor,
  i: number,
  i0: Ref<number> | null,
  i1: Ref<number> | null,
  i2: Ref<number> | null,
  i3: Ref<number> | null,
): void {
  const { ne } = checkTensor("ggml_unravel_index", tensor);
  for (const [axis, out] of [i0, i1, i2, i3].entries()) {
    const steps = Math.floor(i / elementCount(ne.slice(0, axis)));
    if (out) out.value = axis === 3 ? steps : steps % ne[axis];
  }
}
