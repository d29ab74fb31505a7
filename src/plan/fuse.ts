// Operator fusion. Elementwise ops and the reductions among them share one kernel, which makes one pass over each row
// for every reduction that later ops depend on. There is no list of patterns: softmax, the norms, their backward passes
// and optimiser steps all fuse by this one rule.

import { broadcastsTo, type Shape, sameElements } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { NodeMap } from "../graph/node-map.js";
import { constantOp, emptyOp } from "../ops/leaves.js";
import { allOperands, backendFor, type Capabilities, type Domain, operandsOf, type Step } from "./step.js";

/** Each tensor that a kernel streams needs an address register. A scalar's address can be spilled. */
const MAX_STREAMS = 12;
const MAX_NODES = 96;

interface FusionGroup {
  readonly backend: Capabilities;
  /** A group runs at the position of its last node in program order. */
  readonly position: number;
  domain: Domain | undefined;
  /** In reverse order. */
  readonly nodes: Node[];
  readonly writes: Node[];
  readonly streams: Set<Node>;
  /** The group computes a variable's new value, and so will be deferred to the commit phase. */
  commits: boolean;
  readonly loop?: Step;
}

/** The consumers of a node. */
interface Uses {
  /** The consumer that runs first. */
  group: FusionGroup;
  /** That group reads each element only at its own index, so the value can stay in registers. */
  isElementwise: boolean;
  /** Other groups read the node too. */
  isShared: boolean;
}

interface FusionOptions {
  /** The nodes that must be stored to memory. */
  readonly kept: ReadonlySet<Node>;
  /** The kept nodes that are variables' new values. */
  readonly committed: ReadonlySet<Node>;
  /** The step of each loop, by its end. */
  readonly loops: ReadonlyMap<Node, Step>;
  readonly enabled: boolean;
}

/**
 * Groups nodes into steps, in reverse order. A producer may join its earliest consumer's group. That only delays it to
 * a point before all its consumers, so no cycle can form and program order is kept.
 */
export function fuse(nodes: readonly Node[], backends: readonly Capabilities[], options: FusionOptions): Step[] {
  const reductions = upstreamReductions(nodes);
  const usesOf = new NodeMap<Uses>();
  const groups: FusionGroup[] = [];

  /** For each value that an update can overwrite, since nothing reads it later: that update's position. */
  const overwrittenAt = new NodeMap<number>();
  /** The position of the next unfusible node in program order. */
  let nextUnfused = nodes.length;

  /** Whether a node is the last use of several large inputs. Delaying it would keep them all alive instead of one. */
  const endsLifetimes = (node: Node): boolean =>
    node.inputs.filter(({ storage }) => storage.op.kind !== "leaf" && storage.size >= node.size && !usesOf.has(storage))
      .length > 1;

  const addUse = ({ storage }: Node, group: FusionGroup, isElementwise: boolean): void => {
    const uses = usesOf.get(storage);
    if (uses === undefined) usesOf.set(storage, { group, isElementwise, isShared: false });
    else if (uses.group === group) uses.isElementwise &&= isElementwise;
    else if (uses.group.position < group.position) uses.isShared = true;
    else usesOf.set(storage, { group, isElementwise, isShared: true });
  };

  const groupToJoin = (
    node: Node,
    backend: Capabilities,
    operands: readonly Node[],
    uses: Uses,
  ): FusionGroup | undefined => {
    const { group } = uses;
    if (!options.enabled || node.is(constantOp) || group.backend !== backend || !uses.isElementwise) return undefined;
    if (nextUnfused < group.position && endsLifetimes(node)) return undefined;
    // A read that was delayed past an update would force a copy of the update's whole base.
    if (node.inputs.some(({ storage }) => (overwrittenAt.get(storage) ?? group.position) < group.position))
      return undefined;
    const added = operands.filter(({ storage }) => isStream(storage, backend) && !group.streams.has(storage)).length;
    const maxStreams = Math.min(MAX_STREAMS, backend.maxOperands ?? MAX_STREAMS);
    if (group.streams.size + group.writes.length + added > maxStreams || group.nodes.length >= MAX_NODES)
      return undefined;
    const domain = joinedDomain(group, node, reductions.get(node));
    if (domain === undefined) return undefined;
    group.domain = domain;
    return group;
  };

  for (let position = nodes.length - 1; position >= 0; position--) {
    const node = nodes[position];
    const loop = node.op.loopRole && options.loops.get(node);
    if (loop) {
      const group = { ...newGroup(loop.backend, position, undefined), loop };
      groups.push(group);
      nextUnfused = position;
      for (const operand of allOperands(loop)) addUse(operand, group, false);
      continue;
    }
    const uses = usesOf.get(node);
    if (node.op.kind === "leaf" || (uses === undefined && !options.kept.has(node))) continue;
    const backend = backendFor(node, backends);
    const domain = backend.fuses(node) ? ownDomain(node) : undefined;
    const operands = memoryOperands(node, domain !== undefined);
    let group = domain && uses && groupToJoin(node, backend, operands, uses);
    if (group === undefined) {
      group = newGroup(backend, position, domain);
      groups.push(group);
      if (domain === undefined && node.op !== emptyOp) nextUnfused = position;
    }
    group.nodes.push(node);
    group.streams.delete(node);
    group.commits ||= options.committed.has(node);
    if (options.kept.has(node) || uses?.isShared || uses?.group !== group) group.writes.push(node);

    if (node.op.updates) {
      if (!usesOf.has(node.inputs[0].storage)) overwrittenAt.set(node.inputs[0].storage, position);
      addUse(node.inputs[0], group, false);
    }
    for (const operand of operands) {
      if (isStream(operand.storage, backend)) group.streams.add(operand.storage);
      addUse(operand, group, domain !== undefined && sameElements(operand, operand.storage, domain.shape));
    }
  }
  return groups.reverse().map((group) => group.loop ?? toStep(group));
}

function newGroup(backend: Capabilities, position: number, domain: Domain | undefined): FusionGroup {
  return { backend, position, domain, nodes: [], writes: [], streams: new Set(), commits: false };
}

/** A step that computes one node. */
export function stepFor(node: Node, backends: readonly Capabilities[]): Step {
  const backend = backendFor(node, backends);
  return toStep({ backend, domain: backend.fuses(node) ? ownDomain(node) : undefined, nodes: [node], writes: [node] });
}

/** Equal but for leading axes of size 1. */
function sameSqueezedShape(a: Shape, b: Shape): boolean {
  return a === b || (broadcastsTo(a, b) && broadcastsTo(b, a));
}

/** The iteration space of a fusible node on its own. */
function ownDomain(node: Node): Domain {
  if (node.op.kind === "reduce") return { shape: node.inputs[0].shape, reduced: node.shape };
  return { shape: node.op.updates ? node.inputs[1].shape : node.shape, reduced: undefined };
}

/** The group's domain after adding `node`; undefined if it does not fit. See `upstreamReductions`. */
function joinedDomain(group: FusionGroup, node: Node, reduction: Node | undefined): Domain | undefined {
  const { domain } = group;
  if (domain === undefined || node.op.updates) return undefined;
  const { shape, reduced } = domain;
  if (
    node.op.kind === "map" &&
    (sameSqueezedShape(node.shape, shape) || (reduced && sameSqueezedShape(node.shape, reduced)))
  )
    return domain;
  // A reduction deferred to the commit phase would keep its large input alive until then.
  if (reduction === undefined || group.commits) return undefined;
  const inputShape = reduction.inputs[0].shape;
  if (reduced !== undefined)
    return sameSqueezedShape(inputShape, shape) && sameSqueezedShape(node.shape, reduced) ? domain : undefined;
  if (sameSqueezedShape(inputShape, shape)) return { shape, reduced: node.shape };
  const canWiden = reduction === node && sameSqueezedShape(node.shape, shape) && !group.writes[0].op.updates;
  return canWiden ? ownDomain(node) : undefined;
}

/** Maps each reduction, and each elementwise function of one that keeps its shape, to that reduction. */
function upstreamReductions(nodes: readonly Node[]): NodeMap<Node> {
  const reductions = new NodeMap<Node>();
  for (const node of nodes) {
    if (node.op.kind === "reduce") reductions.set(node, node);
    if (node.op.kind !== "map") continue;
    const input = node.inputs.find(
      ({ storage }) => reductions.has(storage) && sameSqueezedShape(storage.shape, node.shape),
    );
    if (input !== undefined) reductions.set(node, reductions.get(input.storage) as Node);
  }
  return reductions;
}

const isInMemory = ({ storage }: Node): boolean => !storage.is(constantOp);

/** Whether an operand counts against the limit. Scalars count only where the limit is a hard one. */
const isStream = ({ size }: Node, { maxOperands }: Capabilities): boolean => size > 1 || maxOperands !== undefined;

function memoryOperands(node: Node, fused: boolean): readonly Node[] {
  return fused ? operandsOf(node).filter(isInMemory) : operandsOf(node);
}

function toStep({
  backend,
  domain,
  nodes,
  writes,
}: Pick<FusionGroup, "backend" | "domain" | "nodes" | "writes">): Step {
  const reads: Node[] = [];
  const read = (operand: Node): void => {
    if (!nodes.includes(operand.storage)) reads.push(operand);
  };
  for (const node of nodes) memoryOperands(node, domain !== undefined).forEach(read);
  return { backend, domain, nodes: nodes.toReversed(), reads, writes };
}
