import { type DType, isFloat, isQuantized } from "../dtypes/layout.js";
import { isBlockAligned, isDense } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { apply, type Op } from "../graph/node.js";
import { checkWholeBlocks } from "./checks.js";
import type { MapAttrs } from "./elementwise.js";
import { constant } from "./leaves.js";

/** A number takes the dtype of the tensors beside it, where that can hold it. */
export type Operand = Node | number;

const PROMOTION_ORDER: Partial<Record<DType, number>> = { bool: 0, i32: 1, i64: 2, f16: 3, bf16: 3, f32: 4, f64: 5 };

/** The dtype in which elements of this one take part in arithmetic. */
function widened(dtype: DType): DType {
  if (isQuantized(dtype)) return "f32";
  return dtype === "i8" || dtype === "i16" ? "i32" : dtype;
}

function join(a: DType, b: DType): DType {
  const difference = (PROMOTION_ORDER[a] ?? 0) - (PROMOTION_ORDER[b] ?? 0);
  if (difference === 0) return a === b ? a : "f32";
  return difference > 0 ? a : b;
}

function joinOperand(dtype: DType | undefined, operand: Operand): DType | undefined {
  if (typeof operand === "number" || operand.dtype === dtype) return dtype;
  return dtype === undefined ? widened(operand.dtype) : join(dtype, widened(operand.dtype));
}

function fits(value: number, dtype: DType): boolean {
  return dtype === "i64" ? Number.isSafeInteger(value) : Object.is(value | 0, value + 0);
}

/** The dtype in which operands meet: bool < i32 < i64 < f16, bf16 < f32 < f64. */
export function promote(operands: readonly Operand[]): DType {
  const dtype = operands.reduce(joinOperand, undefined);
  if (dtype === undefined || isFloat(dtype)) return dtype ?? "f32";
  const numbers = operands.filter((operand) => typeof operand === "number");
  if (numbers.length === 0) return dtype;
  return numbers.every((value) => fits(value, dtype)) ? join(dtype, "i32") : "f32";
}

/** The result of a function such as `exp`, which turns integers into f32. */
export function floatResult(dtype: DType): DType {
  return isFloat(dtype) ? dtype : "f32";
}

/** The dtype in which sums and compositions keep their intermediate values. */
export function accumulator(...dtypes: DType[]): "f32" | "f64" {
  return dtypes.includes("f64") ? "f64" : "f32";
}

/** A dense copy, in the same dtype or another. */
export const copyOp: Op<MapAttrs> = {
  name: "copy",
  kind: "map",
  infer([x], { dtype }) {
    checkWholeBlocks(dtype, x.shape);
    return { dtype, shape: x.shape };
  },
  gradient: (g) => [g],
  reference: (out, [x]) => out.assign(x),
};

/** A view that cuts through quantised blocks can only be copied as f32. */
export function copy(x: Node, dtype: DType = isBlockAligned(x, x.dtype) ? x.dtype : "f32"): Node {
  return apply(copyOp, [x], { dtype });
}

export function cast(x: Node, dtype: DType): Node {
  return x.dtype === dtype ? x : copy(x, dtype);
}

/** Like `cast`, but a view that cuts through quantised blocks is encoded anew, since it has no blocks of its own. */
export function storedAs(x: Node, dtype: DType): Node {
  return x.dtype === dtype && isBlockAligned(x, dtype) ? x : copy(x, dtype);
}

/** What an update starts from. A view that cuts through quantised blocks is updated as f32. */
export function updatable(x: Node): Node {
  return isBlockAligned(x, x.dtype) ? x : copy(x, "f32");
}

export function contiguous(x: Node): Node {
  return isDense(x) ? x : copy(x);
}

/** The dtype for a rearrangement of these elements, which may cut through quantised blocks. */
export const plainDType = (x: Node): DType => (isQuantized(x.dtype) ? "f32" : x.dtype);

/** An operand that an elementwise op computing in `dtype` can read. Narrow floats are widened as they are read. */
export function operandIn(dtype: DType, operand: Operand): Node {
  if (typeof operand === "number") return constant(operand, isFloat(dtype) ? accumulator(dtype) : dtype);
  if (!isFloat(dtype)) return cast(operand, dtype);
  return isFloat(operand.dtype) ? operand : cast(operand, isQuantized(operand.dtype) ? "f32" : accumulator(dtype));
}

/** Runs a composition at full precision, so that a 16-bit result is rounded only once. */
export function withUpcast(x: Node, compose: (x: Node) => Node): Node {
  return cast(compose(cast(x, accumulator(x.dtype))), floatResult(x.dtype));
}
