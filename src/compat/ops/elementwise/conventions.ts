// What C's builders have in common: in-place twins, results of their first operand's type, and tiling.
import { GgmlError, refuse } from "../../../base/errors.js";
import type { Shape } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { cast } from "../../../ops/cast.js";
import { isReal } from "../../../ops/checks.js";
import { accumulator } from "../../../ops/promotion.js";
import { type Definition, record } from "../../builder.js";
import type { GgmlContext } from "../../context.js";
import { checkTensor, type GgmlTensor } from "../../tensor.js";

export type Builder<Args extends unknown[] = []> = (ctx: GgmlContext, a: GgmlTensor, ...args: Args) => GgmlTensor;
export type Unnamed<Params> = Omit<Definition<Params>, "name" | "into">;

/** A builder, and its `_inplace` twin, which writes over the first tensor. */
export function twins<Args extends unknown[], Params = undefined>(
  name: string,
  define: (a: GgmlTensor, ...args: Args) => Unnamed<Params>,
): [Builder<Args>, Builder<Args>] {
  return [
    (ctx, a, ...args) => record(ctx, { ...define(a, ...args), name }),
    (ctx, a, ...args) => record(ctx, { ...define(a, ...args), name: `${name}_inplace`, into: a }),
  ];
}

export const widened = (x: Node): Node => (isReal(x.dtype) ? cast(x, accumulator(x.dtype)) : x);

/** Computes at full precision, and rounds once to the operand's own type. */
export function inOwnType(x: Node, compute: (x: Node) => Node): Node {
  return cast(compute(widened(x)), x.dtype);
}

/** An argument that C declares as `float`. */
export function float(name: string, value: number): number {
  if (typeof value !== "number") refuse("ARGUMENT", `${name} must be a number, not ${String(value)}`);
  return Math.fround(value);
}

/** What a table holds for a value of one of C's enums. */
export function lookUp<T>(table: Readonly<Record<number, T>>, value: number, prefix: string): T {
  if (typeof value === "number" && value in table) return table[value];
  refuse("ARGUMENT", `${String(value)} is not one of the ${prefix}_* constants`);
}

/** How often a tile fits along each axis. */
export function tileCounts(tile: Shape, whole: Shape): number[] {
  const counts = whole.map((extent, axis) => (extent === tile[axis] ? 1 : extent / tile[axis]));
  if (counts.every(Number.isInteger)) return counts;
  refuse(
    "SHAPE",
    `ne[${tile.toReversed()}] cannot be repeated to fill ne[${whole.toReversed()}]: each size must divide`,
  );
}

/** Which of an op's variants a tensor is the result of. */
export function variantOf(caller: string, tensor: GgmlTensor, op: number): number {
  const { operation } = checkTensor(caller, tensor);
  if (operation !== undefined && tensor.op === op) return (operation.params as { variant: number }).variant;
  throw new GgmlError(
    "ARGUMENT",
    `${caller} does not apply to ${operation ? `the result of ${operation.name}` : tensor}`,
  );
}
