import { type DType, isFloat, isQuantized } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";

/** A number takes the dtype of the tensors beside it, where that can hold it. */
export type Operand = Node | number;

const RANKS: Partial<Record<DType, number>> = { bool: 0, i32: 1, i64: 2, f16: 3, bf16: 3, f32: 4, f64: 5 };

/** The dtype in which elements of this one take part in arithmetic. */
function widened(dtype: DType): DType {
  if (isQuantized(dtype)) return "f32";
  return dtype === "i8" || dtype === "i16" ? "i32" : dtype;
}

function join(a: DType, b: DType): DType {
  const difference = (RANKS[a] ?? 0) - (RANKS[b] ?? 0);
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
