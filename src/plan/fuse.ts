// Fusion: elementwise ops and the reductions among them share one kernel, which makes a pass over each row for each
// reduction that the rest must wait for. Softmax, the norms, their gradients and optimiser steps all come out of this.
import { padShape, type Shape, sameElements, sameShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { constantOp } from "../ops/leaves.js";
import { type Abilities, backendFor, type Domain, operandsOf, type Step } from "./step.js";

/** Each tensor that a kernel walks wants a register for its address. A single value's address can wait on the stack. */
const MOST_STREAMS = 12;
const MOST_NODES = 96;

interface Group {
  readonly backend: Abilities;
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

interface Use {
  readonly group: Group;
  /** The user wants each element at that element's own index, so it need not pass through memory. */
  readonly inStep: boolean;
}

function alike(a: Shape, b: Shape): boolean {
  const rank = Math.max(a.length, b.length);
  return sameShape(padShape(a, rank), padShape(b, rank));
}

/** The indices that a fusible node walks when it runs alone. */
function ownDomain(node: Node): Domain {
  if (node.op.kind === "reduce") return { shape: node.inputs[0].shape, folded: node.shape };
  return { shape: node.op.updates ? node.inputs[1].shape : node.shape, folded: undefined };
}

/** The group's domain with the node in it, if the node fits. `source` is a reduction whose result it works on. */
function joinedDomain(group: Group, node: Node, source: Node | undefined): Domain | undefined {
  const { domain } = group;
  if (domain === undefined || node.op.updates) return undefined;
  const { shape, folded } = domain;
  if (node.op.kind === "map" && (alike(node.shape, shape) || (folded && alike(node.shape, folded)))) return domain;
  // A reduction that waited for the commit would keep its large input alive until then.
  if (source === undefined || group.commits) return undefined;
  const whole = source.inputs[0].shape;
  if (folded !== undefined) return alike(whole, shape) && alike(node.shape, folded) ? domain : undefined;
  if (alike(whole, shape)) return { shape, folded: node.shape };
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

function memoryOperands(node: Node, fused: boolean): readonly Node[] {
  return operandsOf(node).filter((operand) => !(fused && operand.storage.is(constantOp)));
}

function toStep({ backend, domain, nodes, writes }: Pick<Group, "backend" | "domain" | "nodes" | "writes">): Step {
  const members = new Set(nodes);
  const operands = nodes.flatMap((node) => memoryOperands(node, domain !== undefined));
  const reads = operands.filter((operand) => !members.has(operand.storage));
  return { backend, domain, nodes: nodes.toReversed(), reads, writes };
}

/** A step that computes one node. */
export function stepFor(node: Node, backends: readonly Abilities[]): Step {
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
export function fuse(nodes: readonly Node[], backends: readonly Abilities[], goals: FusionGoals): Step[] {
  const sources = reductionSources(nodes);
  const usesOf = new Map<Node, Use[]>();
  const groups: Group[] = [];

  /** The position of the last node so far, and so the next in the program, that is a step of its own. */
  let nextUnfused = nodes.length;

  /** Delaying a node keeps its inputs alive in its place, which costs where it was the end of several. */
  const freesMemory = (node: Node): boolean =>
    node.inputs.filter(({ storage }) => storage.op.kind !== "leaf" && storage.size >= node.size && !usesOf.has(storage))
      .length > 1;

  const groupToJoin = (node: Node, backend: Abilities, uses: readonly Use[]): Group | undefined => {
    if (!goals.enabled || uses.length === 0 || !backend.fuses(node) || node.is(constantOp)) return undefined;
    const { group } = uses.reduce((first, use) => (use.group.position < first.group.position ? use : first));
    if (group.backend !== backend || uses.some((use) => use.group === group && !use.inStep)) return undefined;
    if (nextUnfused < group.position && freesMemory(node)) return undefined;
    const added = memoryOperands(node, true).filter(
      ({ storage }) => storage.size > 1 && !group.sources.has(storage),
    ).length;
    if (group.sources.size + group.writes.length + added > MOST_STREAMS || group.nodes.length >= MOST_NODES)
      return undefined;
    const domain = joinedDomain(group, node, sources.get(node));
    if (domain === undefined) return undefined;
    group.domain = domain;
    return group;
  };

  for (let position = nodes.length - 1; position >= 0; position--) {
    const node = nodes[position];
    const uses = usesOf.get(node) ?? [];
    if (node.op.kind === "leaf" || (uses.length === 0 && !goals.kept.has(node))) continue;
    const backend = backendFor(node, backends);
    let group = groupToJoin(node, backend, uses);
    if (group === undefined) {
      const domain = backend.fuses(node) ? ownDomain(node) : undefined;
      group = { backend, position, domain, nodes: [], writes: [], sources: new Set(), commits: false };
      groups.push(group);
      if (domain === undefined) nextUnfused = position;
    }
    group.nodes.push(node);
    group.sources.delete(node);
    group.commits ||= goals.committed.has(node);
    if (goals.kept.has(node) || uses.some((use) => use.group !== group)) group.writes.push(node);

    const record = (operand: Node, use: Use): void => {
      if (!usesOf.get(operand.storage)?.push(use)) usesOf.set(operand.storage, [use]);
    };
    if (node.op.updates) record(node.inputs[0], { group, inStep: false });
    for (const operand of memoryOperands(node, group.domain !== undefined)) {
      if (operand.storage.size > 1) group.sources.add(operand.storage);
      const inStep = group.domain !== undefined && sameElements(operand, operand.storage, ownDomain(node).shape);
      record(operand, { group, inStep });
    }
  }
  return groups.reverse().map(toStep);
}
