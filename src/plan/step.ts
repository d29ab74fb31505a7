import type { Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";

/** What the planner needs to know about a backend. */
export interface Capabilities {
  readonly name: string;
  /** How many operands and results a fused step can have, if even single values count against that. */
  readonly maxOperands?: number;
  /** The same value from nodes that suit this backend better, or the node itself. */
  lower(node: Node): Node;
  supports(node: Node): boolean;
  /** Whether this supported map or reduce node can share a kernel with others, and take constants as arguments. */
  fuses(node: Node): boolean;
}

/** The indices that a fused step walks. */
export interface Domain {
  readonly shape: Shape;
  /** Where the step reduces: the same shape with 1 on the folded axes. Each of its nodes has one shape or the other. */
  readonly reduced: Shape | undefined;
}

/** One kernel's worth of a plan. */
export interface Step {
  readonly backend: Capabilities;
  /** Inputs first. There are several only where there is a domain. */
  readonly nodes: readonly Node[];
  readonly domain: Domain | undefined;
  /** The operands that come from memory, apart from the base of an update. */
  readonly reads: readonly Node[];
  /** The nodes that go to memory. The last node is always the first of these. */
  readonly writes: readonly Node[];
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
