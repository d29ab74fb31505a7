import { bytesFor, type DType } from "../../../dtypes/layout.js";
import { isBlockAligned } from "../../../graph/layout.js";
import type { Node, Op } from "../../../graph/node.js";
import type { Target } from "../../../kernels/language/emitter.js";
import type { Pointer, Work } from "../../../kernels/task.js";
import { copy } from "../../../ops/cast.js";
import { expand, slice } from "../../../ops/views.js";
import { rebase } from "../../../plan/simplify.js";
import type { Segment } from "../../backend.js";

export interface Context {
  readonly target: Target;
  readonly threads: number;
  readonly segment: Segment;
}

/** How the CPU backends compute an op that has a kernel of its own. */
export interface Rule<Attrs = unknown> {
  readonly op: Op<Attrs>;
  /** Puts the operands in a form that the kernel takes. */
  lower?(node: Node<Attrs>, target: Target): Node;
  supports(node: Node<Attrs>): boolean;
  /** The input that may be a packed weight, and whether the kernel is faster for it. */
  readonly weight?: {
    readonly input: number;
    readonly wantsPacked: boolean;
    /** The rows that the kernel takes it as, if not its own; undefined if this node cannot take it packed. */
    matrix?(node: Node<Attrs>): Node | undefined;
  };
  work(node: Node<Attrs>, context: Context): Work;
}

/** Where a node's first element lies, or the element at another offset of its storage. */
export function pointerTo(node: Node, { segment }: Context, offset = node.offset): Pointer {
  const location = segment.locate(node);
  return { region: location.region, offset: location.offset + bytesFor(node.dtype, offset) };
}

export function together(works: readonly Work[]): Work {
  return {
    tasks: works.flatMap((work) => work.tasks),
    scratchBytes: works.reduce((most, work) => Math.max(most, work.scratchBytes), 0),
  };
}

export function hasAdjacentRows(x: Node): boolean {
  return x.shape.at(-1) === 1 || x.strides.at(-1) === 1;
}

/** Without the repeats that broadcasting has made on its leading axes. */
export function withoutRepeats(x: Node, keptAxes: number): Node {
  return x.strides
    .slice(0, -keptAxes)
    .reduce((part: Node, stride, axis) => (stride === 0 ? slice(part, axis, 0, 1) : part), x);
}

/** A view that cuts through quantised blocks becomes the same view of its decoded storage. */
export function wholeBlocks(x: Node): Node {
  return isBlockAligned(x, x.dtype) ? x : rebase(x, copy(x.storage, "f32"));
}

/** The same values with adjacent elements in each row, in one of these dtypes: the first, if it takes a copy. */
export function inRows(operand: Node, dtypes: readonly DType[]): Node {
  const x = wholeBlocks(operand);
  if (dtypes.includes(x.dtype) && hasAdjacentRows(x)) return x;
  return expand(copy(withoutRepeats(x, 1), dtypes[0]), x.shape);
}
