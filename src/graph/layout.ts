// Shapes and strided layouts. Tracing and planning call these functions for every node, mostly before the JIT has
// optimised them, so the hottest use indexed loops: unoptimised, an iterator costs several times as much.
import { type DType, elementCount, LAYOUTS } from "../dtypes/layout.js";

export type Shape = readonly number[];

/** Where a tensor's elements lie in its storage. Strides and offset count elements, whatever the dtype. */
export interface Layout {
  readonly shape: Shape;
  readonly strides: readonly number[];
  readonly offset: number;
}

export function formatShape(shape: Shape): string {
  return `[${shape.join(", ")}]`;
}

/** Such as `f32 [2, 3]`. */
export function formatType({ dtype, shape }: { readonly dtype: DType; readonly shape: Shape }): string {
  return `${dtype} ${formatShape(shape)}`;
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a === b) return true;
  if (a.length !== b.length) return false;
  for (let axis = 0; axis < a.length; axis++) if (a[axis] !== b[axis]) return false;
  return true;
}

export function sameLayout(a: Layout, b: Layout): boolean {
  return a === b || (a.offset === b.offset && sameShape(a.shape, b.shape) && sameShape(a.strides, b.strides));
}

export function padShape(shape: Shape, rank: number): Shape {
  return shape.length >= rank ? shape : [...new Array<number>(rank - shape.length).fill(1), ...shape];
}

export function denseStrides(shape: Shape): number[] {
  const strides = new Array<number>(shape.length);
  for (let axis = shape.length - 1, stride = 1; axis >= 0; stride *= shape[axis--]) strides[axis] = stride;
  return strides;
}

export function denseLayout(shape: Shape): Layout {
  return { shape, strides: denseStrides(shape), offset: 0 };
}

/** Whether a layout is contiguous and row-major. The stride of an axis of size 1 is ignored. */
export function isDense({ shape, strides }: Layout): boolean {
  for (let axis = shape.length - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] !== 1 && strides[axis] !== stride) return shape.includes(0);
  }
  return true;
}

export function broadcastsTo(from: Shape, to: Shape): boolean {
  const added = to.length - from.length;
  for (let axis = 0; axis < from.length; axis++) if (from[axis] !== 1 && from[axis] !== to[axis + added]) return false;
  return true;
}

function broadcastPair(a: Shape | undefined, b: Shape): Shape | undefined {
  if (a === undefined || a === b) return a;
  if (a.length < b.length) return broadcastPair(b, a);
  if (broadcastsTo(b, a)) return a;
  const joined = padShape(b, a.length).map((extent, axis) => (extent === 1 ? a[axis] : extent));
  return broadcastsTo(a, joined) ? joined : undefined;
}

/** NumPy's broadcasting rule; undefined if the shapes are incompatible. */
export function broadcastShapes(shapes: readonly Shape[]): Shape | undefined {
  return shapes.reduce(broadcastPair, shapes[0]);
}

/** The strides of a layout when broadcast to the shape `to`. Axes of size 1 get stride 0. */
export function broadcastStrides({ shape, strides }: Layout, to: Shape): number[] {
  const added = to.length - shape.length;
  return to.map((_, axis) => (axis < added || shape[axis - added] === 1 ? 0 : strides[axis - added]));
}

/** Whether two layouts, broadcast to `shape`, address the same element at every index. */
export function sameElements(a: Layout, b: Layout, shape: Shape): boolean {
  if (a.offset !== b.offset || !broadcastsTo(a.shape, shape) || !broadcastsTo(b.shape, shape)) return false;
  return sameLayout(a, b) || sameShape(broadcastStrides(a, shape), broadcastStrides(b, shape));
}

/** The strides for a reshape without a copy; undefined if it needs one. */
export function reshapeStrides(layout: Layout, shape: Shape): number[] | undefined {
  if (isDense(layout)) return denseStrides(shape);
  const runs = mergeAxes(layout.shape, [layout.strides]);
  const strides = new Array<number>(shape.length).fill(0);
  let run = runs.shape.length - 1;
  let covered = 1;
  for (let axis = shape.length - 1; axis >= 0 && run >= 0; axis--) {
    strides[axis] = runs.strides[0][run] * covered;
    covered *= shape[axis];
    if (covered > runs.shape[run]) return undefined;
    if (covered === runs.shape[run]) [run, covered] = [run - 1, 1];
  }
  return strides;
}

/** Coalesces axes: drops those of size 1, and merges neighbours that every operand can iterate with one stride. */
export function mergeAxes(
  shape: Shape,
  operands: readonly (readonly number[])[],
): { shape: number[]; strides: number[][] } {
  const merged = { shape: [] as number[], strides: operands.map((): number[] => []) };
  for (let axis = 0; axis < shape.length; axis++) {
    const extent = shape[axis];
    if (extent === 1) continue;
    const last = merged.shape.length - 1;
    const joins = last >= 0 && operands.every((strides, i) => merged.strides[i][last] === strides[axis] * extent);
    const target = joins ? last : last + 1;
    merged.shape[target] = joins ? merged.shape[last] * extent : extent;
    for (let i = 0; i < operands.length; i++) merged.strides[i][target] = operands[i][axis];
  }
  return merged;
}

/** The half-open range of storage elements that a layout touches. */
export function span({ shape, strides, offset }: Layout): { start: number; end: number } {
  if (shape.includes(0)) return { start: 0, end: 0 };
  let start = offset;
  let end = offset + 1;
  for (let axis = 0; axis < shape.length; axis++) {
    const reach = (shape[axis] - 1) * strides[axis];
    if (reach < 0) start += reach;
    else end += reach;
  }
  return { start, end };
}

/** Whether two indices may alias one element. Conservative: false only if they certainly do not. */
export function mayOverlap({ shape, strides }: Layout): boolean {
  const axes = shape.map((extent, axis) => ({ extent, stride: Math.abs(strides[axis]) }));
  let reach = 1;
  for (const { extent, stride } of axes.filter((axis) => axis.extent > 1).sort((a, b) => a.stride - b.stride)) {
    if (stride < reach) return true;
    reach += (extent - 1) * stride;
  }
  return false;
}

/** Whether each row consists of whole, contiguous quantised blocks. Always true for other dtypes. */
export function isBlockAligned({ shape, strides, offset }: Layout, dtype: DType): boolean {
  const { blockLength } = LAYOUTS[dtype];
  if (blockLength === 1) return true;
  if (strides.at(-1) !== 1 || shape[shape.length - 1] % blockLength !== 0 || offset % blockLength !== 0) return false;
  return shape.slice(0, -1).every((extent, axis) => extent === 1 || strides[axis] % blockLength === 0);
}

/** Visits each element's offset, in index order. */
export function forEachOffset(
  { shape, strides, offset }: Layout,
  visit: (offset: number, index: number) => void,
): void {
  const count = elementCount(shape);
  const position = shape.map(() => 0);
  for (let index = 0, current = offset; index < count; index++) {
    visit(current, index);
    for (let axis = shape.length - 1; axis >= 0; axis--) {
      current += strides[axis];
      if (++position[axis] < shape[axis]) break;
      current -= strides[axis] * shape[axis];
      position[axis] = 0;
    }
  }
}
