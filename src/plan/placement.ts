// Device placement: decides which nodes run on the accelerator. With partial offload, where some variables stay on the
// host, each op runs where its weights live.
import { enclosingLoop, type Node, nextNodeId, storageNodes } from "../graph/node.js";
import { attrsOf, readingLoop } from "../ops/scan.js";
import { type KeyedGraph, slotOp } from "./computation.js";
import type { Capabilities } from "./step.js";

/**
 * The nodes that stay on the host. An op follows its largest variable; without one, its largest operand; and one that
 * depends on no variable at all follows its first user.
 * @param onHost For each leaf, whether it is a variable on the host; undefined if it is not a variable.
 */
function nodesOnHost({ nodes, slotOf }: KeyedGraph, onHost: readonly (boolean | undefined)[]): Set<Node> {
  if (!onHost.includes(true)) return new Set();
  const isOnHost = new Map<Node, boolean | undefined>();
  const isLeaf = (node: Node): number => Number(node.op.kind === "leaf");
  for (const node of nodes) {
    const placedInputs = node.inputs.map(({ storage }) => storage).filter((input) => isOnHost.get(input) !== undefined);
    const base = node.op.updates && placedInputs[0] === node.inputs[0].storage ? placedInputs[0] : undefined;
    const leader = base ?? placedInputs.sort((a, b) => isLeaf(b) - isLeaf(a) || b.size - a.size || b.id - a.id).at(0);
    isOnHost.set(node, isLeaf(node) ? onHost[slotOf.get(node) as number] : leader && isOnHost.get(leader));
  }
  const unplaced = new Set(nodes.filter((node) => isOnHost.get(node) === undefined));
  for (const node of nodes.toReversed()) {
    for (const { storage } of node.inputs) if (unplaced.has(storage)) isOnHost.set(storage, isOnHost.get(node));
  }
  return new Set(nodes.filter((node) => isOnHost.get(node)));
}

/**
 * An accelerator records the commands of every iteration, so a loop with more nodes than this in all stays on the host.
 * Its carries count too, since each may need a copy.
 */
const MAX_UNROLLED_NODES = 2 ** 17;

const outermostLoop = (head: Node): Node => (enclosingLoop(head) ? outermostLoop(enclosingLoop(head) as Node) : head);
const iterationsOf = (head: Node | undefined): number =>
  head ? attrsOf(head).length * iterationsOf(enclosingLoop(head)) : 1;

/** A loop runs wholly on one side. Gives the nodes of each loop that has a node which must stay on the host. */
function loopsOnHost(nodes: readonly Node[], mustStay: (node: Node) => boolean): Node[] {
  const loops = new Map<Node, Node[]>();
  for (const node of nodes) {
    const loop = readingLoop(node);
    if (loop === undefined) continue;
    const head = outermostLoop(loop);
    if (!loops.has(head)) loops.set(head, []);
    loops.get(head)?.push(node);
  }
  const isTooLong = (loop: Node[]): boolean =>
    loop.reduce((total, node) => total + iterationsOf(node.loop), 0) > MAX_UNROLLED_NODES;
  return [...loops.values()].filter((loop) => isTooLong(loop) || loop.some(mustStay)).flat();
}

/** Assigns each node to the host or the accelerator during `simplify`. The planner reads `capabilities`. */
export class Placement {
  /** The accelerator's capabilities, restricted to the nodes that were assigned to it. */
  readonly capabilities: Capabilities;
  readonly #accelerator: Capabilities;
  readonly #onHost: readonly (boolean | undefined)[];
  #hostNodes: Set<Node>;
  readonly #isOffloaded = new Map<Node, boolean>();
  #lastWasOffloaded = true;

  constructor(accelerator: Capabilities, graph: KeyedGraph, onHost: readonly (boolean | undefined)[]) {
    this.#accelerator = accelerator;
    this.#onHost = onHost;
    this.#hostNodes = nodesOnHost(graph, onHost);
    const mustStay = (node: Node): boolean =>
      this.#hostNodes.has(node) || !this.#lowerWhole(node).every((part) => accelerator.supports(part));
    for (const node of loopsOnHost(graph.nodes, mustStay)) this.#hostNodes.add(node);
    this.capabilities = {
      name: accelerator.name,
      maxOperands: accelerator.maxOperands,
      lower: (node) => node,
      supports: (node) => this.#runsRemotely(node) && accelerator.supports(node),
      fuses: (node) => accelerator.fuses(node),
      inLoop: (end) => (this.#runsRemotely(end) ? accelerator : undefined),
    };
  }

  staysOnHost(original: Node): boolean {
    return this.#hostNodes.has(original);
  }

  /** Lowers a node for the accelerator. Returns undefined if the node stays on the host, or is not supported there. */
  offload(node: Node, original: Node): Node | undefined {
    const firstId = nextNodeId();
    const lowered = this.staysOnHost(original) ? undefined : this.#accelerator.lower(node);
    const isUnsupported = (part: Node): boolean => !this.#accelerator.supports(part);
    this.#lastWasOffloaded =
      lowered !== undefined &&
      !isUnsupported(lowered.storage) &&
      // The lowering may have built a loop.
      (node.loop !== undefined ||
        lowered === node ||
        loopsOnHost(storageNodes([lowered], firstId), isUnsupported).length === 0);
    return this.#lastWasOffloaded ? lowered : undefined;
  }

  /** Records that a node came from lowering the one last passed to `offload`, and so runs on the same side. */
  record(node: Node): Node {
    if (!this.#isOffloaded.has(node)) this.#isOffloaded.set(node, this.#lastWasOffloaded);
    return node;
  }

  /** Drops the references to the original graph, whose leaves hold user data. */
  close(): void {
    this.#hostNodes = new Set();
  }

  /** All the nodes that the accelerator would have to run for this one. */
  #lowerWhole(node: Node): Node[] {
    if (node.size === 0) return [];
    const firstId = nextNodeId();
    const parts = node.op.decompose?.(node.inputs, node.attrs);
    if (parts) return storageNodes([parts], firstId).flatMap((part) => this.#lowerWhole(part));
    const lowered = this.#accelerator.lower(node);
    return lowered === node ? [node] : storageNodes([lowered], firstId);
  }

  /** A copy that the planner inserts later runs where its source does. */
  #runsRemotely(node: Node): boolean {
    if (node.is(slotOp)) return !this.#onHost[node.attrs.index];
    return this.#isOffloaded.get(node) ?? this.#runsRemotely(node.inputs[0].storage);
  }
}
