// The interface of a CPU rule. It is apart from the table in rules.ts, which imports the files that implement it.
import type { Node, Op } from "../../../graph/node.js";
import type { Target } from "../../../kernels/language/emitter.js";
import type { Epilogue } from "../../../kernels/map/plan.js";
import type { Work } from "../../../kernels/task.js";
import type { Tiling } from "../../../plan/step.js";
import type { SegmentContext } from "../../operands.js";

export interface StepContext extends SegmentContext {
  readonly target: Target;
  readonly threads: number;
}

/** The stored bytes of `count` elements of a dense operand, from its element `first`. */
export type OperandBytes = (operand: Node, first: number, count: number) => Uint8Array;

/** How the CPU backends compute an op that has a kernel of its own. */
export interface CpuRule<Attrs = unknown> {
  readonly op: Op<Attrs>;
  /** Rewrites the node so that its operands are in a form that the kernel takes. */
  lower?(node: Node<Attrs>, target: Target): Node;
  /** Takes the place of `lower` for f64, if the kernel lacks that: the same value from other ops, with no new leaf. */
  composeF64?(node: Node<Attrs>): Node;
  supports(node: Node<Attrs>): boolean;
  /** Which input may be a packed weight, and whether packing makes the kernel faster. */
  readonly weight?: {
    readonly input: number;
    readonly wantsPacked: boolean;
    /** Reshapes the weight to the matrix that is packed. Undefined means that this node needs it plain. */
    matrix?(node: Node<Attrs>): Node | undefined;
  };
  /** Defined if the op can take an epilogue, which `work` is then given. */
  tiling?(node: Node<Attrs>, target: Target): Tiling;
  work(node: Node<Attrs>, context: StepContext, epilogue?: Epilogue): Work;
  /** For an update whose kernel can also compute another node of the same inputs. See plan/companions.ts. */
  readonly companion?: {
    accepts(node: Node, update: Node<Attrs>): boolean;
    work(node: Node, update: Node<Attrs>, context: StepContext): Work;
  };
  /** The error for a kernel that failed with this detail. By default the detail is an index out of range. */
  error?(node: Node<Attrs>, detail: number, bytesOf: OperandBytes): Error;
}
