/**
 * Lowers argsort for the CPU backends. A row that fits in scratch memory is one kernel's job. Of a longer one, top-k
 * takes each chunk's best and then the best of those, and a full sort becomes the passes of a parallel radix sort.
 */
import { isQuantized, type PlainDType } from "../../../dtypes/layout.js";
import { mergeAxes } from "../../../graph/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import type { Target } from "../../../kernels/language/emitter.js";
import { times } from "../../../kernels/loops.js";
import { BUCKETS, digitCount, keyWords, type SortOrder } from "../../../kernels/sort/items.js";
import {
  chunkCount,
  countWork,
  itemsWork,
  type LongRows,
  type RadixStep,
  scatterWork,
} from "../../../kernels/sort/passes.js";
import { MAX_ROW_LENGTH, selects, sortRows } from "../../../kernels/sort/rows.js";
import { mergeWork, type Range, splitRange, type Work } from "../../../kernels/task.js";
import { cast, contiguous, plainDType } from "../../../ops/cast.js";
import { add, lt, sub, where } from "../../../ops/elementwise.js";
import { takeRows } from "../../../ops/indexing.js";
import { constant } from "../../../ops/leaves.js";
import { cumsum, max, min } from "../../../ops/reduce.js";
import { type ArgsortAttrs, argsortOp } from "../../../ops/sort.js";
import { slice } from "../../../ops/strided.js";
import { reshape, squeeze, unsqueeze } from "../../../ops/views.js";
import { splitReduction } from "../../map-problem.js";
import { hasContiguousRows, pointerTo, withContiguousRows } from "../../operands.js";
import type { CpuRule, StepContext } from "./context.js";

/** Whole vectors, so that all chunks but the last share a kernel. */
const CHUNK_GRAIN = 16;

interface PassAttrs extends SortOrder {
  readonly pass: number;
}

/** `[rows, length]` gives `[rows, length, words]`: each element's key, and then its index. */
const sortItemsOp: Op<SortOrder> = {
  name: "sortItems",
  kind: "opaque",
  infer: ([x], { dtype }) => ({ dtype: "i32", shape: [...x.shape, keyWords(dtype) + 1] }),
};

/** Takes the original items, those of the pass before, and the number of skipped passes. */
const countDigitsOp: Op<PassAttrs> = {
  name: "countDigits",
  kind: "opaque",
  infer: ([{ shape }]) => ({ dtype: "i32", shape: [shape[0], BUCKETS * chunkCount(shape[1])] }),
};

/** Takes the same, and the exclusive prefix sums of the counts. */
const scatterByDigitOp: Op<PassAttrs> = {
  name: "scatterByDigit",
  kind: "opaque",
  infer: ([{ dtype, shape }]) => ({ dtype, shape }),
};

const lengthOf = (x: Node): number => x.shape[x.rank - 1];

/** Each is at least half of the maximum, and so holds any k that `selects`. */
const chunksOf = (x: Node): Range[] => splitRange(lengthOf(x), Math.ceil(lengthOf(x) / MAX_ROW_LENGTH), CHUNK_GRAIN);

/** The top k of each chunk of a row, one chunk after another, as indices into the row. */
const chunkTopKOp: Op<ArgsortAttrs> = {
  name: "chunkTopK",
  kind: "opaque",
  infer: ([x], { count }) => ({ dtype: "i32", shape: x.shape.with(-1, chunksOf(x).length * count) }),
};

/** How many leading digits are zero in every element, as an i32. Only integers are worth the look. */
function zeroDigits(x: Node): Node {
  if (x.dtype !== "i32" && x.dtype !== "i64") return constant(0, "i32");
  // Rounding to f32 keeps signs, and never takes a number below a power of two that it had reached.
  const [least, greatest] = [min, max].map((extreme) =>
    cast(splitReduction(extreme(reshape(x, [-1]), 0, true)), "f32"),
  );
  const areZero = times(digitCount(x.dtype) - 1, (digit) => cast(lt(greatest, BUCKETS ** (digit + 1)), "i32"));
  return where(
    lt(least, 0),
    0,
    areZero.reduce((a, b) => add(a, b)),
  );
}

function lowerArgsort(given: Node, { descending, count }: ArgsortAttrs, target: Target): Node {
  const x = withContiguousRows(given, [plainDType(given)]);
  if (lengthOf(x) <= MAX_ROW_LENGTH) return apply(argsortOp, [x], { descending, count });
  if (selects(target, MAX_ROW_LENGTH, count)) return topKByChunks(x, { descending, count }, target);
  const order = { dtype: x.dtype as PlainDType, descending };
  const rows = reshape(contiguous(x), [-1, lengthOf(x)]);
  const [original, skipped] = [apply(sortItemsOp, [rows], order), zeroDigits(rows)];
  let items: Node = original;
  for (let pass = 0; pass < digitCount(order.dtype); pass++) {
    const counts = apply(countDigitsOp, [original, items, skipped], { ...order, pass });
    items = apply(scatterByDigitOp, [original, items, skipped, sub(cumsum(counts, -1), counts)], { ...order, pass });
  }
  return reshape(slice(slice(items, 1, 0, count), 2, keyWords(order.dtype)), x.shape.with(-1, count));
}

/** Equal values stay in the order of their indices, within a chunk and from one to the next, so this is stable too. */
function topKByChunks(x: Node, attrs: ArgsortAttrs, target: Target): Node {
  const candidates = apply(chunkTopKOp, [x], attrs);
  const pick = (from: Node, indices: Node): Node => squeeze(takeRows(unsqueeze(from, -1), indices), -1);
  return pick(candidates, lowerArgsort(pick(x, candidates), attrs, target));
}

/** Sorts these ranges of each row apart, into equal parts of the result's row. */
function sortRanges(node: Node<ArgsortAttrs>, ranges: readonly Range[], context: StepContext): Work {
  const [x] = node.inputs;
  const { shape, strides } = mergeAxes(x.shape.slice(0, -1), [x.strides, node.strides]);
  const count = lengthOf(node) / ranges.length;
  const works = ranges.map(({ start, length }, i) => {
    const problem = {
      dtype: x.dtype as PlainDType,
      descending: node.attrs.descending,
      batch: shape,
      length,
      count,
      firstIndex: start,
      x: { pointer: pointerTo(x, context, x.offset + start), strides: strides[0] },
      out: { pointer: pointerTo(node, context, i * count), strides: strides[1] },
    };
    return sortRows(context.target, problem, context.threads);
  });
  return mergeWork(works);
}

const argsortRule: CpuRule<ArgsortAttrs> = {
  op: argsortOp,
  lower: (node, target) => lowerArgsort(node.inputs[0], node.attrs, target),
  supports: ({ inputs: [x] }) => !isQuantized(x.dtype) && hasContiguousRows(x) && lengthOf(x) <= MAX_ROW_LENGTH,
  work: (node, context) => sortRanges(node, [{ start: 0, length: lengthOf(node.inputs[0]) }], context),
};

const chunkTopKRule: CpuRule<ArgsortAttrs> = {
  op: chunkTopKOp,
  supports: () => true,
  work: (node, context) => sortRanges(node, chunksOf(node.inputs[0]), context),
};

function longRows({ attrs: { dtype, descending }, inputs: [{ shape }] }: Node<SortOrder>): LongRows {
  return { dtype, descending, rows: shape[0], length: shape[1] };
}

const sortItemsRule: CpuRule<SortOrder> = {
  op: sortItemsOp,
  supports: () => true,
  work: (node, context) =>
    itemsWork(context.target, longRows(node), pointerTo(node.inputs[0], context), pointerTo(node, context)),
};

function radixStep(node: Node<PassAttrs>, table: Node, context: StepContext): RadixStep {
  const [original, previous, skipped, counters] = [...node.inputs.slice(0, 3), table].map((each) =>
    pointerTo(each, context),
  );
  return { ...longRows(node), pass: node.attrs.pass, original, previous, skipped, counters };
}

const countDigitsRule: CpuRule<PassAttrs> = {
  op: countDigitsOp,
  supports: () => true,
  work: (node, context) => countWork(radixStep(node, node, context)),
};

const scatterByDigitRule: CpuRule<PassAttrs> = {
  op: scatterByDigitOp,
  supports: () => true,
  work: (node, context) => scatterWork(radixStep(node, node.inputs[3], context), pointerTo(node, context)),
};

export const SORT_RULES: readonly CpuRule[] = [
  argsortRule,
  chunkTopKRule,
  sortItemsRule,
  countDigitsRule,
  scatterByDigitRule,
];
