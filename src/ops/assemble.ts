// Ops that put tensors together, or take one apart.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { show } from "../base/values.js";
import { type DType, isQuantized } from "../dtypes/layout.js";
import { denseLayout, formatShape, sameShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { plainDType } from "./cast.js";
import { checkAxis } from "./checks.js";
import { blank } from "./leaves.js";
import { promote } from "./promotion.js";
import { full, runLayout, slice, sliceRun, unsqueeze } from "./views.js";
import { writeWindow } from "./windows.js";

/** The result has the dtype in which the parts meet, unless one is given. */
export function concat(parts: readonly Node[], along: number, dtype?: DType): Node {
  if (parts.length === 0) refuse("ARGUMENT", "needs at least one tensor");
  const [first] = parts;
  const axis = checkAxis(along, first.shape);
  const odd = parts.find(
    (part) => part.rank !== first.rank || !sameShape(part.shape.with(axis, 0), first.shape.with(axis, 0)),
  );
  if (odd !== undefined) {
    refuse(
      "SHAPE",
      `shapes ${formatShape(first.shape)} and ${formatShape(odd.shape)} may differ only on axis ${along}`,
    );
  }
  const shape = first.shape.with(
    axis,
    parts.reduce((total, part) => total + part.shape[axis], 0),
  );
  const alike = !isQuantized(first.dtype) && parts.every((part) => part.dtype === first.dtype);
  let result = blank(dtype ?? (alike ? first.dtype : promote(parts)), shape);
  let start = 0;
  for (const part of parts) {
    const length = part.shape[axis];
    result = writeWindow(result, part, runLayout(denseLayout(shape), { axis, start, length, step: 1 }));
    start += length;
  }
  return result;
}

export function stack(parts: readonly Node[], axis: number): Node {
  const odd = parts.find((part) => !sameShape(part.shape, parts[0].shape));
  if (odd !== undefined)
    refuse("SHAPE", `shapes ${formatShape(parts[0].shape)} and ${formatShape(odd.shape)} must be equal`);
  return concat(
    parts.map((part) => unsqueeze(part, axis)),
    axis,
  );
}

/** Views of the given sizes; or all of one size, the last perhaps shorter. */
export function split(x: Node, sizes: number | readonly number[], along: number): Node[] {
  const axis = checkAxis(along, x.shape);
  const extent = x.shape[axis];
  if (typeof sizes === "number") {
    const count = Math.max(1, Math.ceil(extent / checkInteger("the size", sizes, 1)));
    return Array.from({ length: count }, (_, i) => slice(x, axis, i * sizes, (i + 1) * sizes));
  }
  if (!Array.isArray(sizes) || sizes.reduce((total, size) => total + checkInteger("a size", size, 0), 0) !== extent) {
    refuse("SHAPE", `sizes ${show(sizes)} do not add up to axis ${along} of shape ${formatShape(x.shape)}`);
  }
  let end = 0;
  return sizes.map((size) => {
    end += size;
    return slice(x, axis, end - size, end);
  });
}

/** `base` with `values` in place of that slice of it. */
export function writeSlice(base: Node, values: Node, axis: number, start?: number, end?: number, step?: number): Node {
  return writeWindow(base, values, runLayout(denseLayout(base.shape), sliceRun(base.shape, axis, start, end, step)));
}

export type Padding = readonly (readonly [before: number, after: number])[];

/** Surrounds the last `padding.length` axes with a value. */
export function padConstant(x: Node, padding: Padding, value = 0): Node {
  if (padding.every(([before, after]) => before === 0 && after === 0)) return x;
  const sides = x.shape.map((_, axis) => padding[axis - x.rank + padding.length] ?? [0, 0]);
  const { shape, strides } = denseLayout(sides.map(([before, after], axis) => before + x.shape[axis] + after));
  const offset = sides.reduce((total, [before], axis) => total + before * strides[axis], 0);
  return writeWindow(full(shape, value, plainDType(x)), x, {
    shape: x.shape,
    strides,
    offset,
  });
}
