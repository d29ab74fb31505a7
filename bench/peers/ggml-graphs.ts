// The graphs with which ggml can do each kind of step.
import type { HostBytes } from "ggml-ts";
import { bytesOf, convert, transposed } from "../operands.js";
import { type AttentionStep, type ConvolutionStep, NORM_EPS, type Step } from "../workloads.js";
import { ops, type Pointer, typeNumber } from "./ggml-library.js";

interface Builder {
  readonly context: Pointer;
  input(data: HostBytes): Pointer;
  /** A matrix that ggml may repack. */
  weight(data: HostBytes): Pointer;
}

export type Graph = (builder: Builder) => Pointer;

const ROPE_MODE = { interleaved: 0, halves: 2 };
const F16_MINUS_INFINITY = 0xfc00;

/** By name. An op that has only one way leaves it unnamed. */
export async function waysOf(step: Step): Promise<Record<string, Graph>> {
  if (step.op === "convolution") return convolutions(step);
  if (step.op === "attention") return attentions(step);
  if (step.op === "training" || step.op === "gpt" || step.op === "network") return {};
  const graph: Graph = ({ context, input, weight }) => {
    const x = input(step.x);
    switch (step.op) {
      case "linear":
        return ops.mulMat(context, weight(step.weight), x);
      case "rmsNorm":
        return ops.mul(context, ops.rmsNorm(context, x, NORM_EPS), input(step.weight));
      case "layerNorm":
        return ops.add(context, ops.mul(context, ops.norm(context, x, NORM_EPS), input(step.weight)), input(step.bias));
      case "rope":
        return ops.rope(context, x, input(step.positions), step.x.shape[2], ROPE_MODE[step.pairs]);
      default:
        return ops[step.op](context, x);
    }
  };
  return { "": graph };
}

/** In f32, and in f16 as `ggml_conv_2d` would have it. With one image, that function's last copy can be left out. */
async function convolutions({ x, weight, stride, padding }: ConvolutionStep): Promise<Record<string, Graph>> {
  const isFlat = x.shape.length === 3;
  const asPlanes = (data: HostBytes): HostBytes => (isFlat ? { ...data, shape: data.shape.toSpliced(2, 0, 1) } : data);
  const geometry = [stride, isFlat ? 1 : stride, padding, isFlat ? 0 : padding, 1, 1];
  const [outputs, channels, ...window] = weight.shape;
  const patch = window.reduce((size, extent) => size * extent, channels);
  const places = window.reduce(
    (count, extent, axis) => count * (Math.floor((x.shape[2 + axis] + 2 * padding - extent) / stride) + 1),
    1,
  );
  const ways: Record<string, Graph> = {};
  for (const filters of [weight, await convert(weight, "f16")]) {
    ways[`direct, ${filters.dtype}`] = ({ context, input }) =>
      ops.directConv2d(context, input(asPlanes(filters)), input(asPlanes(x)), ...geometry);
    ways[`im2col, ${filters.dtype}`] = ({ context, input }) => {
      const kernel = input(asPlanes(filters));
      const patches = ops.im2col(context, kernel, input(asPlanes(x)), ...geometry, true, typeNumber(filters.dtype));
      return ops.mulMat(
        context,
        ops.reshape2d(context, patches, patch, places),
        ops.reshape2d(context, kernel, patch, outputs),
      );
    };
  }
  return ways;
}

function causalMask(queries: number, keys: number): HostBytes {
  const mask = new Uint16Array(queries * keys);
  for (let row = 0; row < queries; row++) {
    mask.fill(F16_MINUS_INFINITY, row * keys + (keys - queries + row + 1), (row + 1) * keys);
  }
  return { dtype: "f16", shape: [queries, keys], bytes: bytesOf(mask) };
}

/** llama.cpp's two ways. Without flash attention it keeps the values transposed. */
function attentions({ queries, keys, values }: AttentionStep): Record<string, Graph> {
  const [, count, size] = queries.shape;
  const mask = causalMask(count, keys.shape[1]);
  const scale = size ** -0.5;
  return {
    flash: ({ context, input }) =>
      ops.flashAttention(context, input(queries), input(keys), input(values), input(mask), scale, 0, 0),
    "two products": ({ context, input }) => {
      const scores = ops.mulMat(context, input(keys), input(queries));
      const weights = ops.maskedSoftmax(context, scores, input(mask), scale, 0);
      const heads = ops.mulMat(context, input(transposed(values)), weights);
      return ops.contiguous(context, ops.permute(context, heads, 0, 2, 1, 3));
    },
  };
}
