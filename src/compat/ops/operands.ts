// Helpers that ggml.h's op builders share: `_inplace` variants, precision, shape checks and C's broadcasting by
// repetition.
import { refuse } from "../../base/errors.js";
import { formatShape, padShape, type Shape, sameShape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { accumulator, cast } from "../../ops/cast.js";
import { checkReal, isReal } from "../../ops/checks.js";
import { expand, reshape, unsqueeze } from "../../ops/views.js";
import { buildOp, type GgmlContext, type OpDefinition } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";

export type Builder<Args extends unknown[] = []> = (ctx: GgmlContext, a: GgmlTensor, ...args: Args) => GgmlTensor;
export type OpSpec<Params> = Omit<OpDefinition<Params>, "name" | "into">;

/** Makes a builder and its `_inplace` variant, which overwrites the first tensor. */
export function withInplace<Args extends unknown[], Params = undefined>(
  name: string,
  define: (a: GgmlTensor, ...args: Args) => OpSpec<Params>,
): [Builder<Args>, Builder<Args>] {
  return [
    (ctx, a, ...args) => buildOp(ctx, { ...define(a, ...args), name }),
    (ctx, a, ...args) => buildOp(ctx, { ...define(a, ...args), name: `${name}_inplace`, into: a }),
  ];
}

export const upcast = (x: Node): Node => (isReal(x.dtype) ? cast(x, accumulator(x.dtype)) : x);

/** Computes in the accumulator type, and rounds once to the operand's type. */
export function inOperandType(x: Node, compute: (x: Node) => Node): Node {
  return cast(compute(upcast(x)), x.dtype);
}

/** An argument that C declares as `float`. */
export function float(name: string, value: number): number {
  if (typeof value !== "number") refuse("ARGUMENT", `${name} must be a number, not ${String(value)}`);
  return Math.fround(value);
}

/** How many times a tile repeats along each axis. */
export function tileCounts(tile: Shape, whole: Shape): number[] {
  const counts = whole.map((extent, axis) => (extent === tile[axis] ? 1 : extent / tile[axis]));
  if (counts.every(Number.isInteger)) return counts;
  refuse(
    "SHAPE",
    `ne[${tile.toReversed()}] cannot be repeated to fill ne[${whole.toReversed()}]: each size must divide`,
  );
}

/** Checks that operands, keyed by their C names, are real and have one shape. */
export function checkSameShape(operands: Record<string, Node>): void {
  const [first] = Object.values(operands);
  for (const [name, x] of Object.entries(operands)) {
    checkReal(name, x);
    if (!sameShape(x.shape, first.shape)) refuse("SHAPE", `${Object.keys(operands).join(", ")} need the same ne`);
  }
}

/** Flattens a tensor that must hold `length` real numbers. */
export function asVector(name: string, x: Node, length: number): Node {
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

/** Checks a source's shape, and drops its leading axes of size 1. */
export function expectShape(name: string, x: Node, shape: Shape): Node {
  if (!sameShape(x.shape, padShape(shape, x.rank))) {
    refuse(
      "SHAPE",
      `${name} must have ne${formatShape(shape.toReversed())}, not ne${formatShape(x.shape.toReversed())}`,
    );
  }
  return reshape(x, shape);
}
