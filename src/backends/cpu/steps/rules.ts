import type { Node, Op } from "../../../graph/node.js";
import { mapWork } from "../../../kernels/map/index.js";
import { blankOp } from "../../../ops/leaves.js";
import { narrowIndicesOp } from "../../../ops/rows.js";
import { narrowingProblem } from "../../narrowing.js";
import { attentionRule } from "./attention.js";
import { type Rule, together } from "./context.js";
import { correlateRule, kernelGradientRule } from "./convolution.js";
import { expertDotRule, groupedDotRule, routeRule } from "./experts.js";
import { dotRule, quantizedDotRule, quantizeRule, turnedDotRule } from "./products.js";
import { addRowsRule, dequantizeRule, getRowsRule, setRowsRule } from "./rows.js";

const blankRule: Rule = { op: blankOp, supports: () => true, work: () => together([]) };

const narrowIndicesRule: Rule = {
  op: narrowIndicesOp,
  supports: () => true,
  work: (node, context) => mapWork(context.target, narrowingProblem(node, context), context.threads),
};

const RULES = new Map<Op, Rule>(
  [
    blankRule,
    dotRule,
    quantizedDotRule,
    turnedDotRule,
    quantizeRule,
    expertDotRule,
    routeRule,
    groupedDotRule,
    narrowIndicesRule,
    getRowsRule,
    setRowsRule,
    addRowsRule,
    dequantizeRule,
    attentionRule,
    correlateRule,
    kernelGradientRule,
  ].map((rule: Rule) => [rule.op, rule]),
);

/** The rule for a node that is not fused, if the CPU backends have one. */
export function ruleFor(node: Node): Rule | undefined {
  return RULES.get(node.op);
}
