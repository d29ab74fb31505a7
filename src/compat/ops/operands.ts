// What C's builders have in common: in-place twins, results of their first operand's type, and tiling.

import { checkNumber } from "../../base/checks.js";
import { GgmlError, refuse } from "../../base/errors.js";
import type { Shape } from "../../graph/layout.js";
import { formatShape, padShape, sameShape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { alibiSlopes } from "../../ops/attention.js";
import { accumulator, cast } from "../../ops/cast.js";
import { checkReal, isReal } from "../../ops/checks.js";
import { slice } from "../../ops/strided.js";
import { expand, reshape, unsqueeze } from "../../ops/views.js";
import type { GgmlContext } from "../core/builder.js";
import { type Definition, record } from "../core/builder.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";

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

/** Tensors of real numbers that must have one shape, by their names in C. */
export function checkAlike(operands: Record<string, Node>): void {
  const [first] = Object.values(operands);
  for (const [name, x] of Object.entries(operands)) {
    checkReal(name, x);
    if (!sameShape(x.shape, first.shape)) refuse("SHAPE", `${Object.keys(operands).join(", ")} need the same ne`);
  }
}

/** A tensor that must hold so many real numbers, as a vector. */
export function vectorOf(name: string, x: Node, length: number): Node {
  checkReal(name, x);
  if (x.size !== length) refuse("SHAPE", `${name} must have ${length} elements, not ${x.size}`);
  return reshape(x, [length]);
}

/** Repeats an axis up to `extent`, a multiple of its own: `"interleave"` gives 0 0 1 1, and `"tile"` gives 0 1 0 1. */
export function repeatAxis(name: string, x: Node, axis: number, extent: number, order: "interleave" | "tile"): Node {
  const own = x.shape[axis];
  if (own === extent) return x;
  if (extent % own !== 0) refuse("SHAPE", `ne[${x.rank - 1 - axis}] of ${name} must divide ${extent}, but is ${own}`);
  const at = order === "interleave" ? axis + 1 : axis;
  return reshape(expand(unsqueeze(x, at), x.shape.toSpliced(at, 0, extent / own)), x.shape.with(axis, extent));
}

/** A mask for scores of this shape. It may be padded with rows and columns, and it cycles over heads and batches. */
export function maskFor(mask: Node, [batch, heads, rows, columns]: readonly number[]): Node {
  checkReal("the mask", mask);
  if (mask.shape[2] < rows || mask.shape[3] < columns) {
    refuse("SHAPE", `the mask must cover the scores, of ne[${columns}, ${rows}]`);
  }
  const used = slice(slice(mask, 2, 0, rows), 3, 0, columns);
  return repeatAxis("the mask", repeatAxis("the mask", used, 1, heads, "tile"), 0, batch, "tile");
}

/** ALiBi's slope for each head, if `max_bias` asks for them. */
export function slopesFor(heads: number, maxBias: number, mask: Node | undefined): Node | undefined {
  if (checkNumber("max_bias", maxBias) <= 0) return undefined;
  if (mask === undefined) refuse("ARGUMENT", `a max_bias of ${maxBias} needs a mask, which ALiBi's slopes multiply`);
  return alibiSlopes(heads, maxBias);
}

/** A source without its leading axes of size 1, once it is known to have this shape. */
export function exactly(name: string, x: Node, shape: Shape): Node {
  if (!sameShape(x.shape, padShape(shape, x.rank))) {
    refuse(
      "SHAPE",
      `${name} must have ne${formatShape(shape.toReversed())}, not ne${formatShape(x.shape.toReversed())}`,
    );
  }
  return reshape(x, shape);
}
