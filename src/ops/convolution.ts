import { elementCount } from "../dtypes/layout.js";
import { denseStrides, formatShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { refuse } from "../graph/origin.js";
import { add } from "./arithmetic.js";
import { type Padding, padConstant } from "./assemble.js";
import { checkInteger, checkReal } from "./checks.js";
import { dot } from "./matmul.js";
import { reshape, squeeze, transpose, unsqueeze } from "./views.js";
import { readWindow } from "./windows.js";

/** One number for all spatial axes, or one for each. */
export type PerAxis = number | readonly number[];

export interface SlidingSettings {
  readonly stride?: PerAxis;
  readonly padding?: PerAxis | "same";
  readonly dilation?: PerAxis;
}

/** How a kernel slides over the last axes of an input. */
export interface Sliding {
  readonly kernel: Shape;
  readonly stride: readonly number[];
  readonly dilation: readonly number[];
  readonly padding: Padding;
}

export function perAxis(name: string, value: PerAxis, axes: number, least: number): number[] {
  const list: readonly number[] = Array.isArray(value) ? value : new Array(axes).fill(value);
  if (list.length !== axes) refuse("ARGUMENT", `${name} needs one number or ${axes}, not ${formatShape(list)}`);
  return list.map((each) => checkInteger(name, each, least));
}

export function sliding(kernel: Shape, settings: SlidingSettings): Sliding {
  const stride = perAxis("stride", settings.stride ?? 1, kernel.length, 1);
  const dilation = perAxis("dilation", settings.dilation ?? 1, kernel.length, 1);
  if (settings.padding !== "same") {
    const sides = perAxis("padding", settings.padding ?? 0, kernel.length, 0);
    return { kernel, stride, dilation, padding: sides.map((side) => [side, side]) };
  }
  if (stride.some((step) => step !== 1)) refuse("ARGUMENT", 'padding "same" needs a stride of 1');
  const totals = kernel.map((extent, axis) => (extent - 1) * dilation[axis]);
  return { kernel, stride, dilation, padding: totals.map((total) => [Math.floor(total / 2), Math.ceil(total / 2)]) };
}

/** How many places the kernel takes on each axis; below 1 where it does not fit. */
export function placements(shape: Shape, { kernel, stride, dilation, padding }: Sliding): number[] {
  return shape.slice(-kernel.length).map((extent, axis) => {
    const room = extent + padding[axis][0] + padding[axis][1] - (kernel[axis] - 1) * dilation[axis];
    return Math.ceil(room / stride[axis]);
  });
}

/** A view of `[...leading, ...spatial]` as `[...leading, ...kernel, ...placements]`. */
export function patches(x: Node, slide: Sliding, fill = 0): Node {
  const padded = padConstant(x, slide.padding, fill);
  const leading = x.rank - slide.kernel.length;
  const strides = denseStrides(padded.shape);
  const scaled = (by: readonly number[]): number[] => by.map((factor, axis) => factor * strides[leading + axis]);
  return readWindow(padded, {
    shape: [...x.shape.slice(0, leading), ...slide.kernel, ...placements(x.shape, slide)],
    strides: [...strides.slice(0, leading), ...scaled(slide.dilation), ...scaled(slide.stride)],
    offset: 0,
  });
}

export interface ConvolutionSettings extends SlidingSettings {
  readonly groups?: number;
  readonly bias?: Node;
}

const SPATIAL_NAMES = ["length", "height, width", "depth, height, width"];

/** Why these shapes cannot be convolved, if they cannot. */
function mismatch(input: Shape, weight: Shape, axes: number, settings: ConvolutionSettings): string | undefined {
  const { groups = 1 } = settings;
  if (weight.length !== axes + 2 || weight.slice(2).includes(0))
    return `the weight needs ${axes + 2} axes, and a kernel`;
  if (input.length !== axes + 1 && input.length !== axes + 2) return `the input needs ${axes + 1} or ${axes + 2} axes`;
  const channels = input[input.length - axes - 1];
  if (channels !== weight[1] * groups)
    return `the input has ${channels} channels, and the weight expects ${weight[1] * groups}`;
  if (weight[0] % groups !== 0) return `${weight[0]} output channels do not divide into ${groups} groups`;
  const fits = placements(input, sliding(weight.slice(2), settings)).every((count) => count >= 1);
  return fits
    ? undefined
    : `a kernel of ${weight.slice(2).join(" x ")} does not fit into ${input.slice(-axes).join(" x ")}`;
}

function checkShapes(input: Shape, weight: Shape, axes: number, settings: ConvolutionSettings): void {
  const reason = mismatch(input, weight, axes, settings);
  if (reason === undefined) return;
  const works = (a: Shape, b: Shape): boolean => mismatch(a, b, axes, settings) === undefined;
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

/** PyTorch's conv1d, conv2d and conv3d: a product of the weight with a view of the input's patches. */
export function convolve(axes: number, input: Node, weight: Node, settings: ConvolutionSettings): Node {
  checkReal("the input", input);
  checkReal("the weight", weight);
  const groups = checkInteger("groups", settings.groups ?? 1, 1);
  checkShapes(input.shape, weight.shape, axes, settings);
  if (input.rank === axes + 1) return squeeze(convolve(axes, unsqueeze(input, 0), weight, settings), 0);

  const slide = sliding(weight.shape.slice(2), settings);
  const [batch, outputs, places] = [input.shape[0], weight.shape[0], placements(input.shape, slide)];
  const depth = elementCount(weight.shape.slice(1));
  const columns = reshape(patches(input, slide), [batch, groups, depth, elementCount(places)]);
  const products = dot(reshape(weight, [groups, outputs / groups, depth]), transpose(columns));
  return addChannelBias(reshape(products, [batch, outputs, ...places]), settings.bias);
}

export function addChannelBias(x: Node, bias: Node | undefined): Node {
  if (bias === undefined) return x;
  if (bias.rank !== 1 || bias.size !== x.shape[1]) {
    refuse(
      "SHAPE",
      `${x.shape[1]} output channels need a bias of shape [${x.shape[1]}], not ${formatShape(bias.shape)}`,
    );
  }
  return add(x, reshape(bias, x.shape.slice(1).fill(1, 1)));
}
