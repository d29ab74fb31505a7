// Convolution, pooling and resizing. Inputs are `[batch, channels, ...spatial]`, and most may leave out the batch axis.
import { checkOptions } from "../base/checks.js";
import { convNd, convTransposeNd } from "../ops/conv.js";
import { adaptiveAveragePool, interpolate as interpolateNode } from "../ops/interpolate.js";
import { averagePool, maxPool } from "../ops/pooling.js";
import * as sliding from "../ops/sliding.js";
import { build, nodeOf, optionalNodeOf, type Tensor } from "./tensor.js";

/** One number for all spatial axes, or one for each. */
export type PerAxis = number | readonly number[];

export interface PatchOptions {
  readonly stride?: PerAxis;
  /**
   * Zeros on both sides of each axis, or `[before, after]` for an axis: a causal `conv1d` has `[[kernel - 1, 0]]`.
   * `"valid"` is none. `"same"` keeps the size, puts an odd zero after, and needs a stride of 1.
   */
  readonly padding?: PerAxis | readonly (number | readonly [before: number, after: number])[] | "same" | "valid";
  readonly dilation?: PerAxis;
}

export interface ConvolutionOptions extends PatchOptions {
  readonly groups?: number;
  readonly bias?: Tensor;
}

const PATCH_OPTIONS = ["stride", "padding", "dilation"] as const;

function buildConv(axes: number, x: Tensor, weight: Tensor, options: ConvolutionOptions): Tensor {
  return build(`conv${axes}d`, () => {
    options = checkOptions(options, [...PATCH_OPTIONS, "groups", "bias"]);
    const bias = optionalNodeOf(options.bias, "bias");
    return convNd(axes, nodeOf(x, "the input"), nodeOf(weight, "the weight"), { ...options, bias });
  });
}

/** The input is `[batch, channels, length]`, and the weight `[outputs, channels / groups, kernel]`. The result is f32. */
export function conv1d(x: Tensor, weight: Tensor, options: ConvolutionOptions = {}): Tensor {
  return buildConv(1, x, weight, options);
}

/** As `conv1d`, over `[batch, channels, height, width]`. */
export function conv2d(x: Tensor, weight: Tensor, options: ConvolutionOptions = {}): Tensor {
  return buildConv(2, x, weight, options);
}

/** As `conv1d`, over `[batch, channels, depth, height, width]`. */
export function conv3d(x: Tensor, weight: Tensor, options: ConvolutionOptions = {}): Tensor {
  return buildConv(3, x, weight, options);
}

export interface TransposedConvolutionOptions extends ConvolutionOptions {
  /** Cropped from both sides of each axis of the result. */
  readonly padding?: PerAxis;
  /** Added to the far side of each axis of the result. It must be smaller than the stride or the dilation. */
  readonly outputPadding?: PerAxis;
}

function buildConvTranspose(axes: number, x: Tensor, weight: Tensor, options: TransposedConvolutionOptions): Tensor {
  return build(`convTranspose${axes}d`, () => {
    options = checkOptions(options, [...PATCH_OPTIONS, "outputPadding", "groups", "bias"]);
    const bias = optionalNodeOf(options.bias, "bias");
    return convTransposeNd(axes, nodeOf(x, "the input"), nodeOf(weight, "the weight"), { ...options, bias });
  });
}

/** The input is `[batch, channels, length]`, and the weight `[channels, outputs / groups, kernel]`. The result is f32. */
export function convTranspose1d(x: Tensor, weight: Tensor, options: TransposedConvolutionOptions = {}): Tensor {
  return buildConvTranspose(1, x, weight, options);
}

/** As `convTranspose1d`, over `[batch, channels, height, width]`. */
export function convTranspose2d(x: Tensor, weight: Tensor, options: TransposedConvolutionOptions = {}): Tensor {
  return buildConvTranspose(2, x, weight, options);
}

export interface PoolOptions {
  /** By default, the kernel's size. */
  readonly stride?: PerAxis;
  /** On both sides of each axis; at most half of the kernel's size. */
  readonly padding?: PerAxis;
  /** Rounds the output size up, which keeps a last window that overhangs the input. */
  readonly ceilMode?: boolean;
}

export interface MaxPoolOptions extends PoolOptions {
  readonly dilation?: PerAxis;
}

export interface AvgPoolOptions extends PoolOptions {
  /** Whether the padding's zeros count towards the mean. The default is true. */
  readonly countIncludePad?: boolean;
}

function buildMaxPool(axes: number, x: Tensor, kernel: PerAxis, options: MaxPoolOptions): Tensor {
  return build(`maxPool${axes}d`, () => {
    options = checkOptions(options, [...PATCH_OPTIONS, "ceilMode"]);
    return maxPool(axes, nodeOf(x, "the input"), kernel, options);
  });
}

/** The maximum of each window of the last axis. In a tie, the first element takes the gradient. */
export function maxPool1d(x: Tensor, kernel: PerAxis, options: MaxPoolOptions = {}): Tensor {
  return buildMaxPool(1, x, kernel, options);
}

/** As `maxPool1d`, over the last two axes. */
export function maxPool2d(x: Tensor, kernel: PerAxis, options: MaxPoolOptions = {}): Tensor {
  return buildMaxPool(2, x, kernel, options);
}

/** As `maxPool1d`, over the last three axes. */
export function maxPool3d(x: Tensor, kernel: PerAxis, options: MaxPoolOptions = {}): Tensor {
  return buildMaxPool(3, x, kernel, options);
}

function buildAvgPool(axes: number, x: Tensor, kernel: PerAxis, options: AvgPoolOptions): Tensor {
  return build(`avgPool${axes}d`, () => {
    options = checkOptions(options, ["stride", "padding", "ceilMode", "countIncludePad"]);
    return averagePool(axes, nodeOf(x, "the input"), kernel, options);
  });
}

/** The mean of each window of the last axis. */
export function avgPool1d(x: Tensor, kernel: PerAxis, options: AvgPoolOptions = {}): Tensor {
  return buildAvgPool(1, x, kernel, options);
}

/** The mean of each window of the last two axes. */
export function avgPool2d(x: Tensor, kernel: PerAxis, options: AvgPoolOptions = {}): Tensor {
  return buildAvgPool(2, x, kernel, options);
}

/** The mean of each window of the last three axes. */
export function avgPool3d(x: Tensor, kernel: PerAxis, options: AvgPoolOptions = {}): Tensor {
  return buildAvgPool(3, x, kernel, options);
}

/** Means over windows that are chosen to give the last axis this size. */
export function adaptiveAvgPool1d(x: Tensor, size: PerAxis): Tensor {
  return build("adaptiveAvgPool1d", () => adaptiveAveragePool(1, nodeOf(x, "the input"), size));
}

/** Means over windows that are chosen to give the last two axes this size. */
export function adaptiveAvgPool2d(x: Tensor, size: PerAxis): Tensor {
  return build("adaptiveAvgPool2d", () => adaptiveAveragePool(2, nodeOf(x, "the input"), size));
}

/** Means over windows that are chosen to give the last three axes this size. */
export function adaptiveAvgPool3d(x: Tensor, size: PerAxis): Tensor {
  return build("adaptiveAvgPool3d", () => adaptiveAveragePool(3, nodeOf(x, "the input"), size));
}

export interface InterpolateOptions {
  /** The spatial size of the result. Give this or `scaleFactor`. */
  readonly size?: PerAxis;
  readonly scaleFactor?: PerAxis;
  /** The default is `"nearest"`. */
  readonly mode?: "nearest" | "nearest-exact" | "linear" | "bilinear" | "trilinear" | "bicubic" | "area";
  /** Aligns the centres of the corner elements, and not their outer edges. */
  readonly alignCorners?: boolean;
  /** Widens the filter when shrinking, as Pillow does. */
  readonly antialias?: boolean;
}

/** Resizes every axis after the batch and the channels. */
export function interpolate(x: Tensor, options: InterpolateOptions): Tensor {
  return build("interpolate", () => {
    options = checkOptions(options, ["size", "scaleFactor", "mode", "alignCorners", "antialias"]);
    return interpolateNode(nodeOf(x, "the input"), options);
  });
}

/** im2col: the patches of `[batch, channels, height, width]` as `[batch, channels * kernel elements, patches]`. */
export function unfold(x: Tensor, kernel: PerAxis, options: PatchOptions = {}): Tensor {
  return build("unfold", () => sliding.unfold(nodeOf(x, "the input"), kernel, checkOptions(options, PATCH_OPTIONS)));
}

/** col2im: the transpose of `unfold`, for an image of this size. Overlapping patches are summed. */
export function fold(columns: Tensor, size: PerAxis, kernel: PerAxis, options: PatchOptions = {}): Tensor {
  return build("fold", () =>
    sliding.fold(nodeOf(columns, "the columns"), size, kernel, checkOptions(options, PATCH_OPTIONS)),
  );
}
