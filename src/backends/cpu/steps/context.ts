import type { Node, Op } from "../../../graph/node.js";
import type { Target } from "../../../kernels/language/emitter.js";
import type { Work } from "../../../kernels/task.js";
import type { SegmentContext } from "../../operands.js";

export interface StepContext extends SegmentContext {
  readonly target: Target;
  readonly threads: number;
}

/** How the CPU backends compute an op that has a kernel of its own. */
export interface CpuRule<Attrs = unknown> {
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
  work(node: Node<Attrs>, context: StepContext): Work;
}
