// Lowers elementwise ops and reductions to the map kernels, for the CPU and WebGPU backends alike: which nodes can be
// fused, how long reductions are split, and how a step becomes a `MapProblem`.
import { decode, encode } from "../dtypes/codec.js";
import { elementCount, isQuantized, type PlainDType } from "../dtypes/layout.js";
import {
  broadcastStrides,
  denseLayout,
  isDense,
  type Layout,
  mergeAxes,
  type Shape,
  sameShape,
} from "../graph/layout.js";
import { apply, type Node } from "../graph/node.js";
import { ELEMENTWISE_OPS } from "../kernels/map/elementwise.js";
import { cpuOp } from "../kernels/map/elementwise64.js";
import { isLaneType, type MapOperand, type MapProblem, type ReduceKind, type Term } from "../kernels/map/problem.js";
import { offsetBy } from "../kernels/task.js";
import { DIVISIONS } from "../kernels/wgsl/division.js";
import { constantOp } from "../ops/leaves.js";
import { concat } from "../ops/rearrange.js";
import type { ReduceOp } from "../ops/reduce.js";
import { asStridedScatterOp, slice } from "../ops/strided.js";
import { expand, reshape } from "../ops/views.js";
import { type Domain, operandsOf, type Step } from "../plan/step.js";
import { operandOf, pointerTo, type SegmentContext } from "./operands.js";

/** The longest reduction in one step. A contiguous one may be longer, since each lane has its own accumulator. */
const MAX_CONTIGUOUS_REDUCTION = 65_536;
const MAX_STRIDED_REDUCTION = 2_048;
/** Rows narrower than this leave lanes idle. If there are enough to pay for a second step, a chunk of them is one row. */
const [NARROW_ROW, ROWS_PER_CHUNK, MIN_NARROW_ROWS] = [16, 32, 2_049];

const isF32 = ({ dtype }: Node): boolean => dtype === "f32";

/** Whether a map kernel can compute the node. Only the CPU's have 64-bit lanes. */
export function isFusible(node: Node, processor: "cpu" | "gpu"): boolean {
  const { kind, name } = node.op;
  if (kind !== "map" && kind !== "reduce" && !node.is(asStridedScatterOp)) return false;
  if (node.dtype === "f32" && Object.hasOwn(ELEMENTWISE_OPS, name) && node.inputs.every(isF32)) return true;
  const dtypes = [node.dtype, ...node.inputs.map((input) => input.dtype)];
  if (processor === "gpu" ? !dtypes.every(isLaneType) : dtypes.some(isQuantized)) return false;
  if (kind === "reduce" || node.is(constantOp) || node.is(asStridedScatterOp)) return true;
  return processor === "gpu"
    ? Object.hasOwn(ELEMENTWISE_OPS, name) || Object.hasOwn(DIVISIONS, name)
    : cpuOp(name, dtypes as PlainDType[]) !== undefined;
}

/** Splits a long reduction into stages, which bounds the rounding error of f32 sums and gives every thread work. */
export function splitReduction(node: Node): Node {
  const [x] = node.inputs;
  const op = node.op as ReduceOp;
  const reduce = (part: Node, shape: readonly number[]): Node => splitReduction(apply(op, [part], shape));
  const axes = [...x.shape.keys()].filter((axis) => x.shape[axis] !== node.shape[axis]);
  if (axes.length === 1 && hasNarrowRows(x, axes[0])) return inChunks(node, axes[0], ROWS_PER_CHUNK, "across");
  const limit = axes.some((axis) => x.strides[axis] === 1) ? MAX_CONTIGUOUS_REDUCTION : MAX_STRIDED_REDUCTION;
  if (x.size / node.size <= limit) return node;
  const [axis] = axes;
  const extent = x.shape[axis];
  if (axes.length > 1) return reduce(reduce(x, node.shape.with(axis, extent)), node.shape);
  return inChunks(node, axis, limit / 8, "within");
}

/** Whether an axis has many adjacent rows that are each too short to fill the accumulators of a loop over them. */
function hasNarrowRows({ shape, strides }: Node, axis: number): boolean {
  const row = { shape: shape.slice(axis + 1), strides: strides.slice(axis + 1), offset: 0 };
  const width = elementCount(row.shape);
  return width > 1 && width < NARROW_ROW && strides[axis] === width && isDense(row) && shape[axis] >= MIN_NARROW_ROWS;
}

/**
 * A view of `x`. A map does not fuse with a reader of such a view, and would be stored. So a product of stored values, or
 * an outer product, is taken of views of its factors.
 */
function throughProduct(x: Node, view: (x: Node) => Node): Node {
  const isStored = ({ shape, storage }: Node): boolean => storage.op.kind !== "map" && sameShape(shape, x.shape);
  const isBroadcast = ({ size }: Node): boolean => size < x.size;
  if (x.op.name !== "mul" || !(x.inputs.every(isStored) || x.inputs.every(isBroadcast))) return view(x);
  const factors = x.inputs.map((factor) => view(expand(factor, x.shape)));
  return apply(x.op, factors, x.attrs);
}

/** Cuts the reduced axis into chunks, and reduces within each or across them, and then what is left. */
function inChunks(node: Node, axis: number, length: number, first: "within" | "across"): Node {
  const [x] = node.inputs;
  const reduce = (part: Node, shape: Shape): Node => splitReduction(apply(node.op as ReduceOp, [part], shape));
  const chunks = Math.floor(x.shape[axis] / length);
  const whole = throughProduct(x, (each) =>
    reshape(slice(each, axis, 0, chunks * length), x.shape.toSpliced(axis, 1, chunks, length)),
  );
  const reduced = reduce(whole, whole.shape.with(first === "within" ? axis + 1 : axis, 1));
  const partial = reshape(reduced, x.shape.with(axis, first === "within" ? chunks : length));
  const rest = throughProduct(x, (each) => slice(each, axis, chunks * length));
  if (rest.size === 0) return reduce(partial, node.shape);
  return reduce(concat([partial, rest.shape[axis] === 1 ? rest : reduce(rest, node.shape)], axis), node.shape);
}

/** A constant's value, rounded to its dtype. */
function storedValue({ dtype, attrs }: Node<{ value: number }>): number {
  if (dtype === "f32") return attrs.value;
  const [value, bytes] = [Float64Array.of(attrs.value), new Uint8Array(8)];
  encode(dtype, value, bytes);
  decode(dtype, bytes, value);
  return value[0];
}

export function mapProblem(step: Step, { shape, reduced = shape }: Domain, context: SegmentContext): MapProblem {
  const operands: MapOperand[] = [];
  const terms: Term[] = [];
  const termOf = new Map<Node | string, number>();
  const addTerm = (key: Node | string, make: () => Term): number => {
    if (!termOf.has(key)) termOf.set(key, terms.push(make()) - 1);
    return termOf.get(key) as number;
  };
  const addOperand = (node: Node, layout: Layout): number => {
    const pointer = pointerTo(node, context, layout.offset);
    return operands.push({ dtype: node.dtype as PlainDType, pointer, strides: broadcastStrides(layout, shape) }) - 1;
  };

  const inputValue = (input: Node): number => {
    const { storage } = input;
    const dtype = input.dtype as PlainDType;
    if (storage.is(constantOp))
      return addTerm(storage, () => ({ kind: "constant", dtype, inputs: [], value: storedValue(storage) }));
    if (termOf.has(storage)) return termOf.get(storage) as number;
    const key = `${storage.id} ${input.offset} ${broadcastStrides(input, shape).join()}`;
    return addTerm(key, () => ({ kind: "load", dtype, inputs: [], operand: addOperand(input, input) }));
  };
  for (const node of step.nodes) {
    const inputs = operandsOf(node).map(inputValue);
    const { kind, name, updates } = node.op;
    const dtype = node.dtype as PlainDType;
    if (name === constantOp.name) inputValue(node);
    else if (kind === "reduce") addTerm(node, () => ({ kind: "reduce", dtype, inputs, name: name as ReduceKind }));
    else addTerm(node, () => ({ kind: "elementwise", dtype, inputs, name: updates ? "copy" : name }));
  }
  const stores = step.writes.map((node) => ({
    term: termOf.get(node) as number,
    operand: addOperand(node, node.is(asStridedScatterOp) ? node.attrs : node),
  }));
  const kept = broadcastStrides(denseLayout(reduced), shape);
  return { shape, reduced: shape.map((extent, axis) => extent > 1 && kept[axis] === 0), operands, terms, stores };
}

/** Merges axes wherever the strides allow, and leaves at least one. */
export function withMergedAxes(problem: MapProblem): MapProblem {
  const { shape, reduced, operands } = problem;
  if (shape.every((extent) => extent === 1)) {
    const scalars = operands.map((operand) => ({ ...operand, strides: [0] }));
    return { ...problem, shape: [1], reduced: [false], operands: scalars };
  }
  const kept = broadcastStrides(denseLayout(shape.map((extent, axis) => (reduced[axis] ? 1 : extent))), shape);
  const merged = mergeAxes(shape, [...operands.map((operand) => operand.strides), kept]);
  return {
    ...problem,
    shape: merged.shape,
    reduced: merged.strides[operands.length].map((stride) => stride === 0),
    operands: operands.map((operand, i) => ({ ...operand, strides: merged.strides[i] })),
  };
}

/** Saturates an i64, whose low and high words are operands 0 and 1, to an i32, which is the last term. */
function narrowingTerms(): Term[] {
  const terms: Term[] = [];
  const add = (term: Term): number => terms.push(term) - 1;
  const constant = (value: number): number => add({ kind: "constant", dtype: "i32", inputs: [], value });
  const test = (name: string, ...inputs: number[]): number => add({ kind: "elementwise", dtype: "bool", name, inputs });
  const where = (...inputs: number[]): number => add({ kind: "elementwise", dtype: "i32", name: "where", inputs });

  const [low, high] = [0, 1].map((operand) => add({ kind: "load", dtype: "i32", inputs: [], operand }));
  const zero = constant(0);
  const signOfLow = where(test("lt", low, zero), constant(-1), zero);
  const limit = where(test("lt", high, zero), constant(-(2 ** 31)), constant(2 ** 31 - 1));
  where(test("eq", high, signOfLow), low, limit);
  return terms;
}

/** Converts i64 indices to i32. The GPU has no 64-bit integers, so each is read as a pair of words. */
export function narrowingProblem(node: Node, context: SegmentContext): MapProblem {
  const [x] = node.inputs;
  const low = { dtype: "i32", pointer: pointerTo(x, context), strides: x.strides.map((stride) => 2 * stride) } as const;
  const operands = [low, { ...low, pointer: offsetBy(low.pointer, 4) }, operandOf<"i32">(node, context)];
  const terms = narrowingTerms();
  const stores = [{ term: terms.length - 1, operand: 2 }];
  return withMergedAxes({ shape: node.shape, reduced: node.shape.map(() => false), operands, terms, stores });
}
