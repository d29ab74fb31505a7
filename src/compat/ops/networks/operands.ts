import { checkNumber } from "../../../base/checks.js";
import { refuse } from "../../../base/errors.js";
import { sameShape } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { alibiSlopes } from "../../../ops/attention.js";
import { checkReal } from "../../../ops/checks.js";
import { expand, reshape, slice, unsqueeze } from "../../../ops/views.js";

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

/** Stretches an axis to a multiple of its extent: by repeating each index in a run, or the whole axis in a cycle. */
export function stretched(name: string, x: Node, axis: number, extent: number, order: "runs" | "cycle"): Node {
  const own = x.shape[axis];
  if (own === extent) return x;
  if (extent % own !== 0) refuse("SHAPE", `ne[${3 - axis}] of ${name} must divide ${extent}, but is ${own}`);
  const at = order === "runs" ? axis + 1 : axis;
  return reshape(expand(unsqueeze(x, at), x.shape.toSpliced(at, 0, extent / own)), x.shape.with(axis, extent));
}

/** A mask for scores of this shape. It may be padded with rows and columns, and it cycles over heads and batches. */
export function maskFor(mask: Node, [batch, heads, rows, columns]: readonly number[]): Node {
  checkReal("the mask", mask);
  if (mask.shape[2] < rows || mask.shape[3] < columns) {
    refuse("SHAPE", `the mask must cover the scores, of ne[${columns}, ${rows}]`);
  }
  const used = slice(slice(mask, 2, 0, rows), 3, 0, columns);
  return stretched("the mask", stretched("the mask", used, 1, heads, "cycle"), 0, batch, "cycle");
}

/** ALiBi's slope for each head, if `max_bias` asks for them. */
export function slopesFor(heads: number, maxBias: number, mask: Node | undefined): Node | undefined {
  if (checkNumber("max_bias", maxBias) <= 0) return undefined;
  if (mask === undefined) refuse("ARGUMENT", `a max_bias of ${maxBias} needs a mask, which ALiBi's slopes multiply`);
  return alibiSlopes(heads, maxBias);
}
