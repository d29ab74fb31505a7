// Convolutions in which each channel has one kernel of its own.
import { denseStrides, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { withGradient } from "./aliases.js";
import { mul } from "./arithmetic.js";
import { cast } from "./cast.js";
import { accumulator } from "./promotion.js";
import { sum } from "./reduce.js";
import { kernelAxes, patches, reach, type Sliding } from "./sliding.js";
import { flip, full, reshape, slice } from "./views.js";
import { writeWindow } from "./windows.js";

export function isDepthwise(weight: Node, groups: number): boolean {
  return weight.shape[0] === groups && weight.shape[1] === 1;
}

/** One kernel for each channel is no product at all: it is one fused pass over a view of the patches. */
export function correlateDepthwise(x: Node, weight: Node, slide: Sliding): Node {
  const ones = slide.kernel.map(() => 1);
  const taps = reshape(cast(weight, accumulator(x.dtype, weight.dtype)), [x.shape[1], ...slide.kernel, ...ones]);
  const columns = patches(x, slide);
  // Left to itself, the backward pass would store a gradient for every element of every patch.
  return withGradient(sum(mul(columns, taps), kernelAxes(slide)), [x, weight], (g) => {
    const upstream = reshape(g, g.shape.toSpliced(2, 0, ...ones));
    const forWeight = sum(mul(columns, upstream), [0, ...ones.map((_, axis) => -1 - axis)]);
    return [spreadDepthwise(g, weight, x.shape, slide), reshape(forWeight, weight.shape)];
  });
}

/** The flipped kernels, slid over the values with zeros between and around them. */
export function spreadDepthwise(values: Node, weight: Node, shape: Shape, slide: Sliding): Node {
  const { kernel, stride, padding } = slide;
  const margins = kernel.map((_, axis) => reach(slide, axis) - 1);
  const extents = padding.map(([before, after], axis) => margins[axis] + before + shape[2 + axis] + after);
  const room = shape.toSpliced(2, kernel.length, ...extents);
  const strides = denseStrides(room);
  const spaced = writeWindow(full(room, 0, accumulator(values.dtype)), values, {
    shape: values.shape,
    strides: strides.map((each, axis) => each * (axis < 2 ? 1 : stride[axis - 2])),
    offset: margins.reduce((total, margin, axis) => total + margin * strides[2 + axis], 0),
  });
  const cropped = padding.reduce(
    (part: Node, [before, after], axis) => slice(part, 2 + axis, before, extents[axis] - after),
    spaced,
  );
  const flipped = flip(weight, [...weight.shape.keys()].slice(2));
  return correlateDepthwise(cropped, flipped, {
    ...slide,
    stride: kernel.map(() => 1),
    padding: kernel.map(() => [0, 0]),
  });
}
