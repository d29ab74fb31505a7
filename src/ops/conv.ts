// Convolutions with PyTorch's arguments and checks.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { denseStrides, formatShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { apply, type Op } from "../graph/node.js";
import { accumulator } from "./cast.js";
import { checkReal } from "./checks.js";
import { add } from "./elementwise.js";
import { padConstant } from "./rearrange.js";
import { sum } from "./reduce.js";
import {
  checkSpatialRank,
  cropPadding,
  fitError,
  outputSize,
  type PerAxis,
  perAxis,
  receptiveField,
  type SlidingSettings,
  type SlidingWindow,
  slidingWindow,
} from "./sliding.js";
import { asStrided, asStridedScatter } from "./strided.js";
import { flip, full, reshape, squeeze, transpose, unsqueeze } from "./views.js";

export interface ConvolutionSettings extends SlidingSettings {
  readonly groups?: number;
  readonly bias?: Node;
}

const SPATIAL_NAMES = ["length", "height, width", "depth, height, width"];

/** Why these shapes cannot be convolved, if they cannot. */
function shapeMismatch(input: Shape, weight: Shape, axes: number, settings: ConvolutionSettings): string | undefined {
  const { groups = 1 } = settings;
  if (weight.length !== axes + 2 || weight.slice(2).includes(0))
    return `the weight needs ${axes + 2} axes, and a kernel`;
  if (input.length !== axes + 1 && input.length !== axes + 2) return `the input needs ${axes + 1} or ${axes + 2} axes`;
  const channels = input[input.length - axes - 1];
  if (channels !== weight[1] * groups)
    return `the input has ${channels} channels, and the weight expects ${weight[1] * groups}`;
  if (weight[0] % groups !== 0) return `${weight[0]} output channels do not divide into ${groups} groups`;
  return fitError(input, slidingWindow(weight.slice(2), settings));
}

function checkShapes(input: Shape, weight: Shape, axes: number, settings: ConvolutionSettings): void {
  const reason = shapeMismatch(input, weight, axes, settings);
  if (reason === undefined) return;
  const works = (a: Shape, b: Shape): boolean => shapeMismatch(a, b, axes, settings) === undefined;
  const reversed = (name: string, shape: Shape): string =>
    ` The ${name}'s axes look reversed: did you mean ${formatShape(shape.toReversed())}? Shapes here are outermost first, as in PyTorch, while ggml's ne is innermost first.`;
  let hint = "";
  if (works(input.toReversed(), weight)) hint = reversed("input", input);
  else if (works(input, weight.toReversed())) hint = reversed("weight", weight);
  const spatial = SPATIAL_NAMES[axes - 1];
  refuse(
    "SHAPE",
    `input ${formatShape(input)} and weight ${formatShape(weight)} do not fit: ${reason}. The input is [batch, channels, ${spatial}], and the weight [outputs, channels / groups, ${spatial}].${hint}`,
  );
}

function checkOperands(input: Node, weight: Node, { groups = 1 }: ConvolutionSettings): number {
  checkReal("the input", input);
  checkReal("the weight", weight);
  return checkInteger("groups", groups, 1);
}

/** PyTorch's conv1d, conv2d and conv3d. */
export function convNd(axes: number, input: Node, weight: Node, settings: ConvolutionSettings): Node {
  const groups = checkOperands(input, weight, settings);
  checkShapes(input.shape, weight.shape, axes, settings);
  if (input.rank === axes + 1) return squeeze(convNd(axes, unsqueeze(input, 0), weight, settings), 0);
  checkBias(settings.bias, weight.shape[0]);
  return conv(input, weight, slidingWindow(weight.shape.slice(2), settings), groups, settings.bias);
}

export interface TransposedSettings extends ConvolutionSettings {
  readonly padding?: PerAxis;
  readonly outputPadding?: PerAxis;
}

/** PyTorch's conv_transpose1d and conv_transpose2d. */
export function convTransposeNd(axes: number, input: Node, weight: Node, settings: TransposedSettings): Node {
  const groups = checkOperands(input, weight, settings);
  checkSpatialRank(input, axes);
  const unfit = (reason: string): never =>
    refuse("SHAPE", `input ${formatShape(input.shape)} and weight ${formatShape(weight.shape)} do not fit: ${reason}`);
  const channels = input.shape[input.rank - axes - 1];
  if (weight.rank !== axes + 2 || weight.shape[0] !== channels || weight.shape.slice(2).includes(0))
    unfit(`the weight must be [${channels} channels, outputs / groups, ${SPATIAL_NAMES[axes - 1]}]`);
  if (channels % groups !== 0) unfit(`${channels} channels do not divide into ${groups} groups`);
  if (input.rank === axes + 1) return squeeze(convTransposeNd(axes, unsqueeze(input, 0), weight, settings), 0);

  const sides = perAxis("padding", settings.padding ?? 0, axes, 0);
  const extra = perAxis("outputPadding", settings.outputPadding ?? 0, axes, 0);
  const window = slidingWindow(weight.shape.slice(2), settings);
  if (extra.some((more, axis) => more >= Math.max(window.stride[axis], window.dilation[axis])))
    refuse("ARGUMENT", `outputPadding ${formatShape(extra)} must be smaller than the stride or the dilation`);
  const places = input.shape.slice(2);
  const extents = places.map((count, axis) => receptiveField(window, axis, count) - 2 * sides[axis] + extra[axis]);
  if ([...places, ...extents].some((extent) => extent < 1))
    unfit(`with padding ${formatShape(sides)}, nothing is left of the result`);
  // Output padding as large as the stride makes room for more places, which hold zeros.
  const filled = padConstant(
    input,
    extra.map((more, axis) => [0, Math.floor(more / window.stride[axis])]),
  );
  const shape = [input.shape[0], weight.shape[1] * groups, ...extents];
  checkBias(settings.bias, shape[1]);
  return addChannelBias(convTranspose(filled, weight, shape, window, groups), settings.bias);
}

function checkBias(bias: Node | undefined, outputs: number): void {
  if (bias !== undefined && (bias.rank !== 1 || bias.size !== outputs))
    refuse("SHAPE", `${outputs} output channels need a bias of shape [${outputs}], not ${formatShape(bias.shape)}`);
}

// The arithmetic of convolution, of its transpose and of its kernel's gradient. The derivatives of each are the other
// two. Callers have checked the shapes.

/** Where the stride is 1, padding may be negative, and then crops. */
export interface ConvAttrs {
  readonly window: SlidingWindow;
  readonly groups: number;
}

/** Its inputs are the images, the weight, and perhaps a bias. */
export const convOp: Op<ConvAttrs> = {
  name: "conv",
  kind: "opaque",
  infallible: true,
  infer: ([x, weight], { window }) => ({
    dtype: accumulator(x.dtype, weight.dtype),
    shape: [x.shape[0], weight.shape[0], ...outputSize(x.shape, window)],
  }),
  cost: ({ size, inputs: [, weight] }) => ({ flops: (2 * size * weight.size) / weight.shape[0] }),
  gradient: (g, { inputs: [x, weight, bias], attrs }) => [
    convTranspose(g, weight, x.shape, attrs.window, attrs.groups),
    squeeze(apply(convWeightGradientOp, [x, g], { ...attrs, parts: 1 }), 0),
    ...(bias ? [sum(g, [...g.shape.keys()].toSpliced(1, 1))] : []),
  ],
  reference: (out, inputs, { window, groups }) => referenceConv(out, inputs, window, groups),
};

export interface ConvWeightGradientAttrs extends ConvAttrs {
  /** The result's first axis holds so many terms of the gradient. Only a backend asks for more than one. */
  readonly parts: number;
}

/** Its inputs are the images, and the gradient of their correlation. */
export const convWeightGradientOp: Op<ConvWeightGradientAttrs> = {
  name: "convWeightGradient",
  kind: "opaque",
  infer: ([x, y], { window, groups, parts }) => ({
    dtype: accumulator(x.dtype, y.dtype),
    shape: [parts, y.shape[1], x.shape[1] / groups, ...window.kernel],
  }),
  cost: ({ shape, inputs: [, y] }) => ({ flops: 2 * y.size * elementCount(shape.slice(2)) }),
  gradient: (g, { inputs: [x, y], attrs: { window, groups } }) => [
    convTranspose(y, squeeze(g, 0), x.shape, window, groups),
    conv(x, squeeze(g, 0), window, groups),
  ],
  reference: (out, inputs, { window, groups }) => referenceWeightGradient(out, inputs, window, groups),
};

export function addChannelBias(x: Node, bias: Node | undefined): Node {
  return bias === undefined ? x : add(x, reshape(bias, x.shape.slice(1).fill(1, 1)));
}

/** `[batch, channels, ...]` and `[outputs, channels / groups, ...kernel]` give `[batch, outputs, ...placements]`. */
export function conv(x: Node, weight: Node, window: SlidingWindow, groups = 1, bias?: Node): Node {
  const attrs = { window, groups };
  const { dtype, shape } = convOp.infer([x, weight], attrs);
  if (x.size === 0 || weight.size === 0) return addChannelBias(full(shape, 0, dtype), bias);
  if (bias?.dtype === dtype) return apply(convOp, [x, weight, bias], attrs);
  return addChannelBias(apply(convOp, [x, weight], attrs), bias);
}

/** The transpose of `correlate` for an input of `shape`: each value adds its multiple of the kernel to a patch. */
export function convTranspose(values: Node, weight: Node, shape: Shape, window: SlidingWindow, groups = 1): Node {
  const { kernel, stride, padding } = window;
  const [outputs, channels] = [weight.shape[0] / groups, weight.shape[1]];
  const turned = transpose(reshape(weight, [groups, outputs, channels, ...kernel]), 1, 2);
  const turnedShape = [groups * channels, outputs, ...kernel];
  if (stride.some((step) => step > 1))
    return polyphaseConvTranspose(values, reshape(turned, turnedShape), shape, window, groups);

  const flipped = reshape(flip(turned, [...turned.shape.keys()].slice(3)), turnedShape);
  const margins = padding.map(([before, after], axis): [number, number] => {
    const margin = receptiveField(window, axis) - 1;
    return [margin - before, margin - after];
  });
  return conv(values, flipped, { ...window, padding: margins }, groups);
}

/** The `count` adjacent taps from `first`, each with those that follow it at intervals of `period`: `taps` in all. */
interface Phases {
  readonly first: number;
  readonly count: number;
  readonly taps: number;
  readonly period: number;
}

/** Taps that are a period apart reach the same elements of an axis, and no others do. */
function phasesOf({ kernel, stride, dilation }: SlidingWindow, axis: number): Phases[] {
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
function polyphaseConvTranspose(values: Node, weight: Node, shape: Shape, window: SlidingWindow, groups: number): Node {
  const { kernel, stride, dilation } = window;
  const choices = kernel.reduce(
    (heads: Phases[][], _, axis) => heads.flatMap((head) => phasesOf(window, axis).map((each) => [...head, each])),
    [[]],
  );
  const [perChannel, perOutput, ...perTap] = denseStrides(weight.shape);
  const fill = (base: Node, phases: Phases[]): Node => {
    const [counts, taps] = [phases.map(({ count }) => count), phases.map((each) => each.taps)];
    const flipped = asStrided(weight, {
      shape: [weight.shape[0], ...counts, weight.shape[1], ...taps],
      strides: [perChannel, ...perTap, perOutput, ...phases.map(({ period }, axis) => -period * perTap[axis])],
      offset: phases.reduce(
        (total, each, axis) => total + (each.first + (each.taps - 1) * each.period) * perTap[axis],
        0,
      ),
    });
    const gaps = phases.map(({ period }, axis) => Math.ceil((period * dilation[axis]) / stride[axis]));
    const part = conv(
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
    const layout = {
      shape: [shape[0], shape[1], ...counts, ...part.shape.slice(2)],
      strides: [perItem, perPlane, ...[dilation, stride].flatMap((by) => by.map((step, axis) => step * spatial[axis]))],
      offset: phases.reduce((total, { first }, axis) => total + first * dilation[axis] * spatial[axis], 0),
    };
    return asStridedScatter(base, reshape(part, layout.shape), layout);
  };
  return cropPadding(shape, window, (padded) => {
    const zeros = full(padded, 0, accumulator(values.dtype, weight.dtype));
    return values.size === 0 || weight.size === 0 ? zeros : choices.reduce(fill, zeros);
  });
}

// The plain implementations of a correlation and of its kernel's gradient.

/** For each place, the element of a channel that this tap lies over; -1 in the padding. */
function inputOffsets(tap: number, shape: Shape, window: SlidingWindow): number[] {
  const { kernel, stride, dilation, padding } = window;
  return outputSize(shape, window).reduce(
    (outer: number[], places, axis) => {
      const extent = shape[2 + axis];
      const first = (Math.floor(tap / elementCount(kernel.slice(axis + 1))) % kernel[axis]) * dilation[axis];
      const indices = Array.from({ length: places }, (_, place) => first + place * stride[axis] - padding[axis][0]);
      return outer.flatMap((row) => indices.map((i) => (row < 0 || i < 0 || i >= extent ? -1 : row * extent + i)));
    },
    [0],
  );
}

/** Visits each weight for each batch item, with what it meets at every place and the index of its first result. */
function forEachWeight(
  x: HostView,
  outputs: number,
  window: SlidingWindow,
  groups: number,
  visit: (weight: number, met: Float64Array, firstResult: number) => void,
): void {
  const [values, [batch, channels], area] = [x.read(), x.shape, elementCount(x.shape.slice(2))];
  const [taps, depth, perGroup] = [elementCount(window.kernel), channels / groups, outputs / groups];
  for (let tap = 0; tap < taps; tap++) {
    const elements = inputOffsets(tap, x.shape, window);
    const met = new Float64Array(elements.length);
    for (let plane = 0; plane < batch * channels; plane++) {
      for (let place = 0; place < met.length; place++)
        met[place] = elements[place] < 0 ? 0 : values[plane * area + elements[place]];
      const [item, group] = [Math.floor(plane / channels), Math.floor(plane / depth) % groups];
      for (let output = group * perGroup; output < (group + 1) * perGroup; output++)
        visit((output * depth + (plane % depth)) * taps + tap, met, (item * outputs + output) * met.length);
    }
  }
}

export function referenceConv(out: HostView, inputs: readonly HostView[], window: SlidingWindow, groups: number): void {
  const [weights, bias] = inputs.slice(1).map((input) => input.read());
  const [outputs, places] = [out.shape[1], elementCount(out.shape.slice(2))];
  const sums = new Float64Array(out.size);
  forEachWeight(inputs[0], outputs, window, groups, (weight, met, first) => {
    for (let place = 0; place < places; place++) sums[first + place] += weights[weight] * met[place];
  });
  out.write(bias ? sums.map((sum, index) => sum + bias[Math.floor(index / places) % outputs]) : sums);
}

export function referenceWeightGradient(
  out: HostView,
  [x, y]: readonly HostView[],
  window: SlidingWindow,
  groups: number,
): void {
  const [factors, sums] = [y.read(), new Float64Array(out.size)];
  forEachWeight(x, y.shape[1], window, groups, (weight, met, first) => {
    for (let place = 0; place < met.length; place++) sums[weight] += factors[first + place] * met[place];
  });
  out.write(sums);
}
