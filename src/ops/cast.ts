// Type promotion, and the copy primitive that converts between dtypes and layouts.
import { type DType, isFloat, isQuantized } from "../dtypes/layout.js";
import { isBlockAligned, isDense } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { checkWholeBlocks } from "./checks.js";
import { constant } from "./leaves.js";

/** A number is weakly typed: it takes the dtype of the tensor operands, if that can hold it. */
export type Operand = Node | number;

const PROMOTION_ORDER: Partial<Record<DType, number>> = { bool: 0, i32: 1, i64: 2, f16: 3, bf16: 3, f32: 4, f64: 5 };

/** The dtype in which arithmetic on this one is done. */
function computeDType(dtype: DType): DType {
  if (isQuantized(dtype)) return "f32";
  return dtype === "i8" || dtype === "i16" ? "i32" : dtype;
}

function promotePair(a: DType, b: DType): DType {
  const difference = (PROMOTION_ORDER[a] ?? 0) - (PROMOTION_ORDER[b] ?? 0);
  if (difference === 0) return a === b ? a : "f32";
  return difference > 0 ? a : b;
}

function promoteWith(dtype: DType | undefined, operand: Operand): DType | undefined {
  if (typeof operand === "number" || operand.dtype === dtype) return dtype;
  return dtype === undefined ? computeDType(operand.dtype) : promotePair(dtype, computeDType(operand.dtype));
}

function fits(value: number, dtype: DType): boolean {
  return dtype === "i64" ? Number.isSafeInteger(value) : Object.is(value | 0, value + 0);
}

/** The common dtype of the operands: bool < i32 < i64 < f16, bf16 < f32 < f64. */
export function promote(operands: readonly Operand[]): DType {
  const dtype = operands.reduce(promoteWith, undefined);
  if (dtype === undefined || isFloat(dtype)) return dtype ?? "f32";
  const numbers = operands.filter((operand) => typeof operand === "number");
  if (numbers.length === 0) return dtype;
  return numbers.every((value) => fits(value, dtype)) ? promotePair(dtype, "i32") : "f32";
}

/** The result dtype of a function such as `exp`, which promotes integers to f32. */
export function floatResult(dtype: DType): DType {
  return isFloat(dtype) ? dtype : "f32";
}

/** The dtype of accumulators, and of a composition's intermediate values. */
export function accumulator(...dtypes: DType[]): "f32" | "f64" {
  return dtypes.includes("f64") ? "f64" : "f32";
}

/** The attributes of an elementwise op: the dtype of its result. */
export interface MapAttrs {
  readonly dtype: DType;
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

/** Like `cast`, but also requantises a view that cuts through quantised blocks. */
export function storedAs(x: Node, dtype: DType): Node {
  return x.dtype === dtype && isBlockAligned(x, dtype) ? x : copy(x, dtype);
}

/** The base for a scatter. A view that cuts through quantised blocks is dequantised to f32 first. */
export function updatable(x: Node): Node {
  return isBlockAligned(x, x.dtype) ? x : copy(x, "f32");
}

export function contiguous(x: Node): Node {
  return isDense(x) ? x : copy(x);
}

/** The dtype for a rearrangement of `x`: f32 if it is quantised, since the result may cut through blocks. */
export const plainDType = (x: Node): DType => (isQuantized(x.dtype) ? "f32" : x.dtype);

/** Prepares an operand for an elementwise op that computes in `dtype`. Kernels widen f16 and bf16 as they load them. */
export function operandIn(dtype: DType, operand: Operand): Node {
  if (typeof operand === "number") return constant(operand, isFloat(dtype) ? accumulator(dtype) : dtype);
  if (!isFloat(dtype)) return cast(operand, dtype);
  return isFloat(operand.dtype) ? operand : cast(operand, isQuantized(operand.dtype) ? "f32" : accumulator(dtype));
}

/** Upcasts to the accumulator dtype around a composition, so that a 16-bit result is rounded only once. */
export function withUpcast(x: Node, compose: (x: Node) => Node): Node {
  return cast(compose(cast(x, accumulator(x.dtype))), floatResult(x.dtype));
}
