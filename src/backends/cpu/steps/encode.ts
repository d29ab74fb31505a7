// Quantising on the CPU backends, and moving quantised blocks as they are. `to` is one encoding step. `setRows` encodes
// its values and then scatters their bytes, except into q8_0, where a KV cache gains from doing both in one step.
import { GgmlError } from "../../../base/errors.js";
import { decode, encode } from "../../../dtypes/codec.js";
import { bytesFor, type DType, LAYOUTS } from "../../../dtypes/layout.js";
import { isBlockAligned, isDense } from "../../../graph/layout.js";
import { apply, type Node, type Op } from "../../../graph/node.js";
import { encodeWork } from "../../../kernels/encode/tensor.js";
import { type Encoding, hasEncoderKernel } from "../../../kernels/encode/types.js";
import { mapWork } from "../../../kernels/map/plan.js";
import type { MapOperand } from "../../../kernels/map/problem.js";
import type { Work } from "../../../kernels/task.js";
import { copy, copyOp, type MapAttrs } from "../../../ops/cast.js";
import { withMergedAxes } from "../../map-problem.js";
import { blockAligned, pointerTo } from "../../operands.js";
import type { CpuRule, OperandBytes, StepContext } from "./context.js";

/** A copy whose errors count a value's index from the start of its row, as those of `setRows` do. */
const encodeRowsOp: Op<MapAttrs> = { name: "encodeRows", kind: "opaque", infer: copyOp.infer };

const encodingOf = ({ dtype, inputs: [x] }: Node): { from: DType; to: DType } => ({ from: x.dtype, to: dtype });

export const isEncoding = (node: Node): boolean => hasEncoderKernel(encodingOf(node)) && isDense(node.inputs[0]);

/** Values in a form that the encoders read. */
export function encodable(x: Node, to: DType): Node {
  return hasEncoderKernel({ from: x.dtype, to }) && isDense(x) ? x : copy(blockAligned(x), "f32");
}

export const encodedRows = (values: Node, dtype: DType): Node =>
  apply(encodeRowsOp, [encodable(values, dtype)], { dtype });

export function encodingWork(node: Node, context: StepContext): Work {
  const operands = { values: pointerTo(node.inputs[0], context), out: pointerTo(node, context) };
  const problem = { ...(encodingOf(node) as Encoding), ...operands, count: node.size, matchesScalar: true };
  return encodeWork(context.target, problem, context.threads);
}

/** The scalar encoder says what is wrong with the block that a kernel refused. */
export function encodingError(node: Node, block: number, bytesOf: OperandBytes): Error {
  const [x] = node.inputs;
  const { blockLength, blockBytes } = LAYOUTS[node.dtype];
  const [first, values] = [block * blockLength, new Float32Array(blockLength)];
  decode(x.dtype, bytesOf(x, first, blockLength), values);
  try {
    encode(node.dtype, values, new Uint8Array(blockBytes), node.is(copyOp) ? first : first % x.shape[x.rank - 1]);
  } catch (error) {
    if (!(error instanceof GgmlError)) throw error;
    return new GgmlError(error.code, `${node.userOp}: ${error.message}`);
  }
  return new GgmlError("BACKEND", `${node.userOp}: a kernel refused block ${block}, which ${node.dtype} can hold`);
}

export const encodeRowsRule: CpuRule<MapAttrs> = {
  op: encodeRowsOp,
  supports: isEncoding,
  work: encodingWork,
  error: encodingError,
};

/** The widest integers that tile a quantised block. */
const integerTypeOf = (dtype: DType): "i32" | "i16" | "i8" =>
  (["i32", "i16"] as const).find((type) => LAYOUTS[dtype].blockBytes % bytesFor(type, 1) === 0) ?? "i8";

/** Whole quantised blocks, as rows of integers. */
export function asIntegers(x: Node, context: StepContext): MapOperand & { readonly shape: number[] } {
  const dtype = integerTypeOf(x.dtype);
  const inIntegers = (elements: number): number => bytesFor(x.dtype, elements) / bytesFor(dtype, 1);
  const shape = x.shape.with(-1, inIntegers(x.shape[x.rank - 1]));
  return { dtype, shape, pointer: pointerTo(x, context), strides: x.strides.map(inIntegers).with(-1, 1) };
}

export const movesBlocks = (from: Node, to: DType): boolean => from.dtype === to && isBlockAligned(from, to);

export function copyBlocksWork(node: Node, context: StepContext): Work {
  const operands = [node.inputs[0], node].map((each) => asIntegers(each, context));
  const [{ dtype, shape }] = operands;
  const terms = [{ kind: "load", dtype, inputs: [], operand: 0 }] as const;
  const problem = { shape, reduced: shape.map(() => false), operands, terms, stores: [{ term: 0, operand: 1 }] };
  return mapWork(context.target, withMergedAxes(problem), context.threads);
}
