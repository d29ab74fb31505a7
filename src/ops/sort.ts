// argmax, argmin, argsort and top-k. The first two are composed of reductions, and pick the first NaN if there is one.
// argsort is a stable primitive, and sorts NaN as the largest value.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { formatShape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { copy, plainDType } from "./cast.js";
import { checkAxis } from "./checks.js";
import { eq, isNotANumber, logicalOr, where } from "./elementwise.js";
import { gather } from "./indexing.js";
import { indicesAlong } from "./rearrange.js";
import { max, min } from "./reduce.js";
import { flatten, moveAxis, reshape } from "./views.js";

/** Without an axis, the result is an index into the flattened tensor. */
type ArgReduction = (x: Node, axis: number | undefined, keepDims: boolean, ties?: "first" | "last") => Node;

function argReduction(extreme: typeof max): ArgReduction {
  const search: ArgReduction = (x, along, keepDims, ties = "first") => {
    if (along === undefined) return reshape(search(flatten(x), 0, false, ties), keepDims ? x.shape.map(() => 1) : []);
    const axis = checkAxis(along, x.shape);
    const [pick, sentinel] = ties === "first" ? [min, x.shape[axis]] : [max, -1];
    const index = indicesAlong(x.shape, axis);
    const isExtreme = logicalOr(eq(x, extreme(x, axis, true)), isNotANumber(x));
    return pick(where(isExtreme, index, sentinel), axis, keepDims);
  };
  return search;
}

export const argmax = argReduction(max);
export const argmin = argReduction(min);

/** Compares two indices of a row. The result is negative if `i` sorts first. */
type IndexComparator = (i: number, j: number) => number;

function comparatorFor(row: Float64Array | BigInt64Array, descending: boolean): IndexComparator {
  const direction = descending ? -1 : 1;
  if (row instanceof BigInt64Array) return (i, j) => direction * Number(row[i] - row[j]) || i - j;
  return (i, j) =>
    direction * (row[i] - row[j] || Number(Number.isNaN(row[i])) - Number(Number.isNaN(row[j]))) || i - j;
}

/** Top-k selection: keeps up to `2 * count` candidates, and skips any index that sorts after the current k-th best. */
function partialSort(length: number, count: number, compare: IndexComparator): number[] {
  const best: number[] = [];
  const trim = (): void => {
    best.sort(compare).length = count;
  };
  let threshold: number | undefined;
  for (let i = 0; i < length; i++) {
    if (threshold !== undefined && compare(i, threshold) > 0) continue;
    if (best.push(i) < 2 * count) continue;
    trim();
    threshold = best[count - 1];
  }
  trim();
  return best;
}

export interface ArgsortAttrs {
  readonly descending: boolean;
  readonly count: number;
}

/** Along the last axis. */
export const argsortOp: Op<ArgsortAttrs> = {
  name: "argsort",
  kind: "opaque",
  infer: ([x], { count }) => ({ dtype: "i32", shape: x.shape.with(-1, count) }),
  reference(out, [x], { descending, count }) {
    const values = x.dtype === "i64" ? x.readLongs() : x.read();
    const length = x.shape[x.shape.length - 1];
    const indices = new Float64Array(out.size);
    for (let row = 0; row * count < indices.length; row++) {
      const compare = comparatorFor(values.subarray(row * length, (row + 1) * length), descending);
      indices.set(partialSort(length, count, compare), row * count);
    }
    out.write(indices);
  },
};

export interface SortResult {
  readonly values: Node;
  readonly indices: Node;
}

/** Sorts an axis stably, and keeps all of it or the first `k`. */
export function sort(x: Node, along: number, descending: boolean, k?: number): SortResult {
  const extent = x.shape[checkAxis(along, x.shape)];
  if (k !== undefined && checkInteger("k", k, 0) > extent) {
    refuse("SHAPE", `k is ${k}, but axis ${along} of shape ${formatShape(x.shape)} has only ${extent} elements`);
  }
  const moved = moveAxis(x, along, -1);
  // Sorting needs contiguous rows, and the gather of the values gains as much from the same copy.
  const rows = moved.strides.at(-1) === 1 ? moved : copy(moved, plainDType(x));
  const indices = apply(argsortOp, [rows], { descending, count: k ?? extent });
  return { values: moveAxis(gather(rows, -1, indices), -1, along), indices: moveAxis(indices, -1, along) };
}

export function argsort(x: Node, along: number, descending: boolean, k?: number): Node {
  return sort(x, along, descending, k).indices;
}
