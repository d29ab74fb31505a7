// ggml.h: questions about a tensor's shape and strides.
import { roundUp } from "../../base/math.js";
import { elementCount, LAYOUTS } from "../../dtypes/layout.js";
import { sameShape } from "../../graph/layout.js";
import { GGML_MEM_ALIGN } from "../constants.js";
import type { Ref } from "../core/arguments.js";
import { checkTensor, type GgmlTensor } from "../tensor.js";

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

/** Whether rows are dense, and each axis from `first` up to `end` follows the one before it without a gap. */
function contiguity(caller: string, first: number, end: number): Query<boolean> {
  return query(caller, ({ dtype, ne, nb }) => {
    const { blockLength, blockBytes } = LAYOUTS[dtype];
    let span = (ne[0] / blockLength) * blockBytes;
    for (let axis = 1; axis < end; axis++) {
      if (axis >= first && ne[axis] !== 1 && nb[axis] !== span) return false;
      span = ne[axis] * (axis < first ? nb[axis] : span);
    }
    return ne[0] === blockLength || nb[0] === blockBytes;
  });
}

export const ggml_nelements = query("ggml_nelements", ({ ne }) => elementCount(ne));
export const ggml_nrows = query("ggml_nrows", ({ ne }) => ne[1] * ne[2] * ne[3]);
export const ggml_nbytes = query("ggml_nbytes", ({ byteLength }) => byteLength);
export const ggml_nbytes_pad = query("ggml_nbytes_pad", ({ byteLength }) => roundUp(byteLength, GGML_MEM_ALIGN));
export const ggml_element_size = query("ggml_element_size", ({ dtype }) => LAYOUTS[dtype].blockBytes);
export const ggml_n_dims = query(
  "ggml_n_dims",
  ({ ne }) =>
    1 +
    Math.max(
      0,
      ne.findLastIndex((extent) => extent > 1),
    ),
);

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
