// Checks of axes, shapes and dtypes, for ops. The generic argument checks are in base/checks.ts.
import { messageOf, refuse } from "../base/errors.js";
import { show } from "../base/values.js";
import {
  type DType,
  elementCount,
  hasWholeBlocks,
  isFloat,
  isInteger,
  isQuantized,
  LAYOUTS,
  parseDType,
} from "../dtypes/layout.js";
import { formatShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";

/** Normalises an axis to the range 0 to `rank - 1`. A negative axis counts from the end. */
export function checkAxis(axis: number, shape: Shape, rank = shape.length): number {
  if (typeof axis !== "number") refuse("ARGUMENT", `an axis is a number, not ${show(axis)}`);
  if (!Number.isInteger(axis) || axis < -rank || axis >= rank) {
    const valid = rank === 0 ? "it has no axes" : `use ${-rank} to ${rank - 1}`;
    refuse("SHAPE", `axis ${String(axis)} is out of range for shape ${formatShape(shape)}; ${valid}`);
  }
  return axis < 0 ? axis + rank : axis;
}

export type Axes = number | readonly number[];

/** Normalises a list of distinct axes. The default is every axis. */
export function checkAxes(axes: Axes | undefined, shape: Shape): number[] {
  if (axes === undefined) return shape.map((_, axis) => axis);
  if (!Array.isArray(axes)) return [checkAxis(axes as number, shape)];
  const checked = axes.map((axis) => checkAxis(axis, shape));
  if (new Set(checked).size < checked.length) refuse("SHAPE", `axes ${formatShape(axes)} name one axis twice`);
  return checked;
}

export function checkShape(shape: Shape): Shape {
  if (!Array.isArray(shape) || !shape.every((extent) => Number.isSafeInteger(extent) && extent >= 0)) {
    refuse("SHAPE", `a shape is an array of whole numbers from 0 up, not ${show(shape)}`);
  }
  if (!Number.isSafeInteger(8 * elementCount(shape))) {
    refuse("SHAPE", `shape ${formatShape(shape)} has too many elements to address`);
  }
  return [...shape];
}

const MAX_RANK = 8;

export function checkRankLimit(shape: readonly number[]): void {
  if (shape.length > MAX_RANK)
    refuse("SHAPE", `a tensor has at most ${MAX_RANK} axes, but shape ${formatShape(shape)} has ${shape.length}`);
}

export function checkDType(name: unknown): DType {
  try {
    return parseDType(name);
  } catch (error) {
    refuse("DTYPE", messageOf(error));
  }
}

export function checkWholeBlocks(dtype: DType, shape: Shape): void {
  if (hasWholeBlocks(dtype, shape)) return;
  const rule = `${dtype} needs a last axis that is a multiple of ${LAYOUTS[dtype].blockLength}`;
  refuse("SHAPE", `${rule}, but the shape is ${formatShape(shape)}`);
}

export function checkRank(name: string, x: Node, min: number): void {
  if (x.rank < min) refuse("SHAPE", `${name} needs at least ${min} axes, but has shape ${formatShape(x.shape)}`);
}

/** Whether the dtype is floating-point or quantised, and so can carry a gradient. */
export function isReal(dtype: DType): boolean {
  return isFloat(dtype) || isQuantized(dtype);
}

export function checkReal(name: string, x: Node): void {
  if (!isReal(x.dtype)) refuse("DTYPE", `${name} must be floating-point or quantised, not ${x.dtype}; use .to("f32")`);
}

export function checkIndices(name: string, x: Node): void {
  if (!isInteger(x.dtype)) {
    refuse("DTYPE", `${name} must be integers, not ${x.dtype}; pass an Int32Array, or use .to("i32")`);
  }
}
