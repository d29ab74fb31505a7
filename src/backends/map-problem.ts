// Turns a fused step into a problem for a map kernel.
import { decode, encode } from "../dtypes/codec.js";
import { broadcastStrides, denseLayout, type Layout, mergeAxes } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { apply } from "../graph/node.js";
import type { Fold, MapProblem, Stream, Term } from "../kernels/map/problem.js";
import { isLaneType, type LaneType } from "../kernels/map/problem.js";
import { SCALARS } from "../kernels/map/scalars.js";
import { offsetBy } from "../kernels/task.js";
import { constantOp } from "../ops/leaves.js";
import { concat } from "../ops/rearrange.js";
import type { ReduceOp } from "../ops/reduce.js";
import { asStridedScatterOp, slice } from "../ops/strided.js";
import { reshape } from "../ops/views.js";
import { type Domain, operandsOf, type Step } from "../plan/step.js";
import { pointerTo, type SegmentContext } from "./operands.js";

export function isFusible(node: Node): boolean {
  const { kind, name } = node.op;
  const isKnown =
    kind === "reduce" ||
    node.is(constantOp) ||
    node.is(asStridedScatterOp) ||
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

export function mapProblem(
  step: Step,
  { shape, reduced: folded = shape }: Domain,
  context: SegmentContext,
): MapProblem {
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
    stream: addStream(node, node.is(asStridedScatterOp) ? node.attrs : node),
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

// Kernels have no 64-bit integers, so indices in i64 are read as pairs of words.

/** From the two halves of an i64, in streams 0 and 1, to the nearest i32, which is the last term. */
function narrowingTerms(): Term[] {
  const terms: Term[] = [];
  const add = (term: Term): number => terms.push(term) - 1;
  const constant = (value: number): number => add({ kind: "constant", type: "i32", inputs: [], value });
  const test = (name: string, ...inputs: number[]): number => add({ kind: "scalar", type: "bool", name, inputs });
  const where = (...inputs: number[]): number => add({ kind: "scalar", type: "i32", name: "where", inputs });

  const [low, high] = [0, 1].map((stream) => add({ kind: "load", type: "i32", inputs: [], stream }));
  const zero = constant(0);
  const signOfLow = where(test("lt", low, zero), constant(-1), zero);
  const limit = where(test("lt", high, zero), constant(-(2 ** 31)), constant(2 ** 31 - 1));
  where(test("eq", high, signOfLow), low, limit);
  return terms;
}

export function narrowingProblem(node: Node, context: SegmentContext): MapProblem {
  const [x] = node.inputs;
  const { shape, strides } =
    node.size === 1
      ? { shape: [1], strides: [[0], [0]] }
      : mergeAxes(node.shape, [x.strides.map((stride) => 2 * stride), node.strides]);
  const streams: Stream[] = [
    { type: "i32", pointer: pointerTo(x, context), strides: strides[0] },
    { type: "i32", pointer: offsetBy(pointerTo(x, context), 4), strides: strides[0] },
    { type: "i32", pointer: pointerTo(node, context), strides: strides[1] },
  ];
  const terms = narrowingTerms();
  const stores = [{ term: terms.length - 1, stream: 2 }];
  return { shape, reduced: shape.map(() => false), streams, terms, stores };
}

/** How many values one running total takes: along the lanes, many totals share the work. */
const LONGEST_ALONG_LANES = 65_536;
const LONGEST_ACROSS_LANES = 2_048;

/** Folds a long reduction in pieces, which bounds the rounding error of f32 sums and gives every thread a share. */
export function splitReduction(node: Node): Node {
  const [x] = node.inputs;
  const op = node.op as ReduceOp;
  const fold = (part: Node, shape: readonly number[]): Node => splitReduction(apply(op, [part], shape));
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
