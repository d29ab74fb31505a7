// Convolution (strictly, cross-correlation) of any rank, in channels-first layout. There are three primitives: the
// convolution, its weight gradient, and the transposed convolution, which is also the input gradient. The VJPs of each are
// the other two. The transposed one decomposes into plain convolutions, one for each phase of the strides.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { denseStrides, formatShape, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { accumulator } from "./cast.js";
import { checkReal } from "./checks.js";
import { add } from "./elementwise.js";
import { empty } from "./leaves.js";
import { type Padding, padConstant } from "./rearrange.js";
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

export interface TransposedSettings extends ConvolutionSettings {
  readonly padding?: PerAxis;
  readonly outputPadding?: PerAxis;
}

/** PyTorch's conv1d, conv2d and conv3d. */
export function convNd(axes: number, input: Node, weight: Node, settings: ConvolutionSettings): Node {
  const groups = checkOperands(input, weight, settings);
  checkShapes(input.shape, weight.shape, axes, settings);
  if (input.rank === axes + 1) return squeeze(convNd(axes, unsqueeze(input, 0), weight, settings), 0);
  checkBias(settings.bias, weight.shape[0]);
  return conv(input, weight, slidingWindow(weight.shape.slice(2), settings), groups, settings.bias);
}

/** PyTorch's conv_transpose1d and conv_transpose2d. */
export function convTransposeNd(axes: number, input: Node, weight: Node, settings: TransposedSettings): Node {
  const groups = checkOperands(input, weight, settings);
  checkSpatialRank(input, axes);
  const fail = (reason: string): never =>
    refuse("SHAPE", `input ${formatShape(input.shape)} and weight ${formatShape(weight.shape)} do not fit: ${reason}`);
  const channels = input.shape[input.rank - axes - 1];
  if (weight.rank !== axes + 2 || weight.shape[0] !== channels || weight.shape.slice(2).includes(0))
    fail(`the weight must be [${channels} channels, outputs / groups, ${SPATIAL_NAMES[axes - 1]}]`);
  if (channels % groups !== 0) fail(`${channels} channels do not divide into ${groups} groups`);
  if (input.rank === axes + 1) return squeeze(convTransposeNd(axes, unsqueeze(input, 0), weight, settings), 0);

  const sides = perAxis("padding", settings.padding ?? 0, axes, 0);
  const extra = perAxis("outputPadding", settings.outputPadding ?? 0, axes, 0);
  const window = slidingWindow(weight.shape.slice(2), settings);
  if (extra.some((more, axis) => more >= Math.max(window.stride[axis], window.dilation[axis])))
    refuse("ARGUMENT", `outputPadding ${formatShape(extra)} must be smaller than the stride or the dilation`);
  const positions = input.shape.slice(2);
  const extents = positions.map((count, axis) => receptiveField(window, axis, count) - 2 * sides[axis] + extra[axis]);
  if ([...positions, ...extents].some((extent) => extent < 1))
    fail(`with padding ${formatShape(sides)}, nothing is left of the result`);
  // Output padding of a whole stride makes room for more input positions, which hold zeros.
  const trailing: Padding = extra.map((more, axis) => [0, Math.floor(more / window.stride[axis])]);
  const filled = padConstant(input, trailing);
  const shape = [input.shape[0], weight.shape[1] * groups, ...extents];
  checkBias(settings.bias, shape[1]);
  return addChannelBias(convTranspose(filled, weight, shape, window, groups), settings.bias);
}

function checkOperands(input: Node, weight: Node, { groups = 1 }: ConvolutionSettings): number {
  checkReal("the input", input);
  checkReal("the weight", weight);
  return checkInteger("groups", groups, 1);
}

const SPATIAL_NAMES = ["length", "height, width", "depth, height, width"];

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

/** The reason why these shapes cannot be convolved, or undefined if they can. */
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

function checkBias(bias: Node | undefined, outputs: number): void {
  if (bias !== undefined && (bias.rank !== 1 || bias.size !== outputs))
    refuse("SHAPE", `${outputs} output channels need a bias of shape [${outputs}], not ${formatShape(bias.shape)}`);
}

/** Where the stride is 1, padding may be negative, and then crops. */
export interface ConvAttrs {
  readonly window: SlidingWindow;
  readonly groups: number;
}

/** The inputs are the images, the weight, and an optional bias. */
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
    weightGradient(x, g, attrs),
    ...(bias ? [sum(g, [...g.shape.keys()].toSpliced(1, 1))] : []),
  ],
  reference: (out, inputs, { window, groups }) => referenceConv(out, inputs, window, groups),
};

export interface ConvWeightGradientAttrs extends ConvAttrs {
  /** Split-K: the result's first axis holds this many partial sums. Only a backend asks for more than one. */
  readonly parts: number;
}

/** The inputs are the images, and the gradient of the convolution's output. */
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

function addChannelBias(x: Node, bias: Node | undefined): Node {
  return bias === undefined ? x : add(x, reshape(bias, x.shape.slice(1).fill(1, 1)));
}

/**
 * `[batch, channels, ...]` and `[outputs, channels / groups, ...kernel]` give `[batch, outputs, ...outputSize]`.
 * Callers have checked the shapes.
 */
export function conv(x: Node, weight: Node, window: SlidingWindow, groups = 1, bias?: Node): Node {
  const attrs = { window, groups };
  const { dtype, shape } = convOp.infer([x, weight], attrs);
  if (x.size === 0 || weight.size === 0) return addChannelBias(full(shape, 0, dtype), bias);
  if (bias?.dtype === dtype) return apply(convOp, [x, weight, bias], attrs);
  return addChannelBias(apply(convOp, [x, weight], attrs), bias);
}

/** The transpose of `conv` for an input of `shape`. */
function convTranspose(values: Node, weight: Node, shape: Shape, window: SlidingWindow, groups: number): Node {
  if (values.size === 0 || weight.size === 0) return full(shape, 0, accumulator(values.dtype, weight.dtype));
  return apply(convTransposeOp, [values, weight], { window, groups, shape });
}

export interface ConvTransposeAttrs extends ConvAttrs {
  /** Of the result, which is the input of the convolution that the other attributes describe. */
  readonly shape: Shape;
}

export const convTransposeOp: Op<ConvTransposeAttrs> = {
  name: "convTranspose",
  kind: "opaque",
  infallible: true,
  infer: ([y, weight], { shape }) => ({ dtype: accumulator(y.dtype, weight.dtype), shape }),
  cost: ({ inputs: [y, weight] }) => ({ flops: (2 * y.size * weight.size) / weight.shape[0] }),
  gradient: (g, { inputs: [y, weight], attrs: { window, groups } }) => [
    conv(g, weight, window, groups),
    weightGradient(g, y, { window, groups }),
  ],
  decompose: asPlainConvolutions,
};

function weightGradient(x: Node, y: Node, attrs: ConvAttrs): Node {
  return squeeze(apply(convWeightGradientOp, [x, y], { ...attrs, parts: 1 }), 0);
}

/** At stride 1, the transpose is one convolution with the flipped weight. */
function asPlainConvolutions([values, weight]: readonly Node[], { shape, window, groups }: ConvTransposeAttrs): Node {
  const { kernel, stride, padding } = window;
  const [outputs, channels] = [weight.shape[0] / groups, weight.shape[1]];
  const swapped = transpose(reshape(weight, [groups, outputs, channels, ...kernel]), 1, 2);
  const swappedShape = [groups * channels, outputs, ...kernel];
  if (stride.some((step) => step > 1))
    return polyphaseConvTranspose(values, reshape(swapped, swappedShape), shape, window, groups);

  const flipped = reshape(flip(swapped, [...swapped.shape.keys()].slice(3)), swappedShape);
  const margins = padding.map(([before, after], axis): [number, number] => {
    const margin = receptiveField(window, axis) - 1;
    return [margin - before, margin - after];
  });
  return conv(values, flipped, { ...window, padding: margins }, groups);
}

/** `count` adjacent phases of one axis, from `first`. Each has `taps` taps, which are `period` apart in the kernel. */
interface PhaseGroup {
  readonly first: number;
  readonly count: number;
  readonly taps: number;
  readonly period: number;
}

/** Groups an axis's taps into phases. Two taps write to the same elements only if they are whole periods apart. */
function phasesOf({ kernel, stride, dilation }: SlidingWindow, axis: number): PhaseGroup[] {
  let period = 1;
  while (period < kernel[axis] && (period * dilation[axis]) % stride[axis] !== 0) period++;
  const group = (first: number, count: number): PhaseGroup => {
    return { first, count, taps: Math.ceil((kernel[axis] - first) / period), period };
  };
  if (dilation[axis] > 1) return Array.from({ length: period }, (_, first) => group(first, 1));
  const longer = kernel[axis] % period;
  return [group(0, longer), group(longer, period - longer)].filter(({ count }) => count > 0);
}

/**
 * Polyphase decomposition: each phase of the strides is a convolution with its own taps, so no inserted zeros are
 * multiplied. Phases with equally many taps share one convolution, as extra output channels. The weight is `[channels,
 * outputs / groups, ...kernel]`.
 */
function polyphaseConvTranspose(values: Node, weight: Node, shape: Shape, window: SlidingWindow, groups: number): Node {
  const { kernel, stride, dilation } = window;
  const phaseGroups = kernel.reduce(
    (heads: PhaseGroup[][], _, axis) => heads.flatMap((head) => phasesOf(window, axis).map((each) => [...head, each])),
    [[]],
  );
  const [perChannel, perOutput, ...perTap] = denseStrides(weight.shape);
  const gapsOf = (phases: PhaseGroup[]): number[] =>
    phases.map(({ period }, axis) => Math.ceil((period * dilation[axis]) / stride[axis]));
  /** The outputs of a phase's full convolution on each axis, as `[start, end]`. */
  const reachOf = (phases: PhaseGroup[]): Padding =>
    gapsOf(phases).map((gap, axis) => [0, values.shape[2 + axis] + (phases[axis].taps - 1) * gap]);
  /** Writes these outputs of the phases to `base`, which lacks `cropped` elements at the start of each axis. */
  const writePhases = (base: Node, phases: PhaseGroup[], outputs: Padding, cropped: readonly number[]): Node => {
    const [counts, taps] = [phases.map(({ count }) => count), phases.map((each) => each.taps)];
    const lastTaps = phases.map((each) => each.first + (each.taps - 1) * each.period);
    const flipped = asStrided(weight, {
      shape: [weight.shape[0], ...counts, weight.shape[1], ...taps],
      strides: [perChannel, ...perTap, perOutput, ...phases.map(({ period }, axis) => -period * perTap[axis])],
      offset: lastTaps.reduce((total, tap, axis) => total + tap * perTap[axis], 0),
    });
    const gaps = gapsOf(phases);
    const padding: Padding = outputs.map(([start, end], axis) => [
      (taps[axis] - 1) * gaps[axis] - start,
      end - values.shape[2 + axis],
    ]);
    const phaseWindow = { kernel: taps, stride: taps.map(() => 1), dilation: gaps, padding };
    const part = conv(values, reshape(flipped, [-1, weight.shape[1], ...taps]), phaseWindow, groups);
    const [perItem, perPlane, ...spatial] = denseStrides(base.shape);
    const corner = phases.map(
      ({ first }, axis) => first * dilation[axis] + outputs[axis][0] * stride[axis] - cropped[axis],
    );
    const layout = {
      shape: [shape[0], shape[1], ...counts, ...part.shape.slice(2)],
      strides: [perItem, perPlane, ...[dilation, stride].flatMap((by) => by.map((step, axis) => step * spatial[axis]))],
      offset: corner.reduce((total, index, axis) => total + index * spatial[axis], 0),
    };
    return asStridedScatter(base, reshape(part, layout.shape), layout);
  };

  const dtype = accumulator(values.dtype, weight.dtype);
  // Phases that share a convolution would each be cropped differently, so those go to a padded result.
  if (phaseGroups.flat().some(({ count }) => count > 1)) {
    const write = (base: Node, phases: PhaseGroup[]): Node =>
      writePhases(
        base,
        phases,
        reachOf(phases),
        kernel.map(() => 0),
      );
    return cropPadding(shape, window, (padded) => phaseGroups.reduce(write, full(padded, 0, dtype)));
  }
  const cropped = window.padding.map(([before]) => before);
  const writes = phaseGroups.flatMap((phases) => {
    const outputs: Padding = phases.map(({ first }, axis) => {
      const outputAt = (index: number): number =>
        Math.ceil((index + cropped[axis] - first * dilation[axis]) / stride[axis]);
      return [outputAt(0), outputAt(shape[2 + axis])];
    });
    const isReached = reachOf(phases).every(
      ([, end], axis) => Math.max(0, outputs[axis][0]) < Math.min(end, outputs[axis][1]),
    );
    return isReached ? [{ phases, outputs }] : [];
  });
  const base = writes.length === elementCount(stride) ? empty(dtype, shape) : full(shape, 0, dtype);
  return writes.reduce((result, { phases, outputs }) => writePhases(result, phases, outputs, cropped), base);
}

function referenceConv(out: HostView, inputs: readonly HostView[], window: SlidingWindow, groups: number): void {
  const [weights, bias] = inputs.slice(1).map((input) => input.read());
  const [outputs, positions] = [out.shape[1], elementCount(out.shape.slice(2))];
  const sums = new Float64Array(out.size);
  forEachWeight(inputs[0], outputs, window, groups, (weight, column, first) => {
    for (let position = 0; position < positions; position++)
      sums[first + position] += weights[weight] * column[position];
  });
  out.write(bias ? sums.map((sum, index) => sum + bias[Math.floor(index / positions) % outputs]) : sums);
}

function referenceWeightGradient(
  out: HostView,
  [x, y]: readonly HostView[],
  window: SlidingWindow,
  groups: number,
): void {
  const [outputGradient, sums] = [y.read(), new Float64Array(out.size)];
  forEachWeight(x, y.shape[1], window, groups, (weight, column, first) => {
    for (let position = 0; position < column.length; position++)
      sums[weight] += outputGradient[first + position] * column[position];
  });
  out.write(sums);
}

/** Visits each weight for each batch item, with its input at every output position and its first output's index. */
function forEachWeight(
  x: HostView,
  outputs: number,
  window: SlidingWindow,
  groups: number,
  visit: (weight: number, column: Float64Array, firstOutput: number) => void,
): void {
  const [values, [batch, channels], area] = [x.read(), x.shape, elementCount(x.shape.slice(2))];
  const [taps, depth, perGroup] = [elementCount(window.kernel), channels / groups, outputs / groups];
  for (let tap = 0; tap < taps; tap++) {
    const offsets = inputOffsets(tap, x.shape, window);
    const column = new Float64Array(offsets.length);
    for (let plane = 0; plane < batch * channels; plane++) {
      for (let position = 0; position < column.length; position++)
        column[position] = offsets[position] < 0 ? 0 : values[plane * area + offsets[position]];
      const [item, group] = [Math.floor(plane / channels), Math.floor(plane / depth) % groups];
      for (let output = group * perGroup; output < (group + 1) * perGroup; output++)
        visit((output * depth + (plane % depth)) * taps + tap, column, (item * outputs + output) * column.length);
    }
  }
}

/** For each output position, the offset in a channel of the input element under this tap; -1 in the padding. */
function inputOffsets(tap: number, shape: Shape, window: SlidingWindow): number[] {
  const { kernel, stride, dilation, padding } = window;
  return outputSize(shape, window).reduce(
    (outer: number[], positions, axis) => {
      const extent = shape[2 + axis];
      const first = (Math.floor(tap / elementCount(kernel.slice(axis + 1))) % kernel[axis]) * dilation[axis];
      const indices = Array.from({ length: positions }, (_, i) => first + i * stride[axis] - padding[axis][0]);
      return outer.flatMap((row) => indices.map((i) => (row < 0 || i < 0 || i >= extent ? -1 : row * extent + i)));
    },
    [0],
  );
}
