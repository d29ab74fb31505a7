// Moves for einsum, indexing along any axis, statistics, losses and Fourier transforms.
import type { Tensor } from "ggml-ts";
import type { Sketch } from "../sketch.js";
import {
  anyAxis,
  extent,
  fresh,
  indices,
  type Move,
  narrower,
  operand,
  plainType,
  real,
  realFrom,
  short,
  someAxes,
  times,
  withRank,
} from "./operands.js";

const sizeAlong = (x: Tensor, axis: number): number => x.shape.at(axis) as number;

/** The axes of `x` are labelled in order. The other operands draw from those labels and a few more. */
export const contraction: Move = (s, x) => {
  const { dice } = s;
  const sizes = [...x.shape, short(s), extent(s)];
  const lists = times(dice.pick([0, 1, 1, 1, 2, 3]), () => times(dice.int(0, 3), () => dice.int(0, sizes.length - 1)));
  const others = lists.map((labels) => {
    const broadcast = dice.int(0, 4 * sizes.length);
    const shape = labels.map((label) => (label === broadcast ? 1 : sizes[label]));
    return operand(s, shape, dice.oneIn(8) ? plainType(s) : undefined);
  });
  const inputs = [[...x.shape.keys()], ...lists];
  const output = dice.shuffled([...new Set(inputs.flat())]).filter(() => dice.oneIn(2));
  const spell = (labels: number[]): string => String.fromCharCode(...labels.map((label) => 97 + label));
  const equation = `${inputs.map(spell).join()}${dice.oneIn(4) ? "" : `->${spell(output)}`}`;
  return s.call("einsum", dice.oneIn(4) ? equation.replaceAll("a", "...") : equation, x, ...others);
};

function narrowing(s: Sketch, x: Tensor): [axis: number, start: Tensor | number, length: number] {
  const axis = anyAxis(s, x);
  const size = sizeAlong(x, axis);
  const length = s.dice.int(0, size);
  return [axis, s.dice.oneIn(4) ? s.dice.int(-size, -length) : indices(s, [], size - length + 1), length];
}

export const SCATTERS: Move[] = [
  (s, x) => {
    const axis = anyAxis(s, x);
    if (s.dice.oneIn(4) && sizeAlong(x, axis) < 40) return s.let`${x}.unbind(${axis}).at(${s.dice.int(-1, 0)})`;
    return s.method(x, "indexSelect", axis, indices(s, [extent(s)], sizeAlong(x, axis)));
  },
  (s, x) => s.method(x, "narrow", ...narrowing(s, x)),
  (s, x) => {
    const [axis, start, length] = narrowing(s, x);
    return s.method(
      x,
      "narrowScatter",
      operand(s, narrower(s, x.shape.with(axis, length)), plainType(s)),
      axis,
      start,
      length,
    );
  },
  (s, x) => {
    const { dice } = s;
    const axis = anyAxis(s, x);
    const shape = x.shape.map((size) => (dice.oneIn(5) ? Math.ceil(size / 2) : size)).with(axis, extent(s));
    const at = s.method(indices(s, dice.oneIn(3) ? shape.with(-1, 1) : shape, sizeAlong(x, axis)), "expand", shape);
    const name = dice.pick(["scatter", "scatterAdd", "gather"]);
    if (name === "gather") return s.method(x, name, axis, at);
    return s.method(x, name, axis, at, dice.oneIn(5) ? 1 : operand(s, shape, plainType(s)));
  },
];

const reduction = ({ dice }: Sketch): string => dice.pick(["mean", "sum", "none"]);
const maybePositive = (s: Sketch, shape: number[]): Tensor | undefined =>
  s.dice.maybe(() => fresh(s, shape, { fill: "positive" }));

export const STATISTICS: Move[] = [
  (s, x) =>
    s.method(x, s.dice.pick(["prod", "prod", "std", "any", "all"]), someAxes(s, x), { keepDims: s.dice.oneIn(2) }),
  (s, x) => s.method(x, "norm", s.dice.pick([0, 1, 2, 2, 3, -1, Number.POSITIVE_INFINITY]), someAxes(s, x)),
  (s, x) => {
    const logits = real(s, withRank(s, x, 1));
    const classes = sizeAlong(logits, -1);
    return s.call("crossEntropy", logits, indices(s, logits.shape.slice(0, -1), classes), {
      reduction: reduction(s),
      weight: maybePositive(s, [classes]),
      ignoreIndex: s.dice.maybe(() => s.dice.int(-1, 1)),
      labelSmoothing: s.dice.maybe(() => 0.25),
    });
  },
  (s, x) => {
    const [weight, posWeight] = times(2, () => maybePositive(s, narrower(s, x.shape)));
    const target = fresh(s, x.shape, { dtype: plainType(s), fill: [0, 1] });
    return s.call("binaryCrossEntropyWithLogits", real(s, x), target, { reduction: reduction(s), weight, posWeight });
  },
];

function fftOptions(s: Sketch, x: Tensor): object {
  const { dice } = s;
  return {
    axis: anyAxis(s, x),
    n: dice.maybe(() => extent(s)),
    norm: dice.maybe(() => dice.pick(["ortho", "forward"])),
  };
}

export const SPECTRAL: Move[] = [
  (s, x) => s.call("rfft", x, fftOptions(s, x)),
  (s, x) => s.call("irfft", realFrom(s, x, [...x.shape, 2]), fftOptions(s, x)),
  (s, x) => {
    const { dice } = s;
    const size = Math.min(extent(s), sizeAlong(withRank(s, x, 1), -1));
    const winLength = dice.maybe(() => dice.int(1, size));
    return s.call("stft", x, size, {
      hopLength: dice.int(1, size + 1),
      winLength,
      window: dice.maybe(() => fresh(s, [winLength ?? size])),
      center: dice.maybe(() => false),
      padMode: dice.maybe(() => "constant"),
      onesided: dice.maybe(() => false),
    });
  },
];
