// Lays a fused step's problem out for the CPU's vectors.
import { bytesFor } from "../../../dtypes/layout.js";
import type { Target } from "../../../kernels/language/emitter.js";
import { spacingOf } from "../../../kernels/map/cursors.js";
import { mapWork } from "../../../kernels/map/plan.js";
import type { MapProblem, Stream } from "../../../kernels/map/problem.js";
import { transposeWork } from "../../../kernels/map/transpose.js";
import { offsetBy, type Work } from "../../../kernels/task.js";
import type { Domain, Step } from "../../../plan/step.js";
import { mapProblem, withMergedAxes } from "../../map-problem.js";
import type { StepContext } from "./context.js";

/** A flipped last axis of two, as in RoPE, is read in order and swapped in the register, so that it can merge. */
function withSwappedPairs(problem: MapProblem): MapProblem {
  if (problem.shape.at(-1) !== 2) return problem;
  const stored = problem.stores.map((store) => store.stream);
  const streams = problem.streams.map((stream, index): Stream => {
    if (stream.strides.at(-1) !== -1 || stored.includes(index)) return stream;
    return {
      ...stream,
      pointer: offsetBy(stream.pointer, -bytesFor(stream.type, 1)),
      strides: stream.strides.with(-1, 1),
      swapsPairs: true,
    };
  });
  return { ...problem, streams };
}

function withAxesLast(problem: MapProblem, ...last: number[]): MapProblem {
  const order = [...[...problem.shape.keys()].filter((axis) => !last.includes(axis)), ...last];
  const reorder = <T>(items: readonly T[]): T[] => order.map((axis) => items[axis]);
  const streams = problem.streams.map((stream) => ({ ...stream, strides: reorder(stream.strides) }));
  return { ...problem, shape: reorder(problem.shape), reduced: reorder(problem.reduced), streams };
}

/** The axis along which vectors fill best and are cheapest to load and store. */
function bestLanesAxis({ shape, streams }: MapProblem, target: Target): number {
  if (streams.some((stream) => stream.swapsPairs)) return shape.length - 1;
  const costs = shape.map((extent, axis) => {
    const vectors = Math.ceil(extent / target.lanes);
    const moves = { adjacent: vectors, repeated: vectors, alternate: 4 * vectors, strided: 2 * target.lanes * vectors };
    const total = streams.reduce((sum, { type, strides }) => sum + moves[spacingOf(target, type, strides[axis])], 0);
    return (total + 2 * streams.length) / extent;
  });
  return costs.lastIndexOf(Math.min(...costs));
}

/** A partial tile this large still beats strided loads. */
const SHORTEST_TRANSPOSED = 8;

/** A plain copy that turns a large enough matrix has a kernel of its own. */
function asTranspose(problem: MapProblem, { target, threads }: StepContext): Work | undefined {
  const { shape, streams, terms } = problem;
  const isCopy = terms.every(
    (term) => term.type === "f32" && (term.kind === "load" || (term.kind === "scalar" && term.name === "copy")),
  );
  if (!isCopy || streams.length !== 2) return undefined;
  const [rowAxis, columnAxis] = streams.map(({ strides }) =>
    strides.findLastIndex((stride, axis) => stride === 1 && shape[axis] >= Math.min(target.lanes, SHORTEST_TRANSPOSED)),
  );
  if (rowAxis < 0 || columnAxis < 0 || streams[0].strides[columnAxis] === 1 || streams[0].swapsPairs) return undefined;
  const turned = withAxesLast(problem, rowAxis, columnAxis);
  return transposeWork(target, turned.shape, turned.streams[0], turned.streams[1], threads);
}

export function fusedWork(step: Step, domain: Domain, context: StepContext): Work {
  const { target, threads } = context;
  const problem = withMergedAxes(withSwappedPairs(mapProblem(step, domain, context)));
  return (
    asTranspose(problem, context) ?? mapWork(target, withAxesLast(problem, bestLanesAxis(problem, target)), threads)
  );
}
