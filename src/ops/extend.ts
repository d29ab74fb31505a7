// Ops that continue a tensor beyond its edges: repeating, rolling and padding.
import { checkChoice, checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { show } from "../base/values.js";
import { formatShape, padShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { concat, padConstant } from "./assemble.js";
import { type Axes, checkAxis } from "./checks.js";
import { expand, flatten, flip, reshape, slice } from "./views.js";

/** Each axis as two: which tile, and where in it. */
export function inTiles(counts: Shape, tile: Shape): Shape {
  return tile.flatMap((extent, axis) => [counts[axis], extent]);
}

/** Tiles `x`. Further counts make new leading axes. */
export function repeat(x: Node, counts: readonly number[]): Node {
  if (!Array.isArray(counts) || counts.length < x.rank) {
    refuse("SHAPE", `needs a count for each axis of shape ${formatShape(x.shape)}, not ${show(counts)}`);
  }
  const tile = padShape(x.shape, counts.length);
  const shape = tile.map((extent, axis) => extent * checkInteger("a count", counts[axis], 0));
  const single = reshape(x, inTiles(padShape([], tile.length), tile));
  return reshape(expand(single, inTiles(counts, tile)), shape);
}

function repeatAlong(x: Node, axis: number, count: number): Node {
  return repeat(x, padShape([], x.rank).with(axis, count));
}

/** `length` elements of an axis from `start`, where indices wrap around. */
function wrapped(x: Node, axis: number, start: number, length: number): Node {
  const extent = x.shape[axis];
  if (length === 0) return slice(x, axis, 0, 0);
  if (extent === 0) refuse("SHAPE", `cannot wrap around axis ${axis} of shape ${formatShape(x.shape)}, which is empty`);
  const first = ((start % extent) + extent) % extent;
  const head = slice(x, axis, first, first + length);
  const rest = length - head.shape[axis];
  if (rest === 0) return head;
  return concat([head, repeatAlong(x, axis, Math.floor(rest / extent)), slice(x, axis, 0, rest % extent)], axis);
}

/** Without axes, all elements roll in index order. */
export function roll(x: Node, shifts: number | readonly number[], axes: Axes | undefined): Node {
  if (axes === undefined) return reshape(roll(flatten(x), shifts, 0), x.shape);
  const [amounts, list] = [[shifts].flat(), [axes].flat()];
  if (amounts.length !== list.length) {
    refuse("ARGUMENT", `needs one axis for each shift, but has ${amounts.length} shifts for ${list.length} axes`);
  }
  return list.reduce((rolled: Node, along, i) => {
    const axis = checkAxis(along, x.shape);
    return wrapped(rolled, axis, -checkInteger("a shift", amounts[i]), x.shape[axis]);
  }, x);
}

const EDGES = {
  circular: (x, axis, before, after) => wrapped(x, axis, -before, before + x.shape[axis] + after),
  reflect(x, axis, before, after) {
    if (Math.max(before, after) >= x.shape[axis]) {
      const sizes = `${before} and ${after} on axis ${axis} of shape ${formatShape(x.shape)}`;
      refuse("SHAPE", `reflected padding must be shorter than its axis, but is ${sizes}`);
    }
    return concat([flip(slice(x, axis, 1, before + 1), axis), x, slice(flip(x, axis), axis, 1, after + 1)], axis);
  },
  replicate(x, axis, before, after) {
    if (x.shape[axis] === 0) refuse("SHAPE", `axis ${axis} of shape ${formatShape(x.shape)} has no edge to replicate`);
    const [first, last] = [slice(x, axis, 0, 1), slice(x, axis, -1)];
    return concat([repeatAlong(first, axis, before), x, repeatAlong(last, axis, after)], axis);
  },
} satisfies Record<string, (x: Node, axis: number, before: number, after: number) => Node>;

const PAD_MODES = ["constant", "reflect", "replicate", "circular"] as const;
export type PadMode = (typeof PAD_MODES)[number];

function cropped(x: Node, [before, after]: readonly number[], axis: number): Node {
  const [start, end] = [Math.max(0, -before), x.shape[axis] + Math.min(0, after)];
  if (start > end)
    refuse("SHAPE", `padding of ${before} and ${after} crops more than the ${x.shape[axis]} elements there are`);
  return slice(x, axis, start, end);
}

/** The amounts are before and after the last axis, then the last but one, and so on. Negative constant padding crops. */
export function pad(x: Node, amounts: readonly number[], mode: PadMode, value?: number): Node {
  checkChoice("mode", mode, PAD_MODES);
  if (value !== undefined && (typeof value !== "number" || mode !== "constant")) {
    refuse(
      "ARGUMENT",
      `the value must be a number, and is only for constant padding, but is ${String(value)} for ${mode}`,
    );
  }
  if (!Array.isArray(amounts) || amounts.length % 2 !== 0 || amounts.length > 2 * x.rank) {
    const wanted = `two amounts for each padded axis of shape ${formatShape(x.shape)}, the last axis first`;
    refuse("ARGUMENT", `needs ${wanted}, not ${show(amounts)}`);
  }
  for (const amount of amounts) checkInteger(`${mode} padding`, amount, mode === "constant" ? undefined : 0);
  const sides = x.shape.map((_, axis) => 2 * (x.rank - 1 - axis)).map((at) => [amounts[at] ?? 0, amounts[at + 1] ?? 0]);
  if (mode === "constant") {
    const grown = sides.map(([before, after]) => [Math.max(0, before), Math.max(0, after)] as const);
    return padConstant(sides.reduce(cropped, x), grown, value);
  }
  return sides.reduce(
    (padded, [before, after], axis) =>
      before === 0 && after === 0 ? padded : EDGES[mode](padded, axis, before, after),
    x,
  );
}
