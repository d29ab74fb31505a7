// The arithmetic of convolution and of its transpose. Callers have checked the shapes.
import { elementCount } from "../dtypes/layout.js";
import { denseStrides, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { withGradient } from "./aliases.js";
import { mul } from "./arithmetic.js";
import { cast } from "./cast.js";
import { dot } from "./matmul.js";
import { accumulator } from "./promotion.js";
import { sum } from "./reduce.js";
import { kernelAxes, overlapAdd, patches, placements, reach, type Sliding } from "./sliding.js";
import { flip, full, moveAxis, reshape, slice, transpose } from "./views.js";
import { writeWindow } from "./windows.js";

function isDepthwise(weight: Node, groups: number): boolean {
  return weight.shape[0] === groups && weight.shape[1] === 1;
}

/** One kernel for each channel is no product at all: it is one fused pass over a view of the patches. */
function correlateDepthwise(x: Node, weight: Node, slide: Sliding): Node {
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
function spreadDepthwise(values: Node, weight: Node, shape: Shape, slide: Sliding): Node {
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

/** `[batch, channels, ...]` and `[outputs, channels / groups, ...kernel]` give `[batch, outputs, ...placements]`. */
export function correlate(x: Node, weight: Node, slide: Sliding, groups = 1): Node {
  if (isDepthwise(weight, groups)) return correlateDepthwise(x, weight, slide);
  const [batch, outputs, places] = [x.shape[0], weight.shape[0], placements(x.shape, slide)];
  const [depth, count] = [elementCount(weight.shape.slice(1)), elementCount(places)];
  const filters = reshape(weight, [groups, outputs / groups, depth]);
  if (count >= depth) {
    const columns = reshape(patches(x, slide), [batch, groups, depth, count]);
    return reshape(dot(filters, transpose(columns)), [batch, outputs, ...places]);
  }
  // Small images share one product. Else each would read the whole weight, and store a gradient of that size.
  const columns = reshape(moveAxis(patches(x, slide), 0, 1 + places.length), [groups, depth, batch * count]);
  return transpose(reshape(dot(filters, transpose(columns)), [outputs, batch, ...places]), 0, 1);
}

/** The transpose of `correlate` for an input of `shape`: each value adds its multiple of the kernel to a patch. */
export function spread(values: Node, weight: Node, shape: Shape, slide: Sliding, groups = 1): Node {
  if (isDepthwise(weight, groups)) return spreadDepthwise(values, weight, shape, slide);
  const [batch, perGroup] = [values.shape[0], values.shape[1] / groups];
  const filters = reshape(weight, [groups, perGroup, elementCount(weight.shape.slice(1))]);
  const rows = reshape(values, [batch, groups, perGroup, elementCount(values.shape.slice(2))]);
  return overlapAdd(dot(transpose(filters), transpose(rows)), shape, slide);
}
