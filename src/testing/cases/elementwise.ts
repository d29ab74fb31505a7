// Op cases for elementwise ops and conversions.
import { where } from "../../api/creation.js";
import type { Tensor } from "../../api/tensor.js";
import { DTYPES, isQuantized } from "../../dtypes/layout.js";
import { isReal } from "../../ops/checks.js";
import { type CaseInput, calling, callingEach, cases, f32, inputVariants, type OpCase, timed } from "../case.js";

const SHAPE = [2, 3, 19];
const LARGE = [512, 4096];

const methodOf = (names: string): keyof Tensor => names.split(" ")[0] as keyof Tensor;

function unary(range: CaseInput["range"], ...ops: string[]): OpCase[] {
  return ops.flatMap((names) =>
    cases(names, [
      ...callingEach(methodOf(names), [{ shape: SHAPE, range }]),
      timed(calling(methodOf(names), [{ shape: LARGE, range }])),
    ]),
  );
}

function binary(like: Partial<CaseInput>, ...ops: string[]): OpCase[] {
  const input = (...shape: number[]): CaseInput => ({ ...like, shape });
  return ops.flatMap((names) => {
    const method = methodOf(names);
    const forms = like.dtype === undefined ? inputVariants(input(...SHAPE)) : [input(...SHAPE)];
    return cases(names, [
      ...forms.map((form) => calling(method, [form, form])),
      calling(method, [input(...SHAPE), input(19)]),
      calling(method, [input(2, 1, 19), input(3, 1)]),
      timed(calling(method, [input(...LARGE), input(4096)])),
    ]);
  });
}

const BOOL: CaseInput = { shape: SHAPE, dtype: "bool" };
const BLOCKS = [3, 512];

export const ELEMENTWISE_CASES: readonly OpCase[] = [
  ...unary([-4, 4], "neg", "abs", "sign SGN", "square SQR", "exp", "expm1", "sin", "cos", "tanh", "erf"),
  ...unary([-4, 4], "floor", "ceil", "trunc", "round", "isNaN", "isFinite"),
  ...unary(
    [-4, 4],
    "relu",
    "leakyRelu",
    "elu",
    "softplus",
    "hardsigmoid",
    "hardswish",
    "sigmoid",
    "silu",
    "gelu GELU_ERF",
  ),
  ...unary([0.5, 4], "reciprocal", "sqrt", "rsqrt", "log", "log1p", "log2", "log10"),
  ...cases("gelu", [calling("gelu", [{ shape: SHAPE, range: [-4, 4] }], { approximate: "tanh" })]),
  ...cases("clamp", callingEach("clamp", [f32(...SHAPE)], { min: -0.5, max: 0.25 })),
  ...binary({}, "add ADD1", "sub", "mul SCALE", "maximum", "minimum"),
  ...binary({ range: [0.5, 3] }, "div", "pow", "atan2", "floorDivide", "remainder"),
  ...binary({ dtype: "i32", range: [-3, 3] }, "eq COUNT_EQUAL", "ne", "lt", "le", "gt STEP", "ge"),
  ...binary({ dtype: "bool" }, "logicalAnd", "logicalOr", "logicalXor"),
  ...cases("logicalNot", [calling("logicalNot", [BOOL])]),
  ...cases(
    "where",
    inputVariants(f32(...SHAPE)).map((input) => calling(where, [BOOL, input, f32(3, 1)])),
  ),
  ...cases("to CPY", [
    ...DTYPES.filter(isQuantized).map((dtype) => calling("to", [{ shape: BLOCKS, dtype }], "f32")),
    ...DTYPES.filter((dtype) => dtype !== "f32").map((dtype) => ({
      ...calling("to", [{ shape: BLOCKS, range: [-9, 9] }], dtype),
      unrounded: isReal(dtype) ? (x: Tensor) => x : undefined,
    })),
    timed(calling("to", [f32(...LARGE)], "f16")),
  ]),
];
