import { type DType, isQuantized } from "../../../dtypes/layout.js";
import type { Node } from "../../../graph/node.js";
import { attention, type Operand } from "../../../kernels/attention/index.js";
import type { FloatElement } from "../../../kernels/language/emitter.js";
import { type AttentionAttrs, attentionOp, extrasOf } from "../../../ops/attention-op.js";
import { inRows, pointerTo } from "../../operands.js";
import type { Rule } from "./context.js";

const FLOATS = ["f32", "f16", "bf16"] as const;

const asCache = (x: Node): Node => inRows(x, isQuantized(x.dtype) ? [...FLOATS, x.dtype] : FLOATS);

export const attentionRule: Rule<AttentionAttrs> = {
  op: attentionOp,
  lower(node) {
    if (node.dtype !== "f32") return node;
    const [q, k, v, lengths, ...extras] = node.inputs;
    return node.withInputs([
      inRows(q, ["f32"]),
      asCache(k),
      asCache(v),
      lengths,
      ...extras.map((each, index) => inRows(each, node.attrs.extras[index] === "mask" ? FLOATS : ["f32"])),
    ]);
  },
  supports: (node) => node.dtype === "f32",
  work(node, context) {
    const [q, k, v, lengths] = node.inputs;
    const { mask, maskScales, sinks } = extrasOf(node.inputs, node.attrs);
    const operand = <Type extends DType = FloatElement>(x: Node): Operand<Type> => ({
      dtype: x.dtype as Type,
      pointer: pointerTo(x, context),
      strides: x.strides.with(-1, 1),
    });
    const [batch, heads, queries, depth] = q.shape;
    const problem = {
      ...node.attrs,
      batch,
      heads,
      groups: k.shape[1],
      queries,
      keys: k.shape[2],
      depth,
      width: v.shape[3],
      q: operand(q),
      k: operand<DType>(k),
      v: operand<DType>(v),
      lengths: { pointer: pointerTo(lengths, context), strides: lengths.strides },
      mask: mask && operand(mask),
      maskScales: maskScales && operand(maskScales),
      sinks: sinks && operand(sinks),
      out: pointerTo(node, context),
    };
    return attention(context.target, problem, context.threads);
  },
};
