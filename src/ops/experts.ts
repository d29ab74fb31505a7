// Products whose weight is chosen for each row at run time, as in a mixture of experts.
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { broadcastShapes, formatShape, padShape } from "../graph/layout.js";
import { apply, type Node, type Op, type OpCost } from "../graph/node.js";
import { checkRank, checkReal } from "./checks.js";
import { eq, where } from "./compare.js";
import { iota } from "./leaves.js";
import { across, dot, multiplyRows } from "./matmul.js";
import { accumulator } from "./promotion.js";
import { sum } from "./reduce.js";
import { asIndices, takeRows } from "./rows.js";
import { expand, full, reshape, transpose, unsqueeze } from "./views.js";

/** Each row of the result reads one expert, so a few rows cannot read them all. */
export function expertCost({ size, inputs: [, experts] }: Node): OpCost {
  const [count, outputs, depth] = experts.shape;
  return { flops: 2 * size * depth, partialReads: [[experts, size / outputs / count]] };
}

/** Rows `[M, K]`, experts `[E, N, K]` and ids `[M, U]` give `[M, U, N]`. The ids are known to be in range. */
export const expertDotOp: Op<undefined> = {
  name: "expertDot",
  kind: "opaque",
  infer: ([x, experts, ids]) => ({
    dtype: accumulator(x.dtype, experts.dtype),
    shape: [...ids.shape, experts.shape[1]],
  }),
  cost: expertCost,
  gradient(g, { inputs: [x, experts, ids] }) {
    const [count, outputs, depth] = experts.shape;
    const eachUse = reshape(g, [ids.size, outputs]);
    const back = apply(expertDotOp, [eachUse, across(experts), reshape(ids, [ids.size, 1])]);
    const chosen = eq(unsqueeze(ids, -1), reshape(iota(count), [count, 1, 1, 1]));
    const byExpert = sum(where(chosen, g, 0), 2);
    return [sum(reshape(back, [...ids.shape, depth]), 1), dot(transpose(byExpert), across(x))];
  },
  reference(out, [x, experts, ids]) {
    const results = out.slices(1);
    const chosen = ids.read();
    for (const [use, result] of results.entries()) {
      result.write(multiplyRows(x.at(Math.floor(use / ids.shape[1])), experts.at(chosen[use])));
    }
  },
};

/** Each row of `x` times the transpose of the expert that its id names. The ids broadcast against the rows. */
export function expertLinear(x: Node, experts: Node, ids: Node): Node {
  checkRank("the input", x, 1);
  for (const [name, operand] of Object.entries({ "the input": x, "the experts": experts })) {
    checkReal(name, operand);
  }
  const input = `an input of shape ${formatShape(x.shape)}`;
  const [count, outputs, depth] = experts.shape;
  if (experts.rank !== 3 || count === 0 || depth !== x.shape.at(-1)) {
    const needs = `at least one expert, in shape [experts, outputs, ${x.shape.at(-1)}]`;
    refuse("SHAPE", `${input} needs ${needs}, not ${formatShape(experts.shape)}`);
  }
  const uses = broadcastShapes([x.shape.slice(0, -1), ids.shape]);
  if (uses === undefined) {
    const hint = "to send each row to several experts, use x.unsqueeze(-2)";
    refuse("SHAPE", `ids of shape ${formatShape(ids.shape)} do not broadcast against the rows of ${input}; ${hint}`);
  }
  const shape = [...uses, outputs];
  if (elementCount(shape) === 0 || depth === 0) return full(shape, 0, accumulator(x.dtype, experts.dtype));

  // Looking the ids up in 0..count-1 rejects the run if one is out of range.
  const checked = takeRows(unsqueeze(iota(count), -1), reshape(asIndices("the ids", ids), [ids.size]));
  // Trailing axes over which a row is repeated are further uses of that row, which is then prepared only once.
  const own = padShape(x.shape.slice(0, -1), uses.length);
  const distinct = uses.slice(0, own.findLastIndex((extent) => extent !== 1) + 1);
  const rows = expand(reshape(x, [...own.slice(0, distinct.length), depth]), [...distinct, depth]);
  const choices = reshape(expand(reshape(checked, ids.shape), uses), [elementCount(distinct), -1]);
  return reshape(apply(expertDotOp, [reshape(rows, [-1, depth]), experts, choices]), shape);
}
