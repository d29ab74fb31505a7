// The contract between the planner and the backends: what a backend can do, and the steps that it is given.
import type { Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";

/** What the planner needs to know about a backend. */
export interface Capabilities {
  readonly name: string;
  /** A hard limit on the operands and results of a fused step, scalars included. */
  readonly maxOperands?: number;
  /** Rewrites a node into equivalent nodes that this backend has kernels for, or returns it unchanged. */
  lower(node: Node): Node;
  supports(node: Node): boolean;
  /** Whether a supported map or reduce node can be fused, with its constants passed as kernel arguments. */
  fuses(node: Node): boolean;
  /** Defined for the nodes that can take an epilogue. */
  tilingOf?(node: Node): Tiling | undefined;
}

/** The blocks in which a backend finishes an anchor's result. */
export interface Tiling {
  /** Each block is a box of the result, reshaped to this. */
  readonly shape: Shape;
  /** If set, equal groups of columns, each a multiple of this wide, can be computed side by side, as gating needs. */
  readonly columnGrain?: number;
}

/** The iteration space of a fused step. */
export interface Domain {
  readonly shape: Shape;
  /** If the step reduces: `shape` with 1 on the reduced axes. Each of its nodes has one of the two shapes. */
  readonly reduced: Shape | undefined;
}

/** The unit of a plan: one node, a group of fused nodes, or an anchor with an epilogue. */
export interface Step {
  readonly backend: Capabilities;
  /** In topological order. A step with a domain is a fused group. In any other, the first node has a kernel of its own. */
  readonly nodes: readonly Node[];
  readonly domain: Domain | undefined;
  /** The operands loaded from memory, apart from the base of an update. */
  readonly reads: readonly Node[];
  /** The nodes stored to memory. The first is always the last of `nodes`. */
  readonly writes: readonly Node[];
  /**
   * Computes the rest of `nodes` from the first, the anchor. That is the last of `writes`, or is not among them if the
   * backend is to keep its blocks in scratch memory.
   */
  readonly epilogue?: EpilogueStep;
}

/** An elementwise step that runs inside its anchor's tasks. */
export interface EpilogueStep extends Step {
  readonly domain: Domain;
  /** The domain on the axes of the anchor's `Tiling`. With groups of columns, the last axis is as long as one group. */
  readonly shape: Shape;
}

/** The inputs that a kernel reads. An update finds its first input already in its result's memory. */
export function operandsOf(node: Node): readonly Node[] {
  return node.op.updates ? node.inputs.slice(1) : node.inputs;
}

/** The operand that a step changes in place, if it is an update. */
export function baseOf(step: Step): Node | undefined {
  const node = step.writes[0];
  return node.op.updates ? node.inputs[0] : undefined;
}

export function allOperands(step: Step): readonly Node[] {
  const base = baseOf(step);
  return base === undefined ? step.reads : [...step.reads, base];
}

/** The first backend that supports a node takes it. The last one supports everything. */
export function backendFor(node: Node, backends: readonly Capabilities[]): Capabilities {
  return backends.find((backend) => backend.supports(node)) ?? backends[backends.length - 1];
}
