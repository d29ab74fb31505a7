// How the CPU backends compute attention and its backward pass.
import { type DType, isQuantized } from "../../../dtypes/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import { attentionGradient, gradientSchedule } from "../../../kernels/attention/gradient-plan.js";
import { type AttentionProblem, type AttentionShape, attention } from "../../../kernels/attention/plan.js";
import { mergeWork, type Operand } from "../../../kernels/task.js";
import {
  type AttentionAttrs,
  attentionCost,
  attentionGradientOp,
  attentionOp,
  composedAttention,
  extrasOf,
} from "../../../ops/attention.js";
import { concat } from "../../../ops/rearrange.js";
import { sum } from "../../../ops/reduce.js";
import { slice } from "../../../ops/strided.js";
import { full, reshape, transpose } from "../../../ops/views.js";
import { operandOf, pointerTo, withContiguousRows } from "../../operands.js";
import type { CpuRule, StepContext } from "./context.js";

const FLOATS = ["f32", "f16", "bf16"] as const;

const asF32 = (x: Node): Node => withContiguousRows(x, ["f32"]);
const asKvCache = (x: Node): Node => withContiguousRows(x, isQuantized(x.dtype) ? [...FLOATS, x.dtype] : FLOATS);

function lowerOperands({ inputs, attrs }: Node<AttentionAttrs>, lowerCache: (x: Node) => Node): Node[] {
  const [q, k, v, lengths] = inputs;
  const extras = attrs.extras.map((name, i) => withContiguousRows(inputs[4 + i], name === "mask" ? FLOATS : ["f32"]));
  return [asF32(q), lowerCache(k), lowerCache(v), lengths, ...extras];
}

function shapeOf([q, k, v]: readonly Node[], { causal, window }: AttentionAttrs): AttentionShape {
  const [batch, heads, queries, headDim] = q.shape;
  return {
    batch,
    heads,
    kvHeads: k.shape[1],
    queries,
    keys: k.shape[2],
    headDim,
    valueDim: v.shape[3],
    causal,
    window,
  };
}

function problemOf(node: Node<AttentionAttrs>, inputs: readonly Node[], context: StepContext): AttentionProblem {
  const [q, k, v, lengths] = inputs;
  const { mask, maskScales, sinks } = extrasOf(inputs, node.attrs);
  const operand = <Type extends DType>(x: Node): Operand<Type> => operandOf(x, context, x.strides.with(-1, 1));
  return {
    ...node.attrs,
    ...shapeOf(inputs, node.attrs),
    q: operand(q),
    k: operand(k),
    v: operand(v),
    lengths: operandOf(lengths, context),
    mask: mask && operand(mask),
    maskScales: maskScales && operand(maskScales),
    sinks: sinks && operand(sinks),
    out: pointerTo(node, context),
  };
}

const attentionRule: CpuRule<AttentionAttrs> = {
  op: attentionOp,
  composeF64: composedAttention,
  lower: (node) => node.withInputs(lowerOperands(node, asKvCache)),
  supports: (node) => node.dtype === "f32",
  work: (node, context) => attention(context.target, problemOf(node, node.inputs, context), context.threads),
};

interface StageAttrs extends AttentionAttrs {
  readonly stage: number;
  readonly stages: number;
}

/** One stage of the backward pass. Takes the gradients so far, the output's gradient, and attention's own inputs. */
const gradientStageOp: Op<StageAttrs> = {
  name: "attentionGradient",
  kind: "opaque",
  updates: true,
  infer: ([{ dtype, shape }]) => ({ dtype, shape }),
  cost({ inputs: [, , ...inputs], attrs }, valuesOf) {
    const [depth, width] = [inputs[1].shape[3], inputs[2].shape[3]];
    const { flops = 0 } = attentionCost(inputs, valuesOf(inputs[3]), attrs);
    return { flops: (flops * (3 * depth + 2 * width)) / (depth + width) / attrs.stages };
  },
};

const gradientRule: CpuRule<AttentionAttrs> = {
  op: attentionGradientOp,
  lower(node, target) {
    const { inputs, attrs } = node;
    if (node.dtype !== "f32" || inputs.some(({ size, dtype }) => size === 0 || dtype === "f64")) return node;
    const [q, k, v] = inputs;
    const operands = [asF32(transpose(inputs[inputs.length - 2], 1, 2)), ...lowerOperands(node, asF32)];
    const { parts, stages } = gradientSchedule(target, shapeOf(inputs, attrs));
    const sinkTerms = attrs.extras.includes("sinks") ? q.size / q.shape[3] : 0;
    const end = q.size + parts * (k.size + v.size);
    let sums = full([end + sinkTerms], 0);
    for (let stage = 0; stage < stages; stage++)
      sums = apply(gradientStageOp, [sums, ...operands], { ...attrs, stage, stages });
    if (parts === 1 && sinkTerms === 0) return sums;
    const ofSinks = sinkTerms === 0 ? [] : [sum(reshape(slice(sums, 0, end), q.shape.slice(0, 3)), [0, 2])];
    return concat(
      [slice(sums, 0, 0, q.size), sum(reshape(slice(sums, 0, q.size, end), [parts, -1]), 0), ...ofSinks],
      0,
    );
  },
  // Only the lowered form has a kernel.
  supports: () => false,
  work: () => mergeWork([]),
};

const gradientStageRule: CpuRule<StageAttrs> = {
  op: gradientStageOp,
  supports: () => true,
  work(node, context) {
    const [, dOut, ...inputs] = node.inputs;
    const problem = { ...problemOf(node, inputs, context), dOut: operandOf(dOut, context), stage: node.attrs.stage };
    return attentionGradient(context.target, problem, context.threads);
  },
};

export const ATTENTION_RULES: readonly CpuRule[] = [attentionRule, gradientRule, gradientStageRule];
