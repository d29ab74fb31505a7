// How the CPU backends solve a triangular system.
import { substitute } from "../../../kernels/triangular.js";
import { substituteByScan, substituteOp, type Triangle } from "../../../ops/triangular.js";
import { operandOf, withContiguousRows } from "../../operands.js";
import type { CpuRule } from "./context.js";

export const substituteRule: CpuRule<Triangle> = {
  op: substituteOp,
  lower(node) {
    const [a, b] = node.inputs;
    return node.dtype === "f32" ? node.withInputs([a, withContiguousRows(b, ["f32"])]) : substituteByScan(node);
  },
  supports: (node) => node.dtype === "f32",
  work(node, context) {
    const [batch, size, columns] = node.shape;
    const [a, b, out] = [...node.inputs, node].map((x) => operandOf(x, context));
    return substitute(context.target, { ...node.attrs, batch, size, columns, a, b, out }, context.threads);
  },
};
