import { apply, type Node } from "../graph/node.js";
import { concat } from "../ops/assemble.js";
import type { ReduceOp } from "../ops/reduce.js";
import { reshape, slice } from "../ops/views.js";

/** How many values one running total takes: along the lanes, many totals share the work. */
const LONGEST_ALONG_LANES = 65_536;
const LONGEST_ACROSS_LANES = 2_048;

/** Folds a long reduction in pieces, which bounds the rounding error of f32 sums and gives every thread a share. */
export function inStages(node: Node): Node {
  const [x] = node.inputs;
  const op = node.op as ReduceOp;
  const fold = (part: Node, shape: readonly number[]): Node => inStages(apply(op, [part], shape));
  const axes = [...x.shape.keys()].filter((axis) => x.shape[axis] !== node.shape[axis]);
  const longest = axes.some((axis) => x.strides[axis] === 1) ? LONGEST_ALONG_LANES : LONGEST_ACROSS_LANES;
  if (x.size / node.size <= longest) return node;
  const [axis] = axes;
  const extent = x.shape[axis];
  if (axes.length > 1) return fold(fold(x, node.shape.with(axis, extent)), node.shape);

  const length = longest / 8;
  const pieces = Math.floor(extent / length);
  const whole = reshape(slice(x, axis, 0, pieces * length), x.shape.toSpliced(axis, 1, pieces, length));
  const partial = reshape(fold(whole, whole.shape.with(axis + 1, 1)), x.shape.with(axis, pieces));
  const rest = slice(x, axis, pieces * length);
  if (rest.size === 0) return fold(partial, node.shape);
  return fold(concat([partial, rest.shape[axis] === 1 ? rest : fold(rest, node.shape)], axis), node.shape);
}
