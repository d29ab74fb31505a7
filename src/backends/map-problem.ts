// Turns a fused step into a problem for a map kernel.
import { decode, encode } from "../dtypes/codec.js";
import { broadcastStrides, denseLayout, type Layout, mergeAxes } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { Fold, MapProblem, Stream, Term } from "../kernels/map/problem.js";
import { SCALARS } from "../kernels/map/scalars.js";
import { isLaneType, type LaneType } from "../kernels/map/values.js";
import { constantOp } from "../ops/leaves.js";
import { writeWindowOp } from "../ops/windows.js";
import { type Domain, operandsOf, type Step } from "../plan/step.js";
import { type Located, pointerTo } from "./operands.js";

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

export function mapProblem(step: Step, { shape, folded = shape }: Domain, context: Located): MapProblem {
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

/** As few axes as there can be, but at least one. */
export function withMergedAxes(problem: MapProblem): MapProblem {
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
