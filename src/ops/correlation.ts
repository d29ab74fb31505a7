// The arithmetic of convolution, of its transpose and of its kernel's gradient. The derivatives of each are the other
// two. Callers have checked the shapes.
import { elementCount } from "../dtypes/layout.js";
import { denseStrides, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { add } from "./arithmetic.js";
import { correlateOnHost, kernelGradientOnHost } from "./correlation-reference.js";
import { accumulator } from "./promotion.js";
import { sum } from "./reduce.js";
import { placements, reach, type Sliding, withinPadding } from "./sliding.js";
import { flip, full, reshape, squeeze, transpose } from "./views.js";
import { readWindow, writeWindow } from "./windows.js";

/** Where the stride is 1, padding may be negative, and then crops. */
export interface Correlation {
  readonly slide: Sliding;
  readonly groups: number;
}

/** Its inputs are the images, the weight, and perhaps a bias. */
export const correlateOp: Op<Correlation> = {
  name: "correlate",
  kind: "opaque",
  infallible: true,
  infer: ([x, weight], { slide }) => ({
    dtype: accumulator(x.dtype, weight.dtype),
    shape: [x.shape[0], weight.shape[0], ...placements(x.shape, slide)],
  }),
  cost: ({ size, inputs: [, weight] }) => ({ flops: (2 * size * weight.size) / weight.shape[0] }),
  gradient: (g, { inputs: [x, weight, bias], attrs }) => [
    spread(g, weight, x.shape, attrs.slide, attrs.groups),
    squeeze(apply(kernelGradientOp, [x, g], { ...attrs, parts: 1 }), 0),
    ...(bias ? [sum(g, [...g.shape.keys()].toSpliced(1, 1))] : []),
  ],
  reference: (out, inputs, { slide, groups }) => correlateOnHost(out, inputs, slide, groups),
};

export interface KernelGradient extends Correlation {
  /** The result's first axis holds so many terms of the gradient. Only a backend asks for more than one. */
  readonly parts: number;
}

/** Its inputs are the images, and the gradient of their correlation. */
export const kernelGradientOp: Op<KernelGradient> = {
  name: "kernelGradient",
  kind: "opaque",
  infer: ([x, y], { slide, groups, parts }) => ({
    dtype: accumulator(x.dtype, y.dtype),
    shape: [parts, y.shape[1], x.shape[1] / groups, ...slide.kernel],
  }),
  cost: ({ shape, inputs: [, y] }) => ({ flops: 2 * y.size * elementCount(shape.slice(2)) }),
  gradient: (g, { inputs: [x, y], attrs: { slide, groups } }) => [
    spread(y, squeeze(g, 0), x.shape, slide, groups),
    correlate(x, squeeze(g, 0), slide, groups),
  ],
  reference: (out, inputs, { slide, groups }) => kernelGradientOnHost(out, inputs, slide, groups),
};

export function addChannelBias(x: Node, bias: Node | undefined): Node {
  return bias === undefined ? x : add(x, reshape(bias, x.shape.slice(1).fill(1, 1)));
}

/** `[batch, channels, ...]` and `[outputs, channels / groups, ...kernel]` give `[batch, outputs, ...placements]`. */
export function correlate(x: Node, weight: Node, slide: Sliding, groups = 1, bias?: Node): Node {
  const attrs = { slide, groups };
  const { dtype, shape } = correlateOp.infer([x, weight], attrs);
  if (x.size === 0 || weight.size === 0) return addChannelBias(full(shape, 0, dtype), bias);
  if (bias?.dtype === dtype) return apply(correlateOp, [x, weight, bias], attrs);
  return addChannelBias(apply(correlateOp, [x, weight], attrs), bias);
}

/** The transpose of `correlate` for an input of `shape`: each value adds its multiple of the kernel to a patch. */
export function spread(values: Node, weight: Node, shape: Shape, slide: Sliding, groups = 1): Node {
  const { kernel, stride, padding } = slide;
  const [outputs, channels] = [weight.shape[0] / groups, weight.shape[1]];
  const turned = transpose(reshape(weight, [groups, outputs, channels, ...kernel]), 1, 2);
  const turnedShape = [groups * channels, outputs, ...kernel];
  if (stride.some((step) => step > 1))
    return spreadInPhases(values, reshape(turned, turnedShape), shape, slide, groups);

  const flipped = reshape(flip(turned, [...turned.shape.keys()].slice(3)), turnedShape);
  const margins = padding.map(([before, after], axis): [number, number] => {
    const margin = reach(slide, axis) - 1;
    return [margin - before, margin - after];
  });
  return correlate(values, flipped, { ...slide, padding: margins }, groups);
}

/** The `count` adjacent taps from `first`, each with those that follow it at intervals of `period`: `taps` in all. */
interface Phases {
  readonly first: number;
  readonly count: number;
  readonly taps: number;
  readonly period: number;
}

/** Taps that are a period apart reach the same elements of an axis, and no others do. */
function phasesOf({ kernel, stride, dilation }: Sliding, axis: number): Phases[] {
  let period = 1;
  while (period < kernel[axis] && (period * dilation[axis]) % stride[axis] !== 0) period++;
  const run = (first: number, count: number): Phases => {
    return { first, count, taps: Math.ceil((kernel[axis] - first) / period), period };
  };
  if (dilation[axis] > 1) return Array.from({ length: period }, (_, first) => run(first, 1));
  const longer = kernel[axis] % period;
  return [run(0, longer), run(longer, period - longer)].filter(({ count }) => count > 0);
}

/**
 * Each phase of the strides is a correlation with its own taps, so no zeros are multiplied. Phases with equally many
 * taps share one, as more output channels. The weight is `[channels, outputs / groups, ...kernel]`.
 */
function spreadInPhases(values: Node, weight: Node, shape: Shape, slide: Sliding, groups: number): Node {
  const { kernel, stride, dilation } = slide;
  const choices = kernel.reduce(
    (heads: Phases[][], _, axis) => heads.flatMap((head) => phasesOf(slide, axis).map((each) => [...head, each])),
    [[]],
  );
  const [perChannel, perOutput, ...perTap] = denseStrides(weight.shape);
  const fill = (base: Node, phases: Phases[]): Node => {
    const [counts, taps] = [phases.map(({ count }) => count), phases.map((each) => each.taps)];
    const flipped = readWindow(weight, {
      shape: [weight.shape[0], ...counts, weight.shape[1], ...taps],
      strides: [perChannel, ...perTap, perOutput, ...phases.map(({ period }, axis) => -period * perTap[axis])],
      offset: phases.reduce(
        (total, each, axis) => total + (each.first + (each.taps - 1) * each.period) * perTap[axis],
        0,
      ),
    });
    const gaps = phases.map(({ period }, axis) => Math.ceil((period * dilation[axis]) / stride[axis]));
    const part = correlate(
      values,
      reshape(flipped, [-1, weight.shape[1], ...taps]),
      {
        kernel: taps,
        stride: taps.map(() => 1),
        dilation: gaps,
        padding: taps.map((count, axis) => [(count - 1) * gaps[axis], (count - 1) * gaps[axis]]),
      },
      groups,
    );
    const [perItem, perPlane, ...spatial] = denseStrides(base.shape);
    const window = {
      shape: [shape[0], shape[1], ...counts, ...part.shape.slice(2)],
      strides: [perItem, perPlane, ...[dilation, stride].flatMap((by) => by.map((step, axis) => step * spatial[axis]))],
      offset: phases.reduce((total, { first }, axis) => total + first * dilation[axis] * spatial[axis], 0),
    };
    return writeWindow(base, reshape(part, window.shape), window);
  };
  return withinPadding(shape, slide, (padded) => {
    const zeros = full(padded, 0, accumulator(values.dtype, weight.dtype));
    return values.size === 0 || weight.size === 0 ? zeros : choices.reduce(fill, zeros);
  });
}
