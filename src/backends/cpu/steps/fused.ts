// Lays out a fused step for the CPU: merges its axes, and chooses the one to vectorise. An epilogue keeps its anchor's
// axes.
import { bytesFor } from "../../../dtypes/layout.js";
import { reshapeStrides } from "../../../graph/layout.js";
import type { Target } from "../../../kernels/language/emitter.js";
import { accessPattern } from "../../../kernels/map/cursors.js";
import { type Epilogue, mapEpilogue, mapWork } from "../../../kernels/map/plan.js";
import type { MapOperand, MapProblem, Term } from "../../../kernels/map/problem.js";
import { contiguousAxis, stagedMapWork, transposeWork } from "../../../kernels/map/transpose.js";
import { offsetBy, type Work } from "../../../kernels/task.js";
import type { Domain, EpilogueStep, Step } from "../../../plan/step.js";
import { mapProblem, withMergedAxes } from "../../map-problem.js";
import type { StepContext } from "./context.js";

export function fusedWork(step: Step, domain: Domain, context: StepContext): Work {
  const { target, threads } = context;
  const problem = withMergedAxes(withSwappedPairs(mapProblem(step, domain, context)));
  const transposing = asTranspose(problem, context);
  if (transposing) return transposing;
  const vectorized = withAxesLast(problem, bestVectorAxis(problem, target));
  return stagedMapWork(target, vectorized, threads) ?? mapWork(target, vectorized, threads);
}

/**
 * The planner has checked that every operand can be reshaped to the anchor's axes. There is nothing to do if the step
 * only copies the anchor to a variable, and the anchor is already there.
 */
export function epilogueOf(step: EpilogueStep, context: StepContext): Epilogue | undefined {
  const { shape } = step;
  const problem = mapProblem(step, step.domain, context);
  const [from, to] = problem.operands.map(({ pointer }) => pointer);
  if (isPlainCopy(problem) && from.region === to.region && from.offset === to.offset) return undefined;
  const operands = problem.operands.map((operand) => ({
    ...operand,
    strides: reshapeStrides({ shape: problem.shape, strides: operand.strides, offset: 0 }, shape) as number[],
  }));
  return mapEpilogue(context.target, { ...problem, shape, reduced: shape.map(() => false), operands });
}

/** A flipped last axis of size 2, as in RoPE, is loaded in order and swapped in registers, so that it can be merged. */
function withSwappedPairs(problem: MapProblem): MapProblem {
  if (problem.shape.at(-1) !== 2) return problem;
  const stored = problem.stores.map((store) => store.operand);
  const operands = problem.operands.map((operand, index): MapOperand => {
    if (operand.strides.at(-1) !== -1 || stored.includes(index)) return operand;
    const pointer = offsetBy(operand.pointer, -bytesFor(operand.dtype, 1));
    return { ...operand, pointer, strides: operand.strides.with(-1, 1), swapsPairs: true };
  });
  return { ...problem, operands };
}

function withAxesLast(problem: MapProblem, ...last: number[]): MapProblem {
  const order = [...[...problem.shape.keys()].filter((axis) => !last.includes(axis)), ...last];
  const reorder = <T>(items: readonly T[]): T[] => order.map((axis) => items[axis]);
  const operands = problem.operands.map((operand) => ({ ...operand, strides: reorder(operand.strides) }));
  return { ...problem, shape: reorder(problem.shape), reduced: reorder(problem.reduced), operands };
}

/** The axis along which vectors are fullest, and cheapest to load and store. */
function bestVectorAxis({ shape, operands }: MapProblem, target: Target): number {
  if (operands.some((operand) => operand.swapsPairs)) return shape.length - 1;
  const loadCosts = { contiguous: 1, broadcast: 1, stride2: 4, strided: 2 * target.lanes };
  const costs = shape.map((extent, axis) => {
    const vectors = Math.ceil(extent / target.lanes);
    const total = operands.reduce((sum, operand) => sum + vectors * loadCosts[accessPattern(target, operand, axis)], 0);
    return (total + 2 * operands.length) / extent;
  });
  return costs.lastIndexOf(Math.min(...costs));
}

function isPlainCopy({ operands, terms }: MapProblem): boolean {
  const copies = (term: Term): boolean => term.kind === "load" || (term.kind === "elementwise" && term.name === "copy");
  return operands.length === 2 && terms.every((term) => term.dtype === operands[0].dtype && copies(term));
}

/** A plain copy that transposes a large enough matrix has its own kernel. */
function asTranspose(problem: MapProblem, { target, threads }: StepContext): Work | undefined {
  if (!isPlainCopy(problem)) return undefined;
  const { shape, operands } = problem;
  const [rowAxis, columnAxis] = operands.map((operand) => contiguousAxis(target, shape, operand));
  const [source] = operands;
  if (rowAxis < 0 || columnAxis < 0 || source.strides[columnAxis] === 1 || source.swapsPairs) return undefined;
  return transposeWork(target, withAxesLast(problem, rowAxis, columnAxis), threads);
}
