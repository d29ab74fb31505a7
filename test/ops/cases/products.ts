import { type ConvolutionOptions, conv1d } from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

const convolving =
  (options: ConvolutionOptions): Case =>
  (x, weight, bias) =>
    conv1d(x, weight, { ...options, bias });

export const CASES: Record<string, Case> = {
  "matmul by its transpose": (x) => x.matmul(x.transpose()),
  "matmul transposed": (a, b) => a.matmul(b.transpose()),
  conv1d: convolving({}),
  "conv1d strided": convolving({ stride: 3, padding: 2 }),
  "conv1d dilated": convolving({ stride: 2, padding: 1, dilation: 3 }),
  "conv1d grouped": convolving({ groups: 2 }),
  "conv1d same": convolving({ padding: "same" }),
  "grad of conv1d": gradientOf((x, weight) => conv1d(x, weight, { padding: 1 }).square()),
};
