// Op cases for reductions, sorting, views and indexing.
import { concat, stack } from "../../api/creation.js";
import { scan } from "../../api/scan.js";
import type { Tensor } from "../../api/tensor.js";
import { DTYPES, isQuantized } from "../../dtypes/layout.js";
import {
  type CaseInput,
  calling,
  callingEach,
  cases,
  f32,
  indicesBelow,
  inputVariants,
  type OpCase,
  timed,
} from "../case.js";

const BOX = f32(3, 5, 19);
const LARGE = f32(512, 4096);

/** Cases that call a method on each variant of the input, for each list of arguments. */
function method(names: string, input: CaseInput, ...argumentLists: unknown[][]): OpCase[] {
  const name = names.split(" ")[0] as keyof Tensor;
  return cases(
    names,
    argumentLists.flatMap((args) => callingEach(name, [input], ...args)),
  );
}

function reduction(names: string, ...argumentLists: unknown[][]): OpCase[] {
  const large = [0, -1].map((axis) => timed(calling(names.split(" ")[0] as keyof Tensor, [LARGE], axis)));
  return [...method(names, BOX, [-1], [0], ...argumentLists), ...cases(names, large)];
}

function building(
  names: string,
  inputs: readonly CaseInput[],
  settings: string,
  build: (...inputs: Tensor[]) => Tensor,
): OpCase[] {
  return cases(
    names,
    inputVariants(inputs[0]).map((variant) => ({ inputs: [variant, ...inputs.slice(1)], settings, build })),
  );
}

const ROWS = [f32(2, 7, 19), indicesBelow(7, 2, 4)];

export const LAYOUT_CASES: readonly OpCase[] = [
  ...["sum SUM_ROWS REPEAT_BACK", "mean", "max", "min", "var", "std", "logsumexp"].flatMap((names) =>
    reduction(names, [], [[0, 2]]),
  ),
  ...["argmax", "argmin", "argsort", "cumsum", "softmax SOFT_MAX", "logSoftmax"].flatMap((names) => reduction(names)),
  ...building("sort", [BOX], "-1", (x) => x.sort().values),
  ...building("topk", [BOX], "3", (x) => x.topk(3).values),
  ...method("prod", { ...BOX, range: [0.9, 1.1] }, [-1], [0], [[0, 2]]),
  ...method("norm", BOX, [], [2, -1]),
  ...method("norm", { ...BOX, range: [0.5, 2] }, [1, 0], [3, [0, 2]]),
  ...["any", "all"].flatMap((name) => method(name, { ...BOX, range: [-1, 2], dtype: "i32" }, [0], [1])),

  ...method("reshape", BOX, [[15, 19]], [[5, 57]]),
  ...method("flatten", BOX, [1]),
  ...method("squeeze", f32(3, 1, 19), [1]),
  ...method("unsqueeze", BOX, [1]),
  ...method("permute", BOX, [[2, 0, 1]]),
  ...method("transpose", f32(2, 21, 19), []),
  ...cases("transpose", [timed(calling("transpose", [LARGE]))]),
  ...method("expand", f32(3, 1, 19), [[2, 3, 4, 19]]),
  ...method("slice VIEW", BOX, [-1, 2, -3, 2]),
  ...method("select", BOX, [1, -2]),
  ...method("flip", BOX, [[0, 2]]),
  ...method("asStrided", BOX, [[6, 9], [3, 2], 5]),
  ...method("contiguous CONT DUP", BOX, []),
  ...building("split", [BOX], "7, -1", (x) => x.split(7, -1)[2]),
  ...building("unbind", [BOX], "1", (x) => x.unbind(1)[3]),
  ...building("narrow", [BOX, indicesBelow(3)], "1, 3", (x, start) => x.narrow(1, start, 3)),
  ...building("narrowScatter", [BOX, f32(3, 2, 19), indicesBelow(4)], "1", (x, values, start) =>
    x.narrowScatter(values, 1, start),
  ),
  ...building("concat", [BOX, f32(3, 2, 19)], "1", (a, b) => concat([a, b], 1)),
  ...building("stack", [BOX, BOX], "-1", (a, b) => stack([a, b], -1)),
  ...method("repeat", BOX, [[2, 1, 3]]),
  ...method("roll", BOX, [
    [1, -4],
    [0, 2],
  ]),
  ...method(
    "pad PAD_REFLECT_1D",
    BOX,
    ...["constant", "reflect", "replicate", "circular"].map((mode) => [[2, 3, 1, 0], { mode }]),
  ),
  ...method("tril TRI DIAG_MASK_ZERO DIAG_MASK_INF", BOX, [2]),
  ...method("triu TRI", BOX, [-1]),
  ...method("diag", f32(9), []),
  ...cases("sliceScatter SET", [calling("sliceScatter", [BOX, f32(3, 2, 19)], 1, 1, 5, 2)]),
  ...cases("asStridedScatter SET ACC", [calling("asStridedScatter", [BOX, f32(4, 9)], [4, 9], [40, 2], 3)]),

  ...building("getRows ADD_ID", ROWS, "", (table, indices) => table.getRows(indices)),
  ...cases(
    "getRows",
    DTYPES.filter(isQuantized).map((dtype) => calling("getRows", [{ shape: [7, 512], dtype }, indicesBelow(7, 5)])),
  ),
  ...cases("withRows SET_ROWS", [
    ...callingEach("withRows", [ROWS[0], ROWS[1], f32(2, 4, 19)]),
    ...(["q8_0", "q4_0"] as const).map((dtype) =>
      calling("withRows", [{ shape: [7, 64], dtype }, indicesBelow(7, 4), f32(4, 64)]),
    ),
  ]),
  ...cases("withRowsAdded GET_ROWS_BACK", [calling("withRowsAdded", [...ROWS, f32(2, 4, 19)])]),
  ...building("gather", [BOX, indicesBelow(5, 3, 2, 19)], "1", (x, indices) => x.gather(1, indices)),
  ...building("indexSelect", [BOX, indicesBelow(5, 7)], "1", (x, indices) => x.indexSelect(1, indices)),
  ...(["scatter", "scatterAdd"] as const).flatMap((name) =>
    building(name, [BOX, indicesBelow(5, 3, 2, 19), BOX], "1", (x, indices, values) => x[name](1, indices, values)),
  ),
  ...cases(
    "scan",
    [false, true].map((reverse) => ({
      inputs: [BOX, f32(5, 19)],
      settings: reverse ? "reverse" : "",
      build: (xs: Tensor, first: Tensor): Tensor =>
        scan((carry, x) => [carry.mul(x).add(x).to(first.dtype), carry.sub(x)], first, xs, { reverse })[1],
    })),
  ),
  ...cases("oneHot", [calling("oneHot", [indicesBelow(11, 2, 5)], 11)]),
];
