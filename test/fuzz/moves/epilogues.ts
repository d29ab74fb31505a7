// What follows a matmul or a convolution in a network, and so may become its epilogue, with near misses that may not.
import type { Tensor } from "ggml-ts";
import { DeadEnd, type Sketch } from "../sketch.js";
import { ELEMENTWISE } from "./elementwise.js";
import { extent, fresh, type Move, QUANTIZED, realFrom, short } from "./operands.js";

const elementwise = (s: Sketch, x: Tensor): Tensor => s.dice.pick(ELEMENTWISE)(s, x) as Tensor;

/** Joins two equal groups of columns, or ranges that are shifted out of line with those. */
const gate: Move = (s, x) => {
  const groups = s.dice.pick([2, 2, 2, 3, 4]);
  const width = Math.floor((x.shape.at(-1) ?? 0) / groups);
  if (width === 0) throw new DeadEnd();
  const group = (): Tensor => {
    const start = s.dice.oneIn(8) ? s.dice.int(0, width) : width * s.dice.int(0, groups - 1);
    return s.method(x, "slice", -1, start, start + width);
  };
  return s.method(s.method(group(), s.dice.pick(["silu", "relu", "neg"])), s.dice.pick(["mul", "add"]), group());
};

export const EPILOGUES: Move[] = [
  elementwise,
  (s, x) => elementwise(s, elementwise(s, x)),
  (s, x) => elementwise(s, s.method(x, "reshape", s.dice.pick([[-1], [...x.shape, 1], x.shape.toReversed()]))),
  (s, x) => s.method(x, "add", s.method(x, "flip", s.dice.pick([0, -1]))),
  gate,
  (s, x) => {
    const variable = s.leaf(x.shape, { dtype: "f32", kind: "variable" });
    const value = s.dice.pick([() => x, () => s.method(x, "relu"), () => s.method(x, "add", variable)])();
    return s.method(variable, "assign", value);
  },
];

/** A layer whose result is as wide as its input, so that the epilogue can read, and might overwrite, that input. */
export const SQUARE_LAYERS: Move[] = [
  (s, x) => {
    const { dice } = s;
    const isQuantized = dice.oneIn(3);
    const width = 32 * dice.int(1, Math.min(9, Math.ceil(s.scale.elements / 1_000)));
    const groups = dice.pick([1, 1, 2, 2, 3]);
    const dtype = isQuantized ? dice.pick(QUANTIZED.filter((name) => /^q\d_[01]$/.test(name) && name >= "q4")) : "f32";
    const weight = fresh(s, [groups * width, width], { dtype, kind: dice.oneIn(4) ? undefined : "frozen" });
    const shape = [short(s), Math.min(extent(s), Math.ceil(s.scale.elements / width / 4)), width];
    const input = isQuantized ? fresh(s, shape, { fill: "codes", dtype: "f32" }) : realFrom(s, x, shape);
    const joined = s.method(input, "linear", weight);
    const [first, last] = [0, groups - 1].map((i) => s.method(joined, "slice", -1, i * width, (i + 1) * width));
    return s.method(elementwise(s, s.let`${first}.relu().sub(${last}.mul(2))`), "add", input);
  },
];
