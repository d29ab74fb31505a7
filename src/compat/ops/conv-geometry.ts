// C's shape rules for convolutions and im2col. Strides, paddings and dilations are listed outermost first, like shapes.
import { checkInteger } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import type { Shape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { checkReal } from "../../ops/checks.js";
import { padForOutputSize, receptiveField, type SlidingWindow, slack, slidingWindow } from "../../ops/sliding.js";
import { reshape } from "../../ops/views.js";

export interface ConvParams {
  readonly stride: readonly number[];
  readonly padding: readonly number[];
  readonly dilation: readonly number[];
}

export const convParams = (stride: number[], padding: number[], dilation: number[]): ConvParams => ({
  stride,
  padding,
  dilation,
});

export const formatNe = (shape: Shape): string => `ne[${shape.toReversed()}]`;

/** Drops the outer axes that a builder does not use, which must have size 1. */
export function withRank(name: string, x: Node, rank: number): Node {
  if (x.shape.slice(0, -rank).some((extent) => extent !== 1))
    refuse("SHAPE", `${name} may use only ${rank} of its axes, but is ${formatNe(x.shape)}`);
  return reshape(x, x.shape.slice(-rank));
}

/** With three spatial axes, C folds the batch and the channels into ne[3]. This splits them. */
export function withChannels(name: string, x: Node, channels: number): Node {
  if (x.shape[0] % checkInteger("the number of channels", channels, 1) !== 0)
    refuse("SHAPE", `ne[3] of ${name} must be a multiple of the ${channels} channels, but is ${x.shape[0]}`);
  return reshape(x, [x.shape[0] / channels, channels, ...x.shape.slice(1)]);
}

/** C's division rounds towards zero, so a kernel that overhangs by less than a stride still gives one output. */
export function convWindow(data: Shape, kernel: Shape, params: ConvParams): SlidingWindow {
  if (kernel.includes(0)) refuse("SHAPE", `the kernel ${formatNe(kernel)} is empty`);
  const window = slidingWindow(kernel, params);
  const outputSize = slack(data, window).map((distance, axis) => Math.trunc(distance / window.stride[axis]) + 1);
  const axis = outputSize.findIndex((count) => count < 1);
  if (axis < 0) return padForOutputSize(outputSize, data, window);
  const index = kernel.length - 1 - axis;
  const has = `the data has ${data[data.length - 1 - index]}, and a padding of ${params.padding[axis]}`;
  refuse("SHAPE", `on ne[${index}] the kernel spans ${receptiveField(window, axis)} elements, but ${has}`);
}

const SPATIAL_NAMES = ["length", "width, height", "width, height, depth"];

/** Checks `[outputs, channels / groups, ...kernel]` against `[batch, channels, ...]`, in the terms of `ne`. */
export function checkedConvWindow(kernel: Node, data: Node, params: ConvParams, groups = 1): SlidingWindow {
  checkReal("the data", data);
  const fits = (a: Shape, b: Shape): boolean =>
    b[1] === a[1] * groups && slack(b, slidingWindow(a.slice(2), params)).every((distance) => distance >= 0);
  const [a, b] = [kernel.shape, data.shape];
  if (fits(a, b)) return convWindow(b, a.slice(2), params);

  const reversed = (name: string, shape: Shape): string =>
    ` The ${name}'s axes look reversed: did you mean ${formatNe(shape.toReversed())}? ne is innermost first, the reverse of a shape in PyTorch or NumPy.`;
  let hint = "";
  if (fits(a, b.toReversed())) hint = reversed("data", b);
  else if (fits(a.toReversed(), b)) hint = reversed("kernel", a);
  const window = slidingWindow(a.slice(2), params);
  const hasOutput = slack(b, window).every((distance, axis) => distance > -window.stride[axis]);
  // With a long stride, C would take a reversed signal for a batch of single samples.
  const isReversedSignal = b.length === 3 && b[2] === 1 && fits(a, b.toReversed());
  const channelsMatch = b[1] === a[1] * groups;
  if (channelsMatch && hasOutput && !isReversedSignal) return convWindow(b, a.slice(2), params);

  const reason = channelsMatch
    ? `a kernel of ${a.slice(2).reverse().join(" x ")} does not fit into ${b.slice(2).reverse().join(" x ")}`
    : `the data has ${b[1]} channels, and the kernel expects ${a[1] * groups}`;
  const spatial = SPATIAL_NAMES[b.length - 3];
  refuse(
    "SHAPE",
    `kernel ${formatNe(a)} and data ${formatNe(b)} do not fit: ${reason}. The kernel is ne[${spatial}, channels, outputs], and the data ne[${spatial}, channels, batch].${hint}`,
  );
}
