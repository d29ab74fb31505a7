// Turns a fused step into a problem for the map kernel.
import { decode, encode } from "../../../dtypes/codec.js";
import { bytesFor } from "../../../dtypes/layout.js";
import { broadcastStrides, denseLayout, type Layout, mergeAxes } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { mapWork } from "../../../kernels/map/index.js";
import type { Fold, MapProblem, Stream, Term } from "../../../kernels/map/problem.js";
import { SCALARS } from "../../../kernels/map/scalars.js";
import { transposeWork } from "../../../kernels/map/transpose.js";
import { isLaneType, type LaneType } from "../../../kernels/map/values.js";
import { offsetBy, type Work } from "../../../kernels/task.js";
import { constantOp } from "../../../ops/leaves.js";
import { writeWindowOp } from "../../../ops/windows.js";
import { type Domain, operandsOf, type Step } from "../../../plan/step.js";
import { type Context, pointerTo } from "./context.js";

export function isFusible(node: Node): boolean {
  const { kind, name } = node.op;
  const isKnown =
    kind === "reduce" ||
    node.is(constantOp) ||
    node.is(writeWindowOp) ||
    (kind === "map" && Object.hasOwn(SCALARS, name));
  return isKnown && isLaneType(node.dtype) && node.inputs.every((input) => isLaneType(input.dtype));
}

/** The value that a constant's dtype holds for it. */
function storedValue({ dtype, attrs }: Node<{ value: number }>): number {
  if (dtype === "f32") return attrs.value;
  const [value, bytes] = [Float64Array.of(attrs.value), new Uint8Array(4)];
  encode(dtype, value, bytes);
  decode(dtype, bytes, value);
  return value[0];
}

function problemFor(step: Step, { shape, folded = shape }: Domain, context: Context): MapProblem {
  const streams: Stream[] = [];
  const terms: Term[] = [];
  const termOf = new Map<Node | string, number>();
  const addTerm = (key: Node | string, make: () => Term): number => {
    if (!termOf.has(key)) termOf.set(key, terms.push(make()) - 1);
    return termOf.get(key) as number;
  };
  const addStream = (node: Node, layout: Layout): number =>
    streams.push({
      type: node.dtype as LaneType,
      pointer: pointerTo(node, context, layout.offset),
      strides: broadcastStrides(layout, shape),
    }) - 1;

  const operand = (input: Node): number => {
    const { storage } = input;
    const type = input.dtype as LaneType;
    if (storage.is(constantOp))
      return addTerm(storage, () => ({ kind: "constant", type, inputs: [], value: storedValue(storage) }));
    if (termOf.has(storage)) return termOf.get(storage) as number;
    const key = `${storage.id} ${input.offset} ${broadcastStrides(input, shape).join()}`;
    return addTerm(key, () => ({ kind: "load", type, inputs: [], stream: addStream(input, input) }));
  };
  for (const node of step.nodes) {
    const inputs = operandsOf(node).map(operand);
    const { kind, name, updates } = node.op;
    const type = node.dtype as LaneType;
    if (name === constantOp.name) operand(node);
    else if (kind === "reduce") addTerm(node, () => ({ kind: "fold", type, inputs, name: name as Fold }));
    else addTerm(node, () => ({ kind: "scalar", type, inputs, name: updates ? "copy" : name }));
  }
  const stores = step.writes.map((node) => ({
    term: termOf.get(node) as number,
    stream: addStream(node, node.is(writeWindowOp) ? node.attrs : node),
  }));
  const kept = broadcastStrides(denseLayout(folded), shape);
  return { shape, reduced: shape.map((extent, axis) => extent > 1 && kept[axis] === 0), streams, terms, stores };
}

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

/** As few axes as there can be, but at least one. */
function withMergedAxes(problem: MapProblem): MapProblem {
  const { shape, reduced, streams } = problem;
  if (shape.every((extent) => extent === 1)) {
    return {
      ...problem,
      shape: [1],
      reduced: [false],
      streams: streams.map((stream) => ({ ...stream, strides: [0] })),
    };
  }
  const kept = broadcastStrides(denseLayout(shape.map((extent, axis) => (reduced[axis] ? 1 : extent))), shape);
  const merged = mergeAxes(shape, [...streams.map((stream) => stream.strides), kept]);
  return {
    ...problem,
    shape: merged.shape,
    reduced: merged.strides[streams.length].map((stride) => stride === 0),
    streams: streams.map((stream, i) => ({ ...stream, strides: merged.strides[i] })),
  };
}

function withAxesLast(problem: MapProblem, ...last: number[]): MapProblem {
  const order = [...[...problem.shape.keys()].filter((axis) => !last.includes(axis)), ...last];
  const reorder = <T>(items: readonly T[]): T[] => order.map((axis) => items[axis]);
  const streams = problem.streams.map((stream) => ({ ...stream, strides: reorder(stream.strides) }));
  return { ...problem, shape: reorder(problem.shape), reduced: reorder(problem.reduced), streams };
}

/** The axis along which vectors fill best and are cheapest to load and store. */
function bestLanesAxis({ shape, streams }: MapProblem, lanes: number): number {
  if (streams.some((stream) => stream.swapsPairs)) return shape.length - 1;
  const costs = shape.map((extent, axis) => {
    const perVector = streams.reduce(
      (total, { strides }) => total + (strides[axis] === 0 || strides[axis] === 1 ? 1 : 2 * lanes),
      0,
    );
    return (Math.ceil(extent / lanes) * perVector + 2 * streams.length) / extent;
  });
  return costs.lastIndexOf(Math.min(...costs));
}

/** A plain copy that turns a large enough matrix has a kernel of its own. */
function asTranspose(problem: MapProblem, { target, threads }: Context): Work | undefined {
  const { shape, streams, terms } = problem;
  const isCopy = terms.every(
    (term) => term.type === "f32" && (term.kind === "load" || (term.kind === "scalar" && term.name === "copy")),
  );
  if (!isCopy || streams.length !== 2) return undefined;
  const [rowAxis, columnAxis] = streams.map(({ strides }) =>
    strides.findLastIndex((stride, axis) => stride === 1 && shape[axis] >= target.lanes),
  );
  if (rowAxis < 0 || columnAxis < 0 || streams[0].strides[columnAxis] === 1 || streams[0].swapsPairs) return undefined;
  const turned = withAxesLast(problem, rowAxis, columnAxis);
  return transposeWork(target, turned.shape, turned.streams[0], turned.streams[1], threads);
}

export function fusedWork(step: Step, domain: Domain, context: Context): Work {
  const { target, threads } = context;
  const problem = withMergedAxes(withSwappedPairs(problemFor(step, domain, context)));
  return (
    asTranspose(problem, context) ??
    mapWork(target, withAxesLast(problem, bestLanesAxis(problem, target.lanes)), threads)
  );
}
