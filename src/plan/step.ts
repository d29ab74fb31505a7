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
  /** Whether the kernel of an update can compute this other node too, if their inputs are the same. */
  isCompanion?(node: Node, update: Node): boolean;
  /** Defined for a backend that runs a loop whole or not at all: what it is in the body of the loop with this end. */
  inLoop?(end: Node): Capabilities | undefined;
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

/** The unit of a plan: one node, a group of fused nodes, an anchor with an epilogue, or an update after its companion. */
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
  /** In a loop's step, `nodes` has only the loop's end, and `writes` its carries, its stacked values and its arena. */
  readonly loop?: Loop;
}

/** Region 0 is the arena, and the others are state: in a graph, region `i + 1` is slot `i`. The offset counts bytes. */
export interface Location {
  readonly region: number;
  readonly offset: number;
}

/** The plan of a graph, or of a loop's body. */
export interface BlockPlan {
  readonly steps: readonly Step[];
  /** The first step of the commit phase, which writes variables' new values, cannot fail, and is never aborted. */
  readonly commitFrom: number;
  readonly arenaBytes: number;
  readonly peakBytes: number;
  /** Where a node's storage starts. */
  locate(node: Node): Location;
}

export interface Loop {
  readonly length: number;
  readonly body: BlockPlan;
  /** One for each of the body's regions. */
  readonly windows: readonly Window[];
  /** For each carry among the step's writes: its first value, which is put in its memory as an update's base is. */
  readonly bases: ReadonlyMap<Node, Node>;
}

/** In iteration `i`, a region of a loop's body starts `offset + i * stride` bytes into a node of the enclosing block. */
export interface Window {
  readonly node: Node;
  readonly offset: number;
  readonly stride: number;
}

/** The steps that have kernels: each loop is replaced by its body, once. */
export function kernelSteps(steps: readonly Step[]): Step[] {
  return steps.flatMap((step) => (step.loop ? kernelSteps(step.loop.body.steps) : step));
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
  if (step.loop) return [...step.reads, ...step.loop.bases.values()];
  const base = baseOf(step);
  return base === undefined ? step.reads : [...step.reads, base];
}

/** The first backend that supports a node takes it. The last one supports everything. */
export function backendFor(node: Node, backends: readonly Capabilities[]): Capabilities {
  return backends.find((backend) => backend.supports(node)) ?? backends[backends.length - 1];
}
