import type { Shape } from "../../../graph/layout.js";
import { apply, type Node } from "../../../graph/node.js";
import { convolution, type Geometry, gradientParts, type Images, weightGradient } from "../../../kernels/conv/index.js";
import { isWinogradWeight, suitsWinograd, winograd } from "../../../kernels/winograd/index.js";
import { cast, contiguous } from "../../../ops/cast.js";
import { type Correlation, correlateOp, type KernelGradient, kernelGradientOp } from "../../../ops/correlation.js";
import { sum } from "../../../ops/reduce.js";
import { placements } from "../../../ops/sliding.js";
import { reshape } from "../../../ops/views.js";
import { pointerTo, wholeBlocks } from "../../operands.js";
import type { Context, Rule } from "./context.js";

function geometryOf(input: Shape, outputs: number, { slide, groups }: Correlation): Geometry {
  const batch = { extent: input[0], places: input[0], taps: 1, stride: 1, dilation: 1, before: 0 };
  const spatial = placements(input, slide).map((places, axis) => ({
    extent: input[2 + axis],
    places,
    taps: slide.kernel[axis],
    stride: slide.stride[axis],
    dilation: slide.dilation[axis],
    before: slide.padding[axis][0],
  }));
  return { axes: [batch, ...spatial], groups, channels: input[1] / groups, outputs: outputs / groups };
}

function images(x: Node, context: Context): Images {
  return { pointer: pointerTo(x, context), strides: x.strides.toSpliced(1, 1), channelStride: x.strides[1] };
}

const inF32 = (x: Node): Node => cast(wholeBlocks(x), "f32");

export const correlateRule: Rule<Correlation> = {
  op: correlateOp,
  weight: {
    input: 1,
    wantsPacked: true,
    matrix({ inputs: [x, weight], attrs }) {
      const suits = isWinogradWeight(weight.shape) && suitsWinograd(geometryOf(x.shape, weight.shape[0], attrs));
      return suits ? reshape(weight, [weight.shape[0], -1]) : undefined;
    },
  },
  lower(node) {
    if (node.dtype !== "f32") return node;
    const [x, ...parameters] = node.inputs.map(inF32);
    return node.withInputs([x, ...parameters.map(contiguous)]);
  },
  supports: (node) => node.dtype === "f32",
  work(node, context) {
    const [x, weight, bias] = node.inputs;
    const problem = {
      ...geometryOf(x.shape, node.shape[1], node.attrs),
      x: images(x, context),
      weights: pointerTo(weight, context),
      bias: bias && pointerTo(bias, context),
      y: images(node, context),
    };
    const method = context.segment.isPacked(weight) ? winograd : convolution;
    return method(context.target, problem, context.threads);
  },
};

export const kernelGradientRule: Rule<KernelGradient> = {
  op: kernelGradientOp,
  lower(node, target) {
    if (node.dtype !== "f32") return node;
    const [x, y] = node.inputs.map(inF32);
    const parts = gradientParts(target, geometryOf(x.shape, y.shape[1], node.attrs)).length;
    const partial = apply(kernelGradientOp, [x, y], { ...node.attrs, parts });
    return parts === 1 ? partial : sum(partial, 0, true);
  },
  supports: (node) => node.dtype === "f32",
  work(node, context) {
    const [x, y] = node.inputs;
    const problem = {
      ...geometryOf(x.shape, y.shape[1], node.attrs),
      x: images(x, context),
      y: images(y, context),
      out: pointerTo(node, context),
    };
    return weightGradient(context.target, problem, context.threads);
  },
};
