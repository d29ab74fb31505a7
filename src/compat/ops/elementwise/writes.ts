// Making values, and writing them over all or part of a tensor.
import { refuse } from "../../../base/errors.js";
import { LAYOUTS } from "../../../dtypes/layout.js";
import { denseStrides, type Layout, mayOverlap } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { add } from "../../../ops/arithmetic.js";
import { cast, plainDType } from "../../../ops/cast.js";
import { table } from "../../../ops/leaves.js";
import { full } from "../../../ops/views.js";
import { readWindow, scatterWindow, writeWindow } from "../../../ops/windows.js";
import { record } from "../../builder.js";
import { GGML_OP_ACC, GGML_OP_ARANGE, GGML_OP_FILL, GGML_OP_SET } from "../../constants.js";
import type { GgmlContext } from "../../context.js";
import type { GgmlTensor } from "../../tensor.js";
import { float, inOwnType, twins, type Unnamed, widened } from "./conventions.js";

/** In bytes. The strides are those of ne[1] onwards; where they end, the destination's own follow. */
interface Place {
  readonly nb: readonly number[];
  readonly offset: number;
}

function windowFor(base: Node, { shape }: Node, { nb, offset }: Place): Layout {
  const { blockLength, blockBytes } = LAYOUTS[base.dtype];
  const elements = (bytes: number): number =>
    bytes >= 0 && bytes % blockBytes === 0
      ? (bytes / blockBytes) * blockLength
      : refuse(
          "SHAPE",
          `strides and offsets count bytes, in multiples of ${blockBytes} for ${base.dtype}, but one is ${bytes}`,
        );
  const strides = denseStrides(base.shape).map((own, axis) =>
    2 - axis in nb && shape[axis] > 1 ? elements(nb[2 - axis]) : own,
  );
  return { shape, strides, offset: elements(offset) };
}

function set(a: GgmlTensor, b: GgmlTensor, params: Place): Unnamed<Place> {
  return {
    op: GGML_OP_SET,
    src: [a, b],
    params,
    lower: ([base, values], place) => writeWindow(base, values, windowFor(base, values, place)),
  };
}

export const [ggml_set, ggml_set_inplace] = twins(
  "ggml_set",
  (a, b: GgmlTensor, nb1: number, nb2: number, nb3: number, offset: number) =>
    set(a, b, { nb: [nb1, nb2, nb3], offset }),
);
export const [ggml_set_1d, ggml_set_1d_inplace] = twins("ggml_set_1d", (a, b: GgmlTensor, offset: number) =>
  set(a, b, { nb: [], offset }),
);
export const [ggml_set_2d, ggml_set_2d_inplace] = twins(
  "ggml_set_2d",
  (a, b: GgmlTensor, nb1: number, offset: number) => set(a, b, { nb: [nb1], offset }),
);

function accumulate([base, values]: Node[], place: Place): Node {
  const window = windowFor(base, values, place);
  if (mayOverlap(window))
    return inOwnType(base, (wide) => add(wide, scatterWindow(widened(values), base.shape, window)));
  return writeWindow(base, add(readWindow(base, window), values), window);
}

export const [ggml_acc, ggml_acc_inplace] = twins(
  "ggml_acc",
  (a, b: GgmlTensor, nb1: number, nb2: number, nb3: number, offset: number): Unnamed<Place> => ({
    op: GGML_OP_ACC,
    src: [a, b],
    params: { nb: [nb1, nb2, nb3], offset },
    lower: accumulate,
  }),
);

export const [ggml_fill, ggml_fill_inplace] = twins(
  "ggml_fill",
  (a, c: number): Unnamed<number> => ({
    op: GGML_OP_FILL,
    src: [a],
    params: c,
    lower: ([x], value) => cast(full(x.shape, float("the value", value), plainDType(x)), x.dtype),
  }),
);

export function ggml_arange(ctx: GgmlContext, start: number, stop: number, step: number): GgmlTensor {
  return record(ctx, {
    name: "ggml_arange",
    op: GGML_OP_ARANGE,
    src: [],
    params: [start, stop, step],
    lower(_, params) {
      const [first, end, stride] = params.map((value) => float("each argument", value));
      // Counted in f32 as C does: in f64, a step such as 0.7 could give one element more.
      const count = Math.ceil(Math.fround(Math.fround(end - first) / stride));
      if (!(count >= 0 && count < 2 ** 31))
        refuse("ARGUMENT", `cannot count from ${first} to ${end} in steps of ${stride}`);
      return table(`arange ${first} ${stride}`, "f32", [count], (i) => first + i * stride);
    },
  });
}
