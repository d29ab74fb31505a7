// Fusion: elementwise ops and the reductions among them share one kernel, which makes a pass over each row for each
// reduction that the rest must wait for. Softmax, the norms, their gradients and optimiser steps all come out of this.
import { broadcastsTo, type Shape, sameElements } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { constantOp } from "../ops/leaves.js";
import { backendFor, type Capabilities, type Domain, operandsOf, type Step } from "./step.js";

/** Each tensor that a kernel walks wants a register for its address. A single value's address can wait on the stack. */
const MOST_STREAMS = 12;
const MOST_NODES = 96;

interface Group {
  readonly backend: Capabilities;
  /** A group runs where its last node stood in the program. */
  readonly position: number;
  domain: Domain | undefined;
  /** Last first. */
  readonly nodes: Node[];
  readonly writes: Node[];
  readonly sources: Set<Node>;
  /** It computes a variable's new value, and so will wait until the end of the run. */
  commits: boolean;
}

/** The groups that read a node. */
interface Uses {
  /** The one that runs first. */
  group: Group;
  /** That group wants each element at that element's own index, so it need not pass through memory. */
  inStep: boolean;
  /** There are others. */
  isShared: boolean;
}

/** Equal but for leading axes of size 1. */
function alike(a: Shape, b: Shape): boolean {
  return a === b || (broadcastsTo(a, b) && broadcastsTo(b, a));
}

/** The indices that a fusible node walks when it runs alone. */
function ownDomain(node: Node): Domain {
  if (node.op.kind === "reduce") return { shape: node.inputs[0].shape, reduced: node.shape };
  return { shape: node.op.updates ? node.inputs[1].shape : node.shape, reduced: undefined };
}

/** The group's domain with the node in it, if the node fits. `source` is a reduction whose result it works on. */
function joinedDomain(group: Group, node: Node, source: Node | undefined): Domain | undefined {
  const { domain } = group;
  if (domain === undefined || node.op.updates) return undefined;
  const { shape, reduced: folded } = domain;
  if (node.op.kind === "map" && (alike(node.shape, shape) || (folded && alike(node.shape, folded)))) return domain;
  // A reduction that waited for the commit would keep its large input alive until then.
  if (source === undefined || group.commits) return undefined;
  const whole = source.inputs[0].shape;
  if (folded !== undefined) return alike(whole, shape) && alike(node.shape, folded) ? domain : undefined;
  if (alike(whole, shape)) return { shape, reduced: node.shape };
  const canWiden = source === node && alike(node.shape, shape) && !group.writes[0].op.updates;
  return canWiden ? ownDomain(node) : undefined;
}

/** For each node that is a reduction, or an elementwise function of one with the same shape: that reduction. */
function reductionSources(nodes: readonly Node[]): Map<Node, Node> {
  const sources = new Map<Node, Node>();
  for (const node of nodes) {
    if (node.op.kind === "reduce") sources.set(node, node);
    if (node.op.kind !== "map") continue;
    const input = node.inputs.find(({ storage }) => sources.has(storage) && alike(storage.shape, node.shape));
    if (input !== undefined) sources.set(node, sources.get(input.storage) as Node);
  }
  return sources;
}

const isInMemory = ({ storage }: Node): boolean => !storage.is(constantOp);

const isStream = ({ size }: Node, { maxOperands: mostOperands }: Capabilities): boolean =>
  size > 1 || mostOperands !== undefined;

function memoryOperands(node: Node, fused: boolean): readonly Node[] {
  return fused ? operandsOf(node).filter(isInMemory) : operandsOf(node);
}

function toStep({ backend, domain, nodes, writes }: Pick<Group, "backend" | "domain" | "nodes" | "writes">): Step {
  const reads: Node[] = [];
  const read = (operand: Node): void => {
    if (!nodes.includes(operand.storage)) reads.push(operand);
  };
  for (const node of nodes) memoryOperands(node, domain !== undefined).forEach(read);
  return { backend, domain, nodes: nodes.toReversed(), reads, writes };
}

/** A step that computes one node. */
export function stepFor(node: Node, backends: readonly Capabilities[]): Step {
  const backend = backendFor(node, backends);
  return toStep({ backend, domain: backend.fuses(node) ? ownDomain(node) : undefined, nodes: [node], writes: [node] });
}

export interface FusionGoals {
  /** These must reach memory. */
  readonly kept: ReadonlySet<Node>;
  /** Those among them that are variables' new values. */
  readonly committed: ReadonlySet<Node>;
  readonly enabled: boolean;
}

/**
 * Groups nodes into steps, last node first. A node may join the group that uses it first, which only ever delays it
 * to a point before all its users: so no cycle can form, and the program's order stands.
 */
export function fuse(nodes: readonly Node[], backends: readonly Capabilities[], goals: FusionGoals): Step[] {
  const sources = reductionSources(nodes);
  const usesOf = new Map<Node, Uses>();
  const groups: Group[] = [];

  /** The position of the last node so far, and so the next in the program, that is a step of its own. */
  let nextUnfused = nodes.length;

  /** Delaying a node keeps its inputs alive in its place, which costs where it was the end of several. */
  const freesMemory = (node: Node): boolean =>
    node.inputs.filter(({ storage }) => storage.op.kind !== "leaf" && storage.size >= node.size && !usesOf.has(storage))
      .length > 1;

  const addUse = ({ storage }: Node, group: Group, inStep: boolean): void => {
    const uses = usesOf.get(storage);
    if (uses === undefined) usesOf.set(storage, { group, inStep, isShared: false });
    else if (uses.group === group) uses.inStep &&= inStep;
    else if (uses.group.position < group.position) uses.isShared = true;
    else usesOf.set(storage, { group, inStep, isShared: true });
  };

  const groupToJoin = (node: Node, backend: Capabilities, operands: readonly Node[], uses: Uses): Group | undefined => {
    const { group } = uses;
    if (!goals.enabled || node.is(constantOp) || group.backend !== backend || !uses.inStep) return undefined;
    if (nextUnfused < group.position && freesMemory(node)) return undefined;
    const added = operands.filter(({ storage }) => isStream(storage, backend) && !group.sources.has(storage)).length;
    const most = Math.min(MOST_STREAMS, backend.maxOperands ?? MOST_STREAMS);
    if (group.sources.size + group.writes.length + added > most || group.nodes.length >= MOST_NODES) return undefined;
    const domain = joinedDomain(group, node, sources.get(node));
    if (domain === undefined) return undefined;
    group.domain = domain;
    return group;
  };

  for (let position = nodes.length - 1; position >= 0; position--) {
    const node = nodes[position];
    const uses = usesOf.get(node);
    if (node.op.kind === "leaf" || (uses === undefined && !goals.kept.has(node))) continue;
    const backend = backendFor(node, backends);
    const domain = backend.fuses(node) ? ownDomain(node) : undefined;
    const operands = memoryOperands(node, domain !== undefined);
    let group = domain && uses && groupToJoin(node, backend, operands, uses);
    if (group === undefined) {
      group = { backend, position, domain, nodes: [], writes: [], sources: new Set(), commits: false };
      groups.push(group);
      if (domain === undefined) nextUnfused = position;
    }
    group.nodes.push(node);
    group.sources.delete(node);
    group.commits ||= goals.committed.has(node);
    if (goals.kept.has(node) || uses?.isShared || uses?.group !== group) group.writes.push(node);

    if (node.op.updates) addUse(node.inputs[0], group, false);
    for (const operand of operands) {
      if (isStream(operand.storage, backend)) group.sources.add(operand.storage);
      addUse(operand, group, domain !== undefined && sameElements(operand, operand.storage, domain.shape));
    }
  }
  return groups.reverse().map(toStep);
}
