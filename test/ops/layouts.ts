// Ways to hold the same tensor in memory, none of which may change an op's result.
import type { HostBytes, Tensor } from "ggml-ts";
import { bytesFor, elementCount, isQuantized } from "../../src/dtypes/layout.js";

export interface Arranged {
  readonly stored: HostBytes;
  /** The original tensor, as a view of what is stored. */
  view(stored: Tensor): Tensor;
}

/** The axes that can be rearranged. A row of quantised blocks moves as a whole. */
const freeAxes = ({ dtype, shape }: HostBytes): readonly number[] => (isQuantized(dtype) ? shape.slice(0, -1) : shape);

/** Moves each element to a new index. Bytes that are left over read as NaN, or as an index of -1. */
function move(x: HostBytes, shape: readonly number[], targetIndex: (index: number[]) => number[]): HostBytes {
  const from = freeAxes(x);
  const stored = { dtype: x.dtype, shape: [...shape, ...x.shape.slice(from.length)] };
  const count = elementCount(from);
  const length = bytesFor(x.dtype, elementCount(x.shape.slice(from.length)));
  const bytes = new Uint8Array(elementCount(shape) * length).fill(0xff);
  for (let i = 0; i < count; i++) {
    const index = from.map((extent, axis) => Math.floor(i / elementCount(from.slice(axis + 1))) % extent);
    const offset = targetIndex(index).reduce((total, each, axis) => total * shape[axis] + each, 0);
    bytes.set(x.bytes.subarray(i * length, (i + 1) * length), offset * length);
  }
  return { ...stored, bytes };
}

export function dense(x: HostBytes): Arranged {
  return { stored: x, view: (stored) => stored };
}

/** Stored with its axes in reverse order. */
export function permuted(x: HostBytes): Arranged {
  const free = freeAxes(x);
  const order = x.shape.map((_, axis) => (axis < free.length ? free.length - 1 - axis : axis));
  return { stored: move(x, free.toReversed(), (index) => index.toReversed()), view: (stored) => stored.permute(order) };
}

/** Stored at the odd indices of a larger tensor. */
export function gapped(x: HostBytes): Arranged {
  const spread = (index: readonly number[]): number[] => index.map((each) => 2 * each + 1);
  return {
    stored: move(x, spread(freeAxes(x)), spread),
    view: (stored) => freeAxes(x).reduce((part: Tensor, _, axis) => part.slice(axis, 1, undefined, 2), stored),
  };
}
