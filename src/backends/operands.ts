// What the CPU and WebGPU rules share: describing operands to kernels, and lowering them to forms that kernels take.
import { bytesFor, type DType, isQuantized } from "../dtypes/layout.js";
import { isBlockAligned, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { ConvGeometry } from "../kernels/conv/problem.js";
import type { Operand, Pointer } from "../kernels/task.js";
import { copy } from "../ops/cast.js";
import type { ConvAttrs } from "../ops/conv.js";
import { outputSize } from "../ops/sliding.js";
import { slice } from "../ops/strided.js";
import { expand } from "../ops/views.js";
import { rebase } from "../plan/simplify.js";
import type { Segment } from "./backend.js";

export interface SegmentContext {
  readonly segment: Segment;
}

/** The address of a node's first element, or of the element at another offset in its storage. */
export function pointerTo(node: Node, { segment }: SegmentContext, offset = node.offset): Pointer {
  const location = segment.locate(node);
  return { region: location.region, offset: location.offset + bytesFor(node.dtype, offset) };
}

/** The caller has checked that the node's dtype is a `Type`. */
export function operandOf<Type extends DType>(x: Node, context: SegmentContext, strides = x.strides): Operand<Type> {
  return { dtype: x.dtype as Type, pointer: pointerTo(x, context), strides };
}

export function hasContiguousRows(x: Node): boolean {
  return x.shape.at(-1) === 1 || x.strides.at(-1) === 1;
}

/** Slices each broadcast axis down to size 1, apart from the last `keptAxes`. */
export function withoutBroadcast(x: Node, keptAxes: number): Node {
  return x.strides
    .slice(0, -keptAxes)
    .reduce((part: Node, stride, axis) => (stride === 0 ? slice(part, axis, 0, 1) : part), x);
}

/** A view that cuts through quantised blocks becomes the same view of its dequantised storage. */
export function blockAligned(x: Node): Node {
  return isBlockAligned(x, x.dtype) ? x : rebase(x, copy(x.storage, "f32"));
}

/** The operand with contiguous rows, in one of these dtypes. If that takes a copy, the copy has the first dtype. */
export function withContiguousRows(operand: Node, dtypes: readonly DType[]): Node {
  const x = blockAligned(operand);
  if (dtypes.includes(x.dtype) && hasContiguousRows(x)) return x;
  return expand(copy(withoutBroadcast(x, 1), dtypes[0]), x.shape);
}

/** Rewrites a copy of quantised values to the only form that kernels dequantise: whole blocks, to f32. */
export function lowerDequantize(node: Node, canDecode: (x: Node) => boolean): Node {
  const [x] = node.inputs;
  if (!isQuantized(x.dtype) || isQuantized(node.dtype) || (node.dtype === "f32" && canDecode(x))) return node;
  return copy(isBlockAligned(x, x.dtype) ? copy(x, "f32") : blockAligned(x), node.dtype);
}

export function convGeometry(input: Shape, outChannels: number, { window, groups }: ConvAttrs): ConvGeometry {
  const batch = { inputSize: input[0], outputSize: input[0], taps: 1, stride: 1, dilation: 1, padding: 0 };
  const spatial = outputSize(input, window).map((size, axis) => ({
    inputSize: input[2 + axis],
    outputSize: size,
    taps: window.kernel[axis],
    stride: window.stride[axis],
    dilation: window.dilation[axis],
    padding: window.padding[axis][0],
  }));
  return { axes: [batch, ...spatial], groups, inChannels: input[1] / groups, outChannels: outChannels / groups };
}
