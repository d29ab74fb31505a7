import { refuse } from "../../../base/errors.js";
import { formatShape, padShape, type Shape, sameShape } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { expand, reshape, unsqueeze } from "../../../ops/views.js";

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

/** Stretches an axis to `extent`: by repeating the whole of it (`0 1 0 1`), or each index (`0 0 1 1`). */
export function stretched(name: string, x: Node, axis: number, extent: number, repeat: "whole" | "each"): Node {
  const own = x.shape[axis];
  if (own === extent) return x;
  if (extent % own !== 0) refuse("SHAPE", `${name} has ${own} on an axis where a divisor of ${extent} is needed`);
  const added = repeat === "whole" ? axis : axis + 1;
  return reshape(expand(unsqueeze(x, added), x.shape.toSpliced(added, 0, extent / own)), x.shape.with(axis, extent));
}
