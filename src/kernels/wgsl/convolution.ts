// Convolution and its weight gradient on the GPU, as implicit GEMMs (gemm.ts): im2col happens while a tile is staged.
//
// Forward, there is one GEMM for each batch item and group: M is the output channels, N the output positions, and K a
// patch. For the gradient, N is a patch, and K runs over the batch items and positions.
import { elementCount } from "../../dtypes/layout.js";
import { type ConvGeometry, tapCount } from "../conv/problem.js";
import type { Operand } from "../task.js";
import { Accessor } from "./accessor.js";
import { type Dispatch, type DispatchContext, splitToFit } from "./dispatch.js";
import { tiledGemm } from "./gemm.js";
import { Shader } from "./shader.js";

/** The images are NCHW, with any strides. The other operands are dense. */
type Dense = Omit<Operand, "strides">;

/** The axes of both problems. A patch is a group's input channels and taps. The images' spatial axes follow. */
const [PART, ITEM, GROUP_AXIS, OUTPUT, POSITION, PATCH, CHANNEL] = [0, 1, 2, 3, 4, 5, 6];

function axesOf(geometry: ConvGeometry, parts: number, images: Operand) {
  const { groups, inChannels, outChannels } = geometry;
  const [batch, ...inputSize] = geometry.axes.map((axis) => axis.inputSize);
  const [items, patch] = [batch / parts, inChannels * tapCount(geometry)];
  const positions = elementCount(geometry.axes.slice(1).map((axis) => axis.outputSize));
  const shape = [parts, items, groups, outChannels, positions, patch, inChannels, ...inputSize];
  const over = (x: Dense, strides: number[]): Operand => ({ ...x, strides: shape.map((_, i) => strides[i] ?? 0) });
  const [itemStride, channelStride, ...spatial] = images.strides;
  const outer = [items * itemStride, itemStride, inChannels * channelStride];
  const perItem = groups * outChannels * positions;
  return {
    shape,
    images: over(images, [...outer, 0, 0, 0, channelStride, ...spatial]),
    asResult: (x: Dense): Operand => over(x, [items * perItem, perItem, outChannels * positions, positions, 1]),
    asWeight: (x: Dense): Operand => over(x, [groups * outChannels * patch, 0, outChannels * patch, patch, 0, 1]),
    asBias: (x: Dense): Operand => over(x, [0, 0, outChannels, 1]),
  };
}

/** Declares a function from an image's start, a position and an index in the patch to that input element, or zero. */
function declareIm2col(shader: Shader, images: Accessor, geometry: ConvGeometry): string {
  const axes = geometry.axes.slice(1);
  const [outputSize, kernel] = [axes.map((axis) => axis.outputSize), axes.map((axis) => axis.taps)];
  const position = shader.unravel("position", outputSize);
  const tap = shader.unravel("index", [geometry.inChannels, ...kernel]);
  const lines = axes.map((each, axis) => {
    const [stride, dilation, padding] = [each.stride, each.dilation, each.padding].map((x) => shader.parameter(x));
    return `let x${axis} = ${position.coordinates[axis]} * ${stride} + ${tap.coordinates[axis + 1]} * ${dilation} - ${padding};
      if (x${axis} >= ${shader.parameter(each.inputSize)}) { return 0f; }`;
  });
  const at = images.at([tap.coordinates[0], ...axes.map((_, axis) => `x${axis}`)], CHANNEL);
  const body = [position.code, tap.code, ...lines, `return ${images.load(`start + ${at}`)};`].join("\n");
  return shader.declare("im2col", () => `fn im2col(start: u32, position: u32, index: u32) -> f32 {\n${body}\n}`);
}

const grainsOf = (shape: readonly number[]): number[] => shape.map((_, axis) => Number(axis <= OUTPUT));

export function convolutionDispatches(
  geometry: ConvGeometry,
  tensors: Readonly<{ images: Operand; weight: Dense; bias: Dense | undefined; out: Dense }>,
  context: DispatchContext,
): Dispatch[] {
  const axes = axesOf(geometry, 1, tensors.images);
  const operands = {
    images: axes.images,
    weight: axes.asWeight(tensors.weight),
    bias: tensors.bias && axes.asBias(tensors.bias),
    out: axes.asResult(tensors.out),
  };
  const subproblems = splitToFit({ shape: axes.shape, operands }, grainsOf(axes.shape), context.target);
  return subproblems.map(({ shape, operands }) => {
    const shader = new Shader(context);
    const [images, weight] = [operands.images, operands.weight].map((each) => new Accessor(shader, each, shape));
    const bias = operands.bias && new Accessor(shader, operands.bias, shape);
    const out = new Accessor(shader, operands.out, shape, "write");
    const { code, coordinates } = shader.unravel("item", shape.slice(0, OUTPUT));
    const im2col = declareIm2col(shader, images, geometry);
    return tiledGemm(shader, {
      batch: elementCount(shape.slice(0, OUTPUT)),
      setup: code,
      m: shape[OUTPUT],
      n: shape[POSITION],
      k: shape[PATCH],
      a: {
        isKContiguous: true,
        yields: "f32",
        load: (output, index) => weight.load(weight.at([...coordinates, output, "0u", index])),
      },
      b: {
        isKContiguous: false,
        yields: "f32",
        load: (position, index) => `${im2col}(${images.at(coordinates)}, ${position}, ${index})`,
      },
      store(output, position, value) {
        const at = [...coordinates, output, position];
        return out.store(out.at(at), bias ? `${value} + ${bias.load(bias.at(at))}` : value);
      },
    });
  });
}

/** @param parts Split-K: it divides the batch, and the output has a partial gradient for each part. */
export function weightGradientDispatches(
  geometry: ConvGeometry,
  parts: number,
  tensors: { readonly images: Operand; readonly gradient: Dense; readonly out: Dense },
  context: DispatchContext,
): Dispatch[] {
  const axes = axesOf(geometry, parts, tensors.images);
  const operands = { images: axes.images, gradient: axes.asResult(tensors.gradient), out: axes.asWeight(tensors.out) };
  const subproblems = splitToFit({ shape: axes.shape, operands }, grainsOf(axes.shape), context.target);
  return subproblems.map(({ shape, origin, operands }) => {
    const shader = new Shader(context);
    const [images, gradient] = [operands.images, operands.gradient].map((each) => new Accessor(shader, each, shape));
    const out = new Accessor(shader, operands.out, shape, "write");
    const { code, coordinates } = shader.unravel("item", [shape[PART], shape[GROUP_AXIS]]);
    const [part, group] = coordinates;
    const im2col = declareIm2col(shader, images, geometry);
    const positions = shader.parameter(shape[POSITION]);
    const itemOf = (step: string): string[] => [part, `(${step}) / ${positions}`, group];
    return tiledGemm(shader, {
      batch: shape[PART] * shape[GROUP_AXIS],
      setup: code,
      m: shape[OUTPUT],
      n: shape[PATCH],
      k: shape[ITEM] * shape[POSITION],
      a: {
        isKContiguous: true,
        yields: "f32",
        load: (output, step) => gradient.load(gradient.at([...itemOf(step), output, `(${step}) % ${positions}`])),
      },
      b: {
        isKContiguous: true,
        yields: "f32",
        load: (index, step) => `${im2col}(${images.at(itemOf(step))}, (${step}) % ${positions}, ${index})`,
      },
      store(output, index, value) {
        const at = out.at([part, "0u", group, output, "0u", index]);
        return out.store(at, origin[ITEM] === 0 ? value : `${out.load(at)} + ${value}`);
      },
    });
  });
}
