import { isBlockAligned } from "../../../graph/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import { expertMatmul } from "../../../kernels/matmul/experts.js";
import { hasMatmul } from "../../../kernels/matmul/index.js";
import { route, routesFor } from "../../../kernels/matmul/routes.js";
import { mergeWork } from "../../../kernels/task.js";
import { contiguous } from "../../../ops/cast.js";
import { expertCost, expertDotOp } from "../../../ops/experts.js";
import { takeRows } from "../../../ops/rows.js";
import { reshape, slice } from "../../../ops/views.js";
import { blockAligned, pointerTo } from "../../operands.js";
import type { CpuRule } from "./context.js";
import { activationsFor, weightMatrix } from "./products.js";

/** Its setting is the number of experts. As a node, it is shared by the products that use the same ids. */
const routeOp: Op<number> = {
  name: "route",
  kind: "opaque",
  infer: ([ids], experts) => ({ dtype: "i32", shape: [routesFor(ids.size, experts).length] }),
};

/** Sorted rows, experts and routes give a row of results for each sorted row. */
const groupedDotOp: Op<undefined> = {
  name: "groupedDot",
  kind: "opaque",
  infer: ([rows, experts]) => ({ dtype: "f32", shape: [rows.shape[0], experts.shape[1]] }),
  cost: expertCost,
};

export const expertDotRule: CpuRule<undefined> = {
  op: expertDotOp,
  lower(node, target) {
    const [x, weights, ids] = node.inputs;
    const experts = blockAligned(weights);
    if (node.dtype !== "f32" || !hasMatmul(experts.dtype)) return node;
    const routes = apply(routeOp, [contiguous(ids)], experts.shape[0]);
    const { sources, places } = routesFor(ids.size, experts.shape[0]);
    const list = (start: number): Node => slice(routes, 0, start, start + ids.size);
    const sorted = takeRows(activationsFor(x, experts, target), list(sources));
    return reshape(takeRows(apply(groupedDotOp, [sorted, experts, routes]), list(places)), node.shape);
  },
  // Only the lowered form has kernels.
  supports: () => false,
  work: () => mergeWork([]),
};

export const routeRule: CpuRule<number> = {
  op: routeOp,
  supports: () => true,
  work(node, context) {
    const [ids] = node.inputs;
    const [rows, usesEach] = ids.shape;
    return route({ ids: pointerTo(ids, context), rows, usesEach, experts: node.attrs, out: pointerTo(node, context) });
  },
};

export const groupedDotRule: CpuRule<undefined> = {
  op: groupedDotOp,
  weight: { input: 1, wantsPacked: true },
  supports: ({ inputs: [, experts] }) => isBlockAligned(experts, experts.dtype),
  work(node, context) {
    const [a, b, routes] = node.inputs;
    const [experts, columns, depth] = b.shape;
    const problem = {
      rows: a.shape[0],
      experts,
      columns,
      depth,
      a: pointerTo(a, context),
      b: weightMatrix(b, context),
      routes: pointerTo(routes, context),
      out: pointerTo(node, context),
    };
    return expertMatmul(context.target, problem, context.threads);
  },
};
