// Convolution and its weight gradient as matmuls with the im2col matrix, for f64, which has no direct kernel. The matrix
// is made a part at a time, since it is as many times the size of the images as the kernel has taps.
import { elementCount } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";
import { cast } from "./cast.js";
import type { ConvAttrs } from "./conv.js";
import { add } from "./elementwise.js";
import { dot } from "./matmul.js";
import { concat, type Padding, split } from "./rearrange.js";
import { patches, type SlidingWindow } from "./sliding.js";
import { slice } from "./strided.js";
import { moveAxis, reshape, transpose } from "./views.js";

/** Elements in one part. It stays in the last-level cache between being written and being packed. */
const PART_SIZE = 2 ** 19;

/** A view of the images as `[batch, channels, ...kernel, ...outputSize]`. Negative padding crops. */
function columnsOf(x: Node, window: SlidingWindow): Node {
  const padding: Padding = window.padding.map(([before, after]) => [Math.max(0, before), Math.max(0, after)]);
  return window.padding.reduce(
    (columns, [before, after], axis) => {
      const along = axis - padding.length;
      return slice(columns, along, Math.max(0, -before), (columns.shape.at(along) as number) + Math.min(0, after));
    },
    patches(x, { ...window, padding }),
  );
}

/** How to split the columns: along the batch, or else the first output axis that can be. Undefined if they are small. */
function partsOf(columns: Node): { axis: number; length: number } | undefined {
  const spatial = Array.from({ length: columns.rank / 2 - 1 }, (_, i) => i + 1 - columns.rank / 2);
  const axis = [0, ...spatial].find((each) => columns.shape.at(each) !== 1);
  if (axis === undefined || columns.size <= PART_SIZE) return undefined;
  return { axis, length: Math.max(1, Math.floor((PART_SIZE * (columns.shape.at(axis) as number)) / columns.size)) };
}

export function convByMatmul(node: Node<ConvAttrs>): Node {
  const { window, groups } = node.attrs;
  const [x, weight, bias] = node.inputs.map((input) => cast(input, node.dtype));
  const outputs = weight.shape[0];
  const weights = reshape(weight, [groups, outputs / groups, -1]);
  const convolve = (columns: Node): Node => {
    const parts = partsOf(columns);
    if (parts) return concat(split(columns, parts.length, parts.axis).map(convolve), parts.axis);
    const [batch, positions] = [columns.shape[0], columns.shape.slice(x.rank)];
    const matrix = reshape(columns, [batch, groups, -1, elementCount(positions)]);
    const result = reshape(dot(weights, transpose(matrix)), [batch, outputs, ...positions]);
    return bias ? add(result, reshape(bias, [outputs, ...positions.map(() => 1)])) : result;
  };
  return convolve(columnsOf(x, window));
}

export function weightGradientByMatmul(node: Node<ConvAttrs>): Node {
  const { window, groups } = node.attrs;
  const [x, y] = node.inputs.map((input) => cast(input, node.dtype));
  const correlate = (columns: Node, gradient: Node): Node => {
    const parts = partsOf(columns);
    if (parts) {
      const [lefts, rights] = [columns, gradient].map((whole) => split(whole, parts.length, parts.axis));
      const first = correlate(lefts[0], rights[0]);
      return lefts.slice(1).reduce((total, part, i) => add(total, correlate(part, rights[i + 1])), first);
    }
    // The batch joins the output positions, as K.
    const depth = gradient.size / gradient.shape[1];
    const matrix = (part: Node): Node => reshape(moveAxis(part, 0, 1 - x.rank), [groups, -1, depth]);
    return dot(matrix(gradient), matrix(columns));
  };
  return reshape(correlate(columnsOf(x, window), y), node.shape);
}
