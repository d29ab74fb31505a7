// What WGSL kernels take and give. A region of memory is a row of pages, each a buffer that can be bound whole.
import { GgmlError } from "../../base/errors.js";
import { bytesFor, type DType, LAYOUTS } from "../../dtypes/layout.js";
import { offsetBy, type Strided } from "../task.js";

/** A GPU, as kernels see it. */
export interface GpuTarget {
  /** A power of two. */
  readonly pageBytes: number;
  /** How many pages one dispatch can bind. */
  readonly mostPages: number;
  readonly hasF16: boolean;
  readonly hasSubgroups: boolean;
}

export interface Page {
  readonly region: number;
  readonly index: number;
}

/**
 * One launch of a shader. It binds its parameters at 0, its pages from 1, and then the run's fault record if it uses
 * that: a word that names the first step to fail, counting from 1, and a word of detail.
 */
export interface Dispatch {
  readonly code: string;
  readonly parameters: readonly number[];
  readonly pages: readonly (Page & { readonly isWritten: boolean })[];
  readonly fault: "reports" | "heeds" | undefined;
  readonly workgroups: number;
}

/** What every kernel is told about its step. */
export interface Setting {
  readonly target: GpuTarget;
  /** What a fault is reported as. */
  readonly step: number;
  /** Whether it must do nothing once another step has failed. */
  readonly heedsFaults: boolean;
}

export interface Operand extends Strided {
  readonly dtype: DType;
}

/** Operands, each with a stride for every axis of one index space. */
export interface Problem<Operands> {
  readonly shape: readonly number[];
  readonly operands: Operands;
}

export interface Piece<Operands> extends Problem<Operands> {
  /** Where it starts in the whole problem. */
  readonly origin: readonly number[];
}

type AnyOperands = Readonly<Record<string, Operand | undefined>>;

/** The first and the last page that an operand touches. */
export function pageRange(
  { dtype, pointer, strides }: Operand,
  shape: readonly number[],
  pageBytes: number,
): [first: number, last: number] {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const reach = (pick: typeof Math.min): number =>
    strides.reduce((total, stride, axis) => total + pick(0, stride * Math.max(0, shape[axis] - 1)), 0);
  const first = pointer.offset + Math.floor(reach(Math.min) / blockLength) * blockBytes;
  const last = pointer.offset + (Math.floor(reach(Math.max) / blockLength) + 1) * blockBytes - 1;
  return [Math.floor(first / pageBytes), Math.floor(last / pageBytes)];
}

/**
 * Halves a problem until each piece touches no more pages than can be bound, and if it can, until no operand lies on
 * more than two. The pieces come in order.
 * @param grains For each axis, the multiples at which it may be cut; 0 where it may not.
 */
export function inPieces<Operands extends AnyOperands>(
  whole: Problem<Operands>,
  grains: readonly number[],
  { pageBytes, mostPages }: GpuTarget,
): Piece<Operands>[] {
  const cut = (piece: Piece<Operands>): Piece<Operands>[] => {
    const { shape, origin } = piece;
    const operands = Object.values(piece.operands).filter((operand) => operand !== undefined);
    const pages = new Set<string>();
    const wide = operands.filter((operand) => {
      const [first, last] = pageRange(operand, shape, pageBytes);
      for (let page = first; page <= last; page++) pages.add(`${operand.pointer.region} ${page}`);
      return last - first > 1;
    });
    const fits = pages.size <= mostPages;
    const reaches = shape.map((extent, axis) => {
      if (grains[axis] === 0 || extent <= grains[axis]) return 0;
      return (fits ? wide : operands).reduce((total, { strides }) => total + Math.abs(strides[axis]) * extent, 0);
    });
    if (Math.max(...reaches) === 0) {
      if (fits) return [piece];
      const fault = `one step needs ${pages.size} buffers of ${pageBytes} bytes at once, and this GPU binds ${mostPages}`;
      throw new GgmlError("UNSUPPORTED", `${fault}; use smaller tensors, or a CPU backend`);
    }
    const axis = reaches.indexOf(Math.max(...reaches));
    const half = Math.ceil(shape[axis] / grains[axis] / 2) * grains[axis];
    const moved = Object.entries(piece.operands).map(([name, each]) => [
      name,
      each && { ...each, pointer: offsetBy(each.pointer, bytesFor(each.dtype, half * each.strides[axis])) },
    ]);
    const rest = {
      shape: shape.with(axis, shape[axis] - half),
      origin: origin.with(axis, origin[axis] + half),
      operands: Object.fromEntries(moved),
    };
    return [...cut({ ...piece, shape: shape.with(axis, half) }), ...cut(rest)];
  };
  return cut({ ...whole, origin: whole.shape.map(() => 0) });
}
