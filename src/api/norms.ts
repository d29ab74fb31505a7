import { checkOptions } from "../base/checks.js";
import * as norms from "../ops/norms.js";
import { build, nodeOf, optionalNodeOf, type Tensor } from "./tensor.js";

export interface NormOptions {
  readonly weight?: Tensor;
  readonly bias?: Tensor;
  /** Added to the mean square, under the root. The default is 1e-5. */
  readonly eps?: number;
}

function settingsOf(options: NormOptions): [eps: number, affine: norms.Affine] {
  const { weight, bias, eps = 1e-5 } = checkOptions(options, ["weight", "bias", "eps"]);
  return [eps, { weight: optionalNodeOf(weight, "weight"), bias: optionalNodeOf(bias, "bias") }];
}

function norm(name: "rmsNorm" | "layerNorm", x: Tensor, options: NormOptions): Tensor {
  return build(name, () => {
    const [eps, affine] = settingsOf(options);
    return norms.normalize(nodeOf(x, "the input"), eps, name === "layerNorm", affine);
  });
}

/** Scales the last axis to a root mean square of 1. */
export function rmsNorm(x: Tensor, options: NormOptions = {}): Tensor {
  return norm("rmsNorm", x, options);
}

/** Shifts and scales the last axis to a mean of 0 and a variance of 1. */
export function layerNorm(x: Tensor, options: NormOptions = {}): Tensor {
  return norm("layerNorm", x, options);
}

/** Layer norm over each group of neighbouring channels of `[batch, channels, ...]`. Weight and bias are `[channels]`. */
export function groupNorm(x: Tensor, groups: number, options: NormOptions = {}): Tensor {
  return build("groupNorm", () => norms.groupNorm(nodeOf(x, "the input"), groups, ...settingsOf(options)));
}

/**
 * Batch norm over `[batch, channels, ...]`, with a mean and a variance for each channel: the running ones of a trained
 * model, or, to train, the batch's own. Weight and bias are `[channels]` too.
 */
export function batchNorm(x: Tensor, mean: Tensor, variance: Tensor, options: NormOptions = {}): Tensor {
  return build("batchNorm", () =>
    norms.batchNorm(
      nodeOf(x, "the input"),
      nodeOf(mean, "the mean"),
      nodeOf(variance, "the variance"),
      ...settingsOf(options),
    ),
  );
}

export interface L2NormalizeOptions {
  /** The default is the last. */
  readonly axis?: number;
  /** The least length to divide by. The default is 1e-12. */
  readonly eps?: number;
}

/** Scales vectors to a Euclidean length of 1, as PyTorch's `normalize` does. */
export function l2Normalize(x: Tensor, options: L2NormalizeOptions = {}): Tensor {
  return build("l2Normalize", () => {
    const { axis = -1, eps = 1e-12 } = checkOptions(options, ["axis", "eps"]);
    return norms.l2Normalize(nodeOf(x, "the input"), axis, eps);
  });
}
