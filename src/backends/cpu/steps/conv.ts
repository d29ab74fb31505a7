// How the CPU backends compute a convolution and its two gradients: by the direct kernels, by Winograd's method for a
// packed weight, or as a batch-reduce GEMM on small maps.
import { isDense } from "../../../graph/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import { depthwiseConvolution, suitsDepthwise } from "../../../kernels/conv/depthwise.js";
import { convolution } from "../../../kernels/conv/forward.js";
import { gradientParts, weightGradient } from "../../../kernels/conv/gradient.js";
import type { ConvGeometry, ImageTensor } from "../../../kernels/conv/problem.js";
import { smallMapConvolution, suitsSmallMaps } from "../../../kernels/conv/small-maps.js";
import type { Target } from "../../../kernels/language/emitter.js";
import { mergeWork } from "../../../kernels/task.js";
import { isWinogradWeight, suitsWinograd, winograd } from "../../../kernels/winograd/plan.js";
import { cast, contiguous } from "../../../ops/cast.js";
import {
  type ConvAttrs,
  type ConvTransposeAttrs,
  type ConvWeightGradientAttrs,
  convOp,
  convTransposeOp,
  convWeightGradientOp,
} from "../../../ops/conv.js";
import { convByMatmul, weightGradientByMatmul } from "../../../ops/im2col.js";
import { sum } from "../../../ops/reduce.js";
import { reshape } from "../../../ops/views.js";
import { blockAligned, convGeometry, pointerTo } from "../../operands.js";
import type { CpuRule, StepContext } from "./context.js";

function imageTensor(x: Node, context: StepContext): ImageTensor {
  return { pointer: pointerTo(x, context), strides: x.strides.toSpliced(1, 1), channelStride: x.strides[1] };
}

const inF32 = (x: Node): Node => cast(blockAligned(x), "f32");

const hasDenseMaps = (x: Node): boolean => isDense({ shape: x.shape.slice(2), strides: x.strides.slice(2), offset: 0 });
const withDenseMaps = (x: Node): Node => (hasDenseMaps(x) ? x : contiguous(x));

/** The method for small maps that beats the direct kernel, if one does. */
function smallMapMethod(
  target: Target,
  geometry: ConvGeometry,
  result: "x" | "y",
): typeof depthwiseConvolution | undefined {
  if (suitsDepthwise(target, geometry, result)) return depthwiseConvolution;
  return suitsSmallMaps(target, geometry, result) ? smallMapConvolution : undefined;
}

const convRule: CpuRule<ConvAttrs> = {
  op: convOp,
  weight: {
    input: 1,
    wantsPacked: true,
    matrix({ inputs: [x, weight], attrs }) {
      const suits = isWinogradWeight(weight.shape) && suitsWinograd(convGeometry(x.shape, weight.shape[0], attrs));
      return suits ? reshape(weight, [weight.shape[0], -1]) : undefined;
    },
  },
  composeF64: convByMatmul,
  lower(node, target) {
    const [x, ...parameters] = node.inputs.map(inF32);
    const method = smallMapMethod(target, convGeometry(x.shape, node.shape[1], node.attrs), "y");
    return node.withInputs([method ? withDenseMaps(x) : x, ...parameters.map(contiguous)]);
  },
  supports: (node) => node.dtype === "f32",
  tiling: ({ shape }) => ({ shape }),
  work(node, context, epilogue) {
    const [x, weight, bias] = node.inputs;
    const problem = {
      ...convGeometry(x.shape, node.shape[1], node.attrs),
      x: imageTensor(x, context),
      weights: pointerTo(weight, context),
      bias: bias && pointerTo(bias, context),
      y: imageTensor(node, context),
      epilogue,
    };
    const { target, threads } = context;
    if (context.segment.isPacked(weight)) return winograd(target, problem, threads);
    return (
      smallMapMethod(target, problem, "y")?.(target, problem, "y", threads) ?? convolution(target, problem, threads)
    );
  },
};

/** Larger maps take the op's decomposition into plain convolutions. */
const transposeRule: CpuRule<ConvTransposeAttrs> = {
  op: convTransposeOp,
  lower(node, target) {
    const geometry = convGeometry(node.shape, node.inputs[0].shape[1], node.attrs);
    if (node.dtype !== "f32" || !smallMapMethod(target, geometry, "x")) return node;
    const [y, weight] = node.inputs.map(inF32);
    return apply(smallTransposeOp, [withDenseMaps(y), contiguous(weight)], node.attrs);
  },
  supports: () => false,
  work: () => mergeWork([]),
};

const smallTransposeOp: Op<ConvTransposeAttrs> = { ...convTransposeOp, decompose: undefined };

const smallTransposeRule: CpuRule<ConvTransposeAttrs> = {
  op: smallTransposeOp,
  supports: () => true,
  tiling: ({ shape }) => ({ shape }),
  work(node, context, epilogue) {
    const [y, weight] = node.inputs;
    const problem = {
      ...convGeometry(node.shape, y.shape[1], node.attrs),
      x: imageTensor(node, context),
      weights: pointerTo(weight, context),
      y: imageTensor(y, context),
      epilogue,
    };
    const method = smallMapMethod(context.target, problem, "x") as typeof depthwiseConvolution;
    return method(context.target, problem, "x", context.threads);
  },
};

const weightGradientRule: CpuRule<ConvWeightGradientAttrs> = {
  op: convWeightGradientOp,
  composeF64: weightGradientByMatmul,
  lower(node, target) {
    const [x, y] = node.inputs.map(inF32);
    const geometry = convGeometry(x.shape, y.shape[1], node.attrs);
    if (suitsSmallMaps(target, geometry, "weights")) return node.withInputs([x, y].map(withDenseMaps));
    const parts = gradientParts(target, geometry).length;
    const partial = apply(convWeightGradientOp, [x, y], { ...node.attrs, parts });
    return parts === 1 ? partial : sum(partial, 0, true);
  },
  supports: (node) => node.dtype === "f32",
  work(node, context) {
    const [x, y] = node.inputs;
    const { target, threads } = context;
    const images = { x: imageTensor(x, context), y: imageTensor(y, context) };
    const problem = { ...convGeometry(x.shape, y.shape[1], node.attrs), ...images, weights: pointerTo(node, context) };
    if (suitsSmallMaps(target, problem, "weights")) return smallMapConvolution(target, problem, "weights", threads);
    return weightGradient(target, problem, threads);
  },
};

export const CONV_RULES: readonly CpuRule[] = [convRule, transposeRule, smallTransposeRule, weightGradientRule];
