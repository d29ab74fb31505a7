import type { Tensor } from "ggml-ts";
import { elementCount } from "../../../src/dtypes/layout.js";
import type { Sketch } from "../sketch.js";
import { extent, fresh, long, type Move, operand, real, realFrom, short, times } from "./operands.js";

const perAxis = (s: Sketch, axes: number, choices: number[]): number[] => times(axes, () => s.dice.pick(choices));

function planeOf(s: Sketch, axes: number, mostPlaces: number): number[] {
  const sizes = times(axes, () => (s.dice.oneIn(3) ? short(s) : long(s)) + s.dice.int(0, 3));
  while (elementCount(sizes) > mostPlaces && Math.max(...sizes) > 3) {
    const longest = sizes.indexOf(Math.max(...sizes));
    sizes[longest] = Math.ceil(sizes[longest] * 0.6);
  }
  return sizes;
}

/** As large as the scale allows, leaving room for both gradients of a convolution with so many weights. */
function images(s: Sketch, x: Tensor, axes: number, channels = short(s), weights = 1): Tensor {
  const batch = s.dice.oneIn(2) ? 1 : short(s);
  const mostPlaces = Math.min(s.scale.elements / channels, s.scale.flops / (6 * weights)) / batch;
  return realFrom(s, x, [batch, channels, ...planeOf(s, axes, mostPlaces)]);
}

function patches(s: Sketch, axes: number): { stride?: number[]; padding?: number[]; dilation?: number[] } {
  return {
    stride: s.dice.maybe(() => perAxis(s, axes, [1, 2, 2, 3, 4])),
    padding: s.dice.maybe(() => perAxis(s, axes, [0, 1, 1, 2, 5])),
    dilation: s.dice.maybe(() => perAxis(s, axes, [1, 1, 2, 3])),
  };
}

const convolution: Move = (s, x) => {
  const { dice } = s;
  const isTransposed = dice.oneIn(4);
  const axes = dice.pick([1, 1, 2, 2, 2, isTransposed ? 2 : 3]);
  const groups = dice.pick([1, 1, 1, 2, 3, 17]);
  const [channels, outputs] = times(2, () => (dice.oneIn(4) && groups === 1 ? extent(s) : short(s)));
  const kernel = perAxis(s, axes, [1, 2, 3, 3, axes === 1 ? extent(s) : 5]);
  const weight = real(
    s,
    operand(s, isTransposed ? [groups * channels, outputs, ...kernel] : [groups * outputs, channels, ...kernel]),
  );
  const options = { ...patches(s, axes), groups, bias: dice.maybe(() => real(s, operand(s, [groups * outputs]))) };
  const more = isTransposed
    ? { outputPadding: options.stride?.map((step) => dice.int(0, step - 1)) }
    : dice.oneIn(3) && {
        padding: dice.pick([options.stride ? "valid" : "same", times(axes, () => perAxis(s, 2, [0, 0, 1, 2, 5]))]),
      };
  const batch = images(s, x, axes, groups * channels, weight.size);
  const input = dice.oneIn(8) ? s.method(batch, "select", 0, 0) : batch;
  return s.call(`conv${isTransposed ? "Transpose" : ""}${axes}d`, input, weight, { ...options, ...more });
};

/** Mostly within the limits of Winograd's method, and with weights that it may have packed already. */
const winograd: Move = (s, x) => {
  const { dice } = s;
  const earlier = s
    .variables("frozen")
    .filter(({ shape, dtype }) => shape[1] >= 32 && shape[2] === 3 && dtype === "f32");
  const shape = [...times(2, () => dice.pick([32, 32, 48, 80, 144])), ...times(dice.int(1, 2), () => 3)];
  const weight =
    earlier.length > 0 && dice.oneIn(2) ? dice.pick(earlier) : fresh(s, shape, { dtype: "f32", kind: "frozen" });
  const axes = weight.rank - 2;
  return s.call(`conv${axes}d`, images(s, x, axes, weight.shape[1], weight.size / 3), weight, {
    stride: perAxis(s, axes, [1, 1, 1, 2, 2, dice.oneIn(4) ? 3 : 1]),
    padding: perAxis(s, axes, [0, 1, 1, 1, 2, dice.oneIn(4) ? 3 : 1]),
    bias: dice.maybe(() => real(s, operand(s, [weight.shape[0]]))),
  });
};

export const CONVOLUTIONS: Move[] = [convolution, convolution, winograd];

export const POOLING: Move[] = [
  (s, x) => {
    const { dice } = s;
    const [axes, isMax] = [dice.pick([1, 2, 2, 3]), dice.oneIn(2)];
    const kernel = perAxis(s, axes, [1, 2, 2, 3, 3, 5, axes === 1 ? extent(s) : 7]);
    const { stride, dilation } = patches(s, axes);
    const own = isMax ? { dilation } : { countIncludePad: dice.oneIn(2) };
    const options = { stride, padding: kernel.map((taps) => dice.int(0, taps >> 1)), ceilMode: dice.oneIn(2), ...own };
    return s.call(`${isMax ? "max" : "avg"}Pool${axes}d`, images(s, x, axes), kernel, options);
  },
  (s, x) => {
    const axes = s.dice.int(1, 3);
    return s.call(`adaptiveAvgPool${axes}d`, images(s, x, axes), perAxis(s, axes, [1, 2, 3, 7, 12]));
  },
  (s, x) => {
    const { dice } = s;
    const axes = dice.int(1, 3);
    const linear = ["linear", "bilinear", "trilinear"][axes - 1];
    const mode = dice.pick(["nearest", "nearest-exact", "area", linear, axes === 2 ? "bicubic" : linear]);
    const size = dice.oneIn(2)
      ? { size: perAxis(s, axes, [1, 2, 5, 8, 17]) }
      : { scaleFactor: dice.pick([0.5, 1.5, 2]) };
    const filter = /linear|cubic/.test(mode) && { alignCorners: dice.oneIn(2), antialias: axes === 2 && dice.oneIn(2) };
    return s.call("interpolate", images(s, x, axes), { mode, ...size, ...filter });
  },
  (s, x) => {
    const [input, kernel, options] = [images(s, x, 2), perAxis(s, 2, [1, 2, 3]), patches(s, 2)];
    const columns = s.call("unfold", input, kernel, options);
    return s.dice.oneIn(2) ? columns : s.call("fold", operand(s, columns.shape), input.shape.slice(2), kernel, options);
  },
];
