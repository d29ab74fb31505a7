import type { Tensor } from "ggml-ts";
import { LAYOUTS } from "../../../src/dtypes/layout.js";
import type { Sketch } from "../sketch.js";
import { anyAxis, fresh, type Move, narrower, operand, plainType, QUANTIZED, someAxes } from "./operands.js";

const UNARY = [
  ..."neg abs sign square floor ceil trunc round relu isNaN isFinite logicalNot".split(" "),
  ..."exp expm1 sin cos tanh erf softplus hardsigmoid hardswish sigmoid silu".split(" "),
];
const OF_POSITIVES = "reciprocal sqrt rsqrt log log1p log2 log10".split(" ");

const number = ({ dice }: Sketch): number =>
  dice.oneIn(30)
    ? dice.pick([Number.NaN, Number.NEGATIVE_INFINITY, -0, 1e10])
    : dice.pick([-2, -1, 0, 0.1, 0.5, 1, 2, 3]);

function partner(s: Sketch, x: Tensor): Tensor {
  return operand(s, s.dice.oneIn(10) ? [2, ...x.shape] : narrower(s, x.shape), plainType(s));
}

const partnerOrNumber = (s: Sketch, x: Tensor): Tensor | number => (s.dice.oneIn(4) ? number(s) : partner(s, x));
const mostlyPositive = (s: Sketch, x: Tensor): Tensor => (s.dice.oneIn(5) ? x : s.let`${x}.abs().add(0.5)`);
const comparison: Move = (s, x) =>
  s.method(x, s.dice.pick(["eq", "ne", "lt", "le", "gt", "ge"]), partnerOrNumber(s, x));

const unary: Move = (s, x) => s.method(x, s.dice.pick(UNARY));

const arithmetic: Move = (s, x) => {
  const name = s.dice.pick(["add", "add", "sub", "mul", "mul", "maximum", "minimum"]);
  return s.dice.oneIn(3) ? s.method(partner(s, x), name, x) : s.method(x, name, partnerOrNumber(s, x));
};

export const ELEMENTWISE: Move[] = [
  arithmetic,
  arithmetic,
  arithmetic,
  comparison,
  unary,
  unary,
  unary,
  unary,
  (s, x) => s.method(mostlyPositive(s, x), s.dice.pick(OF_POSITIVES)),
  (s, x) => {
    const name = s.dice.pick(["gelu", "leakyRelu", "elu"]);
    return s.method(
      x,
      name,
      name === "gelu" ? { approximate: s.dice.pick(["none", "tanh"]) } : s.dice.maybe(() => 0.25),
    );
  },
  (s, x) => {
    const divisor = s.dice.oneIn(3) ? number(s) : mostlyPositive(s, partner(s, x));
    return s.method(x, s.dice.pick(["div", "div", "atan2", "floorDivide", "remainder"]), divisor);
  },
  (s, x) => s.method(mostlyPositive(s, x), "pow", partnerOrNumber(s, x)),
  (s, x) => s.method(x, s.dice.pick(["logicalAnd", "logicalOr", "logicalXor"]), partner(s, x)),
  (s, x) => s.method(x, "clamp", { min: s.dice.maybe(() => partnerOrNumber(s, x)), max: s.dice.maybe(() => 1) }),
  (s, x) => {
    const condition = s.dice.oneIn(2) ? comparison(s, x) : fresh(s, narrower(s, x.shape), { dtype: "bool" });
    return s.call("where", condition, ...s.dice.shuffled([x, partnerOrNumber(s, x)]));
  },
  (s, x) => {
    const fitting = QUANTIZED.filter((dtype) => x.rank > 0 && x.shape[x.rank - 1] % LAYOUTS[dtype].blockLength === 0);
    return s.method(x, "to", fitting.length > 0 && s.dice.oneIn(3) ? s.dice.pick(fitting) : plainType(s));
  },
];

function fold(s: Sketch, x: Tensor, keepDims: boolean | undefined): Tensor {
  const name = s.dice.pick(["sum", "sum", "sum", "max", "max", "min", "mean", "var", "logsumexp"]);
  const correction = name === "var" ? s.dice.maybe(() => 0) : undefined;
  return s.method(x, name, s.dice.oneIn(6) ? undefined : someAxes(s, x), { keepDims, correction });
}

export const REDUCTIONS: Move[] = [
  (s, x) =>
    fold(
      s,
      x,
      s.dice.maybe(() => true),
    ),
  (s, x) => fold(s, x, undefined),
  (s, x) => s.method(x, s.dice.pick(["sub", "mul"]), fold(s, x, true)),
  (s, x) => s.method(x, s.dice.pick(["softmax", "logSoftmax", "cumsum"]), anyAxis(s, x)),
  (s, x) => {
    const { dice } = s;
    const [axis, descending] = [anyAxis(s, x), dice.oneIn(2)];
    const name = dice.pick(["argmax", "argmin", "argsort", "sort", "topk"]);
    if (name === "argsort") return s.method(x, name, axis, { descending });
    if (name.startsWith("arg"))
      return s.method(
        x,
        name,
        dice.maybe(() => axis),
        { keepDims: dice.oneIn(2) },
      );
    const count = dice.int(0, Math.min(9, x.shape.at(axis) as number));
    const sorted =
      name === "sort"
        ? s.method(x, name, axis, { descending })
        : s.method(x, name, count, axis, { largest: descending });
    return dice.oneIn(2) ? s.let`${sorted}.values` : s.let`${sorted}.indices`;
  },
];
