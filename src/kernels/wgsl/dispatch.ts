// What WGSL kernels take and return, and how a problem is split to fit the GPU's limit on bindings. A region of GPU
// memory is a sequence of pages, each a buffer small enough to be bound whole.
import { GgmlError } from "../../base/errors.js";
import { bytesFor, LAYOUTS } from "../../dtypes/layout.js";
import { type Operand, offsetBy } from "../task.js";

/** A GPU, as kernels see it. */
export interface GpuTarget {
  /** A power of two. */
  readonly pageBytes: number;
  /** How many pages one dispatch can bind. */
  readonly maxPages: number;
  readonly hasF16: boolean;
  readonly hasSubgroups: boolean;
}

export interface Page {
  readonly region: number;
  readonly index: number;
}

/**
 * One launch of a shader. Binding 0 is its parameters, and its pages follow. If it uses the run's error record, that
 * comes last: a word for the first step that failed, counting from 1, and a word of detail.
 */
export interface Dispatch {
  readonly code: string;
  readonly parameters: readonly number[];
  readonly pages: readonly (Page & { readonly isWritten: boolean })[];
  readonly errorAccess: "write" | "read" | undefined;
  readonly workgroups: number;
}

/** What a shader needs to know about its GPU and its step. */
export interface DispatchContext {
  readonly target: GpuTarget;
  /** The step's index, for the error record. */
  readonly step: number;
  /** Whether the shader must do nothing once another step has failed. */
  readonly skipsAfterError: boolean;
}

/** Operands, each with a stride for every axis of one index space. */
export interface GpuProblem<Operands> {
  readonly shape: readonly number[];
  readonly operands: Operands;
}

export interface Subproblem<Operands> extends GpuProblem<Operands> {
  /** Its offset in the whole problem. */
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
  const extreme = (pick: typeof Math.min): number =>
    strides.reduce((total, stride, axis) => total + pick(0, stride * Math.max(0, shape[axis] - 1)), 0);
  const first = pointer.offset + Math.floor(extreme(Math.min) / blockLength) * blockBytes;
  const last = pointer.offset + (Math.floor(extreme(Math.max) / blockLength) + 1) * blockBytes - 1;
  return [Math.floor(first / pageBytes), Math.floor(last / pageBytes)];
}

/**
 * Halves a problem until each part touches no more pages than can be bound and, where possible, no operand spans more
 * than two. The parts come in order.
 * @param grains For each axis, the multiples at which it may be split; 0 where it may not.
 */
export function splitToFit<Operands extends AnyOperands>(
  whole: GpuProblem<Operands>,
  grains: readonly number[],
  { pageBytes, maxPages }: GpuTarget,
): Subproblem<Operands>[] {
  const split = (part: Subproblem<Operands>): Subproblem<Operands>[] => {
    const { shape, origin } = part;
    const operands = Object.values(part.operands).filter((operand) => operand !== undefined);
    const pages = new Set<string>();
    const wide = operands.filter((operand) => {
      const [first, last] = pageRange(operand, shape, pageBytes);
      for (let page = first; page <= last; page++) pages.add(`${operand.pointer.region} ${page}`);
      return last - first > 1;
    });
    const fits = pages.size <= maxPages;
    const spans = shape.map((extent, axis) => {
      if (grains[axis] === 0 || extent <= grains[axis]) return 0;
      return (fits ? wide : operands).reduce((total, { strides }) => total + Math.abs(strides[axis]) * extent, 0);
    });
    if (Math.max(...spans) === 0) {
      if (fits) return [part];
      const reason = `one step needs ${pages.size} buffers of ${pageBytes} bytes at once, and this GPU binds ${maxPages}`;
      throw new GgmlError("UNSUPPORTED", `${reason}; use smaller tensors, or a CPU backend`);
    }
    const axis = spans.indexOf(Math.max(...spans));
    const half = Math.ceil(shape[axis] / grains[axis] / 2) * grains[axis];
    const advanced = Object.entries(part.operands).map(([name, each]) => [
      name,
      each && { ...each, pointer: offsetBy(each.pointer, bytesFor(each.dtype, half * each.strides[axis])) },
    ]);
    const rest = {
      shape: shape.with(axis, shape[axis] - half),
      origin: origin.with(axis, origin[axis] + half),
      operands: Object.fromEntries(advanced),
    };
    return [...split({ ...part, shape: shape.with(axis, half) }), ...split(rest)];
  };
  return split({ ...whole, origin: whole.shape.map(() => 0) });
}
