// Convolutions with PyTorch's arguments and checks.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { formatShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { padConstant } from "./assemble.js";
import { checkReal } from "./checks.js";
import { addChannelBias, correlate, spread } from "./correlation.js";
import { checkSpatialRank, misfit, type PerAxis, perAxis, reach, type SlidingSettings, sliding } from "./sliding.js";
import { squeeze, unsqueeze } from "./views.js";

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
  return misfit(input, sliding(weight.slice(2), settings));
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

function checkOperands(input: Node, weight: Node, { groups = 1 }: ConvolutionSettings): number {
  checkReal("the input", input);
  checkReal("the weight", weight);
  return checkInteger("groups", groups, 1);
}

/** PyTorch's conv1d, conv2d and conv3d. */
export function convolve(axes: number, input: Node, weight: Node, settings: ConvolutionSettings): Node {
  const groups = checkOperands(input, weight, settings);
  checkShapes(input.shape, weight.shape, axes, settings);
  if (input.rank === axes + 1) return squeeze(convolve(axes, unsqueeze(input, 0), weight, settings), 0);
  checkBias(settings.bias, weight.shape[0]);
  return correlate(input, weight, sliding(weight.shape.slice(2), settings), groups, settings.bias);
}

export interface TransposedSettings extends ConvolutionSettings {
  readonly padding?: PerAxis;
  readonly outputPadding?: PerAxis;
}

/** PyTorch's conv_transpose1d and conv_transpose2d. */
export function convolveTransposed(axes: number, input: Node, weight: Node, settings: TransposedSettings): Node {
  const groups = checkOperands(input, weight, settings);
  checkSpatialRank(input, axes);
  const unfit = (reason: string): never =>
    refuse("SHAPE", `input ${formatShape(input.shape)} and weight ${formatShape(weight.shape)} do not fit: ${reason}`);
  const channels = input.shape[input.rank - axes - 1];
  if (weight.rank !== axes + 2 || weight.shape[0] !== channels || weight.shape.slice(2).includes(0))
    unfit(`the weight must be [${channels} channels, outputs / groups, ${SPATIAL_NAMES[axes - 1]}]`);
  if (channels % groups !== 0) unfit(`${channels} channels do not divide into ${groups} groups`);
  if (input.rank === axes + 1) return squeeze(convolveTransposed(axes, unsqueeze(input, 0), weight, settings), 0);

  const sides = perAxis("padding", settings.padding ?? 0, axes, 0);
  const extra = perAxis("outputPadding", settings.outputPadding ?? 0, axes, 0);
  const slide = sliding(weight.shape.slice(2), settings);
  if (extra.some((more, axis) => more >= Math.max(slide.stride[axis], slide.dilation[axis])))
    refuse("ARGUMENT", `outputPadding ${formatShape(extra)} must be smaller than the stride or the dilation`);
  const places = input.shape.slice(2);
  const extents = places.map((count, axis) => reach(slide, axis, count) - 2 * sides[axis] + extra[axis]);
  if ([...places, ...extents].some((extent) => extent < 1))
    unfit(`with padding ${formatShape(sides)}, nothing is left of the result`);
  // Output padding as large as the stride makes room for more places, which hold zeros.
  const filled = padConstant(
    input,
    extra.map((more, axis) => [0, Math.floor(more / slide.stride[axis])]),
  );
  const shape = [input.shape[0], weight.shape[1] * groups, ...extents];
  checkBias(settings.bias, shape[1]);
  return addChannelBias(spread(filled, weight, shape, slide, groups), settings.bias);
}

function checkBias(bias: Node | undefined, outputs: number): void {
  if (bias !== undefined && (bias.rank !== 1 || bias.size !== outputs))
    refuse("SHAPE", `${outputs} output channels need a bias of shape [${outputs}], not ${formatShape(bias.shape)}`);
}
