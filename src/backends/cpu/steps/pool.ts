// How the CPU backends compute pooling along one axis, and its gradient.
import type { Node } from "../../../graph/node.js";
import { type PoolProblem, poolWork } from "../../../kernels/pool.js";
import { contiguous } from "../../../ops/cast.js";
import { type PoolAttrs, poolGradientOp, poolOp } from "../../../ops/pooling.js";
import { pointerTo } from "../../operands.js";
import type { CpuRule } from "./context.js";

function geometryOf(x: Node, y: Node, attrs: PoolAttrs): Omit<PoolProblem, "x" | "y"> {
  const [outer, inputSize, inner] = x.shape;
  return { ...attrs, outer, inner, inputSize, outputSize: y.shape[1], padding: attrs.padding[0] };
}

/** The kernel's lanes run across lines. With fewer, the op's decomposition is faster: its lanes run along them. */
const MIN_LINES = 4;

const lower = (node: Node): Node => node.withInputs(node.inputs.map(contiguous));

function hasKernel({ shape: [outer, , inner], inputs }: Node): boolean {
  return outer * inner >= MIN_LINES && inputs.every(({ dtype, size }) => dtype === "f32" && size > 0);
}

const poolRule: CpuRule<PoolAttrs> = {
  op: poolOp,
  lower,
  supports: hasKernel,
  work(node, context) {
    const [x] = node.inputs;
    const pointers = { x: pointerTo(x, context), y: pointerTo(node, context) };
    return poolWork(context.target, { ...geometryOf(x, node, node.attrs), ...pointers }, context.threads);
  },
};

const gradientRule: CpuRule<PoolAttrs> = {
  op: poolGradientOp,
  lower,
  supports: hasKernel,
  work(node, context) {
    const [y, x] = node.inputs.map((input) => pointerTo(input, context));
    const problem = { ...geometryOf(node, node.inputs[0], node.attrs), x, y, dx: pointerTo(node, context) };
    return poolWork(context.target, problem, context.threads);
  },
};

export const POOL_RULES: readonly CpuRule[] = [poolRule, gradientRule];
