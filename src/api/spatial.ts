import { convolve } from "../ops/convolution.js";
import { checkOptions } from "./options.js";
import { build, nodeOf, optionalNodeOf, type Tensor } from "./tensor.js";

export interface ConvolutionOptions {
  readonly stride?: number | readonly number[];
  /** Zeros on both sides of each axis. `"same"` keeps the size, and needs a stride of 1. */
  readonly padding?: number | readonly number[] | "same";
  readonly dilation?: number | readonly number[];
  readonly groups?: number;
  readonly bias?: Tensor;
}

function convolution(axes: number, x: Tensor, weight: Tensor, options: ConvolutionOptions): Tensor {
  return build(`conv${axes}d`, () => {
    const { bias, ...rest } = checkOptions(options, "stride", "padding", "dilation", "groups", "bias");
    return convolve(axes, nodeOf(x, "the input"), nodeOf(weight, "the weight"), {
      ...rest,
      bias: optionalNodeOf(bias, "bias"),
    });
  });
}

/** The input is `[batch, channels, length]`, and the weight `[outputs, channels / groups, kernel]`. The result is f32. */
export function conv1d(x: Tensor, weight: Tensor, options: ConvolutionOptions = {}): Tensor {
  return convolution(1, x, weight, options);
}
