import type { DType, Tensor } from "ggml-ts";
import { isQuantized, LAYOUTS } from "../../../src/dtypes/layout.js";
import { DeadEnd, type Sketch } from "../sketch.js";
import { lookUp, VIEWS } from "./layout.js";
import {
  extent,
  floatType,
  fresh,
  indices,
  type Move,
  narrower,
  operand,
  QUANTIZED,
  real,
  realFrom,
  reshaped,
  short,
  times,
  withRank,
} from "./operands.js";

const weightType = (s: Sketch): DType => (s.dice.oneIn(2) ? s.dice.pick(QUANTIZED) : floatType(s));

/** A weight of `[...batch, outputs, inputs]`: one that an earlier product may have packed, or a new one. */
function weightOf(s: Sketch, batch: readonly number[]): Tensor {
  const { dice } = s;
  const earlier = s
    .variables("frozen")
    .filter(({ rank, dtype }) => rank === batch.length + 2 && !/^(i\d|bool)/.test(dtype));
  if (earlier.length > 0 && dice.oneIn(3)) {
    const weight = dice.pick(earlier);
    return dice.oneIn(2)
      ? weight
      : s.method(weight, "slice", -2, dice.pick([0, 4, 8, 16]), dice.pick([9, 16, 24, 32, 99]));
  }
  const dtype = weightType(s);
  const { blockLength } = LAYOUTS[dtype];
  const inputs = blockLength === 1 ? extent(s) : blockLength * Math.ceil(extent(s) / (blockLength > 64 ? 200 : 16));
  const outputs = dice.oneIn(4) ? 8 * short(s) : extent(s);
  return fresh(s, [...batch, outputs, inputs], { dtype, kind: dice.oneIn(4) ? undefined : "frozen" });
}

/** Rounding to 8 bits would hide a wrong weight, so a quantised one mostly meets values that it leaves alone. */
function activationsFor(s: Sketch, x: Tensor, rows: readonly number[], weight: Tensor): Tensor {
  const shape = [...rows, weight.shape[weight.rank - 1]];
  if (!isQuantized(weight.dtype) || s.dice.oneIn(5)) return realFrom(s, x, shape);
  return s.dice.oneIn(3)
    ? s.method(real(s, reshaped(s, x, shape)), "sign")
    : fresh(s, shape, { fill: "codes", dtype: "f32" });
}

const linear: Move = (s, x) => {
  const weight = weightOf(s, []);
  const rows = [...times(s.dice.pick([0, 0, 1]), () => short(s)), extent(s)].slice(s.dice.oneIn(10) ? 2 : 0);
  return s.method(
    activationsFor(s, x, rows, weight),
    "linear",
    weight,
    s.dice.maybe(() => operand(s, [weight.shape[0]])),
  );
};

export const PRODUCTS: Move[] = [
  linear,
  linear,
  (s, x) => {
    const left = real(s, withRank(s, x, 1));
    const columns = s.dice.oneIn(8) ? [] : [extent(s)];
    const batch = columns.length > 0 ? narrower(s, left.shape.slice(0, -2)) : [];
    return s.method(left, "matmul", real(s, operand(s, [...batch, left.shape[left.rank - 1], ...columns])));
  },
  (s, x) => {
    const weight = weightOf(
      s,
      times(s.dice.int(0, 2), () => short(s)),
    );
    const rows = [...narrower(s, weight.shape.slice(0, -2)), extent(s)];
    const way = s.dice.pick(["along", "along", "across", "left"]);
    if (way === "across") return s.method(realFrom(s, x, [...rows, weight.shape[weight.rank - 2]]), "matmul", weight);
    const other = activationsFor(s, x, rows, weight);
    return way === "along"
      ? s.let`${other}.matmul(${weight}.transpose())`
      : s.let`${weight}.matmul(${other}.transpose())`;
  },
  (s, x) => {
    const experts = weightOf(s, [s.dice.int(1, 5)]);
    const [tokens, used] = [extent(s), s.dice.int(1, 3)];
    const rows = activationsFor(s, x, [tokens, s.dice.pick([1, used])], experts);
    return s.call("expertLinear", rows, experts, indices(s, [tokens, used], experts.shape[0]));
  },
  // A weight that is packed by now must still give its rows and its views.
  (s) => {
    const weights = s.variables("frozen").filter(({ rank }) => rank >= 2);
    if (weights.length === 0) throw new DeadEnd();
    const weight = s.dice.pick(weights);
    return s.dice.pick<Move>([lookUp, lookUp, () => s.method(weight, "to", "f32"), s.dice.pick(VIEWS)])(s, weight);
  },
];

export const solve: Move = (s, x) => {
  const { dice } = s;
  const [size, left] = [dice.pick([1, 2, 3, 5, 9, 16, 21]), dice.oneIn(2)];
  const batch = times(dice.int(0, 1), () => short(s));
  const a = s.let`${fresh(s, [...narrower(s, batch), size, size])}.div(8).add(ones([${size}]).diag())`;
  const b = realFrom(s, x, [...batch, ...(left ? [size, extent(s)] : [extent(s), size])]);
  return s.call("solveTriangular", a, b, { upper: dice.oneIn(2), left, unitriangular: dice.oneIn(3) });
};
