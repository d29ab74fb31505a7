import { LAYOUTS } from "../../dtypes/layout.js";
import { forEachOffset, isDense } from "../../graph/layout.js";
import type { GgmlTensor } from "../tensor.js";
import { writeBytes } from "./buffer.js";

function repeatInto(target: Uint8Array, pattern: Uint8Array): void {
  target.set(pattern);
  for (let filled = pattern.length; filled < target.length; filled *= 2) target.copyWithin(filled, 0, filled);
}

/** Gives every element these bytes, or zeros. Unlike C's `memset`, it leaves a view's gaps alone. */
export function fillElements(caller: string, tensor: GgmlTensor, element = new Uint8Array(1)): GgmlTensor {
  const { layout, byteLength } = tensor;
  if (byteLength === 0 || isDense(layout)) {
    writeBytes(caller, tensor, {}, (piece) => repeatInto(piece, element));
    return tensor;
  }
  const { blockLength, blockBytes } = LAYOUTS[tensor.dtype];
  const { shape, strides, offset } = layout;
  // One write for each dense row, or else for each element.
  const denseAxis = strides.findLastIndex((stride, axis) => stride === 1 && shape[axis] > 1);
  const size = (denseAxis < 0 ? 1 : shape[denseAxis] / blockLength) * blockBytes;
  const starts = { shape: shape.map((extent, axis) => (axis === denseAxis ? 1 : extent)), strides, offset };
  forEachOffset(starts, (start) => {
    const range = { offset: ((start - offset) / blockLength) * blockBytes, size };
    writeBytes(caller, tensor, range, (piece) => repeatInto(piece, element));
  });
  return tensor;
}
