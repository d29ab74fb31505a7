// Lowers a cumulative sum for the CPU backends. A very long axis is cut into chunks, so that threads can share it: the
// chunks' totals are summed first, and each chunk then starts from those before it. The cut depends on the shape alone.
import { bytesFor, elementCount, isQuantized, type PlainDType } from "../../../dtypes/layout.js";
import { reshapeStrides } from "../../../graph/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import { type CumsumProblem, cumsumWork, MAX_COLUMNS, totalType } from "../../../kernels/cumsum.js";
import { times } from "../../../kernels/loops.js";
import { mergeWork, type Operand, offsetBy } from "../../../kernels/task.js";
import { cast, copy, plainDType } from "../../../ops/cast.js";
import { type CumsumAttrs, cumsum, cumsumOp, sum } from "../../../ops/reduce.js";
import { slice } from "../../../ops/strided.js";
import { reshape } from "../../../ops/views.js";
import { blockAligned, operandOf, pointerTo } from "../../operands.js";
import type { CpuRule, StepContext } from "./context.js";

/** A sum over more elements than this, in the widest task, is cut into chunks of about `CHUNK_ELEMENTS`. */
const MAX_TASK_ELEMENTS = 2 ** 21;
const CHUNK_ELEMENTS = 2 ** 18;

interface ChunkedAttrs extends CumsumAttrs {
  readonly chunkLength: number;
}

/** Its second input is the cumulative sum of the totals of all chunks but the last. */
const chunkedCumsumOp: Op<ChunkedAttrs> = { name: "chunkedCumsum", kind: "opaque", infer: cumsumOp.infer };

/** `[outer, length, inner]` */
function threeAxes(shape: readonly number[], axis: number): number[] {
  return [elementCount(shape.slice(0, axis)), shape[axis], elementCount(shape.slice(axis + 1))];
}

/** The strides of `threeAxes`, if `x` has them and is contiguous as the kernels require. */
function kernelStrides(x: Node, axis: number): number[] | undefined {
  const shape = threeAxes(x.shape, axis);
  const strides = reshapeStrides(x, shape);
  const innermost = shape.findLastIndex((extent, i) => i > 0 && extent > 1);
  return !isQuantized(x.dtype) && strides && (innermost < 0 || strides[innermost] === 1) ? strides : undefined;
}

function problemOf(node: Node<CumsumAttrs>, context: StepContext): CumsumProblem {
  const [x] = node.inputs;
  const { axis, reverse } = node.attrs;
  const shape = threeAxes(x.shape, axis);
  return {
    shape,
    reverse,
    x: operandOf(x, context, kernelStrides(x, axis)),
    out: operandOf(node, context, kernelStrides(node, axis)),
  };
}

const cumsumRule: CpuRule<CumsumAttrs> = {
  op: cumsumOp,
  lower(node) {
    const [given] = node.inputs;
    const { axis, reverse } = node.attrs;
    const x = kernelStrides(given, axis) ? given : copy(blockAligned(given), plainDType(given));
    const [outer, length, inner] = threeAxes(x.shape, axis);
    const columns = Math.min(inner, MAX_COLUMNS);
    if (length * columns <= MAX_TASK_ELEMENTS) return node.withInputs([x]);

    const chunkLength = Math.ceil(CHUNK_ELEMENTS / columns);
    const chunks = Math.ceil(length / chunkLength) - 1;
    const start = reverse ? length - chunks * chunkLength : 0;
    const whole = slice(reshape(x, [outer, length, inner]), 1, start, start + chunks * chunkLength);
    const totals = sum(cast(reshape(whole, [outer, chunks, chunkLength, inner]), totalType(x.dtype as PlainDType)), 2);
    return apply(chunkedCumsumOp, [x, cumsum(totals, 1, reverse)], { axis, reverse, chunkLength });
  },
  supports: ({ inputs: [x], attrs }) => kernelStrides(x, attrs.axis) !== undefined,
  work: (node, context) => cumsumWork(context.target, problemOf(node, context), context.threads),
};

const chunkedCumsumRule: CpuRule<ChunkedAttrs> = {
  op: chunkedCumsumOp,
  supports: () => true,
  work(node, context) {
    const { shape, reverse, x, out } = problemOf(node, context);
    const [, sums] = node.inputs;
    const [chunks, { chunkLength }] = [sums.shape[1], node.attrs];
    const works = times(chunks + 1, (chunk) => {
      const length = Math.min(chunkLength, shape[1] - chunk * chunkLength);
      const start = reverse ? shape[1] - chunk * chunkLength - length : chunk * chunkLength;
      const from = (operand: Operand<PlainDType>): Operand<PlainDType> => ({
        ...operand,
        pointer: offsetBy(operand.pointer, bytesFor(operand.dtype, start * operand.strides[1])),
      });
      const before = (reverse ? chunks - chunk : chunk - 1) * sums.strides[1];
      const initial = { pointer: pointerTo(sums, context, before), strides: sums.strides.with(1, 0) };
      const part = { shape: shape.with(1, length), reverse, x: from(x), out: from(out) };
      return cumsumWork(context.target, chunk === 0 ? part : { ...part, initial }, 1);
    });
    return mergeWork(works);
  },
};

export const CUMSUM_RULES: readonly CpuRule[] = [cumsumRule, chunkedCumsumRule];
